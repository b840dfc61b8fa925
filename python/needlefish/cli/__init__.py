"""The `needlefish` command."""

import sys
import warnings

import typer

from needlefish.cli._bench import bench
from needlefish.cli._check import check
from needlefish.cli._clear_cache import clear_cache
from needlefish.cli._doctor import doctor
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
for _command in (generate, quantize, check, warm, bench, doctor, clear_cache):
    _app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    """Runs the command that `arguments`, or else `sys.argv`, names, and exits."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _app(arguments, prog_name="needlefish")
    except (ValueError, RuntimeError, OSError) as error:
        print(f"needlefish: {error}", file=sys.stderr)
        sys.exit(1)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"needlefish: warning: {message}", file=sys.stderr)
