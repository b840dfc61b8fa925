"""The switch that makes a row's bits independent of the rest of its batch."""

from needlefish._checks import require_type
from needlefish._library import ops

_mode = False  # The operators have their own copy, but the compiler can trace only this one.


def set_batch_invariant(mode: bool) -> None:
    """For the whole process, and for code that has been compiled already."""
    global _mode
    require_type("set_batch_invariant", "mode", mode, bool)
    ops._set_batch_invariant(mode)
    _mode = mode


def is_batch_invariant() -> bool:
    return _mode
