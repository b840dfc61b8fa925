"""The class of a module some of whose children are fused."""

import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from needlefish._fusion._callees import is_observed, is_sealed
from needlefish._fusion._forward import Forward, Join, read_forward
from needlefish._fusion._layers import FusedLinear, FusedPart


class FusedParent(nn.Module):
    """Comes before the module's own class, in the subclass that `fused_class` makes."""

    _joins: tuple[Join, ...]
    _unfused_class: type[nn.Module]
    _bypassed: dict[str, object]  # By attribute, the layers and activations that it never calls.
    _is_outdated = False  # Whether it was unpickled with joins that are not known to be safe.

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self._unfused_class, self._joins), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle brings joins that were found by another release, or in another forward."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        forward = _forward_that_allows(self._unfused_class, self._joins)
        self._is_outdated = forward is None or any(
            forward.hazard(join.layers, partial(is_sealed, self)) for join in self._joins
        )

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
    is_allowed = _forward_that_allows(original, joins) is not None
    fused_forward = Forward(unfused_forward).rewritten(joins) if is_allowed else unfused_forward

    @wraps(unfused_forward)
    def forward(self: FusedParent, *args: Any, **kwargs: Any) -> Any:
        if _can_bypass(self):
            return fused_forward(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            cause = "was hooked or replaced after fusing"
            if self._is_outdated:
                cause = "was pickled with joins that are not known to be safe in its forward"
            warnings.warn(
                f"fuse: a layer of a {original.__name__} {cause}, so its layers run apart, and "
                "more slowly than before. Build the model again, and fuse it last",
                stacklevel=1,
            )
        return unfused_forward(self, *args, **kwargs)

    members = {"forward": forward, "_joins": joins, "_unfused_class": original}
    members["__module__"] = original.__module__
    return type(original.__name__, (FusedParent, original), members)


def _forward_that_allows(original: Any, joins: tuple[Join, ...]) -> Forward | None:
    forward = read_forward(original.forward)
    return forward if isinstance(forward, Forward) and all(map(forward.allows, joins)) else None


def _can_bypass(parent: FusedParent) -> bool:
    if parent._is_outdated:
        return False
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
