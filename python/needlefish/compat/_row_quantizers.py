"""torchao's quantisers with one scale for each row, which is the last dimension."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from needlefish.compat._checks import FLOATS, Checks
from needlefish.compat._fields import pack_fields, unpack_fields
from needlefish.compat._rounding import FP8_TYPES, divide, over, times_reciprocal, to_fp8

Storage = TypeVar("Storage")

_LEAST_SCALE = torch.finfo(torch.float32).eps


@dataclass(frozen=True, eq=False)
class QuantizedRows(Generic[Storage]):
    """Has the one member of upstream's tensor subclass that callers of the raw operators read."""

    tensor_impl: Storage


@dataclass(frozen=True, eq=False)
class IntegerRows:
    int_data: Tensor  # int8 [..., K], or [..., K / 2] with two values a byte.
    scale: Tensor  # float32 [...]
    bits: int

    def get_plain(self) -> tuple[Tensor, Tensor, None]:
        """Returns int8 [..., K], the scales, and no zero points."""
        return self.int_data if self.bits == 8 else unpack_int4(self.int_data), self.scale, None


@dataclass(frozen=True, eq=False)
class Float8Rows:
    float8_data: Tensor  # [..., K]
    scale: Tensor  # float32 [..., 1]


def _int8_symm_cutlass_quant(x: Tensor) -> QuantizedRows[IntegerRows]:
    """Rounds each row to int8."""
    largest = _largest_magnitudes(Checks("_int8_symm_cutlass_quant"), x)
    return QuantizedRows(IntegerRows(*_round_rows(x, largest, 8), 8))


def _int4_symm_cutlass_quant(x: Tensor) -> QuantizedRows[IntegerRows]:
    """Rounds each row to int4, in two's complement, with even elements in the low nibbles."""
    check = Checks("_int4_symm_cutlass_quant")
    values, scale = _round_rows(x, _largest_magnitudes(check, x, 2), 4)
    return QuantizedRows(IntegerRows(pack_fields(values & 0xF, 4, torch.int8), scale, 4))


def _float8_cutlass_quant(x: Tensor, target_dtype: torch.dtype) -> QuantizedRows[Float8Rows]:
    """Rounds each row to FP8."""
    check = Checks("_float8_cutlass_quant")
    check.one_of("target_dtype", target_dtype, FP8_TYPES)
    scale = over(_largest_magnitudes(check, x), torch.finfo(target_dtype).max).float()
    return QuantizedRows(Float8Rows(to_fp8(divide(x.detach().float(), scale), target_dtype), scale))


def unpack_int4(packed: Tensor) -> Tensor:
    return (unpack_fields(packed, 4) ^ 8).to(torch.int8) - 8  # Extends the nibble's sign.


def _largest_magnitudes(check: Checks, x: Tensor, k_step: int = 1) -> Tensor:
    check.tensor("x", x, FLOATS)
    check.require(x.dim() > 0, "x", "be [..., K]", "a scalar")
    check.multiple("the K of x", x.shape[-1], k_step)
    return x.detach().abs().amax(dim=-1, keepdim=True)


def _round_rows(x: Tensor, largest: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    limit = 1 << bits - 1
    scale = over(largest, limit - 0.5).float().clamp(min=_LEAST_SCALE)
    values = times_reciprocal(x.detach().float(), scale).round().clamp(-limit, limit - 1)
    return values.to(torch.int8), scale[..., 0]
