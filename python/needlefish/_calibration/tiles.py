"""Rounds tiles of a weight with error feedback: in C++ on the CPU, and in batches on a GPU.

src/core/feedback_rounding.h says what is computed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from needlefish._calibration.grids import levels_of
from needlefish._core.library import ops
from needlefish._core.scheme import Scheme

_MOST_TRIED_WEIGHTS = 2**28  # Bounds the memory of one batch.


class Tiles(NamedTuple):
    targets: Tensor  # [tiles, rows, columns]
    keep: Tensor | None  # bool, of the same shape.
    pivots: Tensor  # [tiles, columns]
    feedback: Tensor | None  # [tiles, columns, columns]
    steps: Tensor  # [tiles, rows, grids]
    zero_points: Tensor  # [tiles, rows, grids]


def round_tiles(scheme: Scheme, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """Returns the value of each weight's code, and the index of each row's grid."""
    return (round_in_cpp if tiles.targets.is_cpu else round_in_batches)(scheme, tiles)


def round_in_cpp(scheme: Scheme, tiles: Tiles) -> tuple[Tensor, Tensor]:
    operands = (None if each is None else each.contiguous() for each in tiles)
    values, choices = ops._round_tiles(str(scheme), *operands)
    return values, choices


def round_in_batches(scheme: Scheme, tiles: Tiles) -> tuple[Tensor, Tensor]:
    count, rows, columns = tiles.targets.shape
    step = max(1, _MOST_TRIED_WEIGHTS // (count * columns * tiles.steps.shape[2]))
    parts = [_round_rows(scheme, tiles, slice(i, i + step)) for i in range(0, rows, step)]
    values, choices = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    return values, choices


def _round_rows(scheme: Scheme, tiles: Tiles, rows: slice) -> tuple[Tensor, Tensor]:
    """Trials are [tiles, columns, rows, grids], so that a column's are contiguous in each tile."""
    levels = levels_of(scheme, tiles.targets.device)
    targets = tiles.targets[:, rows].mT.contiguous()[..., None]
    keep = None if tiles.keep is None else tiles.keep[:, rows].mT.contiguous()[..., None]
    steps, zero_points = tiles.steps[:, rows], tiles.zero_points[:, rows]

    def rounded(wanted: Tensor, steps: Tensor, zero_points: Tensor, keep: Tensor | None) -> Tensor:
        values = levels.values[levels.nearest(torch.addcdiv(zero_points, wanted, steps))]
        return values if keep is None else values.where(keep, zero_points)

    if tiles.feedback is None:
        values = rounded(targets, steps[:, None], zero_points[:, None], keep)
        misses = targets - (values - zero_points[:, None]) * steps[:, None]
    else:
        errors = targets.repeat(1, 1, 1, steps.shape[2])
        flat, columns = errors.flatten(2), []
        # With ones on its diagonal, one product adds the feedback to a column's own target.
        shares = tiles.feedback.triu(1) + torch.eye(errors.shape[1], device=errors.device)
        for j in reversed(range(errors.shape[1])):
            wanted = torch.bmm(shares[:, j : j + 1, j:], flat[:, j:]).view(steps.shape)
            column = rounded(wanted, steps, zero_points, None if keep is None else keep[:, j])
            errors[:, j].addcmul_(zero_points - column, steps)
            columns.append(column)
        values = torch.stack(columns[::-1], 1)
        misses = torch.bmm(shares, flat).view(errors.shape)
    choices = misses.square_().mul_(tiles.pivots[:, :, None, None]).sum(1).argmin(-1)
    return values.take_along_dim(choices[:, None, :, None], 3)[..., 0].mT, choices
