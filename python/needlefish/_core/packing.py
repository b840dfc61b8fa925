"""Makes the bytes of a packed weight, and brings them to its device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from needlefish._core import blas
from needlefish._core.library import ops
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight, take_rows
from needlefish._core.slicing import require_alike
from needlefish._core.transfers import STAGING_BYTES, host_bytes, staging_bytes

Packed = tuple[Tensor, str]  # The bytes and their layout.


def pack_weight(weight: QuantizedWeight, device: torch.device) -> Packed:
    if weight._stored_codes is not None:
        packed, layout = _pack_stored(weight, 0, device)
        return packed.squeeze_(0), layout
    if weight.scheme == UNQUANTIZED and device.type == "cuda":
        packed, layout = blas.pack(weight)
    else:
        packed, layout = ops._pack(*weight._operands(), device.type)
    return packed.to(device), layout


def pack_experts(experts: Sequence[QuantizedWeight], device: torch.device) -> Packed:
    packed, layout = pack_experts_on_host(experts, device.type)
    return packed.to(device), layout


def pack_experts_on_host(experts: Sequence[QuantizedWeight], family: str) -> Packed:
    require_alike(experts)
    indices = [q.group_index for q in experts if q.group_index is not None]
    stacked_indices = torch.stack(indices) if indices else None
    packed, layout = ops._plan_experts(
        *experts[0]._operands(), len(experts), stacked_indices, family
    )
    for row, expert in zip(packed, experts, strict=True):
        if expert._stored_codes is None:
            ops._pack_expert(*expert._operands(), row, layout)
        else:
            _pack_stored_into(row[None], expert, layout)
    return packed, layout


def pack_tall(weight: QuantizedWeight, experts: int, device: torch.device) -> Packed:
    """Packs experts whose rows lie one above another in `weight`."""
    if weight._stored_codes is not None:
        return _pack_stored(weight, experts, device)
    n = weight.shape[0] // experts
    return pack_experts([weight[n * e : n * (e + 1)] for e in range(experts)], device)


def _pack_stored(weight: QuantizedWeight, experts: int, device: torch.device) -> Packed:
    """Gives a row for each expert, or a single row for a weight that has no experts."""
    layout, size = ops._plan_stored(*weight._operands_but_codes(), experts, device.type)
    count = max(experts, 1)
    if device.type == "cpu":
        packed = host_bytes(count, size)
        _pack_stored_into(packed, weight, layout)
        return packed, layout
    packed = torch.empty((count, size), dtype=torch.uint8, device=device)
    n, batch = weight.shape[0] // count, max(STAGING_BYTES // size, 1)
    for first in range(0, count, batch):
        target = packed[first : first + batch]
        part = (
            weight if batch >= count else take_rows(weight, slice(n * first, n * (first + batch)))
        )
        staged = staging_bytes(*target.shape)
        _pack_stored_into(staged, part, layout)
        target.copy_(staged)
    return packed, layout


def _pack_stored_into(packed: Tensor, weight: QuantizedWeight, layout: str) -> None:
    assert weight._stored_codes is not None
    ops._pack_stored(*weight._operands_but_codes(), *weight._stored_codes.operands, packed, layout)
