"""Unquantised weights on a GPU: plain rows, which PyTorch's BLAS multiplies."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from needlefish._quantized_weight import UNQUANTIZED, QuantizedWeight, quantize

# By layout, the type of the rows.
TYPES = {f"rows:v1:{dtype}": dtype for dtype in (torch.float32, torch.float16, torch.bfloat16)}

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "none": lambda y: y,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
}


def pack(weight: QuantizedWeight) -> tuple[Tensor, str]:
    return weight.codes.flatten().view(torch.uint8), f"rows:v1:{weight.codes.dtype}"


def unpack(packed: Tensor, layout: str, n: int) -> QuantizedWeight:
    return quantize(_rows(packed, layout, n), UNQUANTIZED)


def linear(
    x: Tensor, packed: Tensor, layout: str, n: int, bias: Tensor | None, activation: str | None
) -> Tensor:
    rows = _rows(packed, layout, n)
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"linear: the activation must be relu, silu, gelu or none, got {activation!r}"
        )
    if x.device != rows.device:
        raise ValueError(f"linear: weight must be on x's device, {x.device}, got {rows.device}")
    if not x.is_floating_point() or x.shape[-1:] != rows.shape[1:]:
        raise ValueError(
            f"linear: x must be float [..., K] with K = {rows.shape[1]}, "
            f"got {x.dtype} {list(x.shape)}"
        )
    return _ACTIVATIONS[activation](functional.linear(x, rows.to(x.dtype), bias))


def _rows(packed: Tensor, layout: str, n: int) -> Tensor:
    return packed.view(TYPES[layout]).view(n, -1)
