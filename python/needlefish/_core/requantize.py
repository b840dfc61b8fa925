"""Adds a change to a quantised weight, so that the sum packs to the same layout."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from needlefish._core.quantized_weight import (
    UNQUANTIZED,
    QuantizedWeight,
    plain_group_index,
    quantize,
)
from needlefish._core.scheme import Scheme

_FP8_NAN = 0x7F  # With either sign.
_SEED = 0x9E3779B9  # Unlike any that made the change, which the draws must not depend on.


def with_change(weight: QuantizedWeight, change: Tensor) -> QuantizedWeight:
    """Returns `weight + change`, quantised again. The work is done on the device of `change`.

    Rounding to nearest would undo a change of under half a step, as an adapter's usually is. So the
    scales then stay, and each code moves with the probability that keeps the change on average.
    """
    change = change.float()
    if not change.isfinite().all():
        raise ValueError("what is added to a PackedWeight must be finite, got NaN or infinity")
    if weight.scheme != UNQUANTIZED and (codes := _rounded_at_random(weight, change)) is not None:
        return replace(weight, codes=codes)
    return _with_new_scales(weight.dequantize() + change.cpu(), weight)


def _rounded_at_random(weight: QuantizedWeight, change: Tensor) -> Tensor | None:
    """The new codes, or None if the change is so large that it needs new scales."""
    scheme, device = Scheme.parse(weight.scheme), change.device
    codes, levels = (each.to(device) for each in _levels(scheme, weight.scales.dtype))
    level_of_code = torch.zeros(256, device=device).index_put_((codes.int(),), levels)
    scales = _scale_of_each(weight, scheme, device)
    moves = torch.where(scales == 0, 0, change / scales)
    if scheme.prunes_weights:
        moves *= weight.dequantize().to(device) != 0
    targets = level_of_code[weight.codes.to(device).int()] + moves
    above = torch.searchsorted(levels, targets, right=True, out_int32=True)
    above.clamp_(1, len(levels) - 1)
    steps = levels[above] - levels[above - 1]
    if 2 * change.norm() >= (steps * scales).norm():
        return None
    # A fixed seed makes it repeat. Opposite changes mirror each other, so that they nearly cancel.
    generator = torch.Generator(device).manual_seed(_SEED)
    draws = torch.rand(change.shape, generator=generator, device=device)
    part = (targets - levels[above - 1]) / steps
    goes_up = torch.where(moves < 0, draws >= 1 - part, draws < part)
    return codes[above - 1 + goes_up.int()].cpu()


def _levels(scheme: Scheme, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """Every code and its unscaled value, in the order of the values."""
    codes = torch.arange(2**scheme.bits, device="cpu").to(torch.uint8)
    if scheme.has_fp8_weights:
        codes = codes[codes & _FP8_NAN != _FP8_NAN]
    plain = Scheme(scheme.weight, group_size=scheme.group_size)
    groups = math.ceil(len(codes) / (plain.group_size or len(codes)))
    ones = torch.ones(1, groups, device="cpu").to(scale_type)
    levels, order = QuantizedWeight(str(plain), codes[None], ones).dequantize()[0].sort()
    is_kept = (levels != 0) | ~levels.signbit()  # Only +0 can mark a pruned weight.
    return codes[order][is_kept], levels[is_kept]


def _scale_of_each(weight: QuantizedWeight, scheme: Scheme, device: torch.device) -> Tensor:
    """float32 [N, K]."""
    scales, groups = weight.scales.float(), weight.group_index
    if weight.channel_scales is not None:
        channels = weight.channel_scales[:, None]
        scales = scales / channels if weight.channel_scales_divide else scales * channels
    if groups is None:
        groups = plain_group_index(scheme, weight.shape[1])
    return scales.to(device)[:, groups.to(device)]


def _with_new_scales(values: Tensor, like: QuantizedWeight) -> QuantizedWeight:
    """Rounds float32 values to nearest, in the same groups and with the same type of scales."""
    scheme = Scheme.parse(like.scheme)
    # `quantize` takes the type of the scales from that of the values.
    if like.scales.dtype == torch.float16 or like.codes.dtype == torch.bfloat16:
        values = values.to(like.scales.dtype)
    order = _order_of_groups(like, scheme)
    weight = quantize(
        values if order is None else values[:, order],
        like.scheme,
        input_scale=like.input_scale,
        input_zero_point=like.input_zero_point,
    )
    changes: dict[str, Any] = {"scales": weight.scales.to(like.scales.dtype)}
    if scheme.has_float_zero_points and weight.zero_points is not None:
        changes["zero_points"] = weight.zero_points.to(like.scales.dtype)
    if order is not None:
        changes |= {"codes": weight.codes[:, order.argsort()], "group_index": like.group_index}
    if like.channel_scales is not None and weight.channel_scales is None:
        changes["channel_scales"] = torch.ones_like(like.channel_scales)
        changes["channel_scales_divide"] = like.channel_scales_divide
    return replace(weight, **changes)


def _order_of_groups(weight: QuantizedWeight, scheme: Scheme) -> Tensor | None:
    """The order of the columns that makes each group consecutive, if they are not so already."""
    if weight.group_index is None:
        return None
    groups, order = weight.group_index.sort(stable=True)
    if not torch.equal(groups, plain_group_index(scheme, len(groups))):
        raise ValueError(
            f"a weight can be quantised again only if its groups are whole, got {weight}"
        )
    return order
