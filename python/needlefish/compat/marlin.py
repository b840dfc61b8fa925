"""The Marlin family of vLLM, by its own names. docs/compat.md introduces them.

The names come from vLLM's `_custom_ops`, `scalar_type`, `quant_utils`, `marlin_utils*`,
`gptq_marlin_24` and `qqq`. The helpers of its tests, such as `is_quant_method_supported`, are
not here. These details differ from upstream:

- N may be any multiple of 64, and K of 16. Any group size that divides K works, and so do zero
  points with act-order. For 2:4, K is a multiple of 32 and the group size of 4. M may be 0.
- Except in QQQ, `a` and the scales are each float16, bfloat16 or float32 on the CPU, and y has
  the type of `a`. A GPU rounds each weight to that type, as upstream does, and the CPU does not.
- In QQQ, `s_tok` and `s_ch` may have any shape with the right number of elements. On the CPU,
  the limit of 65536 on K counts the padding of groups.
- `workspace` is unused and may have any length, but must be on the device of `a`.
  `use_fp32_reduce` has no effect, because sums are always float32 or exact integers.
- With `is_k_full`, a GPU does not read `g_idx`, and the CPU refuses any but equal groups in order.
- With `is_zp_float`, zero points have the scales' type and order. No upstream result has been
  compared for that case.
- `from_marlin_qqq` keeps both levels of scales, where the raw GEMM first rounds each weight to
  int8. The raw GEMM refuses an `s_group` that takes a weight outside int8.
- `marlin_qqq_quantize` takes the next float16 up where a subnormal channel scale would take a
  weight outside int8. It refuses a scale that overflows.
- `scaled_fp8_quant` returns a copy of a static scale, and refuses a `scale_ub` that it would not
  use.
- `inject_24` keeps the later position in a tie, and `sort_weights` is stable.
- `ScalarType` is an `IntEnum` of `uint4b8`, `uint8b128`, `uint4` and `uint8`, with its own ids.
- A group of zeros gets the codes of zero, where upstream makes NaN.
- These inputs are refused, where upstream goes on: an index out of range in `g_idx` or `perm`, a
  GEMM's `perm` that repeats an index, a code out of range, a NaN or an infinity in a weight or a
  scale, `has_zp` or `is_zp_float` that disagrees with `b_zeros`, and 2:4 metadata out of order.

The packers and `gptq_marlin_repack` check values, and so wait for the device. `awq_marlin_repack`
copies a table from the host. None of those can be captured in a CUDA graph.
"""

from needlefish.compat._marlin_24 import inject_24
from needlefish.compat._marlin_gemms import (
    fp8_marlin_gemm,
    gptq_marlin_24_gemm,
    gptq_marlin_gemm,
    marlin_qqq_gemm,
)
from needlefish.compat._marlin_packing import (
    awq_marlin_repack,
    awq_pack,
    get_weight_perm,
    gptq_marlin_repack,
    gptq_pack,
    marlin_permute_scales,
    marlin_weights,
    pack_fp8_to_int32,
)
from needlefish.compat._marlin_quantizers import (
    awq_marlin_quantize,
    gptq_quantize_weights,
    marlin_24_quantize,
    marlin_qqq_quantize,
    marlin_quantize,
    quantize_weights,
    sort_weights,
)
from needlefish.compat._marlin_setup import (
    MarlinWorkspace,
    marlin_make_empty_g_idx,
    query_marlin_supported_quant_types,
)
from needlefish.compat._marlin_weights import (
    from_fp8_marlin,
    from_gptq_marlin,
    from_marlin_24,
    from_marlin_qqq,
)
from needlefish.compat._scalar_types import ScalarType
from needlefish.compat._scaled_fp8 import scaled_fp8_quant

__all__ = [
    "GPTQ_MARLIN_24_MAX_PARALLEL",
    "GPTQ_MARLIN_24_MIN_THREAD_K",
    "GPTQ_MARLIN_24_MIN_THREAD_N",
    "GPTQ_MARLIN_24_SUPPORTED_GROUP_SIZES",
    "GPTQ_MARLIN_24_SUPPORTED_QUANT_TYPES",
    "GPTQ_MARLIN_24_TILE",
    "GPTQ_MARLIN_MAX_PARALLEL",
    "GPTQ_MARLIN_MIN_THREAD_K",
    "GPTQ_MARLIN_MIN_THREAD_N",
    "GPTQ_MARLIN_TILE",
    "MARLIN_QQQ_MAX_PARALLEL",
    "MARLIN_QQQ_MIN_THREAD_K",
    "MARLIN_QQQ_MIN_THREAD_N",
    "MARLIN_QQQ_SUPPORTED_GROUP_SIZES",
    "MARLIN_QQQ_SUPPORTED_NUM_BITS",
    "MARLIN_QQQ_TILE",
    "MARLIN_SUPPORTED_GROUP_SIZES",
    "MarlinWorkspace",
    "ScalarType",
    "awq_marlin_quantize",
    "awq_marlin_repack",
    "awq_pack",
    "fp8_marlin_gemm",
    "from_fp8_marlin",
    "from_gptq_marlin",
    "from_marlin_24",
    "from_marlin_qqq",
    "get_weight_perm",
    "gptq_marlin_24_gemm",
    "gptq_marlin_gemm",
    "gptq_marlin_repack",
    "gptq_pack",
    "gptq_quantize_weights",
    "inject_24",
    "marlin_24_quantize",
    "marlin_make_empty_g_idx",
    "marlin_permute_scales",
    "marlin_qqq_gemm",
    "marlin_qqq_quantize",
    "marlin_quantize",
    "marlin_weights",
    "pack_fp8_to_int32",
    "quantize_weights",
    "query_marlin_supported_quant_types",
    "scalar_types",
    "scaled_fp8_quant",
    "sort_weights",
]

scalar_types = ScalarType

# Upstream's values, from which callers size workspaces and choose shapes. They limit nothing here.
GPTQ_MARLIN_TILE = 16
GPTQ_MARLIN_MIN_THREAD_N = 64
GPTQ_MARLIN_MIN_THREAD_K = 128
GPTQ_MARLIN_MAX_PARALLEL = 16
MARLIN_SUPPORTED_GROUP_SIZES = [-1, 32, 64, 128]

GPTQ_MARLIN_24_TILE = 16
GPTQ_MARLIN_24_MIN_THREAD_N = 128
GPTQ_MARLIN_24_MIN_THREAD_K = 128
GPTQ_MARLIN_24_MAX_PARALLEL = 64
GPTQ_MARLIN_24_SUPPORTED_GROUP_SIZES = [-1, 128]
GPTQ_MARLIN_24_SUPPORTED_QUANT_TYPES = [ScalarType.uint4b8, ScalarType.uint8b128]

MARLIN_QQQ_TILE = 16
MARLIN_QQQ_MIN_THREAD_N = 64
MARLIN_QQQ_MIN_THREAD_K = 128
MARLIN_QQQ_MAX_PARALLEL = 16
MARLIN_QQQ_SUPPORTED_GROUP_SIZES = [-1, 128]
MARLIN_QQQ_SUPPORTED_NUM_BITS = [4]
