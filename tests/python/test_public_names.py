"""All that programs may rely on. Lines of data/public_names.txt are added, and never taken away.

After a deliberate addition, run this file to write the list again.
"""

import inspect
import io
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import typer

import needlefish as nf
from checkpoint_files import Checkpoint
from needlefish import _pickled, cli
from needlefish._core.experts import MaskedExperts
from needlefish._loading import divisors, parallel
from needlefish._models import float_layers, own_save
from needlefish.compat import marlin, torchao

LISTING = Path(__file__).parent / "data" / "public_names.txt"
HEADERS = Path(__file__).parents[2] / "include" / "needlefish"
BRACES = r"{(?:[^{}]|{(?:[^{}]|{[^{}]*})*})*}"  # They nest up to three deep.


def signature(function):
    """Without annotations, whose spelling depends on Python's version."""
    given = inspect.signature(function).parameters.values()
    public = (p for p in given if not p.name.startswith("_"))
    return inspect.Signature([p.replace(annotation=p.empty) for p in public])


def describe(name, value):
    if inspect.isclass(value):
        yield f"class {name}"
        for member, inner in sorted(vars(value).items()):
            if member in ("__init__", "__getitem__", "__iter__") or not member.startswith("_"):
                yield from describe(f"{name}.{member}", inner)
    else:
        yield f"{name}{signature(value)}" if inspect.isfunction(value) else name


def python_names():
    yield "needlefish.__version__"
    for module in (nf, marlin, torchao):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    # What `pack` makes of a list has members of its own, though its class has no public name.
    experts = nf.pack([nf.quantize(torch.ones(1, 1), "w8a16")])
    yield from describe("needlefish.PackedWeight[E, N, K]", type(experts))
    # Not in __all__, or `import *` would need torchao itself.
    yield from describe(f"{torchao.__name__}.NeedlefishConfig", torchao.NeedlefishConfig)


def operators():
    """Exported programs name these."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(s for s in schemas if s.startswith("needlefish::") and "::_" not in s)


def commands():
    for name, command in sorted(typer.main.get_command(cli._app).commands.items()):
        yield " ".join(["needlefish", name, *("/".join(option.opts) for option in command.params)])


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)

    def forward(self, x):
        return torch.nn.functional.silu(self.gate(x)) * self.up(x)


def pickled_names():
    """Saved models name these, so each path must stay importable, though it is private."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"pickle {module}.{name}")
            return super().find_class(module, name)

    weight = nf.quantize(torch.ones(16, 16), "w8a8")
    with tempfile.TemporaryDirectory() as folder:
        loaded = nf.from_pretrained(Checkpoint.make().write(Path(folder, "model")))
    values = (
        nf.fuse(loaded),
        # The hooks of tp_plan, which needs several processes.
        (parallel._add_outputs, parallel._gather_outputs, parallel._take_inputs),
        float_layers._dequantize_state,  # The hook of a layer that must stay float.
        own_save.refuse,  # The save_pretrained of a model that has no checkpoint format.
        own_save.OwnLoadAdapter,
        divisors.DividedActivation,
        MaskedExperts,
        nf.QuantizationConfig(),
        weight,
        nf.quantize_activations(torch.ones(16), nf.pack(weight)),
        nf.Linear(nf.pack(weight)),
        nf.Experts(nf.pack([weight]), nf.pack([weight]), activation="relu"),
        nf.fuse(nf.quantize_(Gated(), "w8a8")),
    )
    Recorder(io.BytesIO(pickle.dumps(values))).load()
    names.update(f"pickle needlefish.{path}" for path in _pickled.MOVED)
    return sorted(name for name in names if name.startswith("pickle needlefish."))


def cpp_declarations():
    """Each on one line, without comments or the bodies of functions."""
    for header in sorted(HEADERS.glob("*.h")):
        text = re.sub(r"(?m)^(#|namespace |}  // namespace).*|//.*", "", header.read_text("utf-8"))
        text = re.sub(rf" = \[\] {BRACES}\(\)", "", " ".join(text.split()))  # A computed constant.
        text = re.sub(rf"(\)(?: const)?) {BRACES}", r"\1;", text)
        for declaration in re.findall(rf"(?:[^;{{}}]|{BRACES})+;", text):
            yield f"{header.name}: {declaration.strip()}"


def public_names():
    return [*python_names(), *operators(), *commands(), *pickled_names(), *cpp_declarations()]


def test_the_public_names_are_those_listed():
    assert public_names() == LISTING.read_text("utf-8").splitlines()


def test_a_new_process_finds_every_name_that_a_pickle_may_hold():
    paths = re.findall(r"(?m)^pickle (.+)\.(\w+)$", LISTING.read_text("utf-8"))
    assert ("needlefish.checkpoints._quantizer", "_Quantizer") in paths
    # From the last, so that needlefish itself is first imported by an old path.
    script = f"""
import io, pickle
for module, name in {paths[::-1]}:
    assert pickle.Unpickler(io.BytesIO()).find_class(module, name).__name__ == name
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_version_is_the_projects():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8")
    assert f'\nversion = "{nf.__version__}"' in project
    assert not hasattr(nf, "__versions__")


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in public_names()), "utf-8")
