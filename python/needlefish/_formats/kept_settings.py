"""The quantisation settings that pass from a loaded checkpoint to a saved one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from needlefish._files.settings import Settings
from needlefish._formats.common.vllm_reading import REASON_KEY
from needlefish._formats.common.writer import SavedLayer, with_any_expert

# Our own key. It holds what the saved format has no words for, and lists the tensors of that.
UNAPPLIED_KEY = "needlefish_unapplied"

# Our own too. By path, it has the type of scales that are stored in float32 for other loaders.
SCALE_TYPES_KEY = "needlefish_scale_types"

# These say which layers are quantised and how they are stored, so each save states them anew.
_LAYOUT_KEYS = {
    *("quant_method", "method", "version", "format", "checkpoint_format", "backend"),
    *("bits", "w_bit", "wbits", "group_size", "q_group_size", "sym", "zero_point"),
    *("desc_act", "static_groups", "dynamic", "lm_head", "pack_dtype", "is_marlin_format"),
    *("model_file_base_name", "block_name_to_quantize", "modules_in_block_to_quantize"),
    *("ignore", "ignored_layers", "modules_to_not_convert", "modules_to_convert"),
    *("fmt", "activation_scheme", "weight_block_size", "weight_scale_semantics"),
    *("weight_scale_method", "extra_config", "activation", "packing_format"),
    *("config_groups", "quantization_status", "sparsity_config", "quantization_config"),
    *("producer", "quantization", "quant_algo"),
    *("needlefish_scheme_suffixes", SCALE_TYPES_KEY, REASON_KEY, UNAPPLIED_KEY),
}
_ATTENTION_TARGET = re.compile(r"(attention|attn)\$?$", re.IGNORECASE)
# What "static" means as the kv_cache_scheme of the method fp8.
_STATIC_FP8_CACHE = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "dynamic": False,
    "symmetric": True,
}


def listed_tensors(settings: Settings | None) -> set[str]:
    """The names that an earlier save marked as unapplied, with ANY for each expert's number."""
    unapplied = settings.section(UNAPPLIED_KEY) if settings else None
    return set(unapplied.texts("tensors")) if unapplied else set()


def narrow_scale_types(settings: Settings | None) -> dict[str, torch.dtype]:
    types = settings.section(SCALE_TYPES_KEY) if settings else None
    if types is None:
        return {}
    allowed = {"float16": torch.float16, "bfloat16": torch.bfloat16}
    return {
        path: allowed[name]
        for path in types.values
        if (name := types.word(path, allowed=allowed, default=None))
    }


def saved_settings(
    written: Mapping[str, Any],
    loaded: Mapping[str, Any],
    layers: Sequence[SavedLayer],
    unapplied_names: Iterable[str],
) -> dict[str, Any]:
    """Adds to a writer's settings what it does not know of.

    Args:
        written: The writer's.
        loaded: Those of the checkpoint that the model came from.
        layers: All that are saved.
        unapplied_names: Of the kept tensors that lie in a layer and are no part of it.
    """
    if isinstance(nested := loaded.get("quantization_config"), Mapping):
        loaded = {**loaded, **nested}  # As the earliest compressed-tensors files have it.
    others = {
        key: value
        for key, value in loaded.items()
        if key not in _LAYOUT_KEYS and not key.startswith("act_")
    }
    unapplied = _section(loaded, UNAPPLIED_KEY)
    if "meta" in others and any(layer.facts.bits == 3 for layer in layers):
        unapplied["meta"] = others.pop("meta")  # The writer that it names implies a 3-bit layout.
    settings = {**written, **{key: others[key] for key in others if key not in written}}

    groups = _section(unapplied, "config_groups") | _groups_without_codes(loaded)
    is_compressed_tensors = settings["quant_method"] == "compressed-tensors"
    if is_compressed_tensors:
        if settings.get("kv_cache_scheme") == "static":
            settings["kv_cache_scheme"] = _STATIC_FP8_CACHE
        attention = [name for name, group in groups.items() if _targets_attention(group)]
        settings["config_groups"] = settings["config_groups"] | {
            f"attention_{number}": groups.pop(name) for number, name in enumerate(attention)
        }
    activations = _section(unapplied, "activations")
    names = set(unapplied_names)
    for layer in () if is_compressed_tensors else layers:
        for side, kept in layer.unapplied.items():
            sides = _section(activations, layer.path)
            activations[layer.path] = sides | {f"{side}_activations": kept["settings"]}
            names.update(f"{layer.path}.{suffix}" for suffix in kept["tensors"])
    unapplied |= {
        "config_groups": groups,
        "sparsity_config": _unstructured_sparsity(loaded) or unapplied.get("sparsity_config"),
        "activations": activations,
        "tensors": sorted(set(map(with_any_expert, names))),
    }
    if unapplied := {key: value for key, value in unapplied.items() if value}:
        settings[UNAPPLIED_KEY] = unapplied
    if wide := [layer for layer in layers if layer.has_wide_scales]:
        settings[SCALE_TYPES_KEY] = {
            layer.path: str(layer.outline.scale_type).removeprefix("torch.") for layer in wide
        }
    return settings


def _section(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = values.get(key)
    return dict(section) if isinstance(section, Mapping) else {}


def _groups_without_codes(loaded: Mapping[str, Any]) -> dict[str, Any]:
    """The groups of compressed-tensors that no quantised layer stands for."""
    return {
        name: group
        for name, group in _section(loaded, "config_groups").items()
        if isinstance(group, Mapping)
        and name != REASON_KEY
        and (not group.get("weights") or (group.get("format") or loaded.get("format")) == "dense")
    }


def _targets_attention(group: Any) -> bool:
    targets = group.get("targets") if isinstance(group, Mapping) else None
    return bool(targets) and all(_ATTENTION_TARGET.search(str(each)) for each in targets or ())


def _unstructured_sparsity(loaded: Mapping[str, Any]) -> dict[str, Any] | None:
    """A 2:4 pattern is saved with each layer's scheme instead."""
    sparsity = _section(loaded, "sparsity_config")
    is_dense = sparsity.get("format", "dense") == "dense"
    return sparsity if is_dense and sparsity.get("sparsity_structure") != "2:4" else None
