"""Runs the `needlefish` command in this process."""

from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace

import pytest

from needlefish.cli import main


def run(*arguments, status=0):
    """Returns what it printed, as `out` and `err`."""
    out, err = StringIO(), StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert stop.value.code == status, out.getvalue() + err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())
