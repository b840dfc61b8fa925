"""Checks each element of a product against float64, on the device that made it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from needlefish._quantized_weight import QuantizedWeight, describe_scheme

# Rounding errors meet the random signs of x, so by Hoeffding's inequality their sum passes this
# many times their root sum of squares in about one element of 10¹⁴. A bound that adds up absolute
# values instead is so loose at large K that a whole group could go missing within it.
_DEVIATIONS = 8
# Enough to fill a GPU, and few enough to stay in a CPU's caches.
_CHUNK_ELEMENTS = {"cuda": 1 << 25, "cpu": 1 << 19}
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Accuracy:
    error: float  # The largest error over the largest exact magnitude.
    correct: bool  # Whether every element is within its bound.


class Reference:
    """The exact weight, decoded by PyTorch alone."""

    def __init__(self, weight: QuantizedWeight, device: torch.device) -> None:
        facts = describe_scheme("bench", weight.scheme)
        k = weight.shape[1]
        self._codes = weight.codes.to(device)
        self._values = _code_values(weight.scheme).to(device)
        self._scales = _exact_scales(weight, device)
        self._scale_type = weight.scales.dtype
        self._zero_points = None if weight.zero_points is None else weight.zero_points.to(device)
        if self._zero_points is None and facts.zero_code:
            self._values -= facts.zero_code
        # A float zero point's distance to its nearest code is rounded too, twice at most. No
        # weight is fewer steps from zero than that distance.
        self._roundings = 3 if facts.zero_points == "float" else 1
        group = weight.group_index
        if group is None:
            group = torch.arange(k) // (facts.group_size or k)
        self._group = group.to(device, torch.int64)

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
        relative = self._roundings * rounding + (x.shape[1] + 16) * 2.0**-24  # Sums are float32.
        if x.is_cuda and self._scale_type in {torch.float32, torch.float16} - {x.dtype}:
            relative += 2.0**-15  # The kernels hold such a scale as the sum of two of x's type.
        x = x.double()
        x_squared = x.square()

        # These stay on the device, and keep a NaN.
        largest = x.new_tensor(limits.smallest_normal)
        errors = x.new_zeros(len(contenders))
        excesses = x.new_zeros(len(contenders))
        for rows in self._row_chunks(max(x.shape)):
            weight = self._exact(rows)
            exact = x @ weight.T
            squares = weight.square_().clamp_(min=limits.smallest_normal**2)  # For underflow.
            bound = _DEVIATIONS * relative * (x_squared @ squares.T).sqrt()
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
        steps = self._values[self._codes[rows].long()]
        if self._zero_points is not None:
            steps -= self._zero_points[rows][:, self._group]
        return steps.mul_(self._scales[rows][:, self._group])

    def _row_chunks(self, width: int) -> list[slice]:
        step = max(1, _CHUNK_ELEMENTS[self._codes.device.type] // width)
        return [slice(row, row + step) for row in range(0, self._codes.shape[0], step)]


def _code_values(scheme: str) -> torch.Tensor:
    """What each code stands for, before any zero point."""
    if scheme in ("nvfp4", "mxfp4"):
        magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float64)
        return torch.cat((magnitudes, -magnitudes))
    codes = torch.arange(256).to(torch.uint8)
    return (codes.view(torch.float8_e4m3fn) if scheme.startswith("wfp8") else codes).double()


def _exact_scales(weight: QuantizedWeight, device: torch.device) -> torch.Tensor:
    scales = weight.scales.float().to(device)
    if weight.channel_scales is None:
        return scales
    channels = weight.channel_scales.to(device)[:, None]
    return scales / channels if weight.channel_scales_divide else scales.double() * channels
