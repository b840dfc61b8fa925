"""Moves codes [K, N] and scales [G, N] into GPTQ's, AWQ's and dense Marlin's layouts."""

import torch
from torch import Tensor

from needlefish.compat._checks import INT32, INTEGERS, Checks
from needlefish.compat._fields import pack_fields, unpack_fields
from needlefish.compat._orders import (
    CODE_BITS,
    DENSE,
    TILE_CHANNELS,
    TILE_INPUTS,
    WORD,
    Order,
    scale_order,
)
from needlefish.compat._registration import Plan, operator
from needlefish.compat._rounding import E4M3


def gptq_pack(q_w: Tensor, num_bits: int, size_k: int, size_n: int) -> Tensor:
    """Returns int32 [K * bits / 32, N]."""
    check = Checks("gptq_pack")
    check_codes(check, "q_w", q_w, num_bits, (size_k, size_n))
    check.multiple("size_k", size_k, 32 // num_bits)
    return pack_fields(q_w.T, num_bits).T.contiguous()


def awq_pack(q_w: Tensor, num_bits: int, size_k: int, size_n: int) -> Tensor:
    """Returns int32 [K, N * bits / 32]."""
    check = Checks("awq_pack")
    check_codes(check, "q_w", q_w, num_bits, (size_k, size_n))
    check.multiple("size_n", size_n, 32 // num_bits)
    return pack_in_order(q_w, WORD[num_bits], num_bits)


def pack_fp8_to_int32(fp8_tensor: Tensor) -> Tensor:
    """Returns E4M3 [K, N] as `gptq_pack` would its bytes."""
    check = Checks("pack_fp8_to_int32")
    check.tensor("fp8_tensor", fp8_tensor, (E4M3,), ("K", "N"))
    check.multiple("the K of fp8_tensor", fp8_tensor.shape[0], 4)
    return gptq_pack(fp8_tensor.view(torch.uint8), 8, *fp8_tensor.shape)


def get_weight_perm(num_bits: int) -> Tensor:
    """Returns the dense layout's table for `marlin_weights`."""
    Checks("get_weight_perm").one_of("num_bits", num_bits, CODE_BITS)
    return _element_numbers().flatten()[DENSE[num_bits].sources]


def marlin_weights(q_w: Tensor, size_k: int, size_n: int, num_bits: int, perm: Tensor) -> Tensor:
    """Returns int32 [K / 16, N * bits / 2]. Field f of each tile takes its element `perm[f]`."""
    check = Checks("marlin_weights")
    check_codes(check, "q_w", q_w, num_bits, (size_k, size_n))
    _check_tiles(check, size_k, size_n)
    table_check = Checks("marlin_weights")  # The table may be on another device.
    table_check.tensor("perm", perm, INTEGERS, (TILE_INPUTS * TILE_CHANNELS,))
    check_permutation(table_check, "perm", perm)
    places = perm.cpu().argsort()[_element_numbers()]
    return pack_in_order(q_w, Order.of(places), num_bits)


def marlin_permute_scales(s: Tensor, size_k: int, size_n: int, group_size: int) -> Tensor:
    """Returns [G, N] scales in the order that dense Marlin reads."""
    check = Checks("marlin_permute_scales")
    check.multiple("size_n", size_n, TILE_CHANNELS)
    check.require(group_size == -1 or group_size > 0, "group_size", "be -1 or positive", group_size)
    is_grouped = 0 < group_size < size_k
    # A shard of K has the scales of the whole layer, so K does not give their number.
    check.tensor("s", s, shape=("G" if is_grouped else 1, size_n))
    check.require(not is_grouped or len(s) > 1, "s", "have a row for each group", list(s.shape))
    return scale_order(len(s)).arrange(s)


@operator
def gptq_marlin_repack(
    b_q_weight: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int
) -> Plan[Tensor]:
    """From `gptq_pack`'s layout to dense Marlin's. Unless `perm` is empty, row k is `perm[k]`."""
    check = Checks("gptq_marlin_repack")
    check.one_of("num_bits", num_bits, CODE_BITS)
    _check_tiles(check, size_k, size_n)
    check.tensor("b_q_weight", b_q_weight, INT32, ("size_k * num_bits / 32", "size_n"))
    check.size("size_k", size_k, b_q_weight.shape[0] * 32 // num_bits, "b_q_weight")
    check.size("size_n", size_n, b_q_weight.shape[1], "b_q_weight")
    check.tensor("perm", perm)
    if perm.numel():
        check.tensor("perm", perm, INT32, (size_k,))

    def run() -> Tensor:
        codes = unpack_fields(b_q_weight.T, num_bits).T
        if perm.numel():
            check.below("perm", perm, size_k)
            codes = codes[perm]
        return pack_in_order(codes, DENSE[num_bits], num_bits)

    return Plan(_empty_tiles(b_q_weight, size_k, size_n, num_bits), run)


@operator
def awq_marlin_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Plan[Tensor]:
    """From `awq_pack`'s layout to dense Marlin's."""
    check = Checks("awq_marlin_repack")
    check.one_of("num_bits", num_bits, CODE_BITS)
    _check_tiles(check, size_k, size_n)
    check.tensor("b_q_weight", b_q_weight, INT32, ("size_k", "size_n * num_bits / 32"))
    check.size("size_k", size_k, b_q_weight.shape[0], "b_q_weight")
    check.size("size_n", size_n, b_q_weight.shape[1] * 32 // num_bits, "b_q_weight")

    def run() -> Tensor:
        codes = unpack_in_order(b_q_weight, WORD[num_bits], num_bits)
        return pack_in_order(codes, DENSE[num_bits], num_bits)

    return Plan(_empty_tiles(b_q_weight, size_k, size_n, num_bits), run)


def pack_in_order(codes: Tensor, order: Order, bits: int) -> Tensor:
    return pack_fields(order.arrange(codes.to(torch.uint8)), bits)


def unpack_in_order(words: Tensor, order: Order, bits: int) -> Tensor:
    return order.restore(unpack_fields(words, bits))


def check_codes(
    check: Checks, name: str, codes: Tensor, num_bits: int, shape: tuple[int | str, int | str]
) -> None:
    check.one_of("num_bits", num_bits, CODE_BITS)
    check.tensor(name, codes, INTEGERS, shape)
    check.below(name, codes, 1 << num_bits)


def count_groups(check: Checks, k: int, group_size: int) -> int:
    if group_size == -1:
        return 1
    divides = group_size > 0 and k % group_size == 0
    check.require(divides, "group_size", f"be -1 or divide K = {k}", group_size)
    return k // group_size


def tiled_sizes(
    check: Checks, name: str, words: Tensor, bits: int, row_inputs: int = TILE_INPUTS
) -> tuple[int, int]:
    """The K and N of codes in tiles."""
    check.tensor(name, words, INT32, (f"K / {row_inputs}", f"{bits // 2} N"))
    rows, columns = words.shape
    tile_words = TILE_INPUTS * TILE_CHANNELS * bits // 32
    check.multiple(f"the rows of {name}", rows, 1)
    check.multiple(f"the columns of {name}", columns, tile_words)
    return rows * row_inputs, columns // tile_words * TILE_CHANNELS


def check_permutation(check: Checks, name: str, perm: Tensor) -> None:
    check.below(name, perm, len(perm))
    check.elements(perm.bincount()[perm.long()] == 1, name, "hold each index once", perm)


def _check_tiles(check: Checks, size_k: int, size_n: int) -> None:
    check.multiple("size_k", size_k, TILE_INPUTS)
    check.multiple("size_n", size_n, TILE_CHANNELS)


def _empty_tiles(like: Tensor, k: int, n: int, bits: int) -> Tensor:
    return like.new_empty((k // TILE_INPUTS, n * TILE_INPUTS * bits // 32))


def _element_numbers() -> Tensor:
    """[16, 64]. Upstream counts a tile's elements through four squares of 16 by 16."""
    squares = torch.arange(TILE_INPUTS * TILE_CHANNELS, device="cpu").view(-1, TILE_INPUTS, 16)
    return squares.transpose(0, 1).flatten(1)
