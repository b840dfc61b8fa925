"""Codes that stay as a checkpoint stores them, while their weight is cut, joined and packed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from needlefish._core.library import ops


class Storage(NamedTuple):
    """How a layer's codes are stored."""

    format: str
    ten_codes_a_word: bool
    scheme: str
    k: int


@dataclass(frozen=True, eq=False)
class StoredCodes:
    """Some rows and columns of layers that are stored alike. Every code has been checked."""

    storage: Storage
    layers: tuple[Tensor, ...]
    layer_rows: tuple[int, ...]
    rows: Tensor  # int64 [N]. Their numbers count on from one layer to the next.
    columns: range

    @staticmethod
    def of_layer(storage: Storage, codes: Tensor, n: int) -> "StoredCodes":
        return StoredCodes(storage, (codes,), (n,), torch.arange(n, device="cpu"), range(storage.k))

    @staticmethod
    def can_join(parts: Sequence["Tensor | StoredCodes"]) -> bool:
        forms = {(p.storage, p.columns) if isinstance(p, StoredCodes) else None for p in parts}
        return len(forms) == 1 and None not in forms

    @staticmethod
    def join(
        parts: Sequence["StoredCodes"], join_rows: Callable[[list[Tensor]], Tensor]
    ) -> "StoredCodes":
        """Joins them as `join_rows` joins tensors along their first dimension."""
        layers: tuple[Tensor, ...] = ()
        layer_rows: tuple[int, ...] = ()
        rows = []
        for part in parts:
            rows.append(part.rows + sum(layer_rows))
            layers, layer_rows = layers + part.layers, layer_rows + part.layer_rows
        return replace(parts[0], layers=layers, layer_rows=layer_rows, rows=join_rows(rows))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.rows), len(self.columns)))

    @property
    def operands(self) -> tuple[object, ...]:
        return *self.storage, self.layers, self.layer_rows, self.rows, self.columns.start

    def __getitem__(self, index: slice | Tensor | tuple[slice, slice]) -> "StoredCodes":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return replace(self, rows=self.rows[rows].contiguous(), columns=self.columns[columns])

    def decode(self) -> Tensor:
        """uint8 [N, K]."""
        codes: Tensor = ops._read_codes(*self.operands, len(self.columns))
        return codes
