"""Finds the stored tensors of a model's experts, and checks that they make whole stacks.

A stack is one projection of all of a module's experts. Files hold it fused, with the experts along
the first dimension of each tensor, or as a linear layer for each expert's gate, up and down.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from needlefish._files.header import FLOAT_TYPES, Header, Read
from needlefish._formats.common.stored import Outline, StoredLayer
from needlefish._loading.planned import ExpertSlice
from needlefish._loading.skeleton import Skeleton
from needlefish._models.float_experts import DOWN, GATE_UP, UP, Form

# The names of an expert's linear layers, by stack.
LAYER_NAMES = {GATE_UP: ("gate_proj", "up_proj"), UP: ("up_proj",), DOWN: ("down_proj",)}
NUMBERED_NAMES = {GATE_UP: ("w1", "w3"), UP: ("w1",), DOWN: ("w2",)}

_EXPERT_LAYER = re.compile(r"(.+)\.([0-9]{1,9})\.(\w+)")
_BESIDE_STACK = re.compile(rf"(.+\.(?:{GATE_UP}|{UP}|{DOWN}))_(\w+)")
_LAYER_SUFFIXES = {"scale": "weight_scale", "scale_inv": "weight_scale_inv"}


class _Spot(NamedTuple):
    """Where a stored layer belongs."""

    key: str  # The stack's key in the model.
    expert: int | None = None  # None if it is fused.
    part: int = 0  # 1 for up.
    may_be_transposed: bool = False  # Transformers tells by its shape.


@dataclass
class _Layer:
    path: str
    spot: _Spot
    headers: dict[str, Header] = field(default_factory=dict)  # By suffix.

    @property
    def first(self) -> Header:
        return next(iter(self.headers.values()))


@dataclass(frozen=True)
class _StackedBiases(Header):
    """The biases of each expert's layers, as the one tensor that the float module has."""

    parts: tuple[Header, ...]  # By expert, and then gate before up.
    is_interleaved: bool

    def load(self, read: Read) -> torch.Tensor:
        biases = torch.stack([part.load(read) for part in self.parts])
        biases = biases.view(self.shape[0], -1, biases.shape[1])
        return (biases.mT if self.is_interleaved else biases).flatten(1)


