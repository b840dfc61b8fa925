"""Checkpoints of the method "fp8". They are saved as compressed-tensors."""

from typing import Any

from needlefish.checkpoints._settings import Settings
from needlefish.checkpoints._stored import (
    Activations,
    LayerTensors,
    Layout,
    Outline,
    StoredLayer,
    with_squeezed,
)
from needlefish.checkpoints._tensors import FLOAT_TYPES


class Fp8Reader:
    method = "fp8"

    def __init__(self, settings: Settings) -> None:
        settings.word("fmt", allowed=("e4m3",), default=None)
        self._block = settings.block("weight_block_size")
        kind = settings.word("activation_scheme", allowed=("dynamic", "static"), default="dynamic")
        self._static = kind == "static"
        self._scale_types = [*FLOAT_TYPES, "F8_E8M0"]
        if settings.word("scale_fmt", allowed=("float", "ue8m0"), default=None) == "ue8m0":
            self._scale_types.append("U8")

    def read_layer(self, layer: LayerTensors) -> StoredLayer:
        # Both names are of multipliers.
        names = ["weight_scale_inv", "weight_scale"][:: 1 if self._block else -1]
        suffix = next((name for name in names if name in layer.untaken), names[0])
        if self._block:
            scheme = "wfp8a16-b{}x{}".format(*self._block)
        else:
            scheme = "wfp8a16" if layer.peek(suffix).shape == (layer.n, 1) else "wfp8a16-t"
        layout = Layout("bytes")
        outline = Outline(scheme, layer.n, layer.k, layer.scale_type(suffix))
        codes, scales, _ = layer.stored_shapes(layout, outline)
        arrays = {
            "codes": layer.take("weight", ["F8_E4M3"], codes),
            "scales": layer.take(suffix, self._scale_types, *with_squeezed(scales)),
        }
        return StoredLayer("fp8", layout, outline, arrays, self._take_activations(layer))

    def _take_activations(self, layer: LayerTensors) -> Activations:
        inputs: dict[str, Any] = {"num_bits": 8, "type": "float", "symmetric": True}
        tensors = {}
        if self._static:
            inputs |= {"dynamic": False, "strategy": "tensor"}
            suffix = "activation_scale" if "activation_scale" in layer.untaken else "input_scale"
            tensors["input_scale"] = layer.take(suffix, FLOAT_TYPES, (1,), ())
        elif self._block:
            inputs |= {"dynamic": True, "strategy": "group", "group_size": self._block[1]}
        else:
            inputs |= {"dynamic": True, "strategy": "token"}
        return Activations({"input_activations": inputs}, tensors)
