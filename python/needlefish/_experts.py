"""Layers of experts: one grouped product, and a whole block of two."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from needlefish._activation_functions import output_columns
from needlefish._checks import require_type
from needlefish._library import ops
from needlefish._operators import autocast, require_device
from needlefish._packed_module import PackedModule
from needlefish._packed_weight import PackedExperts, PackedWeight, as_parameter, refuse_tangents

_Operator = Callable[..., Tensor]


def grouped_linear(
    x: Tensor,
    weight: PackedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    fast_accum: bool = False,
) -> Tensor:
    """`linear` for each expert on its own rows of x. Rows that no expert takes become zeros.

    Args:
        x: [M, K].
        weight: [E, N, K], packed from a list.
        offsets: int32 [E], on x's device. Expert e takes the rows `offsets[e - 1]:offsets[e]`.
            The CPU refuses offsets that decrease or pass M, and a GPU clamps them.
        bias: [E, N], of x's type.
        activation: As in `linear`.
        fast_accum: As in `linear`.
    """
    _require_experts("grouped_linear", "weight", weight)
    _require_tensors("grouped_linear", x=x, offsets=offsets)
    if bias is not None:
        require_type("grouped_linear", "bias", bias, Tensor)
    if activation is not None:
        require_type("grouped_linear", "activation", activation, str)
    require_type("grouped_linear", "fast_accum", fast_accum, bool)
    operator = ops.grouped_linear if _may_need_grad(x, bias) else ops._grouped_linear_forward
    y: Tensor = operator.default(
        x, weight._bytes, weight._layout, offsets, bias, activation, fast_accum
    )
    return y


def expert_block(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    fast_accum: bool,
) -> Tensor:
    _require_tensors("Experts", hidden_states=x, top_k_index=indices, top_k_weights=weights)
    may_need_grad = _may_need_grad(x, weights, gate_up_bias, down_bias)
    operator = ops.expert_block if may_need_grad else ops._expert_block_forward
    first = (gate_up._bytes, gate_up._layout, gate_up_bias)
    second = (down._bytes, down._layout, down_bias)
    y: Tensor = operator.default(x, indices, weights, *first, *second, activation, fast_accum)
    return y


class Experts(PackedModule):
    """The experts of a mixture, each `down(activation(gate_up(x)))`, without their router."""

    _weight_names = ("gate_up", "down")
    gate_up: PackedExperts
    down: PackedExperts
    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        activation: str = "swiglu",
        fast_accum: bool = False,
    ) -> None:
        super().__init__()
        _require_experts("Experts", "gate_up", gate_up)
        _require_experts("Experts", "down", down)
        require_type("Experts", "activation", activation, str)
        require_type("Experts", "fast_accum", fast_accum, bool)
        experts, n, _ = gate_up.shape
        inner = output_columns("Experts", n, activation)
        if (down.shape[0], down.shape[2]) != (experts, inner):
            raise ValueError(
                f"Experts: down must be [E = {experts}, N, K = {inner}] after a gate_up of "
                f"{list(gate_up.shape)} and {activation}, got {list(down.shape)}"
            )
        for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
            setattr(self, name, as_parameter(weight))
            self._register_bias(f"{name}_bias", bias, weight)
        self.activation = activation
        self.fast_accum = fast_accum

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sums each token's experts, weighted, in float32 and in the order of `top_k_index`.

        Args:
            hidden_states: [..., K].
            top_k_index: int64 [..., k]. -1 or E stands for an expert that is elsewhere.
            top_k_weights: [..., k], of any float type.
        """
        layers = (self.gate_up, self.down, self.gate_up_bias, self.down_bias)
        return expert_block(
            hidden_states, top_k_index, top_k_weights, *layers, self.activation, self.fast_accum
        )

    def extra_repr(self) -> str:
        weights = ((name, getattr(self, name)) for name in self._weight_names)
        return (
            "".join(f"{name}={weight.scheme!r} {list(weight.shape)}, " for name, weight in weights)
            + f"activation={self.activation!r}"
            + (", fast_accum=True" if self.fast_accum else "")
        )


def _require_experts(operation: str, name: str, weight: PackedWeight) -> None:
    require_type(operation, name, weight, PackedWeight)
    if not isinstance(weight, PackedExperts):
        raise ValueError(
            f"{operation}: {name} must be [E, N, K], packed from a list, got {list(weight.shape)}"
        )


def _require_tensors(operation: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        require_type(operation, name, tensor, Tensor)


def _may_need_grad(*tensors: Tensor | None) -> bool:
    if forward_ad._current_level >= 0:
        refuse_tangents(*tensors)
    return torch.compiler.is_exporting() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )


def _fake_grouped_linear(
    x: Tensor,
    packed: Tensor,
    layout: str,
    offsets: Tensor,
    bias: Tensor | None,
    activation: str | None,
    fast_accum: bool,
) -> Tensor:
    require_device("grouped_linear", x, weight=packed, offsets=offsets, bias=bias)
    return x.new_empty((*x.shape[:-1], ops._output_columns(layout, activation)))


def _fake_expert_block(x: Tensor, *operands: Any) -> Tensor:
    indices, weights, gate_up, _, gate_up_bias, down, down_layout, down_bias, _, _ = operands
    require_device("Experts", x, top_k_index=indices, top_k_weights=weights, gate_up=gate_up)
    require_device("Experts", x, gate_up_bias=gate_up_bias, down=down, down_bias=down_bias)
    return x.new_empty((*x.shape[:-1], ops._output_columns(down_layout, None)))


def _autocast_operator(
    operator: _Operator, positions: tuple[int, ...], device_type: str, *operands: Any
) -> Tensor:
    dtype = torch.get_autocast_dtype(device_type)
    cast = [
        autocast(operand, dtype) if index in positions and operand is not None else operand
        for index, operand in enumerate(operands)
    ]
    with torch.autocast(device_type, enabled=False):
        return operator(*cast)


# An operator, so that a forward pass compiles with gradients on, and only a backward pass raises.
@torch.library.custom_op("needlefish::_no_gradient_through_experts", mutates_args=())
def _no_gradient(grad: Tensor, shape: list[int]) -> Tensor:
    raise NotImplementedError("experts have no gradient; detach their inputs")


@_no_gradient.register_fake
def _(grad: Tensor, shape: list[int]) -> Tensor:
    return grad.new_empty(shape)


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [list(t.shape) if isinstance(t, Tensor) else None for t in inputs]


def _refuse_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = zip(ctx.needs_input_grad, ctx.shapes, strict=True)
    return tuple(_no_gradient(grad, shape) if need else None for need, shape in needs)


def _register(name: str, fake: _Operator, floats: tuple[int, ...]) -> None:
    """In pairs, as `linear` is. `floats` are the positions of x and the biases."""
    with_gradient = getattr(ops, name).default
    for operator in (with_gradient, getattr(ops, f"_{name}_forward").default):
        torch.library.register_fake(operator, fake, lib=_library)
        for device_type in ("cpu", "cuda"):
            cast = partial(_autocast_operator, operator, floats, device_type)
            _library.impl(operator, cast, f"Autocast{device_type.upper()}")
    torch.library.register_autograd(
        with_gradient, _refuse_backward, setup_context=_save_shapes, lib=_library
    )


_library = torch.library.Library("needlefish", "FRAGMENT")
_register("grouped_linear", _fake_grouped_linear, floats=(0, 4))
_register("expert_block", _fake_expert_block, floats=(0, 5, 8))
torch.serialization.add_safe_globals([Experts])