class FoundStack:
    """The stored tensors that belong to one stack, not yet checked."""

    def __init__(self, skeleton: Skeleton, key: str, layers: list[_Layer]) -> None:
        self.module_path, _, self.name = key.rpartition(".")
        self.headers = [header for layer in layers for header in layer.headers.values()]
        self.place = self.headers[0].place
        self._layers = layers
        self._stack = skeleton.tensors[key]

    @property
    def path(self) -> str:
        """The stack's path in the checkpoint, as if it were fused."""
        first = self._layers[0]
        if first.spot.expert is None:
            return first.path
        return f"{first.path.rsplit('.', 2)[0]}.{self.name}"

    @property
    def is_float(self) -> bool:
        weights = [layer.headers.get("weight") for layer in self._layers]
        return all(weight is not None and weight.dtype in FLOAT_TYPES for weight in weights)

    def __str__(self) -> str:
        return f"{self.place}: {self._layers[0].path}"

    def experts(self, form: Form) -> list[list[StoredLayer]]:
        """The stored layers of each expert, with all their tensors untaken."""
        count, n, k = form.shape(self._stack)
        first = self._layers[0]
        by_spot: dict[tuple[int | None, int], _Layer] = {}
        for layer in self._layers:
            spot = layer.spot
            original = by_spot.setdefault((spot.expert, spot.part), layer)
            if original is layer and (spot.expert is None) != (first.spot.expert is None):
                original = first
            if original is not layer:
                raise ValueError(f"{layer.first}: is a second copy of {original.first.name}")
            if spot.expert is not None and spot.expert >= count:
                raise ValueError(f"{layer.first}: the config makes {count} experts")
        if first.spot.expert is None:
            fused = [by_spot[spot] for spot in sorted(by_spot, key=lambda spot: spot[1])]
            path, shape = f"{self.module_path}.{self.name}", (n // len(fused), k)
            parts = [
                [StoredLayer(layer.path, shape, each, path) for each in self._slices(layer, form)]
                for layer in fused
            ]
            return [list(expert) for expert in zip(*parts, strict=True)]

        prefix, _, first_name = first.path.rsplit(".", 2)
        numbered = NUMBERED_NAMES[self.name]
        names = numbered if first_name in numbered else LAYER_NAMES[self.name]

        def stored(expert: int, part: int) -> StoredLayer:
            if (expert, part) not in by_spot:
                raise ValueError(f"{self.place}: {prefix}.{expert}.{names[part]}: is missing")
            layer = by_spot[expert, part]
            path = f"{self.module_path}.{expert}.{names[part]}"
            return StoredLayer(layer.path, (n // len(names), k), layer.headers, path)

        return [[stored(expert, part) for part in range(len(names))] for expert in range(count)]

    def take_biases(self, experts: list[list[StoredLayer]], form: Form) -> Header | None:
        """Takes the biases of `experts`, if each of their layers is stored with its own."""
        layers = [layer for each in experts for layer in each]
        if not any("bias" in layer.untaken for layer in layers):
            return None
        parts = tuple(layer.take("bias", FLOAT_TYPES, (layer.n,)) for layer in layers)
        stored = (f"{self.path}_bias", parts[0].file, parts[0].place, parts[0].dtype)
        return _StackedBiases(*stored, form.shape(self._stack)[:2], parts, form.is_interleaved)

    def _slices(self, layer: _Layer, form: Form) -> list[dict[str, Header]]:
        count = len(self._stack)
        # A tensor that has the parameter's name has its layout, and its scales follow it.
        weight = layer.headers.get("weight")
        is_transposed = weight is not None and form.is_transposed != (
            layer.spot.may_be_transposed and weight.shape != self._stack.shape
        )

        def sliced(whole: Header, expert: int) -> Header:
            if whole.shape in ((), (1,)):  # All the experts share this scale.
                return whole
            if whole.shape[:1] != (count,):
                raise ValueError(
                    f"{whole}: the config makes {count} experts, got the shape {list(whole.shape)}"
                )
            turned = is_transposed and len(whole.shape) == 3
            shape = whole.shape[:0:-1] if turned else whole.shape[1:]
            fields = (whole.name, whole.file, whole.place, whole.dtype, shape)
            return ExpertSlice(*fields, whole, expert, turned)

        return [{s: sliced(h, e) for s, h in layer.headers.items()} for e in range(count)]


def common_outline(layers: list[StoredLayer]) -> Outline:
    """The outline of the layers of a stack, which must be alike but for act-order."""
    kinds = [f"{layer.scheme} with scales of {layer.scale_type}" for layer in layers]
    for layer, kind in zip(layers, kinds, strict=True):
        if kind != kinds[0]:
            raise ValueError(
                f"{layer.arrays['codes']}: a layer's experts must be quantised alike, got "
                f"{kind} beside {kinds[0]} in {layers[0].arrays['codes'].name}"
            )
    return layers[0].outline._replace(has_group_index=any(each.has_group_index for each in layers))


def find_stacks(skeleton: Skeleton, headers: dict[str, Header]) -> dict[str, FoundStack]:
    """Returns each stack by its key in the model."""
    if not skeleton.experts:
        return {}

    @cache
    def locate(path: str) -> _Spot | None:
        return _expert_layer(skeleton, path) or _fused(skeleton, path)

    layers: dict[str, _Layer] = {}
    for name, header in headers.items():
        path, _, suffix = name.rpartition(".")
        if suffix.endswith(("_proj", "_weight")) and locate(name):  # A stack itself.
            path, suffix = name, "weight"
        elif (match := _BESIDE_STACK.fullmatch(name)) and match[2] != "bias":
            path, suffix = match[1], _LAYER_SUFFIXES.get(match[2], match[2])
        if spot := locate(path):
            layer = layers.setdefault(path, _Layer(path, spot))
            if (original := layer.headers.setdefault(suffix, header)) is not header:
                raise ValueError(f"{header}: is a second copy of {original.name}")
    by_key: dict[str, list[_Layer]] = defaultdict(list)
    for layer in layers.values():
        by_key[layer.spot.key].append(layer)
    return {key: FoundStack(skeleton, key, each) for key, each in by_key.items()}


def _expert_layer(skeleton: Skeleton, path: str) -> _Spot | None:
    if not (match := _EXPERT_LAYER.fullmatch(path)):
        return None
    prefix, expert, name = match[1], int(match[2]), match[3]
    conversion = skeleton.conversions.of(f"{path}.weight")
    key, part = next(iter(conversion.keys), None), conversion.place
    if key is None:  # Quantisers take apart even the experts that a float checkpoint has fused.
        for stack, names in LAYER_NAMES.items():
            if key is None and name in names:
                key, part = skeleton.key_of(f"{prefix}.{stack}"), names.index(name)
    elif not conversion.stacks_experts(concatenated=key.endswith(GATE_UP)):
        return None
    return _Spot(key, expert, part) if key is not None and skeleton.form_of(key) else None


def _fused(skeleton: Skeleton, path: str) -> _Spot | None:
    for name in (path, f"{path}.weight"):
        conversion = skeleton.conversions.of(name)
        if not (conversion.keys and skeleton.form_of(conversion.keys[0])):
            continue
        if conversion.at_most_transposes:
            return _Spot(conversion.keys[0], may_be_transposed=bool(conversion.operations))
        if conversion.joins_stacks:
            return _Spot(conversion.keys[0], part=conversion.place)
    return None
