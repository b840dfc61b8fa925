"""The Marlin family's products. Each takes a `workspace`, and neither reads nor writes it."""

import torch
from torch import Tensor

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish.compat import _in_place
from needlefish.compat._checks import FLOATS, Checks
from needlefish.compat._in_place import HALVES, Product
from needlefish.compat._marlin_weights import (
    StoredWeight,
    dense_weight,
    fp8_weight,
    qqq_weight,
    sparse_weight,
)
from needlefish.compat._native import multiply, sum_products
from needlefish.compat._registration import Plan, operator
from needlefish.compat._scalar_types import ScalarType


@operator
def gptq_marlin_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_zeros: Tensor,
    g_idx: Tensor,
    perm: Tensor,
    workspace: Tensor,
    b_q_type: int,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool,
    has_zp: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Plan[Tensor]:
    """Returns `a` times 4- or 8-bit weights, in a's type. Sums are always float32."""
    check = Checks("gptq_marlin_gemm")
    check.tensor("a", a, FLOATS, ("size_m", "size_k"))
    has_zeros = b_zeros.numel() > 0
    rule = "say whether b_zeros has elements"
    check.require(has_zp == bool(has_zeros), "has_zp", rule, has_zp)
    rule = "say whether b_zeros holds floats"
    are_floats = has_zp and b_zeros.is_floating_point()
    check.require(is_zp_float == are_floats, "is_zp_float", rule, is_zp_float)
    weight = dense_weight(check, b_q_weight, b_scales, b_q_type, b_zeros, g_idx, perm)
    _check_sizes(check, a, weight, workspace, size_m, size_n, size_k)
    if is_k_full:
        rule = "divide K if is_k_full"
        count = b_scales.shape[0]
        check.require(weight.k % count == 0, "the rows of b_scales", rule, count)
        if g_idx.numel():
            weight = _with_equal_groups(check, weight, g_idx, weight.k // count)
    product = Product(
        _integer_form(b_q_type),
        a,
        weight.n,
        b_q_weight,
        zero_points=b_zeros if has_zp else None,
        source_columns=perm if perm.numel() else None,
    )
    groups = None if is_k_full or not g_idx.numel() else g_idx
    return _plan_product(check, weight, product, b_scales, groups)


@operator
def gptq_marlin_24_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_meta: Tensor,
    b_scales: Tensor,
    workspace: Tensor,
    b_q_type: int,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Plan[Tensor]:
    """Returns `a` times 2:4 sparse weights, in a's type. `size_k` counts the pruned ones too."""
    check = Checks("gptq_marlin_24_gemm")
    check.tensor("a", a, FLOATS, ("size_m", "size_k"))
    weight = sparse_weight(check, b_q_weight, b_meta, b_scales, b_q_type)
    _check_sizes(check, a, weight, workspace, size_m, size_n, size_k)
    product = Product(_integer_form(b_q_type), a, weight.n, b_q_weight, patterns=b_meta)
    return _plan_product(check, weight, product, b_scales)


@operator
def fp8_marlin_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    workspace: Tensor,
    num_bits: int,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Plan[Tensor]:
    """Returns `a` times E4M3 weights, in a's type."""
    check = Checks("fp8_marlin_gemm")
    check.tensor("a", a, FLOATS, ("size_m", "size_k"))
    check.one_of("num_bits", num_bits, (8,))
    weight = fp8_weight(check, b_q_weight, b_scales)
    _check_sizes(check, a, weight, workspace, size_m, size_n, size_k)
    return _plan_product(check, weight, Product("marlin_fp8", a, weight.n, b_q_weight), b_scales)


@operator
def marlin_qqq_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    s_tok: Tensor,
    s_ch: Tensor,
    s_group: Tensor,
    workspace: Tensor,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Plan[Tensor]:
    """Returns int8 `a` times 4-bit weights, in float16. An empty `s_group` means per channel."""
    check = Checks("marlin_qqq_gemm")
    check.tensor("a", a, (torch.int8,), ("size_m", "size_k"))
    stored = qqq_weight(check, b_q_weight, s_ch, s_group)
    _check_sizes(check, a, stored, workspace, size_m, size_n, size_k)
    check.vector("s_tok", s_tok, (torch.float32,), size_m)
    y = a.new_empty((a.shape[0], stored.n), dtype=torch.float16)

    def run() -> Tensor:
        if a.is_cuda:
            channels = s_ch.reshape(1, -1)
            product = Product(
                "qqq", a, stored.n, b_q_weight, channel_scales=channels, x_scales=s_tok
            )
            if s_group.numel():
                product = _in_place.with_scales(product, s_group)
            return _in_place.multiply(y, product)
        weight = stored.decode()
        if weight.channel_scales is None:
            sums = sum_products("w4a8", a, weight.codes) * weight.scales.T
        else:
            sums = sum_products("w8a8", a, _folded_codes(check, weight)) * weight.channel_scales
        return (sums * s_tok.reshape(size_m, 1)).half()

    return Plan(y, run)


def _with_equal_groups(
    check: Checks, stored: StoredWeight, g_idx: Tensor, size: int
) -> StoredWeight:
    """A GPU takes `is_k_full` at its word, so another `g_idx` would give it other results."""

    def decode() -> QuantizedWeight:
        weight = stored.decode()
        equal = torch.arange(stored.k, device=g_idx.device) // size
        check.elements(g_idx == equal, "g_idx", f"be arange(K) // {size} if is_k_full", g_idx)
        return weight

    return stored._replace(decode=decode)


def _folded_codes(check: Checks, weight: QuantizedWeight) -> Tensor:
    """QQQ rounds each value times its group's scale to an int8. Float32 holds that product."""
    values = torch.unflatten(weight.codes, 1, (weight.scales.shape[1], -1)).float() - 8
    folded = (values * weight.scales[..., None]).round().flatten(1)
    rule = "take each weight to an int8"
    check.elements((folded >= -128) & (folded <= 127), "s_group", rule, folded)
    return (folded + 128).to(torch.uint8)


def _check_sizes(
    check: Checks,
    a: Tensor,
    weight: StoredWeight,
    workspace: Tensor,
    size_m: int,
    size_n: int,
    size_k: int,
) -> None:
    check.size("size_m", size_m, a.shape[0], "a")
    check.size("size_k", size_k, a.shape[1], "a")
    check.size("size_k", size_k, weight.k, "b_q_weight")
    check.size("size_n", size_n, weight.n, "b_q_weight")
    check.tensor("workspace", workspace)  # Its device has a say in which kernel runs.


def _integer_form(b_q_type: int) -> str:
    return f"marlin_int{ScalarType(b_q_type).size_bits}"


def _plan_product(
    check: Checks,
    weight: StoredWeight,
    product: Product,
    b_scales: Tensor,
    groups: Tensor | None = None,
) -> Plan[Tensor]:
    a = product.x
    y = a.new_empty((a.shape[0], weight.n))
    if not a.is_cuda:
        return Plan(y, lambda: multiply(a, weight.decode()))
    check.tensor("a", a, HALVES)
    check.tensor("b_scales", b_scales, (a.dtype,))
    return Plan(y, lambda: _in_place.multiply(y, _in_place.with_scales(product, b_scales, groups)))
