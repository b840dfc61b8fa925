"""Shares a QuantizedWeight among ranks, and joins several by rows. No value changes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from needlefish._core.checks import first_difference
from needlefish._core.column_cuts import cut_form
from needlefish._core.quantized_weight import (
    ROW_NAMES,
    QuantizedWeight,
    held,
    same_bits,
    take_rows,
    with_fields,
    with_scheme,
)
from needlefish._core.scheme import Scheme
from needlefish._core.stored_codes import StoredCodes

_SHARED_FIELDS = ("group_index", "input_scale", "input_zero_point")


def share_of_columns(weight: QuantizedWeight, rank: int, ranks: int) -> QuantizedWeight:
    """If any rank's share cannot be cut, every rank fails alike, and none waits for another."""
    if ranks == 1:
        return weight
    k = weight.shape[1]
    share_forms(Scheme.parse(weight.scheme), k, weight.group_index is not None, ranks)
    return weight[:, k // ranks * rank : k // ranks * (rank + 1)]


def share_of_rows(weight: QuantizedWeight, rank: int, ranks: int, pieces: int) -> QuantizedWeight:
    """The rank's equal share of each of so many equal runs of rows."""
    rows = torch.arange(weight.shape[0], device="cpu").view(pieces, ranks, -1)
    return take_rows(weight, rows[:, rank].flatten())


def share_forms(
    scheme: Scheme, k: int, has_group_index: bool, ranks: int
) -> set[tuple[Scheme, bool]]:
    """The scheme of each rank's equal share of the columns, and whether it has a group_index."""
    each = k // ranks
    shares = (range(each * rank, each * (rank + 1)) for rank in range(ranks))
    operation = f"{ranks} ranks cannot share K = {k}"
    return {cut_form(operation, scheme, has_group_index, columns) for columns in shares}


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    return weights[0] if len(weights) == 1 else _join(weights, torch.cat)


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


def in_common_form(weights: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """Gives weights that were stored alike one scheme again.

    Decoding drops zero points that say nothing, and a wrong guess of 2:4, layer by layer.
    """
    schemes = [Scheme.parse(weight.scheme) for weight in weights]
    if not all(scheme.prunes_weights for scheme in schemes):
        schemes = [replace(s, sparsity="none") if s.prunes_weights else s for s in schemes]
    asymmetric = next((scheme for scheme in schemes if scheme.has_zero_points), None)
    return [with_scheme(w, asymmetric or s) for w, s in zip(weights, schemes, strict=True)]


def require_alike(experts: Sequence[QuantizedWeight]) -> None:
    forms = [
        {**_form(q), "N": q.shape[0], "having a group_index": q.group_index is not None}
        for q in experts
    ]
    for index, form in enumerate(forms):
        if reason := first_difference(forms[0], form):
            raise ValueError(f"pack: experts 0 and {index} {reason}")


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
        for name in ROW_NAMES
        if name != "codes" and getattr(weights[0], name) is not None
    }
    if StoredCodes.can_join(codes := [held(weight, "codes") for weight in weights]):
        return with_fields(weights[0], codes=StoredCodes.join(codes, join), **fields)
    return with_fields(weights[0], codes=join([weight.codes for weight in weights]), **fields)
