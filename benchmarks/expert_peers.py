"""Other libraries' grouped GEMMs, for experts.py. Like ours, they take rows sorted by expert."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from expert_layers import DTYPE, Routing, Stack, take
from torch import Tensor

from needlefish._bench.peers.deep_gemm import DeepGemm, by_columns
from needlefish._bench.peers.humming import Humming
from needlefish._bench.peers.peer import BLOCK, Product, Task, compile_in_processes
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight

_TILE_ROWS = 128  # DeepGEMM needs each expert's rows to start at a multiple of this.


class GroupedDeepGemm(DeepGemm):
    """DeepGEMM's contiguous layout."""

    note = "Its time leaves out quantising and padding x."

    def __init__(self, stack: Stack, task: Task) -> None:
        self._stack = stack
        super().__init__(stack.distinct[0], task)

    def compile_for(self, routings: Sequence[Routing]) -> None:
        shape = (len(self._stack.sources), self.n, self.k)
        heights = {len(padded_layout(routing)[1]) for routing in routings}
        compile_in_processes([partial(_compile, m, shape, self.task.device) for m in heights])

    def grouped_product(
        self, x: Tensor, tokens: QuantizedActivations | None, routing: Routing
    ) -> tuple[Product, Tensor]:
        """Also returns where each row of x is in the product's output."""
        places, experts = padded_layout(routing)
        codes = x.new_zeros(len(experts), self.k, dtype=torch.uint8)
        scales = tokens.scales.new_zeros(len(experts), self.k // BLOCK)
        codes[places], scales[places] = tokens.codes.view(torch.uint8), tokens.scales
        given = (codes.view(tokens.codes.dtype), by_columns(scales))
        return partial(_multiply, *given, experts), places

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        packed = map(super()._pack, self._stack.distinct)
        return [_for_all_experts(each, self._stack) for each in zip(*packed, strict=True)]


class GroupedHumming(Humming):
    """Humming's contiguous layout, which needs no padding."""

    note = "Its time includes quantising x, as ours does."

    def __init__(self, stack: Stack, task: Task) -> None:
        self._stack, self._expert_count = stack, len(stack.sources)
        super().__init__(stack.distinct[0], task)

    def compile_for(self, routings: Sequence[Routing]) -> None:
        self.precompile([self], [len(routing.experts) for routing in routings])

    def grouped_product(
        self, x: Tensor, tokens: QuantizedActivations | None, routing: Routing
    ) -> tuple[Product, Tensor]:
        bounds = torch.nn.functional.pad(routing.offsets.long(), (1, 0))
        return self._product(x, bounds), torch.arange(len(x), device=x.device)

    @property
    def _options(self) -> dict[str, Any]:
        return super()._options | {"gemm_type": "grouped_contiguous"}

    def _plain_tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        plain = list(map(super()._plain_tensors, self._stack.distinct))
        tensors = {
            name: _for_all_experts([each[name] for each in plain], self._stack) for name in plain[0]
        }
        if "weight_scale_2" in tensors:
            tensors["weight_scale_2"] = tensors["weight_scale_2"].flatten()
        return tensors


GroupedPeer = GroupedDeepGemm | GroupedHumming
PEERS = {"deepgemm": GroupedDeepGemm, "humming": GroupedHumming}


def padded_layout(routing: Routing) -> tuple[Tensor, Tensor]:
    """Returns each row's place among the padded rows, and each of those rows' expert, or -1."""
    padding = -routing.counts % _TILE_ROWS
    padding_before = padding.cumsum(0) - padding
    rows = len(routing.experts)
    places = torch.arange(rows, device=padding.device) + padding_before[routing.experts]
    experts = routing.offsets.new_full((rows + int(padding.sum()),), -1)
    experts[places] = routing.experts.int()
    return places, experts


def _for_all_experts(distinct: Sequence[Tensor], stack: Stack) -> Tensor:
    as_bytes = torch.stack([each.contiguous().view(torch.uint8) for each in distinct])
    return take(as_bytes.view(distinct[0].dtype), stack.sources)


def _multiply(
    x_codes: Tensor, x_scales: Tensor, experts: Tensor, codes: Tensor, scales: Tensor
) -> Tensor:
    from deep_gemm import m_grouped_fp8_gemm_nt_contiguous

    y = x_codes.new_empty(len(x_codes), codes.shape[1], dtype=DTYPE)
    m_grouped_fp8_gemm_nt_contiguous((x_codes, x_scales), (codes, scales), y, experts)
    return y


def _compile(m: int, shape: tuple[int, int, int], device: torch.device) -> None:
    """Makes a first call of that shape, which leaves its kernel in DeepGEMM's cache on disk."""
    count, n, k = shape
    with torch.cuda.device(device), device:
        x_codes, codes = (torch.empty(each, dtype=torch.float8_e4m3fn) for each in ((m, k), shape))
        x_scales = by_columns(torch.empty(m, k // BLOCK))
        scales = torch.empty(count, -(-n // BLOCK), k // BLOCK)
        _multiply(x_codes, x_scales, torch.zeros(m, dtype=torch.int32), codes, scales)
        torch.cuda.synchronize()
