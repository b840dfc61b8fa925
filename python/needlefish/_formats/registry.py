"""The table of formats, which loading, saving, the commands and the vLLM plugin all consult."""

import re
from collections.abc import Sequence

from needlefish._core.scheme import BNB_FP4, IQ4, MXFP4, NF4
from needlefish._files.errors import located
from needlefish._files.settings import Settings
from needlefish._formats import (
    auto_round,
    awq,
    bitsandbytes,
    fp8,
    gguf,
    gptq,
    mlx,
    modelopt,
    mxfp4,
    mxfp8,
    qqq,
)
from needlefish._formats.common.format import Format
from needlefish._formats.common.writer import ANY, SavedLayer, Writer
from needlefish._formats.compressed_tensors.reader import CompressedTensors
from needlefish._formats.compressed_tensors.writer import irregularity, suffix_of

# A config with no quant_method has the first format that one of its keys implies.
FORMATS: list[type[Format]] = [
    CompressedTensors,
    awq.Awq,
    gptq.Gptq,
    fp8.Fp8,
    qqq.Qqq,
    mxfp4.Mxfp4,
    mxfp8.Mxfp8,
    modelopt.ModelOpt,
    auto_round.AutoRound,
    bitsandbytes.BitsAndBytes,
    mlx.Mlx,
    gguf.Gguf,
]

# With any of these, the stored weights alone are not the model, in whatever method.
_RUN_TIME_STEPS = {
    "transform_config": "rotations",  # compressed-tensors
    "rotation": "rotations",  # GPTQModel
    "adapter": "adapters",
    "rotation_config": "rotations",  # AutoRound
    "spinquant_config": "rotations",
}
# These suffixes mark the tensors of methods that are not read, and those of fused experts.
_OTHER_QUANTIZED = re.compile(
    r"B_24|B_meta|(weight|input)_(scale|global_scale|zero_point).*|.*_(blocks|scales|scale_inv)"
)


def open_format(settings: Settings) -> Format:
    """Returns the format that a checkpoint's settings name, ready to read its layers."""
    for key, steps in _RUN_TIME_STEPS.items():
        if settings.get(key):
            settings.refuse(key, f"empty, since run-time {steps} are not applied")
    by_name = {format.name: format for format in FORMATS}
    for format in FORMATS:
        if format.claims(settings):
            return format(settings)
    if name := settings.word("quant_method", "method", allowed=by_name, default=None):
        return by_name[name](settings)
    for format in FORMATS:
        if any(settings.get(key) is not None for key in format.implied_by):
            return format(settings)
    settings.refuse("quant_method", f"one of {', '.join(by_name)}")


def is_quantized_suffix(suffix: str) -> bool:
    """Whether only a quantised layer has such a tensor. A model that dropped it would be wrong."""
    is_part = suffix != "weight" and any(suffix in format.parts for format in FORMATS)
    return is_part or _OTHER_QUANTIZED.fullmatch(suffix) is not None


def writers() -> dict[str, type[Writer]]:
    return {format.name: format.writer for format in FORMATS if format.writer}


def writer_named(format: str) -> type[Writer]:
    if format not in writers():
        raise ValueError(f"format must be one of {list(writers())}, got {format!r}")
    return writers()[format]


def format_for_model(model_type: str, layers: Sequence[SavedLayer]) -> str | None:
    """The only format in which other loaders know this model, if there is just one."""
    is_mxfp4 = all(ANY in layer.path and layer.scheme == MXFP4 for layer in layers)
    return mxfp4.Mxfp4.name if is_mxfp4 and model_type == "gpt_oss" else None


def make_writer(
    format: str | None, layers: Sequence[SavedLayer], float_paths: Sequence[str]
) -> tuple[str, Writer]:
    """Returns the format too. The default is compressed-tensors, if that holds every layer."""
    default = CompressedTensors.name
    for layer in layers:
        _require_storable(layer)
        if (suffix := suffix_of(layer.scheme)) or layer.is_embedding:
            if format not in (None, default):
                what = f"-{suffix}" if suffix else "a quantised embedding"
                raise ValueError(f"{layer.path}: only {default} holds {what}, got {format}")
            format = default
    if format is None and (fallback := _fallback(layers)):
        format, reason = fallback
        with located(f"{default} does not hold {reason}; as {format}"):
            return format, writer_named(format)(layers, float_paths)
    format = format or default
    return format, writer_named(format)(layers, float_paths)


def _require_storable(layer: SavedLayer) -> None:
    """Refuses the schemes of the formats that are only read."""
    scheme = layer.scheme
    has_table = scheme.weight in (NF4, IQ4, BNB_FP4)
    if has_table or scheme.zero_points == "minimum" or scheme.multiplier_bits:
        raise ValueError(
            f"{layer.path}: no format that is written holds {scheme}; the model's state_dict() "
            "does, and an adapter can be saved alone"
        )


def _fallback(layers: Sequence[SavedLayer]) -> tuple[str, str] | None:
    """The format to try if compressed-tensors cannot hold a layer, and what it cannot hold."""
    if multiplied := next((layer for layer in layers if layer.has_multiplier), None):
        return modelopt.ModelOpt.name, str(irregularity(multiplied))
    for layer in layers:
        if layer.scheme == qqq.GROUPED_SCHEME and layer.outline.has_channel_scales:
            return qqq.Qqq.name, "channel scales"
        if reason := irregularity(layer):
            return (fp8.Fp8 if layer.scheme.activation_group_size else gptq.Gptq).name, reason
    return None
