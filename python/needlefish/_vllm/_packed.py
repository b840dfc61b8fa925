"""Where one of vLLM's layers keeps its packed weights."""

import torch
from vllm.config import get_current_vllm_config

from needlefish._core.compiling import BackgroundCompiler
from needlefish._core.packed_weight import PackedWeight
from needlefish._vllm._inbox import not_loaded
from needlefish._vllm._warmup import KernelWarmup

_kernels = KernelWarmup(BackgroundCompiler())


class PackedStore:
    """Made while vLLM builds the layer, when its config is the current one."""

    def __init__(self, name: str) -> None:
        config = get_current_vllm_config()
        self.weights: list[PackedWeight] = []
        self.device: torch.device = config.device_config.device
        self.dtype: torch.dtype = config.model_config.dtype
        self._name = name
        self._most_rows: int = config.scheduler_config.max_num_batched_tokens
        self._has_warmup: bool = config.kernel_config.enable_jit_warmup
        # Layouts are constants of a compiled graph, and this is part of its cache's key.
        self._layouts = config.additional_config.setdefault("needlefish", {})

    def fill(self, weights: list[PackedWeight], activation: str | None = None) -> None:
        """`activation` is that of the first weight."""
        layouts = [weight._layout for weight in weights]
        if not self.weights:
            self.weights, self._layouts[self._name] = weights, [*layouts, str(activation)]
            for index, weight in enumerate(weights):
                if weight.is_cuda:
                    call = (self.dtype, None if index else activation, weight.dim() == 3)
                    _kernels.add(weight._layout, *call, weight.device.index, self._most_rows)
            return
        if layouts != (present := [weight._layout for weight in self.weights]):
            raise ValueError(f"a reload must keep the layouts {present}, got {layouts}")
        for kept, weight in zip(self.weights, weights, strict=True):
            kept.copy_(weight)  # Captured graphs keep reading this address.

    def finish_loading(self) -> None:
        """vLLM has loaded every layer by now, so the first starts on the kernels of all."""
        if not self.weights:
            raise not_loaded(self._name)
        _kernels.start(self._has_warmup)
