"""Gathers layers into chains, because a GPU is slow to start and to finish each partition.

An activation between two layers would break their chain, so the first layer takes it in. Results
change only in that a layer's y is no longer rounded before its activation.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from needlefish._core import operators
from needlefish._core.packed_weight import pack
from needlefish._core.slicing import difference, in_common_form, interleave
from needlefish._lowering._nodes import MismatchError, arguments, operator_name, operator_of, source
from needlefish._lowering._program import Program
from needlefish.executorch._layers import EDGE_LINEAR, LAYERS

_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_UNGATED = ("silu", "gelu")  # Lowering has taken in ReLU.
_OWN_ARGUMENTS = ("packed", "layout", "bias")  # A gate and its up must agree on all the others.


def find_chains(layers: list[Node]) -> list[list[Node]]:
    """Divides the layers into the fewest groups that can each run with no other operator inside."""
    chains = defaultdict(list)
    for graph in dict.fromkeys(layer.graph for layer in layers):
        # The number of chains that must have ended before a node can run.
        waits: dict[Node, int] = {}
        for node in graph.nodes:
            is_layer = operator_name(node) in LAYERS
            waits[node] = max(
                (
                    waits[operand] + (operator_name(operand) in LAYERS and not is_layer)
                    for operand in node.all_input_nodes
                ),
                default=0,
            )
            if is_layer:
                chains[graph, waits[node]].append(node)
    return list(chains.values())


def join_activations(original: ExportedProgram) -> ExportedProgram:
    """Makes one layer of `f(layer(x))`, and of `f(gate(x)) * up(x)`, where f is SiLU or GELU."""
    program = Program(original)
    for node in list(program.graph.nodes):
        function = _function_of(node)
        if function is None or not _is_open(program, layer := source(node)):
            continue
        with suppress(MismatchError):  # Such a pair runs as two layers.
            _join_gate(program, node, _GATED[function])
            continue
        if function in _UNGATED:
            _replace(program, node, layer, activation=function)
    return program.finish()


def _function_of(node: Node) -> str | None:
    if operator_name(node) == "aten.gelu":
        return "gelu" if arguments(node)["approximate"] == "none" else "gelu_tanh"
    return "silu" if operator_name(node) == "aten.silu" else None


def _is_private(program: Program, node: Node) -> bool:
    return len(node.users) == 1 and node.name not in program.named


def _is_open(program: Program, node: Any) -> bool:
    """Whether it is a layer that could take an activation, and whose y nothing else needs."""
    if operator_name(node) not in ("needlefish.linear", EDGE_LINEAR):
        return False
    given = arguments(node)
    is_plain = given["activation"] in (None, "none") and given.get("y_scale") is None
    return is_plain and _is_private(program, node)


def _join_gate(program: Program, function: Node, activation: str) -> None:
    product = next(iter(function.users), None)
    if not (product and _is_private(program, function) and operator_name(product) == "aten.mul"):
        raise MismatchError("it is no gate")
    gate, up = source(function), next((a for a in product.args if a is not function), None)
    if not (isinstance(up, Node) and _is_open(program, up) and up.target is gate.target):
        raise MismatchError("it multiplies no layer")
    pair = [arguments(gate), arguments(up)]
    if not all(
        name in _OWN_ARGUMENTS or _are_equal(program, value, pair[1][name])
        for name, value in pair[0].items()
    ):
        raise MismatchError("the layers differ")

    packed = [program.constant(given["packed"], "a weight") for given in pair]
    weights = in_common_form(list(map(operators.unpack, packed, [g["layout"] for g in pair])))
    biases = [program.constant(given["bias"], "a bias") for given in pair]
    if difference(weights) or (biases[0] is None) != (biases[1] is None):
        raise MismatchError("the weights differ")
    weight = pack(interleave(*weights))
    _replace(
        program,
        product,
        gate,
        packed=program.add_constant(weight._bytes),
        layout=weight._layout,
        n=weight.shape[0],
        bias=None if biases[0] is None else program.add_constant(torch.stack(biases, 1).flatten()),
        activation=activation,
    )


def _are_equal(program: Program, first: Any, second: Any) -> bool:
    if first is second or not (isinstance(first, Node) and isinstance(second, Node)):
        return bool(first == second)
    return torch.equal(*(program.constant(node, "an operand") for node in (first, second)))


def _replace(program: Program, last: Node, layer: Node, **changes: Any) -> None:
    operands = tuple((arguments(layer) | changes).values())
    program.replace(last, program.add_call(operator_of(layer), operands, last))
