"""What calibration learns of one matrix, from its inputs x and its outputs' gradients g."""

import torch
from torch import Tensor

_COLUMN_DAMPING = 0.01
_ROW_DAMPING = 0.2
# Columns and rows that the calibration text hardly uses may matter in another, so the floors are
# high. Otherwise feedback would heap errors on them, as on GPT-2's neurons for late positions.
_COLUMN_FLOOR, _ROW_FLOOR = 0.25, 0.5
_MOST_COUPLED_ROWS = 2**15  # G is N by N, so an output head goes without.
_STRIPS = 4


class Moments:
    """The sums behind the curvatures H, between columns, and G, between rows."""

    def __init__(self, weight: Tensor) -> None:
        n, k = weight.shape
        self.tokens = 0
        self._columns = weight.new_zeros(k, k)
        self._rows = weight.new_zeros(n, n) if n <= _MOST_COUPLED_ROWS else None
        self._peaks = weight.new_zeros(k)
        self._total_weight = weight.new_zeros(())
        self._sensitivity = weight.new_zeros(())

    @staticmethod
    def nbytes(weight: Tensor) -> int:
        n, k = weight.shape
        return 4 * (k * k + (n * n if n <= _MOST_COUPLED_ROWS else 0))

    def add(self, x: Tensor, gradient: Tensor | None) -> None:
        """x is [tokens, K]. With no gradient, all tokens and all rows count alike."""
        self.tokens += len(x)
        squares = x.square()
        weights = x.new_ones(len(x))
        if gradient is not None:
            # A token's true weight is ‖x‖² ‖g‖². That would let a few tokens decide everything, so
            # H takes the root of ‖g‖², and G the root of both.
            lengths, weights = squares.sum(1).sqrt(), gradient.norm(dim=1)
            if not weights.isfinite().all():
                gradient = gradient.where(weights.isfinite()[:, None], 0)
                weights = gradient.norm(dim=1)
            self._sensitivity += (lengths * weights).square().sum()
            if self._rows is not None:
                ratios = (lengths / weights).nan_to_num(0, 0, 0)
                _add_outer_products(self._rows, gradient * ratios.sqrt()[:, None])
        _add_outer_products(self._columns, x * weights.sqrt()[:, None])
        self._total_weight += weights.sum()
        # A token's largest square is shared among the columns that come near it.
        largest = squares.amax(1, keepdim=True)
        shares = squares.div_(largest.clamp(min=1e-30)).square_()
        self._peaks += (weights * largest[:, 0] / shares.sum(1).clamp(min=1)) @ shares

    @property
    def sensitivity(self) -> float:
        """The loss of an error whose elements are random, with a variance of 1."""
        return float(self._sensitivity.nan_to_num(0, 0, 0))

    def columns(self) -> Tensor:
        """H, not yet damped, with a mean diagonal of 1. It is zero if no token counted."""
        return _normalised(_mirrored(self._columns), self._columns.diagonal().mean())

    def rows(self) -> Tensor | None:
        """G, likewise."""
        if self._rows is None:
            return None
        return _normalised(_mirrored(self._rows), self._rows.diagonal().mean())

    def in_units_of_columns(self, squares: Tensor) -> Tensor:
        """Squares of x, as they would count in H if every token had them."""
        return _normalised(squares * self._total_weight, self._columns.diagonal().mean())

    def peaks(self) -> Tensor:
        """Each column's part in the mean of a token's largest square, in the units of H."""
        return _normalised(self._peaks, self._columns.diagonal().mean())


def damped_columns(curvature: Tensor, tokens: int) -> Tensor:
    share = _COLUMN_DAMPING + len(curvature) / (4 * max(tokens, 1))
    return _damped(curvature, tokens, share, _COLUMN_FLOOR)


def damped_rows(curvature: Tensor, tokens: int) -> Tensor:
    share = _ROW_DAMPING + 3 * len(curvature) / max(tokens, 1)
    return _damped(curvature, tokens, share, _ROW_FLOOR)


def _damped(curvature: Tensor, tokens: int, share: float, floor: float) -> Tensor:
    """Adds a share of the diagonal, which should grow as tokens get fewer for each dimension.

    It also adds a floor. That follows the diagonal's median, as massive activations inflate a mean.
    """
    damped, diagonal = curvature.clone(), curvature.diagonal()
    typical = diagonal.sort().values[len(diagonal) // 2]
    typical = typical.where(typical > 0, diagonal.mean())
    least = typical.where(typical > 0, 1) * (1 + share) * max(floor, 8 / max(tokens, 1))
    damped.diagonal().add_(diagonal * share + least)
    return damped


def _add_outer_products(sums: Tensor, vectors: Tensor) -> None:
    """The sums are symmetric, so most of those above the diagonal are left out."""
    width = -(-len(sums) // _STRIPS)
    for start in range(0, len(sums), width):
        stop = start + width
        sums[start:stop, :stop].addmm_(vectors[:, start:stop].T, vectors[:, :stop])


def _mirrored(lower: Tensor) -> Tensor:
    return lower.tril().add_(lower.tril(-1).T)


def _normalised(sums: Tensor, unit: Tensor) -> Tensor:
    return sums / unit if 0 < unit < torch.inf else torch.zeros_like(sums)
