"""Checkpoints of the method "mxfp4", which is gpt-oss's: fused experts, as blocks and scales."""

from collections.abc import Sequence

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._files.settings import Settings
from needlefish._formats.common.stored import LayerTensors, Layout, Outline, StoredLayer, encode
from needlefish._formats.common.writer import ANY, SavedLayer

SCHEME = "mxfp4"

_BLOCK = 32  # Codes, in 16 bytes.


class Mxfp4Reader:
    method = "mxfp4"

    def __init__(self, settings: Settings) -> None:
        """The method has no settings that the tensors do not tell."""

    def read_layer(self, layer: LayerTensors) -> StoredLayer:
        if layer.k % _BLOCK:
            raise ValueError(f"{layer}: mxfp4 needs K in {_BLOCK}s, got {layer.k}")
        blocks = (layer.n, layer.k // _BLOCK)
        arrays = {
            "codes": layer.take("blocks", ["U8"], (*blocks, _BLOCK // 2)),
            "scales": layer.take("scales", ["U8", "F8_E8M0"], blocks),
        }
        outline = Outline(SCHEME, layer.n, layer.k, torch.float8_e8m0fnu)
        return StoredLayer("mxfp4", Layout("bytes"), outline, arrays)


class Mxfp4Writer:
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        for layer in layers:
            if ANY not in layer.path:
                raise ValueError(f"{layer.path}: mxfp4 holds only experts, got a linear layer")
            scheme, _, k, _, act_order, has_channel_scales = layer.outline
            if scheme != SCHEME or k % _BLOCK or act_order or has_channel_scales:
                raise ValueError(
                    f"{layer.path}: mxfp4 holds {SCHEME} with K in {_BLOCK}s, no act-order and no "
                    f"channel scales, got {scheme} with K = {k}"
                )
        left = [path for path in float_paths if ANY not in path]
        self.config = {"quant_method": "mxfp4", "modules_to_not_convert": left}

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        arrays = encode(weight, "bytes")
        blocks = arrays["codes"].view(torch.uint8).unflatten(1, (-1, _BLOCK // 2))
        return {"blocks": blocks, "scales": arrays["scales"].view(torch.uint8)}
