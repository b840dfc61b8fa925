"""Low-bit linear layers for PyTorch, on NVIDIA GPUs and CPUs."""

import typing as _typing

from needlefish._activations import QuantizedActivations
from needlefish._convert import quantize_
from needlefish._experts import Experts, grouped_linear
from needlefish._fusion import fuse, not_fused
from needlefish._invariance import is_batch_invariant, set_batch_invariant
from needlefish._lowering import lower, not_lowered
from needlefish._module import Linear
from needlefish._packed_weight import PackedWeight, linear, pack, quantize_activations
from needlefish._quantized_weight import QuantizedWeight, quantize
from needlefish._squared_relu import dropped_activations
from needlefish.checkpoints import from_pretrained, save_pretrained

__all__ = [
    "Experts",
    "Linear",
    "PackedWeight",
    "QuantizedActivations",
    "QuantizedWeight",
    "dropped_activations",
    "from_pretrained",
    "fuse",
    "grouped_linear",
    "is_batch_invariant",
    "linear",
    "lower",
    "not_fused",
    "not_lowered",
    "pack",
    "quantize",
    "quantize_",
    "quantize_activations",
    "save_pretrained",
    "set_batch_invariant",
]

if _typing.TYPE_CHECKING:
    __version__: str
else:

    def __getattr__(name: str) -> str:
        """Reads the version only when asked, since that searches the installed packages."""
        if name != "__version__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib.metadata import version

        return version(__name__)
