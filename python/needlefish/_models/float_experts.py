"""Recognises Transformers' modules of float experts, and turns them into `Experts`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from needlefish._core.activation_functions import GATED, UNGATED
from needlefish._core.experts import Experts, MaskedExperts
from needlefish._core.packed_weight import PackedWeight
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.slicing import interleave
from needlefish._transformers.modules import ExpertsTraits, experts_traits, follow_class_change

Rows = TypeVar("Rows", Tensor, QuantizedWeight)

GATE_UP, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"  # Experts with no gate have UP.
# Each [E, N, K] parameter, and its name in Experts.
STACKS = {GATE_UP: "gate_up", UP: "gate_up", DOWN: "down"}


class Form(NamedTuple):
    """What a float module computes, and how it lays out its stacks."""

    activation: str
    is_interleaved: bool  # Whether gate and up alternate, or gate is the first half.
    is_transposed: bool  # [E, K, N]
    is_masked: bool = False  # Whether it is called as `MaskedExperts` is.

    @property
    def stacks(self) -> tuple[str, str]:
        return GATE_UP if self.activation in GATED else UP, DOWN

    def shape(self, stack: Tensor) -> tuple[int, int, int]:
        """[E, N, K]."""
        experts, rows, columns = stack.shape
        return (experts, columns, rows) if self.is_transposed else (experts, rows, columns)

    def parts(self, stack: str, rows: Rows) -> list[Rows]:
        """The linear layers in one expert's rows of `stack`: gate and up, or just one."""
        if stack != GATE_UP:
            return [rows]
        half = rows.shape[0] // 2
        return [rows[0::2], rows[1::2]] if self.is_interleaved else [rows[:half], rows[half:]]

    def row_order(self, n: int) -> Tensor:
        """For each row of `Experts.gate_up`, the row of the float stack that it was."""
        return torch.stack(
            self.parts(self.stacks[0], torch.arange(n, device="cpu")), dim=1
        ).flatten()


def holds_float_experts(module: nn.Module) -> bool:
    """Whether it has stacks of experts' weights, whatever it computes with them."""
    return "expert" in type(module).__name__.lower() and any(
        parameter.dim() == 3 and not isinstance(parameter, PackedWeight)
        for parameter in module.parameters(recurse=False)
    )


def stack_names(module: nn.Module) -> tuple[str, str]:
    """The two stacks of a module of float experts, whether or not it has a `Form`."""
    traits = experts_traits(module)
    return UP if traits and not traits.has_gate else GATE_UP, DOWN


def read_form(module: Any) -> Form | str:
    """The form of a module of float experts, or why `Experts` cannot stand in for it."""
    name = type(module).__name__
    traits = experts_traits(module)
    if traits is None:
        return f"{name} has a forward of its own"
    if traits.has_output_norm:
        return f"{name} normalises each expert's output"
    stacks = stack_names(module)
    expected = {*stacks, *(f"{stack}_bias" for stack in stacks if traits.has_bias)}
    tensors = {key for key, _ in (*module.named_parameters(), *module.named_buffers())}
    if tensors != expected:
        return f"{name} holds {', '.join(sorted(tensors))}, not {', '.join(sorted(expected))}"
    kind, functions = ("gate", GATED) if traits.has_gate else ("activation", UNGATED)
    return _match_activation(traits) or f"the {kind} of {name} is none of {', '.join(functions)}"


def _match_activation(traits: ExpertsTraits) -> Form | None:
    """It is told by its values, so that no clamp or constant of a model's own is missed."""
    magnitudes = 2 ** torch.arange(-4, 17, 0.5, dtype=torch.float64, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    pairs = torch.cartesian_prod(values, values).view(len(values), -1)
    found = traits.activate(pairs.clone())
    for activation, function in (GATED if traits.has_gate else UNGATED).items():
        for is_interleaved in (False, True):
            form = Form(activation, is_interleaved, traits.is_transposed, traits.is_masked)
            ours = function(pairs[:, form.row_order(pairs.shape[1])])
            if found.shape == ours.shape and torch.allclose(found.double(), ours, 1e-6, 1e-6):
                return form
    return None


def joined(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """One expert's weight as `Experts` takes it, from its gate and up, or its down."""
    return interleave(*parts) if len(parts) == 2 else parts[0]


def become_experts(
    module: Any, form: Form, gate_up: PackedWeight, down: PackedWeight, fast_accum: bool = False
) -> None:
    """Converts the module in place, so that its hooks and references to it survive."""
    gate_up_bias, down_bias = (module._parameters.get(f"{stack}_bias") for stack in form.stacks)
    if gate_up_bias is not None and not form.is_interleaved:
        reordered = gate_up_bias.detach()[:, form.row_order(gate_up.shape[1])]
        gate_up_bias = nn.Parameter(reordered, gate_up_bias.requires_grad)
    experts = Experts(
        gate_up, down, gate_up_bias, down_bias, activation=form.activation, fast_accum=fast_accum
    )
    for stack in form.stacks:
        vars(module).pop(stack, None)
    kept = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
    vars(module).update({key: value for key, value in vars(experts).items() if key not in kept})
    module.__class__ = MaskedExperts if form.is_masked else Experts
    follow_class_change(module)


def find_routers(model: nn.Module) -> set[nn.Module]:
    """The modules beside a model's experts that choose or weigh them, and their children."""
    return {
        module
        for block in model.modules()
        if "experts" in block._modules
        for name, child in block.named_children()
        if "router" in name or name == "gate" or name.endswith("_gate")
        for module in child.modules()
    }
