"""GPTQ checkpoints, versions 1 and 2."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from needlefish._quantized_weight import QuantizedWeight
from needlefish.checkpoints._errors import located
from needlefish.checkpoints._schemes import scheme_name
from needlefish.checkpoints._settings import Settings
from needlefish.checkpoints._stored import (
    LayerTensors,
    Layout,
    Outline,
    StoredLayer,
    encode,
    plain_group_index,
)
from needlefish.checkpoints._tensors import FLOAT_TYPES
from needlefish.checkpoints._writer import SavedLayer, as_pattern, commonest

SUFFIXES = {"codes": "qweight", "scales": "scales", "zero_points": "qzeros"}  # AWQ's too.

_FORMAT_KEYS = ("checkpoint_format", "format")


class _Rule(NamedTuple):
    """The settings that `dynamic` may override, by their keys."""

    bits: int
    group_size: int | None  # 0 for one group a row.
    sym: bool
    desc_act: bool

    @staticmethod
    def parse(settings: Settings, base: "_Rule | None" = None) -> "_Rule":
        group_size = settings.group_size("group_size", "q_group_size")
        return _Rule(
            settings.bits(
                "bits", "w_bit", "wbits", allowed=(2, 3, 4, 8), default=base.bits if base else None
            ),
            base.group_size if base and group_size is None else group_size,
            settings.flag("sym", default=base.sym if base else True),
            settings.flag("desc_act", default=base.desc_act if base else False),
        )

    def to_config(self) -> dict[str, Any]:
        return self._asdict() | {"group_size": self.group_size or -1}


class GptqReader:
    method = "gptq"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._format = settings.word(*_FORMAT_KEYS, allowed=("gptq", "gptq_v2"), default="gptq")
        if settings.flag("is_marlin_format", default=False):
            settings.refuse("is_marlin_format", "false, since the marlin format is not read")
        settings.word("pack_dtype", allowed=("int32", "torch.int32"), default=None)
        for key in ("rotation", "adapter"):  # Either changes what the layers compute.
            if settings.get(key):
                settings.refuse(key, "absent")
        self._static_groups = settings.flag("static_groups", default=False)
        self._base = _Rule.parse(settings)
        self._rules: list[tuple[str, _Rule | None]] = []  # The first to match wins.
        if dynamic := settings.section("dynamic"):
            for pattern in dynamic.values:
                if pattern.startswith("-:"):
                    self._rules.append((pattern[2:], None))
                else:
                    overrides = dynamic.section(pattern)
                    rule = self._base
                    if overrides:
                        overrides.word(*_FORMAT_KEYS, allowed=(self._format,), default=None)
                        rule = _Rule.parse(overrides, self._base)
                    self._rules.append((pattern.removeprefix("+:"), rule))

    def read_layer(self, layer: LayerTensors) -> StoredLayer:
        rule = self._rule_for(layer)
        group_size = rule.group_size
        if group_size is None:  # Writers' defaults differ.
            group_size = 0 if layer.peek("scales").shape[:1] == (1,) else 128
        act_order = rule.desc_act and not self._static_groups and 0 < group_size < layer.k
        scheme = scheme_name(rule.bits, group_size, not rule.sym)
        outline = Outline(scheme, layer.n, layer.k, layer.scale_type("scales"), act_order)
        stored = take_layer(layer, self._format, outline)
        if act_order or "g_idx" in layer.untaken:
            stored.arrays["group_index"] = layer.take("g_idx", ["I32"], (layer.k,))
        return stored

    def _rule_for(self, layer: LayerTensors) -> _Rule:
        for pattern, rule in self._rules:
            if any(self._settings.matches(pattern, p) for p in (layer.path, layer.module_path)):
                if rule is None:
                    raise ValueError(f"{layer}: is quantised, though a dynamic rule leaves it out")
                return rule
        return self._base


def take_layer(layer: LayerTensors, format: str, outline: Outline) -> StoredLayer:
    """Takes the three tensors that GPTQ and AWQ name alike."""
    layout = Layout(format)
    codes, scales, zero_points = layer.stored_shapes(layout, outline)
    arrays = {
        "codes": layer.take("qweight", ["I32"], codes),
        "scales": layer.take("scales", FLOAT_TYPES, scales),
        "zero_points": layer.take("qzeros", ["I32"], zero_points),
    }
    return StoredLayer(format, layout, outline, arrays)


class GptqWriter:
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        # More programs read version 1, but they disagree on a zero point of 0 in it.
        self._format = "gptq_v2" if any(layer.has_zero_point_0 for layer in layers) else "gptq"
        rules = {}
        for layer in layers:
            with located(layer.path):
                layer.outline.stored_shapes(Layout(self._format))
            rules[layer.path] = _Rule(
                layer.facts.bits, layer.group_size, layer.symmetric, layer.outline.has_group_index
            )
        base = commonest(rules.values())
        dynamic: dict[str, Any] = {
            f"-:{as_pattern(path)}": {} for path in float_paths if not _is_head(path)
        }
        for path, rule in rules.items():
            if rule != base:
                dynamic[f"+:{as_pattern(path)}"] = rule.to_config()
        self.config = {
            "quant_method": "gptq",
            "checkpoint_format": self._format,
            **base.to_config(),
            "lm_head": any(map(_is_head, rules)),
            **({"dynamic": dynamic} if dynamic else {}),
        }

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        arrays = encode(weight, self._format)
        index = arrays.get("group_index", plain_group_index(weight.scheme, weight.shape[1]))
        return {name: arrays[role] for role, name in SUFFIXES.items()} | {"g_idx": index.flatten()}


def _is_head(path: str) -> bool:
    return path.rpartition(".")[2] == "lm_head"
