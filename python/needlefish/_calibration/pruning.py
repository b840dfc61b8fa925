"""Chooses 2:4 masks together with the codes of the weights that stay.

ADMM alternates between the dense weight that loses least and the nearest sparse one. The penalty
for their distance grows, so that the mask is free at first and settles in the end, as in ALPS.

The columns are then rounded in stages. After each, ADMM goes on with those codes held fast, so the
mask and the values of the other columns make up for their errors.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from needlefish._calibration.patching import fast_products
from needlefish._calibration.rounding import Problem, Sweep
from needlefish._core.quantized_weight import QuantizedWeight

_FIRST_STEPS = 20
_FIRST_PENALTY, _LAST_PENALTY = 0.2, 2.0  # In units of the typical curvature.
_STAGES = 3
_STEPS_AFTER_A_STAGE = 2
_SETTLED_STEPS = 4  # These end each run of steps, and only fit the values to the mask.
_LARGEST_GAIN = 1.05


class _Spectrum(NamedTuple):
    """A curvature, with the roots of its diagonal divided out of both sides."""

    norms: Tensor
    values: Tensor
    vectors: Tensor | None  # None for the identity.


class Pruning:
    """The state of ADMM for one weight. A mask that is given, or that the weight has, stays."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        ones = problem.weight.new_ones(len(problem.weight))
        self._rows = (
            _Spectrum(ones, ones, None) if problem.rows is None else _spectrum(problem.rows)
        )
        self._columns = _spectrum(problem.columns)
        # In these units, the magnitudes of weights can be compared.
        self._units = self._rows.norms.outer(self._columns.norms)
        self._curvatures = self._rows.values.outer(self._columns.values)
        self._curvatures /= self._curvatures.log().mean().exp()

        self._dense = dense = problem.weight * self._units
        self._keep = _largest_two_in_four(dense.abs()) if problem.keep is None else problem.keep
        self._sparse, self._multipliers = dense * self._keep, torch.zeros_like(dense)
        self._is_rounded = dense.new_zeros(dense.shape[1], dtype=torch.bool)  # By column.
        is_sparse = torch.equal(self._sparse, dense)
        self._chooses_mask = problem.keep is None and not is_sparse
        if not is_sparse:
            growth = (_LAST_PENALTY / _FIRST_PENALTY) ** (1 / (_FIRST_STEPS - 1))
            self._run([_FIRST_PENALTY * growth**step for step in range(_FIRST_STEPS)])
            self._restore_strength()

    def sparse_problem(self) -> Problem:
        return replace(self._problem, weight=self._sparse / self._units, keep=self._keep)

    def make_up_for(self, errors: Tensor, is_rounded: Tensor) -> None:
        """Takes `errors` from the sparse weight, and from now on holds the rounded columns fast."""
        self._sparse -= errors * self._units
        self._is_rounded = is_rounded
        self._run([_LAST_PENALTY] * _STEPS_AFTER_A_STAGE)

    @fast_products()
    def _run(self, penalties: list[float]) -> None:
        for penalty in penalties:
            self._step(penalty, self._chooses_mask)
        for _ in range(_SETTLED_STEPS):
            self._step(penalties[-1], chooses_mask=False)

    def _step(self, penalty: float, chooses_mask: bool) -> None:
        pull = (self._sparse - self._dense).mul_(penalty).sub_(self._multipliers)
        pull = _rotated(pull, self._rows, self._columns, back=False)
        move = _rotated(pull.div_(self._curvatures + penalty), self._rows, self._columns, back=True)
        wanted = move.add_(self._dense).add_(self._multipliers, alpha=1 / penalty)
        if chooses_mask:
            # In a rounded column, a kept weight always wins its place, and a pruned one never does.
            settled = torch.where(self._keep, torch.inf, -1.0)
            self._keep = _largest_two_in_four(settled.where(self._is_rounded, wanted.abs()))
        self._sparse = self._sparse.where(self._is_rounded, wanted * self._keep)
        self._multipliers = wanted.sub_(self._sparse).mul_(penalty)

    def _restore_strength(self) -> None:
        """Gives each output its covariance with the dense one again, up to a limit.

        A least-squares fit shrinks every layer's output, and those errors add up through a model.
        The covariance of such a fit is its own mean square. A gain also amplifies its noise.
        """
        weights = self._problem.weight, self._sparse / self._units
        before, after = ((w @ self._problem.columns * w).sum(1) for w in weights)
        gains = (before / after).nan_to_num(1, 1, 1).clamp(1 / _LARGEST_GAIN, _LARGEST_GAIN)
        for each in (self._dense, self._sparse, self._multipliers):
            each.mul_(gains[:, None])


def round_pruned(
    prunings: Sequence[Pruning], nearest: Sequence[QuantizedWeight]
) -> list[QuantizedWeight]:
    """As `round_weights`. `nearest` are the sparse weights, rounded to nearest."""
    sweep = Sweep([each.sparse_problem() for each in prunings], nearest)
    bounds = {sweep.column_tiles * stage // _STAGES for stage in range(_STAGES + 1)}
    for stop, start in pairwise(sorted(bounds, reverse=True)):
        sweep.round_columns(range(start, stop))
        if start > 0:
            for index, each in enumerate(prunings):
                each.make_up_for(sweep.errors(index), sweep.tiles_of_columns(index) >= start)
            sweep.aim_at([each.sparse_problem() for each in prunings])
    return [sweep.result(index, each) for index, each in enumerate(nearest)]


def _spectrum(curvature: Tensor) -> _Spectrum:
    norms = curvature.diagonal().sqrt()
    correlations = curvature / norms / norms[:, None]
    try:
        values, vectors = torch.linalg.eigh(correlations)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        values, vectors = (each.float() for each in torch.linalg.eigh(correlations.double()))
    return _Spectrum(norms, values.clamp(min=1e-6), vectors)


def _rotated(matrix: Tensor, rows: _Spectrum, columns: _Spectrum, back: bool) -> Tensor:
    """Into the bases of eigenvectors, in which the loss is a sum of squares, or back out."""
    if columns.vectors is not None:
        matrix = matrix @ (columns.vectors.T if back else columns.vectors)
    if rows.vectors is not None:
        matrix = (rows.vectors if back else rows.vectors.T) @ matrix
    return matrix


def _largest_two_in_four(scores: Tensor) -> Tensor:
    """Of equal scores, the earlier wins."""
    quads = scores.unflatten(1, (-1, 4)).unbind(2)
    keep = []
    for i, own in enumerate(quads):
        losses = [other >= own if j < i else other > own for j, other in enumerate(quads) if j != i]
        keep.append(sum(each.to(torch.uint8) for each in losses) < 2)
    return torch.stack(keep, 2).flatten(1)  # type: ignore[arg-type]
