"""Low-bit linear layers for PyTorch, on NVIDIA GPUs and CPUs."""

from needlefish._convert import quantize_
from needlefish._module import Linear
from needlefish._packed_weight import PackedWeight, linear, pack
from needlefish._quantized_weight import QuantizedWeight, quantize

__all__ = [
    "Linear",
    "PackedWeight",
    "QuantizedWeight",
    "linear",
    "pack",
    "quantize",
    "quantize_",
]
