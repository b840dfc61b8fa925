"""DeepGEMM, with the tiles that it chooses for each layer and M."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from needlefish._bench.peers.peer import BLOCK, Peer, Product, Task, compile_in_processes
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight

_SCALES_IN_16_BYTES = 4


class DeepGemm(Peer):
    name = "DeepGEMM"
    packages = ("deep_gemm",)
    installation = "build it from https://github.com/deepseek-ai/DeepGEMM"

    @staticmethod
    def runs(task: Task) -> bool:
        return task.has_fp8_blocks

    @classmethod
    def precompile(cls, peers: Sequence["DeepGemm"], batches: Sequence[int]) -> None:
        layers = {(peer.n, peer.k, peer.task.device) for peer in peers}
        compile_in_processes([partial(_compile, m, *layer) for m in batches for layer in layers])

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        self._require_type(torch.bfloat16)
        self._require_multiples(8, BLOCK)
        # On Blackwell it would need scales that are powers of two.
        if torch.cuda.get_device_capability(self.task.device) != (9, 0):
            raise ValueError("it takes these scales only on Hopper")
        scales = weight.scales[::BLOCK].to(self.task.device, torch.float32)
        return self._byte_codes(weight), scales.contiguous()

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        assert tokens is not None
        return partial(_multiply, tokens.codes.contiguous(), by_columns(tokens.scales))


def by_columns(scales: Tensor) -> Tensor:
    """Lays out the scales of x so that DeepGEMM need not transpose them in each call."""
    m = len(scales)
    column_stride = m + -m % _SCALES_IN_16_BYTES
    return scales.new_zeros(scales.shape[1], column_stride).T[:m].copy_(scales)


def _multiply(x_codes: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    from deep_gemm import fp8_gemm_nt

    y = x_codes.new_empty(len(x_codes), len(codes), dtype=torch.bfloat16)
    fp8_gemm_nt((x_codes, x_scales), (codes, scales), y)
    return y


def _compile(m: int, n: int, k: int, device: torch.device) -> None:
    """Makes a first call of that shape, which leaves its kernel in DeepGEMM's cache on disk."""
    with torch.cuda.device(device), device:
        x_codes, codes = (torch.empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
        x_scales, scales = (torch.empty(rows, k // BLOCK) for rows in (m, -(-n // BLOCK)))
        _multiply(x_codes, by_columns(x_scales), codes, scales)
        torch.cuda.synchronize()
