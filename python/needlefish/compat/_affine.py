"""torchao's affine quantisation, in which each block of a tensor has a scale and a zero point."""

import math
from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from needlefish.compat._checks import FLOATS, INTEGERS, Checks
from needlefish.compat._rounding import divide, over, times_reciprocal

_EXACT_IN_FLOAT32 = 2**24


class MappingType(Enum):
    SYMMETRIC = auto()
    SYMMETRIC_NO_CLIPPING_ERR = auto()
    ASYMMETRIC = auto()


@torch.no_grad()
def choose_qparams_affine(
    input: Tensor,
    mapping_type: MappingType,
    block_size: Sequence[int],
    target_dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    eps: float | None = None,
    scale_dtype: torch.dtype | None = None,
    zero_point_dtype: torch.dtype | None = torch.int32,
) -> tuple[Tensor, Tensor]:
    """Returns a scale and a zero point for each block. The arithmetic is in `input`'s type.

    A dimension that one block of several elements covers is dropped from their shape.
    """
    check = Checks("choose_qparams_affine")
    check.instance("mapping_type", mapping_type, MappingType)
    blocks = _blocks_of(check, input, block_size)
    least, most = _code_range(check, "target_dtype", target_dtype, quant_min, quant_max)
    within = list(range(1, blocks.dim(), 2))
    low, high = blocks.amin(within).clamp(max=0), blocks.amax(within).clamp(min=0)

    if mapping_type is MappingType.SYMMETRIC:
        scale = over(torch.maximum(-low, high), (most - least) / 2)
    elif mapping_type is MappingType.SYMMETRIC_NO_CLIPPING_ERR:
        rule = "be negative, and quant_max positive, for SYMMETRIC_NO_CLIPPING_ERR"
        check.require(least < 0 < most, "quant_min", rule, (least, most))
        scale = torch.maximum(over(low, least), over(high, most))
    else:
        scale = over(high - low, most - least)
    scale = scale.clamp(min=torch.finfo(input.dtype).eps if eps is None else eps)

    if mapping_type is MappingType.ASYMMETRIC:
        zero_point = (least - _widened(divide(low, scale).round(), least, most)).clamp(least, most)
    else:
        zero_point = torch.full_like(scale, int((most + least + 1) / 2), dtype=torch.int32)
    shape = [
        size // block
        for size, block in zip(input.shape, block_size, strict=True)
        if block == 1 or block != size
    ]
    return (
        scale.reshape(shape).to(scale_dtype or input.dtype),
        zero_point.reshape(shape).to(zero_point_dtype or torch.int32),
    )


@torch.no_grad()
def quantize_affine(
    input: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    output_dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Tensor:
    """Returns `clamp(round(input * (1 / scale)) + zero_point)`."""
    check = Checks("quantize_affine")
    blocks = _blocks_of(check, input, block_size)
    least, most = _code_range(check, "output_dtype", output_dtype, quant_min, quant_max)
    scale = _for_each_block(check, "scale", scale, FLOATS, blocks)
    codes = _widened(times_reciprocal(blocks, scale).round(), least, most)
    if zero_point is not None:
        codes = codes + _for_each_block(check, "zero_point", zero_point, FLOATS + INTEGERS, blocks)
    return codes.clamp(least, most).to(output_dtype).reshape(input.shape)


def _blocks_of(check: Checks, input: Tensor, block_size: Sequence[int]) -> Tensor:
    """Each dimension becomes two: its blocks, and the elements of one."""
    check.tensor("input", input, FLOATS)
    rule = "have an entry for each dimension of input, which divides it"
    got = (block_size, input.shape)
    check.require(len(block_size) == input.dim(), "block_size", rule, got)
    shape: list[int] = []
    for size, block in zip(input.shape, block_size, strict=True):
        check.require(block > 0 and size % block == 0, "block_size", rule, got)
        shape += (size // block, block)
    return input.reshape(shape)


def _for_each_block(
    check: Checks, name: str, values: Tensor, dtypes: Sequence[torch.dtype], blocks: Tensor
) -> Tensor:
    check.tensor(name, values, dtypes)
    counts = blocks.shape[::2]
    check.size(f"the size of {name}", values.numel(), math.prod(counts), "the blocks of input")
    return values.reshape([size for count in counts for size in (count, 1)])


def _code_range(
    check: Checks, name: str, dtype: torch.dtype, quant_min: int | None, quant_max: int | None
) -> tuple[int, int]:
    check.one_of(name, dtype, (torch.uint8, torch.int8, torch.int16, torch.int32))
    limits = torch.iinfo(dtype)
    least = limits.min if quant_min is None else quant_min
    most = limits.max if quant_max is None else quant_max
    is_inside = limits.min <= least < most <= limits.max
    check.require(is_inside, "quant_min and quant_max", f"be a range of {dtype}", (least, most))
    return least, most


def _widened(values: Tensor, least: int, most: int) -> Tensor:
    """In a type that holds every code."""
    return values.float() if max(-least, most) <= _EXACT_IN_FLOAT32 else values.double()
