"""Joins each float32 layer with the RMSNorm before it and the residual sum after it.

ExecuTorch would take seven calls for these. Results change only by float32's rounding.
"""

from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from needlefish._core import operators
from needlefish._lowering._nodes import arguments, example, operator_name, same_sizes
from needlefish._lowering._program import Program

_WIDEST_NORM = 2**15  # The kernels' own limit is on K after padding, and is higher.


class _Norm(NamedTuple):
    x: Node
    weight: Node | None
    eps: float


def join_neighbours(original: ExportedProgram) -> ExportedProgram:
    """`original` changes nothing in place, as after `run_decompositions`."""
    program = Program(original)
    for layer in program.graph.find_nodes(op="call_function", target=operators.linear):
        if example(layer).dtype != torch.float32 or layer.name in program.named:
            continue
        x, *others = arguments(layer).values()
        norm = _find_norm(x) or _Norm(x, None, 0.0)
        last, residual = _find_residual(layer) or (layer, None)
        if norm.weight or residual:
            operands = (norm.x, *others, norm.weight, norm.eps, residual)
            program.replace(last, program.add_call(operators.linear_fused, operands, last))
    return program.finish()


def _operands(node: object, name: str) -> list[Any]:
    """The arguments of a call of `name` that gives float32, or else none."""
    if operator_name(node) != f"aten.{name}":
        return []
    assert isinstance(node, Node)
    return list(arguments(node).values()) if example(node).dtype == torch.float32 else []


def _is_like(value: object, shape: Any) -> bool:
    tensor = value.meta.get("val") if isinstance(value, Node) else None
    if not isinstance(tensor, torch.Tensor):
        return False
    return tensor.dtype == torch.float32 and same_sizes(tensor.shape, shape)


def _find_norm(node: Node) -> _Norm | None:
    """`rms_norm`, or `weight * (x * rsqrt(mean(x²) + eps))`."""
    shape = example(node).shape
    candidates = []
    if (given := _operands(node, "rms_norm")) and len(given[1]) == 1:
        x, _, weight, eps = given
        candidates.append(_Norm(x, weight, torch.finfo(torch.float32).eps if eps is None else eps))
    for weight, normalized in _either_order(_operands(node, "mul")):
        for x, factor in _either_order(_operands(normalized, "mul")):
            if (eps := _epsilon_of(factor, x)) is not None:
                candidates.append(_Norm(x, weight, eps))
    for norm in candidates:
        has_shapes = _is_like(norm.x, shape) and _is_like(norm.weight, shape[-1:])
        if has_shapes and shape[-1] <= _WIDEST_NORM and 0 <= norm.eps < 1:
            return norm
    return None


def _epsilon_of(factor: object, x: object) -> float | None:
    """If `factor` is the inverse root mean square of each row of x."""
    match _operands(next(iter(_operands(factor, "rsqrt")), None), "add"):
        case [mean, float(eps), 1]:
            match _operands(mean, "mean"):
                case [square, [-1], True, *_] if _operands(square, "pow") == [x, 2]:
                    return eps
    return None


def _find_residual(layer: Node) -> tuple[Node, Node] | None:
    """The sum that alone uses the layer's y, and its other term."""
    if len(layer.users) == 1 and (given := _operands(total := next(iter(layer.users)), "add")):
        for y, residual in _either_order(given[:2]):
            is_term = y is layer and residual is not layer and given[2] == 1
            if is_term and _is_like(residual, example(layer).shape):
                return total, residual
    return None


def _either_order(pair: list[Any]) -> list[list[Any]]:
    return [pair, pair[::-1]] if pair else []
