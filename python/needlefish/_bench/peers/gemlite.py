"""GemLite, with the settings that it ships for this GPU and shape, or else by its autotuner."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from needlefish._bench.peers.peer import BLOCK, Peer, Product, Task, compilers
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight


class GemLite(Peer):
    name = "GemLite"
    packages = ("gemlite",)
    # It adds hundreds of parts of K in the type of y, and for FP8 x rounds scaled weights to FP8.
    slack = 2.0**-4

    @staticmethod
    def runs(task: Task) -> bool:
        scheme = task.scheme
        if not task.is_plain or task.scheme.has_input_scale:
            return False
        if scheme.activation_group_size:
            return task.has_fp8_blocks
        if task.has_byte_rows:
            is_alike = scheme.is_integer == scheme.has_integer_activations
            return is_alike or not scheme.quantizes_activations
        widths = (2, 4) if scheme.has_fp8_activations else (2, 4, 8)
        takes_groups = task.scheme.group_size in (0, 32, 64, 128, 256)
        takes_codes = scheme.is_integer and scheme.bits in widths
        return takes_codes and takes_groups and not scheme.has_integer_activations

    @staticmethod
    def quantizes(task: Task) -> bool:
        return True

    @classmethod
    def precompile(cls, peers: Sequence["GemLite"], batches: Sequence[int]) -> None:
        """Triton's autotuner compiles one candidate at a time, so a dry run queues them all."""
        from unittest.mock import patch

        from triton import AsyncCompileMode
        from triton.runtime import Autotuner

        def queue_candidates(tuner: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
            tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
            for config in tuner.prune_configs(options):
                tuner.fn.run(*arguments, warmup=True, **options, **config.all_kwargs())

        with (
            compilers() as pool,
            AsyncCompileMode(pool, ignore_errors=True),
            patch.object(Autotuner, "run", queue_candidates),
        ):
            for peer in peers:
                for m in batches:
                    x = torch.zeros(m, peer.k, dtype=peer.task.dtype, device=peer.task.device)
                    peer.product(x, None)(*peer.tensors)

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        self._require_type(torch.bfloat16, torch.float16)
        self._require_multiples(64, max(self.task.scheme.group_size, 128))
        layer = self._layer(weight)
        self._settings = layer.get_meta_args()
        return [tensor.data for tensor in layer.get_tensor_args()]

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        from gemlite import forward_functional

        return lambda *tensors: forward_functional(x, None, list(tensors), self._settings)

    def _layer(self, weight: QuantizedWeight) -> Any:
        from gemlite import helper

        task, scheme = self.task, self.task.scheme
        place: dict[str, Any] = {"device": task.device, "dtype": task.dtype}
        scales = weight.scales.to(**place)
        if task.has_byte_rows or task.has_fp8_blocks:
            codes = self._byte_codes(weight)
            if not scheme.quantizes_activations:
                return helper.A16W8(**place).from_weights(codes, scales=scales)
            fp8 = not scheme.is_integer and codes.dtype
            maker = helper.A8W8_dynamic(**place, fp8=fp8, block_quant=task.has_fp8_blocks)
            scales = weight.scales[:: BLOCK if task.has_fp8_blocks else 1]
            return maker.from_weights(codes, scales=scales)
        kind = helper.A8Wn_HQQ_INT_dynamic if scheme.has_fp8_activations else helper.A16Wn_HQQ_INT
        maker = kind(**place, W_nbits=scheme.bits)
        return maker.from_weights(weight.codes, scales, self._zero_points(weight))
