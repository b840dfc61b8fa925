"""Routed experts that vLLM passes to us one projection at a time."""

from functools import partial
from itertools import product
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules

from needlefish._core.activation_functions import GATED
from needlefish._core.packed_weight import PackedWeight, pack, pack_tall
from needlefish._core.quantized_weight import QuantizedWeight, with_fields
from needlefish._core.slicing import in_common_form, interleave, share_of_columns
from needlefish._files.errors import located
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.common.together import decode_gate_and_up, decode_together
from needlefish._vllm._biases import DOWN, GATE, UP, ExpertBiases
from needlefish._vllm._block import BlockMethod
from needlefish._vllm._checkpoint import Checkpoint, Source
from needlefish._vllm._gpt_oss import NeedlefishGptOssMethod
from needlefish._vllm._inbox import Inbox, read_received, refuse_scales
from needlefish._vllm._packed import PackedStore

Key = tuple[int, str]  # An expert's number among all ranks', and vLLM's name for a projection.

# By vLLM's name, and its limit, alpha and beta.
_ACTIVATIONS = {
    ("silu", None, None, None): "swiglu",
    ("gelu", None, None, None): "geglu",
    ("gelu_tanh", None, None, None): "geglu_tanh",
    ("swigluoai_uninterleave", 7.0, 1.702, 1.0): "swiglu_clamped",
    ("silu", 10.0, None, None): "swiglu_limit10",
    ("relu2_no_mul", None, None, None): "relu2",
}


def experts_method(checkpoint: Checkpoint, layer: Any, name: str) -> BlockMethod | None:
    """Returns None for float experts, which vLLM runs itself."""
    projections = {
        GATE: layer.ckpt_gate_proj_name,
        UP: layer.ckpt_up_proj_name,
        DOWN: layer.ckpt_down_proj_name,
    }
    stacks = checkpoint.find(name)
    if stacks and "down_proj_blocks" in stacks.headers:
        if layer.activation.value != "swigluoai":
            raise ValueError(f"{stacks}: the mxfp4 format is served only for gpt-oss")
        _refuse_lora(name)
        return NeedlefishGptOssMethod(stacks, layer.moe_config)
    found = {
        (expert, shard): checkpoint.find(f"{name}.{expert}.{projection}")
        or checkpoint.find(f"{name}.{expert}.{shard}")  # Not every model declares "w1" to "w3".
        or _in_stack(stacks, "down_proj" if shard == DOWN else "gate_up_proj")
        for expert in range(layer.moe_config.num_logical_experts)
        for shard, projection in projections.items()
        if projection  # Ungated experts have no up.
    }
    sources = {key: source for key, source in found.items() if source}
    if not sources:
        refuse_scales(layer, name, ["w13_", "w2_"])
    if all(source.is_float for source in sources.values()):
        return None
    _refuse_lora(name)
    for expert, shard in sorted(found.keys() - sources.keys()):
        raise ValueError(f"{name}.{expert}.{projections[shard]}: is missing from the checkpoint")
    return NeedlefishMoEMethod(checkpoint, sources, layer.moe_config, _activation(layer, name))


