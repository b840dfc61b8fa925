"""Chooses PyTorch's quickest way for one token to attend to a static cache.

Given a mask, Transformers either copies the cache for every query head, or takes a kernel that
leaves most of a GPU idle. On the CPU it also reads the part of the cache that is still empty.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from needlefish._decoding.nodes import calls_of, has_effects, is_call, replace
from needlefish._decoding.recording import Recording, value_of

aten = torch.ops.aten

# cuDNN is fastest, but takes a second to compile its kernel. A short cache gains little from it.
_MOST_TOKENS_WITHOUT_CUDNN = 1024


def simplify_attention(recording: Recording, compiles: bool) -> None:
    """The recording's first input must be the token's position in the cache."""
    graph = recording.graph
    position = next(iter(graph.nodes))

    @cache
    def prepared(mask: fx.Node, dtype: torch.dtype, is_cut: bool) -> fx.Node:
        node = graph.call_function(prepare_mask, (mask, dtype, position if is_cut else None))
        node.meta["value"] = value_of(mask)._replace(dtype=dtype)
        return node

    for node in calls_of(graph, aten.scaled_dot_product_attention.default):
        if len(node.args) != 4 or node.args[3] is None:  # It has dropout, or is causal.
            continue
        operands: Any = node.args
        query, keys, values, mask = operands
        unrepeated: Any = [_before_repeating(each, node) for each in (keys, values)]
        if all(unrepeated):
            keys, values = unrepeated
        shapes = [value_of(each).shape for each in (query, keys, values, mask)]
        if not (_is_one_step(*shapes) and recording.is_stable(mask)):
            continue
        result, scale = value_of(node), node.kwargs.get("scale", shapes[0][-1] ** -0.5)
        if result.device.type == "cpu":
            attend, is_cut = _attend_on_cpu, keys.op == "placeholder"
        else:
            wants_cudnn = compiles or shapes[1][2] > _MOST_TOKENS_WITHOUT_CUDNN
            attend, is_cut = _attend_by_cudnn if wants_cudnn else _attend_by_products, False
        with graph.inserting_before(node):
            mask = prepared(mask, result.dtype, is_cut)
        replace(node, attend, query, keys, values, mask, scale)


def _is_one_step(query: torch.Size, keys: torch.Size, values: torch.Size, mask: torch.Size) -> bool:
    """Whether all the queries of a sequence share one row of the mask."""
    return (
        len(query) == len(keys) == len(values) == len(mask) == 4
        and keys[:3] == values[:3]
        and query[0] == keys[0]
        and mask[1:] == (1, 1, keys[2])
    )


def _before_repeating(node: Any, reader: fx.Node) -> fx.Node | None:
    """The [B, H, L, D] tensor that `node` holds with each head repeated, if it does."""
    repeated = value_of(node).shape
    if is_call(node, aten._unsafe_view.default) and is_call(node.args[0], aten.clone.default):
        node = node.args[0]
    elif not is_call(node, aten.view.default):  # A single head is repeated without a copy.
        return None
    expanded = node.args[0]
    if not is_call(expanded, aten.expand.default) or len(value_of(expanded).shape) != 5:
        return None
    unsqueezed = expanded.args[0]
    if not is_call(unsqueezed, aten.unsqueeze.default) or unsqueezed.args[1] != 2:
        return None
    source: fx.Node = unsqueezed.args[0]
    batch, heads, length, size = value_of(source).shape
    if repeated != (batch, heads * value_of(expanded).shape[2], length, size):
        return None
    while node is not reader:  # A cache is written in place, but not after it has been repeated.
        if has_effects(node):
            return None
        node = node.next
    return source


def prepare_mask(mask: Tensor, dtype: torch.dtype, position: Tensor | None) -> Tensor:
    """Makes it additive. With a position, it ends there."""
    if position is not None:
        mask = mask[..., : int(position) + 1]
    if mask.dtype == torch.bool:
        mask = torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0)
    torch._dynamo.maybe_mark_dynamic(mask, 3)
    return mask


def _grouped(query: Tensor, keys: Tensor) -> Tensor:
    """The heads that share their keys act as several tokens of one head."""
    return query.reshape(*keys.shape[:2], -1, query.shape[3])


def _ungrouped(result: Tensor, query: Tensor) -> Tensor:
    return result.reshape(*query.shape[:3], -1).contiguous()


def _attend_on_cpu(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    keys, values = keys[:, :, : mask.shape[3]], values[:, :, : mask.shape[3]]
    attend = functional.scaled_dot_product_attention
    return _ungrouped(attend(_grouped(q, keys), keys, values, mask, scale=scale), q)


def _attend_by_products(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """As in the fused kernels, scores are float32, and their softmax is rounded to the values'."""
    grouped = _grouped(q, keys)
    options: Any = {} if q.dtype == torch.float32 else {"out_dtype": torch.float32}
    scores = torch.bmm(grouped.flatten(0, 1), keys.flatten(0, 1).mT, **options)
    scores = torch.add(mask, scores.unflatten(0, keys.shape[:2]), alpha=scale)
    return _ungrouped(scores.softmax(-1).to(values.dtype) @ values, q)


def _attend_by_cudnn(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    heads = q.reshape(len(q), -1, 1, q.shape[3])
    operands = torch.backends.cuda.SDPAParams(heads, keys, values, mask, 0.0, False, True)
    if not torch.backends.cuda.can_use_cudnn_attention(operands):
        return _attend_by_products(q, keys, values, mask, scale)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend = functional.scaled_dot_product_attention
        return _ungrouped(attend(heads, keys, values, mask, scale=scale, enable_gqa=True), q)
