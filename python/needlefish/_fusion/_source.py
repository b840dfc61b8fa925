"""A function's syntax tree, known to be the code that runs, and edited copies of that function."""

import ast
import linecache
from collections.abc import Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from needlefish._models.syntax import nested_code
from needlefish._transformers.modules import passes_call_on


class Unfusable(ValueError):
    """Says why some layers stay apart."""


class Source:
    def __init__(self, function: object) -> None:
        self._wrappers: list[FunctionType] = []  # From the outside in.
        while isinstance(function, FunctionType) and passes_call_on(function):
            self._wrappers.append(function)
            function = vars(function)["__wrapped__"]
        if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
            raise Unfusable("its parent's forward is decorated, or is not written in Python")
        self.function = function
        self.code = code = function.__code__
        # The whole file, because imports and enclosing scopes decide how names are compiled.
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        try:
            self._file = ast.parse(text)
            is_current = self._compile() == code
        except SyntaxError:
            is_current = False
        definitions = [
            node
            for node in (ast.walk(self._file) if is_current else ())
            if isinstance(node, ast.FunctionDef)
            and code.co_firstlineno in (node.lineno, *(each.lineno for each in node.decorator_list))
        ]
        if not definitions:
            raise Unfusable("the source of its parent's forward is missing, or has changed")
        self.definition = definitions[0]

    def edited(
        self, replacements: Mapping[ast.AST, str], insertions: Mapping[ast.AST, Sequence[str]]
    ) -> FunctionType:
        """With some expressions replaced, and statements put before others. Changes the tree."""

        class Editor(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                if node in replacements:
                    return _parse_at(node, replacements[node], "eval").body
                self.generic_visit(node)
                if node in insertions:
                    return [*_parse_at(node, "\n".join(insertions[node]), "exec").body, node]
                return node

        Editor().visit(self.definition)
        code = self._compile()
        assert code is not None
        edited = _copy(self.function, code, self.function.__closure__)
        for wrapper in reversed(self._wrappers):
            edited = _rewrapped(wrapper, edited)
        return edited

    def _compile(self) -> CodeType | None:
        """Runs nothing."""
        place = (self.code.co_name, self.code.co_firstlineno)
        file = compile(self._file, self.code.co_filename, "exec", dont_inherit=True)
        return next((c for c in nested_code(file) if (c.co_name, c.co_firstlineno) == place), None)


def _copy(old: FunctionType, code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    new = FunctionType(code, old.__globals__, None, old.__defaults__, closure)
    new.__kwdefaults__ = old.__kwdefaults__
    return new


def _rewrapped(wrapper: FunctionType, function: FunctionType) -> FunctionType:
    """A copy of a decorator's wrapper that calls `function` in place of the one that it wraps."""
    wrapped, cells = vars(wrapper)["__wrapped__"], wrapper.__closure__ or ()
    closure = tuple(CellType(function) if c.cell_contents is wrapped else c for c in cells)
    return _copy(wrapper, wrapper.__code__, closure)


def _parse_at(place: ast.AST, text: str, mode: str) -> Any:
    """Tracebacks then point at the line that it stands for."""
    tree = ast.parse(text, mode=mode)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree
