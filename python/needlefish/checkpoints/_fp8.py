"""Checkpoints of the method "fp8"."""

from collections.abc import Sequence
from typing import Any

import torch

from needlefish._quantized_weight import QuantizedWeight
from needlefish.checkpoints._activations import input_tensors, take_inputs
from needlefish.checkpoints._errors import located
from needlefish.checkpoints._settings import Settings
from needlefish.checkpoints._stored import (
    LayerTensors,
    Layout,
    Outline,
    StoredLayer,
    encode,
    with_squeezed,
)
from needlefish.checkpoints._tensors import FLOAT_TYPES
from needlefish.checkpoints._writer import ANY, SavedLayer, require_one_scheme


class Fp8Reader:
    method = "fp8"

    def __init__(self, settings: Settings) -> None:
        settings.word("fmt", allowed=("e4m3",), default=None)
        self._block = settings.block("weight_block_size")
        kind = settings.word("activation_scheme", allowed=("dynamic", "static"), default="dynamic")
        self._static = kind == "static"
        scale_format = settings.word("scale_fmt", allowed=("float", "ue8m0"), default=None)
        self._powers_of_two = scale_format == "ue8m0"
        self._scale_types = [*FLOAT_TYPES, "F8_E8M0", *(["U8"] if self._powers_of_two else [])]

        inputs: dict[str, Any] = {"num_bits": 8, "type": "float", "symmetric": True}
        inputs |= {"dynamic": not self._static, "strategy": "tensor" if self._static else "token"}
        if self._block and not self._static:
            inputs |= {"strategy": "group", "group_size": self._block[1]}
        self._inputs = Settings(inputs, settings.place)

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
        stored = StoredLayer("fp8", layout, outline, arrays)
        self._take_inputs(layer, stored)
        return stored

    def _take_inputs(self, layer: LayerTensors, stored: StoredLayer) -> None:
        if self._static and "input_scale" not in layer.untaken:
            if "activation_scale" in layer.untaken:  # As Transformers names it.
                layer.untaken["input_scale"] = layer.untaken.pop("activation_scale")
        elif not self._static and "input_scale" in layer.untaken:
            raise ValueError(f"{layer.peek('input_scale')}: needs a static activation_scheme")
        take_inputs(layer, stored, self._inputs)
        if self._powers_of_two and not self._static and not stored.unapplied:
            stored.notes.append(
                "the checkpoint's scale_fmt asks for powers of two, but the activations' scales "
                "will not be rounded to them"
            )


class Fp8Writer:
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        first = layers[0]
        facts = first.facts
        by_tensor = facts.per_tensor and not facts.activation_group_size
        by_block = facts.block_rows and (
            first.is_static or facts.activation_group_size == first.group_size
        )
        if facts.is_integer or not facts.has_fp8_activations or not (by_tensor or by_block):
            raise ValueError(
                f"{first.path}: fp8 holds wfp8afp8 with -t, -t-as, -b<rows>x128-ag128 or "
                f"-b<rows>x<columns>-as, got {first.outline.scheme}"
            )
        require_one_scheme("fp8", layers)
        for layer in layers:
            with located(layer.path):
                if layer.outline.has_group_index:
                    raise ValueError("fp8 holds no act-order, got a group_index")
                layer.outline.stored_shapes(Layout("bytes"))
        self.config = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if first.is_static else "dynamic",
            "weight_block_size": [facts.block_rows, first.group_size] if by_block else None,
            "ignored_layers": [path for path in float_paths if ANY not in path],
        }

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        arrays = encode(weight, "bytes")
        tensors = {suffix: tensor.reshape(()) for suffix, tensor in input_tensors(arrays).items()}
        tensors["weight"] = arrays["codes"].view(torch.float8_e4m3fn)
        if layer.facts.per_tensor:
            return tensors | {"weight_scale": arrays["scales"].reshape(())}
        return tensors | {"weight_scale_inv": arrays["scales"]}
