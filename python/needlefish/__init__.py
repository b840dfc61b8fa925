"""Low-bit linear layers for PyTorch, on NVIDIA GPUs and CPUs."""

import typing as _typing

from needlefish import _pickled
from needlefish._core.activations import QuantizedActivations
from needlefish._core.experts import Experts, grouped_linear
from needlefish._core.invariance import is_batch_invariant, set_batch_invariant
from needlefish._core.linear import linear, quantize_activations
from needlefish._core.module import Linear
from needlefish._core.packed_weight import PackedWeight, pack
from needlefish._core.quantized_weight import QuantizedWeight, quantize
from needlefish._decoding import optimize
from needlefish._fusion import fuse, not_fused
from needlefish._loading import from_pretrained, gguf_tokenizer
from needlefish._lowering import lower, not_lowered
from needlefish._models.convert import quantize_
from needlefish._models.embeddings import quantize_embeddings_
from needlefish._models.squared_relu import dropped_activations
from needlefish._saving import save_pretrained

__all__ = [
    "Experts",
    "Linear",
    "PackedWeight",
    "QuantizationConfig",
    "QuantizedActivations",
    "QuantizedWeight",
    "dropped_activations",
    "from_pretrained",
    "fuse",
    "gguf_tokenizer",
    "grouped_linear",
    "is_batch_invariant",
    "linear",
    "lower",
    "not_fused",
    "not_lowered",
    "optimize",
    "pack",
    "quantize",
    "quantize_",
    "quantize_activations",
    "quantize_embeddings_",
    "save_pretrained",
    "set_batch_invariant",
]

_pickled.register()

if _typing.TYPE_CHECKING:
    from needlefish._loading.quantization_config import QuantizationConfig

    __version__: str
else:

    def __getattr__(name: str) -> object:
        """These wait until asked for: one imports Transformers, and one searches the packages."""
        if name == "QuantizationConfig":
            from needlefish._loading.quantization_config import QuantizationConfig

            return QuantizationConfig
        if name != "__version__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib.metadata import version

        return version(__name__)
