"""The raw GEMMs on the CPU. They pack on each call, so no copy can go stale."""

import torch
from torch import Tensor

from needlefish._core.activations import QuantizedActivations
from needlefish._core.linear import linear
from needlefish._core.packed_weight import pack
from needlefish._core.quantized_weight import QuantizedWeight


def multiply(x: Tensor, weight: QuantizedWeight) -> Tensor:
    return linear(x, pack(weight))


def sum_products(scheme: str, x_codes: Tensor, weight_codes: Tensor) -> Tensor:
    """Returns float32 sums with no scale, so that callers can apply theirs in upstream's order."""
    ones = torch.ones((), dtype=torch.float32, device="cpu")
    x = QuantizedActivations(x_codes, ones.repeat(*x_codes.shape[:-1], 1), dtype=torch.float32)
    return linear(x, pack(QuantizedWeight(scheme, weight_codes, ones.expand(len(weight_codes), 1))))
