"""The switch that makes a row's bits independent of the rest of its batch."""

from needlefish._core.checks import require_type
from needlefish._core.library import ops

_mode = False  # The operators have their own copy, but the compiler can trace only this one.


def set_batch_invariant(mode: bool) -> None:
    """Sets the mode for the whole process, including code that has been compiled already.

    With True, the bits of a row of y depend on no other row of x, nor on their number, in `linear`
    and in experts. On a GPU, "w16a16" is then refused, because PyTorch's BLAS multiplies it.
    """
    global _mode
    require_type("set_batch_invariant", "mode", mode, bool)
    ops._set_batch_invariant(mode)
    _mode = mode


def is_batch_invariant() -> bool:
    return _mode
