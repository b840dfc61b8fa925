"""Gives a model's `Experts` the names and the form that they have in a checkpoint."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from needlefish._core.experts import Experts
from needlefish._core.packed_weight import PackedExperts
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight
from needlefish._core.slicing import concatenate
from needlefish._files.errors import located
from needlefish._formats.common.stored import Unapplied
from needlefish._formats.common.writer import ANY, SavedLayer, Writer
from needlefish._loading.stacks import LAYER_NAMES, NUMBERED_NAMES
from needlefish._models.float_experts import (
    DOWN,
    GATE_UP,
    STACKS,
    Form,
    holds_float_experts,
    read_form,
)
from needlefish._transformers import loading


@dataclass(frozen=True)
class SavedStack:
    weight: PackedExperts  # [E, N, K]
    module_path: str
    name: str  # GATE_UP or DOWN.
    form: Form  # Of the float module, which a loader will expect.
    layer_names: tuple[str, ...]
    unapplied: list[list[dict[str, Unapplied]]]  # Of each stored layer of each expert, or empty.

    def layers(self, first_name: str) -> list[SavedLayer]:
        """One for each of `layer_names`, which stands for all experts."""
        path = first_name.removesuffix(f".0.{self.layer_names[0]}.weight")
        merged: dict[str, SavedLayer] = {}
        for expert in range(len(self.weight)):
            for part, (name, weight) in enumerate(self._parts(expert)):
                paths = (f"{path}.{ANY}.{name}", f"{self.module_path}.{ANY}.{name}")
                layer = SavedLayer.of(*paths, weight, self._unapplied(expert, part))
                known = merged.get(name, layer)
                merged[name] = replace(
                    layer if layer.outline.has_group_index else known,
                    has_zero_point_0=layer.has_zero_point_0 or known.has_zero_point_0,
                    divisors=(known.divisors if name in merged else ()) + layer.divisors,
                )
        return list(merged.values())

    def per_expert(self, layers: list[SavedLayer]) -> Iterator[tuple[SavedLayer, QuantizedWeight]]:
        for expert in range(len(self.weight)):
            for part, (_, weight) in enumerate(self._parts(expert)):
                layer, own = layers[part], self._unapplied(expert, part)
                unapplied = {side: own[side] for side in layer.unapplied}
                path = layer.path.replace(ANY, str(expert))
                yield replace(layer, path=path, unapplied=unapplied), weight

    def fused(self, layer: SavedLayer, writer: Writer) -> dict[str, Tensor]:
        arrays = defaultdict(list)
        for expert in range(len(self.weight)):
            weight = self.weight[expert].unpack()
            if self.name == GATE_UP and not self.form.is_interleaved:
                weight = concatenate([weight[0::2], weight[1::2]])
            for suffix, array in writer.tensors(layer, weight).items():
                arrays[suffix].append(array)
        path = layer.path.partition(f".{ANY}")[0]
        return {f"{path}.{self.name}_{s}": torch.stack(each) for s, each in arrays.items()}

    def _parts(self, expert: int) -> Iterator[tuple[str, QuantizedWeight]]:
        weight = self.weight[expert].unpack()
        parts = self.form._replace(is_interleaved=True).parts(self.name, weight)
        return zip(self.layer_names, parts, strict=True)

    def _unapplied(self, expert: int, part: int) -> dict[str, Unapplied]:
        if not self.unapplied:
            return {}
        layers = self.unapplied[expert]
        return layers[part % len(layers)]  # A fused gate and up have one.


def take_experts(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, SavedStack]:
    """Gives each stack in `state` the key of its first stored layer, and returns them by that.

    Transformers can rename such a key as the checkpoint has it. Biases get the float module's keys.
    """
    modules = {path: each for path, each in model.named_modules() if isinstance(each, Experts)}
    if not modules:
        return {}
    with torch.device("meta"):
        originals = dict(loading.build(type(model), copy.deepcopy(model.config)).named_modules())
    stacks = {}
    for path, module in modules.items():
        with located(path):
            form = _form_to_load(originals.get(path), module)
        numbered = f"{path}.0.{NUMBERED_NAMES[DOWN][0]}.weight"
        is_numbered = loading.converts(model, numbered)
        for name, attribute in STACKS.items():
            layer_names = (NUMBERED_NAMES if is_numbered else LAYER_NAMES)[name]
            key = f"{path}.0.{layer_names[0]}.weight"
            state[key] = state.pop(f"{path}.{attribute}")
            unapplied = vars(module).get("_unapplied", {}).get(name, [])
            weight = getattr(module, attribute)
            stacks[key] = SavedStack(weight, path, name, form, layer_names, unapplied)
            if (bias := state.pop(f"{path}.{attribute}_bias", None)) is not None:
                if name == GATE_UP:
                    bias = bias[:, form.row_order(bias.shape[1]).argsort()]
                state[f"{path}.{name}_bias"] = bias
    return stacks


def _form_to_load(original: Any, module: Experts) -> Form:
    """Loading takes all but the tensors from the config, which must therefore describe `module`."""
    if original is None or not holds_float_experts(original):
        raise ValueError("the config makes no experts here")
    form = read_form(original)
    if isinstance(form, str):
        raise ValueError(f"these experts would not load, since {form}")
    biases = (module.gate_up_bias, module.down_bias)
    theirs = (form.activation, [original.has_bias] * len(biases))
    if (ours := (module.activation, [bias is not None for bias in biases])) != theirs:
        raise ValueError(f"the config makes the activation and biases {theirs}, got {ours}")
    for weight in (module.gate_up, module.down):
        if weight.is_meta or weight.scheme == UNQUANTIZED:
            raise ValueError(f"experts must be quantised and hold data, got {weight!r}")
    return form
