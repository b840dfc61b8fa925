"""PyTorch's kernels for an x that is already quantised."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from needlefish._bench.peers.peer import BLOCK, Peer, Product, Task
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight


def _has_bytes_on_both_sides(task: Task) -> bool:
    """Whether the weight and x are both int8 or both FP8, with one scale a row."""
    scheme = task.scheme
    is_alike = scheme.quantizes_activations and scheme.is_integer == scheme.has_integer_activations
    has_rows = task.has_byte_rows and not scheme.activation_group_size
    return is_alike and has_rows and task.has_plain_tokens


def _is_w8a8(task: Task) -> bool:
    return _has_bytes_on_both_sides(task) and task.is_plain and task.scheme.is_integer


def _with_rows(values: Tensor, rows: int) -> Tensor:
    """Repeats the rows until there are that many, for a kernel that cannot take just any M."""
    index = torch.arange(rows, device=values.device) % len(values)
    return values.contiguous().view(torch.uint8)[index].view(values.dtype)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


class TorchFp8(Peer):
    name = "PyTorch FP8"

    @staticmethod
    def runs(task: Task) -> bool:
        has_rows = _has_bytes_on_both_sides(task) and task.is_plain and not task.scheme.is_integer
        return has_rows or task.has_fp8_blocks

    @property
    def _has_two_scales(self) -> bool:
        return self.task.scheme.per_tensor and self.task.scheme.has_input_scale

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        scales = weight.scales.to(self.task.device, torch.float32)
        if self.task.has_fp8_blocks:
            scales = scales[::BLOCK].contiguous().T
        else:
            scales = scales[0, 0] if self._has_two_scales else scales.view(1, self.n)
        return self._byte_codes(weight).T, scales

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        assert tokens is not None
        m, codes, x_scales = len(x), tokens.codes, tokens.scales
        if self.task.has_fp8_blocks:
            codes, x_scales = (_with_rows(each, _round_up(m, 4)) for each in (codes, x_scales))
            x_scales = x_scales.T.contiguous().T
        elif self._has_two_scales:
            x_scales = x_scales[0, 0]
        fast_accum = self.task.fast_accum
        return lambda weight, scales: torch._scaled_mm(
            codes, weight, x_scales, scales, out_dtype=x.dtype, use_fast_accum=fast_accum
        )[:m]


class _Unscaled(Peer):
    """A kernel that only sums the products of codes."""

    applies_scales = False

    def __init__(self, weight: QuantizedWeight, task: Task) -> None:
        super().__init__(weight, task)
        self._scales = weight.scales.T.to(task.device, torch.float32)

    def finish(self, output: Tensor, tokens: QuantizedActivations | None) -> Tensor:
        assert tokens is not None
        sums = output[: len(tokens.scales)]
        return (sums * tokens.scales).mul_(self._scales).to(self.task.dtype)


class TorchInt8(_Unscaled):
    name = "PyTorch int8"

    @staticmethod
    def runs(task: Task) -> bool:
        return _is_w8a8(task)

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        return [self._byte_codes(weight).T]

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        assert tokens is not None
        codes = _with_rows(tokens.codes, max(_round_up(len(x), 8), 32))
        # The sums pass as floats, so that they can be filled with NaN before the timed calls.
        return lambda weight: torch._int_mm(codes, weight).view(torch.float32)

    def finish(self, output: Tensor, tokens: QuantizedActivations | None) -> Tensor:
        return super().finish(output.view(torch.int32), tokens)


class TorchSparse(_Unscaled):
    """cuSPARSELt, with the algorithm that its own search finds for each M."""

    name = "PyTorch 2:4"

    @staticmethod
    def runs(task: Task) -> bool:
        return _has_bytes_on_both_sides(task) and task.scheme.is_sparse

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        self._require_multiples(32, 32)
        return [torch._cslt_compress(self._byte_codes(weight))]

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        assert tokens is not None
        codes = _with_rows(tokens.codes, _round_up(len(x), 16)).T
        # No bias or scale. Sums of codes would overflow float16. y is transposed, to [M, N].
        options = (None, None, torch.bfloat16, True)
        library: Any = torch._C._cusparselt
        *choice, _ = library.mm_search(self.tensors[0], codes, *options)
        return lambda weight: torch._cslt_sparse_mm(weight, codes, *options, *choice)


class OneDnn(Peer):
    """The kernel takes one scale for all of x, so it is given codes of its own."""

    name = "oneDNN int8"
    devices = ("cpu",)

    @staticmethod
    def runs(task: Task) -> bool:
        return _is_w8a8(task)

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        return self._byte_codes(weight), weight.scales[:, 0].float()

    def copy(self) -> Sequence[Any]:
        codes, scales = self.tensors
        zero_points = torch.zeros(self.n, dtype=torch.int64)
        return torch.ops.onednn.qlinear_prepack(codes.clone(), None), scales.clone(), zero_points

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        scale = x.abs().max().item() / 127
        codes = (x.float() / scale + 128).round().byte()
        output: tuple[Any, ...] = (1.0, 0, x.dtype, "none", [], "")
        multiply = torch.ops.onednn.qlinear_pointwise
        return lambda *weight: multiply(codes, scale, 128, *weight, None, *output)
