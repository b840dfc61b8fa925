"""Cuts a QuantizedWeight by rows or columns, and joins several by rows. No value changes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from needlefish._checks import first_difference
from needlefish._quantized_weight import QuantizedWeight, same_bits
from needlefish._scheme_facts import describe_scheme

_ROW_FIELDS = ("codes", "scales", "zero_points", "channel_scales")
_SHARED_FIELDS = ("group_index", "input_scale", "input_zero_point")
_QUAD = 4


def sliced(weight: QuantizedWeight, index: object) -> QuantizedWeight:
    parts = index if isinstance(index, tuple) else (index, slice(None))
    if len(parts) != 2 or not all(isinstance(part, slice) for part in parts):
        raise TypeError(f"QuantizedWeight: an index must be one slice or two, got {index!r}")
    rows, columns = (range(size)[part] for size, part in zip(weight.shape, parts, strict=True))
    if not rows or not columns or rows.step < 1 or columns.step != 1:
        raise ValueError(
            "QuantizedWeight: slices must run forwards and not be empty, and that of columns must "
            f"have no step, got {index!r} for the shape {list(weight.shape)}"
        )
    kept = slice(rows.start, rows.stop, min(rows.step, weight.shape[0]))  # A stride could overflow.
    fields = {name: t[kept] for name in _ROW_FIELDS if (t := getattr(weight, name)) is not None}
    fields["codes"] = fields["codes"][:, columns.start : columns.stop]
    fields["scheme"], groups, fields["group_index"] = _groups_of(weight, columns)
    for name in fields.keys() & {"scales", "zero_points"}:
        fields[name] = fields[name][:, groups]
    return replace(weight, **fields)


def share_of_columns(weight: QuantizedWeight, rank: int, ranks: int) -> QuantizedWeight:
    """If any rank's share cannot be cut, every rank fails alike, and none waits for another."""
    if ranks == 1:
        return weight
    k = weight.shape[1]
    share_forms(weight.scheme, k, weight.group_index is not None, ranks)
    return weight[:, k // ranks * rank : k // ranks * (rank + 1)]


def share_forms(scheme: str, k: int, has_group_index: bool, ranks: int) -> set[tuple[str, bool]]:
    """Of the ranks' equal shares of the columns: each scheme, and whether it has a group_index."""
    each = k // ranks
    shares = (range(each * rank, each * (rank + 1)) for rank in range(ranks))
    try:
        return {_cut_form(scheme, has_group_index, columns) for columns in shares}
    except ValueError as error:
        rule = str(error).removeprefix("QuantizedWeight: ")
        raise ValueError(f"{ranks} ranks cannot share K = {k}: {rule}") from None


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    return _join(weights, torch.cat)


def interleave(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight:
    """The gate in even rows, as gated activations take it."""
    if gate.shape != up.shape:
        raise ValueError(
            f"gate and up must have one shape, got {list(gate.shape)} and {list(up.shape)}"
        )
    return _join([gate, up], lambda parts: torch.stack(parts, dim=1).flatten(0, 1))


def difference(weights: Sequence[QuantizedWeight]) -> str | None:
    """Why their rows cannot be joined, if they cannot."""
    first, *others = weights
    for other in others:
        if reason := first_difference(_form(first), _form(other)):
            return reason
        for name in _SHARED_FIELDS:
            if not same_bits(getattr(first, name), getattr(other, name)):
                return f"must agree on {name}, got different ones"
    return None


def require_alike(experts: Sequence[QuantizedWeight]) -> None:
    forms = [
        {**_form(q), "N": q.shape[0], "having a group_index": q.group_index is not None}
        for q in experts
    ]
    for index, form in enumerate(forms):
        if reason := first_difference(forms[0], form):
            raise ValueError(f"pack: experts 0 and {index} {reason}")


def _cut_form(scheme: str, has_group_index: bool, columns: range) -> tuple[str, bool]:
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


def _groups_of(
    weight: QuantizedWeight, columns: range
) -> tuple[str, slice | Tensor, Tensor | None]:
    """The scheme of these columns, the groups that they keep, and their group_index."""
    start, stop = columns.start, columns.stop
    scheme, is_indexed = _cut_form(weight.scheme, weight.group_index is not None, columns)
    if weight.group_index is not None:  # Absent groups stay, so that all shards have one G.
        return scheme, slice(None), weight.group_index[start:stop]
    size = describe_scheme("QuantizedWeight", weight.scheme).group_size or weight.shape[1]
    kept = slice(start // size, (stop - 1) // size + 1)
    if scheme == weight.scheme and not is_indexed:
        return scheme, kept, None
    groups = torch.arange(start, stop, dtype=torch.int32, device="cpu") // size
    if is_indexed:
        return scheme, kept, groups - kept.start
    return scheme, groups[:: math.gcd(size, start)], None


def _form(weight: QuantizedWeight) -> dict[str, object]:
    channel_scales = "divide" if weight.channel_scales_divide else "multiply"
    return {
        "the scheme": weight.scheme,
        "K": weight.shape[1],
        "G": weight.scales.shape[1],
        "the scales' type": weight.scales.dtype,
        "channel_scales": None if weight.channel_scales is None else channel_scales,
    }


def _join(
    weights: Sequence[QuantizedWeight], join: Callable[[list[Tensor]], Tensor]
) -> QuantizedWeight:
    if reason := difference(weights):
        raise ValueError(f"weights that are joined {reason}")
    fields: dict[str, Any] = {
        name: join([getattr(weight, name) for weight in weights])
        for name in _ROW_FIELDS
        if getattr(weights[0], name) is not None
    }
    return replace(weights[0], **fields)
