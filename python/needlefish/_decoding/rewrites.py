"""Rewrites a recorded step so that it launches fewer kernels. Results change only by rounding.

A rewrite moves a read to a later time, so it leaves alone any tensor that is written in place.
"""

from functools import partial
from itertools import product
from typing import Any, cast

import torch
from torch import fx

from needlefish._core import operators
from needlefish._decoding.attention import simplify_attention
from needlefish._decoding.nodes import calls_of, has_effects, replace
from needlefish._decoding.recording import Recording, value_of

aten = torch.ops.aten

_MOST_NORMALIZED_INPUTS = 65536  # `linear` refuses a norm of more.


def rewrite(recording: Recording, compiles: bool) -> None:
    attention = partial(simplify_attention, compiles=compiles)
    for step in (_drop_idle_views, _join_norms, _fuse_neighbours, attention, _share_repeats):
        step(recording)
        recording.graph.eliminate_dead_code(has_effects)


def _only_user(node: fx.Node, target: Any) -> fx.Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target is target else None


def _other_operand(node: Any, known: fx.Node) -> Any:
    first, second = node.args
    return second if first is known else first


def _drop_idle_views(recording: Recording) -> None:
    """The last token of one is such a view. It would keep the final norm out of the head."""
    for target in (aten.slice.Tensor, aten.view.default, aten.alias.default):
        for node in calls_of(recording.graph, target):
            (source,) = node.all_input_nodes
            if recording.is_stable(source) and value_of(source).shape == value_of(node).shape:
                node.replace_all_uses_with(source)


def _join_norms(recording: Recording) -> None:
    """Finds `weight * (x * rsqrt(mean(x²) + eps))`, with its casts, and makes one call of it."""
    for square in calls_of(recording.graph, aten.pow.Tensor_Scalar):
        wide: Any = square.args[0]
        if square.args[1] != 2 or not (found := _normalizing(square, wide)):
            continue
        chain, eps = found
        # Models cast back before or after the weight, and some keep that in float32.
        weight = None
        endings = [(chain[-1], weight)]
        while len(chain[-1].users) == 1:
            (user,) = chain[-1].users
            if user.target is aten.mul.Tensor and weight is None:
                weight = _other_operand(user, chain[-1])
                if not isinstance(weight, fx.Node):
                    break
                if value_of(weight).shape != value_of(wide).shape[-1:]:
                    break
            elif not _is_cast(user):
                break
            chain.append(user)
            endings.append((user, weight))
        sources = [*wide.all_input_nodes, wide] if _is_cast(wide) else [wide]
        for (result, weight), x in product(reversed(endings), sources):
            operands = [x] if weight is None else [x, weight]
            is_one_type = {value_of(each).dtype for each in operands} == {value_of(result).dtype}
            if is_one_type and recording.is_stable(wide, *operands, *chain):
                replace(result, aten.rms_norm.default, x, [value_of(x).shape[-1]], weight, eps)
                break


def _normalizing(square: fx.Node, x: fx.Node) -> tuple[list[fx.Node], float] | None:
    """The nodes that lead from x² to x over its root mean square, and epsilon."""
    chain = [square]
    for target in (aten.mean.dim, aten.add.Tensor, aten.rsqrt.default, aten.mul.Tensor):
        user = _only_user(chain[-1], target)
        if user is None or user.kwargs:
            return None
        chain.append(user)
    _, mean, shifted, factor, normalized = chain
    is_by_row = mean.args[1:] in (([-1], True), ([len(value_of(x).shape) - 1], True))
    eps = shifted.args[1]
    if is_by_row and isinstance(eps, float) and _other_operand(normalized, factor) is x:
        return chain, eps
    return None


def _is_cast(node: fx.Node) -> bool:
    """Whether it only turns one float type into another."""
    if node.target is not aten._to_copy.default:
        return False
    old, new = value_of(node.all_input_nodes[0]), value_of(node)
    return old.device == new.device and old.dtype.is_floating_point and new.dtype.is_floating_point


def _fuse_neighbours(recording: Recording) -> None:
    """Moves the norm before each quantised layer, and the sum after it, into its call."""
    for node in calls_of(recording.graph, operators.linear_forward):
        if not recording.is_stable(node, *node.all_input_nodes):
            continue
        x: Any = node.args[0]
        norm_weight, eps = None, 0.0
        if _is_fusible_norm(recording, x):
            x, _, norm_weight, eps = x.args
        last, residual = node, None
        if (total := _only_user(node, aten.add.Tensor)) and not total.kwargs:
            other = _other_operand(total, node)
            is_tensor = isinstance(other, fx.Node) and other is not node
            if is_tensor and _are_alike(node, other):
                last, residual = total, other
        if norm_weight is not None or residual is not None:
            replace(last, operators.linear_fused, x, *node.args[1:], norm_weight, eps, residual)


def _is_fusible_norm(recording: Recording, node: fx.Node) -> bool:
    """One that feeds several layers is better computed once."""
    if node.target is not aten.rms_norm.default or len(node.users) > 1 or len(node.args) < 4:
        return False
    x, sizes, weight, eps = cast(tuple[Any, ...], node.args)
    return (
        weight is not None
        and eps is not None
        and len(sizes) == 1
        and sizes[0] <= _MOST_NORMALIZED_INPUTS
        and value_of(weight).dtype == value_of(x).dtype
        and recording.is_stable(x, weight)
    )


def _are_alike(first: fx.Node, second: fx.Node) -> bool:
    a, b = value_of(first), value_of(second)
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _share_repeats(recording: Recording) -> None:
    """Computes once what every block computes alike, such as the mask."""
    first: dict[object, fx.Node] = {}
    for node in list(recording.graph.nodes):
        if not has_effects(node) and recording.is_stable(node, *node.all_input_nodes):
            # The text tells 1 from 1.0 and True, which are equal but give other types.
            key = node.target, repr(node.args), repr(node.kwargs)
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])
