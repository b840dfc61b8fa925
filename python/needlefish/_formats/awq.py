"""AWQ checkpoints, in the GEMM layout."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from needlefish._core.quantized_weight import QuantizedWeight, with_scheme
from needlefish._core.scheme import INTEGERS, Scheme
from needlefish._files.errors import located
from needlefish._files.patterns import Patterns
from needlefish._files.settings import Settings
from needlefish._formats.common.dynamic import DynamicRules
from needlefish._formats.common.format import Format
from needlefish._formats.common.layout import Layout
from needlefish._formats.common.stored import Arrays, StoredLayer
from needlefish._formats.common.writer import ANY, SavedLayer, SavedModel, Writer
from needlefish._formats.gptq import WORD_KEYS, WORD_PARTS, require_int32_words, take_words

_LAYOUT = Layout("awq")


class AwqWriter(Writer):
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        first = layers[0]
        float_paths = [path for path in float_paths if ANY not in path]
        for layer in layers:
            _LAYOUT.shapes(layer.path, layer.outline)
            with located(layer.path):
                if layer.scheme.group_size != first.scheme.group_size:
                    raise ValueError(
                        f"AWQ holds one group size, got {layer.scheme} beside "
                        f"{first.scheme} in {first.path}"
                    )
                if layer.path == "lm_head":
                    raise ValueError("AWQ holds no quantised output head")
                if part := next((path for path in float_paths if path in layer.path), None):
                    raise ValueError(
                        f"AWQ names float layers by substring, so it cannot tell this from {part}"
                    )
        self.config = {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": first.scheme.group_size or -1,
            "zero_point": True,
            "modules_to_not_convert": list(float_paths) or None,
        }

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        arrays = _LAYOUT.encode(weight)
        return {suffix: arrays[part.role] for suffix, part in WORD_PARTS.items()}

    def transformers_misreading(self, model: SavedModel) -> str | None:
        return model.skipped_layers(reads_experts=False)

    def bar_vllm(self, key: str) -> None:
        del self.config["zero_point"]  # Only vLLM has no default for it.


class Awq(Format):
    name = "awq"
    implied_by = ("zero_point",)
    layout_keys = (*WORD_KEYS, "zero_point", "version", "backend", "modules_to_not_convert")
    parts = WORD_PARTS
    writer = AwqWriter
    divisor_suffix = "scales"  # As in Falcon's mlp.act.scales.

    def __init__(self, settings: Settings) -> None:
        if str(settings.get("backend")).lower() == "llm-awq":
            settings.refuse("backend", "one that writes the 'gemm' layout")
        self._schemes = DynamicRules(settings, _parse_scheme)
        parts = settings.texts("modules_to_not_convert")
        self._float_parts = Patterns((f".*{re.escape(part)}" for part in parts), settings.place)

    def take(self, layer: StoredLayer) -> None:
        if self._float_parts.first_match(layer.path) is not None:
            raise ValueError(f"{layer}: is quantised, though modules_to_not_convert names it")
        layer.scheme = self._schemes.rule_for(layer)
        layer.other_schemes.append(replace(layer.scheme, zero_points="none"))
        layer.decoder = _decode
        take_words(layer, _LAYOUT)

    def shapes_of(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(8 * columns, rows)]


def _decode(layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
    """Drops zero points that are all the middle code, since the weight is then symmetric."""
    weight = _LAYOUT.decode(layer, arrays)
    assert weight.zero_points is not None
    if (weight.zero_points != layer.scheme.weight.zero_code).any():
        return weight
    return with_scheme(weight, replace(layer.scheme, zero_points="none"), zero_points=None)


def _parse_scheme(settings: Settings) -> Scheme:
    """A symmetric file stores zero points too, and they are what its readers use."""
    for key in ("version", "format"):
        settings.word(key, allowed=("gemm",), default=None)
    require_int32_words(settings)
    bits = settings.bits("bits", "w_bit", allowed=(4,), default=4)
    group_size = settings.group_size("group_size", "q_group_size")
    return Scheme(INTEGERS[bits], "float", 128 if group_size is None else group_size, "integer")
