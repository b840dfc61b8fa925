"""CUTLASS's 2:4 FP8 form for sm90: the kept values, and metadata in an order of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from needlefish.compat import _quads
from needlefish.compat._checks import FLOATS, Checks, first_index
from needlefish.compat._fields import pack_fields, unpack_fields
from needlefish.compat._quads import QUAD
from needlefish.compat._registration import Plan, operator
from needlefish.compat._rounding import E4M3, FP8_TYPES, times_reciprocal, to_fp8

# The metadata is padded to whole blocks, and the values to whole steps.
_BLOCK_ROWS, _BLOCK_INPUTS = 64, 128
_STEP_INPUTS = 32
_BYTE_INPUTS = 2 * QUAD
_MAGNITUDE_BITS = 0x7F

_KEPT_POSITIONS = {
    "1100": (0, 1),
    "1010": (0, 2),
    "0110": (1, 2),
    **dict.fromkeys(("1001", "1000", "0001"), (0, 3)),
    **dict.fromkeys(("0101", "0100"), (1, 3)),
    **dict.fromkeys(("0011", "0010"), (2, 3)),
    "0000": (0, 0),
}
_SORTING_NETWORK = ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2))


@operator
def to_sparse_semi_structured_cutlass_sm9x_f8(weight: Tensor) -> Plan[tuple[Tensor, Tensor]]:
    """Returns the kept values and the metadata of an FP8 [M, K] matrix that is already 2:4."""
    check = Checks("to_sparse_semi_structured_cutlass_sm9x_f8")
    check.tensor("weight", weight, FP8_TYPES, ("M", "K"))
    check.multiple("the K of weight", weight.shape[1], QUAD)

    def run() -> tuple[Tensor, Tensor]:
        codes = weight.view(torch.uint8)
        is_nonzero = codes & _MAGNITUDE_BITS != 0
        if (overfull := first_index(_quads.count_in_quads(is_nonzero) > 2)) is not None:
            place = f"more at row {overfull[0]}, column {overfull[1] * QUAD}"
            check.require(False, "weight", "have at most two non-zeros in each four", place)
        patterns = _quads.look_up_patterns(is_nonzero, _KEPT_POSITIONS)
        return _stored(_quads.compress(codes * is_nonzero, patterns).view(weight.dtype), patterns)

    return Plan(_empty(weight, weight.dtype), run)


@operator
def sparse24_sm90_sparsify(
    input: Tensor,
    metadata_fmt: str,
    activation: str,
    sp_selection_algo: str,
    *,
    dtype: torch.dtype | None = None,
    scale: Tensor | None = None,
) -> Plan[tuple[Tensor, Tensor]]:
    """Keeps two in each four of [M, K], then applies `activation` and divides by `scale`."""
    check = Checks("sparse24_sm90_sparsify")
    check.tensor("input", input, FLOATS, ("M", "K"))
    check.multiple("the K of input", input.shape[1], QUAD)
    check.one_of("metadata_fmt", metadata_fmt, ("cutlass",))
    check.one_of("activation", activation, ("identity", "srelu"))
    check.one_of("sp_selection_algo", sp_selection_algo, ("largest", "largest_abs"))
    check.one_of("dtype", dtype, (E4M3,))
    if scale is not None:
        check.tensor("scale", scale, (torch.float32,), (input.shape[0], 1))

    def run() -> tuple[Tensor, Tensor]:
        patterns = _patterns_of_largest(input if sp_selection_algo == "largest" else input.abs())
        kept = _quads.compress(input, patterns).float()
        if activation == "srelu":
            kept = kept.relu().square()
        return _stored(to_fp8(kept if scale is None else times_reciprocal(kept, scale)), patterns)

    return Plan(_empty(input, E4M3), run)


def check_stored(
    check: Checks, names: tuple[str, str], packed: Tensor, meta: Tensor, k: int
) -> None:
    check.tensor(names[0], packed, (E4M3,), ("M", _round_up(k, _STEP_INPUTS) // 2))
    check.tensor(names[1], meta, (torch.uint8,), _meta_shape(packed.shape[0], k))


def expand_stored(
    check: Checks, names: tuple[str, str], packed: Tensor, meta: Tensor, k: int
) -> Tensor:
    """Returns the bytes of the [M, K] matrix."""
    row_bytes = _BLOCK_INPUTS // _BYTE_INPUTS
    blocks = meta.reshape(meta.shape[1] // row_bytes, len(meta), row_bytes)
    patterns = unpack_fields(blocks.transpose(0, 1).flatten(1), 4)[: len(packed), : k // QUAD]
    kept = packed.view(torch.uint8)
    is_zero = kept & _MAGNITUDE_BITS == 0
    is_input = torch.arange(kept.shape[1], device=kept.device) < k // 2
    check.elements(is_zero | is_input, names[0], f"be zero beyond K = {k}", packed)
    is_empty = is_zero[:, : k // 2].unflatten(1, (-1, 2)).all(dim=2)
    rule = "name two positions in order, for each row and quad that has a non-zero"
    check.elements(_quads.is_ordered(patterns) | is_empty, names[1], rule, patterns)
    return _quads.expand(kept[:, : k // 2], patterns, 0)


def _patterns_of_largest(values: Tensor) -> Tensor:
    """Upstream's sorting network, which exchanges equal keys, and so settles ties."""
    keys = list(_quads.quads_of(values).unbind(-1))
    positions = [torch.full_like(keys[0], i, dtype=torch.uint8) for i in range(QUAD)]
    for i, j in _SORTING_NETWORK:
        stay = keys[i] < keys[j]
        for slots in (keys, positions):
            slots[i], slots[j] = slots[i].where(stay, slots[j]), slots[j].where(stay, slots[i])
    return positions[2].minimum(positions[3]) + QUAD * positions[2].maximum(positions[3])


def _stored(kept: Tensor, patterns: Tensor) -> tuple[Tensor, Tensor]:
    """The metadata has 16 bytes for each row of the first 128 inputs, then of the next."""
    m, k = len(kept), 2 * kept.shape[1]
    packed = F.pad(kept.view(torch.uint8), (0, -k % _STEP_INPUTS // 2)).contiguous()
    rows = F.pad(patterns, (0, -k % _BLOCK_INPUTS // QUAD, 0, -m % _BLOCK_ROWS))
    blocks = rows.unflatten(1, (-1, _BLOCK_INPUTS // QUAD)).transpose(0, 1)
    return packed.view(kept.dtype), pack_fields(blocks, 4, torch.uint8).view(_meta_shape(m, k))


def _empty(dense: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    m, k = dense.shape
    return (
        dense.new_empty((m, _round_up(k, _STEP_INPUTS) // 2), dtype=dtype),
        dense.new_empty(_meta_shape(m, k), dtype=torch.uint8),
    )


def _meta_shape(m: int, k: int) -> tuple[int, int]:
    return _round_up(m, _BLOCK_ROWS), _round_up(k, _BLOCK_INPUTS) // _BYTE_INPUTS


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step
