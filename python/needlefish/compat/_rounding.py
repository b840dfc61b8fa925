"""Steps that upstream's quantisers share. Where they make NaN of a zero, these keep it zero."""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
FP8_TYPES = (E4M3, torch.float8_e5m2)


def divide(values: Tensor, scales: Tensor) -> Tensor:
    return torch.where(values == 0, values, values / scales)


def over(values: Tensor, divisor: float) -> Tensor:
    """A GPU divides by a Python number through its reciprocal, which can change the last bit."""
    return (values.float() / values.new_full((), divisor, dtype=torch.float32)).to(values.dtype)


def times_reciprocal(values: Tensor, scales: Tensor) -> Tensor:
    return torch.where(values == 0, values, values * scales.reciprocal())


def to_fp8(values: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)
