"""What our methods for routed experts share. vLLM routes, runs shared experts and reduces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from needlefish._core.experts import expert_block
from needlefish._vllm._packed import PackedStore


class BlockMethod(FusedMoEMethodBase):
    """Runs a block of experts. A subclass fills `store` with gate and up, and then down."""

    requires_device_loading = False
    topk_indices_dtype = torch.int64
    store: PackedStore

    def __init__(self, moe: Any, activation: str) -> None:
        super().__init__(moe)
        self._activation = activation
        self._biases: Sequence[Tensor] = ()  # None at all, or those of both layers.

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Returns None, since only vLLM's own kernels need such a description."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.store.finish_loading()

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        if layer.expert_map is not None:  # -1 is an expert that is elsewhere, or a padded token.
            topk_ids = torch.where(topk_ids < 0, topk_ids, layer.expert_map[topk_ids])
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        gate_up, down = self.store.weights
        gate_up_bias, down_bias = self._biases or (None, None)
        return expert_block(
            x,
            topk_ids,
            topk_weights,
            gate_up,
            down,
            gate_up_bias,
            down_bias,
            self._activation,
            False,
        )
