"""Where one of vLLM's layers keeps its packed weights."""

import torch
from vllm.config import get_current_vllm_config

from needlefish._core.packed_weight import PackedWeight
from needlefish._vllm._inbox import not_loaded


class PackedStore:
    """Made while vLLM builds the layer, when its config is the current one."""

    def __init__(self, name: str) -> None:
        config = get_current_vllm_config()
        self.weights: list[PackedWeight] = []
        self.device: torch.device = config.device_config.device
        self._name = name
        # Layouts are constants of a compiled graph, and this is part of its cache's key.
        self._layouts = config.additional_config.setdefault("needlefish", {})

    def fill(self, weights: list[PackedWeight]) -> None:
        layouts = [weight._layout for weight in weights]
        if not self.weights:
            self.weights, self._layouts[self._name] = weights, layouts
            return
        if layouts != (present := [weight._layout for weight in self.weights]):
            raise ValueError(f"a reload must keep the layouts {present}, got {layouts}")
        for kept, weight in zip(self.weights, weights, strict=True):
            kept.copy_(weight)  # Captured graphs keep reading this address.

    def require_loaded(self) -> None:
        if not self.weights:
            raise not_loaded(self._name)
