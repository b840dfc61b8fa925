"""Checks each element of a product against float64, on the device that made it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from needlefish._quantized_weight import QuantizedWeight

# Rounding errors meet the random signs of x, so by Hoeffding's inequality their sum passes this
# many times their root sum of squares in about one element of 10¹⁴. A bound that adds up absolute
# values instead is so loose at large K that a whole group could go missing within it.
_DEVIATIONS = 8
# Enough to fill a GPU, and few enough to stay in a CPU's caches.
_CHUNK_ELEMENTS = {"cuda": 1 << 25, "cpu": 1 << 19}


@dataclass(frozen=True)
class Accuracy:
    error: float  # The largest error over the largest exact magnitude.
    correct: bool  # Whether every element is within its bound.


class Reference:
    """The exact weight, decoded by PyTorch alone."""

    def __init__(self, weight: QuantizedWeight, device: torch.device) -> None:
        self._codes = weight.codes.to(device)
        self._scales = weight.scales.to(device)
        zero_points = weight.zero_points
        if zero_points is None:
            zero_points = torch.full(weight.scales.shape, 8, dtype=torch.uint8)
        self._zero_points = zero_points.to(device)
        self._group = weight._column_groups().to(device)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        weight = torch.empty_like(self._codes, dtype=dtype)
        for rows in self._row_chunks(self._codes.shape[1]):
            weight[rows] = self._exact(rows)
        return weight

    def check(self, x: torch.Tensor, *contenders: Sequence[torch.Tensor]) -> list[Accuracy]:
        """Judges each contender's outputs for `x Wᵀ`. The signs of x must be random."""
        distinct = [
            [first, *(y for y in others if not torch.equal(y, first))]
            for first, *others in contenders
        ]
        limits = torch.finfo(x.dtype)
        rounding = limits.eps / 2  # Of each weight to x's type, and of the result.
        summing = (x.shape[1] + 16) * 2.0**-24  # In float32.
        x = x.double()
        x_squared = x.square()

        # These stay on the device, and keep a NaN.
        largest = x.new_tensor(limits.smallest_normal)
        errors = x.new_zeros(len(contenders))
        excesses = x.new_zeros(len(contenders))
        for rows in self._row_chunks(max(x.shape)):
            weight = self._exact(rows)
            exact = x @ weight.T
            bound = _DEVIATIONS * (rounding + summing) * (x_squared @ weight.square().T).sqrt()
            bound += rounding * (exact.abs() + bound + limits.smallest_normal)
            largest = largest.maximum(exact.abs().max())
            for index, outputs in enumerate(distinct):
                for y in outputs:
                    error = (y[:, rows] - exact).abs()
                    errors[index] = errors[index].maximum(error.max())
                    excesses[index] = excesses[index].maximum((error - bound).max())
        errors = (errors / largest).nan_to_num(nan=torch.inf, posinf=torch.inf)
        return list(map(Accuracy, errors.tolist(), (excesses <= 0).tolist()))

    def _exact(self, rows: slice) -> torch.Tensor:
        steps = self._codes[rows].double() - self._zero_points[rows][:, self._group]
        return steps.mul_(self._scales[rows][:, self._group])

    def _row_chunks(self, width: int) -> list[slice]:
        step = max(1, _CHUNK_ELEMENTS[self._codes.device.type] // width)
        return [slice(row, row + step) for row in range(0, self._codes.shape[0], step)]
