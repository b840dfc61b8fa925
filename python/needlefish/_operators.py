"""What PyTorch must know of the linear operators: output shapes, autocast, vmap and gradients.

`linear` and `_linear_forward` are one C++ function. Only the first has a gradient, because a Python
autograd kernel runs on every call, needed or not, and would take a large part of a call's time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from needlefish._library import ops
from needlefish._quantized_weight import QuantizedWeight

linear: Callable[..., torch.Tensor] = ops.linear.default
linear_forward: Callable[..., torch.Tensor] = ops._linear_forward.default

_ACTIVATION_BACKWARD: dict[str, Callable[..., torch.Tensor]] = {
    "relu": partial(torch.ops.aten.threshold_backward, threshold=0),
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
}


def unpack(packed: torch.Tensor, layout: str) -> QuantizedWeight:
    if packed.is_meta:
        raise ValueError("unpack: the weight must hold data, got one on the meta device")
    return QuantizedWeight(*ops._unpack(packed.cpu(), layout))


@torch.library.custom_op(
    "needlefish::_dense_weight", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _dense_weight(
    packed: torch.Tensor, layout: str, n: int, k: int, dtype: torch.dtype
) -> torch.Tensor:
    """Rebuilds W by way of the host. It is an operator so that backward passes can be compiled."""
    return unpack(packed, layout).dequantize(dtype).to(packed.device)


@_dense_weight.register_fake
def _(packed: torch.Tensor, layout: str, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty((n, k), dtype=dtype)


def _fake_linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: str,
    n: int,
    bias: torch.Tensor | None,
    activation: str | None,
) -> torch.Tensor:
    # One meta operand sends a real call here, which must not answer with uninitialised memory.
    for name, operand in (("weight", packed), ("bias", bias)):
        if operand is not None and operand.device != x.device:
            raise ValueError(
                f"linear: {name} must be on x's device, {x.device}, got {operand.device}"
            )
    return x.new_empty((*x.shape[:-1], n))


def _autocast_linear(
    operator: Callable[..., torch.Tensor],
    device_type: str,
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: str,
    n: int,
    bias: torch.Tensor | None,
    activation: str | None,
) -> torch.Tensor:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype(device_type)) if eligible else tensor

    x, bias = cast(x), None if bias is None else cast(bias)
    with torch.autocast(device_type, enabled=False):
        return operator(x, packed, layout, n, bias, activation)


def _batched_linear(
    info: object, batch_dims: tuple[int | None, ...], x: torch.Tensor, *others: object
) -> tuple[torch.Tensor, int]:
    x_dim, *other_dims = batch_dims
    if x_dim is None or any(dim is not None for dim in other_dims):
        raise NotImplementedError("linear: vmap can batch x alone, got a batched weight or bias")
    if x.dim() < 2:
        raise ValueError("linear: x must be [..., K], got a batch of scalars")
    # Batching hid from the caller whether x needs a gradient, so both operators come to this one.
    return linear(x.movedim(x_dim, 0), *others), 0


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, packed, ctx.layout, ctx.n, bias, ctx.activation = inputs
    ctx.k = x.shape[-1]
    ctx.save_for_backward(packed, *((x, bias) if ctx.activation else (None, None)))


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    packed, x, bias = ctx.saved_tensors
    if ctx.activation:  # Fusion never stored the activation's input.
        grad = _ACTIVATION_BACKWARD[ctx.activation](
            grad, linear(x, packed, ctx.layout, ctx.n, bias, None)
        )
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = grad @ _dense_weight(packed, ctx.layout, ctx.n, ctx.k, grad.dtype)
    if ctx.needs_input_grad[4]:
        grad_bias = grad.sum_to_size(ctx.n)
    return grad_x, None, None, None, grad_bias, None


_library = torch.library.Library("needlefish", "FRAGMENT")
for _operator in (ops.linear.default, ops._linear_forward.default):
    torch.library.register_fake(_operator, _fake_linear, lib=_library)
    torch.library.register_vmap(_operator, _batched_linear, lib=_library)
    _library.impl(_operator, partial(_autocast_linear, _operator, "cpu"), "AutocastCPU")
    _library.impl(_operator, partial(_autocast_linear, _operator, "cuda"), "AutocastCUDA")
torch.library.register_autograd(
    ops.linear.default, _backward, setup_context=_save_for_backward, lib=_library
)
