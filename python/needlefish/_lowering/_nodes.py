"""What a graph's nodes call, take and write."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

# The Edge dialect has these operators in place of ATen's. They give the same values.
_EDGE_NAMES = {
    "dim_order_ops._clone_dim_order": "aten.clone",
    "dim_order_ops._to_dim_order_copy": "aten._to_copy",
    **{f"aten.{name}_copy": f"aten.{name}" for name in ("t", "permute", "transpose", "view")},
    **{f"aten.{name}_copy": f"aten.{name}" for name in ("squeeze", "unsqueeze", "slice", "select")},
    "aten.alias_copy": "aten.alias",
}


class MismatchError(Exception):
    """Says why a layer cannot be lowered."""


def operator_of(node: object) -> torch._ops.OpOverload | None:
    """PyTorch's operator, which ExecuTorch's Edge dialect wraps in one of its own."""
    if not isinstance(node, Node):
        return None
    target = node.target
    operator = target if isinstance(target, torch._ops.OpOverload) else getattr(target, "_op", None)
    return operator if isinstance(operator, torch._ops.OpOverload) else None


def operator_name(node: object) -> str:
    """Such as "aten.linear", for every overload. Empty for all but a call of an operator."""
    operator = operator_of(node)
    name = "" if operator is None else str(operator.overloadpacket)
    return _EDGE_NAMES.get(name, name)


def arguments(node: Node) -> dict[str, Any]:
    """By their names in the operator's schema, with its defaults."""
    return {
        parameter.name: (
            node.args[index]
            if index < len(node.args)
            else node.kwargs.get(parameter.name, parameter.default_value)
        )
        for index, parameter in enumerate(_parameters(node))
    }


def source(node: Node) -> Node:
    """Its first argument, however that was passed."""
    first: Node = next(iter(arguments(node).values()))
    return first


def example(node: Node) -> torch.Tensor:
    """A fake tensor with the node's type, device and symbolic shape."""
    value: torch.Tensor = node.meta["val"]
    return value


def same_sizes(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether they are equal for every input. `==` would decide for the example, and guard that."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Imports SymPy.

    return len(a) == len(b) and all(
        statically_known_true(i == j) for i, j in zip(a, b, strict=True)
    )


def subgraphs(module: GraphModule, node: Node) -> Iterator[Node]:
    """The nodes that a higher-order operator runs, at any depth."""
    for operand in node.all_input_nodes:
        if operand.op == "get_attr":
            inner = getattr(module, str(operand.target), None)
            for each in inner.modules() if isinstance(inner, GraphModule) else ():
                yield from each.graph.nodes if isinstance(each, GraphModule) else ()


def owners(node: Node) -> set[Node]:
    """The nodes whose memory it may share, itself among them."""
    found, pending = set(), [node]
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += _aliased(each)
    return found


def written_by(module: GraphModule, node: Node) -> set[Node]:
    """The nodes whose memory it may change. Export keeps operators that work in place."""
    operands = _annotated(node, written=True)
    if any(_annotated(inner, written=True) for inner in subgraphs(module, node)):
        operands = node.all_input_nodes
    return {owner for operand in operands for owner in owners(operand)}


def _aliased(node: Node) -> list[Node]:
    # Outside training, dropout returns its input, though its schema does not say so.
    if not operator_name(node) or "dropout" in operator_name(node):
        return node.all_input_nodes
    return _annotated(node, written=False)


def _annotated(node: Node, written: bool) -> list[Node]:
    found: list[Node] = []
    if operator_name(node):
        for parameter, value in zip(_parameters(node), arguments(node).values(), strict=True):
            if parameter.alias_info and (parameter.alias_info.is_write or not written):
                torch.fx.map_arg(value, found.append)
    return found


def _parameters(node: Node) -> list[torch.Argument]:
    operator = operator_of(node)
    assert operator is not None
    return operator._schema.arguments
