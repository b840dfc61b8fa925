"""Prints a report: our times, and the peers' beside them."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from needlefish._bench.results import PeerResult, Report, Result, total


def print_report(console: Console, report: Report) -> None:
    method = ", back to back" if report.back_to_back else ""
    headings = ("M", "layer", "µs", "GB/s", "TFLOP/s", "error", "dense µs", "speed-up")
    for model in report.models:
        title = f"{model}: {report.label}, {report.dtype} activations, {report.device}{method}"
        console.print(title, soft_wrap=True)
        columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
        table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
        for layers in report.by_m(model).values():
            for result in layers:
                table.add_row(*_own_cells(result))
            if len(layers) > 1:
                table.add_row(*_own_cells(total(layers)), style="bold", end_section=True)
        console.print(table)
        if report.peer_notes:
            _print_peers(console, report, model)
    for note in report.peer_notes:
        console.print(note, soft_wrap=True)
    if not all(r.cold and all(peer.cold for peer in r.peers) for r in report.results):
        console.print("Weights this small may have stayed in a cache.")


def _own_cells(result: Result) -> tuple[str, ...]:
    return (
        str(result.m),
        result.layer,
        f"{result.microseconds:.1f}",
        f"{result.gigabytes_per_second:.1f}",
        f"{result.teraflops:.{3 if result.teraflops < 1 else 1}f}",
        f"{result.error:.1e}" if result.correct else "WRONG",
        f"{result.dense_microseconds:.1f}",
        f"{result.speed_up:.2f}",
    )


def _print_peers(console: Console, report: Report, model: str) -> None:
    batches = report.by_m(model).values()
    peers = [peer for layers in batches for result in layers for peer in result.peers]
    names = list(dict.fromkeys(peer.name for peer in peers))
    if not names:
        console.print("No peer was timed.")
        return
    headings = ("M", "layer", "µs", *names, "best peer", "speed-up")
    columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for layers in batches:
        for result in layers:
            table.add_row(*_cells(result, names))
        if len(layers) > 1:
            table.add_row(*_cells(total(layers), names), style="bold", end_section=True)
    console.print(table)


def _cells(result: Result, names: list[str]) -> list[str]:
    times = {peer.name: _time(peer) for peer in result.peers}
    best = result.best_peer
    verdict = [best.name, f"{best.microseconds / result.microseconds:.2f}"] if best else ["-", "-"]
    ours = [str(result.m), result.layer, f"{result.microseconds:.1f}"]
    return [*ours, *(times.get(name, "-") for name in names), *verdict]


def _time(peer: PeerResult) -> str:
    return f"{peer.microseconds:.1f}" if peer.correct else "WRONG"
