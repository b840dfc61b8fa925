"""Compiles the small operators that lie between a recording's matrix products.

The compiler cannot improve the products. What lies between them is the same in every block, so
each such piece is compiled once, and the time does not grow with the model's depth.
"""

import operator
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import fx

from needlefish._decoding.attention import attend_on_cpu
from needlefish._decoding.recording import value_of

aten = torch.ops.aten

_PRODUCTS = {
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.scaled_dot_product_attention.default,
}

_compiled: dict[object, Callable[..., Any]] = {}  # Recordings for other sizes of cache share these.


class _Piece:
    """Consecutive nodes, and a graph of them alone."""

    def __init__(self, nodes: list[fx.Node]) -> None:
        inside = set(nodes)
        self.nodes = nodes
        self.outputs = [node for node in nodes if node.users.keys() - inside]
        self.graph = fx.Graph()
        # Names go by position, so that equal pieces have equal text.
        inputs = self.inputs()
        copies = {node: self.graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
        for index, node in enumerate(nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            name = f"value_{index}"
            copies[node] = self.graph.create_node(node.op, node.target, args, kwargs, name)
        self.graph.output(tuple(copies[node] for node in self.outputs))
        self.key = str(self.graph), *((v.dtype, v.device) for v in map(value_of, inputs))

    def inputs(self) -> tuple[fx.Node, ...]:
        read = dict.fromkeys(each for node in self.nodes for each in node.all_input_nodes)
        return tuple(node for node in read if node not in self.nodes)

    def replace_with(self, function: Callable[..., Any]) -> None:
        graph = self.nodes[0].graph
        with graph.inserting_before(self.nodes[0]):
            call = graph.call_function(function, self.inputs())
            for index, node in enumerate(self.outputs):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
        for node in reversed(self.nodes):
            graph.erase_node(node)


def compile_pieces(graph: fx.Graph) -> None:
    """Leaves a piece that occurs once, such as the making of the mask: it would gain little."""
    runs = [list(run) for is_small, run in groupby(graph.nodes, _is_small) if is_small]
    pieces = [_Piece(run) for run in runs if sum(map(_launches, run)) > 1]
    counts = Counter(piece.key for piece in pieces)
    for piece in pieces:
        if counts[piece.key] > 1:
            if piece.key not in _compiled:
                _compiled[piece.key] = _compile(piece.graph)
            piece.replace_with(_compiled[piece.key])


def _is_small(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_small(node.all_input_nodes[0])
    if node.target is attend_on_cpu:  # Its few views cost as much as its arithmetic.
        return True
    return getattr(node.target, "namespace", None) == "aten" and node.target not in _PRODUCTS


def _launches(node: fx.Node) -> bool:
    return node.target is not operator.getitem and not getattr(node.target, "is_view", False)


def _compile(graph: fx.Graph) -> Callable[..., Any]:
    function = torch.compile(
        fx.GraphModule(torch.nn.Module(), graph).forward,
        fullgraph=True,
        options={"size_asserts": False},
    )

    def compiled_piece(*inputs: torch.Tensor) -> Any:
        return function(*inputs)

    return compiled_piece
