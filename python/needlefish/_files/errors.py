"""Errors that say where in a checkpoint their cause lies."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_short = reprlib.Repr()
_short.maxstring = 120
show = _short.repr  # For a value from a file, which may be of any size.


@contextmanager
def located(place: object) -> Iterator[None]:
    """Puts `place` before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error.__cause__


def first_of(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{items[0]} (and {len(items) - 1} more)"
