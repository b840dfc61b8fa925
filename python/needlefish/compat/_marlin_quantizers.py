"""Upstream's reference quantisers, rounding for rounding. A weight is [K, N] here."""

import torch
from torch import Tensor

from needlefish.compat._checks import FLOATS, INTEGERS, Checks
from needlefish.compat._marlin_24 import SPARSE_TILE_INPUTS, inject_24, pack_to_marlin_24
from needlefish.compat._marlin_packing import count_groups, pack_in_order
from needlefish.compat._marlin_setup import marlin_make_empty_g_idx
from needlefish.compat._orders import (
    CHANNEL_SCALES,
    DENSE,
    GROUPED_SCALES,
    QQQ_CHANNEL,
    QQQ_GROUPED,
    TILE_CHANNELS,
    TILE_INPUTS,
    WORD,
    scale_order,
)
from needlefish.compat._rounding import divide, over
from needlefish.compat._scalar_types import BIASED_TYPES, ScalarType

_LEAST_RANGE = 1e-5


def quantize_weights(
    w: Tensor, quant_type: ScalarType, group_size: int, zero_points: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the dequantised weight, int32 codes, [G, N] scales, and zero points or None."""
    check = Checks("quantize_weights")
    check.instance("quant_type", quant_type, ScalarType)
    if not zero_points:
        check.one_of("quant_type, without zero points,", quant_type, BIASED_TYPES)
    groups = _groups_of(check, w, group_size)
    low, high = groups.aminmax(dim=1, keepdim=True)
    least, most = quant_type.min(), quant_type.max()
    if zero_points:
        scales = over((high - low).clamp(min=_LEAST_RANGE), most)
        # The abs is wrong for a group that is all positive, but upstream's results have it.
        zeros = divide(low, scales).abs().round().clamp(least, most)
    else:
        scales = torch.maximum(over(high, most).abs(), over(low, least).abs())
        zeros = torch.zeros_like(scales)
    check.finite("the scales of w", scales[:, 0])  # A range can overflow float16.
    values = (divide(groups, scales).round().float() + zeros).clamp(least, most)
    return (
        ((values - zeros).to(w.dtype) * scales).flatten(0, 1),
        values.int().flatten(0, 1) + quant_type.bias,
        scales[:, 0],
        zeros[:, 0].int() if zero_points else None,
    )


def gptq_quantize_weights(
    w: Tensor, quant_type: ScalarType, group_size: int, act_order: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns `w_ref, q, s, g_idx, rand_perm`. Act-order shuffles the rows at random."""
    w_ref, codes, scales, _ = quantize_weights(w, quant_type, group_size)
    if not act_order:
        g_idx, rand_perm = (marlin_make_empty_g_idx(w.device) for _ in range(2))
        return w_ref, codes, scales, g_idx, rand_perm
    rule = f"be from 1 to K - 1 = {len(w) - 1} with act_order"
    Checks("gptq_quantize_weights").require(len(scales) > 1, "group_size", rule, group_size)
    rand_perm = torch.randperm(len(w), device="cpu").to(w.device)
    return w_ref[rand_perm], codes[rand_perm], scales, (rand_perm // group_size).int(), rand_perm


def sort_weights(q_w: Tensor, g_idx: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns both in the order of their groups, and the int32 indices of that stable sort."""
    check = Checks("sort_weights")
    check.tensor("q_w", q_w, shape=("K", "N"))
    check.tensor("g_idx", g_idx, INTEGERS, (len(q_w),))
    sorted_groups, indices = g_idx.sort(stable=True)
    return q_w[indices], sorted_groups, indices.int()


def marlin_quantize(
    w: Tensor, quant_type: ScalarType, group_size: int, act_order: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns `w_ref, marlin_q, marlin_s, g_idx, sort_indices, rand_perm`."""
    _check_tiles(Checks("marlin_quantize"), w)
    w_ref, codes, scales, g_idx, rand_perm = gptq_quantize_weights(
        w, quant_type, group_size, act_order
    )
    sort_indices = marlin_make_empty_g_idx(w.device)
    if act_order:
        codes, g_idx, sort_indices = sort_weights(codes, g_idx)
    return w_ref, *_in_tiles(codes, scales, quant_type), g_idx, sort_indices, rand_perm


def awq_marlin_quantize(
    w: Tensor, quant_type: ScalarType, group_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `w_ref, marlin_q, marlin_s, marlin_zp`."""
    _check_tiles(Checks("awq_marlin_quantize"), w)
    w_ref, codes, scales, zeros = quantize_weights(w, quant_type, group_size, zero_points=True)
    assert zeros is not None
    bits = quant_type.size_bits
    marlin_zp = pack_in_order(GROUPED_SCALES.arrange(zeros), WORD[bits], bits)
    return w_ref, *_in_tiles(codes, scales, quant_type), marlin_zp


def marlin_24_quantize(
    w: Tensor, quant_type: ScalarType, group_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Prunes by magnitude first. Returns `w_ref, marlin_q, meta, marlin_s`."""
    check = Checks("marlin_24_quantize")
    _check_tiles(check, w, SPARSE_TILE_INPUTS)
    pruned, _ = inject_24(w, *w.shape)
    w_ref, codes, scales, _ = quantize_weights(pruned, quant_type, group_size)
    marlin_q, marlin_s, meta = pack_to_marlin_24(codes, scales, quant_type.size_bits, group_size)
    return w_ref, marlin_q, meta, marlin_s


def marlin_qqq_quantize(
    w: Tensor, num_bits: int, group_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `w_ref, marlin_q, s_group, s_channel`, for a float16 weight."""
    check = Checks("marlin_qqq_quantize")
    check.one_of("num_bits", num_bits, (4,))
    check.tensor("w", w, (torch.float16,))
    _check_tiles(check, w)
    groups = _groups_of(check, w, group_size)
    return _qqq_by_channel(w) if len(groups) == 1 else _qqq_by_group(check, groups)


def _qqq_by_channel(w: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scales = over(w.abs().amax(dim=0, keepdim=True), 7)
    values = divide(w, scales).round().clamp(-7, 7)
    # The kernel reads a two's complement nibble as the top of a byte: 16 times its value.
    marlin_q = pack_in_order(values.int() & 0xF, QQQ_CHANNEL, 4)
    return values * scales, marlin_q, w.new_empty(0), CHANNEL_SCALES.arrange(scales / 16).float()


def _qqq_by_group(check: Checks, groups: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scales = (groups.abs().amax(dim=1, keepdim=True).float() * (2 / 15)).half()
    values = divide(groups, scales).round().clamp(-8, 7)
    in_4_bits = (values * scales).flatten(0, 1)
    channels = over(in_4_bits.abs().amax(dim=0, keepdim=True), 127)
    check.finite("the scales of w", channels)  # -8 times a scale can overflow float16.
    # A subnormal scale may round down so far that the GEMM's int8 would wrap. Take the next one up.
    folded = (values.float() * divide(scales, channels).float()).round().flatten(0, 1)
    fits = ((folded >= -128) & (folded <= 127)).all(dim=0)
    channels = (channels.view(torch.int16) + ~fits).view(torch.float16)
    in_8_bits = divide(in_4_bits, channels).round().clamp(-128, 127) * channels
    return (
        in_8_bits,
        pack_in_order(values.flatten(0, 1) + 8, QQQ_GROUPED, 4),
        GROUPED_SCALES.arrange(divide(scales[:, 0], channels)),
        CHANNEL_SCALES.arrange(channels).float(),
    )


def _groups_of(check: Checks, w: Tensor, group_size: int) -> Tensor:
    """[G, group size, N]."""
    check.tensor("w", w, FLOATS, ("K", "N"))
    check.multiple("the K of w", len(w), 1)
    check.finite("w", w)
    return torch.unflatten(w, 0, (count_groups(check, len(w), group_size), -1))


def _check_tiles(check: Checks, w: Tensor, tile_inputs: int = TILE_INPUTS) -> None:
    check.tensor("w", w, FLOATS, ("K", "N"))
    check.multiple("the K of w", w.shape[0], tile_inputs)
    check.multiple("the N of w", w.shape[1], TILE_CHANNELS)


def _in_tiles(codes: Tensor, scales: Tensor, quant_type: ScalarType) -> tuple[Tensor, Tensor]:
    bits = quant_type.size_bits
    return pack_in_order(codes, DENSE[bits], bits), scale_order(len(scales)).arrange(scales)
