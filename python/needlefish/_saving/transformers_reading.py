"""Keeps Transformers' own loaders from taking a saved checkpoint for another model.

They raise neither for a weight that they fail to find, nor for a setting that they do not know. So
a checkpoint that they would misread gets a setting that they do refuse.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from needlefish._core.scheme import NVFP4
from needlefish._formats.common.writer import ANY, SavedLayer
from needlefish._loading.stacks import LAYER_NAMES, NUMBERED_NAMES
from needlefish._models.float_experts import DOWN, holds_float_experts
from needlefish._models.float_layers import is_float_linear
from needlefish._transformers import loading
from needlefish._transformers.modules import was_conv1d

# Transformers takes this setting for the name of the weights' file, and shows it in its error.
TRANSFORMERS_WEIGHTS_KEY = "transformers_weights"
# The compressed-tensors package refuses unknown settings of weights, in whichever program.
_GROUP_KEY = "needlefish_only"

# Transformers loads a checkpoint of any other method as if it were float.
_READ_METHODS = ("compressed-tensors", "gptq", "awq", "fp8", "mxfp4")

_BLOCKS = re.compile(r".*?\.(?=[0-9]+\.)")


def suitable_form(model: PreTrainedModel, layer: SavedLayer) -> SavedLayer:
    """Chooses, of the forms that compressed-tensors has for a layer, one that Transformers runs."""
    if ANY in layer.module_path:
        return layer
    # SigLIP initialises each layer's `weight` even when loading, and a packed layer has none.
    parent = model.get_submodule(layer.module_path.rpartition(".")[0])
    is_unpacked = layer.scheme.is_integer and type(parent).__name__.startswith("Siglip")
    # Transformers 5.17 dequantises a layer that it renames to the type of the stored scales.
    has_wide_scales = (
        layer.path != layer.module_path
        and model.dtype == torch.float32
        and layer.outline.scale_type in (torch.float16, torch.bfloat16)
    )
    return replace(layer, is_unpacked=is_unpacked, has_wide_scales=has_wide_scales)


def bar_misreading(
    config: dict[str, Any],
    model: PreTrainedModel,
    layers: Sequence[SavedLayer],
    names: Collection[str],
) -> None:
    """Amends the values of `config.json`. `names` are those of the unused tensors that it has."""
    settings = config["quantization_config"]
    if reason := _misreading(settings, model, layers, names):
        config[TRANSFORMERS_WEIGHTS_KEY] = (
            f"use needlefish.from_pretrained, since Transformers would {reason}"
        )
    if any(layer.scheme.prunes_activations for layer in layers):
        weights = next(iter(settings["config_groups"].values()))["weights"]
        weights[_GROUP_KEY] = "-a2of4 layers prune their activations"


def _misreading(
    settings: dict[str, Any],
    model: PreTrainedModel,
    layers: Sequence[SavedLayer],
    names: Collection[str],
) -> str | None:
    method = settings["quant_method"]
    if any(layer.scheme.prunes_activations for layer in layers):
        return "not prune the activations of -a2of4 layers"
    if method not in _READ_METHODS:
        return f"skip {method.upper()}'s weights"
    if any(layer.is_embedding for layer in layers):
        return "look for a float embedding"
    if reason := _misreading_of_experts(method, model, layers):
        return reason
    linear = [layer for layer in layers if ANY not in layer.path]
    if method == "gptq":
        return _misreading_of_gptq(model, linear)
    if any(was_conv1d(model.get_submodule(layer.module_path)) for layer in linear):
        return "skip the quantised weights of Conv1D layers"
    if method == "fp8":
        return _misreading_of_fp8(layers)
    cache = settings.get("kv_cache_scheme")
    has_static_cache = isinstance(cache, dict) and not cache.get("dynamic")
    has_scales = any(name.endswith(".k_scale") and "_proj." not in name for name in names)
    if method == "compressed-tensors" and has_static_cache and not has_scales:
        return "not find the scales of the attention cache"
    return None


def _misreading_of_experts(
    method: str, model: PreTrainedModel, layers: Sequence[SavedLayer]
) -> str | None:
    """Transformers dequantises experts as it stacks them, all by the settings of one group."""
    if method == "mxfp4":
        is_gpt_oss = model.config.model_type == "gpt_oss"
        return None if is_gpt_oss else "take these mxfp4 experts for gpt-oss's"
    if not all(_stacks_experts(model, path) for path in loading.taken_apart(model, method)[:1]):
        return "look for a linear layer of each expert, and skip the fused ones"
    experts = [layer for layer in layers if ANY in layer.path]
    if experts and (
        method in ("gptq", "awq")
        or not _stacks_experts(model, experts[0].module_path.partition(f".{ANY}")[0])
    ):
        return "skip the quantised experts"
    if method != "compressed-tensors" or all(e.scheme.has_fp8_weights for e in experts or layers):
        return None
    schemes = {layer.outline.scheme for layer in experts}
    if NVFP4 in schemes:
        return "skip the global scales of nvfp4 experts"
    if len(schemes) > 1:
        return "give all experts one scheme"
    floats = [path for path, module in model.named_modules() if holds_float_experts(module)]
    if floats and _stacks_experts(model, floats[0]):
        return "take float experts for packed ones"
    return None


def _stacks_experts(model: PreTrainedModel, path: str) -> bool:
    """Whether Transformers loads the experts at `path` from a linear layer of each."""
    names = (*LAYER_NAMES[DOWN], *NUMBERED_NAMES[DOWN])
    return any(loading.converts(model, f"{path}.0.{name}.weight") for name in names)


def _misreading_of_gptq(model: nn.Module, linear: Sequence[SavedLayer]) -> str | None:
    """Transformers gives one scheme to the linear layers of one list of blocks, and no others."""
    if (
        len(
            {
                (layer.scheme.bits, layer.scheme.group_size, layer.scheme.zero_points)
                for layer in linear
            }
        )
        > 1
    ):
        return "ignore GPTQ's dynamic rules"
    blocks = {_blocks(layer.module_path) for layer in linear}
    if len(blocks) > 1 or None in blocks:
        return "skip the GPTQ layers that lie outside the decoder's blocks"
    for path, module in model.named_modules():
        if is_float_linear(module) and _blocks(path) in blocks:
            return "take float layers for GPTQ ones"
    return None


def _misreading_of_fp8(layers: Sequence[SavedLayer]) -> str | None:
    if layers[0].scheme.per_tensor or layers[0].scheme.has_input_scale:
        return "skip fp8's weight_scale and input_scale"
    # Without a recent GPU it divides a weight evenly among its scales, and raises if it cannot.
    sides = {(each.outline.n, each.scheme.block_rows) for each in layers}
    sides |= {(each.outline.k, each.scheme.group_size) for each in layers}
    uneven = [(size, -(-size // block)) for size, block in sides if size > block and size % block]
    if uneven and all(size % count == 0 for size, count in uneven):
        return "misplace the scales of fp8 blocks that do not divide their weight"
    return None


def _blocks(path: str) -> str | None:
    """The path of the outermost list of modules that `path` lies in."""
    match = _BLOCKS.match(path)
    return match[0] if match else None
