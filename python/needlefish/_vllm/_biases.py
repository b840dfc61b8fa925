"""The biases of routed experts, which vLLM passes one projection of one expert at a time."""

from typing import Any

import torch
from torch import Tensor

from needlefish._vllm._inbox import not_loaded, placeholder
from needlefish._vllm._packed import PackedStore

GATE, UP, DOWN = "w1", "w3", "w2"  # vLLM's names for an expert's projections.


class ExpertBiases:
    """This rank's share of them, laid out as the block takes them."""

    def __init__(self, layer: Any, store: PackedStore, inputs: tuple[str, ...]) -> None:
        """`inputs` names the projections of the first layer, whose rows alternate."""
        self._layer, self._inputs = layer, inputs
        moe = layer.moe_config
        widths = (len(inputs) * moe.intermediate_size_per_partition, moe.hidden_dim)
        options: dict[str, Any] = {"device": store.device, "dtype": store.dtype}
        self.tensors = [torch.zeros(moe.num_local_experts, width, **options) for width in widths]
        self._missing = {
            (local, shard) for local in range(moe.num_local_experts) for shard in (*inputs, DOWN)
        }
        for name in ("w13_bias", "w2_bias"):
            layer.register_parameter(name, placeholder(self._load, None))

    def require_all(self) -> None:
        if self._missing:
            raise not_loaded(self._layer.layer_name)

    def _load(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """Returns whether the expert is on this rank."""
        moe, local = (
            self._layer.moe_config,
            self._layer.expert_map_manager.map_global_to_local(expert_id),
        )
        if local < 0:
            return False
        n = moe.hidden_dim if shard_id == DOWN else moe.intermediate_size
        if loaded_weight.shape != (n,):
            raise ValueError(
                f"{weight_name}: expert {expert_id} must have the shape {[n]}, "
                f"got {list(loaded_weight.shape)}"
            )
        first, down = self.tensors
        if shard_id != DOWN:
            rows = first[local, self._inputs.index(shard_id) :: len(self._inputs)]
            rows.copy_(loaded_weight.chunk(moe.tp_size)[moe.tp_rank])
        elif moe.tp_rank == 0:  # The ranks' results are added, so only one may add the bias.
            down[local].copy_(loaded_weight)
        self._missing.discard((local, shard_id))
        return True
