"""The Marlin family's stored weights, checked and turned into `QuantizedWeight`s."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import INTEGERS, Scheme, ZeroPoints
from needlefish.compat._checks import FLOATS, INT32, Checks
from needlefish.compat._marlin_24 import SPARSE_TILE_INPUTS, check_meta, expand_codes
from needlefish.compat._marlin_packing import check_permutation, tiled_sizes, unpack_in_order
from needlefish.compat._orders import (
    CHANNEL_SCALES,
    DENSE,
    GROUPED_SCALES,
    QQQ_CHANNEL,
    QQQ_GROUPED,
    WORD,
    scale_order,
    sparse_scale_order,
)
from needlefish.compat._quads import QUAD
from needlefish.compat._rounding import E4M3
from needlefish.compat._scalar_types import BIASED_TYPES, ZERO_POINT_TYPES, ScalarType


class StoredWeight(NamedTuple):
    """Tensors whose types and shapes agree. Only `decode` reads their values."""

    k: int
    n: int
    decode: Callable[[], QuantizedWeight]


def from_gptq_marlin(
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_q_type: ScalarType,
    b_zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    perm: Tensor | None = None,
) -> QuantizedWeight:
    """Takes the weight of `gptq_marlin_gemm`, from any device. An empty tensor counts as None."""
    check = Checks("from_gptq_marlin")
    return dense_weight(check, b_q_weight, b_scales, b_q_type, b_zeros, g_idx, perm).decode()


def from_marlin_24(
    b_q_weight: Tensor, b_meta: Tensor, b_scales: Tensor, b_q_type: ScalarType
) -> QuantizedWeight:
    """Takes the weight of `gptq_marlin_24_gemm`, from any device."""
    return sparse_weight(Checks("from_marlin_24"), b_q_weight, b_meta, b_scales, b_q_type).decode()


def from_fp8_marlin(b_q_weight: Tensor, b_scales: Tensor) -> QuantizedWeight:
    """Takes the weight of `fp8_marlin_gemm`, from any device."""
    return fp8_weight(Checks("from_fp8_marlin"), b_q_weight, b_scales).decode()


def from_marlin_qqq(b_q_weight: Tensor, s_ch: Tensor, s_group: Tensor) -> QuantizedWeight:
    """Takes the weight of `marlin_qqq_gemm`, from any device."""
    return qqq_weight(Checks("from_marlin_qqq"), b_q_weight, s_ch, s_group).decode()


def dense_weight(
    check: Checks,
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_q_type: int,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
) -> StoredWeight:
    zeros = _unless_empty(check, "b_zeros", b_zeros)
    groups, columns = _unless_empty(check, "g_idx", g_idx), _unless_empty(check, "perm", perm)
    if zeros is None:
        bits = _bits_of(check, "b_q_type, without b_zeros,", b_q_type, BIASED_TYPES)
    else:
        bits = _bits_of(check, "b_q_type, with b_zeros,", b_q_type, ZERO_POINT_TYPES)
    k, n = tiled_sizes(check, "b_q_weight", b_q_weight, bits)
    count = _count_groups(check, "b_scales", b_scales, n, k if groups is None else None)
    if zeros is not None and zeros.is_floating_point():
        check.tensor("b_zeros", zeros, (b_scales.dtype,), (count, n))
    elif zeros is not None:
        check.tensor("b_zeros", zeros, INT32, (count, n * bits // 32))
    for name, indices in (("g_idx", groups), ("perm", columns)):
        if indices is not None:
            check.tensor(name, indices, INT32, (k,))
    is_paired = (groups is None) == (columns is None)
    check.require(is_paired, "g_idx and perm", "be both empty or both [K]", "one of each")

    def decode() -> QuantizedWeight:
        check.finite("b_scales", b_scales)
        codes, group_index = unpack_in_order(b_q_weight, DENSE[bits], bits), None
        if groups is not None and columns is not None:
            check.below("g_idx", groups, count)
            check_permutation(check, "perm", columns)
            unsorted = columns.argsort()
            codes, group_index = codes[unsorted], groups[unsorted]
        kind, zero_points = _zero_points(check, zeros, bits)
        scheme = Scheme(INTEGERS[bits], group_size=_group_size(k, count), zero_points=kind)
        scales = scale_order(count).restore(b_scales)
        return QuantizedWeight(str(scheme), codes.T, scales.T, zero_points, group_index)

    return StoredWeight(k, n, decode)


def sparse_weight(
    check: Checks, b_q_weight: Tensor, b_meta: Tensor, b_scales: Tensor, b_q_type: int
) -> StoredWeight:
    bits = _bits_of(check, "b_q_type", b_q_type, BIASED_TYPES)
    k, n = tiled_sizes(check, "b_q_weight", b_q_weight, bits, SPARSE_TILE_INPUTS)
    check_meta(check, "b_meta", b_meta, k, n)
    count = _count_groups(check, "b_scales", b_scales, n, k)
    check.multiple("the size of the groups of b_scales", k // count, QUAD)

    def decode() -> QuantizedWeight:
        check.finite("b_scales", b_scales)
        codes = expand_codes(check, b_q_weight, "b_meta", b_meta, bits)
        scales = sparse_scale_order(count).restore(b_scales)
        scheme = Scheme(INTEGERS[bits], group_size=_group_size(k, count), sparsity="weights")
        return QuantizedWeight(str(scheme), codes, scales.T)

    return StoredWeight(k, n, decode)


def fp8_weight(check: Checks, b_q_weight: Tensor, b_scales: Tensor) -> StoredWeight:
    k, n = tiled_sizes(check, "b_q_weight", b_q_weight, 8)
    check.tensor("b_scales", b_scales, FLOATS, (1, n))

    def decode() -> QuantizedWeight:
        check.finite("b_scales", b_scales)
        codes = unpack_in_order(b_q_weight, DENSE[8], 8)
        check.finite("the codes of b_q_weight", codes.view(E4M3))
        return QuantizedWeight("wfp8a16", codes.T, CHANNEL_SCALES.restore(b_scales).T)

    return StoredWeight(k, n, decode)


def qqq_weight(check: Checks, b_q_weight: Tensor, s_ch: Tensor, s_group: Tensor) -> StoredWeight:
    k, n = tiled_sizes(check, "b_q_weight", b_q_weight, 4)
    check.quantized_inputs("b_q_weight", k)
    check.vector("s_ch", s_ch, (torch.float32,), n)
    is_grouped = _unless_empty(check, "s_group", s_group) is not None
    if is_grouped:
        check.tensor("s_group", s_group, (torch.float16,))
        _count_groups(check, "s_group", s_group, n, k)

    def decode() -> QuantizedWeight:
        check.finite("s_ch", s_ch)
        channels = CHANNEL_SCALES.restore(s_ch.reshape(1, n))
        if not is_grouped:  # Two's complement nibbles, which stand for 16 times their value.
            codes = unpack_in_order(b_q_weight, QQQ_CHANNEL, 4) ^ 8
            return QuantizedWeight("w4a8", codes.T, 16 * channels.T)
        check.finite("s_group", s_group)
        return QuantizedWeight(
            str(Scheme(INTEGERS[4], "int8", _group_size(k, len(s_group)))),
            unpack_in_order(b_q_weight, QQQ_GROUPED, 4).T,
            GROUPED_SCALES.restore(s_group).T,
            channel_scales=channels[0],
        )

    return StoredWeight(k, n, decode)


def _zero_points(
    check: Checks, zeros: Tensor | None, bits: int
) -> tuple[ZeroPoints, Tensor | None]:
    """Returns their kind, and their values as [N, G]."""
    if zeros is None:
        return "none", None
    if zeros.is_floating_point():
        check.finite("b_zeros", zeros)
        return "float", scale_order(len(zeros)).restore(zeros).T
    return "integer", GROUPED_SCALES.restore(unpack_in_order(zeros, WORD[bits], bits)).T


def _unless_empty(check: Checks, name: str, tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    check.tensor(name, tensor)
    return tensor if tensor.numel() else None


def _bits_of(check: Checks, name: str, b_q_type: int, allowed: tuple[ScalarType, ...]) -> int:
    # It comes through the dispatcher as a plain int.
    known = next((each for each in ScalarType if each.id == b_q_type), b_q_type)
    check.one_of(name, known, allowed)
    return ScalarType(known).size_bits


def _count_groups(check: Checks, name: str, scales: Tensor, n: int, k: int | None) -> int:
    """`k` is None if the groups may be uneven."""
    check.tensor(name, scales, FLOATS, ("G", n))
    count = scales.shape[0]
    check.multiple(f"the rows of {name}", count, 1)
    if k is not None:
        check.require(k % count == 0, f"the rows of {name}", f"divide K = {k}", count)
    return count


def _group_size(k: int, count: int) -> int:
    return (k + count - 1) // count if count > 1 else 0
