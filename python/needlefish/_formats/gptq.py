"""GPTQ checkpoints, versions 1 and 2."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._files.errors import located
from needlefish._files.settings import Settings
from needlefish._files.tensors import FLOAT_TYPES
from needlefish._formats.common.activations import take_inputs
from needlefish._formats.common.dynamic import DynamicRules
from needlefish._formats.common.schemes import scheme_name
from needlefish._formats.common.stored import (
    LayerTensors,
    Layout,
    Outline,
    StoredLayer,
    encode,
    plain_group_index,
)
from needlefish._formats.common.vllm_reading import joined_layers
from needlefish._formats.common.writer import ANY, SavedLayer, as_pattern, commonest

SUFFIXES = {"codes": "qweight", "scales": "scales", "zero_points": "qzeros"}  # AWQ's too.

_FORMAT_KEYS = ("checkpoint_format", "format")
_FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}

# GPTQModel wrote 3-bit version 1 by subtracting these from each three words of zero points, until
# some time in the development of 6.1, which was released as 7.0.
_EARLY_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)
_3_BIT_CHANGE = (6, 1)


class _Rule(NamedTuple):
    """The settings that `dynamic` may override, by their keys."""

    bits: int
    group_size: int | None  # 0 for one group a row.
    sym: bool
    desc_act: bool

    @staticmethod
    def parse(settings: Settings) -> "_Rule":
        require_int32_words(settings)
        return _Rule(
            settings.bits("bits", "w_bit", "wbits", allowed=(2, 3, 4, 8)),
            settings.group_size("group_size", "q_group_size"),
            settings.flag("sym", default=True),
            settings.flag("desc_act", default=False),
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
        self._static_groups = settings.flag("static_groups", default=False)
        self._inputs = _inputs(settings)
        self._rules = DynamicRules(settings, self._parse_rule)
        self._all_symmetric = all(rule.sym for rule in self._rules.all)

    def read_layer(self, layer: LayerTensors) -> StoredLayer:
        rule = self._rules.rule_for(layer)
        group_size = rule.group_size
        if group_size is None:  # Writers' defaults differ.
            group_size = 0 if layer.peek("scales").shape[:1] == (1,) else 128
        act_order = rule.desc_act and not self._static_groups and 0 < group_size < layer.k
        scheme = scheme_name(rule.bits, group_size, not rule.sym)
        outline = Outline(scheme, layer.n, layer.k, layer.scale_type("scales"), act_order)
        stored = take_layer(layer, self._format, outline)
        stored.version_may_be_wrong = self._all_symmetric
        if rule.bits == 3 and self._format == "gptq" and _has_early_3_bits(self._settings):
            stored.layout, stored.zero_point_offsets = Layout("gptq_v2"), _EARLY_3_BIT_OFFSETS
        if act_order or "g_idx" in layer.untaken:
            stored.arrays["group_index"] = layer.take("g_idx", ["I32"], (layer.k,))
        if self._inputs:
            take_inputs(layer, stored, self._inputs)
        return stored

    def _parse_rule(self, settings: Settings) -> _Rule:
        settings.word(*_FORMAT_KEYS, allowed=(self._format,), default=None)
        return _Rule.parse(settings)


def _inputs(settings: Settings) -> Settings | None:
    """GPTQModel's `activation`, which is a mode or an object that has one."""
    activation = settings.get("activation")
    if not activation:
        return None
    if (activation.get("mode") if isinstance(activation, dict) else activation) != "w4afp8":
        settings.refuse("activation", "absent, or of the mode 'w4afp8'")
    return Settings(_FP8_TOKENS, settings.place)


def _has_early_3_bits(settings: Settings) -> bool:
    meta = settings.last_section("meta")
    writer = str(meta.get("quantizer") if meta else None).lower()
    if not (match := re.search(r"gptqmodel:([0-9]{1,8})\.([0-9]{1,8})", writer)):
        return False
    release = (int(match[1]), int(match[2]))
    if meta and release == _3_BIT_CHANGE:
        meta.refuse("quantizer", "another than 6.1, which wrote 3-bit zero points in two ways")
    return release < _3_BIT_CHANGE


def require_int32_words(settings: Settings) -> None:
    settings.word("pack_dtype", allowed=("int32", "torch.int32"), default=None)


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
        base = _base_rule(rules)
        for path, parts in joined_layers(layers):  # vLLM matches rules with its own names.
            if ANY not in path and len({rules[part.path] for part in parts}) == 1:
                rules.setdefault(path, rules[parts[0].path])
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


def _base_rule(rules: dict[str, _Rule]) -> _Rule:
    """vLLM uses it wherever it misses a rule, which it always does for experts.

    It would ignore zero points there, but refuses a checkpoint whose base rule has them.
    """
    asymmetric = [rule for rule in rules.values() if not rule.sym]
    of_experts = [rule for path, rule in rules.items() if ANY in path]
    return commonest(asymmetric or of_experts or rules.values())


def _is_head(path: str) -> bool:
    return path.rpartition(".")[2] == "lm_head"
