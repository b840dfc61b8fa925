"""Keeps Transformers' own loaders from taking a saved checkpoint for another model.

They raise neither for a weight that they fail to find, nor for a setting that they do not know. So
a checkpoint that they would misread gets a setting that they do refuse.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from needlefish._core.experts import Experts
from needlefish._formats.common.writer import ANY, SavedLayer, SavedModel, Writer
from needlefish._loading.stacks import LAYER_NAMES, NUMBERED_NAMES
from needlefish._models.float_experts import DOWN, holds_float_experts
from needlefish._models.float_layers import is_float_linear
from needlefish._transformers import loading
from needlefish._transformers.modules import was_conv1d

# Transformers takes this setting for the name of the weights' file, and shows it in its error.
TRANSFORMERS_WEIGHTS_KEY = "transformers_weights"


def suitable_form(model: PreTrainedModel, layer: SavedLayer) -> SavedLayer:
    """Chooses, of the forms that a writer has for a layer, one that Transformers runs."""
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
    writer: Writer,
    layers: Sequence[SavedLayer],
    unused_names: Collection[str],
) -> None:
    """Amends the values of `config.json`, if the writer says that Transformers would misread."""
    settings, modules = config["quantization_config"], dict(model.named_modules())
    floats = [path for path, module in modules.items() if holds_float_experts(module)]
    experts = [path for path, module in modules.items() if isinstance(module, Experts)] + floats
    linear = [modules[layer.module_path] for layer in layers if ANY not in layer.path]
    saved = SavedModel(
        model_type=model.config.model_type,
        settings=settings,
        layers=layers,
        float_paths=[path for path, each in modules.items() if is_float_linear(each)],
        unused_names=unused_names,
        has_conv1d=any(map(was_conv1d, linear)),
        has_float_experts=bool(floats),
        stacks_experts=bool(experts) and _stacks_experts(model, experts[0]),
        keeps_experts_apart=bool(experts) and loading.takes_apart(model, settings["quant_method"]),
    )
    if reason := writer.transformers_misreading(saved):
        config[TRANSFORMERS_WEIGHTS_KEY] = (
            f"use needlefish.from_pretrained, since Transformers would {reason}"
        )


def _stacks_experts(model: PreTrainedModel, path: str) -> bool:
    """Whether Transformers loads the experts at `path` from a linear layer of each."""
    names = (*LAYER_NAMES[DOWN], *NUMBERED_NAMES[DOWN])
    return any(loading.converts(model, f"{path}.0.{name}.weight") for name in names)
