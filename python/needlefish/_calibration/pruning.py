"""Chooses a 2:4 mask, and moves the weights that stay so that they make up for the others.

ADMM alternates between the dense weight that loses least and the nearest sparse one. The penalty
for their distance grows, so that the mask is free at first and settles in the end, as in ALPS.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from needlefish._calibration.rounding import Problem

_CHOOSING_STEPS = 14
_SETTLED_STEPS = 4  # These come last, and only fit the weights to the mask.
_FIRST_PENALTY, _LAST_PENALTY = 0.15, 1.8  # In units of the typical curvature.
_LARGEST_GAIN = 1.125


class _Spectrum(NamedTuple):
    """A curvature, with the roots of its diagonal divided out of both sides."""

    norms: Tensor
    values: Tensor
    vectors: Tensor | None  # None for the identity.


def pruned(problem: Problem) -> Problem:
    """The same problem with a sparse weight and its mask. A mask that it already has stays."""
    ones = problem.weight.new_ones(len(problem.weight))
    rows = _Spectrum(ones, ones, None) if problem.rows is None else _spectrum(problem.rows)
    columns = _spectrum(problem.columns)
    units = rows.norms.outer(columns.norms)  # In these, the magnitudes of weights can be compared.
    curvatures = rows.values.outer(columns.values)
    curvatures /= curvatures.log().mean().exp()

    dense = problem.weight * units
    keep = _largest_two_in_four(dense) if problem.keep is None else problem.keep
    sparse, multipliers = dense * keep, torch.zeros_like(dense)
    if torch.equal(sparse, dense):
        return replace(problem, keep=keep)
    for step in range(_CHOOSING_STEPS + _SETTLED_STEPS):
        growth = min(step / (_CHOOSING_STEPS - 1), 1)
        penalty = _FIRST_PENALTY * (_LAST_PENALTY / _FIRST_PENALTY) ** growth
        pull = _rotated(penalty * (sparse - dense) - multipliers, rows, columns, back=False)
        move = _rotated(pull.div_(curvatures + penalty), rows, columns, back=True)
        wanted = dense + move + multipliers / penalty
        if problem.keep is None and step < _CHOOSING_STEPS:
            keep = _largest_two_in_four(wanted)
        sparse = wanted * keep
        multipliers = (wanted - sparse) * penalty
    return replace(problem, weight=_at_full_strength(sparse / units, problem), keep=keep)


def _at_full_strength(sparse: Tensor, problem: Problem) -> Tensor:
    """Gives each output its mean square again.

    A least-squares fit shrinks every layer's output, and those errors add up through a model.
    """
    before, after = ((w @ problem.columns * w).sum(1) for w in (problem.weight, sparse))
    gains = (before / after).sqrt().nan_to_num(1, 1, 1)
    return sparse * gains.clamp(1 / _LARGEST_GAIN, _LARGEST_GAIN)[:, None]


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


def _largest_two_in_four(weight: Tensor) -> Tensor:
    """Of equal magnitudes, the earlier wins."""
    quads = weight.abs().unflatten(1, (-1, 4)).unbind(2)
    keep = []
    for i, own in enumerate(quads):
        losses = [other >= own if j < i else other > own for j, other in enumerate(quads) if j != i]
        keep.append(sum(each.to(torch.uint8) for each in losses) < 2)
    return torch.stack(keep, 2).flatten(1)  # type: ignore[arg-type]
