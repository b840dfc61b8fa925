"""All that programs may rely on. Lines of data/public_names.txt are added, and never taken away.

After a deliberate addition, run this file to write the list again.
"""

import inspect
from pathlib import Path

import torch
import typer

import needlefish as nf
from needlefish import cli
from needlefish.compat import marlin, torchao

LISTING = Path(__file__).parent / "data" / "public_names.txt"


def signature(function):
    """Without annotations, whose spelling depends on Python's version."""
    given = inspect.signature(function).parameters.values()
    public = (p for p in given if not p.name.startswith("_"))
    return inspect.Signature([p.replace(annotation=p.empty) for p in public])


def describe(name, value):
    if inspect.isclass(value):
        yield f"class {name}"
        for member, inner in sorted(vars(value).items()):
            if member in ("__init__", "__getitem__") or not member.startswith("_"):
                yield from describe(f"{name}.{member}", inner)
    else:
        yield f"{name}{signature(value)}" if inspect.isfunction(value) else name


def python_names():
    for module in (nf, marlin, torchao):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    # Not in __all__, or `import *` would need torchao itself.
    yield from describe(f"{torchao.__name__}.NeedlefishConfig", torchao.NeedlefishConfig)


def operators():
    """Exported programs name these."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(s for s in schemas if s.startswith("needlefish::") and "::_" not in s)


def commands():
    for name, command in sorted(typer.main.get_command(cli._app).commands.items()):
        yield " ".join(["needlefish", name, *("/".join(option.opts) for option in command.params)])


def public_names():
    return [*python_names(), *operators(), *commands()]


def test_the_public_names_are_those_listed():
    assert public_names() == LISTING.read_text("utf-8").splitlines()


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in public_names()), "utf-8")
