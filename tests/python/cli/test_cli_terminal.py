"""What any command prints: one line for an error, and never a control code."""

import io
import logging
import os
import sys
import warnings
from pathlib import Path

import pytest
from rich.console import Console

from command_line import run
from needlefish.cli import _clear_cache, main

CODES = "\x1b]0;title\x07\r\x08\x7f\x9b\u2066\udce9"
SPELLED = r"\x1b]0;title\x07\r\x08\x7f\x9b\u2066\udce9"


class Panic(BaseException):
    """As Rust libraries raise."""


@pytest.fixture
def command(monkeypatch):
    """Makes `clear-cache` run a function, and returns that command's name."""

    def install(function):
        class Operators:
            _cache_directory = staticmethod(lambda: function() or "")
            _clear_cache = staticmethod(lambda: 0)

        monkeypatch.setattr(_clear_cache, "ops", Operators)
        return "clear-cache"

    return install


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (ValueError("first\n\n  second\r\n\x1b[0m"), r"first second \x1b[0m"),
        (KeyError("name"), "KeyError: 'name'"),
        (MemoryError(), "MemoryError"),
        (Panic("out of bounds"), "Panic: out of bounds"),
    ],
)
def test_any_error_ends_in_one_line(command, error, line):
    def fail():
        raise error

    assert run(command(fail), status=1).err == f"needlefish: {line}\n"


def test_output_warnings_and_logs_are_escaped(command):
    log = io.StringIO()
    logger = logging.Logger("another library")
    logger.addHandler(logging.StreamHandler(log))

    def speak():
        print(f"Größe\t{CODES}\r")
        warnings.warn("odd \x1b[2J\nname", stacklevel=1)
        logger.warning("%s and \x07", CODES)

    output = run(command(speak))
    assert output.out.startswith(f"Größe\t{SPELLED}\\r\n")
    assert output.err == "needlefish: warning: odd \\x1b[2J name\n"
    logger.warning("\x07")
    assert log.getvalue() == f"{SPELLED} and \\x07\n\x07\n"


def test_what_the_locale_cannot_encode_is_spelled_out(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit, match="0"):
        main([command(lambda: print("天空"))])
    assert written.getvalue().startswith(b"\\u5929\\u7a7a\n")


def test_output_to_a_full_disk_is_an_error(command, monkeypatch, capsys):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match="1"):
            main([command(lambda: None)])
    assert capsys.readouterr().err == "needlefish: [Errno 28] No space left on device\n"


@pytest.mark.parametrize("show", [print, lambda text: Console().print(text)], ids=["print", "rich"])
def test_a_reader_that_has_left_ends_the_command_quietly(show, command, monkeypatch, capsys):
    """`head` leaves once it has its lines."""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", sys.stderr)  # Typer replaces it.
        with pytest.raises(SystemExit, match="1"):
            main([command(lambda: show("a line"))])
    assert capsys.readouterr().err == ""
