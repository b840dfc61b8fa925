"""QQQ checkpoints: 4-bit weights in its kernel's order, for 8-bit activations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import INTEGERS, Scheme
from needlefish._files.settings import Settings
from needlefish._formats.common.dynamic import DynamicRules
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.layout import Layout
from needlefish._formats.common.stored import Outline, StoredLayer
from needlefish._formats.common.writer import SavedLayer, Writer, require_one_scheme

_GROUP_SIZE = 128
GROUPED_SCHEME = Scheme(INTEGERS[4], "int8", _GROUP_SIZE)
_LAYOUT = Layout("qqq")


class QqqWriter(Writer):
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        for layer in layers:
            _LAYOUT.shapes(layer.path, _as_stored(layer.outline))
        require_one_scheme("QQQ", layers)
        self.config = {
            "quant_method": "qqq",
            "wbits": 4,
            "group_size": layers[0].scheme.group_size or -1,
        }

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        if not _has_groups(layer.outline):
            arrays = _LAYOUT.encode(replace(weight, scales=weight.scales.float()))
            no_groups = torch.empty(0, dtype=torch.float16, device="cpu")
            return {"B": arrays["codes"], "s_channel": arrays["scales"], "s_group": no_groups}
        arrays = _LAYOUT.encode(_in_two_levels(weight))
        return {
            "B": arrays["codes"],
            "s_channel": arrays["channel_scales"],
            "s_group": arrays["scales"],
        }


class Qqq(Format):
    name = "qqq"
    layout_keys = ("wbits", "bits", "group_size", "sym", "desc_act", "dynamic")
    parts: ClassVar = {
        "B": Part("codes"),
        "s_group": Part("scales"),
        "s_channel": Part("channel_scales"),
    }
    writer = QqqWriter
    is_served = False

    def __init__(self, settings: Settings) -> None:
        self._schemes = DynamicRules(settings, _parse_scheme)

    def take(self, layer: StoredLayer) -> None:
        layer.scheme, layer.decoder = self._schemes.rule_for(layer), _LAYOUT.decode
        outline = _as_stored(layer.outline)
        layer.scale_type, layer.has_channel_scales = outline.scale_type, outline.has_channel_scales
        codes, scales, _ = _LAYOUT.shapes(layer, outline)
        layer.arrays["codes"] = layer.take("B", ["I32"], codes)
        channels = layer.take("s_channel", ["F32"], (1, layer.n))
        if _has_groups(outline):
            layer.arrays["scales"] = layer.take("s_group", ["F16"], scales)
            layer.arrays["channel_scales"] = channels
        else:
            layer.arrays["scales"] = channels
            if "s_group" in layer.untaken:
                layer.take("s_group", ["F16", "F32"], (0,))

    def shapes_of(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(columns // 2, 16 * rows)]


def _parse_scheme(settings: Settings) -> Scheme:
    settings.bits("wbits", "bits", allowed=(4,))
    if not settings.flag("sym", default=True):
        settings.refuse("sym", "true, since QQQ stores no zero points")
    if settings.flag("desc_act", default=False):
        settings.refuse("desc_act", "false, since QQQ stores no order of groups")
    group_size = settings.group_size("group_size")
    if group_size not in (0, _GROUP_SIZE):
        settings.refuse("group_size", f"-1 or {_GROUP_SIZE}")
    return replace(GROUPED_SCHEME, group_size=_GROUP_SIZE if group_size else 0)


def _has_groups(outline: Outline) -> bool:
    return outline.scheme == GROUPED_SCHEME and outline.k > _GROUP_SIZE


def _as_stored(outline: Outline) -> Outline:
    if _has_groups(outline):
        return outline._replace(scale_type=torch.float16, has_channel_scales=True)
    return outline._replace(scale_type=torch.float32)


def _in_two_levels(weight: QuantizedWeight) -> QuantizedWeight:
    """The same values, with float16 group scales that take each code to an int8."""
    scales, channels = weight.scales.double(), weight.channel_scales
    codes = weight.codes.unflatten(1, (-1, _GROUP_SIZE))
    extremes = torch.stack(codes.aminmax(dim=2)).double() - 8
    products = extremes * scales
    # Powers of two move between the two levels exactly.
    _, exponents = torch.frexp(products.abs().amax(dim=(0, 2)) / 127)
    factors = torch.exp2(exponents.float())
    if channels is not None:  # GPTQModel's own products may pass an int8, which its kernel clips.
        fits = (products.round() == products.round().clamp(-128, 127)).all(dim=(0, 2))
        factors[fits] = 1
    scales /= factors[:, None]
    channels = factors if channels is None else channels * factors
    if not torch.equal(scales.half().double(), scales):
        inexact = scales[scales.half().double() != scales][0].item()
        raise ValueError(f"QQQ holds group scales in float16, got one that would be {inexact}")
    return replace(weight, scales=scales.half(), channel_scales=channels)
