"""What becomes of a weight's groups when a range of its columns is cut out."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from needlefish._core.scheme import SUPERBLOCK_COLUMNS, Scheme

_QUAD = 4


def cut_form(
    operation: str, scheme: Scheme, has_group_index: bool, columns: range
) -> tuple[Scheme, bool]:
    """The scheme of these columns of a weight, and whether they have a group_index."""
    start, stop = columns.start, columns.stop
    if scheme.is_sparse and (start % _QUAD or stop % _QUAD):
        raise ValueError(
            f"{operation}: {scheme} must be cut at multiples of {_QUAD}, got {start}:{stop}"
        )
    if start % SUPERBLOCK_COLUMNS or stop % SUPERBLOCK_COLUMNS:
        scheme = replace(scheme, multiplier_bits=0)
    size = scheme.group_size or stop
    if has_group_index or start % size == 0 or start // size == (stop - 1) // size:
        return scheme, has_group_index
    if scheme.takes_group_index:
        return scheme, True
    if scheme.activation_group_size:
        raise ValueError(
            f"{operation}: {scheme} must be cut between groups of {size}, got {start}:{stop}"
        )
    # Groups of this size are whole again, and repeat their scales.
    return replace(scheme, group_size=math.gcd(size, start)), False


def cut_groups(
    scheme: Scheme, group_index: Tensor | None, k: int, columns: range
) -> tuple[Scheme, slice | Tensor, Tensor | None]:
    """The scheme of these columns, the groups that they keep, and their group_index."""
    start, stop = columns.start, columns.stop
    cut, is_indexed = cut_form("QuantizedWeight", scheme, group_index is not None, columns)
    if group_index is not None:  # Absent groups stay, so that all shards have one G.
        return cut, slice(None), group_index[start:stop]
    size = scheme.group_size or k
    kept = slice(start // size, (stop - 1) // size + 1)
    if cut.group_size == scheme.group_size and not is_indexed:
        return cut, kept, None
    groups = torch.arange(start, stop, dtype=torch.int32, device="cpu") // size
    if is_indexed:
        return cut, kept, groups - kept.start
    return cut, groups[:: cut.group_size], None
