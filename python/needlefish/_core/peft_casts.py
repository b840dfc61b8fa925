"""Spares a LoRA adapter on one of our layers two copies of x in each pass.

PEFT keeps adapters in float32, and widens x to match. Under autocast, x is then narrowed again.
PEFT leaves that out only around bitsandbytes' layers.
"""

from functools import partial

import torch
from torch import Tensor, nn

_CAST = "_cast_input_dtype"


def skip_casts_under_autocast(wrapper: nn.Module) -> None:
    """Does nothing unless `wrapper` is PEFT's LoRA layer."""
    is_lora = "lora_A" in getattr(wrapper, "adapter_layer_names", ())
    if is_lora and hasattr(type(wrapper), _CAST):
        vars(wrapper)[_CAST] = partial(_cast, wrapper)


# Pickles name this function: keep it importable from here.
def _cast(wrapper: nn.Module, x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if x is not None and _autocast_makes(x) and dtype == torch.float32:
        return x
    cast: Tensor | None = getattr(type(wrapper), _CAST)(wrapper, x, dtype)
    return cast


def _autocast_makes(x: Tensor) -> bool:
    device_type = x.device.type
    return torch.is_autocast_enabled(device_type) and x.dtype == torch.get_autocast_dtype(
        device_type
    )
