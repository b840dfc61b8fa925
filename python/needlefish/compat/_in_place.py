"""The raw GEMMs on a GPU, whose kernels read upstream's layouts where they lie.

Nothing here reads a value, so a call never waits for the device.
"""

from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from needlefish._core.library import ops

HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 16

Operand = TypeVar("Operand")


class Product(NamedTuple):
    """The arguments of the operator. `ForeignCall`, in the GPU's back end, describes them."""

    form: str
    x: Tensor
    n: int
    codes: Tensor
    patterns: Tensor | None = None
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    channel_scales: Tensor | None = None
    groups: Tensor | None = None
    source_columns: Tensor | None = None
    x_scales: Tensor | None = None
    bias: Tensor | None = None


def multiply(y: Tensor, product: Product) -> Tensor:
    """Fills y. An operand that is strided or unaligned is copied for this call."""
    if y.numel() > 0:
        form, x, *rest = product  # The kernels take a 16-bit x with any strides.
        x = _aligned(product.x) if product.x.element_size() == 1 else x
        run(y, Product._make((form, x, *map(_aligned, rest))))
    return y


def run(y: Tensor, product: Product) -> None:
    ops._foreign_linear_into(y, *product)


def with_scales(product: Product, scales: Tensor, groups: Tensor | None = None) -> Product:
    """`scales` is [G, N]. `groups` has each input's group, unless they are equal and in order."""
    count, k = len(scales), product.x.shape[1]
    if count == 1 and product.channel_scales is None:
        return product._replace(channel_scales=scales)
    if groups is None and not ops._fits_slots(k // count, product.patterns is not None):
        groups = torch.arange(k, dtype=torch.int32, device=scales.device) // (k // count)
    return product._replace(scales=scales, groups=groups)


def _aligned(operand: Operand) -> Operand:
    if not isinstance(operand, Tensor):
        return operand
    if operand.is_contiguous() and operand.data_ptr() % _ALIGNMENT == 0:
        return operand
    return cast(Operand, operand.clone(memory_format=torch.contiguous_format))
