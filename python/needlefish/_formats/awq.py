"""AWQ checkpoints, in the GEMM layout."""

import re
from collections.abc import Sequence

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._files.errors import located
from needlefish._files.patterns import Patterns
from needlefish._files.settings import Settings
from needlefish._formats.common.dynamic import DynamicRules
from needlefish._formats.common.schemes import scheme_name
from needlefish._formats.common.stored import (
    LayerTensors,
    Layout,
    Outline,
    StoredLayer,
    encode,
)
from needlefish._formats.common.writer import ANY, SavedLayer
from needlefish._formats.gptq import SUFFIXES, require_int32_words, take_layer


class AwqReader:
    method = "awq"

    def __init__(self, settings: Settings) -> None:
        if str(settings.get("backend")).lower() == "llm-awq":
            settings.refuse("backend", "one that writes the 'gemm' layout")
        self._schemes = DynamicRules(settings, _parse_scheme)
        parts = settings.texts("modules_to_not_convert")
        self._float_parts = Patterns((f".*{re.escape(part)}" for part in parts), settings.place)

    def read_layer(self, layer: LayerTensors) -> StoredLayer:
        if self._float_parts.first_match(layer.path) is not None:
            raise ValueError(f"{layer}: is quantised, though modules_to_not_convert names it")
        scheme = self._schemes.rule_for(layer)
        outline = Outline(scheme, layer.n, layer.k, layer.scale_type("scales"))
        return take_layer(layer, "awq", outline)


def _parse_scheme(settings: Settings) -> str:
    """A symmetric file stores zero points too, and they are what its readers use."""
    for key in ("version", "format"):
        settings.word(key, allowed=("gemm",), default=None)
    require_int32_words(settings)
    bits = settings.bits("bits", "w_bit", allowed=(4,), default=4)
    group_size = settings.group_size("group_size", "q_group_size")
    return scheme_name(bits, 128 if group_size is None else group_size, True)


class AwqWriter:
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        first = layers[0]
        float_paths = [path for path in float_paths if ANY not in path]
        for layer in layers:
            with located(layer.path):
                layer.outline.stored_shapes(Layout("awq"))
                if layer.group_size != first.group_size:
                    raise ValueError(
                        f"AWQ holds one group size, got {layer.outline.scheme} beside "
                        f"{first.outline.scheme} in {first.path}"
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
            "group_size": first.group_size or -1,
            "zero_point": True,
            "modules_to_not_convert": list(float_paths) or None,
        }

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        arrays = encode(weight, "awq")
        return {name: arrays[role] for role, name in SUFFIXES.items()}
