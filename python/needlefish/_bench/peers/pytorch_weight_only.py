"""PyTorch's kernels for a float x."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from needlefish._bench.peers.peer import Peer, Product, Task
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight

aten = torch.ops.aten


class TorchInt4(Peer):
    """On a GPU, this is tinygemm."""

    name = "PyTorch int4"
    devices = ("cpu", "cuda")

    @staticmethod
    def runs(task: Task) -> bool:
        scheme = task.scheme
        is_int4 = scheme.is_integer and scheme.bits == 4 and not scheme.quantizes_activations
        return is_int4 and task.is_plain and task.scheme.group_size in (32, 64, 128, 256)

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        device = self.task.device
        self._require_multiples(16, self.task.scheme.group_size)
        codes = weight.codes.to(device)
        if device.type == "cuda":
            self._require_type(torch.bfloat16)
            tiles = next(count for count in (8, 4, 2) if self.k % (16 * count) == 0)
            codes = aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], tiles)
        else:
            codes = aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        # Its weight is (code - 8) * scale + offset.
        scales = weight.scales.float()
        offsets = (8 - self._zero_points(weight)) * scales
        pairs = torch.stack((scales.T, offsets.T), -1).contiguous()
        return codes, pairs.to(device, self.task.dtype)

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        on_gpu = self.task.device.type == "cuda"
        multiply = aten._weight_int4pack_mm if on_gpu else aten._weight_int4pack_mm_for_cpu
        group_size = self.task.scheme.group_size
        return lambda codes, pairs: multiply(x, codes, group_size, pairs)


class TorchInt8Weights(Peer):
    name = "PyTorch w8a16"
    devices = ("cpu", "cuda")

    @staticmethod
    def runs(task: Task) -> bool:
        is_int8 = task.has_byte_rows and task.scheme.is_integer
        return is_int8 and task.is_plain and not task.scheme.quantizes_activations

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        self._require_multiples(4, 64)
        return self._byte_codes(weight), weight.scales[:, 0].to(self.task.device, self.task.dtype)

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        return partial(aten._weight_int8pack_mm, x)
