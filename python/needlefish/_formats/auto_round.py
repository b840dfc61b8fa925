"""AutoRound's own checkpoints, which hold the tensors of another format under its settings."""

import re
from typing import Any, ClassVar

from needlefish._files.patterns import Patterns
from needlefish._files.settings import Settings
from needlefish._formats.awq import Awq
from needlefish._formats.common.format import Format
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.compressed_tensors.reader import CompressedTensors
from needlefish._formats.fp8 import Fp8
from needlefish._formats.gptq import Gptq

# By packing_format: the format of its integer layers, and for GPTQ the version of the zero points.
_INTEGER_PACKINGS: dict[str, tuple[type[Format], dict[str, str]]] = {
    **dict.fromkeys(
        ("auto", "auto_round:auto_gptq", "auto_round:gptq"), (Gptq, {"checkpoint_format": "gptq"})
    ),
    **dict.fromkeys(
        ("auto_round", "auto_round:gptqmodel"), (Gptq, {"checkpoint_format": "gptq_v2"})
    ),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), (Awq, {})),
}
_FP8_PACKING = "auto_round:fp8"
_FLOAT_PACKING = "auto_round:llm_compressor"
# By the start of data_type and the bits: the preset of compressed-tensors.
_FLOAT_PRESETS = {("mx_fp", 4): "MXFP4", ("mx_fp", 8): "MXFP8", ("nv_fp", 4): "NVFP4"}
_FLOAT_TYPE = re.compile(r"(mx_fp|nv_fp)[48]?(_rceil|_with_static_gs)?")
_IS_EXPRESSION = re.compile(r"[*+?^$|()\[\]\\]")
_UNQUANTIZED_BITS = (16, 32)


class AutoRound(Format):
    name = "auto-round"
    other_names = ("auto_round", "intel/auto-round")
    layout_keys = ("packing_format", "backend", "data_type", "extra_config", "to_quant_block_names")
    parts: ClassVar = {**Fp8.parts, **CompressedTensors.parts, **Gptq.parts}

    def __init__(self, settings: Settings) -> None:
        # The earliest files name the packing as their backend.
        key = "packing_format" if settings.get("packing_format") else "backend"
        packings = (*_INTEGER_PACKINGS, _FP8_PACKING, _FLOAT_PACKING)
        self._packing = settings.word(key, allowed=packings, default="auto")
        self._usual = self._format_for(settings)
        extra = settings.section("extra_config") or Settings({}, settings.place)
        self._own = {
            name: self._format_for(settings.overridden_by(extra.section(name)))
            for name in extra.values
        }
        self._expressions = list(filter(_IS_EXPRESSION.search, self._own))
        self._patterns = Patterns((f".*(?:{each})" for each in self._expressions), extra.place)

    def take(self, layer: StoredLayer) -> None:
        """A rule that names the layer beats an expression, which beats the usual settings."""
        name = next((path for path in (layer.path, layer.module_path) if path in self._own), None)
        if (
            name is None
            and (first := self._patterns.first_match(layer.path, layer.module_path)) is not None
        ):
            name = self._expressions[first]
        format = self._usual if name is None else self._own[name]
        if format is None:
            raise ValueError(f"{layer}: is quantised, though its settings give it 16 bits")
        format.take(layer)

    def shapes_of(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return self._usual.shapes_of(rows, columns) if self._usual else []

    def _format_for(self, rule: Settings) -> Format | None:
        """The reader of the layers that follow `rule`, or None if they stay float."""
        bits = rule.bits("bits", allowed=(2, 3, 4, 8, *_UNQUANTIZED_BITS))
        if bits in _UNQUANTIZED_BITS:
            return None
        has_float_inputs = rule.get("act_bits") in (None, *_UNQUANTIZED_BITS)
        values: dict[str, Any]
        if self._packing == _FP8_PACKING:
            rule.bits("bits", allowed=(8,))
            values = {key: rule.get(key) for key in ("fmt", "activation_scheme")}
            return Fp8(Settings(values | {"weight_block_size": rule.get("group_size")}, rule.place))
        if self._packing == _FLOAT_PACKING:
            preset = _float_preset(rule, bits) + ("A16" if has_float_inputs else "")
            values = {"config_groups": {preset: ["Linear"]}}
            return CompressedTensors(Settings(values, rule.place))
        rule.word("data_type", allowed=("int", "int_sym", "int_asym"), default=None)
        if not has_float_inputs:
            rule.refuse("act_bits", "16 for integer weights")
        format, version = _INTEGER_PACKINGS[self._packing]
        values = {key: rule.get(key) for key in ("bits", "group_size", "sym")}
        return format(Settings(values | version, rule.place))


def _float_preset(rule: Settings, bits: int) -> str:
    kind = _FLOAT_TYPE.fullmatch(str(rule.get("data_type")))
    if kind is None or (kind[1], bits) not in _FLOAT_PRESETS:
        rule.refuse("data_type", "mx_fp with 4 or 8 bits, or nv_fp with 4")
    return _FLOAT_PRESETS[kind[1], bits]
