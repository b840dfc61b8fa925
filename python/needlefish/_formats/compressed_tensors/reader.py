"""Reads compressed-tensors checkpoints."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from needlefish._core.scheme import describe_scheme
from needlefish._files.errors import show
from needlefish._files.patterns import Patterns
from needlefish._files.settings import Settings
from needlefish._files.tensors import FLOAT_TYPES, Header
from needlefish._formats.common.activations import STATIC_TYPES, take_inputs, take_outputs
from needlefish._formats.common.schemes import SUFFIXES, scheme_name
from needlefish._formats.common.stored import (
    LayerTensors,
    Layout,
    Outline,
    StoredLayer,
    with_squeezed,
)
from needlefish._formats.compressed_tensors import bitmask

# Our own: by group, the end of the scheme that its dense codes are to have.
SUFFIXES_KEY = "needlefish_scheme_suffixes"
FP4_FORMATS = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized"}

# Releases up to 0.17.1 put ten 3-bit fields in a word, and those from 0.18 write a stream of bits.
_LAST_TEN_A_WORD_RELEASE = (0, 17, 1)
FIRST_STREAM_RELEASE = (0, 18, 0)

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    *FP4_FORMATS.values(),
    "marlin-24",
    "mixed-precision",
    "dense",
)
_STRATEGIES = ("tensor", "channel", "group", "block", "tensor_group")
_MEASURED_SUFFIX = re.compile(r"(weight|input|output)_(scale|global_scale|zero_point|g_idx)")

_INT4 = {"num_bits": 4, "group_size": 128}
_INT8_TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
_FP8 = {"num_bits": 8, "type": "float"}
_FP8_GROUPS = _FP8 | {"strategy": "group", "group_size": 128, "dynamic": True}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}

# A group may be just one of these names, with its targets. Each has weights and input activations.
PRESETS: dict[str, tuple[dict[str, Any] | None, dict[str, Any] | None]] = {
    "UNQUANTIZED": (None, None),
    **{
        f"W{bits}A{input_bits}": (
            _INT4 | {"num_bits": bits},
            None if input_bits == 16 else _INT8_TOKENS | {"num_bits": input_bits},
        )
        for bits in (2, 3, 4)
        for input_bits in (4, 8, 16)
    },
    "W4A16_ASYM": (_INT4 | {"symmetric": False}, None),
    "W8A16": ({"group_size": 128}, None),
    "W8A8": ({"strategy": "channel"}, _INT8_TOKENS),
    "INT8": ({"strategy": "channel"}, _INT8_TOKENS),
    "W4AFP8": (_INT4, _INT8_TOKENS | _FP8),
    "FP8": (_FP8, _FP8 | {"strategy": "tensor"}),
    "FP8_DYNAMIC": (_FP8 | {"strategy": "channel"}, _INT8_TOKENS | _FP8),
    "FP8_BLOCK": (_FP8 | {"strategy": "block", "block_structure": [128, 128]}, _FP8_GROUPS),
    "NVFP4A16": (_NVFP4, None),
    "NVFP4": (_NVFP4, _NVFP4 | {"dynamic": "local"}),
    "MXFP4A16": (_MXFP4, None),
    "MXFP4": (_MXFP4, _MXFP4 | {"dynamic": True}),
    "MXFP4XFP8": (_MXFP4, _FP8_GROUPS),
}


@dataclass(frozen=True)
class _Group:
    format: str | None
    scheme: str | None  # None if it leaves weights alone.
    act_order: bool
    inputs: Settings | None  # Of activations, if they are quantised.
    outputs: Settings | None
    suffix: str


class _Targets:
    """A list of paths, names of classes, and regular expressions that follow "re:"."""

    def __init__(self, targets: Collection[str], place: str) -> None:
        self._names = set(targets)
        self._expressions = sorted(each for each in self._names if each.startswith("re:"))
        self._patterns = Patterns((each[3:] for each in self._expressions), place)

    def best_match(self, layer: LayerTensors) -> str | None:
        """A path beats an expression, which beats a class, whatever the order of the list."""
        paths = (layer.path, layer.module_path)
        if named := self._names.intersection(paths):
            return min(named)
        if (position := self._patterns.first_match(*paths)) is not None:
            return self._expressions[position]
        return min(self._names.intersection(layer.class_names), default=None)


class CompressedTensorsReader:
    method = "compressed-tensors"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if experts := settings.section("moe_sparsity_config"):
            # Pruning shows in the tensors' shapes. The other method adds constants to the model.
            experts.word("method", allowed=("prune",), default=None)
        sparsity = settings.section("sparsity_config") or Settings({}, settings.place)
        sparse_formats = ("dense", bitmask.FORMAT)
        self.has_bitmasks = (
            sparsity.word("format", allowed=sparse_formats, default="dense") != "dense"
        )
        self._says_sparse = self.has_bitmasks or sparsity.get("sparsity_structure") == "2:4"
        self._left_dense = _Targets(sparsity.texts("ignore"), sparsity.place)
        suffixes = settings.section(SUFFIXES_KEY) or Settings({}, settings.place)
        if settings.get("config_groups") is None:  # The earliest files nest the rest.
            settings = settings.section("quantization_config") or settings
        format = settings.word("format", allowed=_FORMATS, default=None)
        self._ignored = _Targets(settings.texts("ignore"), settings.place)
        self._groups: dict[str, _Group] = {}
        if groups := settings.section("config_groups"):
            for name in groups.values:
                group = _group_settings(groups, name)
                suffix = suffixes.word(name, allowed=SUFFIXES, default=None)
                parsed = _parse_group(group, format, f"-{suffix}" if suffix else "")
                self._groups |= dict.fromkeys(group.texts("targets"), parsed)
        self._targets = _Targets(self._groups, settings.place)

    @property
    def quantizes(self) -> bool:
        return bool(self._groups)

    def read_layer(self, layer: LayerTensors) -> StoredLayer | None:
        group = self._group_for(layer)
        if group is not None and group.format == "dense":
            layer.take("weight", FLOAT_TYPES)
            for suffix in filter(_MEASURED_SUFFIX.fullmatch, list(layer.untaken)):
                del layer.untaken[suffix]  # Measured, and not applied.
            return None
        if group is None or group.scheme is None:
            raise ValueError(f"{layer}: has quantised tensors, but no config group's weights")
        scheme = group.scheme
        is_fp4 = scheme in FP4_FORMATS
        format = group.format or _implied_format(scheme, layer)
        if format != FP4_FORMATS.get(scheme) and (is_fp4 or format in FP4_FORMATS.values()):
            raise ValueError(f"{layer}: the format must suit {scheme}, got {format!r}")

        if format == "marlin-24":
            return _read_marlin_24(layer, group, scheme)

        outline = Outline(
            scheme,
            layer.n,
            layer.k,
            describe_scheme("read", scheme).scale_type or layer.scale_type("weight_scale"),
            has_group_index=group.act_order,
            has_channel_scales=scheme == "nvfp4",
        )
        layout = Layout("bytes")
        if format == "pack-quantized":
            layout = _word_layout(layer, outline, self._settings)
        stored = StoredLayer(format, layout, outline, _take_arrays(layer, layout, outline))
        if layout.format == "words":
            stored.shape = layer.take("weight_shape", ["I64", "I32"], (2,))
        if "weight_zero_point" in layer.untaken:  # Older writers kept a symmetric weight's.
            stored.zeros.append(layer.take("weight_zero_point", STATIC_TYPES))
        if group.inputs:
            take_inputs(layer, stored, group.inputs)
        if group.outputs:
            take_outputs(layer, stored, group.outputs)
        stored.suffix = group.suffix
        if self._says_sparse and not group.suffix and not self._left_dense.best_match(layer):
            stored.guess_sparse()
        return stored

    def _group_for(self, layer: LayerTensors) -> _Group | None:
        target = None if self._ignored.best_match(layer) else self._targets.best_match(layer)
        return None if target is None else self._groups[target]


def _read_marlin_24(layer: LayerTensors, group: _Group, scheme: str) -> StoredLayer:
    if not re.fullmatch(r"w[48]a16(-g\d+)?", scheme) or group.act_order or group.inputs:
        raise ValueError(
            f"{layer}: marlin-24 holds symmetric 4- or 8-bit weights alone, by channel or in "
            f"groups without act-order, got {scheme}"
        )
    n, k = layer.n, layer.k
    if n % 64 or k % 32:
        raise ValueError(f"{layer}: marlin-24 needs N in 64s and K in 32s, got {n} and {k}")
    groups = -(-k // (describe_scheme("read", scheme).group_size or k))
    outline = Outline(scheme, n, k, layer.scale_type("scale_packed"))
    arrays = {
        "codes": layer.take("weight_packed", ["I32"], (k // 32, n * int(scheme[1]) // 2)),
        "meta": layer.take("meta", ["I16"], (k // 32, 2 * n)),
        "scales": layer.take("scale_packed", FLOAT_TYPES, (groups, n)),
    }
    return StoredLayer("marlin-24", Layout("marlin-24"), outline, arrays, suffix="-2of4")


def _group_settings(groups: Settings, name: str) -> Settings:
    value = groups.get(name)
    if isinstance(value, list):
        if name.upper() not in PRESETS:
            groups.refuse(name, f"a scheme, or the targets of one of {', '.join(PRESETS)}")
        weights, inputs = PRESETS[name.upper()]
        value = {"targets": value, "weights": weights, "input_activations": inputs}
    return Settings(value, f"{groups.place}: {name}")


def _parse_group(group: Settings, outer_format: str | None, suffix: str) -> _Group:
    format = group.word("format", allowed=_FORMATS, default=outer_format)
    weights = group.section("weights")
    return _Group(
        None if format == "mixed-precision" else format,
        _parse_scheme(weights) if weights else None,
        weights is not None and _has_act_order(weights),
        group.section("input_activations"),
        group.section("output_activations"),
        suffix,
    )


def _has_act_order(weights: Settings) -> bool:
    if isinstance(value := weights.get("actorder"), bool):
        return value
    kinds = ("group", "dynamic", "weight", "static")
    return weights.word("actorder", allowed=kinds, default=None) in kinds[:2]


def _parse_scheme(weights: Settings) -> str:
    is_integer = weights.word("type", allowed=("int", "float"), default="int") == "int"
    bits = weights.bits("num_bits", allowed=(2, 3, 4, 8) if is_integer else (4, 8), default=8)
    symmetric = weights.flag("symmetric", default=True)
    if not symmetric and not is_integer:
        weights.refuse("symmetric", "true for float weights")
    group_size = weights.group_size("group_size")
    implied = "tensor" if group_size is None else "group" if group_size else "channel"
    strategy = weights.word("strategy", allowed=_STRATEGIES, default=implied)

    if bits == 4 and not is_integer:
        fp4: dict[object, str] = {("tensor_group", 16): "nvfp4", ("group", 32): "mxfp4"}
        if (strategy, group_size) not in fp4:
            weights.refuse("group_size", "16 with 'tensor_group', or 32 with 'group', for FP4")
        return fp4[strategy, group_size]
    if strategy == "tensor_group":
        weights.refuse("strategy", "another for weights that are not FP4")
    sharing = "-t" if strategy == "tensor" else ""
    if strategy == "group":
        sharing = f"-g{group_size or weights.refuse('group_size', 'positive for groups')}"
    if strategy == "block":
        block = weights.block("block_structure") or weights.refuse("block_structure", "given")
        sharing = "-b{}x{}".format(*block)
    return scheme_name(bits if is_integer else "fp8", 0) + sharing + ("" if symmetric else "-zp")


def _implied_format(scheme: str, layer: LayerTensors) -> str:
    is_packed = "weight_packed" in layer.untaken
    return FP4_FORMATS.get(scheme, "pack-quantized" if is_packed else "naive-quantized")


def _word_layout(layer: LayerTensors, outline: Outline, settings: Settings) -> Layout:
    """The tensors tell older writers' layouts from today's, or failing that the version does."""
    zero_points = layer.untaken.get("weight_zero_point")
    stream = Layout("words", byte_zero_points=zero_points is not None and zero_points.dtype == "I8")
    if outline.facts.bits != 3:
        return stream
    tens = stream._replace(ten_codes_a_word=True)
    codes = layer.peek("weight_packed")
    stream_codes, _, stream_zero_points = layer.stored_shapes(stream, outline)
    tens_codes, _, tens_zero_points = layer.stored_shapes(tens, outline)
    if codes.shape != tens_codes:
        return stream
    if codes.shape != stream_codes:
        return tens
    if zero_points and stream_zero_points != tens_zero_points:
        return tens if zero_points.shape == tens_zero_points else stream

    version = settings.get("version")
    if match := re.match(r"([0-9]{1,8})\.([0-9]{1,8})\.([0-9]{1,8})", str(version)):
        release = tuple(map(int, match.groups()))
        if release <= _LAST_TEN_A_WORD_RELEASE:
            return tens
        if release >= FIRST_STREAM_RELEASE:
            return stream
    raise ValueError(
        f"{codes}: is ambiguous, since both 3-bit layouts have this shape: the config's version "
        f"must be at most 0.17.1 (ten codes a word) or at least 0.18.0, got {show(version)}"
    )


def _take_arrays(layer: LayerTensors, layout: Layout, outline: Outline) -> dict[str, Header]:
    codes, scales, zero_points = layer.stored_shapes(layout, outline)
    if layout.format == "words":
        suffix, dtype = "weight_packed", "I32"
    elif outline.scheme in FP4_FORMATS:
        suffix, dtype = "weight_packed", "U8"
    else:
        suffix, dtype = "weight", "F8_E4M3" if outline.facts.has_fp8_weights else "I8"
    byte_scales = {torch.float8_e4m3fn: ["F8_E4M3"], torch.float8_e8m0fnu: ["U8", "F8_E8M0"]}
    scale_types = byte_scales.get(outline.scale_type, [*FLOAT_TYPES])
    arrays = {
        "codes": layer.take(suffix, [dtype], codes),
        "scales": layer.take("weight_scale", scale_types, *with_squeezed(scales)),
    }
    if outline.facts.zero_points == "integer":
        shared = outline.facts.per_tensor or outline.facts.block_rows > 0
        in_words = layout.format == "words" and not layout.byte_zero_points and not shared
        arrays["zero_points"] = layer.take(
            "weight_zero_point", ["I32" if in_words else "I8"], *with_squeezed(zero_points)
        )
    if outline.has_group_index or "weight_g_idx" in layer.untaken:
        arrays["group_index"] = layer.take("weight_g_idx", ["I32"], (layer.k,))
    if outline.has_channel_scales:
        arrays["channel_scales"] = layer.take("weight_global_scale", ["F32"], (1,), ())
    return arrays
