"""Moves an MLP's gate from its own kernel into the epilogue of `gate_up_proj`."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.models.transformers.fusers.glu import ActAndMulQuant

_GATE_UP = "gate_up_proj"
_parents: weakref.WeakKeyDictionary[nn.Module, Callable[[], nn.Module | None]] = (
    weakref.WeakKeyDictionary()
)


class AlreadyGated(nn.Module):
    """Takes the place of the gate."""

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


def take_gate(layer: Any) -> str | None:
    """Removes the gate that follows `layer` and returns its name, if that changes nothing else."""
    parent = _parents[layer]() if layer in _parents else None
    sizes = layer.output_partition_sizes
    if parent is None or layer.bias is not None or layer.gather_output or sizes != sizes[:1] * 2:
        return None
    for name, child in parent.named_children():
        if (activation := _activation_of(child)) and _only_gates(parent, name):
            setattr(parent, name, AlreadyGated())
            return activation
    return None


def _activation_of(gate: Any) -> str | None:
    gate = gate.act if type(gate) is ActAndMulQuant else gate
    if type(gate) is GeluAndMul:
        return "geglu_tanh" if gate.approximate == "tanh" else "geglu"
    return "swiglu" if type(gate) is SiluAndMul else None


class _Step(nn.Module):
    """Stands in for a child. It takes one token, and gives another with which nothing computes."""

    def __init__(self, child: nn.Module, takes: object, gives: object) -> None:
        super().__init__()
        self.takes, self.gives = takes, gives
        self.return_bias = getattr(child, "return_bias", False)

    def forward(self, x: object, *_: object) -> object:
        if x is not self.takes:
            raise ValueError("the steps come in another order")
        return (self.gives, None) if self.return_bias else self.gives


def _only_gates(mlp: nn.Module, gate_name: str) -> bool:
    """Whether its forward is `down(gate(gate_up(x)))` and no more. Some scale the gate first."""
    children = dict(mlp._modules)
    others = [
        name for name, child in children.items() if child and name not in (_GATE_UP, gate_name)
    ]
    if len(others) != 1:
        return False
    tokens = [object() for _ in range(4)]
    try:
        for index, name in enumerate((_GATE_UP, gate_name, *others)):
            mlp._modules[name] = _Step(mlp.get_submodule(name), tokens[index], tokens[index + 1])
        return mlp.forward(tokens[0]) is tokens[-1]
    except Exception:  # Any other use of a token fails in its own way.
        return False
    finally:
        mlp._modules.update(children)


def _note_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """vLLM shows a quantisation method only its own layer."""
    if name == _GATE_UP and child is not None:
        _parents[child] = weakref.ref(parent)


nn.modules.module.register_module_module_registration_hook(_note_parent)
