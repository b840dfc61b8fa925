"""What a recording of a model's forward takes for granted."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from needlefish._core.invariance import is_batch_invariant
from needlefish._core.packed_weight import PackedWeight
from needlefish._decoding.recording import UnrepeatableError
from needlefish._transformers.generation import foreign_hooks

_PLAIN = (bool, int, float, str, type(None))
_DEPTH = 4  # Reaches a dict in a config within a config.


def require_replayable(model: nn.Module) -> None:
    modules = list(model.modules())
    if any(module.training for module in modules if module._modules):
        raise UnrepeatableError("the model is in training mode")
    has_global_hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    if has_global_hooks or any(any(foreign_hooks(module)) for module in modules):
        raise UnrepeatableError("the model has forward hooks, which a replay would not call")
    devices = {p.device for module in modules for p in module._parameters.values() if p is not None}
    if len(devices) > 1:
        raise UnrepeatableError("the model is on several devices")
    if torch.is_autocast_enabled(devices.pop().type):
        raise UnrepeatableError("autocast is on")


def summary(model: nn.Module) -> object:
    """It differs after a layer, a tensor or a setting is replaced, but not after a write in place.

    Settings include plain attributes, such as the one that switches an adapter off.
    """
    configs: dict[int, object] = {}

    def summarize(each: Any, depth: int) -> object:
        if isinstance(each, _PLAIN):
            return each
        if isinstance(each, Tensor):
            tensor = each._bytes if isinstance(each, PackedWeight) else each
            return id(tensor), tensor.data_ptr(), tensor.dtype
        if depth and isinstance(each, dict):
            return [(key, summarize(value, depth - 1)) for key, value in each.items()]
        if depth and isinstance(each, list | tuple | set):
            return [summarize(value, depth - 1) for value in each]
        if depth and hasattr(type(each), "model_type"):  # A config, which many modules share.
            if id(each) not in configs:
                configs[id(each)] = summarize(vars(each), depth - 1)
            return configs[id(each)]
        return id(each)

    modules = [
        (type(module), type(module).forward, summarize(vars(module), _DEPTH + 1))
        for module in model.modules()
    ]
    return modules, is_batch_invariant()