class NeedlefishMoEMethod(BlockMethod):
    def __init__(
        self, checkpoint: Checkpoint, sources: dict[Key, Source], moe: Any, activation: str
    ) -> None:
        super().__init__(moe, activation)
        self._sources = sources
        self._inputs = (GATE, UP) if activation in GATED else (GATE,)
        self._inbox = Inbox(checkpoint.format, keeps_group_index=True)
        # These wait until all have come, by local number.
        self._pieces: dict[Key, StoredLayer | QuantizedWeight] = {}

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        self.store = PackedStore(layer.layer_name)
        for prefix, shards in (("w13_", (GATE, UP)), ("w2_", (DOWN,))):
            sources = [source for (_, shard), source in self._sources.items() if shard in shards]
            self._inbox.add_placeholders(layer, prefix, sources, partial(self._load, layer))
            if hasattr(layer, name := f"{prefix}weight_scale_inv"):
                getattr(layer, name).quant_method = "block"  # To be transposed with its stack.
        self._own_biases = (
            ExpertBiases(layer, self.store, self._inputs) if self.moe.has_bias else None
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        self._inbox.finish_loading()
        super().process_weights_after_loading(layer)
        if self._own_biases:
            self._own_biases.require_all()
            self._biases = self._own_biases.tensors

    def _load(
        self,
        layer: Any,
        suffix: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """Returns whether the expert is on this rank."""
        local = layer.expert_map_manager.map_global_to_local(expert_id)
        if local < 0:
            return False
        moe, source, key = self.moe, self._sources[expert_id, shard_id], (local, shard_id)
        n, k = moe.intermediate_size, moe.hidden_dim
        if shard_id == DOWN:
            n, k = k, n
        stored = self._inbox.collect(key, source, suffix, loaded_weight, n, k)
        if stored is None:
            return True
        self._pieces[key] = stored if moe.tp_size == 1 else self._share(stored, shard_id)
        if len(self._pieces) == (len(self._inputs) + 1) * moe.num_local_experts:
            weights = [self._pack(layer, *self._inputs), self._pack(layer, DOWN)]
            self.store.fill(weights, self._activation)
        return True

    def _share(self, stored: StoredLayer, shard: str) -> QuantizedWeight:
        """Decodes this rank's share at once, so that it keeps no other rank's codes."""
        moe, weight = self.moe, self._inbox.decode(stored)
        share = moe.intermediate_size_per_partition
        with located(stored):
            if shard == DOWN:
                weight = share_of_columns(weight, moe.tp_rank, moe.tp_size)
            else:
                weight = weight[moe.tp_rank * share : (moe.tp_rank + 1) * share]
            return with_fields(weight, codes=weight.codes)

    def _pack(self, layer: Any, *shards: str) -> PackedWeight:
        count = self.moe.num_local_experts
        pieces = [self._pieces.pop(key) for key in product(range(count), shards)]
        stored = [each for each in pieces if isinstance(each, StoredLayer)]
        if stored and (tall := _decode_tall(stored, is_gated=len(shards) == 2)) is not None:
            with located(layer.layer_name):
                return pack_tall(tall, count, self.store.device)
        weights = [self._inbox.decode(p) if isinstance(p, StoredLayer) else p for p in pieces]
        with located(layer.layer_name):
            weights = in_common_form(weights)
            if len(shards) == 2:
                weights = list(map(interleave, weights[::2], weights[1::2]))
            return pack(weights, self.store.device)


def _decode_tall(layers: list[StoredLayer], is_gated: bool) -> QuantizedWeight | None:
    if is_gated:
        return decode_gate_and_up(layers[::2], layers[1::2], read_received)
    return decode_together(layers, read_received)


def _refuse_lora(name: str) -> None:
    lora = get_current_vllm_config().lora_config
    if lora is not None and is_in_target_modules(name, lora.target_modules):
        raise ValueError(
            f"{name}: quantised experts take no LoRA adapters. With --enable-lora, name only other "
            "layers, as in --lora-target-modules qkv_proj o_proj"
        )


def _in_stack(stacks: Source | None, projection: str) -> Source | None:
    """Finds experts that are stored as [E, ...], which vLLM passes on one at a time."""
    if stacks is None or projection not in stacks.headers:
        return None
    headers = {
        suffix.replace(projection, "weight"): header
        for suffix, header in stacks.headers.items()
        if suffix.startswith(projection)
    }
    return Source(f"{stacks.path}.{projection}", headers)


def _activation(layer: Any, name: str) -> str:
    """Refuses what the block cannot compute."""
    kind = (layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
    if kind not in _ACTIVATIONS:
        raise ValueError(
            f"{name}: the experts' activation, limit, alpha and beta must be one of "
            f"{list(_ACTIVATIONS)}, got {kind}"
        )
    if layer.apply_router_weight_on_input and layer.top_k != 1:
        raise ValueError(f"{name}: weighting the input needs one expert a token, got {layer.top_k}")
    return _ACTIVATIONS[kind]
