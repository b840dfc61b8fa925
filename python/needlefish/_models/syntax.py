"""Small questions about Python's syntax trees and code objects."""

import ast
from collections.abc import Iterator
from types import CodeType, FunctionType

# Parts of these may run never, later, or many times.
_CONDITIONAL = (
    *(ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(function: object) -> set[str]:
    """The attributes and globals that its code names."""
    if not isinstance(function, FunctionType):
        return set()
    return {name for code in nested_code(function.__code__) for name in code.co_names}


def blocks(block: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """This one, and those of its branches, loops and `with` statements."""
    yield block
    for statement in block:
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With):
            yield from blocks(statement.body)
            yield from blocks(getattr(statement, "orelse", []))


def always_evaluated(statement: ast.stmt) -> Iterator[ast.AST]:
    """The expressions that a simple statement evaluates exactly once."""
    pending: list[ast.AST] = []
    if isinstance(statement, ast.Assign | ast.Return | ast.Expr) and statement.value:
        pending.append(statement.value)
    while pending:
        if not isinstance(node := pending.pop(), _CONDITIONAL):
            yield node
            pending += ast.iter_child_nodes(node)


def stored_names(*trees: ast.AST) -> set[str]:
    """The variables that they assign or delete."""
    names = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def dotted_name(node: ast.AST) -> tuple[str, ...]:
    """The parts of a name such as `self.act_fn`, or none for any other kind of expression."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if start := dotted_name(owner):
            return (*start, name)
    return ()


def child_name(node: ast.AST) -> str | None:
    match dotted_name(node):
        case ("self", name):
            return name
    return None


def end_of(node: ast.expr) -> tuple[int, int]:
    """Calls are made in this order."""
    return node.end_lineno or 0, node.end_col_offset or 0
