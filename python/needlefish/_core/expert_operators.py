"""What PyTorch must know of the operators on experts: output shapes, autocast and gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from needlefish._core import expert_gradients as gradients
from needlefish._core.library import ops
from needlefish._core.operators import autocast, require_device

_Operator = Callable[..., Tensor]

grouped_linear: _Operator = ops.grouped_linear.default
grouped_linear_forward: _Operator = ops._grouped_linear_forward.default
grouped_codes: _Operator = ops.grouped_linear_codes.default
grouped_codes_forward: _Operator = ops._grouped_linear_codes_forward.default
expert_block: _Operator = ops.expert_block.default
expert_block_forward: _Operator = ops._expert_block_forward.default


def _fake_grouped_linear(
    x: Tensor,
    packed: Tensor,
    layout: str,
    offsets: Tensor,
    bias: Tensor | None,
    activation: str | None,
    fast_accum: bool,
    scales: Tensor | None = None,
    zero_points: Tensor | None = None,
    dtype: torch.dtype | None = None,
    source: Tensor | None = None,
) -> Tensor:
    require_device("grouped_linear", x, weight=packed, offsets=offsets, bias=bias)
    require_device("grouped_linear", x, scales=scales, zero_points=zero_points)
    return x.new_empty((*x.shape[:-1], ops._output_columns(layout, activation)), dtype=dtype)


def _fake_expert_block(x: Tensor, *operands: Any) -> Tensor:
    indices, weights, gate_up, _, gate_up_bias, down, down_layout, down_bias, _, _ = operands
    require_device("Experts", x, top_k_index=indices, top_k_weights=weights, gate_up=gate_up)
    require_device("Experts", x, gate_up_bias=gate_up_bias, down=down, down_bias=down_bias)
    return x.new_empty((*x.shape[:-1], ops._output_columns(down_layout, None)))


def _autocast_operator(
    operator: _Operator, positions: tuple[int, ...], device_type: str, *operands: Any
) -> Tensor:
    dtype = torch.get_autocast_dtype(device_type)
    cast = list(operands)
    for index in positions:
        if isinstance(cast[index], torch.dtype):
            cast[index] = dtype
        elif cast[index] is not None:
            cast[index] = autocast(cast[index], dtype)
    with torch.autocast(device_type, enabled=False):
        return operator(*cast)


def _register(
    with_gradient: Any, forward: _Operator, fake: _Operator, floats: tuple[int, ...]
) -> None:
    """Registers a pair of operators. `floats` are the positions of x or its dtype, and biases."""
    operator: Any
    for operator in (with_gradient, forward):
        torch.library.register_fake(operator, fake, lib=_library)
        for device_type in ("cpu", "cuda"):
            cast = partial(_autocast_operator, operator, floats, device_type)
            _library.impl(operator, cast, f"Autocast{device_type.upper()}")


_library = torch.library.Library("needlefish", "FRAGMENT")
_register(grouped_linear, grouped_linear_forward, _fake_grouped_linear, floats=(0, 4))
_register(grouped_codes, grouped_codes_forward, _fake_grouped_linear, floats=(4, 9))
_register(expert_block, expert_block_forward, _fake_expert_block, floats=(0, 5, 8))
_operator: Any
for _operator, _backward, _save in (
    (grouped_linear, partial(gradients.grouped_backward, 0), gradients.save_grouped),
    (grouped_codes, partial(gradients.grouped_backward, 10), gradients.save_grouped),
    (expert_block, gradients.block_backward, gradients.save_block),
):
    torch.library.register_autograd(_operator, _backward, setup_context=_save, lib=_library)
