"""The operands of torchao's CUTLASS operators, turned into `QuantizedWeight`s."""

import torch
from torch import Tensor

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import INTEGER_ACTIVATIONS, INTEGERS, Scheme
from needlefish.compat._checks import FLOATS, Checks
from needlefish.compat._fields import unpack_fields
from needlefish.compat._quads import QUAD
from needlefish.compat._sm90_sparse import check_stored, expand_stored


def from_rowwise_scaled(
    weight: Tensor, weight_scale: Tensor, activation_bits: int = 8
) -> QuantizedWeight:
    """Takes the weight of `rowwise_scaled_linear_cutlass_s8s4` or, with 4 bits, of `_s4s4`."""
    check = Checks("from_rowwise_scaled")
    check.one_of("activation_bits", activation_bits, (4, 8))
    check_int4_rows(check, weight, weight_scale)
    check.finite("weight_scale", weight_scale)
    scales = weight_scale.reshape(-1, 1).clone()
    return QuantizedWeight(int4_scheme(activation_bits), int4_codes(weight), scales)


def from_sparse24_fp8(
    packed: Tensor, meta: Tensor, scale: Tensor, size_k: int | None = None
) -> QuantizedWeight:
    """Takes an E4M3 [N, K] weight as the sm90 compressor left it, and its scales, [N, 1].

    The compressor pads K to a multiple of 32; `size_k` is what it was before.
    """
    check, names = Checks("from_sparse24_fp8"), ("packed", "meta")
    check.tensor("packed", packed, shape=("N", "K / 2"))
    k = 2 * packed.shape[1] if size_k is None else size_k
    check.multiple("size_k", k, QUAD)
    check.quantized_inputs("packed", k)
    check_stored(check, names, packed, meta, k)
    check.tensor("scale", scale, FLOATS, (len(packed), 1))
    check.finite("packed", packed)
    check.finite("scale", scale)
    codes = expand_stored(check, names, packed, meta, k)
    return QuantizedWeight("wfp8afp8-2of4", codes, scale.clone())


def check_int4_rows(check: Checks, weight: Tensor, weight_scale: Tensor) -> None:
    check.tensor("weight", weight, (torch.int8,), ("N", "K / 2"))
    check.require(weight.numel() > 0, "weight", "have elements", list(weight.shape))
    check.quantized_inputs("weight", 2 * weight.shape[1])
    check.vector("weight_scale", weight_scale, FLOATS, weight.shape[0])


def int4_scheme(activation_bits: int) -> str:
    return str(Scheme(INTEGERS[4], INTEGER_ACTIVATIONS[activation_bits]))


def int4_codes(weight: Tensor) -> Tensor:
    return unpack_fields(weight, 4) ^ 8  # From two's complement to the value plus 8.
