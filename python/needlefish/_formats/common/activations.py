"""How a checkpoint quantises a layer's activations, in compressed-tensors' words."""

from dataclasses import replace
from typing import Any

import torch

from needlefish._core.scheme import Activation, Scheme
from needlefish._files.header import FLOAT_TYPES
from needlefish._files.settings import Settings
from needlefish._formats.common.stored import StoredLayer, Unapplied

STATIC_TYPES = (*FLOAT_TYPES, "I8", "U8", "I32", "F8_E4M3")

_ELEMENTS: dict[tuple[str, int], Activation] = {
    ("int", 4): "int4",
    ("int", 8): "int8",
    ("float", 8): "fp8",
}
_STRATEGIES = ("tensor", "token", "group", "tensor_group", "channel", "block", "attn_head")


def take_inputs(layer: StoredLayer, settings: Settings) -> None:
    """Gives `layer`, whose scheme leaves x float so far, the activations of `settings`."""
    scheme = _scheme_for(layer, settings)
    if scheme is None:
        _take_unapplied(layer, "input", settings)
        layer.notes.append(
            f"no scheme quantises activations as the checkpoint does ({_summary(settings)}, "
            f"against {layer.scheme} weights), so they stay float, which is more exact"
        )
        return
    layer.scheme = scheme
    if scheme.has_input_scale:
        layer.arrays["input_scale"] = layer.take("input_scale", FLOAT_TYPES, (1,), ())
    else:
        layer.untaken.pop("input_scale", None)  # Left from calibration, and computed on each call.
        if _strategy(settings) == "tensor":
            layer.notes.append(
                "the checkpoint gives all of a batch's activations one scale, but each token will "
                "have its own, which is more exact"
            )
    if scheme.has_input_zero_point:
        layer.arrays["input_zero_point"] = layer.take("input_zero_point", ["I8"], (1,), ())
    elif "input_zero_point" in layer.untaken:
        layer.zeros.append(layer.take("input_zero_point", STATIC_TYPES))


def take_outputs(layer: StoredLayer, settings: Settings) -> None:
    _take_unapplied(layer, "output", settings)
    layer.notes.append(
        "the checkpoint quantises the layer's outputs, but they stay float, which is more exact"
    )


def _take_unapplied(layer: StoredLayer, side: str, settings: Settings) -> None:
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
            layer.zeros.append(layer.take(suffix, STATIC_TYPES))
    layer.unapplied[side] = Unapplied(settings=dict(settings.values), tensors=tensors)


def input_settings(scheme: Scheme) -> dict[str, Any]:
    """The settings of a scheme that quantises activations."""
    settings = {
        "num_bits": scheme.activation_bits,
        "type": "int" if scheme.has_integer_activations else "float",
        "symmetric": not scheme.has_activation_zero_points,
        "dynamic": not scheme.has_input_scale,
        "strategy": "tensor" if scheme.has_input_scale else "token",
    }
    if scheme.activation_group_size:
        settings |= {"strategy": "group", "group_size": scheme.activation_group_size}
    return settings


def input_tensors(arrays: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Picks x's tensors from a weight's arrays. Its scale gets the type of theirs, if exact."""
    tensors = {role: array.flatten() for role, array in arrays.items() if role.startswith("input")}
    if (scale := tensors.get("input_scale")) is not None:
        narrow = scale.to(arrays["scales"].dtype)
        tensors["input_scale"] = narrow if narrow.float() == scale else scale
    return tensors


def _scheme_for(layer: StoredLayer, settings: Settings) -> Scheme | None:
    """Returns None if ours would round activations more coarsely, or ignore a stored scale."""
    element, strategy = _ELEMENTS.get(_element(settings)), _strategy(settings)
    if element is None or settings.get("dynamic") == "local":
        return None
    dynamic = settings.flag("dynamic", default=False)
    group_size = settings.group_size("group_size") if strategy == "group" else None
    by_group = bool(group_size) and dynamic and not layer.has_group_index
    if not (strategy == "tensor" or (strategy == "token" and dynamic) or by_group):
        return None
    scheme = replace(
        layer.scheme,
        activation=element,
        has_input_scale=not dynamic,
        has_activation_zero_points=not settings.flag("symmetric", default=True),
        activation_group_size=group_size or 0,
    )
    try:
        return scheme.checked()
    except ValueError:
        return None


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
    """Returns words such as "dynamic float8 by group of 64"."""
    kind, bits = _element(settings)
    words = ["dynamic" if settings.get("dynamic") else "static", f"{kind}{bits}"]
    if not settings.flag("symmetric", default=True):
        words.insert(1, "asymmetric")
    size = settings.group_size("group_size")
    return f"{' '.join(words)} by {_strategy(settings)}{f' of {size}' if size else ''}"
