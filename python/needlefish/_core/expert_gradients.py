"""The backward passes of the operators on experts. They compute again what was never stored."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from needlefish._core.activation_functions import FUNCTIONS
from needlefish._core.library import ops
from needlefish._core.operators import dense_weight, require_gradient, through_activation

Gradients = tuple[Tensor | None, ...]

_MOST_DENSE_BYTES = 2**29  # Experts are expanded in batches of this size, or else singly.
_ROW_ALIGNMENT = 8  # PyTorch's grouped product needs rows of whole 16 bytes.
_MOST_GROUPS = 1023  # It takes no more in one call.


@torch.library.custom_op(
    "needlefish::_grouped_x_gradient", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _x_gradient(grad: Tensor, packed: Tensor, layout: str, offsets: Tensor, k: int) -> Tensor:
    """Multiplies each expert's rows of `grad` by its weight. Other rows become zeros."""
    grad, n = grad.contiguous(), grad.shape[1]
    result = grad.new_zeros((len(grad), k))
    ends = [0, *offsets.tolist()]
    is_grouped = grad.is_cuda and n % _ROW_ALIGNMENT == 0 and k % _ROW_ALIGNMENT == 0
    fitting = max(_MOST_DENSE_BYTES // (n * k * grad.element_size()), 1)
    batch = min(fitting, _MOST_GROUPS) if is_grouped else 1
    for first in range(0, len(packed), batch):
        last = min(first + batch, len(packed))
        rows = slice(ends[first], ends[last])
        if rows.start >= rows.stop:
            continue
        if is_grouped:
            weights = ops._expand(packed[first:last], layout, grad.dtype)
            own_offsets = offsets[first:last] - rows.start
            result[rows] = functional.grouped_mm(grad[rows], weights, offs=own_offsets)
        else:
            expert = packed[first, : ops._packed_bytes(layout)]
            result[rows] = grad[rows] @ dense_weight(expert, layout, n, k, grad.dtype)
    return result


@_x_gradient.register_fake
def _(grad: Tensor, packed: Tensor, layout: str, offsets: Tensor, k: int) -> Tensor:
    return grad.new_empty((grad.shape[0], k))


def _bias_gradient(grad: Tensor, offsets: Tensor) -> Tensor:
    """Sums each expert's rows. A product does that in a fixed order, which atomics would not."""
    rows = torch.arange(grad.shape[0], device=grad.device, dtype=offsets.dtype)
    expert_of_row = torch.searchsorted(offsets.contiguous(), rows, right=True)
    experts = torch.arange(offsets.shape[0], device=grad.device)
    return (experts[:, None] == expert_of_row).to(grad.dtype) @ grad


def save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, ctx.layout, offsets, bias, ctx.activation, ctx.fast_accum, *tokens = inputs
    scales, zero_points, ctx.dtype, _ = tokens or [None] * 4
    ctx.k = x.shape[-1]
    operands = (x, bias, scales, zero_points) if ctx.activation else ()
    ctx.save_for_backward(packed, offsets, *operands)


def grouped_backward(x_index: int, ctx: Any, grad: Tensor) -> Gradients:
    """Passes straight through the rounding of x, to the argument at `x_index`."""
    bias_index = 4
    needed = {index for index, need in enumerate(ctx.needs_input_grad) if need}
    if needed - {x_index, bias_index}:
        raise NotImplementedError(
            "grouped_linear: the codes and scales of x have no gradient; detach them"
        )
    packed, offsets, *operands = ctx.saved_tensors
    if ctx.activation:
        x, bias, scales, zero_points = operands
        shared = (x, packed, ctx.layout, offsets, bias, None, ctx.fast_accum)
        if scales is None:
            y = ops.grouped_linear(*shared)
        else:
            y = ops.grouped_linear_codes(*shared, scales, zero_points, ctx.dtype, None)
        grad = through_activation(ctx.activation, y, grad)
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if x_index in needed:
        require_gradient("grouped_linear", ctx.layout)
        grads[x_index] = _x_gradient(grad, packed, ctx.layout, offsets, ctx.k)
    if bias_index in needed:
        grads[bias_index] = _bias_gradient(grad, offsets)
    return tuple(grads)


def save_block(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, indices, weights, gate_up, ctx.gate_up_layout, gate_up_bias, *rest = inputs
    down, ctx.down_layout, down_bias, ctx.activation, ctx.fast_accum = rest
    ctx.save_for_backward(x, indices, weights, gate_up, gate_up_bias, down, down_bias)


def block_backward(ctx: Any, grad: Tensor) -> Gradients:
    """Works on a row for each pair of a token and its expert, in the order of the experts."""
    x, indices, weights, gate_up, gate_up_bias, down, down_bias = ctx.saved_tensors
    needs_x, _, needs_weights, _, _, needs_gate_up_bias, _, _, needs_down_bias, _, _ = (
        ctx.needs_input_grad
    )
    count, top_k = gate_up.shape[0], indices.shape[-1]
    # An expert that is elsewhere sorts last, where the grouped products give zeros.
    experts, order = torch.where(indices < 0, count, indices).flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True).int()
    tokens, unsorted = order // top_k, order.argsort()

    def product(rows: Tensor, packed: Tensor, layout: str, bias: Tensor | None) -> Tensor:
        y: Tensor = ops.grouped_linear(rows, packed, layout, offsets, bias, None, ctx.fast_accum)
        return y

    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    inner = product(x.reshape(-1, x.shape[-1])[tokens], gate_up, ctx.gate_up_layout, gate_up_bias)
    hidden = FUNCTIONS[ctx.activation](inner)
    grad = grad.reshape(-1, grad.shape[-1])[tokens]
    if needs_weights:
        outputs = product(hidden, down, ctx.down_layout, down_bias)
        sums = (grad.float() * outputs).sum(-1)
        grads[2] = sums[unsorted].view(weights.shape).to(weights.dtype)
    row_weights = torch.where(experts < count, weights.flatten()[order], 0)
    grad = (grad * row_weights[:, None]).to(grad.dtype)
    if needs_down_bias:
        grads[8] = _bias_gradient(grad, offsets)
    if needs_x or needs_gate_up_bias:
        require_gradient("Experts", ctx.down_layout)
        grad = _x_gradient(grad, down, ctx.down_layout, offsets, hidden.shape[-1])
        grad = through_activation(ctx.activation, inner, grad)
    if needs_gate_up_bias:
        grads[5] = _bias_gradient(grad, offsets)
    if needs_x:
        require_gradient("Experts", ctx.gate_up_layout)
        grad = _x_gradient(grad, gate_up, ctx.gate_up_layout, offsets, x.shape[-1])
        grads[0] = grad[unsorted].view(*x.shape[:-1], top_k, x.shape[-1]).sum(-2)
    return tuple(grads)
