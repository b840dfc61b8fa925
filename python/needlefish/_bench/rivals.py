"""Runs peers beside us, and turns whatever goes wrong with one into a line of the report."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any

import torch

from needlefish._bench import timing
from needlefish._bench.peers import LIBRARIES, Peer, Task
from needlefish._bench.reference import Reference
from needlefish._bench.results import PeerResult
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight

# A kernel for few tokens can take seconds a call at large M, and it would not catch up there.
_HOPELESS = 10
_LONGEST_REASON = 200


@dataclass
class Entry:
    """One peer, with its copies of one layer's weight."""

    peer: Peer
    layer: str
    copies: list[Sequence[Any]]
    is_hopeless: bool = False


class Rivals:
    """The peers of one scheme on one device."""

    def __init__(self, libraries: Sequence[str], task: Task, act_order: bool) -> None:
        self._task = task
        self._kinds: list[type[Peer]] = []
        self._entries: list[Entry] = []
        self._lines: list[str] = []
        self._failures: dict[tuple[str, str], dict[str, list[int]]] = {}
        others = []
        for library in dict.fromkeys(libraries):
            for kind in LIBRARIES[library]:
                if task.device.type in kind.devices and kind.runs(task) and not act_order:
                    self._enlist(kind)
                else:
                    others.append(kind.name)
        if others:
            self._lines.append(f"Not for these weights on this device: {', '.join(others)}.")

    @property
    def notes(self) -> list[str]:
        failures = [
            f"{name} {reason} ({'; '.join(map(_place, places.items()))})."
            for (name, reason), places in self._failures.items()
        ]
        return self._lines + failures

    def load(self, layer: str, weight: QuantizedWeight) -> list[Entry]:
        entries = []
        for kind in self._kinds:
            with self._guard(kind.name, "did not take the weight", layer):
                peer = kind(weight, self._task)
                count = timing.copies_for(_bytes(peer))
                count = min(count, kind.most_copies or count)
                entries.append(Entry(peer, layer, [peer.copy() for _ in range(count)]))
        self._entries += entries
        return entries

    def precompile(self, batches: Sequence[int]) -> None:
        for kind in self._kinds:
            if peers := [entry.peer for entry in self._entries if type(entry.peer) is kind]:
                with self._guard(kind.name, "was not compiled beforehand", "all layers"):
                    kind.precompile(peers, batches)

    def rehearse(
        self, entries: Sequence[Entry], x: torch.Tensor, tokens: QuantizedActivations | None
    ) -> list[tuple[Entry, list[timing.Call]]]:
        """Returns the calls of those that can be timed at this M."""
        ready: list[tuple[Entry, list[timing.Call]]] = []
        for entry in entries:
            if entry.is_hopeless:
                reason = f"was not timed, being over {_HOPELESS} times as slow at a smaller M"
                self._note(entry.peer.name, reason, entry.layer, len(x))
                continue
            with self._guard(entry.peer.name, "did not run", entry.layer, len(x)):
                product = entry.peer.product(x, tokens)
                calls: list[timing.Call] = [partial(product, *copy) for copy in entry.copies]
                timing.rehearse(calls, x.device)
                ready.append((entry, calls))
        return ready

    def withdraw(self, entries: Sequence[Entry], m: int, error: Exception) -> None:
        """Handles an error that came when all the peers ran together, such as a lack of memory."""
        self._wait()  # A fault on the GPU may be anyone's, so it is raised as it is.
        for entry in entries:
            self._fail(entry.peer.name, "did not run beside the others", error, entry.layer, m)

    def judge(
        self,
        timings: Sequence[tuple[Entry, timing.Timing]],
        x: torch.Tensor,
        tokens: QuantizedActivations | None,
        reference: Reference,
        slowest_of_ours_and_dense: float,
    ) -> list[PeerResult]:
        results = []
        for entry, timed in timings:
            peer = entry.peer
            entry.is_hopeless = timed.microseconds > _HOPELESS * slowest_of_ours_and_dense
            with self._guard(peer.name, "could not be checked", entry.layer, len(x)):
                outputs = [peer.finish(output, tokens) for output in timed.outputs]
                accuracy = reference.check_peer(x, outputs, peer.slack)
                if not accuracy.correct:
                    self._note(peer.name, "gave a wrong result", entry.layer, len(x))
                result = PeerResult(
                    name=peer.name,
                    microseconds=timed.microseconds,
                    includes_quantizing=None if tokens is None else peer.quantizes(self._task),
                    error=accuracy.error,
                    correct=accuracy.correct,
                    cold=len(entry.copies) * _bytes(peer) > timing.ROTATED_BYTES,
                )
                results.append(result)
        return results

    def _enlist(self, kind: type[Peer]) -> None:
        try:
            version, *_ = [metadata.version(package) for package in kind.packages]
        except metadata.PackageNotFoundError:
            advice = kind.installation or f"pip install {' '.join(kind.packages)}"
            self._lines.append(f"{kind.name} is not installed: {advice}")
            return
        line = f"{kind.name}: {kind.packages[0]} {version}."
        if self._task.scheme.quantizes_activations:
            verb = "includes" if kind.quantizes(self._task) else "leaves out"
            scales = "" if kind.applies_scales else " and scaling y"
            line += f" Its time {verb} quantising x{scales}."
        self._lines.append(line)
        self._kinds.append(kind)

    @contextmanager
    def _guard(self, name: str, what: str, layer: str, m: int | None = None) -> Iterator[None]:
        try:
            yield
            self._wait()  # A kernel's fault must not be laid to the next peer.
        except Exception as error:  # Peers raise all kinds, down to bare assertions.
            self._fail(name, what, error, layer, m)

    def _fail(self, name: str, what: str, error: Exception, layer: str, m: int | None) -> None:
        reason = first_line(error)
        try:
            self._wait()
        except RuntimeError:  # After a fault, nothing more can run in the process.
            raise RuntimeError(
                f"bench: the GPU faulted while {name} ran {layer}: {reason}. "
                "Leave it out by naming the others with --peer"
            ) from error
        self._note(name, f"{what}: {reason}", layer, m)

    def _note(self, name: str, reason: str, layer: str, m: int | None) -> None:
        batches = self._failures.setdefault((name, reason), {}).setdefault(layer, [])
        if m is not None:
            batches.append(m)

    def _wait(self) -> None:
        if self._task.device.type == "cuda":
            torch.cuda.synchronize()


def _bytes(peer: Peer) -> int:
    return sum(tensor.nbytes for tensor in peer.tensors)


def _place(place: tuple[str, list[int]]) -> str:
    layer, batches = place
    return f"{layer} at M = {', '.join(map(str, batches))}" if batches else layer


def first_line(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:_LONGEST_REASON].rstrip(".")
    if isinstance(error, ValueError | RuntimeError) and text:
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")
