"""Finds the uses that a model makes of a layer, other than its parent's calls.

It reads the source of each forward, and of the methods and functions that the forward names.
"""

import ast
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from needlefish._models.syntax import dotted_name, names_in

# What a packed weight answers as a float one does.
_FACTS = {
    *("device", "dtype", "is_cpu", "is_cuda", "is_meta", "requires_grad"),
    *("dim", "ndim", "numel", "shape", "size"),
}
_INSPECTIONS = {"getattr", "hasattr", "id", "isinstance", "type"}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_UNKNOWN = object()


class _Use(NamedTuple):
    pattern: str  # A glob for the layer's path below the module whose code this is.
    conditions: list[tuple[ast.expr, bool]]  # Each test on the way to it, and its outcome.


class _Code(NamedTuple):
    """What runs when a module of some class is called."""

    uses: list[_Use]
    assigned: set[str]  # The attributes that it changes.


def find_read_layers(model: nn.Module) -> set[nn.Module]:
    """The modules whose `weight` is an operand in another's code, other than of `F.linear`."""
    found = set()
    for module in model.modules():
        module_class: type = type(module)
        code = _read_class(module_class)
        patterns = {
            use.pattern
            for use in code.uses
            if all(_may_be(outcome, test, module, code) for test, outcome in use.conditions)
        }
        for path, layer in module.named_modules(remove_duplicate=False) if patterns else ():
            if path and any(fnmatchcase(f".{path}", pattern) for pattern in patterns):
                found.add(layer)
    return found


def used_from_outside(model: nn.Module, path: str) -> set[str]:
    """The children of the module at `path` that those around it use without its forward."""
    parts, parent = path.split(".") if path else [], model.get_submodule(path)
    names = set()
    for depth in range(len(parts)):
        outer_class: type = type(model.get_submodule(".".join(parts[:depth])))
        below = "".join(f".{part}" for part in parts[depth:])
        for pattern in _mentions(outer_class):
            owner, _, name = pattern.rpartition(".")
            if name != "forward" and fnmatchcase(below, owner):
                names |= {name}.union(*map(names_in, _reachable(type(parent), name)))
    return names & parent._modules.keys()


