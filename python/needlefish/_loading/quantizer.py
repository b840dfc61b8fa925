"""What Transformers must be told, so that it places and loads layers that arrive packed."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from needlefish._core.module import Linear
from needlefish._core.packed_weight import PackedWeight
from needlefish._models.embeddings import become_packed
from needlefish._models.float_experts import STACKS
from needlefish._transformers.quantizer import (
    QuantizationConfigMixin,
    Quantizer,
    register_quantization_config,
    register_quantizer,
    skip_initialization,
)

_METHOD = "needlefish"  # Never written to a file.


class _LoadingLinear(Linear):
    """Still has its float weight on the meta device, and a state dict that says so."""

    _save_to_state_dict = nn.Module._save_to_state_dict


def _rename_stack(experts: nn.Module, name: str) -> None:
    """Under its name in `Experts`, none of Transformers' conversions matches a packed stack."""
    old_name = next(
        old for old, new in STACKS.items() if new == name and old in experts._parameters
    )
    stack = experts._parameters[name] = experts._parameters.pop(old_name)
    vars(experts)[old_name] = stack  # The model's _init_weights looks for it.


def _reshape(module: nn.Module, name: str, shape: tuple[int, ...]) -> None:
    """Transformers refuses a tensor whose shape is not that of the one that it replaces."""
    held = getattr(module, name)
    held.data = held.new_empty(shape)


# Pickles name this class and the next: keep them importable from here.
@register_quantization_config(_METHOD)
class LoadingConfig(QuantizationConfigMixin):
    def __init__(
        self,
        packed_bytes: dict[str, int],
        shapes: dict[str, tuple[int, ...]],
        tied: Collection[str],
    ) -> None:
        """All are by key.

        `packed_bytes` has each weight that will arrive packed. `shapes` has those too, and each
        tensor of which only a rank's share will arrive. `tied` has the packed weights that other
        layers go on sharing.
        """
        self.quant_method: Any = _METHOD
        self.packed_bytes = packed_bytes
        self.shapes = shapes
        self.tied = list(tied)


@register_quantizer(_METHOD)
class _Quantizer(Quantizer):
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

    def prepare(self, model: Any) -> Collection[str]:
        packed = self.quantization_config.packed_bytes
        for key, shape in self.quantization_config.shapes.items():
            path, _, name = key.rpartition(".")
            module = model.get_submodule(path)
            if key in packed and name != "weight":
                _rename_stack(module, name)
            elif key in packed and not isinstance(module, nn.Embedding):
                module.out_features, module.in_features = shape
                module.__class__ = _LoadingLinear
                skip_initialization(module)
            _reshape(module, name, shape)
        return packed.keys() - self.quantization_config.tied

    def finish(self, model: Any) -> None:
        for layer in model.modules():
            if isinstance(layer, _LoadingLinear):
                layer.__class__ = Linear  # type: ignore[assignment]
            elif isinstance(weight := layer._parameters.get("weight"), PackedWeight):
                become_packed(layer, weight)  # An embedding, or a head that is tied to one.

    def is_serializable(self) -> bool:
        """Transformers' own save_pretrained then writes an adapter, and refuses all else."""
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return not self._spans_cpu_and_gpu
