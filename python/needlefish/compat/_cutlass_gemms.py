"""torchao's CUTLASS products. Scales and bias are applied in float32, in upstream's order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from needlefish.compat import _in_place
from needlefish.compat._checks import FLOATS, Checks
from needlefish.compat._cutlass_weights import check_int4_rows, int4_codes, int4_scheme
from needlefish.compat._in_place import HALVES, Product
from needlefish.compat._native import sum_products
from needlefish.compat._quads import QUAD
from needlefish.compat._registration import Plan, operator
from needlefish.compat._rounding import E4M3
from needlefish.compat._row_quantizers import unpack_int4
from needlefish.compat._sm90_sparse import check_stored, expand_stored

_ROW_BYTES = 16  # A GPU copies rows in multiples of this.


@operator
def rowwise_scaled_linear_cutlass_s8s4(
    input: Tensor,
    input_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Plan[Tensor]:
    """Returns int8 [..., K] times int4 [N, K / 2], by default in `input_scale`'s type."""
    return _plan_rowwise(8, input, input_scale, weight, weight_scale, bias, out_dtype)


@operator
def rowwise_scaled_linear_cutlass_s4s4(
    input: Tensor,
    input_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Plan[Tensor]:
    """Returns int4 [..., K / 2] times int4 [N, K / 2], by default in `input_scale`'s type."""
    return _plan_rowwise(4, input, input_scale, weight, weight_scale, bias, out_dtype)


@operator
def sparse24_fp8_sm90_cutlass_gemm(
    a: Tensor,
    a_mdata: Tensor,
    b: Tensor,
    *,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    swizzle_size: int = 8,
    swizzle_axis: str = "n",
    sm_count: int = 128,
) -> Plan[Tensor]:
    """Returns compressed E4M3 [M, K] times E4M3 [K, N], in bfloat16.

    The last three arguments steered upstream's schedule, and change nothing.
    """
    check, names = Checks("sparse24_fp8_sm90_cutlass_gemm"), ("a", "a_mdata")
    check.tensor("a", a, (E4M3,), ("M", "K / 2"))
    check.tensor("b", b, (E4M3,), ("K", "N"))
    m, (k, n) = a.shape[0], b.shape
    check.multiple("the K of b", k, QUAD)
    check.quantized_inputs("b", k)
    check.multiple("the N of b", n, 1)
    check_stored(check, names, a, a_mdata, k)
    for name, scale, shape in (("a_scale", a_scale, (m, 1)), ("b_scale", b_scale, (1, n))):
        if scale is not None:
            check.tensor(name, scale, (torch.float32,), shape)
    check.one_of("swizzle_axis", swizzle_axis, ("n", "m"))
    y = a.new_empty((m, n), dtype=torch.bfloat16)

    def run() -> Tensor:
        if a.is_cuda:  # Only a sparse operand can be the tensor cores' first, so it is the weight.
            product = Product(
                "sm90_fp8",
                _padded(b.T.view(torch.uint8), 2 * a.shape[1]),
                m,
                a,
                patterns=a_mdata,
                channel_scales=y.new_ones(m, dtype=torch.float32) if a_scale is None else a_scale,
                x_scales=y.new_ones(n, dtype=torch.float32) if b_scale is None else b_scale,
            )
            return _in_place.multiply(y, product)
        check.finite("b", b)
        x = expand_stored(check, names, a, a_mdata, k).view(E4M3)
        sums = sum_products("wfp8afp8", x, b.view(torch.uint8).T)
        for scale in (a_scale, b_scale):
            if scale is not None:
                sums *= scale
        return sums.bfloat16()

    return Plan(y, run)


def _plan_rowwise(
    input_bits: int,
    input: Tensor,
    input_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Plan[Tensor]:
    check = Checks(f"rowwise_scaled_linear_cutlass_s{input_bits}s4")
    check.tensor("input", input, (torch.int8,))
    check_int4_rows(check, weight, weight_scale)
    rows, n = input.shape[:-1], weight.shape[0]
    check.tensor("input", input, shape=(*rows, weight.shape[1] * input_bits // 4))
    check.tensor("input_scale", input_scale, FLOATS)
    rule = "have the shape of input without its last dimension"
    check.require(input_scale.shape == rows, "input_scale", rule, list(input_scale.shape))
    dtype = out_dtype or input_scale.dtype
    check.one_of("out_dtype", dtype, HALVES if input.is_cuda else FLOATS)
    if bias is not None:
        check.tensor("bias", bias, (dtype,), (n,))
    y = input.new_empty((*rows, n), dtype=dtype)

    def run() -> Tensor:
        if input.is_cuda:
            weight_bytes = weight.shape[1] + -weight.shape[1] % _ROW_BYTES
            product = Product(
                f"s{input_bits}s4",
                _padded(input.reshape(-1, input.shape[-1]), weight_bytes * input_bits // 4),
                n,
                _padded(weight, weight_bytes),
                channel_scales=weight_scale.flatten().float(),
                x_scales=input_scale.float(),
                bias=bias,
            )
            return _in_place.multiply(y, product)
        x = input if input_bits == 8 else unpack_int4(input)
        sums = sum_products(int4_scheme(input_bits), x, int4_codes(weight))
        sums *= input_scale[..., None]
        sums *= weight_scale.flatten()
        return (sums if bias is None else sums + bias).to(dtype)

    return Plan(y, run)


def _padded(matrix: Tensor, columns: int) -> Tensor:
    """Copies it only for a K that upstream refuses."""
    return matrix if matrix.shape[1] == columns else F.pad(matrix, (0, columns - matrix.shape[1]))
