"""Keeps text from files and from models from reaching the terminal as control codes."""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

_LONGEST_LINE = 2000  # A message may quote any amount of a file.

# Controls other than tabs and line ends, marks that reorder text, and bytes that were not UTF-8.
_CONTROL_CODES = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)


def escape(text: str) -> str:
    """Spells each control code as Python does."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


def one_line(text: str) -> str:
    """Keeps text on one line, so that a name with line ends cannot pass for other output."""
    return " ".join(filter(None, (part.strip() for part in re.split("[\r\n]", text))))


def report(message: str) -> None:
    """Prints one line on standard error."""
    line = escape(one_line(message))
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    print(f"needlefish: {line}", file=sys.stderr)


@contextmanager
def escaped_output() -> Iterator[None]:
    """Escapes standard output, warnings and every library's log.

    Standard error stays as it is, for progress bars. Write to it with `report`.
    """
    make_record = logging.getLogRecordFactory()

    def make_escaped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        record.msg, record.exc_info = _EscapedMessage(record.msg, record.args), None
        record.args = ()
        return record

    logging.setLogRecordFactory(make_escaped_record)
    try:
        with warnings.catch_warnings(), redirect_stdout(_EscapedStream(sys.stdout)):
            warnings.showwarning = lambda message, *_, **__: report(f"warning: {message}")
            yield
    finally:
        logging.setLogRecordFactory(make_record)


class _EscapedMessage:
    """Is formatted only by a handler, which survives a message that does not fit its arguments."""

    def __init__(self, template: object, arguments: object) -> None:
        self._template, self._arguments = template, arguments

    def __str__(self) -> str:
        text = str(self._template)
        return escape(text % self._arguments if self._arguments else text)


class _EscapedStream(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding or "utf-8"

    def fileno(self) -> int:
        """Libraries pass it to the compilers that they run."""
        return self._stream.fileno()

    def write(self, text: str) -> int:
        if text == "":  # Click probes a stream so, and would swallow its error.
            return 0
        shown = escape(text).encode(self.encoding, "backslashreplace").decode(self.encoding)
        try:
            self._stream.write(shown)
            self._stream.flush()
        except OSError:
            # Python would otherwise try again as it exits, and report it.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            raise
        return len(text)
