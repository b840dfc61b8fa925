"""Gives `torch.compile` the parts of a recording that gain from it.

Those parts do not name the cache's size, so their code goes on serving as the cache grows.
"""

import operator
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import fx

from needlefish._decoding.attention import prepare_mask
from needlefish._decoding.recording import value_of

aten = torch.ops.aten

_PRODUCTS = {
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.scaled_dot_product_attention.default,
}

_compiled: dict[object, Callable[..., Any]] = {}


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
        inside = set(self.nodes)
        read = dict.fromkeys(each for node in self.nodes for each in node.all_input_nodes)
        return tuple(node for node in read if node not in inside)

    def replace_with(self, function: Callable[..., Any]) -> None:
        graph = self.nodes[0].graph
        with graph.inserting_before(self.nodes[0]):
            call = graph.call_function(function, self.inputs())
            for index, node in enumerate(self.outputs):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
        for node in reversed(self.nodes):
            graph.erase_node(node)


def compile_pieces(graph: fx.Graph, device: torch.device) -> None:
    for piece in _pieces_for_gpu(graph) if device.type == "cuda" else _pieces_for_cpu(graph):
        if piece.key not in _compiled:
            _compiled[piece.key] = _compile(piece.graph, device)
        piece.replace_with(_compiled[piece.key])


def _pieces_for_cpu(graph: fx.Graph) -> list[_Piece]:
    """Each call of compiled code costs Python's time, so one piece has all that follows a mask."""
    runs = _runs(graph, lambda node: node.op == "call_function" and node.target is not prepare_mask)
    return list(map(_Piece, runs[1:] or runs))


def _pieces_for_gpu(graph: fx.Graph) -> list[_Piece]:
    """The small operators between products, which are the same in every block.

    A CUDA graph makes calls free, and compiling takes no longer for a deep model.
    """
    pieces = [_Piece(run) for run in _runs(graph, _is_small) if sum(map(_launches, run)) > 1]
    counts = Counter(piece.key for piece in pieces)
    return [piece for piece in pieces if counts[piece.key] > 1]


def _runs(graph: fx.Graph, belongs: Callable[[fx.Node], bool]) -> list[list[fx.Node]]:
    return [list(run) for is_wanted, run in groupby(graph.nodes, belongs) if is_wanted]


def _is_small(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_small(node.all_input_nodes[0])
    return getattr(node.target, "namespace", None) == "aten" and node.target not in _PRODUCTS


def _launches(node: fx.Node) -> bool:
    return node.target is not operator.getitem and not getattr(node.target, "is_view", False)


@cache
def mend_cpp_wrapper() -> None:
    """Keeps Inductor from sometimes writing C++ that uses an array before declaring it.

    It remembers each declaration by the id of the method that wrote it. That method is a temporary,
    so another may get its id, unless it is kept alive. PyTorch 2.15 does this itself.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    declare = CppWrapperCpu.codegen_int_array_var

    def keep_and_declare(wrapper: CppWrapperCpu, *args: Any, **kwargs: Any) -> str:
        vars(wrapper).setdefault("_kept_arguments", []).append((args, kwargs))
        return declare(wrapper, *args, **kwargs)

    CppWrapperCpu.codegen_int_array_var = keep_and_declare  # type: ignore[assignment]


def _compile(graph: fx.Graph, device: torch.device) -> Callable[..., Any]:
    if device.type == "cpu" and torch.__version__ < "2.15":
        mend_cpp_wrapper()
    function = torch.compile(
        fx.GraphModule(torch.nn.Module(), graph).forward,
        fullgraph=True,
        options={"size_asserts": False, "cpp_wrapper": device.type == "cpu"},
    )

    def compiled_piece(*inputs: torch.Tensor) -> Any:
        return function(*inputs)

    return compiled_piece
