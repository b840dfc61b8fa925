"""What PyTorch must know of the operators on x: output shapes, autocast, vmap and gradients.

`linear` and `_linear_forward` are one C++ function. Only the first has a gradient, because a Python
autograd kernel runs on every call, needed or not, and would take a large part of a call's time.
`linear_codes` is another such pair, whose x is codes and whose further arguments describe them.
`_linear_fused` also takes a norm and a residual. It has no gradient, and is never exported.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from needlefish._core.activation_functions import FUNCTIONS, output_columns
from needlefish._core.library import ops
from needlefish._core.quantized_weight import QuantizedWeight, from_operands
from needlefish._core.scheme import Scheme

_Tokens = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]

linear: Callable[..., torch.Tensor] = ops.linear.default
linear_forward: Callable[..., torch.Tensor] = ops._linear_forward.default
linear_codes: Callable[..., torch.Tensor] = ops.linear_codes.default
linear_codes_forward: Callable[..., torch.Tensor] = ops._linear_codes_forward.default
linear_fused: Callable[..., torch.Tensor] = ops._linear_fused.default
edge_linear: Callable[..., torch.Tensor] = ops.edge_linear.default
quantize_activations: Callable[..., _Tokens] = ops.quantize_activations.default


def unpack(packed: torch.Tensor, layout: str) -> QuantizedWeight:
    if packed.is_meta:
        raise ValueError("unpack: the weight must hold data, got one on the meta device")
    return from_operands(ops._unpack(packed.cpu(), layout))


def _expand(packed: torch.Tensor, layout: str, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    """Rebuilds W on its device."""
    if packed.is_cuda:
        return ops._expand(packed, layout, dtype)  # type: ignore[no-any-return]
    return unpack(packed, layout).dequantize(dtype)


# It is also an operator, so that backward passes can be compiled.
dense_weight = torch.library.custom_op("needlefish::_dense_weight", _expand, mutates_args=())


@dense_weight.register_fake
def _(packed: torch.Tensor, layout: str, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty((n, k), dtype=dtype)


def autocast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def may_need_grad(*tensors: torch.Tensor | None) -> bool:
    """Whether to call the first of a pair. An exported program may later meet any input."""
    if forward_ad._current_level >= 0:
        refuse_tangents(*tensors)
    # Under torch.compile, PyTorch 2.11 takes is_exporting() to be true. Its flag is right.
    return torch.compiler._is_exporting_flag or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )


def refuse_tangents(*tensors: torch.Tensor | None) -> None:
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError("linear: gradients are reverse-mode only, got a dual tensor")


def require_device(operation: str, x: torch.Tensor, **operands: torch.Tensor | None) -> None:
    """One meta operand sends a real call to a fake, which must not answer with empty memory."""
    for name, operand in operands.items():
        if operand is not None and operand.device != x.device:
            raise ValueError(
                f"{operation}: {name} must be on x's device, {x.device}, got {operand.device}"
            )


def _fake_linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: str,
    n: int,
    bias: torch.Tensor | None,
    activation: str | None,
    fast_accum: bool,
    scales: torch.Tensor | None = None,
    zero_points: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    source: torch.Tensor | None = None,
) -> torch.Tensor:
    require_device("linear", x, weight=packed, bias=bias, scales=scales, zero_points=zero_points)
    return x.new_empty((*x.shape[:-1], output_columns("linear", n, activation)), dtype=dtype)


def _fake_linear_fused(
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: str,
    n: int,
    bias: torch.Tensor | None,
    activation: str | None,
    fast_accum: bool,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 0.0,
    residual: torch.Tensor | None = None,
    *tokens: Any,
) -> torch.Tensor:
    require_device("linear", x, norm_weight=norm_weight, residual=residual)
    return _fake_linear(x, packed, layout, n, bias, activation, fast_accum, *tokens)


def _fake_quantize_activations(x: torch.Tensor, packed: torch.Tensor, layout: str) -> _Tokens:
    require_device("quantize_activations", x, weight=packed)
    is_integer, groups, has_zero_points = ops._describe_activations(layout)
    scales = x.new_empty((*x.shape[:-1], groups), dtype=torch.float32)
    if x.is_cuda and groups > 1:
        scales = scales.new_empty((groups, *x.shape[:-1])).movedim(0, -1)
    return (
        x.new_empty(x.shape, dtype=torch.int8 if is_integer else torch.float8_e4m3fn),
        scales,
        x.new_empty((*x.shape[:-1], 1), dtype=torch.int32) if has_zero_points else None,
    )


def _fake_edge_linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: str,
    n: int,
    bias: torch.Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
    scales: torch.Tensor | None,
    zero_points: torch.Tensor | None,
    y_scale: float | None,
    y_zero_point: int,
    returns_codes: bool,
) -> torch.Tensor:
    require_device("linear", x, weight=packed, bias=bias, scales=scales, zero_points=zero_points)
    n = output_columns("linear", n, activation)
    return x.new_empty((*x.shape[:-1], n), dtype=torch.int8 if returns_codes else dtype)


def _refuse_backward(ctx: Any, grad: torch.Tensor) -> None:
    raise NotImplementedError("linear: a lowered layer with int8 activations has no gradient")


def _autocast_linear(
    operator: Callable[..., torch.Tensor],
    device_type: str,
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: str,
    n: int,
    bias: torch.Tensor | None,
    activation: str | None,
    fast_accum: bool,
    *tokens: object,
) -> torch.Tensor:
    dtype = torch.get_autocast_dtype(device_type)
    if tokens:
        scales, zero_points, _, source = tokens
        tokens = (scales, zero_points, dtype, source)
    else:
        x = autocast(x, dtype)
    bias = None if bias is None else autocast(bias, dtype)
    with torch.autocast(device_type, enabled=False):
        return operator(x, packed, layout, n, bias, activation, fast_accum, *tokens)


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
    x, packed, ctx.layout, ctx.n, bias, ctx.activation, ctx.fast_accum, *tokens = inputs
    scales, zero_points, ctx.dtype, _ = tokens or [None] * 4
    ctx.k = x.shape[-1]
    ctx.save_for_backward(packed, *((x, bias, scales, zero_points) if ctx.activation else ()))


def _before_activation(ctx: Any, saved: tuple[Any, ...]) -> torch.Tensor:
    """Computes again what fusion never stored."""
    packed, x, bias, scales, zero_points = saved
    shared = (x, packed, ctx.layout, ctx.n, bias, None, ctx.fast_accum)
    if scales is None:
        return linear(*shared)
    return linear_codes(*shared, scales, zero_points, ctx.dtype, None)


def through_activation(activation: str, y: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """The gradient before the activation. torch.func.vjp fails under hooks on saved tensors."""
    is_recorded = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        y = y if y.requires_grad else y.clone().requires_grad_()
        return torch.autograd.grad(FUNCTIONS[activation](y), y, grad, create_graph=is_recorded)[0]


def require_gradient(operation: str, layout: str) -> None:
    scheme = Scheme.of_layout(layout)
    if scheme.prunes_activations or scheme.has_squared_relu:
        raise NotImplementedError(f"{operation}: x has no gradient through {layout}; detach it")


def _backward(x_index: int, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Passes straight through the rounding of x, to the argument at `x_index`."""
    bias_index = 4
    needed = {index for index, need in enumerate(ctx.needs_input_grad) if need}
    if needed - {x_index, bias_index}:
        raise NotImplementedError("linear: the codes and scales of x have no gradient; detach them")
    saved = ctx.saved_tensors  # Under gradient checkpointing, they can be read only once.
    if ctx.activation:
        grad = through_activation(ctx.activation, _before_activation(ctx, saved), grad)
    grads: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
    if x_index in needed:
        require_gradient("linear", ctx.layout)
        expand = _expand if _is_untraced(grad) else dense_weight
        grads[x_index] = grad @ expand(saved[0], ctx.layout, ctx.n, ctx.k, grad.dtype)
    if bias_index in needed:
        grads[bias_index] = grad.sum_to_size(ctx.n)
    return tuple(grads)


