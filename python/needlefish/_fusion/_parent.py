"""The class of a module some of whose children are fused."""

import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from needlefish._fusion._forward import Forward, Join
from needlefish._fusion._layers import FusedLinear, FusedPart


class FusedParent(nn.Module):
    """Comes before the module's own class, in the subclass that `fused_class` makes."""

    _joins: tuple[Join, ...]
    _unfused_class: type[nn.Module]
    _bypassed: dict[str, object]  # By attribute, the layers and activations that it never calls.

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self._unfused_class, self._joins), self.__getstate__()  # type: ignore[no-untyped-call]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        # Only here are all the parts in view: they may change their scheme or order together.
        for join in self._joins:
            whole = self.get_submodule(join.name)
            assert isinstance(whole, FusedLinear)
            prefixes = {
                name: f"{prefix}{name}."
                for name in join.layers
                if isinstance(self._modules.get(name), FusedPart)
            }
            try:
                joined = whole.join_state(state_dict, prefixes, missing_keys)
            except (ValueError, TypeError) as error:
                error_msgs.append(f"{prefix}{{{','.join(join.layers)}}} are fused: {error}")
            else:
                state_dict |= {f"{prefix}{join.name}.{key}": value for key, value in joined.items()}


@cache
def fused_class(original: Any, joins: tuple[Join, ...]) -> type[FusedParent]:
    """It has the original's name, which Transformers and Accelerate go by."""
    unfused_forward: Callable[..., Any] = original.forward
    fused_forward = Forward(unfused_forward).rewritten(joins)

    @wraps(unfused_forward)
    def forward(self: FusedParent, *args: Any, **kwargs: Any) -> Any:
        if _can_bypass(self):
            return fused_forward(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"fuse: a layer of a {original.__name__} was hooked or replaced after fusing, so "
                "its layers run apart, and more slowly than before. Do that before fusing",
                stacklevel=1,
            )
        return unfused_forward(self, *args, **kwargs)

    members = {"forward": forward, "_joins": joins, "_unfused_class": original}
    members["__module__"] = original.__module__
    return type(original.__name__, (FusedParent, original), members)


def is_observed(module: nn.Module) -> bool:
    """Whether calling it runs more than its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def _can_bypass(parent: FusedParent) -> bool:
    for name, bypassed in parent._bypassed.items():
        children = parent._modules
        if (children[name] if name in children else getattr(parent, name)) is not bypassed:
            return False
        if isinstance(bypassed, nn.Module) and is_observed(bypassed):
            return False
    return not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


# Pickles name this function: keep it importable from here.
def _blank(original: type, joins: tuple[Join, ...]) -> nn.Module:
    return object.__new__(fused_class(original, joins))
