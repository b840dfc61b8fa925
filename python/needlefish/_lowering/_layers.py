"""Finds what belongs to a layer, on both sides of its matrix product."""

import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from needlefish._lowering._nodes import (
    MismatchError,
    arguments,
    example,
    operator_name,
    same_sizes,
    source,
)
from needlefish._lowering._program import Program
from needlefish._lowering._weights import AFFINE, WeightSource, find_weight, is_dequantized

# The names of x, the weight and the bias in each. Only `linear` takes its weight as [N, K].
PRODUCTS = {
    "aten.linear": ("input", "weight", "bias"),
    "aten.addmm": ("mat1", "mat2", "self"),
    "aten.mm": ("self", "mat2", ""),
    "aten.matmul": ("self", "other", ""),
    "aten._int_mm": ("self", "mat2", ""),  # It never matches, and is here to be reported.
}

_PREFIX = "quantized_decomposed."
_TOKEN_CHOOSER = f"{_PREFIX}choose_qparams_per_token_asymmetric"
_VIEWS = ("aten.view", "aten.reshape", "aten._unsafe_view")
_INT8 = (-128, 127, torch.int8)


class Grid(NamedTuple):
    """Each is a number or a node."""

    scale: Any
    zero_point: Any


@dataclass
class Layer:
    x: Node
    weight: WeightSource
    bias: Node | None
    dtype: torch.dtype
    nodes: list[Node]  # In the graph's order, from the first that reads x. The last is replaced.
    int8_x: bool = False
    rounds_as_scheme: bool = False  # Whether "-azp" makes the codes of x, and not PT2E's rule.
    x_grid: Grid | None = None  # None if each token's range decides it.
    relu: bool = False
    y_grid: Grid | None = None
    returns_codes: bool = False
    views: list[Node] = field(default_factory=list)  # Those of `nodes` that only regroup rows.

    @property
    def follows_pt2e(self) -> bool:
        return self.int8_x and not self.rounds_as_scheme


def match_layer(program: Program, product: Node) -> Layer:
    given = arguments(product)
    x, weight, bias = (given.get(name) for name in PRODUCTS[operator_name(product)])
    assert x is not None
    assert weight is not None
    y = example(product)
    if y.device.type != "cpu":
        raise MismatchError(f"it must be on the CPU, got {y.device}")
    if y.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise MismatchError(f"it must be in float32, float16 or bfloat16, got {y.dtype}")
    if example(x).dtype != y.dtype:
        raise MismatchError(f"x must have the type of y, {y.dtype}, got {example(x).dtype}")
    if (factors := (given.get("alpha", 1), given.get("beta", 1))) != (1, 1):
        raise MismatchError(f"alpha and beta must be 1, got {factors}")

    found = find_weight(program, weight, transposed=operator_name(product) != "aten.linear")
    layer = Layer(x, found, bias, y.dtype, [product])
    while _regroups_rows(layer.x):
        layer.views.insert(0, layer.x)
        _take_input(layer)
    if found.is_quantized and operator_name(layer.x).startswith(f"{_PREFIX}dequantize"):
        _take_input_quantizers(layer)
    elif found.is_quantized and operator_name(layer.x) == AFFINE:
        _take_affine_quantizers(layer)
    _take_output(layer, program.named)
    return layer


def _take_input(layer: Layer) -> None:
    layer.nodes.insert(0, layer.x)
    layer.x = source(layer.x)


def _take_input_quantizers(layer: Layer) -> None:
    dequantize = layer.x
    kind = operator_name(dequantize).removeprefix(f"{_PREFIX}dequantize_")
    if kind not in ("per_tensor", "per_token"):
        raise MismatchError(f"x must be quantised per_tensor or per_token, got {kind}")
    if (code_type := example(source(dequantize)).dtype) != torch.int8:
        raise MismatchError(f"the codes of x must be int8, got {code_type}")
    grid = _grid_of(dequantize)
    for node, types in zip(
        grid, [(torch.float32, torch.float64), (torch.int32, torch.int64)], strict=True
    ):
        if isinstance(node, Node) and not isinstance(example(node), torch.Tensor):
            raise MismatchError(f"the scale and zero point of x must not be symbols, got {node}")
        if isinstance(node, Node) and example(node).dtype not in types:
            raise MismatchError(f"{node} must be in one of {types}, got {example(node).dtype}")
    if isinstance(grid.zero_point, int) and not -128 <= grid.zero_point <= 127:
        raise MismatchError(f"the zero point of x must be an int8, got {grid.zero_point}")
    if kind == "per_token" and not all(_has_one_for_each_row(n, dequantize) for n in grid):
        raise MismatchError("the scales and zero points of x must be [..., 1] beside [..., K]")
    layer.int8_x, layer.x_grid = True, grid
    _take_input(layer)

    # If this is any other quantiser, it stays, and the layer reads its codes.
    quantize = layer.x
    if not _quantizes_to_int8(quantize, kind) or _grid_of(quantize) != grid:
        return
    if kind == "per_tensor":
        _take_input(layer)
    elif chooser := _chooser_of(grid, source(quantize), _TOKEN_CHOOSER):
        _take_input(layer)
        layer.nodes.insert(0, chooser)
        layer.x_grid = None


