"""Moves values into and out of Marlin's orders, on any device. The C++ formats state the orders."""

from dataclasses import dataclass

import torch
from torch import Tensor

from needlefish._core.library import ops


@dataclass(frozen=True)
class Order:
    """A matrix is cut into tiles. Each row of tiles is stored as one row, tile after tile."""

    rows: int
    columns: int
    places: list[int]  # By element of a row-major tile, where it is stored.
    sources: list[int]  # The inverse.

    @staticmethod
    def of(places: Tensor) -> "Order":
        flat = places.flatten()
        return Order(places.shape[0], places.shape[1], flat.tolist(), flat.argsort().tolist())

    def arrange(self, matrix: Tensor) -> Tensor:
        """[R, C] to [R / rows, C * rows]."""
        tiles = matrix.unflatten(1, (-1, self.columns)).unflatten(0, (-1, self.rows))
        return _select(tiles.transpose(1, 2).flatten(2), self.sources).flatten(1)

    def restore(self, stored: Tensor) -> Tensor:
        tiles = _select(stored.unflatten(1, (-1, len(self.places))), self.places)
        tiles = torch.unflatten(tiles, 2, (self.rows, self.columns))
        return tiles.transpose(1, 2).flatten(2).flatten(0, 1)


def _select(tiles: Tensor, indices: list[int]) -> Tensor:
    return tiles.gather(2, torch.tensor(indices, device=tiles.device).expand(tiles.shape))


def _order(name: str) -> Order:
    return Order.of(ops._marlin_places(name))


CODE_BITS = (4, 8)

DENSE = {bits: _order(f"dense{bits}") for bits in CODE_BITS}
SPARSE = {bits: _order(f"sparse{bits}") for bits in CODE_BITS}
WORD = {bits: _order(f"word{bits}") for bits in CODE_BITS}
QQQ_GROUPED = _order("qqq_grouped")
QQQ_CHANNEL = _order("qqq_channel")
META = _order("meta")
GROUPED_SCALES = _order("grouped_scales")
CHANNEL_SCALES = _order("channel_scales")
SPARSE_GROUPED_SCALES = _order("sparse_grouped_scales")
PLAIN_SCALES = _order("plain_scales")

TILE_INPUTS, TILE_CHANNELS = DENSE[4].rows, DENSE[4].columns


def scale_order(groups: int) -> Order:
    return GROUPED_SCALES if groups > 1 else CHANNEL_SCALES


def sparse_scale_order(groups: int) -> Order:
    return SPARSE_GROUPED_SCALES if groups > 1 else PLAIN_SCALES
