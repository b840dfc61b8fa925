"""Times calls that each take the next copy of a weight, so that no cache holds it."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle, pairwise
from typing import TypeVar, cast

import torch

ROTATED_BYTES = 200 << 20
MAX_COPIES = 2048
# An output stays alive, to be checked, until this many later calls have been made.
KEPT_OUTPUTS = 32

_CALLS_IN_A_GRAPH = 16
_GPU_MICROSECONDS, _MIN_REPLAYS, _MAX_REPLAYS = 50e3, 5, 31
_CPU_MICROSECONDS, _MIN_CPU_CALLS = 300e3, 5
_BURSTS, _BURST_MICROSECONDS, _PAUSE_SECONDS = 7, 30e3, 0.02

Call = Callable[[], torch.Tensor]
Weight = TypeVar("Weight", bound=torch.Tensor)


@dataclass(frozen=True)
class Timing:
    microseconds: float
    outputs: Sequence[torch.Tensor]


def copies_for(nbytes: int) -> int:
    return min(ROTATED_BYTES // nbytes + 1, MAX_COPIES)


def cold_copies(weight: Weight) -> list[Weight]:
    count = copies_for(weight.nbytes)
    return [weight, *(cast(Weight, weight.clone()) for _ in range(count - 1))]


def time_on_cpu(contenders: Sequence[Sequence[Call]]) -> list[Timing]:
    """Returns the median call of each contender. They take turns, and so meet the same noise."""
    samples: list[list[float]] = [[] for _ in contenders]
    outputs: list[deque[torch.Tensor]] = [deque(maxlen=KEPT_OUTPUTS) for _ in contenders]
    for calls in contenders:
        calls[-1]()
    turn, spent = 0, 0.0
    while turn < _MIN_CPU_CALLS or spent < _CPU_MICROSECONDS:
        for calls, times, kept in zip(contenders, samples, outputs, strict=True):
            call = calls[turn % len(calls)]
            start = time.perf_counter()
            y = call()
            times.append((time.perf_counter() - start) * 1e6)
            kept.append(y)
            spent += times[-1]
        turn += 1
    return [Timing(statistics.median(t), kept) for t, kept in zip(samples, outputs, strict=True)]


def time_in_bursts(contenders: Sequence[Sequence[Call]]) -> list[Timing]:
    """Works as `time_on_cpu` does, for contenders that do not share one pool of threads."""
    cycles = [cycle(calls) for calls in contenders]
    for calls in contenders:
        calls[-1]()
    medians: list[list[float]] = [[] for _ in contenders]
    outputs: list[deque[torch.Tensor]] = [deque(maxlen=KEPT_OUTPUTS) for _ in contenders]
    for _ in range(_BURSTS):
        for turns, times, kept in zip(cycles, medians, outputs, strict=True):
            timing = burst(turns)
            times.append(timing.microseconds)
            kept.extend(timing.outputs)
    return [Timing(statistics.median(t), kept) for t, kept in zip(medians, outputs, strict=True)]


def burst(calls: Iterator[Call]) -> Timing:
    """Returns the median of some calls, after a pause in which others' threads stop spinning."""
    time.sleep(_PAUSE_SECONDS)
    times: list[float] = []
    spent = 0.0
    while not times or spent < _BURST_MICROSECONDS:
        call = next(calls)
        start = time.perf_counter()
        y = call()
        times.append((time.perf_counter() - start) * 1e6)
        spent += times[-1]
    return Timing(statistics.median(times), [y])


def rehearse(calls: Sequence[Call], device: torch.device) -> None:
    """Lets them compile and tune themselves, and raises what timing them would."""
    if device.type == "cuda":
        with torch.cuda.stream(torch.cuda.current_stream()):  # A failed capture leaves its own.
            _Graph(calls[:1], None, least_calls=1)
    else:
        for call in calls:  # Some lay out a weight in its first call.
            call()


def time_on_gpu(
    contenders: Sequence[Sequence[Call]], device: torch.device, *, back_to_back: bool
) -> list[Timing]:
    """Returns each contender's time for a call, from the median replay of a CUDA graph of many.

    In a model, a norm or attention comes between two linear layers and keeps them from overlapping.
    A tiny kernel stands in for it, and a graph of as many of those alone is subtracted.
    """
    counter = torch.zeros(1, device=device)

    def spacer() -> torch.Tensor:
        return counter.add_(1)

    graphs = [_Graph(calls, None if back_to_back else spacer) for calls in contenders]
    spacers = [] if back_to_back else [_Graph([spacer] * g.calls, None) for g in graphs]

    first_round = _replay(graphs + spacers, rounds=1)
    for graph in graphs:
        for y in graph.outputs:
            y.fill_(math.nan)  # What is checked must come from a timed replay.
    rounds = int(_GPU_MICROSECONDS / sum(times[0] for times in first_round))
    rounds = min(max(rounds, _MIN_REPLAYS), _MAX_REPLAYS)
    # The first round lets the host get ahead of the GPU.
    medians = [statistics.median(times[1:]) for times in _replay(graphs + spacers, rounds + 1)]

    overheads = medians[len(graphs) :] or [0.0] * len(graphs)
    return [
        Timing((median - overhead) / graph.calls, graph.outputs)
        for graph, median, overhead in zip(graphs, medians, overheads, strict=False)
    ]


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Graph:
    """Whole rounds of `calls`, each call followed by `spacer`."""

    def __init__(
        self, calls: Sequence[Call], spacer: Call | None, least_calls: int = _CALLS_IN_A_GRAPH
    ) -> None:
        sequence = list(calls) * math.ceil(least_calls / len(calls))
        self.calls = len(sequence)
        self.outputs: deque[torch.Tensor] = deque(maxlen=KEPT_OUTPUTS)
        self.graph = torch.cuda.CUDAGraph()

        stream = _capture_stream(torch.cuda.current_device())
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # Loads the kernels, and cuBLAS's workspace for the stream.
            calls[0]()
            if spacer is not None:
                spacer()
        with torch.cuda.graph(self.graph, stream=stream):
            for call in sequence:
                self.outputs.append(call())
                if spacer is not None:
                    spacer()


def _replay(graphs: Sequence[_Graph], rounds: int) -> list[list[float]]:
    """Returns the microseconds of each replay of each graph. The graphs take turns."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds * len(graphs) + 1)]
    for mark in marks:
        mark.record()  # An event's first use creates it, which is too slow for the timed loop.
    marks[0].record()
    for graph, mark in zip(list(graphs) * rounds, marks[1:], strict=True):
        graph.graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) * 1e3 for start, end in pairwise(marks)]
    return [times[index :: len(graphs)] for index in range(len(graphs))]
