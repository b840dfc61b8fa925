"""Words for whatever stops a command."""

from collections.abc import Iterator
from contextlib import contextmanager


def explain(error: BaseException) -> str:
    """Its message, after its type unless that is one whose messages stand alone."""
    name, message = type(error).__name__, str(error)
    if message and isinstance(error, ValueError | RuntimeError | OSError):
        return message
    return f"{name}: {message}" if message else name


@contextmanager
def failing_as(summary: str) -> Iterator[None]:
    """Says what was being read when another library fails on a user's files."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, BrokenPipeError):
        raise
    except BaseException as error:  # A panic in a Rust library is no Exception.
        raise RuntimeError(f"{summary}: {explain(error)}") from error
