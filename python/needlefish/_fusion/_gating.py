"""Recognises `activation(gate) * up` in a forward, and the activations that an epilogue has."""

import ast
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import nn
from torch.nn import functional

from needlefish._models.syntax import always_evaluated, dotted_name, stored_names
from needlefish._transformers import modules

# An expression and, if its value is unpacked, the number of one item.
_Value = tuple[ast.AST, int | None]


class Gating(NamedTuple):
    """A product whose factors nothing else reads."""

    layers: tuple[str, ...]  # The gate and up, or one layer whose halves they are.
    activation: tuple[str, ...]  # Its dotted name.
    product: ast.AST
    dropped: dict[ast.AST, str]  # What leads to the product, and what stands in for each.


def gated_form(activation: object) -> str | None:
    """`linear`'s name for gating by this module or function, if it has one."""
    kind = type(activation)
    if activation is functional.silu or kind is nn.SiLU:
        return "swiglu"
    if activation is functional.gelu or kind is nn.GELU:
        return "geglu_tanh" if getattr(activation, "approximate", None) == "tanh" else "geglu"
    return modules.gated_form(activation)


def find_gating(
    body: list[ast.stmt], calls: Mapping[ast.Call, str], captured: Collection[str]
) -> Gating | None:
    """`calls` are those of the layers that must make up the gate and up."""
    sources = _sole_sources(body, captured)

    def origin(node: ast.AST) -> _Value:
        item = None
        while item is None and node in sources:
            node, item = sources[node]
        return node, item

    def match_factors(product: ast.AST, first: ast.AST, second: ast.AST) -> Gating | None:
        match origin(first):
            case ast.Call(callee, [argument], []) as activated, None if dotted_name(callee):
                gate, up = origin(argument), origin(second)
            case _:
                return None
        dropped: dict[ast.AST, str] = {activated: "None"}
        values = [gate, up]
        if values == [(gate[0], 0), (gate[0], 1)] and (whole := _halved(gate[0])):
            dropped[gate[0]] = "None, None"
            values = [origin(whole)]
        layers = {(call, None): name for call, name in calls.items()}
        if set(values) != layers.keys():
            return None
        dropped |= dict.fromkeys(calls, "None")
        names = tuple(name for value in values for key, name in layers.items() if key == value)
        return Gating(names, dotted_name(callee), product, dropped)

    for node in (node for statement in body for node in always_evaluated(statement)):
        match node:
            case ast.BinOp(left, ast.Mult(), right):
                if found := match_factors(node, left, right) or match_factors(node, right, left):
                    return found
    return None


def _sole_sources(body: list[ast.stmt], captured: Collection[str]) -> dict[ast.AST, _Value]:
    """What was assigned to a variable, for each read that is that value's only use."""
    bound: dict[str, _Value] = {}
    uses: dict[_Value, list[ast.Name]] = defaultdict(list)
    for statement in body:
        assigned: dict[ast.AST, _Value] = {}
        match statement:
            case ast.Assign([ast.Name() as target], value):
                assigned = {target: (value, None)}
            case ast.Assign([ast.Tuple([ast.Name() as first, ast.Name() as second])], value):
                assigned = {first: (value, 0), second: (value, 1)}
        # Any other write counts as a use: it may be conditional, or in place.
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node.id in bound and node not in assigned:
                uses[bound[node.id]].append(node)
        for variable, source in assigned.items():
            bound |= dict.fromkeys(stored_names(variable).difference(captured), source)
    return {names[0]: value for value, names in uses.items() if len(names) == 1}


def _halved(node: ast.AST) -> ast.AST | None:
    """y, in `y.chunk(2, dim=-1)`."""
    match node:
        case ast.Call(ast.Attribute(whole, "chunk"), arguments, keywords):
            if ", ".join(map(ast.unparse, [*arguments, *keywords])) in ("2, dim=-1", "2, -1"):
                return whole
    return None
