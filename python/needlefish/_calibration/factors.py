"""Factors the curvature of a layer's loss, however ill-conditioned it is."""

from typing import NamedTuple

import torch
from torch import Tensor

_EXTRA_DAMPINGS = (0.01, 0.1, 1.0, 10.0)


class BlockFactors(NamedTuple):
    """A batch of matrices, each as M B Bᵀ Mᵀ. M and B are lower triangular."""

    between: Tensor  # M, [batch, size, size]. Its diagonal blocks are identities.
    within: Tensor  # B, which has only diagonal blocks: [batch, blocks, width, width].


def cholesky(matrix: Tensor) -> Tensor:
    """Damps a matrix until it has a factor. In the end only its diagonal is left."""
    for damping in (0.0, *_EXTRA_DAMPINGS):
        damped = matrix + torch.diag(matrix.diagonal() * damping) if damping else matrix
        factor, failure = torch.linalg.cholesky_ex(damped)
        if not failure and factor.diagonal().isfinite().all():
            return factor  # type: ignore[no-any-return]
    diagonal = matrix.diagonal()
    return torch.diag(diagonal.where(diagonal.isfinite() & (diagonal > 0), 1).sqrt())


def block_factors(matrices: list[Tensor], orders: Tensor, width: int) -> BlockFactors:
    """Factors each matrix in its own order. An index past its end is padding, which costs nothing.

    The length of an order is a multiple of `width`.
    """
    count, size = orders.shape
    between = matrices[0].new_empty(count, size, size)
    within = matrices[0].new_empty(count, size // width, width, width)
    identity = torch.eye(width, device=orders.device)
    for index, (matrix, order) in enumerate(zip(matrices, orders, strict=True)):
        factor = cholesky(_reordered(matrix, order))
        by_block = factor.reshape(size, -1, width).transpose(0, 1)
        blocks = by_block.unflatten(1, (-1, width)).diagonal(0, 0, 1).permute(2, 0, 1)
        inverses = torch.linalg.solve_triangular(blocks, identity, upper=False)
        between[index].view(size, -1, width).copy_((by_block @ inverses).transpose(0, 1))
        within[index] = blocks
    return BlockFactors(between, within)


def _reordered(matrix: Tensor, order: Tensor) -> Tensor:
    is_real = order < len(matrix)
    order = order.where(is_real, 0)
    reordered = matrix.index_select(0, order).index_select(1, order)
    if len(order) > len(matrix):
        reordered.mul_(is_real).mul_(is_real[:, None])
        reordered.diagonal().add_(~is_real * matrix.diagonal().min() * 1e-6)
    return reordered
