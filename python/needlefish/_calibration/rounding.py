"""Chooses the codes and scales of weights, so that their errors cost the model least.

With the error E of a weight, the loss is trace(G E H Eᵀ): H is the curvature between its columns,
and G between its rows. The weight is cut into tiles, and each tile's error moves the tiles that are
rounded after it, along its rows as in GPTQ and along its columns as in YAQA. A tile waits only for
those, so a whole diagonal of tiles is rounded at once.

A tile is one group wide, and chooses its grids when its turn comes. So each grid is judged by the
loss that it really leaves, and no column leaves its group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from needlefish._calibration.factors import block_factors
from needlefish._calibration.grids import (
    Grids,
    grids_of,
    levels_of,
    propose_grids,
    stored_zero_points,
)
from needlefish._calibration.tiles import Tiles, round_tiles
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import Scheme

_WIDEST_TILE = 128  # A wider group chooses its grid beforehand, and is cut into tiles.
_PART_OF_WIDE_GROUP = 32
_LEAST_TILE_ROWS = 8
_MOST_ROW_TILES = 64  # Each adds a wave.


@dataclass(frozen=True)
class Problem:
    """One weight. Its tensors are float32, and on one device."""

    weight: Tensor  # [N, K]
    columns: Tensor  # H, [K, K]
    rows: Tensor | None  # G, [N, N]. None stands for a diagonal.
    keep: Tensor | None = None  # bool [N, K]. The weight is zero elsewhere.


def round_weights(
    problems: Sequence[Problem], nearest: Sequence[QuantizedWeight]
) -> list[QuantizedWeight]:
    """Improves on `nearest`, the weights rounded to nearest. All have one shape and one scheme.

    They give the type of the scales, nvfp4's divisor, and any scale that several rows share.
    """
    sweep = Sweep(problems, nearest)
    sweep.round_columns(range(sweep.column_tiles))
    return [sweep.result(index, each) for index, each in enumerate(nearest)]


class Sweep:
    """The weights of a batch, in the order in which they are rounded.

    Rows are rounded from the first and columns from the last, so that a wave's tiles are a slice
    of both. The costliest go first, while others are left to make up for them.
    """

    def __init__(self, problems: Sequence[Problem], nearest: Sequence[QuantizedWeight]) -> None:
        first, count = problems[0], len(problems)
        (n, k), device = first.weight.shape, first.weight.device
        self._scheme = scheme = Scheme.parse(nearest[0].scheme)
        self._scale_type = nearest[0].scales.dtype
        divisors = [1.0 if (c := q.channel_scales) is None else float(c[0]) for q in nearest]
        self._divisors = torch.tensor(divisors, device=device).view(count, 1, 1)
        self._group_size = group_size = min(scheme.group_size or k, k)
        width = group_size if group_size <= _WIDEST_TILE else _PART_OF_WIDE_GROUP
        height = n if first.rows is None else max(_LEAST_TILE_ROWS, -(-n // _MOST_ROW_TILES))

        self._column_orders = torch.stack(
            [_by_groups(p.columns, group_size, width) for p in problems]
        )
        self._row_orders = torch.stack([_by_cost(p, height) for p in problems])
        self.row_tiles = self._row_orders.shape[1] // height
        self.column_tiles = self._column_orders.shape[1] // width
        self._factor(problems, height, width)

        self._shape = n, k
        self.aim_at(problems)
        self._values = torch.empty_like(self._weights)
        self._grids = Grids(*self._weights.new_empty(3, *self._weights.shape[:-1]))
        self._rows_share_grids = scheme.per_tensor or scheme.block_rows > 0
        self._has_fixed_grids = self._rows_share_grids or width < group_size
        if self._has_fixed_grids:
            self._fix_grids(nearest)

    def aim_at(self, problems: Sequence[Problem]) -> None:
        """Takes their weights and masks for the tiles that remain, and forgets earlier errors."""
        self._weights = weights = self._tiled([p.weight for p in problems])
        self._keep = None if problems[0].keep is None else self._tiled([p.keep for p in problems])
        # Errors are zero until their tile is rounded. Each kind is laid out for its own product.
        row_tiles, column_tiles, count, height, width = weights.shape
        self._errors = weights.new_zeros(column_tiles, count, row_tiles, height, width)
        self._row_errors = weights.new_zeros(row_tiles, count, height, column_tiles, width)

    def round_columns(self, tiles: range) -> None:
        """The columns of tiles after these must have been rounded."""
        for wave in range(self.row_tiles + len(tiles) - 1):
            rows = slice(max(0, wave + 1 - len(tiles)), min(self.row_tiles, wave + 1))
            self._round_wave(rows, shift=tiles.stop - 1 - wave)

    def errors(self, index: int) -> Tensor:
        """[N, K]: what rounding has taken from one weight since it was aimed at."""
        return self._untiled(self._errors[:, index].transpose(0, 1), index)

    def tiles_of_columns(self, index: int) -> Tensor:
        return self._positions(index)[1] // self._weights.shape[-1]

    def result(self, index: int, nearest: QuantizedWeight) -> QuantizedWeight:
        levels = levels_of(self._scheme, self._values.device)
        codes = levels.codes[levels.nearest(self._values[:, :, index].contiguous())]
        codes = self._untiled(codes, index).cpu()
        if self._rows_share_grids:
            return replace(nearest, codes=codes)
        rows, tiles = self._positions(index)[0], self.tiles_of_columns(index)[:: self._group_size]

        def by_group(by_tile: Tensor, dtype: torch.dtype) -> Tensor:
            return by_tile.mT.flatten(0, 1)[rows][:, tiles].cpu().to(dtype)

        grids = Grids(*(part[:, :, index] for part in self._grids))
        zero_points = nearest.zero_points
        if zero_points is not None:
            zero_points = by_group(stored_zero_points(grids, self._scheme), zero_points.dtype)
        scales = by_group(grids.scales, self._scale_type)
        return replace(nearest, codes=codes, scales=scales, zero_points=zero_points)

    def _round_wave(self, rows: slice, shift: int) -> None:
        """Rounds the tiles (i, i + shift)."""
        columns = slice(rows.start + shift, rows.stop + shift)
        i = torch.arange(rows.start, rows.stop, device=self._weights.device)
        j = i + shift
        weights = self._weights[i, j]  # [tiles, batch, height, width]
        height, width = weights.shape[2:]

        moved = weights
        if self._row_feedback is not None:
            above = self._errors[columns, :, : rows.stop].flatten(2, 3)
            moved = weights + self._row_feedback[rows, :, :, : rows.stop * height] @ above
        beside = self._row_errors[rows, :, :, columns.start :].flatten(3)
        targets = moved + beside @ self._column_feedback[columns, :, columns.start * width :]

        keep = None if self._keep is None else self._keep[i, j]
        if self._has_fixed_grids:
            grids = Grids(*(each[i, j, ..., None] for each in self._grids))
        else:
            grids = self._propose(targets if keep is None else targets * keep)
        parts = targets, keep, self._pivots[columns], self._feedback[columns], *grids[1:]
        flat = Tiles(*(None if part is None else part.flatten(0, 1) for part in parts))  # type: ignore[arg-type]
        values, choices = (t.unflatten(0, (len(i), -1)) for t in round_tiles(self._scheme, flat))

        chosen = grids.take(choices)
        rounded = (values - chosen.zero_points[..., None]) * chosen.steps[..., None]
        self._errors[j, :, i] = weights - rounded
        self._row_errors[i, :, :, j] = moved - rounded
        self._values[i, j] = values
        for whole, part in zip(self._grids, chosen, strict=True):
            whole[i, j] = part

    def _factor(self, problems: Sequence[Problem], height: int, width: int) -> None:
        """Each result has the tiles first, and the batch second."""
        between, within = block_factors([p.columns for p in problems], self._column_orders, width)
        self._column_feedback = between.unflatten(2, (-1, width)).permute(2, 0, 1, 3).contiguous()
        within = within.transpose(0, 1)
        roots = within.diagonal(0, 2, 3)
        self._pivots = roots.square().contiguous()
        self._feedback = (within.mT / roots[..., None]).contiguous()
        self._row_feedback = None
        if curvatures := [p.rows for p in problems if p.rows is not None]:
            between, _ = block_factors(curvatures, self._row_orders.flip(1), height)
            by_tile = between.flip(1, 2).mT.unflatten(1, (-1, height))
            self._row_feedback = by_tile.transpose(0, 1).contiguous()

    def _tiled(self, matrices: Sequence[Tensor | None]) -> Tensor:
        """[row tiles, column tiles, batch, height, width]. Padding is zeros."""
        tiled = []
        for matrix, rows, columns in zip(
            matrices, self._row_orders, self._column_orders, strict=True
        ):
            assert matrix is not None
            padded = functional.pad(matrix, (0, 1, 0, 1)).index_select(0, rows)
            ordered = padded.index_select(1, columns).unflatten(1, (self.column_tiles, -1))
            tiled.append(ordered.unflatten(0, (self.row_tiles, -1)).transpose(1, 2))
        return torch.stack(tiled, 2)

    def _untiled(self, tiled: Tensor, index: int) -> Tensor:
        """[N, K], from one weight's [row tiles, column tiles, height, width]."""
        rows, columns = self._positions(index)
        ordered = tiled.transpose(1, 2).flatten(2).flatten(0, 1)
        return ordered.index_select(0, rows).index_select(1, columns)

    def _positions(self, index: int) -> tuple[Tensor, Tensor]:
        """Where each row and each column of one weight lies in the sweep. Padding sorts last."""
        n, k = self._shape
        return self._row_orders[index].argsort()[:n], self._column_orders[index].argsort()[:k]

    def _propose(self, groups: Tensor) -> Grids:
        return propose_grids(groups, self._scheme, self._scale_type, self._divisors)

    def _fix_grids(self, nearest: Sequence[QuantizedWeight]) -> None:
        """Gives every tile the grids of its group."""
        width = self._weights.shape[-1]
        tiles_of_group = -(-self._group_size // width)
        for start in range(0, self.column_tiles, tiles_of_group):
            tiles = slice(start, start + tiles_of_group)
            if self._rows_share_grids:
                groups = self._column_orders[:, start * width :][:, : tiles_of_group * width]
                grids = self._shared_grids(nearest, groups.amin(1) // self._group_size)
            else:
                grids = self._searched_grids(tiles)
            for whole, part in zip(self._grids, grids, strict=True):
                whole[:, tiles] = part.unflatten(1, (self.row_tiles, -1)).transpose(0, 1)[:, None]

    def _shared_grids(self, nearest: Sequence[QuantizedWeight], groups: Tensor) -> Grids:
        """[batch, rows], from rounding to nearest."""
        rows = self._row_orders.clamp(max=nearest[0].shape[0] - 1)

        def column_of(tensors: list[Tensor]) -> Tensor:
            columns = [t[:, group] for t, group in zip(tensors, groups.tolist(), strict=True)]
            return torch.stack(columns).float().to(rows.device).gather(1, rows)

        scales = column_of([each.scales for each in nearest])
        stored = [each.zero_points for each in nearest if each.zero_points is not None]
        return grids_of(scales, column_of(stored) if stored else None, self._scheme)

    def _searched_grids(self, tiles: slice) -> Grids:
        """[batch, rows], by the loss of rounding a group without feedback."""
        groups = self._weights[:, tiles].permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
        pivots = self._pivots[tiles].transpose(0, 1).flatten(1)
        grids = self._propose(groups)
        _, choices = round_tiles(self._scheme, Tiles(groups, None, pivots, None, *grids[1:]))
        return grids.take(choices)


def _by_groups(curvature: Tensor, group_size: int, width: int) -> Tensor:
    """Columns by rising cost, within groups of rising cost. K pads each group to whole tiles."""
    k = len(curvature)
    columns = torch.arange(k, device=curvature.device)
    columns = functional.pad(columns, (0, -k % group_size), value=k).view(-1, group_size)
    columns = functional.pad(columns, (0, -group_size % width), value=k)
    costs, within = functional.pad(curvature.diagonal(), (0, 1))[columns].sort(stable=True)
    return columns.gather(1, within)[costs[:, -1].argsort(stable=True)].flatten()


def _by_cost(problem: Problem, height: int) -> Tensor:
    """Rows by falling cost. N pads them to whole tiles."""
    n = len(problem.weight)
    if problem.rows is None:
        return torch.arange(n, device=problem.weight.device)
    order = problem.rows.diagonal().argsort(descending=True, stable=True)
    return functional.pad(order, (0, -n % height), value=n)
