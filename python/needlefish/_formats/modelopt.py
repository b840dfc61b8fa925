"""Checkpoints of NVIDIA's ModelOpt, each of whose layers follows a `quant_algo`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch

from needlefish._core.quantized_weight import QuantizedWeight, with_scheme
from needlefish._core.scheme import FP8, INTEGERS, MXFP4, NVFP4, Scheme
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.settings import Settings
from needlefish._formats.common.activations import take_inputs
from needlefish._formats.common.float_codes import (
    FP8_STATIC,
    FP8_TOKENS,
    MXFP8,
    MXFP8_INPUTS,
    first_present,
    take_bytes,
    take_fp8,
    take_mxfp4,
    take_mxfp8,
)
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.layout import BYTES
from needlefish._formats.common.stored import Arrays, StoredLayer
from needlefish._formats.common.writer import ANY, SavedLayer, Writer
from needlefish._formats.fp8 import Fp8, Fp8Writer

_MIXED = "MIXED_PRECISION"
_BLOCK = 128  # The side of a block, unless a group_size says otherwise.
_FP4_STATIC = {"num_bits": 4, "type": "float", "dynamic": False, "group_size": NVFP4.group_size}
_MXFP4_INPUTS = MXFP8_INPUTS | {"num_bits": 4}
_FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


def _take_nvfp4(layer: StoredLayer) -> None:
    layer.scheme, layer.scale_type = NVFP4, torch.float8_e4m3fn
    take_bytes(layer, ["U8"], "weight_scale", ["F8_E4M3"])
    layer.arrays["channel_scales"] = layer.take("weight_scale_2", FLOAT_TYPES, (), (1,))
    layer.has_channel_scales, layer.decoder = True, _decode_nvfp4


def _decode_nvfp4(layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
    """The global scale multiplies, where that of compressed-tensors divides."""
    weight = BYTES.decode(layer, arrays | {"channel_scales": arrays["channel_scales"].float()})
    return with_scheme(weight, NVFP4, channel_scales_divide=False)


def _take_int8(layer: StoredLayer) -> None:
    layer.scheme, layer.scale_type = Scheme(INTEGERS[8]), layer.float_type("weight_scale")
    take_bytes(layer, ["I8"], "weight_scale", FLOAT_TYPES)


def _take_mxfp8(layer: StoredLayer) -> None:
    take_mxfp8(layer, first_present(layer, "weight_scale", "weight_scale_inv"))


class _Algorithm(NamedTuple):
    weights: Scheme  # As it is saved. The tensors of FP8 layers tell their own scales.
    take: Callable[[StoredLayer], None]
    inputs: Mapping[str, Any] | None = None


_take_fp8 = partial(take_fp8, scale_suffix="weight_scale")
_take_mxfp4 = partial(take_mxfp4, scale_suffix="weight_scale")
_ALGORITHMS = {
    "FP8": _Algorithm(Scheme(FP8, per_tensor=True), _take_fp8, FP8_STATIC),
    "W8A16_FP8": _Algorithm(Scheme(FP8, per_tensor=True), _take_fp8),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(Scheme(FP8), _take_fp8, FP8_TOKENS),
    "FP8_PB_WO": _Algorithm(
        Scheme(FP8, block_rows=_BLOCK, group_size=_BLOCK),
        partial(_take_fp8, block=(_BLOCK, _BLOCK)),
    ),
    "MXFP8": _Algorithm(MXFP8, _take_mxfp8, MXFP8_INPUTS),
    "NVFP4": _Algorithm(NVFP4, _take_nvfp4, _FP4_STATIC),
    "W4A16_NVFP4": _Algorithm(NVFP4, _take_nvfp4),
    "MXFP4": _Algorithm(MXFP4, _take_mxfp4, _MXFP4_INPUTS),
    "W4A16_MXFP4": _Algorithm(MXFP4, _take_mxfp4),
    "W8A16": _Algorithm(Scheme(INTEGERS[8]), _take_int8),
}


class ModelOptWriter(Writer):
    states_unapplied = True

    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        # DeepSeek-V4's NVFP4 checkpoints keep their other layers in the format fp8.
        blocks = [layer for layer in layers if layer.scheme.activation_group_size]
        self._fp8 = Fp8Writer(blocks, float_paths) if blocks else None
        rules: dict[str, dict[str, Any]] = {}
        for layer in layers:
            if layer.scheme.activation_group_size:
                continue
            BYTES.shapes(layer.path, layer.outline)
            rule, path = _rule_of(layer), layer.path.partition(f".{ANY}.")[0]
            if rules.setdefault(path, rule) != rule:
                raise ValueError(f"{layer.path}: modelopt holds one scheme for a layer's experts")
        first = next(iter(rules.values()), None)
        if first is None or blocks or any(rule != first for rule in rules.values()):
            first = {"quant_algo": _MIXED, "quantized_layers": rules}
        outer = self._fp8.config if self._fp8 else {"quant_method": "modelopt"}
        self.config = outer | first | {"ignore": list(float_paths)}

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        if self._fp8 and layer.scheme.activation_group_size:
            return self._fp8.tensors(layer, weight)
        scheme = layer.outline.scheme
        if scheme == NVFP4:  # The layout has a place only for a global scale that divides.
            weight = replace(weight, channel_scales_divide=weight.channel_scales is not None)
        arrays = BYTES.encode(weight)
        codes, scales = arrays["codes"], arrays["scales"]
        if scheme in (NVFP4, MXFP4):
            codes = codes.view(torch.uint8)
        elif scheme.has_fp8_weights:
            codes = codes.view(torch.float8_e4m3fn)
        tensors = {"weight": codes, "weight_scale": _stored_scales(scheme, scales)}
        if scheme == NVFP4:
            one = torch.ones((), dtype=torch.float32, device="cpu")
            tensors["weight_scale_2"] = arrays.get("channel_scales", one).reshape(())
        if scheme.has_input_scale:
            tensors["input_scale"] = arrays["input_scale"].reshape(())
        return tensors

    def bar_vllm(self, key: str) -> None:
        """Only vLLM reads this list, and it refuses any other type."""
        self.config["ignore"] = {key: self.config["ignore"]}
        if self._fp8:
            self._fp8.bar_vllm(key)
            self.config |= self._fp8.config

    def adopt(self, settings: dict[str, Any], groups: dict[str, Any]) -> None:
        if settings.get("kv_cache_quant_algo") == "FP8":  # In a config, vLLM reads only the other.
            settings.setdefault("kv_cache_scheme", _FP8_CACHE)


class ModelOpt(Format):
    name = "modelopt"
    layout_keys = (
        *("quant_algo", "moe_quant_algo", "quantization", "quantized_layers", "producer"),
        *("exclude_modules", "ignore", "config_groups", "group_size"),
    )
    parts: ClassVar = {
        **Fp8.parts,
        "weight_scale_2": Part("channel_scales"),
    }
    writer = ModelOptWriter

    @classmethod
    def claims(cls, settings: Settings) -> bool:
        """Many of its configs have no method, and groups that look like compressed-tensors'."""
        method = str(settings.get("quant_method") or "").lower()
        if method not in ("", Fp8.name):
            return method.startswith(cls.name)
        algorithm = settings.with_section("quantization").get("quant_algo")
        return algorithm == _MIXED if method else algorithm is not None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings = settings.with_section("quantization")
        is_fp8 = str(settings.get("quant_method")).lower() == Fp8.name
        self._unlisted = Fp8(settings) if is_fp8 else None
        self._by_path: dict[str, _Algorithm] = {}  # The empty path stands for the whole model.
        if str(settings.get("quant_algo")).upper() != _MIXED:
            self._by_path[""] = _parse_algorithm(settings)
        elif rules := settings.last_section("quantized_layers"):
            for path in rules.values:
                self._by_path[path] = _parse_algorithm(
                    Settings(rules.get(path), f"{rules.place}: {path}")
                )
        elif not is_fp8:
            settings.refuse("quantized_layers", f"given for {_MIXED}")

    def take(self, layer: StoredLayer) -> None:
        if layer.peek("weight").dtype in FLOAT_TYPES and "weight_scale" not in layer.untaken:
            layer.arrays["codes"] = layer.take("weight", FLOAT_TYPES)
            layer.untaken.pop("input_scale", None)  # It was measured before the layer was left out.
            return
        algorithm = self._algorithm_for(layer)
        if algorithm is None and self._unlisted:
            return self._unlisted.take(layer)
        if algorithm is None:
            raise ValueError(f"{layer}: has quantised tensors, but quantized_layers leaves it out")
        algorithm.take(layer)
        if algorithm.inputs is None:
            layer.untaken.pop("input_scale", None)  # Some files that leave x float still have it.
        elif algorithm.inputs["dynamic"] or "input_scale" in layer.untaken or layer.scheme != NVFP4:
            take_inputs(layer, Settings(algorithm.inputs, self._settings.place))

    def cache_settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        scheme = self._settings.get("kv_cache_scheme")
        is_fp8 = scheme in ("FP8", _FP8_CACHE) or self._settings.get("kv_cache_quant_algo") == "FP8"
        return {"quant_algo": "FP8", "kv_cache_scheme": _FP8_CACHE if is_fp8 else None}

    def shapes_of(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns), (rows, 2 * columns)]  # FP4 has two codes in a byte.

    def unserved_variant(self, headers: Mapping[str, Header]) -> str | None:
        return self._unlisted.unserved_variant(headers) if self._unlisted else None

    def _algorithm_for(self, layer: StoredLayer) -> _Algorithm | None:
        """A rule may name the layer or a module above it, as it does a layer's experts."""
        for path in (layer.path, layer.module_path):
            names = path.split(".")
            for count in range(len(names), -1, -1):
                if algorithm := self._by_path.get(".".join(names[:count])):
                    return algorithm
        return None


