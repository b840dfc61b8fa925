"""Takes a model's packed weights apart into the layers that a checkpoint stores."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from needlefish._core.experts import Experts
from needlefish._core.packed_weight import PackedWeight, unpack_parts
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
class SavedWeight:
    """The weight of a linear layer, or a stack: one projection of all of a module's experts.

    A linear layer counts as a single expert with one stored layer.
    """

    weight: PackedWeight
    module_path: str
    unapplied: list[list[dict[str, Unapplied]]]  # For each stored layer of each expert, or empty.
    is_embedding: bool = False
    is_tied: bool = False
    # Only a stack has these.
    name: str = "weight"  # One of STACKS.
    form: Form | None = None  # The form of the float module, which a loader will expect.
    layer_names: tuple[str, ...] = ()

    def layers(self, first_name: str) -> list[SavedLayer]:
        """The layers that will be stored. In a stack, each stands for that of every expert."""
        path, endings = first_name.removesuffix(".weight"), [""]
        if self.form:
            path = path.removesuffix(f".0.{self.layer_names[0]}")
            endings = [f".{ANY}.{name}" for name in self.layer_names]
        if self.weight.is_meta:
            raise ValueError(f"{path}: must hold data, got a weight on the meta device")
        merged: dict[int, SavedLayer] = {}
        for _, part, weight, unapplied in self._parts():
            paths = (path + endings[part], self.module_path + endings[part])
            layer = SavedLayer.of(*paths, weight, unapplied)
            layer = replace(layer, is_embedding=self.is_embedding, is_tied=self.is_tied)
            known = merged.get(part, layer)
            merged[part] = replace(
                layer if layer.outline.has_group_index else known,
                has_zero_point_0=layer.has_zero_point_0 or known.has_zero_point_0,
                global_scales=(known.global_scales if part in merged else ()) + layer.global_scales,
            )
        return list(merged.values())

    def per_expert(self, layers: list[SavedLayer]) -> Iterator[tuple[SavedLayer, QuantizedWeight]]:
        for expert, part, weight, own in self._parts():
            layer = layers[part]
            unapplied = {side: own[side] for side in layer.unapplied}
            path = layer.path.replace(ANY, str(expert))
            yield replace(layer, path=path, unapplied=unapplied), weight

    def fused(self, layer: SavedLayer, writer: Writer) -> dict[str, Tensor]:
        assert self.form is not None
        arrays = defaultdict(list)
        for weight in unpack_parts(self.weight):
            if self.name == GATE_UP and not self.form.is_interleaved:
                weight = concatenate([weight[0::2], weight[1::2]])
            for suffix, array in writer.tensors(layer, weight).items():
                arrays[suffix].append(array)
        path = layer.path.partition(f".{ANY}")[0]
        return {f"{path}.{self.name}_{s}": torch.stack(each) for s, each in arrays.items()}

    def _parts(self) -> Iterator[tuple[int, int, QuantizedWeight, dict[str, Unapplied]]]:
        """Each stored layer's expert, its place in that expert, its weight and what it keeps."""
        form = self.form and self.form._replace(is_interleaved=True)
        for expert, whole in enumerate(unpack_parts(self.weight)):
            kept = self.unapplied[expert] if self.unapplied else [{}]
            for part, weight in enumerate(form.parts(self.name, whole) if form else [whole]):
                yield expert, part, weight, kept[part % len(kept)]  # A fused gate and up have one.


def linear_weight(model: torch.nn.Module, key: str, weight: PackedWeight) -> SavedWeight:
    path = key.removesuffix(".weight")
    layer = model.get_submodule(path)
    is_embedding = isinstance(layer, nn.Embedding)
    is_tied = (
        is_embedding
        and sum(layer.weight is each for _, each in model.named_parameters(remove_duplicate=False))
        > 1
    )
    return SavedWeight(weight, path, [[vars(layer).get("_unapplied", {})]], is_embedding, is_tied)


def take_experts(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, SavedWeight]:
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
        for name in form.stacks:
            attribute = STACKS[name]
            layer_names = (NUMBERED_NAMES if is_numbered else LAYER_NAMES)[name]
            key = f"{path}.0.{layer_names[0]}.weight"
            state[key] = state.pop(f"{path}.{attribute}")
            unapplied = vars(module).get("_unapplied", {}).get(name, [])
            weight = getattr(module, attribute)
            stacks[key] = SavedWeight(
                weight, path, unapplied, name=name, form=form, layer_names=layer_names
            )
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
    theirs = (
        form.activation,
        [original._parameters.get(f"{name}_bias") is not None for name in form.stacks],
    )
    if (ours := (module.activation, [bias is not None for bias in biases])) != theirs:
        raise ValueError(f"the config makes the activation and biases {theirs}, got {ours}")
    for weight in (module.gate_up, module.down):
        if weight.is_meta or weight.scheme == UNQUANTIZED:
            raise ValueError(f"experts must be quantised and hold data, got {weight!r}")
    return form
