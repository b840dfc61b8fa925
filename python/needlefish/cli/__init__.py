"""The `needlefish` command."""

import sys

import typer

from needlefish.cli._bench import bench
from needlefish.cli._doctor import doctor
from needlefish.cli._generate import generate

__all__ = ["main"]

_app = typer.Typer(
    help="Low-bit linear layers for PyTorch, on NVIDIA GPUs and CPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (bench, generate, doctor):
    _app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    """Runs the command that `arguments`, or else `sys.argv`, names, and exits."""
    try:
        _app(arguments, prog_name="needlefish")
    except (ValueError, RuntimeError, OSError) as error:
        print(f"needlefish: {error}", file=sys.stderr)
        sys.exit(1)
