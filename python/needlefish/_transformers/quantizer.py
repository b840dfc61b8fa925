"""The hooks through which Transformers lets a quantiser take part in loading."""

import os
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

__all__ = [
    "Deferred",
    "QuantizationConfigMixin",
    "Quantizer",
    "SelfLoadingConfig",
    "register_quantization_config",
    "register_quantizer",
    "remove_quantizer",
    "skip_initialization",
]

# The Auto classes and pipelines add these arguments for their own bookkeeping.
_BOOKKEEPING = ("_from_auto", "_from_pipeline", "_commit_hash", "name_or_path", "code_revision")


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


class SelfLoadingConfig(QuantizationConfigMixin):
    """A `quantization_config` that takes over any call of `from_pretrained` that is given it."""

    def __init_subclass__(cls) -> None:
        original = vars(PreTrainedModel)["from_pretrained"].__func__

        @wraps(original)
        def from_pretrained(model_class: Any, *arguments: Any, **options: Any) -> Any:
            if not isinstance(options.get("quantization_config"), cls):
                return original(model_class, *arguments, **options)
            return _load_by_config(model_class, *arguments, **options)

        PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign, assignment]

    def _load(self, model_class: Any, name: str | os.PathLike[str], **options: Any) -> Any:
        raise NotImplementedError


def _load_by_config(
    model_class: Any,
    pretrained_model_name_or_path: str | os.PathLike[str],
    *,
    quantization_config: SelfLoadingConfig,
    adapter_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    given = {k: v for k, v in options.items() if v is not None and k not in _BOOKKEEPING}
    model = quantization_config._load(model_class, pretrained_model_name_or_path, **given)
    adapter_options = dict(adapter_kwargs or {})
    if adapter := adapter_options.pop("_adapter_model_path", None):  # The name was an adapter's.
        model.load_adapter(adapter, adapter_kwargs=adapter_options)
    return model


def skip_initialization(layer: Any) -> None:
    """Keeps a model's `_init_weights`, which may write to any `nn.Linear`, off this layer."""
    layer._is_hf_initialized = True


def remove_quantizer(model: Any) -> None:
    """Makes a plain float model of it, that is still saved under the names that it came with."""
    conversions = model._weight_conversions
    model.hf_quantizer.remove_quantization_config(model)
    model._weight_conversions = conversions
