"""Checkpoints of the method "fp8"."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.settings import Settings
from needlefish._formats.common.activations import input_tensors, take_inputs
from needlefish._formats.common.dynamic import DynamicRules
from needlefish._formats.common.float_codes import (
    E8M0_TYPES,
    Block,
    first_present,
    take_fp8,
    take_mxfp4,
)
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.layout import BYTES
from needlefish._formats.common.stored import Arrays, StoredLayer
from needlefish._formats.common.writer import (
    ANY,
    SavedLayer,
    SavedModel,
    Writer,
    require_one_scheme,
)

_E4M3 = ("e4m3", "float8_e4m3fn", "float8_e4m3", "e4m3fn", "fp8")
_INVERSE_KEYS = ("weight_scale_semantics", "weight_scale_method")  # Only GPTQModel writes these.
_MISTRAL_SCALES = "qscale_weight"  # Only Mistral Large 4's own code in vLLM knows this name.
_OTHER_SCALE_NAMES = ("scale", _MISTRAL_SCALES)  # The first is DeepSeek-V4's.


class Fp8Writer(Writer):
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        first = layers[0]
        scheme = first.scheme
        by_tensor = scheme.per_tensor and not scheme.activation_group_size
        by_block = scheme.block_rows and (
            scheme.has_input_scale or scheme.activation_group_size == scheme.group_size
        )
        if scheme.is_integer or not scheme.has_fp8_activations or not (by_tensor or by_block):
            raise ValueError(
                f"{first.path}: fp8 holds wfp8afp8 with -t, -t-as, -b<rows>x128-ag128 or "
                f"-b<rows>x<columns>-as, got {scheme}"
            )
        require_one_scheme("fp8", layers)
        for layer in layers:
            if layer.outline.has_group_index:
                raise ValueError(f"{layer.path}: fp8 holds no act-order, got a group_index")
            BYTES.shapes(layer.path, layer.outline)
        self.config = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if scheme.has_input_scale else "dynamic",
            "weight_block_size": [scheme.block_rows, scheme.group_size] if by_block else None,
            "ignored_layers": [path for path in float_paths if ANY not in path],
        }

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        arrays = BYTES.encode(weight)
        tensors = {suffix: tensor.reshape(()) for suffix, tensor in input_tensors(arrays).items()}
        tensors["weight"] = arrays["codes"].view(torch.float8_e4m3fn)
        if layer.scheme.per_tensor:
            return tensors | {"weight_scale": arrays["scales"].reshape(())}
        return tensors | {"weight_scale_inv": arrays["scales"]}

    def transformers_misreading(self, model: SavedModel) -> str | None:
        if reason := model.skipped_layers():
            return reason
        scheme = model.layers[0].scheme
        if scheme.per_tensor or scheme.has_input_scale:
            return "skip fp8's weight_scale and input_scale"
        # Without a recent GPU it divides a weight evenly among its scales, and raises if it cannot.
        sides = {(each.outline.n, scheme.block_rows) for each in model.layers}
        sides |= {(each.outline.k, scheme.group_size) for each in model.layers}
        uneven = [
            (size, -(-size // block)) for size, block in sides if size > block and size % block
        ]
        if uneven and all(size % count == 0 for size, count in uneven):
            return "misplace the scales of fp8 blocks that do not divide their weight"
        return None

    def bar_vllm(self, key: str) -> None:
        """Only vLLM minds the case of this setting."""
        self.config["activation_scheme"] = self.config["activation_scheme"].upper()


class Fp8(Format):
    name = "fp8"
    layout_keys = (
        *("fmt", "format", "activation_scheme", "weight_block_size", "extra_config", "dynamic"),
        *("ignored_layers", "modules_to_not_convert", "modules_to_convert", *_INVERSE_KEYS),
        "expert_dtype",
    )
    parts: ClassVar = {
        "weight": Part("codes", row_axis=0, counts_rows=True),
        "weight_scale": Part("scales", row_axis=0),
        "weight_scale_inv": Part("scales", row_axis=0),
        "input_scale": Part("input_scale"),
    }
    cache_scale_suffixes = ("output_scale",)
    writer = Fp8Writer

    def __init__(self, settings: Settings) -> None:
        is_inverse = any(settings.get(key) is not None for key in _INVERSE_KEYS)
        self._dialect = _Inverse(settings) if is_inverse else _Usual(settings)

    def cache_settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"quant_method": self.name, "activation_scheme": "dynamic"}

    def take(self, layer: StoredLayer) -> None:
        self._dialect.take(layer)

    def shapes_of(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns), (rows, 2 * columns)]  # FP4 has two codes in a byte.

    def unserved_variant(self, headers: Mapping[str, Header]) -> str | None:
        has_codes = "weight" in headers and headers["weight"].dtype not in FLOAT_TYPES
        is_mistrals = has_codes and _MISTRAL_SCALES in headers
        return f"fp8 whose scales are named {_MISTRAL_SCALES!r}" if is_mistrals else None


class _Usual:
    """The method as most writers mean it: its scales multiply, and activations are FP8 too."""

    def __init__(self, settings: Settings) -> None:
        settings.word("fmt", allowed=_E4M3, default=None)
        settings.word("expert_dtype", allowed=("fp8", "fp4"), default=None)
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

    def take(self, layer: StoredLayer) -> None:
        # All the names are of multipliers.
        names = ["weight_scale_inv", "weight_scale"][:: 1 if self._block else -1]
        suffix = first_present(layer, *names, *_OTHER_SCALE_NAMES)
        # A config states `expert_dtype: fp4` outside these settings, but the tensors tell it too.
        if layer.peek("weight").dtype == "I8" and layer.peek(suffix).dtype in E8M0_TYPES:
            take_mxfp4(layer, suffix)
        else:
            take_fp8(layer, suffix, self._block, self._scale_types)
        if self._static and "input_scale" not in layer.untaken:
            if "activation_scale" in layer.untaken:  # Transformers names it so.
                layer.untaken["input_scale"] = layer.untaken.pop("activation_scale")
        elif not self._static and "input_scale" in layer.untaken:
            raise ValueError(f"{layer.peek('input_scale')}: needs a static activation_scheme")
        take_inputs(layer, self._inputs)
        if self._powers_of_two and not self._static and not layer.unapplied:
            layer.notes.append(
                "the checkpoint's scale_fmt asks for powers of two, but the activations' scales "
                "will not be rounded to them"
            )


class _Inverse:
    """The method as GPTQModel means it: its scales divide, and activations stay float."""

    def __init__(self, settings: Settings) -> None:
        self._blocks = DynamicRules(settings, self._parse_block)

    def take(self, layer: StoredLayer) -> None:
        take_fp8(layer, "weight_scale_inv", self._blocks.rule_for(layer))
        layer.scale_type, layer.decoder = torch.float32, self._decode

    @staticmethod
    def _decode(layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
        return BYTES.decode(layer, arrays | {"scales": arrays["scales"].float().reciprocal()})

    @staticmethod
    def _parse_block(settings: Settings) -> Block | None:
        for key in ("format", "fmt"):
            settings.word(key, allowed=_E4M3, default=None)
        settings.word("weight_scale_semantics", allowed=("inverse",), default=None)
        method = settings.word(
            "weight_scale_method", allowed=("tensor", "row", "block"), default="block"
        )
        return settings.block("weight_block_size") if method == "block" else None


def _refuse_other_blocks(settings: Settings, block: Block | None) -> None:
    """AutoRound lists the layers that it treated apart, whose tensors need not tell their block."""
    extra = settings.section("extra_config") or Settings({}, settings.place)
    for name in extra.values:
        own = extra.section(name)
        if own and own.get("bits") in (None, 8) and own.block("group_size") not in (None, block):
            own.refuse("group_size", "the weight_block_size of the other layers")
