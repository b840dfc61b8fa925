"""The kinds of weight and of call that the benchmark times."""

from dataclasses import dataclass, replace

import torch

from needlefish._bench.token_reference import highest_code
from needlefish._core.quantized_weight import QuantizedWeight, quantize
from needlefish._core.scheme import parse_scheme

_SPREAD = 0.02  # A language model's weights have about this standard deviation.
# The quantiser's scales have 16 bits. This fills the low bits of wider ones, so that they count.
_WIDENING = 1.001
# What calibration might find for a standard normal x: a few of its values are clipped.
_STATIC_RANGE = 4.0
_STATIC_ZERO_POINT = -1


@dataclass(frozen=True)
class Variant:
    scheme: str
    scale_type: torch.dtype
    act_order: bool
    quantized_input: bool = False
    fast_accum: bool = False

    @staticmethod
    def checked(
        scheme: str,
        scale_type: torch.dtype | None,
        act_order: bool,
        x_type: torch.dtype,
        quantized_input: bool = False,
        fast_accum: bool = False,
    ) -> "Variant":
        parsed = parse_scheme("bench", scheme)
        if scale_type and parsed.scale_type:
            raise ValueError(f"--scale-dtype needs a scheme with a choice of scales, got {scheme}")
        if act_order and not parsed.group_size:
            raise ValueError(f"--act-order needs a scheme with groups, got {scheme}")
        if act_order and parsed.activation_group_size:
            raise ValueError(f"--act-order excludes groups of activations, got {scheme}")
        if quantized_input and not parsed.quantizes_activations:
            raise ValueError(f"--quantized-input needs quantised activations, got {scheme}")
        if quantized_input and parsed.prunes_activations:
            raise ValueError(f"--quantized-input would time the dense kernel, got {scheme}")
        may_fold = parsed.quantizes_activations and parsed.group_size and parsed.bits <= 4
        if fast_accum and not (parsed.has_fp8_activations or may_fold):
            raise ValueError(
                "--fast-accum needs FP8 activations, or integer ones and grouped weights of up to "
                f"4 bits, got {scheme}"
            )
        scale_type = parsed.scale_type or scale_type or _half_type(x_type)
        return Variant(scheme, scale_type, act_order, quantized_input, fast_accum)

    def groups(self, k: int) -> int:
        return -(-k // self._group_size(k))

    def random_weight(self, n: int, k: int, generator: torch.Generator) -> QuantizedWeight:
        device = generator.device
        dtype = _half_type(self.scale_type)  # The quantiser's scales follow it.
        values = torch.randn((n, k), generator=generator, device=device, dtype=dtype)
        parsed = parse_scheme("bench", self.scheme)
        static_scale = _STATIC_RANGE / highest_code(parsed)
        weight = quantize(
            values.mul_(_SPREAD),
            self.scheme,
            input_scale=static_scale if parsed.has_input_scale else None,
            input_zero_point=_STATIC_ZERO_POINT if parsed.has_input_zero_point else None,
        )
        if self.scale_type == torch.float32 and not parsed.scale_type:
            zero_points = weight.zero_points
            if zero_points is not None and zero_points.is_floating_point():
                zero_points = zero_points.float() * _WIDENING
            scales = weight.scales.float() * _WIDENING
            weight = replace(weight, scales=scales, zero_points=zero_points)
        if self.act_order:
            order = torch.randperm(k, generator=generator, device=device)
            weight = replace(weight, group_index=order.cpu().int() // self._group_size(k))
        return weight

    def _group_size(self, k: int) -> int:
        return parse_scheme("bench", self.scheme).group_size or k


def _half_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float16 else torch.bfloat16
