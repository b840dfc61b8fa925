"""How a checkpoint quantises a layer's activations, in compressed-tensors' words."""

from typing import Any

import torch

from needlefish._core.scheme import describe_scheme
from needlefish._files.settings import Settings
from needlefish._files.tensors import FLOAT_TYPES
from needlefish._formats.common.stored import LayerTensors, StoredLayer, Unapplied
from needlefish._formats.common.writer import SavedLayer

STATIC_TYPES = (*FLOAT_TYPES, "I8", "U8", "I32", "F8_E4M3")

_ELEMENTS = {("int", 4): "4", ("int", 8): "8", ("float", 8): "fp8"}
_STRATEGIES = ("tensor", "token", "group", "tensor_group", "channel", "block", "attn_head")


def take_inputs(layer: LayerTensors, stored: StoredLayer, settings: Settings) -> None:
    """Gives `stored`, whose scheme leaves x float so far, the activations of `settings`."""
    scheme = _scheme_for(stored, settings)
    if scheme is None:
        _take_unapplied(layer, stored, "input", settings)
        stored.notes.append(
            f"no scheme quantises activations as the checkpoint does ({_summary(settings)}, "
            f"against {stored.outline.scheme} weights), so they stay float, which is more exact"
        )
        return
    stored.outline = stored.outline._replace(scheme=scheme)
    facts = describe_scheme("read", scheme)
    if facts.has_input_scale:
        stored.arrays["input_scale"] = layer.take("input_scale", FLOAT_TYPES, (1,), ())
    else:
        layer.untaken.pop("input_scale", None)  # Left from calibration, and computed on each call.
        if _strategy(settings) == "tensor":
            stored.notes.append(
                "the checkpoint gives all of a batch's activations one scale, but each token will "
                "have its own, which is more exact"
            )
    if facts.has_input_zero_point:
        stored.arrays["input_zero_point"] = layer.take("input_zero_point", ["I8"], (1,), ())
    elif "input_zero_point" in layer.untaken:
        stored.zeros.append(layer.take("input_zero_point", STATIC_TYPES))


def take_outputs(layer: LayerTensors, stored: StoredLayer, settings: Settings) -> None:
    _take_unapplied(layer, stored, "output", settings)
    stored.notes.append(
        "the checkpoint quantises the layer's outputs, but they stay float, which is more exact"
    )


def _take_unapplied(
    layer: LayerTensors, stored: StoredLayer, side: str, settings: Settings
) -> None:
    needed = []
    if settings.get("dynamic") == "local":
        needed = ["global_scale"]
    elif not settings.flag("dynamic", default=False):
        needed = ["scale"] if settings.flag("symmetric", default=True) else ["scale", "zero_point"]
    tensors = {}
    for name in ("scale", "zero_point", "global_scale"):
        suffix = f"{side}_{name}"
        if name in needed or (name != "zero_point" and suffix in layer.untaken):
            tensors[suffix] = layer.take(suffix, STATIC_TYPES)
        elif suffix in layer.untaken:
            stored.zeros.append(layer.take(suffix, STATIC_TYPES))
    stored.unapplied[side] = Unapplied(settings=dict(settings.values), tensors=tensors)


def input_settings(layer: SavedLayer) -> dict[str, Any]:
    """For a layer whose scheme quantises activations."""
    facts = layer.facts
    settings = {
        "num_bits": facts.activation_bits,
        "type": "int" if facts.has_integer_activations else "float",
        "symmetric": not facts.has_activation_zero_points,
        "dynamic": not layer.is_static,
        "strategy": "tensor" if layer.is_static else "token",
    }
    if facts.activation_group_size:
        settings |= {"strategy": "group", "group_size": facts.activation_group_size}
    return settings


def input_tensors(arrays: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Of a weight's encoded arrays. Writers give the scale the type of the weight's scales."""
    tensors = {role: array.flatten() for role, array in arrays.items() if role.startswith("input")}
    if (scale := tensors.get("input_scale")) is not None:
        narrow = scale.to(arrays["scales"].dtype)
        tensors["input_scale"] = narrow if narrow.float() == scale else scale
    return tensors


def _scheme_for(stored: StoredLayer, settings: Settings) -> str | None:
    """None if ours would round activations more coarsely, or have no use for a stored scale."""
    element, strategy = _ELEMENTS.get(_element(settings)), _strategy(settings)
    weights = stored.outline.scheme
    if element is None or "a16" not in weights or settings.get("dynamic") == "local":
        return None
    dynamic = settings.flag("dynamic", default=False)
    if strategy == "tensor" or (strategy == "token" and dynamic):
        options = "" if dynamic else "-as"
    elif strategy == "group" and dynamic and not stored.outline.has_group_index:
        options = f"-ag{settings.group_size('group_size')}"
    else:
        return None
    if not settings.flag("symmetric", default=True):
        options += "-azp"
    scheme = weights.replace("a16", f"a{element}") + options
    try:
        describe_scheme("read", scheme)
    except ValueError:
        return None
    return scheme


def _element(settings: Settings) -> tuple[str, int]:
    return (
        settings.word("type", allowed=("int", "float"), default="int"),
        settings.bits("num_bits", allowed=(2, 3, 4, 5, 6, 7, 8, 16), default=8),
    )


def _strategy(settings: Settings) -> str:
    group_size = settings.group_size("group_size")
    implied = "tensor" if group_size is None else "group" if group_size else "channel"
    return settings.word("strategy", allowed=_STRATEGIES, default=implied)


def _summary(settings: Settings) -> str:
    """Such as "dynamic float8 by group of 64"."""
    kind, bits = _element(settings)
    words = ["dynamic" if settings.get("dynamic") else "static", f"{kind}{bits}"]
    if not settings.flag("symmetric", default=True):
        words.insert(1, "asymmetric")
    size = settings.group_size("group_size")
    return f"{' '.join(words)} by {_strategy(settings)}{f' of {size}' if size else ''}"
