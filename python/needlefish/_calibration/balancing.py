"""Chooses the scales of folds, which share out the error of rounding among the columns.

Multiplying column j of a weight by s divides its errors by s, and those of a quantised x, but
widens the grids that the column shares with others. The loss is then about (Σ cost / s²) times
(Σ size · s²), which is least where s⁴ = cost / size.

That suits the errors of x. But a grid follows its group's largest weight, which a large scale
raises faster than it does the mean square, so the weights' own errors call for s⁶ = cost / size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from needlefish._calibration.factors import cholesky
from needlefish._core.scheme import Scheme

_LARGEST_SCALE = 32.0
_CREST = 2.5  # About the ratio of a group's largest weight to its root mean square.


class Consumer(NamedTuple):
    scheme: Scheme
    weight: Tensor
    curvature: Tensor  # H, damped, with a mean diagonal of about 1.
    peaks: Tensor  # Each column's part in the square of x's range, in the same units.
    sensitivity: float


def gains_from_scales(scheme: Scheme) -> bool:
    """FP8's errors are in proportion to its values, whatever the scale."""
    return not scheme.has_fp8_weights or scheme.has_integer_activations


def balanced_scales(consumers: Sequence[Consumer], channels: Tensor, count: int) -> Tensor:
    """A scale for each of `count` outputs of the producer. Those that no column takes get 1."""
    total = sum(each.sensitivity for each in consumers)
    costs = costs_of_x = sizes = torch.zeros(len(channels), dtype=torch.float64, device="cpu")
    for each in consumers:
        of_x, size = _costs_of_x(each).cpu().double(), _sizes(each.weight).cpu().double()
        cost = _costs_of_weights(each).cpu().double() + of_x
        importance = (each.sensitivity / total if total else 1) * float(each.weight.square().mean())
        costs, costs_of_x = costs + importance * cost, costs_of_x + importance * of_x
        sizes = sizes + importance * size * cost.sqrt().mean() ** 2
    root = 6 - 2 * costs_of_x.sum() / costs.sum()
    costs, sizes = (t.new_zeros(count).index_add_(0, channels, t) for t in (costs, sizes))
    scales = (costs / sizes) ** (1 / root)
    scales = (scales / scales.nanmedian()).nan_to_num(1, 1, 1)
    return scales.clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE).float()


def _costs_of_weights(consumer: Consumer) -> Tensor:
    """What each column adds to the loss through its own rounding."""
    scheme, curvature = consumer.scheme, consumer.curvature
    diagonal, k = curvature.diagonal(), len(curvature)
    # With feedback, an error costs only what later columns cannot make up for: its pivot.
    order = diagonal.argsort(stable=True)
    factor = cholesky(curvature.index_select(0, order).index_select(1, order))
    pivots = factor.diagonal().square()[order.argsort()]
    costs: Tensor = pivots * (_CREST**2 / k / 4**scheme.bits)
    return costs


def _costs_of_x(consumer: Consumer) -> Tensor:
    """What each column adds to the loss through the rounding of x."""
    scheme, k = consumer.scheme, len(consumer.curvature)
    if not scheme.has_integer_activations:
        return torch.zeros_like(consumer.peaks)
    # Once the outliers are gone, every column has its turn at being a token's largest.
    ordinary = consumer.curvature.diagonal() * (2 * math.log(k) / k)
    costs: Tensor = (consumer.peaks + ordinary) / 4**scheme.activation_bits
    return costs


def _sizes(weight: Tensor) -> Tensor:
    """Each column's mean square, in rows whose own is 1. None is so small as to escape a grid."""
    squares = weight.square()
    return (squares / squares.mean(1, keepdim=True).clamp(min=1e-30)).mean(0).clamp(min=1e-4)
