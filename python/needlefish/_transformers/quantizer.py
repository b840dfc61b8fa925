"""The hooks through which Transformers lets a quantiser take part in loading."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

__all__ = [
    "Deferred",
    "QuantizationConfigMixin",
    "Quantizer",
    "register_quantization_config",
    "register_quantizer",
    "remove_quantizer",
]


class Deferred:
    """A state dict's tensor that is made when Transformers reaches it, as `entry[...].to(...)`."""

    def __init__(self, make: Callable[[Any, torch.dtype], torch.Tensor]) -> None:
        self._make = make

    def __getitem__(self, index: object) -> "Deferred":
        return self

    def to(self, device: Any, dtype: torch.dtype) -> torch.Tensor:
        return self._make(device, dtype)


class Quantizer(HfQuantizer):
    """A quantiser for a state dict whose tensors arrive as the model will hold them."""

    def prepare(self, model: Any) -> Collection[str]:
        """Changes the model while it has no data. Returns the keys that must not be tied."""
        raise NotImplementedError

    def finish(self, model: Any) -> None:
        raise NotImplementedError

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        keys = set(self.prepare(model))
        self._untied = [a for a, b in model.all_tied_weights_keys.items() if {a, b} & keys]
        for key in self._untied:
            del model.all_tied_weights_keys[key]
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self.finish(model)
        for module in model.modules():
            if hasattr(module, "config") and hasattr(module.config, "quantization_config"):
                del module.config.quantization_config
        if self._untied:  # A later tie_weights() must not replace the head.
            model.config.tie_word_embeddings = False
        return model


def remove_quantizer(model: Any) -> None:
    """Makes a plain float model of it, that is still saved under the names that it came with."""
    conversions = model._weight_conversions
    model.hf_quantizer.remove_quantization_config(model)
    model._weight_conversions = conversions