@cache
def _mentions(module_class: type) -> set[str]:
    """Globs for what its code calls or passes on, leaving out what it only looks into."""
    trees = [tree for function in _reachable(module_class) for tree in _parse(function)]
    aliases = _aliases(trees)
    attributes = {n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
    owners = {node.value for node in attributes if node.attr != "forward"}
    return {pattern for node in attributes - owners for pattern in _patterns(node, aliases)}


@cache
def _read_class(module_class: type) -> _Code:
    functions = _reachable(module_class)
    if not any("weight" in names_in(function) for function in functions):
        return _Code([], set())
    trees = [tree for function in functions for tree in _parse(function)]
    parents = {
        child: node
        for tree in trees
        for node in ast.walk(tree)
        for child in ast.iter_child_nodes(node)
    }
    attributes = [node for node in parents if isinstance(node, ast.Attribute)]
    aliases = _aliases(trees)
    uses = [
        _Use(pattern, list(_conditions(node, parents)))
        for node in attributes
        if node.attr == "weight" and not _is_served(node, parents)
        for pattern in _patterns(node.value, aliases)
    ]
    return _Code(uses, {node.attr for node in attributes if isinstance(node.ctx, ast.Store)})


def _reachable(module_class: type, method: str = "forward") -> list[FunctionType]:
    """PyTorch's own modules are left out, since they look for tensor subclasses first."""
    bases = [base for base in module_class.__mro__ if not base.__module__.startswith("torch.")]
    functions: dict[FunctionType, None] = {}

    def add(member: Any) -> None:
        member = getattr(member, "fget", getattr(member, "__func__", member))
        function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
        if not isinstance(function, FunctionType) or function in functions:
            return
        functions[function] = None
        for name in names_in(function):
            add_methods(name)
            helper = function.__globals__.get(name)
            if isinstance(helper, FunctionType) and helper.__module__ == function.__module__:
                add(helper)

    def add_methods(name: str) -> None:
        for base in bases:
            add(vars(base).get(name))

    add_methods(method)
    return list(functions)


def _parse(function: FunctionType) -> list[ast.AST]:
    """Returns no tree if there is no source. A packed weight then refuses other uses itself."""
    try:
        source = inspect.getsource(function)
        # Inside a block, a method may keep its indentation.
        return [ast.parse(f"if True:\n{source}" if source[0].isspace() else source)]
    except (OSError, SyntaxError):
        return []


def _is_served(weight: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    match user := parents[weight]:
        case ast.Attribute(attr=name):
            return name in _FACTS
        case ast.Call(callee, arguments):
            name = (dotted_name(callee) or ("",))[-1]
            return name in _INSPECTIONS or (name == "linear" and weight in arguments[1:2])
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return True
        case ast.Assign([ast.Name(variable)]) if isinstance(weight, ast.Attribute):
            function: ast.AST = user
            while not isinstance(function, ast.FunctionDef):
                function = parents[function]
            reads = (
                node
                for node in ast.walk(function)
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
            )
            return all(_is_served(node, parents) for node in reads if node.id == variable)
    return False


def _aliases(trees: list[ast.AST]) -> dict[str, list[ast.expr]]:
    """The expressions that each variable or parameter may stand for."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    parameters = {
        node.name: [each.arg for each in node.args.args if each.arg != "self"]
        for node in nodes
        if isinstance(node, ast.FunctionDef)
    }
    aliases: dict[str, list[ast.expr]] = defaultdict(list)

    def bind(target: ast.expr, value: ast.expr) -> None:
        for name in ast.walk(target):
            if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                aliases[name.id].append(value)

    for node in nodes:
        match node:
            case ast.Assign([target], value):
                bind(target, value)
            case ast.For(target, items) | ast.comprehension(target, items):
                bind(target, items)
                bind(target, ast.Subscript(items, ast.Constant(0), ast.Load()))
            case ast.Call(callee, arguments, keywords) if path := dotted_name(callee):
                if path[-1] in parameters:
                    named = [(each.arg or "", each.value) for each in keywords]
                    for name, value in [
                        *zip(parameters[path[-1]], arguments, strict=False),
                        *named,
                    ]:
                        aliases[name].append(value)
    return aliases


def _patterns(node: ast.expr, aliases: dict[str, list[ast.expr]]) -> set[str]:
    """Globs for the paths of the modules that an expression may give, each with a leading dot."""
    parts: list[ast.expr] = []
    match node:
        case ast.Name("self"):
            return {""}
        case ast.Name(name):
            others = {key: values for key, values in aliases.items() if key != name}
            return {each for value in aliases.get(name, ()) for each in _patterns(value, others)}
        case ast.Attribute(owner, name):
            return {f"{each}.{name}" for each in _patterns(owner, aliases)}
        case ast.Subscript(owner, ast.Slice()):
            parts = [owner]
        case ast.Subscript(owner) | ast.Call(ast.Attribute(owner, "values" | "items" | "children")):
            return {each.removesuffix(".*") + ".*" for each in _patterns(owner, aliases)}
        case ast.Call(ast.Name("enumerate" | "zip" | "reversed"), items):
            parts = items
        case ast.Tuple(items) | ast.List(items):
            parts = items
        case ast.IfExp(_, first, second):
            parts = [first, second]
    return {each for part in parts for each in _patterns(part, aliases)}


def _conditions(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[tuple[ast.expr, bool]]:
    while parent := parents.get(node):
        if isinstance(parent, ast.If) and node is not parent.test:
            yield parent.test, node in parent.body
        node = parent


def _may_be(outcome: bool, test: ast.expr, module: nn.Module, code: _Code) -> bool:
    """False only if the module's settings rule that outcome out, in inference."""

    def value(node: ast.expr) -> Any:
        match node, dotted_name(node):
            case ast.Constant(constant), _:
                return constant
            case _, ("self", "training"):
                return False
            case _, ("self", *path) if path and not code.assigned.intersection(path):
                found: Any = module
                for name in path:
                    found = getattr(found, name, _UNKNOWN)
                return found if isinstance(found, int | float | str) else _UNKNOWN
            case ast.Compare(left, [comparison], [right]), _ if type(comparison) in _COMPARISONS:
                operands = value(left), value(right)
                if _UNKNOWN not in operands:
                    return _COMPARISONS[type(comparison)](*operands)
        return _UNKNOWN

    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _may_be(not outcome, operand, module, code)
        case ast.BoolOp(kind, operands):
            combine = all if isinstance(kind, ast.And) == outcome else any
            return combine(_may_be(outcome, each, module, code) for each in operands)
    return (found := value(test)) is _UNKNOWN or bool(found) == outcome
