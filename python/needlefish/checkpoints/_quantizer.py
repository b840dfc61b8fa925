"""What Transformers must be told, so that it places and loads layers that arrive packed."""

from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from needlefish import _own_save
from needlefish._float_experts import STACKS
from needlefish._float_layers import weight_shape
from needlefish._module import Linear

_METHOD = "needlefish"  # Never written to a file.


class _LoadingLinear(Linear):
    """Still has its float weight on the meta device, and a state dict that says so."""

    _save_to_state_dict = nn.Module._save_to_state_dict


def _rename_stack(experts: nn.Module, name: str) -> None:
    """Under its name in `Experts`, none of Transformers' conversions matches a packed stack."""
    old_name = next(old for old, new in STACKS.items() if new == name)
    stack = experts._parameters[name] = experts._parameters.pop(old_name)
    vars(experts)[old_name] = stack  # The model's _init_weights looks for it.


# Pickles name this class and the next: keep them importable from here.
@register_quantization_config(_METHOD)
class LoadingConfig(QuantizationConfigMixin):
    def __init__(self, packed_bytes: dict[str, int]) -> None:
        """`packed_bytes` has the key of each weight that will arrive packed."""
        self.quant_method: Any = _METHOD
        self.packed_bytes = packed_bytes


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: LoadingConfig
    _spans_cpu_and_gpu = False

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Also sees, and may change, the map that Transformers infers for "auto"."""
        device_map = kwargs.get("device_map")
        if not isinstance(device_map, dict):
            return
        for path, device in device_map.items():
            if device == "disk":
                raise ValueError(f"the model must fit in memory, got {path!r} mapped to the disk")
            if device == "cpu":
                # By this name Accelerate would offload it, and copy it to a GPU for every call.
                device_map[path] = torch.device("cpu")
        devices = set(device_map.values())
        self._spans_cpu_and_gpu = len(devices) > 1 and torch.device("cpu") in devices

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        nbytes = self.quantization_config.packed_bytes.get(param_name)
        return param.element_size() if nbytes is None else nbytes / param.numel()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        keys = self.quantization_config.packed_bytes.keys()
        for key in keys:
            path, _, name = key.rpartition(".")
            layer = model.get_submodule(path)
            if name != "weight":
                _rename_stack(layer, name)
                continue
            layer.out_features, layer.in_features = weight_shape(layer)
            layer.__class__ = _LoadingLinear
        self._untied = [a for a, b in model.all_tied_weights_keys.items() if {a, b} & keys]
        for key in self._untied:
            del model.all_tied_weights_keys[key]
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for layer in model.modules():
            if isinstance(layer, _LoadingLinear):
                layer.__class__ = Linear  # type: ignore[assignment]
            if hasattr(layer, "config") and hasattr(layer.config, "quantization_config"):
                del layer.config.quantization_config
        if self._untied:  # Or a later tie_weights() would replace the head.
            model.config.tie_word_embeddings = False
        return model

    def is_serializable(self) -> bool:
        """Only the model's own save_pretrained asks, which would write what nothing can load."""
        _own_save.refuse()

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return not self._spans_cpu_and_gpu
