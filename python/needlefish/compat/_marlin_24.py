"""Prunes, compresses and expands matrices [K, N] for 2:4 Marlin. Quads run down the columns."""

import torch
from torch import Tensor

from needlefish.compat import _quads
from needlefish.compat._checks import FLOATS, Checks, first_index
from needlefish.compat._fields import pack_fields
from needlefish.compat._marlin_packing import (
    check_codes,
    count_groups,
    pack_in_order,
    tiled_sizes,
    unpack_in_order,
)
from needlefish.compat._orders import (
    CODE_BITS,
    META,
    SPARSE,
    TILE_CHANNELS,
    TILE_INPUTS,
    sparse_scale_order,
)
from needlefish.compat._quads import QUAD

SPARSE_TILE_INPUTS = 2 * TILE_INPUTS

_KEPT_POSITIONS = {
    "1100": (0, 1),
    **dict.fromkeys(("1010", "1000"), (0, 2)),
    "1001": (0, 3),
    **dict.fromkeys(("0110", "0100"), (1, 2)),
    "0101": (1, 3),
    **dict.fromkeys(("0011", "0010", "0001", "0000"), (2, 3)),
}


def inject_24(w: Tensor, size_k: int, size_n: int) -> tuple[Tensor, Tensor]:
    """Returns `w * mask` and the mask, which keeps the two largest magnitudes of each quad."""
    check = Checks("inject_24")
    check.tensor("w", w, FLOATS, (size_k, size_n))
    check.multiple("size_k", size_k, QUAD)
    mask = _quads.two_largest_magnitudes(w.T).T.contiguous()
    return (w * mask).contiguous(), mask


def pack_to_marlin_24(
    q_w_24: Tensor, scales: Tensor, num_bits: int, group_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the stored codes, scales and metadata. The code of zero is 2^(bits - 1).

    A quad with more than two non-zeros raises, where upstream drops the excess.
    """
    check = Checks("pack_to_marlin_24")
    check_codes(check, "q_w_24", q_w_24, num_bits, ("K", "N"))
    k, n = q_w_24.shape
    check.multiple("the K of q_w_24", k, SPARSE_TILE_INPUTS)
    check.multiple("the N of q_w_24", n, TILE_CHANNELS)
    check.tensor("scales", scales, FLOATS, (count_groups(check, k, group_size), n))

    codes = q_w_24.to(torch.uint8).T
    is_nonzero = codes != 1 << num_bits - 1
    if (overfull := first_index(_quads.count_in_quads(is_nonzero) > 2)) is not None:
        place = f"more at row {overfull[1] * QUAD}, column {overfull[0]}"
        check.require(False, "q_w_24", "have at most two non-zeros in each four", place)
    patterns = _quads.look_up_patterns(is_nonzero, _KEPT_POSITIONS)
    return (
        pack_in_order(_quads.compress(codes, patterns).T, SPARSE[num_bits], num_bits),
        sparse_scale_order(len(scales)).arrange(scales),
        pack_fields(META.arrange(patterns.T), 4, torch.int16),
    )


def unpack_from_marlin_24(
    q_w_24_comp: Tensor,
    scales: Tensor,
    meta: Tensor,
    original_shape: tuple[int, int],
    group_size: int,
    num_bits: int,
) -> tuple[Tensor, Tensor]:
    """Returns the int32 codes and the scales that `pack_to_marlin_24` took."""
    check = Checks("unpack_from_marlin_24")
    check.one_of("num_bits", num_bits, CODE_BITS)
    k, n = tiled_sizes(check, "q_w_24_comp", q_w_24_comp, num_bits, SPARSE_TILE_INPUTS)
    rule = f"be {(k, n)}, as in q_w_24_comp"
    check.require(tuple(original_shape) == (k, n), "original_shape", rule, original_shape)
    check.tensor("scales", scales, FLOATS, (count_groups(check, k, group_size), n))
    check_meta(check, "meta", meta, k, n)
    codes = expand_codes(check, q_w_24_comp, "meta", meta, num_bits)
    return codes.T.contiguous().int(), sparse_scale_order(len(scales)).restore(scales)


def expand_codes(check: Checks, words: Tensor, meta_name: str, meta: Tensor, bits: int) -> Tensor:
    """Returns uint8 [N, K]."""
    patterns = unpack_in_order(meta, META, 4).T
    rule = "name two positions in order, for each column and quad"
    check.elements(_quads.is_ordered(patterns), meta_name, rule, patterns)
    return _quads.expand(unpack_in_order(words, SPARSE[bits], bits).T, patterns, 1 << bits - 1)


def check_meta(check: Checks, name: str, meta: Tensor, k: int, n: int) -> None:
    check.tensor(name, meta, (torch.int16,), (k // SPARSE_TILE_INPUTS, 2 * n))
