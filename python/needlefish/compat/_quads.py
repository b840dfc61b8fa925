"""2:4 sparsity along the last dimension. A pattern is the nibble `first + 4 * second`."""

from itertools import combinations

import torch
from torch import Tensor

QUAD = 4


def quads_of(values: Tensor) -> Tensor:
    return torch.unflatten(values, -1, (-1, QUAD))


def two_largest_magnitudes(values: Tensor) -> Tensor:
    """A mask. Ties go to the higher position, and NaN counts as infinite."""
    keys = quads_of(values).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    wins = torch.zeros_like(keys, dtype=torch.uint8)
    for low, high in combinations(range(QUAD), 2):
        high_wins = keys[..., high] >= keys[..., low]
        wins[..., high] += high_wins
        wins[..., low] += ~high_wins
    return (wins >= 2).flatten(-2)


def look_up_patterns(is_nonzero: Tensor, positions: dict[str, tuple[int, int]]) -> Tensor:
    """The keys of `positions` are quads of `is_nonzero`, such as "1001", with position 0 first."""
    table = [0] * 2**QUAD
    for key, (first, second) in positions.items():
        table[int(key[::-1], 2)] = first + QUAD * second
    flags = quads_of(is_nonzero).to(torch.uint8)
    masks = flags[..., 0] | flags[..., 1] << 1 | flags[..., 2] << 2 | flags[..., 3] << 3
    return torch.tensor(table, dtype=torch.uint8, device=masks.device)[masks.int()]


def is_ordered(patterns: Tensor) -> Tensor:
    return patterns % QUAD < patterns // QUAD


def count_in_quads(mask: Tensor) -> Tensor:
    return quads_of(mask).sum(-1, dtype=torch.uint8)


def compress(values: Tensor, patterns: Tensor) -> Tensor:
    """[..., K] to [..., K / 2]."""
    return quads_of(values).gather(-1, _positions(patterns)).flatten(-2)


def expand(kept: Tensor, patterns: Tensor, zero: int) -> Tensor:
    """[..., K / 2] to [..., K], with `zero` in the other positions."""
    quads = kept.new_full((*patterns.shape, QUAD), zero)
    return quads.scatter_(-1, _positions(patterns), kept.unflatten(-1, (-1, 2))).flatten(-2)


def _positions(patterns: Tensor) -> Tensor:
    return torch.stack((patterns % QUAD, patterns // QUAD), dim=-1).long()
