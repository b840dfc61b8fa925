"""Looks rows up in a packed weight, so that an embedding can share one with an output head."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from needlefish._core import blas
from needlefish._core.library import ops
from needlefish._core.operators import require_device
from needlefish._core.packed_module import PackedModule
from needlefish._core.packed_weight import TORCH_FUNCTIONS, PackedWeight


class PackedEmbedding(PackedModule):
    """Comes before an embedding's own class, whose forward stays: some scale what they look up."""

    _weight_names = ("weight",)
    _own_class: type[nn.Embedding]
    weight: PackedWeight

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.weight.scheme!r}"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self._own_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def packed_class(own_class: type) -> type[PackedEmbedding]:
    return type(own_class.__name__, (PackedEmbedding, own_class), {"_own_class": own_class})


# Pickles name this function: keep it importable from here.
def _blank(own_class: type) -> nn.Module:
    return object.__new__(packed_class(own_class))


def require_rows(weight: PackedWeight) -> None:
    """Raises unless its rows can be looked up, on any device."""
    if weight.dim() != 2 or weight._layout in blas.TYPES:
        raise ValueError(f"embedding: the weight must be a quantised [N, K], got {weight!r}")
    ops._check_embedding(weight._layout)


def _functional_embedding(
    input: Tensor,
    weight: PackedWeight,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: object,
    **__: object,
) -> Tensor:
    """The other options of `F.embedding` affect only the gradient, and the weight is frozen."""
    if max_norm is not None:
        raise ValueError(f"embedding: a packed weight takes no max_norm, got {max_norm}")
    indices = input.long() if input.dtype == torch.int32 else input
    rows: Tensor = ops.embedding.default(
        indices, weight._bytes, weight._layout, weight.shape[1], weight.dtype
    )
    return rows


def _fake_embedding(
    indices: Tensor, packed: Tensor, layout: str, k: int, dtype: torch.dtype
) -> Tensor:
    require_device("embedding", indices, weight=packed)
    return indices.new_empty((*indices.shape, k), dtype=dtype)


torch.library.register_fake("needlefish::embedding", _fake_embedding)
TORCH_FUNCTIONS[nn.functional.embedding] = _functional_embedding
