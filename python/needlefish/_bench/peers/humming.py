"""Humming, with the configuration that it chooses for each layer and M on this GPU."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from needlefish._bench.peers.peer import BLOCK, Peer, Product, Task, compilers
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import MXFP4, NVFP4

_FP4_SCALES = {NVFP4: "float8e4m3", MXFP4: "float8e8m0"}
_TENSOR_NAMES = ("weight", "weight_scale", "zero_point", "weight_scale_2")


class Humming(Peer):
    name = "Humming"
    packages = ("humming-kernels",)
    _expert_count: int | None = None

    @staticmethod
    def runs(task: Task) -> bool:
        scheme = task.scheme
        if not task.is_plain or task.scheme.has_input_scale or scheme.bits > 8:
            return False
        if not scheme.quantizes_activations:
            return True
        if task.scheme.zero_points == "float":
            return False
        # Each weight's code, less its zero point, must be exact in the type of x's codes.
        if scheme.has_fp8_activations:
            return not scheme.is_integer or scheme.bits <= 4
        return scheme.is_integer and not (scheme.bits == 8 and task.scheme.has_zero_points)

    @staticmethod
    def quantizes(task: Task) -> bool:
        return not task.quantized_input

    @classmethod
    def precompile(cls, peers: Sequence["Humming"], batches: Sequence[int]) -> None:
        from humming.kernel.humming import HummingKernel

        jobs: dict[object, Callable[[], object]] = {}
        for peer in peers:
            device = peer.task.device
            if peer.task.scheme.quantizes_activations:
                x = torch.zeros(1, peer.k, dtype=peer.task.dtype, device=device)
                jobs[peer.k] = partial(peer._quantize, x)
            for m in reversed(batches):  # Large tiles take the longest.
                configs = (peer._config.to_str(), json.dumps(peer._options), peer._tuning(m))
                jobs[configs] = partial(HummingKernel.prepare_kernels, *configs, device)
        with compilers() as pool:
            for job in jobs.values():
                pool.submit(job)  # One that fails does so again in its first call.

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        from humming.layer import HummingLayer

        task = self.task
        self._require_type(torch.bfloat16, torch.float16)
        self._require_multiples(64, max(task.scheme.group_size, 64))
        layer = HummingLayer(
            shape_n=self.n,
            shape_k=self.k,
            weight_config=self._weight_format(),
            input_config=self._input_format(),
            num_experts=self._expert_count,
            torch_dtype=task.dtype,
        )
        if not layer.weight_schema.is_compatible_with(layer.input_schema, task.dtype):
            raise ValueError("it does not take these types on this GPU")
        for name, tensor in self._plain_tensors(weight).items():
            setattr(layer, name, torch.nn.Parameter(tensor.contiguous(), requires_grad=False))
        layer.transform()
        self._config, self._locks = layer.humming_config, layer.locks
        self._names = [name for name in _TENSOR_NAMES if hasattr(layer, name)]
        return [getattr(layer, name).data for name in self._names]

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        return self._product(x)

    def _product(self, x: Tensor, expert_layout: Tensor | None = None) -> Product:
        from humming.forward import humming_forward

        x_scales = None
        if self.task.quantized_input:
            x, x_scales = self._quantize(x)
        forward = partial(
            humming_forward,
            self._config,
            x,
            input_scale=x_scales,
            expert_layout=expert_layout,
            locks=self._locks,
            compute_config=json.dumps(self._options),
            tuning_config=self._tuning(len(x)),
        )
        return lambda *tensors: forward(**dict(zip(self._names, tensors, strict=True)))

    @property
    def _options(self) -> dict[str, Any]:
        # In that order, the scales of x's groups can be loaded by TMA.
        return {"use_m_major_input_scale": bool(self.task.scheme.activation_group_size)}

    def _tuning(self, m: int) -> str:
        """Left to itself it chooses the same, but first compiles its choices for every M."""
        from humming.tune import get_heuristics_config

        choice = get_heuristics_config(self._config, m, **self._options, device=self.task.device)
        return json.dumps(choice)

    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        from humming.forward import may_process_input

        has_groups = bool(self.task.scheme.activation_group_size)
        codes, of_groups, of_tokens = may_process_input(self._config, x, m_major_scale=has_groups)
        return codes, of_groups if has_groups else of_tokens

    @property
    def _has_blocks(self) -> bool:
        scheme = self.task.scheme
        return not scheme.is_integer and scheme.block_rows == self.task.scheme.group_size == BLOCK

    def _weight_format(self) -> dict[str, Any]:
        scheme = self.task.scheme
        floats = "float8e4m3" if scheme.bits == 8 else "float4e2m1"
        return {
            "dtype": f"uint{scheme.bits}" if scheme.is_integer else floats,
            "group_size": scheme.group_size,
            "group_size_n": BLOCK if self._has_blocks else 0,
            "scale_dtype": _FP4_SCALES.get(scheme),
            "scale_2_type": "tensor" if scheme == NVFP4 else None,
            "has_zero_point": self.task.scheme.has_zero_points,
            "is_fp_zero_point": scheme.zero_points == "float",
        }

    def _input_format(self) -> dict[str, Any]:
        scheme = self.task.scheme
        if not scheme.quantizes_activations:
            return {}
        dtype = "int8" if scheme.has_integer_activations else "float8e4m3"
        return {"dtype": dtype, "group_size": scheme.activation_group_size}

    def _plain_tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """The weight's tensors, as Humming's checkpoints hold them."""
        device, dtype, bits = self.task.device, self.task.dtype, self.task.scheme.bits
        scales = weight.scales.to(device)
        if self._has_blocks:
            scales = scales[::BLOCK].float()
        elif self.task.scheme not in _FP4_SCALES:
            scales = scales.to(dtype)
        tensors = {"weight": _words(weight.codes.to(device), bits), "weight_scale": scales}
        if weight.channel_scales is not None:  # nvfp4's divisor, which all rows share.
            tensors["weight_scale_2"] = 1 / weight.channel_scales[:1].to(device)
        if weight.zero_points is not None:
            points = weight.zero_points.to(device)
            is_float = points.is_floating_point()
            tensors["zero_point"] = points.to(dtype) if is_float else _words(points.T, bits).T
        return tensors


def _words(codes: Tensor, bits: int) -> Tensor:
    """Each row as one little-endian string of bits, in int32 words."""
    eights = torch.zeros_like(codes[:, ::8], dtype=torch.int64).contiguous()
    for index in range(8):
        eights |= codes[:, index::8].long() << index * bits
    # Eight codes fill the first `bits` bytes of each int64.
    filled: Tensor = eights.view(torch.uint8).unflatten(1, (-1, 8))[..., :bits]
    return filled.flatten(1).contiguous().view(torch.int32)
