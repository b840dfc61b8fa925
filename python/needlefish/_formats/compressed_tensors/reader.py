"""Reads compressed-tensors checkpoints."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch

from needlefish._core.library import ops
from needlefish._core.quantized_weight import QuantizedWeight, from_operands, with_scheme
from needlefish._core.scheme import FP8, INTEGERS, MXFP4, NVFP4, Scheme
from needlefish._files.errors import located, show
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.patterns import Patterns
from needlefish._files.settings import Settings
from needlefish._formats.common.activations import STATIC_TYPES, take_inputs, take_outputs
from needlefish._formats.common.float_codes import E8M0_TYPES, MXFP8, MXFP8_INPUTS
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.layout import BYTES, Layout
from needlefish._formats.common.stored import Arrays, StoredLayer, with_squeezed
from needlefish._formats.compressed_tensors import bitmask
from needlefish._formats.compressed_tensors.writer import (
    FIRST_STREAM_RELEASE,
    FP4_FORMATS,
    SUFFIXES,
    SUFFIXES_KEY,
    CompressedTensorsWriter,
)

_LAST_TEN_A_WORD_RELEASE = (0, 17, 1)  # Up to this release, a word holds ten 3-bit codes.

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    *FP4_FORMATS.values(),
    "mxfp8-quantized",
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
    "MXFP8A16": (_MXFP4 | _FP8, None),
    "MXFP8": (_MXFP4 | _FP8, MXFP8_INPUTS),
}


@dataclass(frozen=True)
class _Group:
    format: str | None
    scheme: Scheme | None  # None if it leaves weights alone.
    act_order: bool
    inputs: Settings | None  # The settings of activations, if they are quantised.
    outputs: Settings | None
    suffix: str | None  # One of SUFFIXES.


class _Targets:
    """A list of paths, names of classes, and regular expressions that follow "re:"."""

    def __init__(self, targets: Collection[str], place: str) -> None:
        self._names = set(targets)
        self._expressions = sorted(each for each in self._names if each.startswith("re:"))
        self._patterns = Patterns((each[3:] for each in self._expressions), place)

    def best_match(self, layer: StoredLayer) -> str | None:
        """A path beats an expression, which beats a class, whatever the order of the list."""
        paths = (layer.path, layer.module_path)
        if named := self._names.intersection(paths):
            return min(named)
        if (position := self._patterns.first_match(*paths)) is not None:
            return self._expressions[position]
        return min(self._names.intersection(layer.class_names), default=None)


class CompressedTensors(Format):
    name = "compressed-tensors"
    other_names = ("compressed_tensors", "sparseml")
    implied_by = ("config_groups", "sparsity_config")
    layout_keys = (
        *("config_groups", "format", "ignore", "version", "quantization_status"),
        *("sparsity_config", "quantization_config", "dequantize", SUFFIXES_KEY),
    )
    parts: ClassVar = {
        "weight": Part("codes", row_axis=0, counts_rows=True),
        "weight_packed": Part("codes", row_axis=0, counts_rows=True),
        "weight_scale": Part("scales", row_axis=0),
        "weight_zero_point": Part("zero_points", row_axis=0),
        "weight_g_idx": Part("group_index"),
        "weight_global_scale": Part("channel_scales"),
        "weight_shape": Part("shape"),
        "scale_packed": Part("scales"),
        "compressed": Part("kept values", row_axis=0, counts_rows=True),
        "bitmask": Part("bitmask", row_axis=0),
    }
    writer = CompressedTensorsWriter

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        if experts := settings.section("moe_sparsity_config"):
            # Pruning shows in the tensors' shapes. The other method adds constants to the model.
            experts.word("method", allowed=("prune",), default=None)
        sparsity = settings.section("sparsity_config") or Settings({}, settings.place)
        sparse_formats = ("dense", bitmask.FORMAT)
        self._has_bitmasks = (
            sparsity.word("format", allowed=sparse_formats, default="dense") != "dense"
        )
        self._says_sparse = self._has_bitmasks or sparsity.get("sparsity_structure") == "2:4"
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
                parsed = _parse_group(group, format, suffix)
                self._groups |= dict.fromkeys(group.texts("targets"), parsed)
        self._targets = _Targets(self._groups, settings.place)
        self.quantizes = bool(self._groups)

    def cache_settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        keys = ("kv_cache_scheme", "total_num_heads", "total_num_kv_heads")
        return {key: values[key] for key in keys if key in values}

    def unserved_variant(self, headers: Mapping[str, Header]) -> str | None:
        """Marlin's 2:4 layout tiles the rows, and vLLM's models may reorder rows."""
        return "marlin-24" if "scale_packed" in headers else None

    def join(self, headers: dict[str, Header]) -> dict[str, Header]:
        return bitmask.join_bitmasks(headers) if self._has_bitmasks else headers

    def take(self, layer: StoredLayer) -> None:
        group = self._group_for(layer)
        if group is not None and group.format == "dense":
            layer.arrays["codes"] = layer.take("weight", FLOAT_TYPES)
            for suffix in filter(_MEASURED_SUFFIX.fullmatch, list(layer.untaken)):
                del layer.untaken[suffix]  # It was measured, and not applied.
            return
        if group is None or group.scheme is None:
            raise ValueError(f"{layer}: has quantised tensors, but no config group's weights")
        scheme = layer.scheme = group.scheme
        is_fp4 = scheme in FP4_FORMATS
        format = layer.format = group.format or _implied_format(scheme, layer)
        if format != FP4_FORMATS.get(scheme) and (is_fp4 or format in FP4_FORMATS.values()):
            raise ValueError(f"{layer}: the format must suit {scheme}, got {format!r}")
        if format == "marlin-24":
            return _take_marlin_24(layer, group)

        layer.scale_type = scheme.scale_type or layer.float_type("weight_scale")
        layer.has_group_index, layer.has_channel_scales = group.act_order, scheme == NVFP4
        layout = _word_layout(layer, self._settings) if format == "pack-quantized" else BYTES
        _take_arrays(layer, layout)
        layer.decoder = partial(_decode, layout)
        if group.inputs:
            take_inputs(layer, group.inputs)
        if group.outputs:
            take_outputs(layer, group.outputs)
        if group.suffix:
            sparsity, is_squared = SUFFIXES[group.suffix]
            scheme = replace(layer.scheme, sparsity=sparsity, has_squared_relu=is_squared)
            with located(layer):
                layer.scheme = scheme.checked()
        elif self._says_sparse and not self._left_dense.best_match(layer):
            _guess_sparse(layer)

    def shapes_of(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns), (rows, 2 * columns)]  # FP4 has two codes in a byte.

    def _group_for(self, layer: StoredLayer) -> _Group | None:
        target = None if self._ignored.best_match(layer) else self._targets.best_match(layer)
        return None if target is None else self._groups[target]


def _guess_sparse(layer: StoredLayer) -> None:
    """The config says 2:4 of the whole model, which may be wrong of this layer."""
    sparse = replace(layer.scheme, sparsity="weights")
    with suppress(ValueError):
        layer.outline._replace(scheme=sparse).packed_bytes("cpu")
        layer.other_schemes.append(layer.scheme)
        layer.scheme = sparse


def _decode(layout: Layout, layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
    if "shape" in arrays and (stored := arrays["shape"].tolist()) != [layer.n, layer.k]:
        raise ValueError(
            f"{layer.arrays['shape']}: the config makes it {[layer.n, layer.k]}, got {stored}"
        )
    if "group_index" in arrays and (arrays["group_index"] == -1).all():
        del arrays["group_index"]  # The package writes this as a placeholder.
    weight = layout.decode(layer, arrays, layer.scheme.dense)
    try:
        return with_scheme(weight, layer.scheme)
    except ValueError:
        if layer.scheme.dense not in layer.other_schemes:
            raise
        layer.surprise = "the config says 2:4, but the weight is not, so it stays dense"
        return weight


def _take_marlin_24(layer: StoredLayer, group: _Group) -> None:
    scheme, n, k = layer.scheme, layer.n, layer.k
    held = [Scheme(INTEGERS[bits], group_size=scheme.group_size) for bits in (4, 8)]
    if scheme not in held or group.act_order or group.inputs:
        raise ValueError(
            f"{layer}: marlin-24 holds symmetric 4- or 8-bit weights alone, by channel or in "
            f"groups without act-order, got {scheme}"
        )
    if n % 64 or k % 32:
        raise ValueError(f"{layer}: marlin-24 needs N in 64s and K in 32s, got {n} and {k}")
    groups = -(-k // (scheme.group_size or k))
    layer.scheme, layer.decoder = replace(scheme, sparsity="weights"), _decode_marlin_24
    layer.scale_type = layer.float_type("scale_packed")
    layer.arrays = {
        "codes": layer.take("weight_packed", ["I32"], (k // 32, n * scheme.bits // 2)),
        "meta": layer.take("meta", ["I16"], (k // 32, 2 * n)),
        "scales": layer.take("scale_packed", FLOAT_TYPES, (groups, n)),
    }


def _decode_marlin_24(layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
    stored = (arrays[role] for role in ("codes", "meta", "scales"))
    return from_operands(ops._decode_marlin_24(str(layer.scheme), layer.n, layer.k, *stored))


def _group_settings(groups: Settings, name: str) -> Settings:
    value = groups.get(name)
    if isinstance(value, list):
        if name.upper() not in PRESETS:
            groups.refuse(name, f"a scheme, or the targets of one of {', '.join(PRESETS)}")
        weights, inputs = PRESETS[name.upper()]
        value = {"targets": value, "weights": weights, "input_activations": inputs}
    return Settings(value, f"{groups.place}: {name}")


def _parse_group(group: Settings, outer_format: str | None, suffix: str | None) -> _Group:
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


def _parse_scheme(weights: Settings) -> Scheme:
    is_integer = weights.word("type", allowed=("int", "float"), default="int") == "int"
    bits = weights.bits("num_bits", allowed=INTEGERS if is_integer else (4, 8), default=8)
    symmetric = weights.flag("symmetric", default=True)
    if not symmetric and not is_integer:
        weights.refuse("symmetric", "true for float weights")
    group_size = weights.group_size("group_size")
    implied = "tensor" if group_size is None else "group" if group_size else "channel"
    strategy = weights.word("strategy", allowed=_STRATEGIES, default=implied)

    if bits == 4 and not is_integer:
        fp4: dict[object, Scheme] = {("tensor_group", 16): NVFP4, ("group", 32): MXFP4}
        if (strategy, group_size) not in fp4:
            weights.refuse("group_size", "16 with 'tensor_group', or 32 with 'group', for FP4")
        return fp4[strategy, group_size]
    if strategy == "tensor_group":
        weights.refuse("strategy", "another for weights that are not FP4")
    rows, columns = 0, 0
    if strategy == "group":
        columns = group_size or weights.refuse("group_size", "positive for groups")
    if strategy == "block":
        rows, columns = weights.block("block_structure") or weights.refuse(
            "block_structure", "given"
        )
    return Scheme(
        INTEGERS[bits] if is_integer else FP8,
        group_size=columns,
        zero_points="none" if symmetric else "integer",
        per_tensor=strategy == "tensor",
        block_rows=rows,
    )


def _implied_format(scheme: Scheme, layer: StoredLayer) -> str:
    is_packed = "weight_packed" in layer.untaken
    return FP4_FORMATS.get(scheme, "pack-quantized" if is_packed else "naive-quantized")


def _word_layout(layer: StoredLayer, settings: Settings) -> Layout:
    """The tensors tell older writers' layouts from today's, or failing that the version does."""
    zero_points = layer.untaken.get("weight_zero_point")
    stream = Layout("words", byte_zero_points=zero_points is not None and zero_points.dtype == "I8")
    if layer.scheme.bits != 3:
        return stream
    tens = stream._replace(ten_codes_a_word=True)
    codes = layer.peek("weight_packed")
    stream_codes, _, stream_zero_points = stream.shapes(layer, layer.outline)
    tens_codes, _, tens_zero_points = tens.shapes(layer, layer.outline)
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


def _take_arrays(layer: StoredLayer, layout: Layout) -> None:
    codes, scales, zero_points = layout.shapes(layer, layer.outline)
    if layout != BYTES:
        suffix, dtype = "weight_packed", "I32"
    elif layer.scheme in FP4_FORMATS:
        suffix, dtype = "weight_packed", "U8"
    else:
        suffix, dtype = "weight", "F8_E4M3" if layer.scheme.has_fp8_weights else "I8"
    byte_scales = {torch.float8_e4m3fn: ["F8_E4M3"], torch.float8_e8m0fnu: [*E8M0_TYPES]}
    scale_types = byte_scales.get(layer.scale_type, [*FLOAT_TYPES])
    if layer.scheme == MXFP8 and layer.peek("weight_scale").dtype in E8M0_TYPES:
        layer.scale_type, scale_types = torch.bfloat16, [*E8M0_TYPES]
    arrays = layer.arrays = {
        "codes": layer.take(suffix, [dtype], codes),
        "scales": layer.take("weight_scale", scale_types, *with_squeezed(scales)),
    }
    if layer.scheme.zero_points == "integer":
        shared = layer.scheme.per_tensor or layer.scheme.block_rows > 0
        in_words = layout != BYTES and not layout.byte_zero_points and not shared
        arrays["zero_points"] = layer.take(
            "weight_zero_point", ["I32" if in_words else "I8"], *with_squeezed(zero_points)
        )
    if layer.has_group_index or "weight_g_idx" in layer.untaken:
        arrays["group_index"] = layer.take("weight_g_idx", ["I32"], (layer.k,))
    if layer.has_channel_scales:
        arrays["channel_scales"] = layer.take("weight_global_scale", ["F32"], (1,), ())
    if layout != BYTES:
        arrays["shape"] = layer.take("weight_shape", ["I64", "I32"], (2,))
    if "weight_zero_point" in layer.untaken:  # Older writers kept a symmetric weight's.
        layer.zeros.append(layer.take("weight_zero_point", STATIC_TYPES))
