"""Times our ExecuTorch delegate against XNNPACK's, with 4-bit weights in groups of 32 and int8 x.

Run it in the environment of `make test-executorch`. Both sides run from .pte files, and take turns.

    python benchmarks/delegate.py layer
    python benchmarks/delegate.py vulkan
    python benchmarks/delegate.py decode HuggingFaceTB/SmolLM2-135M-Instruct FOLDER
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime
from torchao import quantization as ao

import needlefish as nf
from needlefish.executorch import NeedlefishPartitioner, load
from needlefish.executorch._language_model import export_language_model

SCHEME = "w4a8-g32"
SIZE = 4096
PEER_ERROR = 0.02  # Of the norm of y. Each side rounds x in its own way.
app = typer.Typer(add_completion=False)
Threads = Annotated[list[int] | None, typer.Option(help="By default, 1 and 2.")]


def as_8da4w(model: torch.nn.Module) -> torch.nn.Module:
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    return model


def with_same_codes(weight: Any) -> nf.Linear:
    """XNNPACK too holds its scales as bfloat16."""
    codes, scales = (weight.qdata + 8).to(torch.uint8), weight.scale.detach().bfloat16()
    return nf.Linear(nf.pack(nf.QuantizedWeight(scheme=SCHEME, codes=codes, scales=scales)))


def to_file(model: torch.nn.Module, k: int, partitioner: Any) -> bytes:
    dynamic = ({0: torch.export.Dim("m", max=512)},)
    program = torch.export.export(model, (torch.ones(8, k),), dynamic_shapes=dynamic)
    return to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer


def open_methods(files: list[Any], threads: int) -> list[Callable[..., Any]]:
    """XNNPACK keeps the thread pool that it finds on loading."""
    load()
    _unsafe_reset_threadpool(threads)
    programs = [Runtime.get().load_program(file) for file in files]
    return [partial(p.load_method("forward").execute, clone_outputs=False) for p in programs]


def race(
    label: str, sides: list[Callable[[], Any]], rounds: int, divisor: int, peer: str = "XNNPACK"
) -> None:
    def milliseconds(side: Callable[[], Any]) -> float:
        start = time.perf_counter()
        side()
        return (time.perf_counter() - start) * 1e3 / divisor

    pairs = [[milliseconds(side) for side in sides] for _ in range(rounds + 1)][1:]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    low, middle, high = statistics.quantiles([b / a for a, b in pairs])
    print(
        f"{label:<22} {ours:7.3f} ms   {peer} {theirs:7.3f} ms   "
        f"speed-up {middle:.2f} (quartiles {low:.2f}, {high:.2f})",
        flush=True,
    )


@app.command()
def layer(threads: Threads = None, copies: int = 12, rounds: int = 21) -> None:
    """A 4096 x 4096 layer. A call goes through more such weights than the caches hold."""
    layers = (torch.nn.Linear(SIZE, SIZE, bias=False) for _ in range(copies))
    theirs = as_8da4w(torch.nn.Sequential(*layers))
    ours = torch.nn.Sequential(*(with_same_codes(each.weight) for each in theirs))
    files = [
        to_file(ours, SIZE, NeedlefishPartitioner()),
        to_file(theirs, SIZE, XnnpackPartitioner()),
    ]
    for count in threads or [1, 2]:
        methods = open_methods(files, count)
        for m in (1, 8, 64, 512):
            sides = [partial(method, [torch.ones(m, SIZE).cumsum(1).sin()]) for method in methods]
            y, peer_y = (side()[0] for side in sides)
            if not (y - peer_y).norm() <= copies**0.5 * PEER_ERROR * peer_y.norm():
                raise RuntimeError(f"M = {m} disagrees with XNNPACK")
            race(f"{count} threads, M = {m}", sides, rounds, copies)


@app.command()
def vulkan(threads: int = 2, largest: int = SIZE, rounds: int = 21) -> None:
    """Our two delegates, on one square layer. Vulkan's times include its copies and its wait."""
    for size in (size for size in (256, 512, 1024, 2048, SIZE) if size <= largest):
        model = nf.quantize_(torch.nn.Sequential(torch.nn.Linear(size, size)), SCHEME)
        files = [to_file(model, size, NeedlefishPartitioner(each)) for each in ("vulkan", "cpu")]
        methods = open_methods(files, threads)
        for m in (1, 8, 64, 512):
            sides = [partial(method, [torch.ones(m, size).cumsum(1).sin()]) for method in methods]
            torch.testing.assert_close(*(side()[0] for side in sides), rtol=1e-4, atol=1e-4)
            race(f"N = K = {size}, M = {m}", sides, rounds, 1, peer="CPU")


@app.command()
def decode(
    model: str, folder: Path, threads: Threads = None, position: int = 100, rounds: int = 201
) -> None:
    """One step of a language model, whose head is quantised too. FOLDER keeps the two files.

    On both sides, XNNPACK runs what it can of the other operators, as in `needlefish export`.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    recipes = {
        "needlefish": (
            lambda m: nf.fuse(nf.quantize_(m, SCHEME, lambda *_: True)),
            [NeedlefishPartitioner()],
        ),
        "xnnpack": (as_8da4w, []),
    }
    files = [folder / f"{name}.pte" for name in recipes]
    for file, (quantize, partitioners) in zip(files, recipes.values(), strict=True):
        if not file.exists():
            floats = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            program = export_language_model(quantize(floats), tokenizer, 2048, partitioners)
            file.write_bytes(program.buffer)
    prompt = [torch.arange(position)[None], torch.tensor([0])]
    step = [torch.tensor([[1]]), torch.tensor([position])]
    for count in threads or [1, 2]:
        methods = open_methods(files, count)
        race(f"{count} threads, prompt", [partial(each, prompt) for each in methods], 9, 1)
        race(f"{count} threads, step", [partial(each, step) for each in methods], rounds, 1)


if __name__ == "__main__":
    app()
