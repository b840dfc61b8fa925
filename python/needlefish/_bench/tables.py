"""Prints our times beside the peers'."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from needlefish.cli._results import PeerResult, Report, Result, total


def print_peers(console: Console, report: Report, model: str) -> None:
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
