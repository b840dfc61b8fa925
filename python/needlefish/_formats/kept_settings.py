"""The quantisation settings that pass from a loaded checkpoint to a saved one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from needlefish._files.settings import Settings
from needlefish._formats.common.vllm_reading import REASON_KEY
from needlefish._formats.common.writer import SavedLayer, Writer, with_any_expert
from needlefish._formats.registry import FORMATS

# This key of our own holds settings that the saved format cannot state, and names their tensors.
UNAPPLIED_KEY = "needlefish_unapplied"

# This one gives, by path, the true type of scales that are stored in float32 for other loaders.
SCALE_TYPES_KEY = "needlefish_scale_types"

# These keys, like each format's `layout_keys`, say how layers are stored, so no save copies them.
_LAYOUT_KEYS = {
    *("quant_method", "method", "model_file_base_name"),
    *(SCALE_TYPES_KEY, REASON_KEY, UNAPPLIED_KEY),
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
    writer: Writer,
    loaded: Mapping[str, Any],
    layers: Sequence[SavedLayer],
    unapplied_names: Iterable[str],
) -> dict[str, Any]:
    """Adds to a writer's settings what it does not know of.

    Args:
        writer: Its config comes first.
        loaded: The settings of the checkpoint that the model came from.
        layers: All the layers that are saved.
        unapplied_names: The kept tensors that lie in a layer and are no part of it.
    """
    # ModelOpt's own file nests its settings, as the earliest of compressed-tensors do.
    loaded = {
        **loaded,
        **_section(loaded, "quantization"),
        **_section(loaded, "quantization_config"),
    }
    written, stale = writer.config, _LAYOUT_KEYS.union(*(format.layout_keys for format in FORMATS))
    others = {
        key: value
        for key, value in loaded.items()
        if key not in stale and not key.startswith("act_")
    }
    unapplied = _section(loaded, UNAPPLIED_KEY)
    if "meta" in others and any(layer.scheme.bits == 3 for layer in layers):
        unapplied["meta"] = others.pop("meta")  # The writer that it names implies a 3-bit layout.
    settings = {**written, **{key: others[key] for key in others if key not in written}}

    groups = _section(unapplied, "config_groups") | _groups_without_codes(loaded)
    writer.adopt(settings, groups)
    activations = _section(unapplied, "activations")
    names = set(unapplied_names)
    for layer in () if writer.states_unapplied else layers:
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


def _unstructured_sparsity(loaded: Mapping[str, Any]) -> dict[str, Any] | None:
    """A 2:4 pattern is saved with each layer's scheme instead."""
    sparsity = _section(loaded, "sparsity_config")
    is_dense = sparsity.get("format", "dense") == "dense"
    return sparsity if is_dense and sparsity.get("sparsity_structure") != "2:4" else None
