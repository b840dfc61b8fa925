"""Checkpoints of the method "mxfp4", which is gpt-oss's: fused experts, as blocks and scales."""

from collections.abc import Sequence
from typing import ClassVar

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import MXFP4
from needlefish._files.settings import Settings
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.layout import BYTES
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.common.writer import ANY, SavedLayer, SavedModel, Writer

_BLOCK = MXFP4.group_size  # A block has this many codes, two to a byte.


class Mxfp4Writer(Writer):
    fuses_experts = True

    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        for layer in layers:
            if ANY not in layer.path:
                raise ValueError(f"{layer.path}: mxfp4 holds only experts, got a linear layer")
            scheme, _, k, _, act_order, has_channel_scales = layer.outline
            if scheme != MXFP4 or k % _BLOCK or act_order or has_channel_scales:
                raise ValueError(
                    f"{layer.path}: mxfp4 holds {MXFP4} with K in {_BLOCK}s, no act-order and no "
                    f"channel scales, got {scheme} with K = {k}"
                )
        left = [path for path in float_paths if ANY not in path]
        self.config = {"quant_method": "mxfp4", "modules_to_not_convert": left}

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        arrays = BYTES.encode(weight)
        blocks = arrays["codes"].view(torch.uint8).unflatten(1, (-1, _BLOCK // 2))
        return {"blocks": blocks, "scales": arrays["scales"].view(torch.uint8)}

    def transformers_misreading(self, model: SavedModel) -> str | None:
        return None if model.model_type == "gpt_oss" else "take these mxfp4 experts for gpt-oss's"


class Mxfp4(Format):
    name = "mxfp4"
    layout_keys = ("modules_to_not_convert",)
    parts: ClassVar = {
        "blocks": Part("codes", row_axis=0, counts_rows=True),
        "scales": Part("scales", row_axis=0, counts_rows=True),
    }
    writer = Mxfp4Writer

    def __init__(self, settings: Settings) -> None:
        """The method has no settings that the tensors do not tell."""

    def take(self, layer: StoredLayer) -> None:
        if layer.k % _BLOCK:
            raise ValueError(f"{layer}: mxfp4 needs K in {_BLOCK}s, got {layer.k}")
        layer.scheme, layer.scale_type, layer.decoder = MXFP4, torch.float8_e8m0fnu, BYTES.decode
        blocks = (layer.n, layer.k // _BLOCK)
        layer.arrays = {
            "codes": layer.take("blocks", ["U8"], (*blocks, _BLOCK // 2)),
            "scales": layer.take("scales", ["U8", "F8_E8M0"], blocks),
        }
