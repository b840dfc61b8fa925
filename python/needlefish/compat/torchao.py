"""torchao's low-bit and sparse operators, by their names. docs/compat.md lists the differences."""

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
