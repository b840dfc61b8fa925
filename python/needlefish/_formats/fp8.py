"""Checkpoints of the method "fp8"."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._files.errors import located
from needlefish._files.settings import Settings
from needlefish._files.tensors import FLOAT_TYPES
from needlefish._formats.common.activations import input_tensors, take_inputs
from needlefish._formats.common.dynamic import DynamicRules
from needlefish._formats.common.stored import (
    LayerTensors,
    Layout,
    Outline,
    StoredLayer,
    encode,
    with_squeezed,
)
from needlefish._formats.common.writer import ANY, SavedLayer, require_one_scheme

_E4M3 = ("e4m3", "float8_e4m3fn", "float8_e4m3", "e4m3fn", "fp8")

Block = tuple[int, int]


class Fp8Reader:
    method = "fp8"

    def __init__(self, settings: Settings) -> None:
        settings.word("fmt", allowed=_E4M3, default=None)
        settings.word("expert_dtype", allowed=("fp8",), default=None)
        self._block = settings.block("weight_block_size")
        _refuse_other_blocks(settings, self._block)
        kind = settings.word("activation_scheme", allowed=("dynamic", "static"), default="dynamic")
        self._static = kind == "static"
        scale_format = settings.word("scale_fmt", allowed=("float", "ue8m0"), default=None)
        self._powers_of_two = scale_format == "ue8m0"
        self._scale_types = [*FLOAT_TYPES, "F8_E8M0", *(["U8"] if self._powers_of_two else [])]

        inputs: dict[str, Any] = {"num_bits": 8, "type": "float", "symmetric": True}
        inputs |= {"dynamic": not self._static, "strategy": "tensor" if self._static else "token"}
        if self._block and not self._static:
            inputs |= {"strategy": "group", "group_size": self._block[1]}
        self._inputs = Settings(inputs, settings.place)

    def read_layer(self, layer: LayerTensors) -> StoredLayer:
        # Both names are of multipliers.
        names = ["weight_scale_inv", "weight_scale"][:: 1 if self._block else -1]
        suffix = next((name for name in names if name in layer.untaken), names[0])
        stored = _take_weight(layer, suffix, self._block, self._scale_types)
        self._take_inputs(layer, stored)
        return stored

    def _take_inputs(self, layer: LayerTensors, stored: StoredLayer) -> None:
        if self._static and "input_scale" not in layer.untaken:
            if "activation_scale" in layer.untaken:  # As Transformers names it.
                layer.untaken["input_scale"] = layer.untaken.pop("activation_scale")
        elif not self._static and "input_scale" in layer.untaken:
            raise ValueError(f"{layer.peek('input_scale')}: needs a static activation_scheme")
        take_inputs(layer, stored, self._inputs)
        if self._powers_of_two and not self._static and not stored.unapplied:
            stored.notes.append(
                "the checkpoint's scale_fmt asks for powers of two, but the activations' scales "
                "will not be rounded to them"
            )


class InverseFp8Reader:
    """GPTQModel's use of the method's name: its scales divide, and activations stay float."""

    method = "fp8"
    KEYS = ("weight_scale_semantics", "weight_scale_method")  # No other writer has these.

    def __init__(self, settings: Settings) -> None:
        self._blocks = DynamicRules(settings, self._parse_block)

    def read_layer(self, layer: LayerTensors) -> StoredLayer:
        block = self._blocks.rule_for(layer)
        stored = _take_weight(layer, "weight_scale_inv", block, FLOAT_TYPES)
        stored.outline = stored.outline._replace(scale_type=torch.float32)
        stored.scales_divide = True
        return stored

    @staticmethod
    def _parse_block(settings: Settings) -> Block | None:
        for key in ("format", "fmt"):
            settings.word(key, allowed=_E4M3, default=None)
        settings.word("weight_scale_semantics", allowed=("inverse",), default=None)
        method = settings.word(
            "weight_scale_method", allowed=("tensor", "row", "block"), default="block"
        )
        return settings.block("weight_block_size") if method == "block" else None


def make_fp8_reader(settings: Settings) -> Fp8Reader | InverseFp8Reader:
    is_inverse = any(settings.get(key) is not None for key in InverseFp8Reader.KEYS)
    return InverseFp8Reader(settings) if is_inverse else Fp8Reader(settings)


def _take_weight(
    layer: LayerTensors, scale_suffix: str, block: Block | None, scale_types: Collection[str]
) -> StoredLayer:
    if block:
        scheme = "wfp8a16-b{}x{}".format(*block)
    else:
        by_row = layer.peek(scale_suffix).shape in ((layer.n, 1), (layer.n,)) and layer.n > 1
        scheme = "wfp8a16" if by_row else "wfp8a16-t"
    layout = Layout("bytes")
    outline = Outline(scheme, layer.n, layer.k, layer.scale_type(scale_suffix))
    codes, scales, _ = layer.stored_shapes(layout, outline)
    arrays = {
        "codes": layer.take("weight", ["F8_E4M3"], codes),
        "scales": layer.take(scale_suffix, scale_types, *with_squeezed(scales)),
    }
    return StoredLayer("fp8", layout, outline, arrays)


def _refuse_other_blocks(settings: Settings, block: Block | None) -> None:
    """AutoRound lists the layers that it treated apart, whose tensors need not tell their block."""
    extra = settings.section("extra_config") or Settings({}, settings.place)
    for name in extra.values:
        own = extra.section(name)
        if own and own.get("bits") in (None, 8) and own.block("group_size") not in (None, block):
            own.refuse("group_size", "the weight_block_size of the other layers")


class Fp8Writer:
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        first = layers[0]
        facts = first.facts
        by_tensor = facts.per_tensor and not facts.activation_group_size
        by_block = facts.block_rows and (
            first.is_static or facts.activation_group_size == first.group_size
        )
        if facts.is_integer or not facts.has_fp8_activations or not (by_tensor or by_block):
            raise ValueError(
                f"{first.path}: fp8 holds wfp8afp8 with -t, -t-as, -b<rows>x128-ag128 or "
                f"-b<rows>x<columns>-as, got {first.outline.scheme}"
            )
        require_one_scheme("fp8", layers)
        for layer in layers:
            with located(layer.path):
                if layer.outline.has_group_index:
                    raise ValueError("fp8 holds no act-order, got a group_index")
                layer.outline.stored_shapes(Layout("bytes"))
        self.config = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if first.is_static else "dynamic",
            "weight_block_size": [facts.block_rows, first.group_size] if by_block else None,
            "ignored_layers": [path for path in float_paths if ANY not in path],
        }

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        arrays = encode(weight, "bytes")
        tensors = {suffix: tensor.reshape(()) for suffix, tensor in input_tensors(arrays).items()}
        tensors["weight"] = arrays["codes"].view(torch.float8_e4m3fn)
        if layer.facts.per_tensor:
            return tensors | {"weight_scale": arrays["scales"].reshape(())}
        return tensors | {"weight_scale_inv": arrays["scales"]}
