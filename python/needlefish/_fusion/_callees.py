"""What the functions and modules that a forward calls may do."""

import inspect
from collections.abc import Sequence

from torch import Tensor, nn

from needlefish._transformers.modules import is_activation_or_norm

# Where the layers and functions are defined that write to nothing but their arguments.
_SEALED_MODULES = {
    *("torch", "torch._C._nn", "torch.nn.functional"),
    *(f"torch.nn.modules.{kind}" for kind in ("activation", "dropout", "linear", "normalization")),
    *("needlefish._core.module", "needlefish._fusion._layers"),
}


def is_observed(module: nn.Module) -> bool:
    """Whether calling it runs more than its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_sealed(parent: nn.Module, path: Sequence[str]) -> bool:
    """Whether what has this dotted name leads to no tensor but those that it is called with."""
    found = look_up(parent, path)
    if isinstance(found, Tensor) or (isinstance(found, nn.Module) and is_observed(found)):
        return False
    if isinstance(found, int | float):
        return True
    return is_activation_or_norm(found) or getattr(found, "__module__", None) in _SEALED_MODULES


def look_up(parent: nn.Module, path: Sequence[str]) -> object:
    """What a dotted name that starts at `self` or a global means in its forward, or None."""
    start, *attributes = path
    scope = inspect.unwrap(type(parent).forward).__globals__
    found = parent if start == "self" else scope.get(start)
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return found
