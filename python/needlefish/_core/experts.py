"""Layers of experts: one grouped product, and a whole block of two."""

from typing import Any

import torch
from torch import Tensor

from needlefish._core import expert_operators as operators
from needlefish._core.activation_functions import output_columns
from needlefish._core.activations import QuantizedActivations
from needlefish._core.checks import require_type
from needlefish._core.operators import may_need_grad
from needlefish._core.packed_module import PackedModule
from needlefish._core.packed_weight import PackedExperts, PackedWeight, as_parameter


def grouped_linear(
    x: Tensor | QuantizedActivations,
    weight: PackedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    fast_accum: bool = False,
) -> Tensor:
    """`linear` for each expert on its own rows of x. Rows that no expert takes become zeros.

    Args:
        x: [M, K], as floats or already quantised.
        weight: [E, N, K], packed from a list.
        offsets: int32 [E], on x's device. Expert e takes the rows `offsets[e - 1]:offsets[e]`.
            The CPU refuses offsets that decrease or pass M, and a GPU then fills y with NaN.
        bias: [E, N], of x's type.
        activation: As in `linear`.
        fast_accum: As in `linear`.
    """
    _require_experts("grouped_linear", "weight", weight)
    _require_tensors("grouped_linear", offsets=offsets)
    if bias is not None:
        require_type("grouped_linear", "bias", bias, Tensor)
    if activation is not None:
        require_type("grouped_linear", "activation", activation, str)
    require_type("grouped_linear", "fast_accum", fast_accum, bool)
    shared = (weight._bytes, weight._layout, offsets, bias, activation, fast_accum)
    if isinstance(x, QuantizedActivations):
        needs_grad = may_need_grad(x._source, bias, x.scales, x.codes)
        operator = operators.grouped_codes if needs_grad else operators.grouped_codes_forward
        tokens = x._operands("grouped_linear", weight.scheme, weight._has_squared_relu)
        return operator(x.codes, *shared, *tokens)
    _require_tensors("grouped_linear", x=x)
    needs_grad = may_need_grad(x, bias)
    operator = operators.grouped_linear if needs_grad else operators.grouped_linear_forward
    return operator(x, *shared)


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
    needs_grad = may_need_grad(x, weights, gate_up_bias, down_bias)
    operator = operators.expert_block if needs_grad else operators.expert_block_forward
    first = (gate_up._bytes, gate_up._layout, gate_up_bias)
    second = (down._bytes, down._layout, down_bias)
    return operator(x, indices, weights, *first, *second, activation, fast_accum)


class Experts(PackedModule):
    """The experts of a mixture, each `down(activation(gate_up(x)))`, without their router.

    With a gated `activation`, the even rows of `gate_up` are the gate and the odd rows are up. Each
    layer's output is rounded to x's type. `gate_up_bias` and `down_bias` have a row for each
    expert. A state dict holds expert e in the portable form, under `gate_up.<e>` and `down.<e>`.
    """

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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # PEFT loads with strict=False, and would go on with only a part of the adapter.
        if key := next((k for k in state_dict if k.startswith(prefix) and ".lora_" in k), None):
            raise ValueError(f"{key}: quantised experts take no adapters")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        weights = ((name, getattr(self, name)) for name in self._weight_names)
        return (
            "".join(f"{name}={weight.scheme!r} {list(weight.shape)}, " for name, weight in weights)
            + f"activation={self.activation!r}"
            + (", fast_accum=True" if self.fast_accum else "")
        )


# Pickles name this class: keep it importable from here.
class MaskedExperts(Experts):
    """Experts that are each given every token, already weighted, as Llama 4's are.

    The tokens that an expert was not chosen for are zeros. With no biases their results are zeros
    too, so only the others are multiplied.
    """

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """`hidden_states` is [E * tokens, K], in the order of the experts."""
        count = self.gate_up.shape[0]
        x = hidden_states.view(count, -1, hidden_states.shape[-1])
        owners = torch.arange(count, device=x.device)[:, None, None]
        index = torch.where((x != 0).any(-1, keepdim=True), owners, -1)
        return super().forward(x, index, x.new_ones(index.shape)).flatten(0, 1)


def _require_experts(operation: str, name: str, weight: PackedWeight) -> None:
    require_type(operation, name, weight, PackedWeight)
    if not isinstance(weight, PackedExperts):
        raise ValueError(
            f"{operation}: {name} must be [E, N, K], packed from a list, got {list(weight.shape)}"
        )


def _require_tensors(operation: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        require_type(operation, name, tensor, Tensor)


torch.serialization.add_safe_globals([Experts, MaskedExperts])
