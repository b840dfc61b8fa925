"""Writes compressed-tensors checkpoints, as that package's current release reads them."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._files.errors import located
from needlefish._formats.common.activations import input_settings, input_tensors
from needlefish._formats.common.stored import Layout, encode
from needlefish._formats.common.writer import ANY, SavedLayer, as_pattern, commonest
from needlefish._formats.compressed_tensors.reader import (
    FIRST_STREAM_RELEASE,
    FP4_FORMATS,
    SUFFIXES_KEY,
)

_HEADS = ("lm_head", "embed_out")


class CompressedTensorsWriter:
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        groups = []  # Each layer's, as text, so that equal ones can be counted.
        targets: dict[str, dict[str, None]] = {}
        for layer in layers:
            with located(layer.path):
                if reason := irregularity(layer):
                    raise ValueError(f"compressed-tensors does not hold {reason}")
                layer.outline.stored_shapes(Layout(_layout(layer)))
            groups.append(json.dumps(_group(layer) | {SUFFIXES_KEY: layer.suffix}, sort_keys=True))
            # Loaders differ in which of the two paths they match.
            targets.setdefault(groups[-1], {}).update({layer.path: None, layer.module_path: None})
        usual = commonest(groups)
        # To vLLM an output head is no Linear, and Transformers looks for the experts by name.
        named = [p for p in targets[usual] if ANY in p or p.rpartition(".")[2] in _HEADS]
        targets[usual] = dict.fromkeys(["Linear", *named])
        config_groups = {
            f"group_{number}": json.loads(group) | {"targets": list(map(_target, paths))}
            for number, (group, paths) in enumerate(targets.items())
        }
        # The package refuses keys that it does not know in a group, but not beside the groups.
        suffixes = {name: group.pop(SUFFIXES_KEY)[1:] for name, group in config_groups.items()}
        formats = {group["format"] for group in config_groups.values()}
        self.config: dict[str, Any] = {
            "quant_method": "compressed-tensors",
            "version": ".".join(map(str, FIRST_STREAM_RELEASE)),  # It names the 3-bit layout.
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": config_groups,
            "ignore": list(map(_target, float_paths)),
        }
        if any(suffixes.values()):
            self.config[SUFFIXES_KEY] = {name: text for name, text in suffixes.items() if text}

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        layout = _layout(layer)
        arrays = encode(weight, layout)
        codes = arrays["codes"]
        tensors = {"weight_scale": arrays["scales"]}
        if "zero_points" in arrays:
            tensors["weight_zero_point"] = arrays["zero_points"]
        if layer.facts.per_tensor:
            tensors = {suffix: tensor.flatten() for suffix, tensor in tensors.items()}

        if layout == "words":
            tensors["weight_packed"] = codes
            tensors["weight_shape"] = torch.tensor(weight.shape, device="cpu")
        elif weight.scheme in FP4_FORMATS:
            tensors["weight_packed"] = codes.view(torch.uint8)
        else:
            tensors["weight"] = codes if layer.facts.is_integer else codes.view(torch.float8_e4m3fn)
        if weight.scheme == "nvfp4":
            one = torch.ones(1, dtype=torch.float32, device="cpu")
            tensors["weight_global_scale"] = arrays.get("channel_scales", one).flatten()
        if weight.scheme == "mxfp4":
            tensors["weight_scale"] = arrays["scales"].view(torch.uint8)
        return tensors | input_tensors(arrays)


def irregularity(layer: SavedLayer) -> str | None:
    """What this layer has that the package refuses, and that another format may hold."""
    if layer.outline.has_group_index:
        return "act-order (a group_index)"
    weight_group_size = 0 if layer.facts.block_rows else layer.group_size
    for size in (weight_group_size, layer.facts.activation_group_size):
        if size and layer.outline.k % size:
            return f"a group size that does not divide K, got {size} and {layer.outline.k}"
    return None


def _target(path: str) -> str:
    return f"re:{as_pattern(path)}" if ANY in path else path


def _layout(layer: SavedLayer) -> str:
    return "words" if _format(layer) == "pack-quantized" else "bytes"


def _format(layer: SavedLayer) -> str:
    """The one that the package would choose."""
    if layer.outline.scheme in FP4_FORMATS:
        return FP4_FORMATS[layer.outline.scheme]
    inputs = _activations(layer).get("input_activations")
    element = None if inputs is None else (inputs.get("type", "int"), inputs.get("num_bits", 8))
    if not layer.facts.is_integer:
        return "float-quantized" if element == ("float", 8) else "naive-quantized"
    if layer.is_unpacked:
        return "int-quantized"
    return "int-quantized" if element == ("int", 8) and layer.facts.bits == 8 else "pack-quantized"


def _group(layer: SavedLayer) -> dict[str, Any]:
    weights: dict[str, Any] = {
        "num_bits": layer.facts.bits,
        "type": "int" if layer.facts.is_integer else "float",
        "symmetric": layer.symmetric,
        "dynamic": False,
        "strategy": "tensor" if layer.facts.per_tensor else "channel",
    }
    if layer.facts.block_rows:
        weights |= {
            "strategy": "block",
            "block_structure": [layer.facts.block_rows, layer.group_size],
        }
    elif layer.group_size:
        weights |= {"strategy": "group", "group_size": layer.group_size}
    if layer.outline.scheme == "nvfp4":
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    if layer.outline.scheme == "mxfp4":
        weights |= {"scale_dtype": "torch.uint8"}
    return {"format": _format(layer), "weights": weights, **_activations(layer)}


def _activations(layer: SavedLayer) -> dict[str, Any]:
    settings = {f"{side}_activations": kept["settings"] for side, kept in layer.unapplied.items()}
    if layer.facts.quantizes_activations:
        settings["input_activations"] = input_settings(layer)
    return settings
