"""Finds the layers that a module's forward calls on one input, and makes those calls one.

Reading the source covers every path through a forward, where a trace would show only one.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from types import FunctionType
from typing import NamedTuple

from needlefish._fusion._gating import Gating, find_gating
from needlefish._fusion._source import Source, Unfusable
from needlefish._models.syntax import (
    always_evaluated,
    blocks,
    child_name,
    dotted_name,
    end_of,
    stored_names,
)

# Methods that change neither their tensor nor their arguments.
_HARMLESS = {"chunk", "contiguous", "permute", "reshape", "size", "split", "transpose", "view"}

# Whether what has this dotted name leads to no tensor but those that it is called with.
IsSealed = Callable[[tuple[str, ...]], bool]


class Join(NamedTuple):
    """Children of one module that become one."""

    layers: tuple[str, ...]
    is_gated: bool

    @property
    def name(self) -> str:
        return "_".join(("fused", *self.layers))


class _Call(NamedTuple):
    """`self.layer(x)`, which runs exactly once whenever `block[position]` does."""

    node: ast.Call
    x: str
    block: list[ast.stmt]
    position: int


class Forward:
    def __init__(self, function: object) -> None:
        self._source = Source(function)
        body, code = self._source.definition.body, self._source.code
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} - {"self"}
        if code.co_varnames[:1] != ("self",) or "self" in stored_names(*body):
            raise Unfusable("its parent's forward does not keep the module in `self`")
        if {"children", "named_children", "_modules"} & set(code.co_names):
            raise Unfusable("its parent's forward goes through all of its children")

        mentions = [child_name(node) for statement in body for node in ast.walk(statement)]
        self.calls: dict[str, _Call] = {}  # By child, if the forward has no other use for it.
        for block in blocks(body):
            for position, statement in enumerate(block):
                for node in always_evaluated(statement):
                    match node:
                        case ast.Call(callee, [ast.Name(x)], []) if x in self._locals:
                            if (name := child_name(callee)) and mentions.count(name) == 1:
                                self.calls[name] = _Call(node, x, block, position)

    def by_input(self, layers: Collection[str]) -> list[list[str]]:
        """Groups those that one block calls on one value of a variable, in their order."""
        groups = defaultdict(list)
        for name, call in sorted(self.calls.items(), key=lambda item: end_of(item[1].node)):
            if name in layers:
                assignments = sum(call.x in stored_names(s) for s in call.block[: call.position])
                groups[id(call.block), call.x, assignments].append(name)
        return list(groups.values())

    def hazard(self, layers: Sequence[str], is_sealed: IsSealed) -> str | None:
        """For layers of one group: where something might write to x before the last call.

        `self` and any global may lead to x, since a caller can pass a module its own buffer.
        """
        calls = [self.calls[name] for name in layers]
        nodes, positions = [call.node for call in calls], [call.position for call in calls]
        x, end = calls[0].x, max(map(end_of, nodes))
        *earlier, last = calls[0].block[min(positions) : max(positions) + 1]
        outputs: set[str] = set()  # Any other variable may be x by another name.

        def is_harmless(node: ast.AST) -> bool:
            return (
                bool(path := dotted_name(node)) and path[0] not in self._locals and is_sealed(path)
            )

        def is_apart(node: ast.AST) -> bool:
            """Whether its value can share no memory with x."""
            match node:
                case ast.Call() if node in nodes:
                    return True
                case ast.Call(callee, arguments, keywords) if is_harmless(callee):
                    return all(map(is_apart, [*arguments, *keywords]))
                case ast.Call(ast.Attribute(tensor, method), arguments, keywords):
                    given = [] if method in _HARMLESS else [*arguments, *keywords]
                    return all(map(is_apart, [tensor, *given]))
                case ast.Call():
                    return False
                case ast.Name() | ast.Attribute() if is_harmless(node):
                    return True
                case ast.Name(name):
                    return name in outputs
            return all(map(is_apart, ast.iter_child_nodes(node)))

        def may_write(node: ast.AST) -> bool:
            match node:
                case ast.Call(ast.Attribute(owner, method)) if method in _HARMLESS:
                    return dotted_name(owner) == ("self",) and end_of(node) < end
                case ast.Call():
                    return end_of(node) < end and not is_apart(node)
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    return True
            return isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom)

        for statement in (*earlier, last):
            stored = stored_names(statement)
            goes_on = statement is last or isinstance(statement, ast.Assign)
            if not goes_on or any(map(may_write, ast.walk(statement))):
                return (
                    f"`{x}` may change between the calls of {', '.join(layers)}, at line "
                    f"{statement.lineno} of its parent's source"
                )
            if isinstance(statement, ast.Assign) and is_apart(statement.value):
                outputs |= stored
            else:
                outputs -= stored
        return None

    def gating(self, layers: Sequence[str]) -> Gating | None:
        """How the outputs of exactly these layers gate each other, if they do."""
        calls = {self.calls[name].node: name for name in layers}
        found = find_gating(self._source.definition.body, calls, self._source.code.co_cellvars)
        return found if found and found.activation[0] not in self._locals else None

    def allows(self, join: Join) -> bool:
        """Whether it calls and gates these layers as the forward did in which they were joined."""
        if set(join.layers) not in map(set, self.by_input(join.layers)):
            return False
        gating = self.gating(join.layers)
        return not join.is_gated or (gating is not None and gating.layers == join.layers)

    def rewritten(self, joins: Iterable[Join]) -> FunctionType:
        """Calls each join's child, which gives the gated product or else the outputs by layer."""
        replacements: dict[ast.AST, str] = {}
        insertions: dict[ast.AST, list[str]] = defaultdict(list)
        for join in joins:
            gating = self.gating(join.layers) if join.is_gated else None
            result = f"_{join.name}"
            first = min((self.calls[name] for name in join.layers), key=lambda call: call.position)
            insertions[first.block[first.position]].append(
                f"{result} = self.{join.name}({first.x})"
            )
            if gating:
                replacements |= {**gating.dropped, gating.product: result}
            else:  # Popped, so that each output is freed as early as it was.
                replacements |= {self.calls[n].node: f"{result}.pop({n!r})" for n in join.layers}
        return self._source.edited(replacements, insertions)


@cache
def read_forward(function: object) -> Forward | str:
    """One that is shared, and so must not be rewritten; or else why it cannot be read."""
    try:
        return Forward(function)
    except Unfusable as reason:
        return str(reason)
