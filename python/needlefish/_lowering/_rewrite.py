"""Replaces each layer that matches with one operator."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from needlefish._core import operators
from needlefish._core.packed_weight import pack
from needlefish._lowering._layers import PRODUCTS, Layer, match_layer
from needlefish._lowering._nodes import (
    MismatchError,
    arguments,
    example,
    operator_name,
    owners,
    same_sizes,
    subgraphs,
    written_by,
)
from needlefish._lowering._program import Program
from needlefish._lowering._weights import read_weight


def rewrite(original: ExportedProgram) -> tuple[ExportedProgram, dict[str, str]]:
    """Returns the new program, and why each product that is still in it was left."""
    program = Program(original)
    rewriter = _Rewriter(program)
    left = {}
    for node in list(program.graph.nodes):
        if operator_name(node) in PRODUCTS:
            try:
                rewriter.replace(match_layer(program, node))
            except MismatchError as reason:
                left[node.name] = str(reason)
        for inner in subgraphs(program.module, node):
            if operator_name(inner) in PRODUCTS:
                left[f"{node.name}.{inner.name}"] = (
                    f"it is inside {node.target}; run_decompositions() opens regions of "
                    "no_grad and autocast, but not branches or loops"
                )
    return program.finish(), left


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._packed: dict[object, tuple[Node, str, int]] = {}  # Layers may share a weight.

    def replace(self, layer: Layer) -> None:
        program, last = self._program, layer.nodes[-1]
        self._check_unchanged(layer)
        bias = self._bias(layer)
        packed, layout, n = self._weight(layer)
        shared = (layer.x, packed, layout, n, bias, "relu" if layer.relu else None)
        if layer.follows_pt2e:
            y_grid = layer.y_grid or (None, 0)
            options = (layer.dtype, *self._x_grid(layer), *y_grid, layer.returns_codes)
            y = program.add_call(operators.edge_linear, (*shared, *options), last)
        else:
            y = program.add_call(operators.linear, (*shared, False), last)
        if not same_sizes(example(y).shape, example(last).shape):
            sizes = list(arguments(layer.views[-1]).values())[1]
            y = program.add_call(torch.ops.aten.view.default, (y, [*sizes[:-1], n]), last)
        program.replace(last, y)

    def _check_unchanged(self, layer: Layer) -> None:
        """The operator reads all its operands at the place of the layer's last node."""
        inputs = (operand for node in layer.nodes for operand in node.all_input_nodes)
        read = {owner for operand in inputs for owner in owners(operand)}
        node = layer.nodes[0]
        while node is not layer.nodes[-1]:
            if node not in layer.nodes and read & written_by(self._program.module, node):
                raise MismatchError(f"{node.name} changes one of its operands in place, midway")
            node = node.next

    def _weight(self, layer: Layer) -> tuple[Node, str, int]:
        key = (layer.weight, layer.int8_x)
        if key not in self._packed:
            try:
                weight = pack(read_weight(self._program, layer.weight, layer.int8_x))
            except ValueError as error:
                raise MismatchError(str(error)) from error
            node = self._program.add_constant(weight._bytes)
            self._packed[key] = (node, weight._layout, weight.shape[0])
        return self._packed[key]

    def _bias(self, layer: Layer) -> Node | None:
        bias = layer.bias
        if bias is None:
            return None
        n = example(layer.nodes[-1]).shape[-1]
        if example(bias).dtype != layer.dtype:
            raise MismatchError(f"the bias must be {layer.dtype}, got {example(bias).dtype}")
        if same_sizes(example(bias).shape, [n]) and bias.op == "placeholder":
            return bias
        try:
            values = self._program.constant(bias, "a bias that is not [N]")
        except MismatchError:
            if same_sizes(example(bias).shape, [n]):
                return bias
            raise
        if values.shape[:-1].numel() != 1:
            raise MismatchError(f"the bias must be one row, got {list(values.shape)}")
        return self._program.add_constant(values.flatten().expand(n).clone())

    def _x_grid(self, layer: Layer) -> tuple[Any, ...]:
        if layer.x_grid is None or isinstance(layer.x_grid.scale, Node):
            return layer.x_grid or (None, None)
        return tuple(
            self._program.add_constant(torch.tensor([value], dtype=dtype, device="cpu"))
            for value, dtype in zip(layer.x_grid, (torch.float64, torch.int64), strict=True)
        )
