"""What becomes of a weight's groups when a range of its columns is cut out."""

import math

import torch
from torch import Tensor

from needlefish._core.scheme import describe_scheme

_QUAD = 4


def cut_form(scheme: str, has_group_index: bool, columns: range) -> tuple[str, bool]:
    """The scheme of these columns of a weight, and whether they have a group_index."""
    start, stop = columns.start, columns.stop
    facts = describe_scheme("QuantizedWeight", scheme)
    if facts.is_sparse and (start % _QUAD or stop % _QUAD):
        raise ValueError(
            f"QuantizedWeight: {scheme} must be cut at multiples of {_QUAD}, got {start}:{stop}"
        )
    size = facts.group_size or stop
    if has_group_index or start % size == 0 or start // size == (stop - 1) // size:
        return scheme, has_group_index
    if facts.takes_group_index:
        return scheme, True
    if facts.activation_group_size:
        raise ValueError(
            f"QuantizedWeight: {scheme} must be cut between groups of {size}, got {start}:{stop}"
        )
    smaller = math.gcd(size, start)  # Groups this size are whole again, and repeat their scales.
    option = f"-b{facts.block_rows}x" if facts.block_rows else "-g"
    return scheme.replace(f"{option}{size}", f"{option}{smaller}"), False


def cut_groups(
    scheme: str, group_index: Tensor | None, k: int, columns: range
) -> tuple[str, slice | Tensor, Tensor | None]:
    """The scheme of these columns, the groups that they keep, and their group_index."""
    start, stop = columns.start, columns.stop
    cut_scheme, is_indexed = cut_form(scheme, group_index is not None, columns)
    if group_index is not None:  # Absent groups stay, so that all shards have one G.
        return cut_scheme, slice(None), group_index[start:stop]
    size = describe_scheme("QuantizedWeight", scheme).group_size or k
    kept = slice(start // size, (stop - 1) // size + 1)
    if cut_scheme == scheme and not is_indexed:
        return cut_scheme, kept, None
    groups = torch.arange(start, stop, dtype=torch.int32, device="cpu") // size
    if is_indexed:
        return cut_scheme, kept, groups - kept.start
    return cut_scheme, groups[:: math.gcd(size, start)], None
