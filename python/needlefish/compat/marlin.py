"""The Marlin family of vLLM, by its own names. docs/compat.md lists the differences."""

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
