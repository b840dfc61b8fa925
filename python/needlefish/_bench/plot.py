"""Draws benchmark reports: time against M, a panel for each scheme and model."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from needlefish._bench.results import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_COLUMNS = 2


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(_SUFFIXES)}, got {str(path)!r}")
    if find_spec("matplotlib") is None:
        raise RuntimeError("--plot needs matplotlib: pip install matplotlib")


def plot(reports: Sequence[Report], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [(report, model) for report in reports for model in report.models]
    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(5.5 * columns, 4 * rows), layout="constrained")
    for index, (report, model) in enumerate(panels, start=1):
        _draw(figure.add_subplot(rows, columns, index), report, model)
    figure.savefig(path, dpi=130)


def _draw(axes: "Axes", report: Report, model: str) -> None:
    from matplotlib.ticker import LogLocator, NullLocator

    totals = report.totals(model)
    batches = [result.m for result in totals]
    dense = [result.dense_microseconds for result in totals]
    ours = [result.microseconds for result in totals]
    axes.loglog(batches, dense, "s--", color="0.45", label=f"dense {report.dtype}")
    axes.loglog(batches, ours, "o-", color="tab:blue", label=f"needlefish {report.label}")
    if peers := [(r.m, r.best_peer.microseconds) for r in totals if r.best_peer]:
        axes.loglog(*zip(*peers, strict=True), "^:", color="tab:orange", label="best peer")
    for result in totals:
        axes.annotate(
            f"{result.speed_up:.2f}\N{MULTIPLICATION SIGN}" if result.correct else "wrong",
            (result.m, result.microseconds),
            xytext=(7, -13),
            textcoords="offset points",
            horizontalalignment="center",
            color="tab:blue" if result.correct else "tab:red",
            fontsize="x-small",
        )

    method = ", back to back" if report.back_to_back else ""
    axes.set_title(f"{model}{method}\n{report.device}", parse_math=False, fontsize="medium")
    axes.set_xlabel("M (tokens)")
    axes.set_ylabel("Time of the layers (µs)")
    axes.set_xticks(batches, map(str, batches))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.margins(0.08, 0.12)
    axes.grid(color="0.9")
    for label in axes.legend(frameon=False).get_texts():
        label.set_parse_math(False)
