"""Checkpoints of the method "mxfp8": FP8 codes, with a power-of-two scale for each 32."""

from typing import ClassVar

from needlefish._files.settings import Settings
from needlefish._formats.common.activations import take_inputs
from needlefish._formats.common.float_codes import MXFP8, MXFP8_INPUTS, first_present, take_mxfp8
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.stored import StoredLayer


class Mxfp8(Format):
    name = "mxfp8"
    layout_keys = ("activation_scheme", "weight_block_size", "ignored_layers")
    parts: ClassVar = {
        "weight": Part("codes", row_axis=0, counts_rows=True),
        "weight_scale_inv": Part("scales", row_axis=0),
        "weight_scale": Part("scales", row_axis=0),
    }

    def __init__(self, settings: Settings) -> None:
        settings.word("activation_scheme", allowed=("dynamic",), default=None)
        if settings.block("weight_block_size") not in (None, (1, MXFP8.group_size)):
            settings.refuse("weight_block_size", f"[1, {MXFP8.group_size}]")
        if settings.get("moe_quant_algo"):
            settings.refuse("moe_quant_algo", "absent, since only MXFP8 layers are read")
        self._inputs = Settings(MXFP8_INPUTS, settings.place)

    def take(self, layer: StoredLayer) -> None:
        take_mxfp8(layer, first_present(layer, "weight_scale_inv", "weight_scale"))
        take_inputs(layer, self._inputs)
