"""The `needlefish` command."""

import sys
import traceback

import typer

from needlefish.cli import _terminal
from needlefish.cli._bench import bench
from needlefish.cli._check import check
from needlefish.cli._clear_cache import clear_cache
from needlefish.cli._doctor import doctor
from needlefish.cli._errors import explain
from needlefish.cli._export import export
from needlefish.cli._generate import generate
from needlefish.cli._quantize import quantize
from needlefish.cli._warm import warm

__all__ = ["main"]

_app = typer.Typer(
    help="Low-bit linear layers for PyTorch, on NVIDIA GPUs and CPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (generate, quantize, export, check, warm, bench, doctor, clear_cache):
    _app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    """Runs the command that `arguments`, or else `sys.argv`, names, and exits."""
    try:
        with _terminal.escaped_output():
            _app(arguments, prog_name="needlefish")
    except SystemExit:
        raise
    except BaseException as error:  # A panic in a Rust library is no Exception.
        if sys.flags.dev_mode:
            print(_terminal.escape(traceback.format_exc()), file=sys.stderr)
        _terminal.report(explain(error))
        sys.exit(1)
