"""Checks each element of a product against float64, on the device that made it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from needlefish._bench.token_reference import TokenReference
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import MXFP4, NVFP4, Scheme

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


@dataclass(frozen=True)
class _Allowance:
    """How far a product may be off in each weight, as if that alone were rounded."""

    relative: float
    least_weight: float = 0  # One that is smaller underflows, and counts as this.
    of_largest: float = 0  # Beyond that, this share of its channel's largest magnitude.
    most_steps: float | None = None  # But no more than this many of its own group's steps.
    pools_tokens: bool = False  # Whether each channel is also judged over all of its tokens.


class Reference:
    """The exact weight, decoded by PyTorch alone."""

    def __init__(self, weight: QuantizedWeight, device: torch.device) -> None:
        scheme = self._scheme = Scheme.parse(weight.scheme)
        k = weight.shape[1]
        self._tokens = TokenReference(weight)
        self._is_on_gpu = device.type == "cuda"
        self._codes = weight.codes.to(device)
        self._values = _code_values(self._scheme).to(device)
        self._scales = _exact_scales(weight, device)
        self._scale_type = weight.scales.dtype
        self._zero_points = None if weight.zero_points is None else weight.zero_points.to(device)
        if self._zero_points is None and scheme.is_integer:
            self._values -= scheme.weight.zero_code
        # A float zero point's distance to its nearest code is rounded too, twice at most. No
        # weight is fewer steps from zero than that distance.
        # A GPU also rounds a table's values, and the scales of tables and of superblocks.
        self._roundings = 3 if scheme.has_float_zero_points or scheme.has_table else 1
        self._roundings += bool(scheme.multiplier_bits)
        group = weight.group_index
        if group is None:
            group = torch.arange(k) // (scheme.group_size or k)
        self._group = group.to(device, torch.int64)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        weight = torch.empty_like(self._codes, dtype=dtype)
        for rows in self._row_chunks(self._codes.shape[1]):
            weight[rows] = self._exact(rows)
        return weight

    def check(self, x: torch.Tensor, *contenders: Sequence[torch.Tensor]) -> list[Accuracy]:
        """Judges each contender's outputs for `x Wᵀ`. The signs of x must be random."""
        return self._judge(x.double(), self._decoding_to(x.dtype), contenders)

    def check_quantized(
        self,
        x: torch.Tensor,
        tokens: QuantizedActivations,
        outputs: Sequence[torch.Tensor],
        configuration: str,
        fast_accum: bool = False,
    ) -> Accuracy:
        """Judges `tokens` as the codes of x, and `outputs` as the product of those codes."""
        allowance = _Allowance(self._summing())
        if self._is_on_gpu:
            allowance = self._on_tensor_cores(configuration.endswith("-fold"), fast_accum)
        values, are_nearest = self._tokens.decode(x, tokens)
        (accuracy,) = self._judge(values, replace(allowance, pools_tokens=True), [outputs])
        return replace(accuracy, correct=accuracy.correct and are_nearest)

    def check_peer(
        self, x: torch.Tensor, outputs: Sequence[torch.Tensor], slack: float = 0
    ) -> Accuracy:
        """Judges another library's `x Wᵀ`, whose codes of x and order of sums are not known."""
        allowance = self._decoding_to(x.dtype)
        # It may round its scales, its zero points and the parts of K to the type of x.
        slack += 3 * torch.finfo(x.dtype).eps / 2
        if self._scheme.quantizes_activations:
            # Rounding a normal x costs about 1% of its norm in int8, and 2.7% in FP8.
            slack += 2.0**-6 if self._scheme.has_integer_activations else 2.0**-5
        allowance = replace(allowance, relative=allowance.relative + slack)
        (accuracy,) = self._judge(x.double(), allowance, [outputs])
        return accuracy

    def _summing(self) -> float:
        return (self._codes.shape[1] + 16) * 2.0**-24  # In float32.

    def _decoding_to(self, dtype: torch.dtype) -> _Allowance:
        limits = torch.finfo(dtype)
        relative = self._roundings * limits.eps / 2 + self._summing()
        if self._is_on_gpu and self._scale_type in {torch.float32, torch.float16} - {dtype}:
            relative += 2.0**-15  # The kernels hold such a scale as the sum of two of that type.
        return _Allowance(relative, limits.smallest_normal)

    def _on_tensor_cores(self, folds: bool, fast_accum: bool) -> _Allowance:
        # What the 8-bit instructions cannot take is widened to float16.
        allowance = self._decoding_to(torch.float16)
        if self._scheme.has_integer_activations:
            if not folds:
                return allowance
            codes = 0.75 if self._zero_points is None else 1
            most_steps = None if fast_accum else 0.25
            return replace(allowance, of_largest=codes / 126, most_steps=most_steps)
        # They truncate each run of 256 products by up to 2⁻⁹ of its sum of magnitudes, which is at
        # most 16 times its root sum of squares.
        relative = allowance.relative + 2.0**-5
        if fast_accum:
            relative += self._codes.shape[1] / 32 * 2.0**-13  # Each instruction truncates the sum.
        if folds:
            return replace(allowance, relative=relative + 2.0**-4, of_largest=2.0**-10 / 448)
        return replace(allowance, relative=relative)

    def _judge(
        self, x: torch.Tensor, allowance: _Allowance, contenders: Sequence[Sequence[torch.Tensor]]
    ) -> list[Accuracy]:
        distinct = [
            [first, *(y for y in others if not torch.equal(y, first))]
            for first, *others in contenders
        ]
        limits = torch.finfo(distinct[0][0].dtype)
        x_squared = x.square()
        # The same inequality for a sum of M squares. It leaves far less room than M elements do.
        pooled_limit = len(x) + _DEVIATIONS * math.sqrt(2 * len(x)) + _DEVIATIONS**2

        # These stay on the device, and keep a NaN.
        largest = x.new_tensor(limits.smallest_normal)
        errors = x.new_zeros(len(contenders))
        excesses = x.new_zeros(len(contenders))
        for rows in self._row_chunks(max(x.shape)):
            weight = self._exact(rows)
            exact = x @ weight.T
            shared = allowance.of_largest * weight.abs_().amax(dim=1, keepdim=True)
            if allowance.most_steps is not None:
                steps = self._scales[rows][:, self._group].abs()
                shared = shared.minimum(allowance.most_steps * steps)
            if self._scheme.zero_points == "minimum":  # Its two terms round before they cancel.
                weight += 2 * self._middle_weights(rows).abs()
            slack = weight.clamp_(min=allowance.least_weight).mul_(allowance.relative).add_(shared)
            spread = (x_squared @ slack.square_().T).sqrt_()
            rounding = exact.abs() + _DEVIATIONS * spread + limits.smallest_normal
            rounding *= limits.eps / 2
            largest = largest.maximum(exact.abs().max())
            for index, outputs in enumerate(distinct):
                for y in outputs:
                    error = (y[:, rows] - exact).abs()
                    errors[index] = errors[index].maximum(error.max())
                    deviations = torch.where(error <= rounding, 0, (error - rounding) / spread)
                    excess = deviations.max() - _DEVIATIONS
                    if allowance.pools_tokens:
                        excess = excess.maximum(deviations.square().sum(0).max() - pooled_limit)
                    excesses[index] = excesses[index].maximum(excess)
        errors = (errors / largest).nan_to_num(nan=torch.inf, posinf=torch.inf)
        return list(map(Accuracy, errors.tolist(), (excesses <= 0).tolist()))

    def _exact(self, rows: slice) -> torch.Tensor:
        codes = self._codes[rows]
        if codes.is_floating_point():
            return codes.double()
        steps = self._values[codes.long()]
        if self._zero_points is not None and self._scheme.zero_points == "minimum":
            steps *= self._scales[rows][:, self._group]
            return steps.add_(self._zero_points[rows][:, self._group])
        if self._zero_points is not None:
            steps -= self._zero_points[rows][:, self._group]
        return steps.mul_(self._scales[rows][:, self._group])

    def _middle_weights(self, rows: slice) -> torch.Tensor:
        """The weight of the code that kernels count a group's others from, if it has a minimum."""
        assert self._zero_points is not None
        code = self._scheme.weight.zero_code if self._is_on_gpu else 0
        return (code * self._scales[rows].double() + self._zero_points[rows])[:, self._group]

    def _row_chunks(self, width: int) -> list[slice]:
        step = max(1, _CHUNK_ELEMENTS[self._codes.device.type] // width)
        return [slice(row, row + step) for row in range(0, self._codes.shape[0], step)]


def _code_values(scheme: Scheme) -> torch.Tensor:
    """What each code stands for, before any zero point."""
    if scheme in (NVFP4, MXFP4):
        magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float64)
        return torch.cat((magnitudes, -magnitudes))
    codes = torch.arange(256).to(torch.uint8)
    is_fp8 = scheme.has_fp8_weights
    if scheme.has_table:  # Only the library has these tables.
        table = QuantizedWeight(str(Scheme(scheme.weight)), codes[None, :16], torch.ones(1, 1))
        return table.dequantize()[0].double()
    return (codes.view(torch.float8_e4m3fn) if is_fp8 else codes).double()


def _exact_scales(weight: QuantizedWeight, device: torch.device) -> torch.Tensor:
    scales = weight.scales.float().to(device)
    if weight.channel_scales is None:
        return scales
    channels = weight.channel_scales.to(device)[:, None]
    return scales / channels if weight.channel_scales_divide else scales.double() * channels
