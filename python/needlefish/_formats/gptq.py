"""GPTQ checkpoints, versions 1 and 2."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from needlefish._core.quantized_weight import QuantizedWeight, plain_group_index, with_scheme
from needlefish._core.scheme import INTEGERS, Scheme, ZeroPoints
from needlefish._files.header import FLOAT_TYPES
from needlefish._files.settings import Settings
from needlefish._formats.common.activations import take_inputs
from needlefish._formats.common.dynamic import DynamicRules
from needlefish._formats.common.float_codes import FP8_TOKENS
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.layout import Layout
from needlefish._formats.common.stored import Arrays, StoredLayer
from needlefish._formats.common.vllm_reading import joined_layers
from needlefish._formats.common.writer import (
    ANY,
    SavedLayer,
    SavedModel,
    Writer,
    as_pattern,
    commonest,
)

# AWQ has these tensors and keys too.
WORD_PARTS = {
    "qweight": Part("codes", row_axis=1),
    "scales": Part("scales", row_axis=1, counts_rows=True),
    "qzeros": Part("zero_points", row_axis=1),
}
WORD_KEYS = ("bits", "w_bit", "group_size", "q_group_size", "dynamic", "pack_dtype", "format")

_BITS = (2, 3, 4, 8)
_FORMAT_KEYS = ("checkpoint_format", "format")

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
            settings.bits("bits", "w_bit", "wbits", allowed=_BITS),
            settings.group_size("group_size", "q_group_size"),
            settings.flag("sym", default=True),
            settings.flag("desc_act", default=False),
        )

    def to_config(self) -> dict[str, Any]:
        return self._asdict() | {"group_size": self.group_size or -1}


class GptqWriter(Writer):
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        # More programs read version 1, but they disagree on a zero point of 0 in it.
        self._format = "gptq_v2" if any(layer.has_zero_point_0 for layer in layers) else "gptq"
        rules = {}
        for layer in layers:
            Layout(self._format).shapes(layer.path, layer.outline)
            scheme, act_order = layer.scheme, layer.outline.has_group_index
            rules[layer.path] = _Rule(
                scheme.bits, scheme.group_size, not scheme.has_zero_points, act_order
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
        arrays = Layout(self._format).encode(weight)
        index = arrays.get("group_index", plain_group_index(layer.scheme, weight.shape[1]))
        return {s: arrays[part.role] for s, part in WORD_PARTS.items()} | {"g_idx": index.flatten()}

    def transformers_misreading(self, model: SavedModel) -> str | None:
        """It gives one scheme to the linear layers of one list of blocks, and to no others."""
        if reason := model.skipped_layers(reads_experts=False, reads_conv1d=True):
            return reason
        schemes = [layer.scheme for layer in model.layers]
        if len({(each.bits, each.group_size, each.zero_points) for each in schemes}) > 1:
            return "ignore GPTQ's dynamic rules"
        blocks = {_blocks(layer.module_path) for layer in model.layers}
        if len(blocks) > 1 or None in blocks:
            return "skip the GPTQ layers that lie outside the decoder's blocks"
        if blocks.intersection(map(_blocks, model.float_paths)):
            return "take float layers for GPTQ ones"
        return None

    def vllm_misreading(self, layers: Sequence[SavedLayer]) -> str | None:
        schemes = {layer.outline.scheme for layer in layers if ANY in layer.path}
        return "some of its kernels give all experts one scheme" if len(schemes) > 1 else None

    def bar_vllm(self, key: str) -> None:
        """Adds a rule with act-order, which matches no layer."""
        rule = {f"+:{key}$": {"desc_act": True, "group_size": 128}}
        self.config["dynamic"] = self.config.get("dynamic", {}) | rule


class Gptq(Format):
    name = "gptq"
    implied_by = ("bits", "w_bit", "wbits")
    layout_keys = (
        *WORD_KEYS,
        *("wbits", "sym", "desc_act", "static_groups", "checkpoint_format", "is_marlin_format"),
        *("lm_head", "activation", "block_name_to_quantize", "modules_in_block_to_quantize"),
    )
    parts = WORD_PARTS | {"g_idx": Part("group_index")}
    writer = GptqWriter

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._format = settings.word(*_FORMAT_KEYS, allowed=("gptq", "gptq_v2"), default="gptq")
        if settings.flag("is_marlin_format", default=False):
            settings.refuse("is_marlin_format", "false, since the marlin format is not read")
        self._static_groups = settings.flag("static_groups", default=False)
        self._inputs = _inputs(settings)
        self._rules = DynamicRules(settings, self._parse_rule)
        self._all_symmetric = all(rule.sym for rule in self._rules.all)

    def take(self, layer: StoredLayer) -> None:
        rule = self._rules.rule_for(layer)
        size = rule.group_size
        if size is None:  # Writers' defaults differ.
            size = 0 if layer.peek("scales").shape[:1] == (1,) else 128
        zero_points: ZeroPoints = "none" if rule.sym else "integer"
        layer.scheme = Scheme(INTEGERS[rule.bits], group_size=size, zero_points=zero_points)
        layer.has_group_index = rule.desc_act and not self._static_groups and 0 < size < layer.k
        take_words(layer, Layout(self._format))
        is_early = rule.bits == 3 and self._format == "gptq" and _has_early_3_bits(self._settings)
        layer.format, layer.decoder = self._format, partial(self._decode, is_early)
        if layer.has_group_index or "g_idx" in layer.untaken:
            layer.arrays["group_index"] = layer.take("g_idx", ["I32"], (layer.k,))
        if self._inputs:
            take_inputs(layer, self._inputs)
        if rule.sym:
            layer.other_schemes.append(replace(layer.scheme, zero_points="integer"))

    def shapes_of(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(columns, 32 * rows // bits) for bits in _BITS]

    def _decode(
        self, has_early_3_bits: bool, layer: StoredLayer, arrays: Arrays
    ) -> QuantizedWeight:
        version = self._format
        if has_early_3_bits:
            offsets = torch.tensor(_EARLY_3_BIT_OFFSETS, device="cpu")
            words = arrays["zero_points"].unflatten(1, (-1, len(offsets)))
            version, arrays["zero_points"] = "gptq_v2", (words + offsets).int().flatten(1)
        # The layout holds no activations, and has zero points even for a symmetric weight.
        asymmetric = replace(layer.scheme, zero_points="integer")
        weight = Layout(version).decode(layer, arrays, replace(asymmetric, activation="float"))
        if layer.scheme.has_zero_points or not self._is_symmetric(layer, weight, version):
            return with_scheme(weight, asymmetric)
        return with_scheme(weight, layer.scheme, zero_points=None)

    def _is_symmetric(self, layer: StoredLayer, weight: QuantizedWeight, version: str) -> bool:
        """Whether the zero points bear out a config that says so. If not, they are used."""
        assert weight.zero_points is not None
        low, high = map(int, weight.zero_points.aminmax())
        middle = layer.scheme.weight.zero_code
        if low == high == middle:
            return True
        claim = f"the config says symmetric, which means {middle}, but the zero points"
        # Version 1 stores one less than version 2.
        if not low == high == (middle + 1 if version == "gptq" else middle - 1):
            found = f"are all {low}" if low == high else "vary"
            layer.surprise = f"{claim} {found}; using them as stored"
            return False
        claim += f" are all {low}, as if of another GPTQ version"
        if not self._all_symmetric:
            raise ValueError(
                f"{layer.arrays['zero_points']}: {claim}. The asymmetric layers would then be "
                "misread, so correct checkpoint_format"
            )
        layer.surprise = f"{claim}; using {middle}"
        return True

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
    return Settings(FP8_TOKENS, settings.place)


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


def take_words(layer: StoredLayer, layout: Layout) -> None:
    """Takes the three tensors that GPTQ and AWQ name alike."""
    layer.scale_type = layer.float_type("scales")
    codes, scales, zero_points = layout.shapes(layer, layer.outline)
    layer.arrays = {
        "codes": layer.take("qweight", ["I32"], codes),
        "scales": layer.take("scales", FLOAT_TYPES, scales),
        "zero_points": layer.take("qzeros", ["I32"], zero_points),
    }


def _base_rule(rules: dict[str, _Rule]) -> _Rule:
    """Chooses the rule that vLLM uses wherever it misses one, as it always does for experts.

    It would ignore zero points there, but refuses a checkpoint whose base rule has them.
    """
    asymmetric = [rule for rule in rules.values() if not rule.sym]
    of_experts = [rule for path, rule in rules.items() if ANY in path]
    return commonest(asymmetric or of_experts or rules.values())


def _blocks(path: str) -> str | None:
    """The path of the outermost list of modules that `path` lies in."""
    match = re.match(r".*?\.(?=[0-9]+\.)", path)
    return match[0] if match else None


def _is_head(path: str) -> bool:
    return path.rpartition(".")[2] == "lm_head"
