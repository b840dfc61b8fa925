"""Unquantised weights on a GPU: plain rows, which PyTorch's BLAS multiplies."""

import torch
from torch import Tensor
from torch.nn import functional

from needlefish._core.activation_functions import FUNCTIONS, output_columns
from needlefish._core.invariance import is_batch_invariant
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight, quantize

# The type of the rows in each layout.
TYPES = {
    "rows:v1:torch.float32": torch.float32,
    "rows:v1:torch.float16": torch.float16,
    "rows:v1:torch.bfloat16": torch.bfloat16,
}
_LAYOUTS = {dtype: layout for layout, dtype in TYPES.items()}


def pack(weight: QuantizedWeight) -> tuple[Tensor, str]:
    return weight.codes.flatten().view(torch.uint8), _LAYOUTS[weight.codes.dtype]


def unpack(packed: Tensor, layout: str, n: int) -> QuantizedWeight:
    return quantize(_rows(packed, layout, n), UNQUANTIZED)


def linear(
    x: Tensor, packed: Tensor, layout: str, n: int, bias: Tensor | None, activation: str | None
) -> Tensor:
    rows = _rows(packed, layout, n)
    output_columns("linear", n, activation)
    if is_batch_invariant():  # BLAS chooses the order of its sums by M.
        raise ValueError(
            f"linear: batch invariance on a GPU needs a quantised weight, got {UNQUANTIZED}"
        )
    if x.device != rows.device:
        raise ValueError(f"linear: weight must be on x's device, {x.device}, got {rows.device}")
    if not x.is_floating_point() or x.shape[-1:] != rows.shape[1:]:
        raise ValueError(
            f"linear: x must be float [..., K] with K = {rows.shape[1]}, "
            f"got {x.dtype} {list(x.shape)}"
        )
    if bias is not None:
        _check_bias(bias, x, n)
    return FUNCTIONS[activation](functional.linear(x, rows.to(x.dtype), bias))


def _check_bias(bias: Tensor, x: Tensor, n: int) -> None:
    """Checks it as our kernels do, since PyTorch would broadcast it."""
    if bias.shape != (n,):
        raise ValueError(f"linear: bias must be [N] = [{n}], got {list(bias.shape)}")
    if bias.device != x.device:
        raise ValueError(f"linear: bias must be on x's device, {x.device}, got {bias.device}")
    if bias.dtype != x.dtype and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        raise ValueError(f"linear: bias must have x's type, {x.dtype}, got {bias.dtype}")


def _rows(packed: Tensor, layout: str, n: int) -> Tensor:
    return packed.view(TYPES[layout]).view(n, -1)
