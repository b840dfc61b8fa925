"""Writes the tables of docs/performance.md: each scheme beside its peers and an H100's limit.

Run it as `python benchmarks/tables.py REPORT...`, on files from `needlefish bench --json`.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
import typer

from needlefish._bench.results import Report, Result, load, total
from needlefish._core.scheme import Scheme

BYTES_A_MICROSECOND = 3.1e6
# About the best that any library sustains, by whether x is quantised and an operand is sparse.
TERAFLOPS = {(False, False): 800, (True, False): 1480, (False, True): 1100, (True, True): 2100}


def limit(report: Report, layer: Result) -> float:
    """The longer of reading the weight and of the arithmetic, in µs."""
    scheme = Scheme.parse(report.scheme)
    y_size = getattr(torch, report.dtype).itemsize
    x_size = 1 if report.quantized_input else y_size
    weight_bytes = layer.bytes - layer.m * (layer.k * x_size + layer.n * y_size)
    rate = TERAFLOPS[scheme.quantizes_activations, scheme.is_sparse] * 1e6
    return max(weight_bytes / BYTES_A_MICROSECOND, layer.operations / rate)


def figure(microseconds: float, is_correct: bool = True) -> str:
    return f"{microseconds:.{1 if microseconds < 99.95 else 0}f}" if is_correct else "wrong"


def row(label: str, cells: Iterable[str], mark: str = "") -> str:
    return "| " + " | ".join(f"{mark}{cell}{mark}" for cell in (label, *cells)) + " |"


def scheme_rows(report: Report, model: str) -> Iterator[str]:
    blocks = report.by_m(model).values()
    totals = [total(layers) for layers in blocks]
    label = report.label.replace(report.scheme, f"`{report.scheme}`", 1)
    label += ", back to back" if report.back_to_back else ""
    yield row(label, (figure(each.microseconds, each.correct) for each in totals), mark="**")
    peers = [{p.name: figure(p.microseconds, p.correct) for p in each.peers} for each in totals]
    for name in dict.fromkeys(name for times in peers for name in times):
        yield row(name, (times.get(name, "") for times in peers))
    yield row("limit", (f"{sum(limit(report, each) for each in block):.0f}" for block in blocks))


def tables(reports: Sequence[Report]) -> Iterator[str]:
    """One for each model and list of M. Its dense row is from the first of its reports."""
    groups: dict[tuple[str, tuple[int, ...]], list[Report]] = {}
    for report in reports:
        for model in report.models:
            groups.setdefault((model, tuple(report.by_m(model))), []).append(report)
    for (model, batches), group in groups.items():
        dense = (figure(t.dense_microseconds, t.dense_correct) for t in group[0].totals(model))
        lines = [
            row(f"{model}, M =", map(str, batches)),
            "|---|" + "--:|" * len(batches),
            row(f"dense {group[0].dtype}", dense),
            *(line for report in group for line in scheme_rows(report, model)),
        ]
        yield "\n".join(lines)


def main(reports: list[Path]) -> None:
    print(*tables([report for path in reports for report in load(path)]), sep="\n\n")


if __name__ == "__main__":
    typer.run(main)