def _is_untraced(tensor: torch.Tensor) -> bool:
    """Whether nothing records or transforms the operators that are called on it."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


class _UntracedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        with torch._C._DisableAutocast():
            y = linear_forward(*inputs)
        _save_for_backward(ctx, inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _backward(0, ctx, *grads)


def linear_with_gradient(
    x: torch.Tensor,
    packed: torch.Tensor,
    layout: str,
    n: int,
    bias: torch.Tensor | None,
    *options: object,
) -> torch.Tensor:
    """Works as `linear` does. Its Python kernels are slow enough to bound a training step."""
    if not _is_untraced(x):
        return linear(x, packed, layout, n, bias, *options)
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x, bias = autocast(x, dtype), None if bias is None else autocast(bias, dtype)
    apply: Callable[..., torch.Tensor] = _UntracedLinear.apply
    return apply(x, packed, layout, n, bias, *options)


_library = torch.library.Library("needlefish", "FRAGMENT")
_operator: Any
for _operator in (linear, linear_forward, linear_codes, linear_codes_forward):
    torch.library.register_fake(_operator, _fake_linear, lib=_library)
    _library.impl(_operator, partial(_autocast_linear, _operator, "cpu"), "AutocastCPU")
    _library.impl(_operator, partial(_autocast_linear, _operator, "cuda"), "AutocastCUDA")
for _operator in (linear, linear_forward):
    torch.library.register_vmap(_operator, _batched_linear, lib=_library)
for _operator, _x_index in ((linear, 0), (linear_codes, 10)):
    torch.library.register_autograd(
        _operator, partial(_backward, _x_index), setup_context=_save_for_backward, lib=_library
    )
torch.library.register_fake(ops._linear_fused.default, _fake_linear_fused, lib=_library)
torch.library.register_fake(ops.edge_linear.default, _fake_edge_linear, lib=_library)
torch.library.register_autograd(ops.edge_linear.default, _refuse_backward, lib=_library)
torch.library.register_fake(
    ops.quantize_activations.default, _fake_quantize_activations, lib=_library
)