def _parse_algorithm(rule: Settings) -> _Algorithm:
    algorithm = _ALGORITHMS.get(str(rule.get("quant_algo")).upper())
    if algorithm is None:
        rule.refuse("quant_algo", f"one that is read of ModelOpt's: {', '.join(_ALGORITHMS)}")
    size = algorithm.weights.group_size
    if size and rule.group_size("group_size") not in (None, size):
        rule.refuse("group_size", f"{size} for {rule.get('quant_algo')}")
    return algorithm


def _rule_of(layer: SavedLayer) -> dict[str, Any]:
    """The algorithm that has this layer's weights, and its activations whether applied or not."""
    scheme = layer.scheme
    weights = replace(scheme, activation="float", has_input_scale=False)
    inputs = layer.unapplied["input"]["settings"] if "input" in layer.unapplied else None
    if scheme.quantizes_activations:
        inputs = FP8_STATIC if scheme.has_input_scale else FP8_TOKENS
    if layer.global_scales and not layer.has_multiplier:
        raise ValueError(
            f"{layer.path}: modelopt's global scale multiplies, got one that divides, as those of "
            "quantize and compressed-tensors do"
        )
    is_plain = not (scheme.has_integer_activations or layer.outline.has_group_index)
    for name, algorithm in _ALGORITHMS.items():
        if (
            is_plain
            and "output" not in layer.unapplied
            and (weights, inputs) == (algorithm.weights, algorithm.inputs)
        ):
            size = {"group_size": weights.group_size} if weights.group_size else {}
            return {"quant_algo": name, **size}
    raise ValueError(f"{layer.path}: modelopt has no quant_algo for this layer of {scheme}")


def _stored_scales(scheme: Scheme, scales: torch.Tensor) -> torch.Tensor:
    if scheme == MXFP8:
        powers = scales.to(torch.float8_e8m0fnu)
        if not torch.equal(powers.to(scales.dtype), scales):
            raise ValueError(f"modelopt holds {scheme} only with scales that are powers of two")
        scales = powers
    if scales.dtype == torch.float8_e8m0fnu:
        return scales.view(torch.uint8)
    if scheme == NVFP4:
        return scales
    if scheme.block_rows:
        return scales.float()[:, None, :, None]
    return scales.float().reshape(() if scheme.per_tensor else -1)
