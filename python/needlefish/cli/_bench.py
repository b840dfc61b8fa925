"""`needlefish bench`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import torch
import typer

from needlefish._bench import results
from needlefish._bench.machine import device_name
from needlefish._bench.measure import measure
from needlefish._bench.peers import LIBRARIES, Task
from needlefish._bench.plot import check_can_plot, plot
from needlefish._bench.results import Report
from needlefish._bench.rivals import Rivals
from needlefish._bench.shapes import MODELS, Models, choose_models, parse_batches
from needlefish._bench.tables import print_report
from needlefish._bench.variant import Variant
from needlefish._core.invariance import is_batch_invariant, set_batch_invariant
from needlefish._core.scheme import Scheme
from needlefish.cli import _options

_DEFAULT_SCHEME = "w4a16-g128"
_DEFAULT_BATCHES = {"cpu": "1,8,64", "cuda": "1,16,32,64,128,256,1024,4096"}


def bench(
    scheme: Annotated[
        list[str] | None,
        typer.Option(help=f"Such as w4a8 or nvfp4; {_DEFAULT_SCHEME} by default. May be repeated."),
    ] = None,
    scale_dtype: Annotated[
        _options.FloatType | None,
        typer.Option(help="By default, float16 under float16 activations and otherwise bfloat16."),
    ] = None,
    act_order: Annotated[
        bool, typer.Option("--act-order", help="Deal the columns to the groups at random.")
    ] = False,
    quantized_input: Annotated[
        bool, typer.Option("--quantized-input", help="Quantise x before the timed calls.")
    ] = False,
    fast_accum: Annotated[
        bool, typer.Option("--fast-accum", help="On a GPU, trade 8-bit precision for speed.")
    ] = False,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Make a row's bits independent of its batch.")
    ] = False,
    model: Annotated[
        list[str] | None,
        typer.Option(help=f"The layers of one block of {', '.join(MODELS)}. May be repeated."),
    ] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", min=1, help="One layer's outputs.")] = None,
    k: Annotated[int | None, typer.Option("--k", "-k", min=1, help="One layer's inputs.")] = None,
    m: Annotated[
        str | None, typer.Option("--m", "-m", help="Numbers of tokens, such as 1,16,256.")
    ] = None,
    device: _options.DeviceOption = None,
    dtype: _options.TypeOption = None,
    back_to_back: Annotated[
        bool, typer.Option("--back-to-back", help="On a GPU, put no other kernel between calls.")
    ] = False,
    peers: Annotated[
        bool, typer.Option("--peers", help="Also time the other libraries that are installed.")
    ] = False,
    peer: Annotated[
        list[str] | None,
        typer.Option(help=f"As --peers, for one of {', '.join(LIBRARIES)}. May be repeated."),
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results here.")
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", dir_okay=False, help="Draw a .png, .svg or .pdf here.")
    ] = None,
    load: Annotated[
        list[Path] | None,
        typer.Option(help="Show a file that --json wrote, and time nothing. May be repeated."),
    ] = None,
) -> None:
    """Time linear layers beside dense PyTorch, and check every element of the results.

    By default it times llama-3-8b at M = 1,16,32,64,128,256,1024,4096 on a
    GPU, and llama-3.2-1b at M = 1,8,64 on the CPU. llama-3-70b-tp8 is one
    rank's share under 8-way tensor parallelism.

    GB/s counts the packed weight, x and y. "error" is the largest error over
    the largest exact output, or WRONG if any element is outside its bound.

    --json writes "reports", one for each scheme. Each has the run's options,
    "results" for each layer and M with the kernel's "configuration", and
    "totals" for each model and M. With peers, each of those has "peers" and
    "best_peer", and the report has "peer_notes". --plot needs matplotlib.

    Peers get the same codes and scales, and use their own tuning. Humming's,
    GemLite's and ONNX Runtime's times include quantising x, and the others'
    do not. A line under the tables names each peer that is absent, refuses a
    shape, fails or is wrong, and none of those changes the exit status. A
    peer over 10 times as slow as both ours and dense is not timed at larger
    M. No peer is timed with --act-order.
    """
    for option, path in (("--json", json_path), ("--plot", plot_path)):
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"{option} must be in a folder that exists, got {str(path)!r}")
    if plot_path is not None:
        check_can_plot(plot_path)

    if load:
        kinds = (scheme, scale_dtype, act_order, quantized_input, fast_accum, batch_invariant)
        if any((*kinds, dtype, model, n, k, m, device, back_to_back, peers, peer, json_path)):
            raise ValueError("--load times nothing, so it goes only with --plot")
        reports = [report for path in load for report in results.load(path)]
        for report in reports:
            print_report(_options.plain_console(), report)
    else:
        target = _options.choose_device(device)
        for option, is_on in (("--back-to-back", back_to_back), ("--fast-accum", fast_accum)):
            if is_on and target.type != "cuda":
                raise ValueError(f"{option} is for a GPU, got the device {target}")
        scale_type = scale_dtype.dtype if scale_dtype else None
        x_type = _options.choose_type(dtype, target)
        variants = [
            Variant.checked(name, scale_type, act_order, x_type, quantized_input, fast_accum)
            for name in scheme or [_DEFAULT_SCHEME]
        ]
        models = choose_models(model, n, k, target)
        batches = parse_batches(_DEFAULT_BATCHES[target.type] if m is None else m)
        libraries = _choose_libraries(peers, peer)
        reports = []
        for variant in variants:
            with _invariance(batch_invariant):
                report = _run(models, batches, variant, target, x_type, back_to_back, libraries)
            reports.append(report)
            print_report(_options.plain_console(), reports[-1])
            if json_path is not None:  # Each time, so that a later failure loses nothing.
                results.save(reports, json_path)

    if plot_path is not None:
        plot(reports, plot_path)
    _fail_if_wrong(reports)


def _choose_libraries(everyone: bool, names: list[str] | None) -> list[str]:
    for name in names or ():
        if name not in LIBRARIES:
            raise ValueError(f"--peer must be one of {', '.join(LIBRARIES)}, got {name!r}")
    return names or (list(LIBRARIES) if everyone else [])


@contextmanager
def _invariance(mode: bool) -> Iterator[None]:
    previous = is_batch_invariant()
    set_batch_invariant(mode)
    try:
        yield
    finally:
        set_batch_invariant(previous)


def _run(
    models: Models,
    batches: list[int],
    variant: Variant,
    device: torch.device,
    dtype: torch.dtype,
    back_to_back: bool,
    libraries: list[str],
) -> Report:
    task = Task(
        Scheme.parse(variant.scheme), device, dtype, variant.quantized_input, variant.fast_accum
    )
    rivals = Rivals(libraries, task, variant.act_order)
    timed = _options.progress(
        measure(models, batches, variant, device, dtype, back_to_back=back_to_back, rivals=rivals),
        f"Timing {variant.scheme}",
        total=len(batches) * sum(map(len, models.values())),
    )
    return Report(
        scheme=variant.scheme,
        scale_dtype=_options.type_name(variant.scale_type),
        act_order=variant.act_order,
        device=device_name(device),
        dtype=_options.type_name(dtype),
        back_to_back=back_to_back,
        torch_version=str(torch.__version__),
        results=list(timed),
        quantized_input=variant.quantized_input,
        fast_accum=variant.fast_accum,
        batch_invariant=is_batch_invariant(),
        peer_notes=rivals.notes,
    )


def _fail_if_wrong(reports: list[Report]) -> None:
    wrong = [
        f"{report.label}: {result.model} {result.layer} at M = {result.m} ({kernel})"
        for report in reports
        for result in report.results
        for kernel, correct in (
            (result.configuration, result.correct),
            ("dense PyTorch", result.dense_correct),
        )
        if not correct
    ]
    if wrong:
        raise RuntimeError(
            "bench: these results are outside their bounds:\n  " + "\n  ".join(wrong)
        )
