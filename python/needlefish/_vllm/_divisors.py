"""AWQ's `act.scales`, which divide an activation function's output.

vLLM's models have no place for them, so the layer that the function feeds divides its input.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from needlefish._vllm._checkpoint import Checkpoint
from needlefish._vllm._inbox import not_loaded, placeholder
from needlefish._vllm._packed import PackedStore

_PARAMETER = "input_divisors"


def renamed_endings(checkpoint: Checkpoint) -> dict[str, str]:
    """Sends divisors to their layer. A model may already have changed the start of their name."""
    return {
        "." + ".".join(name.split(".")[-2:]): f".{path.rpartition('.')[2]}.{_PARAMETER}"
        for name, path in checkpoint.divided_layers().items()
    }


class InputDivisors:
    """Those of the columns that this rank has."""

    def __init__(self, layer: Any, store: PackedStore, columns: int) -> None:
        self.values = torch.ones(columns, device=store.device, dtype=torch.float32)
        self._is_loaded = False
        layer.register_parameter(_PARAMETER, placeholder(partial(self._load, layer), None))

    def require_loaded(self, layer: Any) -> None:
        if not self._is_loaded:
            raise not_loaded(layer.prefix)

    def _load(self, layer: Any, param: Tensor, loaded_weight: Tensor) -> None:
        shares = loaded_weight.split(len(self.values))
        self.values.copy_(shares[layer.tp_rank % len(shares)])
        self._is_loaded = True
