"""Writes compressed-tensors checkpoints, as that package's current release reads them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import MXFP4, NVFP4, Scheme, Sparsity
from needlefish._formats.common.activations import input_settings, input_tensors
from needlefish._formats.common.layout import BYTES, Layout
from needlefish._formats.common.writer import (
    ANY,
    SavedLayer,
    SavedModel,
    Writer,
    as_pattern,
    commonest,
)

FP4_FORMATS = {NVFP4: "nvfp4-pack-quantized", MXFP4: "mxfp4-pack-quantized"}
FIRST_STREAM_RELEASE = (0, 18, 0)  # From this release on, 3-bit codes are a stream of bits.

# The package has no words for sparse schemes or a squared ReLU, so their codes are stored as dense
# ones. This key of our own gives each such group a suffix.
SUFFIXES_KEY = "needlefish_scheme_suffixes"
# The sparsity that each suffix stands for, and whether it has a squared ReLU.
SUFFIXES: dict[str, tuple[Sparsity, bool]] = {
    "2of4": ("weights", False),
    "a2of4": ("activations", False),
    "relu2": ("none", True),
    "2of4-relu2": ("weights", True),
    "a2of4-relu2": ("activations", True),
}

# The package refuses unknown settings of weights, in whichever program.
_UNKNOWN_KEY = "needlefish_only"

_HEADS = ("lm_head", "embed_out")
_ATTENTION_TARGET = re.compile(r"(attention|attn)\$?$", re.IGNORECASE)
# What "static" means for the cache in the method fp8, and "FP8" in ModelOpt.
_STATIC_FP8_CACHE = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "dynamic": False,
    "symmetric": True,
}


class CompressedTensorsWriter(Writer):
    states_unapplied = True
    has_several_forms = True

    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        groups = []  # Each layer's group is kept as text, so that equal ones can be counted.
        targets: dict[str, dict[str, None]] = {}
        for layer in layers:
            if reason := irregularity(layer):
                raise ValueError(f"{layer.path}: compressed-tensors does not hold {reason}")
            _layout(layer).shapes(layer.path, layer.outline)
            groups.append(
                json.dumps(_group(layer) | {SUFFIXES_KEY: suffix_of(layer.scheme)}, sort_keys=True)
            )
            # Loaders differ in which of the two paths they match.
            targets.setdefault(groups[-1], {}).update({layer.path: None, layer.module_path: None})
        usual = commonest(groups)
        # To vLLM an output head is no Linear, and Transformers looks for the experts by name.
        named = [p for p in targets[usual] if ANY in p or p.rpartition(".")[2] in _HEADS]
        embeddings = {p for e in layers if e.is_embedding for p in (e.path, e.module_path)}
        named += [path for path in targets[usual] if path in embeddings]
        targets[usual] = dict.fromkeys(["Linear", *named])
        config_groups = {
            f"group_{number}": json.loads(group) | {"targets": list(map(_target, paths))}
            for number, (group, paths) in enumerate(targets.items())
        }
        # The package refuses keys that it does not know in a group, but not beside the groups.
        suffixes = {name: group.pop(SUFFIXES_KEY) for name, group in config_groups.items()}
        formats = {group["format"] for group in config_groups.values()}
        self.config = {
            "quant_method": "compressed-tensors",
            "version": ".".join(map(str, FIRST_STREAM_RELEASE)),  # It names the 3-bit layout.
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": config_groups,
            "ignore": list(map(_target, float_paths)),
        }
        if any(suffixes.values()):
            self.config[SUFFIXES_KEY] = {name: text for name, text in suffixes.items() if text}
        if any(layer.scheme.prunes_activations for layer in layers):
            weights = next(iter(config_groups.values()))["weights"]
            weights[_UNKNOWN_KEY] = "-a2of4 layers prune their activations"

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        layout = _layout(layer)
        arrays = layout.encode(weight)
        codes = arrays["codes"]
        tensors = {"weight_scale": arrays["scales"]}
        if "zero_points" in arrays:
            tensors["weight_zero_point"] = arrays["zero_points"]
        if layer.scheme.per_tensor:
            tensors = {suffix: tensor.flatten() for suffix, tensor in tensors.items()}

        if layout != BYTES:
            tensors["weight_packed"] = codes
            tensors["weight_shape"] = torch.tensor(weight.shape, device="cpu")
        elif layer.scheme in FP4_FORMATS:
            tensors["weight_packed"] = codes.view(torch.uint8)
        else:
            tensors["weight"] = (
                codes if layer.scheme.is_integer else codes.view(torch.float8_e4m3fn)
            )
        if layer.scheme == NVFP4:
            one = torch.ones(1, dtype=torch.float32, device="cpu")
            tensors["weight_global_scale"] = arrays.get("channel_scales", one).flatten()
        if layer.scheme == MXFP4:
            tensors["weight_scale"] = arrays["scales"].view(torch.uint8)
        return tensors | input_tensors(arrays)

    def transformers_misreading(self, model: SavedModel) -> str | None:
        if any(layer.scheme.prunes_activations for layer in model.layers):
            return "not prune the activations of -a2of4 layers"
        if any(layer.is_embedding for layer in model.layers):
            return "look for a float embedding"
        if reason := model.skipped_layers() or _misreading_of_stacks(model):
            return reason
        cache = model.settings.get("kv_cache_scheme")
        has_scales = any(n.endswith(".k_scale") and "_proj." not in n for n in model.unused_names)
        if isinstance(cache, dict) and not cache.get("dynamic") and not has_scales:
            return "not find the scales of the attention cache"
        return None

    def suit_sentence_transformers(self) -> None:
        """Transformers decodes in a hook unless told to do so at once, which needs one group."""
        if len(self.config["config_groups"]) == 1:
            self.config["dequantize"] = True

    def bar_vllm(self, key: str) -> None:
        """Adds a group with no weights and no layers."""
        self.config["config_groups"][key] = {"targets": ["re:$"]}

    def adopt(self, settings: dict[str, Any], groups: dict[str, Any]) -> None:
        if (settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")) in (
            "static",
            "FP8",
        ):
            settings["kv_cache_scheme"] = _STATIC_FP8_CACHE
        attention = [name for name, group in groups.items() if _targets_attention(group)]
        settings["config_groups"] = settings["config_groups"] | {
            f"attention_{number}": groups.pop(name) for number, name in enumerate(attention)
        }


def suffix_of(scheme: Scheme) -> str | None:
    meaning = (scheme.sparsity, scheme.has_squared_relu)
    return next((suffix for suffix in SUFFIXES if SUFFIXES[suffix] == meaning), None)


def irregularity(layer: SavedLayer) -> str | None:
    """What this layer has that the package refuses, and that another format may hold."""
    if layer.outline.has_group_index:
        return "act-order (a group_index)"
    if layer.has_multiplier:
        return "a global scale that multiplies"
    weight_group_size = 0 if layer.scheme.block_rows else layer.scheme.group_size
    for size in (weight_group_size, layer.scheme.activation_group_size):
        if size and layer.outline.k % size:
            return f"a group size that does not divide K, got {size} and {layer.outline.k}"
    return None


def _misreading_of_stacks(model: SavedModel) -> str | None:
    """Transformers dequantises experts as it stacks them, all by the settings of one group."""
    is_fp8 = all(layer.scheme.has_fp8_weights for layer in model.experts or model.layers)
    if is_fp8 or not model.stacks_experts:
        return None
    schemes = {layer.outline.scheme for layer in model.experts}
    if NVFP4 in schemes:
        return "skip the global scales of nvfp4 experts"
    if len(schemes) > 1:
        return "give all experts one scheme"
    return "take float experts for packed ones" if model.has_float_experts else None


def _targets_attention(group: Any) -> bool:
    targets = group.get("targets") if isinstance(group, Mapping) else None
    return bool(targets) and all(_ATTENTION_TARGET.search(str(each)) for each in targets or ())


def _target(path: str) -> str:
    return f"re:{as_pattern(path)}" if ANY in path else path


def _layout(layer: SavedLayer) -> Layout:
    return Layout("words") if _format(layer) == "pack-quantized" else BYTES


def _format(layer: SavedLayer) -> str:
    """The format that the package would choose."""
    if layer.scheme in FP4_FORMATS:
        return FP4_FORMATS[layer.scheme]
    inputs = _activations(layer).get("input_activations")
    element = None if inputs is None else (inputs.get("type", "int"), inputs.get("num_bits", 8))
    if not layer.scheme.is_integer:
        return "float-quantized" if element == ("float", 8) else "naive-quantized"
    if layer.is_unpacked:
        return "int-quantized"
    return "int-quantized" if element == ("int", 8) and layer.scheme.bits == 8 else "pack-quantized"


def _group(layer: SavedLayer) -> dict[str, Any]:
    weights: dict[str, Any] = {
        "num_bits": layer.scheme.bits,
        "type": "int" if layer.scheme.is_integer else "float",
        "symmetric": not layer.scheme.has_zero_points,
        "dynamic": False,
        "strategy": "tensor" if layer.scheme.per_tensor else "channel",
    }
    if layer.scheme.block_rows:
        weights |= {
            "strategy": "block",
            "block_structure": [layer.scheme.block_rows, layer.scheme.group_size],
        }
    elif layer.scheme.group_size:
        weights |= {"strategy": "group", "group_size": layer.scheme.group_size}
    if layer.scheme == NVFP4:
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    if layer.scheme == MXFP4:
        weights |= {"scale_dtype": "torch.uint8"}
    return {"format": _format(layer), "weights": weights, **_activations(layer)}


def _activations(layer: SavedLayer) -> dict[str, Any]:
    settings = {f"{side}_activations": kept["settings"] for side, kept in layer.unapplied.items()}
    if layer.scheme.quantizes_activations:
        settings["input_activations"] = input_settings(layer.scheme)
    return settings