def _take_affine_quantizers(layer: Layer) -> None:
    """torchao's dynamic int8, which follows the rule of the schemes that end in "-azp"."""
    dequantize, quantize = layer.x, source(layer.x)
    if operator_name(quantize) != "torchao.quantize_affine":
        raise MismatchError(f"the codes of x must come from quantize_affine, got {quantize}")
    x, given = source(quantize), arguments(quantize)
    grid = Grid(given["scale"], given["zero_point"])
    chooser = _chooser_of(grid, x, "torchao.choose_qparams_affine")
    undone = arguments(dequantize)
    if chooser is None or Grid(undone["scale"], undone["zero_point"]) != grid:
        raise MismatchError("the scales and zero points of x must come from choose_qparams_affine")
    chosen = arguments(chooser)
    token = [1] * (example(x).dim() - 1) + [example(x).shape[-1]]
    for each, code_type in (
        (chosen, "target_dtype"),
        (given, "output_dtype"),
        (undone, "input_dtype"),
    ):
        if (block := list(each["block_size"])) != token:
            raise MismatchError(f"x must be quantised by token, {token}, got blocks of {block}")
        low, high = each["quant_min"], each["quant_max"]
        if each[code_type] != torch.int8 or low not in (None, -128) or high not in (None, 127):
            raise MismatchError(
                f"the codes of x must be all of int8, got {each[code_type]} from {low} to {high}"
            )
    if chosen["mapping_type"] != "ASYMMETRIC":
        raise MismatchError(f"x must be quantised as ASYMMETRIC, got {chosen['mapping_type']}")
    if (chosen["eps"] or 0) > torch.finfo(torch.float32).eps:
        raise MismatchError(f"the least scale of x must be 2^-23 at most, got {chosen['eps']}")
    if example(x).dtype != layer.dtype:
        raise MismatchError(f"x must have the type of y, {layer.dtype}, got {example(x).dtype}")
    layer.nodes[:0] = [chooser, quantize, dequantize]
    layer.x, layer.int8_x, layer.rounds_as_scheme = x, True, True


def _take_output(layer: Layer, named: set[str]) -> None:
    """A node in `named` must keep its value, so the layer ends there."""

    def next_node() -> Node | None:
        """Takes in any views on the way to it."""
        while (last := layer.nodes[-1]).name not in named and (user := _sole_user(last)):
            if not _regroups_rows(user):
                return user
            layer.nodes.append(user)
            layer.views.append(user)
        return None

    node = next_node()
    if node and operator_name(node) in ("aten.relu", "aten.relu_"):
        layer.relu = True
        layer.nodes.append(node)
        node = next_node()
    if not (node and layer.follows_pt2e and _quantizes_to_int8(node, "per_tensor")):
        return
    scale, zero_point = grid = _grid_of(node)
    if isinstance(scale, Node) or isinstance(zero_point, Node):
        return
    if not (2.0**-126 <= scale <= torch.finfo(torch.float32).max and -128 <= zero_point <= 127):
        return
    layer.y_grid, layer.returns_codes = grid, True
    layer.nodes.append(node)

    node = next_node()
    if (
        node
        and operator_name(node) == f"{_PREFIX}dequantize_per_tensor"
        and _grid_of(node) == grid
        and example(node).dtype == layer.dtype
        and not _feeds_quantized_product(node)  # That layer would rather read the codes.
    ):
        layer.returns_codes = False
        layer.nodes.append(node)


def _grid_of(node: Node) -> Grid:
    return Grid(*list(arguments(node).values())[1:3])


def _quantizes_to_int8(node: Node, kind: str) -> bool:
    if operator_name(node) != f"{_PREFIX}quantize_{kind}":
        return False
    given = arguments(node)
    is_int8 = (given["quant_min"], given["quant_max"], given["dtype"]) == _INT8
    return is_int8 and example(source(node)).dtype != torch.float64


def _chooser_of(grid: Grid, x: Node, name: str) -> Node | None:
    """The call of the operator `name` that finds both from x."""
    if any(getattr(node, "target", None) is not operator.getitem for node in grid):
        return None
    chooser: Node = grid.scale.args[0]
    is_match = (
        operator_name(chooser) == name
        and (grid.scale.args, grid.zero_point.args) == ((chooser, 0), (chooser, 1))
        and source(chooser) is x
    )
    return chooser if is_match else None


def _has_one_for_each_row(node: Node, x: Node) -> bool:
    return same_sizes(example(node).shape, (*example(x).shape[:-1], 1))


def _regroups_rows(node: Node) -> bool:
    """Decomposition puts such views round `addmm`. The operator takes any leading dimensions."""
    if operator_name(node) not in _VIEWS:
        return False
    before, after = example(source(node)), example(node)
    return before.dtype == after.dtype and same_sizes(before.shape[-1:], after.shape[-1:])


def _sole_user(node: Node) -> Node | None:
    """If that takes it as its first argument."""
    user = next(iter(node.users), None)
    if len(node.users) == 1 and user and operator_name(user) and source(user) is node:
        return user
    return None


def _has_quantized_weight(node: Node) -> bool:
    names = PRODUCTS.get(operator_name(node))
    return names is not None and is_dequantized(arguments(node)[names[1]])


def _feeds_quantized_product(node: Node) -> bool:
    return any(
        _has_quantized_weight(user) or (_regroups_rows(user) and _feeds_quantized_product(user))
        for user in node.users
    )
