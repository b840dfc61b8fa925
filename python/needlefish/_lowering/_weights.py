"""From the nodes that make a layer's weight to a QuantizedWeight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight, narrowest, quantize
from needlefish._core.scheme import INTEGERS, Scheme
from needlefish._lowering._nodes import MismatchError, arguments, example, operator_name, source
from needlefish._lowering._program import Program

_PER_TENSOR = "quantized_decomposed.dequantize_per_tensor"
_PER_CHANNEL = "quantized_decomposed.dequantize_per_channel"
_PER_GROUP = "quantized_decomposed.dequantize_per_channel_group"
AFFINE = "torchao.dequantize_affine"
_DEQUANTIZERS = (_PER_TENSOR, _PER_CHANNEL, _PER_GROUP, AFFINE)
_CODE_TYPES = (torch.int8, torch.uint8)
_ROLE = "the weight"


@dataclass(frozen=True)
class WeightSource:
    node: Node
    transposed: bool  # Whether the node is [K, N].

    @property
    def is_quantized(self) -> bool:
        return operator_name(self.node) in _DEQUANTIZERS


def find_weight(program: Program, node: Node, transposed: bool) -> WeightSource:
    """Looks through transposes, and casts of integer codes or of a dequantiser's float32."""
    if example(node).dim() != 2:
        raise MismatchError(f"{_ROLE} must be a matrix, got {example(node).dim()} dimensions")
    while _transposes(node) or _casts_quantized(node):
        program.require_unchanged(node, _ROLE)
        transposed ^= _transposes(node)
        node = source(node)
    return WeightSource(node, transposed)


def is_dequantized(node: Node) -> bool:
    """Whether `find_weight` would come to a dequantiser."""
    while _transposes(node) or _casts_quantized(node):
        node = source(node)
    return operator_name(node) in _DEQUANTIZERS


def read_weight(program: Program, weight: WeightSource, int8_x: bool) -> QuantizedWeight:
    if not weight.is_quantized:
        values = program.constant(weight.node, _ROLE)
        values = values.T if weight.transposed else values
        if values.dtype not in _CODE_TYPES:
            return quantize(narrowest(values), UNQUANTIZED)
        scales = torch.ones(len(values), 1)  # The program scales y itself.
        return _integer_weight(values, scales, torch.zeros_like(scales), 0, int8_x)

    program.require_unchanged(weight.node, _ROLE)
    given = {name: program.constant(v, _ROLE) for name, v in arguments(weight.node).items()}
    codes = given["input"].T if weight.transposed else given["input"]
    if codes.dtype not in _CODE_TYPES:
        raise MismatchError(f"{_ROLE} must be int8 or uint8, got {codes.dtype}")
    n, k = codes.shape
    name = operator_name(weight.node)
    if name == _PER_TENSOR:
        scales, zero_points = (
            torch.as_tensor(given[key], dtype=torch.float64).reshape(1, 1).expand(n, 1)
            for key in ("scale", "zero_point")
        )
    elif name == AFFINE:
        scales, zero_points = _spread_blocks(given, weight.transposed)
    else:
        axis = given["axis"] % 2 if name == _PER_CHANNEL else 0
        if axis != weight.transposed:
            raise MismatchError(
                f"{_ROLE} must have scales for its outputs, got them for its inputs"
            )
        scales = given["scales"].reshape(n, -1)
        zero_points = given["zero_points"]
        zero_points = torch.zeros(1, 1) if zero_points is None else zero_points.reshape(n, -1)
    group_size = k // scales.shape[1] if scales.shape[1] > 1 else 0
    return _integer_weight(codes, scales, zero_points.expand_as(scales), group_size, int8_x)


def _spread_blocks(given: dict[str, Any], transposed: bool) -> tuple[Tensor, Tensor]:
    """The scales and zero points of torchao's blocks, as [N, G]."""
    (rows, columns), (height, width) = given["input"].shape, given["block_size"]
    if rows % height or columns % width:
        raise MismatchError(
            f"{_ROLE} must be whole blocks of {[height, width]}, got {[rows, columns]}"
        )

    def spread(values: Tensor) -> Tensor:
        blocks = values.reshape(rows // height, columns // width)
        if transposed:
            return blocks.T.repeat_interleave(width, dim=0)
        return blocks.repeat_interleave(height, dim=0)

    scales, zero_points = given["scale"], given["zero_point"]
    return spread(scales), spread(torch.zeros_like(scales) if zero_points is None else zero_points)


def _integer_weight(
    codes: Tensor, scales: Tensor, zero_points: Tensor, group_size: int, int8_x: bool
) -> QuantizedWeight:
    """The values decide the width: 4 bits travel in int8, whatever range the node declares."""
    if not torch.equal(zero_points, zero_points.long()):
        raise MismatchError(f"{_ROLE} must have whole zero points, got fractions")
    lowest = int(min(codes.min().item(), zero_points.min().item()))
    highest = int(max(codes.max().item(), zero_points.max().item()))
    for bits, offset in ((4, 8), (4, 0), (8, 128), (8, 0)):
        if lowest + offset >= 0 and highest + offset < 2**bits:
            break
    else:
        raise MismatchError(
            f"{_ROLE} and its zero points must fit 8 bits, got values from {lowest} to {highest}"
        )
    zero_codes = (zero_points.long() + offset).to(torch.uint8)
    is_symmetric = bool((zero_codes == 2 ** (bits - 1)).all())
    scheme = Scheme(
        INTEGERS[bits],
        "int8" if int8_x else "float",
        group_size,
        "none" if is_symmetric else "integer",
        has_activation_zero_points=int8_x,
    )
    return QuantizedWeight(
        str(scheme),
        codes.to(torch.uint8) + offset,  # Wraps, as the cast did.
        narrowest(scales.float()),
        None if is_symmetric else zero_codes,
    )


def _casts_quantized(node: Node) -> bool:
    if operator_name(node) not in ("aten.to", "aten._to_copy"):
        return False
    given = source(node)
    return operator_name(given) in _DEQUANTIZERS or example(given).dtype in _CODE_TYPES


def _transposes(node: Node) -> bool:
    name = operator_name(node)
    if name == "aten.permute":
        return bool(arguments(node)["dims"][0] % 2 == 1)
    if name == "aten.transpose":
        return bool((arguments(node)["dim0"] - arguments(node)["dim1"]) % 2 == 1)
    return name in ("aten.t", "aten.numpy_T")
