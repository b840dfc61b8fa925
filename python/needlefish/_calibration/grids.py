"""The grids that a group of weights may try, and the codes that stand for a grid's values."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from needlefish._core.library import ops
from needlefish._core.scheme import Scheme

_SIZES_OF_GRIDS = 16  # Each is tried with two signs or with two zero points.


class Levels(NamedTuple):
    """What an element can stand for, before any zero point or scale."""

    values: Tensor  # Rising.
    boundaries: Tensor  # Half way between each value and the next.
    codes: Tensor

    def nearest(self, wanted: Tensor) -> Tensor:
        """The indices of the nearest values."""
        return torch.bucketize(wanted, self.boundaries)


class Grids(NamedTuple):
    """A weight is (value - zero point) * step. All three have one shape.

    A minimum is held as the zero point that gives the same weights.
    """

    scales: Tensor  # In float32, and exact in the type that stores them.
    steps: Tensor  # The scales, after nvfp4's divisor.
    zero_points: Tensor

    def take(self, choices: Tensor) -> "Grids":
        """One of the last dimension."""
        return Grids(*(each.gather(-1, choices[..., None])[..., 0] for each in self))


@cache
def levels_of(scheme: Scheme, device: torch.device) -> Levels:
    table = ops._code_values(str(scheme))
    is_negative_zero = (table == 0) & table.signbit()
    codes = (table.isfinite() & ~is_negative_zero).nonzero()[:, 0]
    values, order = table[codes].sort()
    parts = values, (values[1:] + values[:-1]) / 2, codes[order].to(torch.uint8)
    return Levels(*(part.to(device) for part in parts))


def implied_zero_point(scheme: Scheme) -> int:
    return scheme.weight.zero_code if scheme.is_integer else 0


def propose_grids(
    groups: Tensor, scheme: Scheme, scale_type: torch.dtype, divisors: Tensor
) -> Grids:
    """For [..., columns] weights, [..., grids] that can be stored. `divisors` broadcasts."""
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if scheme.zero_points == "minimum":
        return _with_minimums(lowest, highest, scheme, scale_type)
    below, above = lowest.neg().clamp(min=0), highest.clamp(min=0)
    if scheme.has_zero_points:
        return _with_zero_points(below, above, scheme, scale_type)
    down, up, is_symmetric = _reach(scheme)
    if is_symmetric:
        fitting = torch.maximum(below, above) * divisors / up
        scales = _storable(fitting * _stretches(scale_type, groups.device), scale_type)
    else:
        # The values lie differently on each side of zero, so a negative scale gives another grid.
        shares = _shares_of_range(scheme.bits, groups.device)
        upright = _storable(torch.maximum(below / down, above / up) * shares, scale_type)
        flipped = _storable(torch.maximum(above / down, below / up) * shares, scale_type)
        scales = torch.cat([upright, -flipped], -1)
    return Grids(scales, scales / divisors, torch.full_like(scales, implied_zero_point(scheme)))


def stored_zero_points(grids: Grids, scheme: Scheme) -> Tensor:
    """What a weight's `zero_points` must hold. Their own type rounds off any error of float32."""
    return (
        -grids.zero_points * grids.steps if scheme.zero_points == "minimum" else grids.zero_points
    )


def grids_of(scales: Tensor, zero_points: Tensor | None, scheme: Scheme) -> Grids:
    """From the stored values of a weight that has no divisor."""
    # Codes make no difference under a scale of zero, so any step serves.
    steps = scales.where(scales != 0, 2.0**-100)
    if zero_points is None:
        return Grids(scales, steps, torch.full_like(scales, implied_zero_point(scheme)))
    is_minimum = scheme.zero_points == "minimum"
    return Grids(scales, steps, -zero_points / steps if is_minimum else zero_points)


@cache
def _reach(scheme: Scheme) -> tuple[float, float, bool]:
    """How far an element's values go below and above zero, and whether they mirror each other."""
    values = levels_of(scheme, torch.device("cpu")).values - implied_zero_point(scheme)
    return -float(values[0]), float(values[-1]), torch.equal(values, -values.flip(0))


def _with_minimums(lowest: Tensor, highest: Tensor, scheme: Scheme, dtype: torch.dtype) -> Grids:
    """Such a grid need not reach zero, but must be wider than the rounding of its minimum."""
    largest = 2**scheme.bits - 1
    widths = (highest - lowest).maximum(lowest.abs() * torch.finfo(dtype).eps)
    scales = _storable(widths / largest * _shares_of_range(scheme.bits, lowest.device), dtype)
    centred = (lowest + highest - largest * scales) / 2
    limit = torch.finfo(dtype).max
    minimums = torch.cat([centred - scales / 4, centred + scales / 4], -1).clamp(-limit, limit)
    return grids_of(torch.cat([scales, scales], -1), minimums.to(dtype).float(), scheme)


def _with_zero_points(below: Tensor, above: Tensor, scheme: Scheme, dtype: torch.dtype) -> Grids:
    largest = 2**scheme.bits - 1
    shares = _shares_of_range(scheme.bits, below.device)
    scales = _storable((below + above) / largest * shares, dtype)
    centring = largest / 2 + (below - above) / (2 * scales)
    if scheme.zero_points == "integer":
        zero_points = torch.cat([centring.floor(), centring.floor() + 1], -1).clamp(0, largest)
    else:
        zero_points = torch.cat([centring - 0.25, centring + 0.25], -1).to(dtype).float()
    scales = torch.cat([scales, scales], -1)
    return Grids(scales, scales, zero_points)


@cache
def _shares_of_range(bits: int, device: torch.device) -> Tensor:
    """How much of a group's range a grid covers. Fewer bits gain more from clipping."""
    least = {2: 0.4, 3: 0.6, 4: 0.75, 5: 0.85}.get(bits, 0.92)
    return torch.linspace(1.05, least, _SIZES_OF_GRIDS, device=device)


@cache
def _stretches(scale_type: torch.dtype, device: torch.device) -> Tensor:
    """A float's values are uneven, so a grid that is wider than the group may fit it better."""
    if scale_type == torch.float8_e8m0fnu:
        return torch.tensor([0.5, 1, 2], device=device)
    return torch.logspace(-0.3, 0.9, 16, base=2, device=device)


def _storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest positive scales that the type holds."""
    least_of_all = 2.0**-100  # It keeps clear of float32's subnormals.
    if dtype == torch.float8_e8m0fnu:
        exponents = scales.clamp(min=least_of_all).log2().round().int()
        return ((exponents + 127) << 23).view(torch.float32)
    limits = torch.finfo(dtype)
    return scales.clamp(max(limits.tiny * limits.eps, least_of_all), limits.max).to(dtype).float()
