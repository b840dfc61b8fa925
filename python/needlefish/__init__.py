"""Low-bit linear layers for PyTorch, on NVIDIA GPUs and CPUs."""

from needlefish._activations import QuantizedActivations
from needlefish._convert import quantize_
from needlefish._lowering import lower, not_lowered
from needlefish._module import Linear
from needlefish._packed_weight import PackedWeight, linear, pack, quantize_activations
from needlefish._quantized_weight import QuantizedWeight, quantize
from needlefish._squared_relu import dropped_activations
from needlefish.checkpoints import from_pretrained, save_pretrained

__all__ = [
    "Linear",
    "PackedWeight",
    "QuantizedActivations",
    "QuantizedWeight",
    "dropped_activations",
    "from_pretrained",
    "linear",
    "lower",
    "not_lowered",
    "pack",
    "quantize",
    "quantize_",
    "quantize_activations",
    "save_pretrained",
]
