"""A copy of a tensor that raises when it is written to, since the write would be lost."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class ReadOnlyCopy(Tensor):
    """Its views are read-only too, and all else that is computed from it is a plain tensor.

    It tells a write by the version counter, so it must be made outside inference mode.
    """

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            copies = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
            versions = [each._version for each in copies]
            args, kwargs = tree_map_only(cls, lambda t: t.as_subclass(Tensor), (args, kwargs))
            result = func(*args, **(kwargs or {}))
            if func.__name__ == "__set__" or versions != [each._version for each in copies]:
                raise RuntimeError(
                    "the bias of a fused layer that holds both gate and up is a copy, so it cannot "
                    "be written; use load_state_dict, or write it before calling fuse"
                )

            def guarded(tensor: Tensor) -> Tensor:
                is_view = any(
                    torch._C._is_alias_of(tensor, each)  # type: ignore[attr-defined]
                    for each in copies
                )
                return tensor.as_subclass(cls) if is_view else tensor

            return tree_map_only(Tensor, guarded, result)
