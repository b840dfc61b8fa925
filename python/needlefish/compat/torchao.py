"""torchao's low-bit and sparse operators, by their names. docs/compat.md lists the differences."""

from needlefish.compat._affine import MappingType, choose_qparams_affine, quantize_affine
from needlefish.compat._cutlass_gemms import (
    rowwise_scaled_linear_cutlass_s4s4,
    rowwise_scaled_linear_cutlass_s8s4,
    sparse24_fp8_sm90_cutlass_gemm,
)
from needlefish.compat._cutlass_weights import from_rowwise_scaled, from_sparse24_fp8
from needlefish.compat._marlin_24 import inject_24, pack_to_marlin_24, unpack_from_marlin_24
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
    "MappingType",
    "_float8_cutlass_quant",
    "_int4_symm_cutlass_quant",
    "_int8_symm_cutlass_quant",
    "choose_qparams_affine",
    "from_rowwise_scaled",
    "from_sparse24_fp8",
    "inject_24",
    "pack_to_marlin_24",
    "quantize_affine",
    "rowwise_scaled_linear_cutlass_s4s4",
    "rowwise_scaled_linear_cutlass_s8s4",
    "sparse24_fp8_sm90_cutlass_gemm",
    "sparse24_sm90_sparsify",
    "to_sparse_semi_structured_cutlass_sm9x_f8",
    "unpack_from_marlin_24",
]
