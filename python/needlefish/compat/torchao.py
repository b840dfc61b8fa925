"""torchao's low-bit and sparse operators, by their names. docs/compat.md introduces them.

The names come from torchao's `ops`, `quantization`, `dtypes`, `sparsity` and `prototype.sparsity`.
These details differ from upstream:

- The s8s4 and s4s4 GEMMs take any N and any even K. Their scales and y are each float16, bfloat16
  or float32, and `weight_scale` may have any shape with the right number of elements.
- The sm90 GEMM takes any M and N, K in multiples of 4, and `b` with any strides. `swizzle_size`,
  `swizzle_axis` and `sm_count` have no effect. M may be 0 in every GEMM.
- On a GPU, `out_dtype` is float16 or bfloat16, and operands whose K upstream refuses are copied.
- `from_sparse24_fp8` is for a compressed `a` that is the weight, and gives the transposed product.
  If `b` is the weight, use `QuantizedWeight("wfp8afp8-a2of4", b.T.view(torch.uint8), b_scale.T)`.
- The sm90 compressor refuses three non-zeros in a quad. That check waits for the device, so it
  cannot be captured in a CUDA graph. Metadata out of order is refused, except in a quad of zeros.
- `sparse24_sm90_sparsify` takes all three float types, and refuses `metadata_fmt="cusparselt"`.
  In `torch.ops.needlefish`, its keyword-only arguments and the sm90 GEMM's may be positional.
- `_int8_symm_cutlass_quant`, `_int4_symm_cutlass_quant` and `_float8_cutlass_quant` do not return
  a tensor. The result has `.tensor_impl`, with `.scale`, and with `.int_data` and `.get_plain()`
  or else `.float8_data`. A row of zeros gets the codes of zero, where upstream makes NaN.
- `pack_to_marlin_24` refuses three non-zeros in a quad, where upstream drops one.
- `inject_24` and `apply_fake_sparsity` keep the later position in a tie.

Every config takes float16, bfloat16 and float32 weights. A layer that upstream skips is skipped
with a warning: the group size does not divide K or, for dense FP8, 16 does not divide N and K.
`filter_fn` sees only `nn.Linear` layers, and one with a `forward` of its own is left alone.

- `int4_weight_only` turns a group's offset into a zero point, rounded to the scales' type. A
  float16 weight gets float32 scales. With `MarlinSparseLayout`, the group size may be any multiple
  of 4, and the bias is added before y is rounded.
- The dense FP8 config takes only `PerRow()` and E4M3. A token's scale is not rounded to bfloat16,
  and sums are fast only with `use_fast_accum=True`.
- The squared-ReLU config uses the dense layer's scales for tokens, which upstream never sets, and
  settles ties as "-a2of4" does. It takes a bias and any leading dimensions.
"""

from typing import Any

from needlefish.compat._affine import MappingType, choose_qparams_affine, quantize_affine
from needlefish.compat._configs import (
    Float8DynamicActivationFloat8WeightConfig,
    Float8MMConfig,
    MarlinSparseLayout,
    PerRow,
    SRELUFloat8SemiSparseDynamicActivationFloat8WeightConfig,
    int4_weight_only,
)
from needlefish.compat._cutlass_gemms import (
    rowwise_scaled_linear_cutlass_s4s4,
    rowwise_scaled_linear_cutlass_s8s4,
    sparse24_fp8_sm90_cutlass_gemm,
)
from needlefish.compat._cutlass_weights import from_rowwise_scaled, from_sparse24_fp8
from needlefish.compat._marlin_24 import inject_24, pack_to_marlin_24, unpack_from_marlin_24
from needlefish.compat._models import apply_fake_sparsity, quantize_, sparsify_
from needlefish.compat._row_quantizers import (
    _float8_cutlass_quant,
    _int4_symm_cutlass_quant,
    _int8_symm_cutlass_quant,
)
from needlefish.compat._sm90_sparse import (
    sparse24_sm90_sparsify,
    to_sparse_semi_structured_cutlass_sm9x_f8,
)

__all__ = [
    "Float8DynamicActivationFloat8WeightConfig",
    "Float8MMConfig",
    "MappingType",
    "MarlinSparseLayout",
    "PerRow",
    "SRELUFloat8SemiSparseDynamicActivationFloat8WeightConfig",
    "_float8_cutlass_quant",
    "_int4_symm_cutlass_quant",
    "_int8_symm_cutlass_quant",
    "apply_fake_sparsity",
    "choose_qparams_affine",
    "from_rowwise_scaled",
    "from_sparse24_fp8",
    "inject_24",
    "int4_weight_only",
    "pack_to_marlin_24",
    "quantize_",
    "quantize_affine",
    "rowwise_scaled_linear_cutlass_s4s4",
    "rowwise_scaled_linear_cutlass_s8s4",
    "sparse24_fp8_sm90_cutlass_gemm",
    "sparse24_sm90_sparsify",
    "sparsify_",
    "to_sparse_semi_structured_cutlass_sm9x_f8",
    "unpack_from_marlin_24",
]


def __getattr__(name: str) -> Any:
    """`NeedlefishConfig` needs torchao itself, which is optional and slow to import."""
    if name != "NeedlefishConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from needlefish.compat._torchao_plugin import NeedlefishConfig

    return NeedlefishConfig
