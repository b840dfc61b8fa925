"""gpt-oss's experts in MXFP4. Its model cuts each stack for this rank, and passes it whole."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from needlefish._core.packed_weight import PackedWeight, pack_tall
from needlefish._core.scheme import MXFP4
from needlefish._core.transfers import host_copy
from needlefish._files.errors import located
from needlefish._formats.common.layout import BYTES
from needlefish._formats.common.stored import StoredLayer
from needlefish._vllm._block import BlockMethod
from needlefish._vllm._checkpoint import Source
from needlefish._vllm._inbox import placeholder, read_received, received_header
from needlefish._vllm._packed import PackedStore

_STACKS = ("w13", "w2")  # vLLM's names for gate and up, which alternate, and for down.
_SUFFIXES = ("weight", "weight_scale", "bias")
_BLOCK_BYTES = 16  # The codes that share a scale.


class NeedlefishGptOssMethod(BlockMethod):
    def __init__(self, source: Source, moe: Any) -> None:
        super().__init__(moe, "swiglu_clamped")
        self._source = source
        self._waiting: dict[str, Tensor] = {}

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        self.store = PackedStore(layer.layer_name)
        vars(layer)["_skip_layerwise_reload"] = True  # A reload then calls `_load` again.
        for name in (f"{stack}_{suffix}" for stack in _STACKS for suffix in _SUFFIXES):
            layer.register_parameter(name, placeholder(partial(self._load, layer, name), None))

    def _load(
        self, layer: Any, name: str, param: Tensor, stack: Tensor, **place: str | int | None
    ) -> None:
        count = self.moe.num_local_experts
        if place.get("expert_id") is not None or stack.shape[:1] != (count,) or not stack.numel():
            raise ValueError(
                f"{self._source}: {name} must have a share of each of this rank's {count} experts, "
                f"got the shape {list(stack.shape)}"
            )
        self._waiting[name] = host_copy(stack)  # A loader may reuse its buffer.
        if len(self._waiting) < len(_STACKS) * len(_SUFFIXES):
            return
        weights = [self._pack(each) for each in _STACKS]
        biases = [self._waiting.pop(f"{each}_bias") for each in _STACKS]
        hidden, inner = self.moe.hidden_dim, weights[1].shape[2]
        expected: list[tuple[int, ...]] = [(count, 2 * inner, hidden), (count, hidden, inner)]
        expected += [shape[:2] for shape in expected]
        if (found := [tuple(each.shape) for each in (*weights, *biases)]) != expected:
            raise ValueError(f"{self._source}: must have the shapes {expected}, got {found}")
        with located(layer.layer_name):
            self.store.fill(weights, self._activation)
        biases = [each.to(self.store.device, self.store.dtype) for each in biases]
        self._biases = self._biases or biases
        for kept, bias in zip(self._biases, biases, strict=True):
            kept.copy_(bias)  # Captured graphs keep reading this address.

    def _pack(self, stack: str) -> PackedWeight:
        codes, scales = (self._waiting.pop(f"{stack}_{each}") for each in _SUFFIXES[:2])
        count, n, groups = scales.shape
        headers = {
            role: received_header(f"{self._source.path}.{stack}", self._source, tensor)
            for role, tensor in (("codes", codes), ("scales", scales))
        }
        layer = StoredLayer(self._source.path, (count * n, groups * MXFP4.group_size), headers)
        layer.scheme, layer.scale_type, layer.decoder = MXFP4, torch.float8_e8m0fnu, BYTES.decode
        layer.arrays = {
            "codes": layer.take("codes", ["U8"], (count, n, groups * _BLOCK_BYTES)),
            "scales": layer.take("scales", ["U8", "F8_E8M0"]),
        }
        weight = layer.decode(read_received)
        with located(self._source):
            return pack_tall(weight, count, self.store.device)
