"""What the rewrites of a recording share."""

from collections.abc import Callable
from typing import Any

from torch import fx


def has_effects(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.op != "call_function" or (schema is not None and schema.is_mutable)


def calls_of(graph: fx.Graph, target: Any) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def is_call(node: object, target: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is target


def replace(node: fx.Node, target: Callable[..., Any], *args: Any) -> None:
    """Puts a call in the node's place, which must give a tensor of the same shape and type."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args)
    new.meta = node.meta
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
