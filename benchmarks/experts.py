"""Times a model's experts, routed at random, in µs: each grouped GEMM, and the block.

Run it as `python benchmarks/experts.py`. The method is that of `needlefish bench`: a scheme's GEMM
takes turns with PyTorch's in bf16 and with the peers that are installed. A few tokens read only a
few experts, so there are as many copies as make the experts that are read cold.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Annotated, NamedTuple

import torch
import typer
from expert_layers import CHOICES, DENSE, DTYPE, Routing, Stack, is_block_right
from expert_peers import PEERS, GroupedPeer
from torch import Tensor

import needlefish as nf
from needlefish._bench import timing
from needlefish._bench.machine import device_name
from needlefish._bench.peers.peer import Task, compilers
from needlefish._bench.rivals import first_line
from needlefish._bench.shapes import parse_batches
from needlefish._core.scheme import Scheme
from needlefish.cli._options import choose_device


class Model(NamedTuple):
    experts: int
    hidden: int
    inner: int
    tokens: str


MODELS = {
    "qwen3-30b-a3b": Model(128, 2048, 768, "1,4,16,64,256,1024,4096"),
    "deepseek-v3": Model(32, 7168, 2048, "1,16,128,512,2048"),  # One GPU's share, of eight.
}
BLOCK_FP8 = "wfp8afp8-b128x128-ag128"
SCHEMES = ("w4a16-g32", "mxfp4", BLOCK_FP8)
BF16, OURS = "bf16", "needlefish"


class Result(NamedTuple):
    microseconds: float
    is_right: bool

    def __str__(self) -> str:
        return f"{self.microseconds:.1f}{'' if self.is_right else '!'}"


@dataclass
class Job:
    call: Callable[..., Tensor]  # Takes the weights.
    weights: Sequence[Tensor]
    is_right: Callable[[Sequence[Tensor]], bool]

    def run(self) -> None:
        self.call(*self.weights)

    def cold_calls(self, routing: Routing) -> list[timing.Call]:
        count = timing.copies_for(int(routing.share * sum(w.nbytes for w in self.weights)))
        return [partial(self.call, *(w.clone() for w in self.weights)) for _ in range(count)]


def measure(jobs: Sequence[Job], routing: Routing) -> list[Result]:
    contenders = [job.cold_calls(routing) for job in jobs]
    device = routing.offsets.device
    if device.type == "cuda":
        timings = timing.time_on_gpu(contenders, device, back_to_back=False)
    else:
        timings = timing.time_on_cpu(contenders)
    pairs = zip(jobs, timings, strict=True)
    return [Result(timed.microseconds, job.is_right(timed.outputs)) for job, timed in pairs]


def random_x(stack: Stack, rows: int) -> Tensor:
    return torch.randn(rows, stack.k, dtype=DTYPE, device=stack.weight.device)


def gemm(stack: Stack, routing: Routing) -> Job:
    x = random_x(stack, len(routing.experts))
    call = partial(stack.multiply, x, routing.offsets)
    return Job(call, [stack.weight], partial(stack.is_right, x, routing))


def peer_gemm(peer: GroupedPeer, stack: Stack, routing: Routing) -> Job:
    x = random_x(stack, len(routing.experts))
    call, places = peer.grouped_product(x, stack.tokens(x), routing)
    timing.rehearse([partial(call, *peer.tensors)], x.device)
    return Job(
        call, peer.tensors, lambda ys: stack.is_peer_right(x, routing, [y[places] for y in ys])
    )


def block(gate_up: Stack, down: Stack, routing: Routing) -> Job:
    x = random_x(gate_up, len(routing.indices))

    def call(*weights: Tensor) -> Tensor:
        return nf.Experts(*weights)(x, routing.indices, routing.weights)

    is_right = partial(is_block_right, gate_up, down, x, routing)
    return Job(call, [gate_up.weight, down.weight], is_right)


@contextmanager
def reported(what: str) -> Iterator[None]:
    """Turns a peer's failure into a line."""
    try:
        yield
    except Exception as error:  # Peers raise all kinds, down to bare assertions.
        print(f"{what}: {first_line(error)}.", flush=True)


def stacks_of(model: Model, scheme: str, device: torch.device) -> list[Stack]:
    shapes = [(2 * model.inner, model.hidden), (model.hidden, model.inner)]
    return [Stack(scheme, model.experts, n, k, device) for n, k in shapes]


class Contest:
    """Both projections in one scheme, as we and each peer hold them."""

    def __init__(
        self, model: Model, task: Task, dense: list[Stack], kinds: Sequence[type[GroupedPeer]]
    ) -> None:
        self._scheme, self._dense = str(task.scheme), dense
        self._stacks = stacks_of(model, str(task.scheme), task.device)
        self._peers: dict[str, list[GroupedPeer]] = {}
        for kind in kinds:
            if kind.runs(task):
                with reported(f"{kind.name} did not take the weights in {task.scheme}"):
                    self._peers[kind.name] = [kind(stack, task) for stack in self._stacks]

    def compilations(self, routings: Sequence[Routing]) -> Iterator[Callable[[], None]]:
        def compile_peer(peer: GroupedPeer) -> None:
            with reported(f"{peer.name} was not compiled beforehand for {self._scheme}"):
                peer.compile_for(routings)

        for pair in self._peers.values():
            yield from (partial(compile_peer, peer) for peer in pair)
        for routing in routings:  # A first call of ours compiles.
            yield from (gemm(stack, routing).run for stack in self._stacks)
            yield block(*self._stacks, routing).run

    def run(self, routing: Routing) -> bool:
        """Prints a row for each kernel, and returns whether ours and PyTorch's were right."""
        jobs = {
            BF16: [gemm(stack, routing) for stack in self._dense],
            OURS: [gemm(stack, routing) for stack in self._stacks],
        }
        for name, pair in self._peers.items():
            with reported(f"{name} did not run {self._scheme} on {len(routing.experts)} rows"):
                jobs[name] = [
                    peer_gemm(*each, routing) for each in zip(pair, self._stacks, strict=True)
                ]
        by_projection = [measure(each, routing) for each in zip(*jobs.values(), strict=True)]
        results = dict(zip(jobs, zip(*by_projection, strict=True), strict=True))
        (whole,) = measure([block(*self._stacks, routing)], routing)

        both = {name: sum(each.microseconds for each in pair) for name, pair in results.items()}
        labels = (len(routing.indices), len(routing.experts), int(routing.counts.count_nonzero()))
        for name, pair in results.items():
            cells = [*pair, f"{both[name]:.1f}", f"{both[name] / both[BF16]:.2f}"]
            if name == OURS:
                cells += [whole, f"{whole.microseconds - both[name]:+.1f}"]
            print_row(self._scheme, *labels, name, *cells)
        return all(each.is_right for each in (*results[BF16], *results[OURS], whole))


def print_row(scheme: str, *cells: object) -> None:
    print(f"{scheme:<23}" + "".join(f"{cell!s:>11}" for cell in cells), flush=True)


def time_model(
    model: Model, schemes: Sequence[str], kinds: Sequence[type[GroupedPeer]], device: torch.device
) -> bool:
    torch.manual_seed(0)
    # Fewest tokens first: many draw so much power that clocks fall.
    routings = [Routing.typical(m, model.experts, device) for m in parse_batches(model.tokens)]
    dense = stacks_of(model, DENSE, device)
    contests = [
        Contest(model, Task(Scheme.parse(each), device, DTYPE), dense, kinds) for each in schemes
    ]
    if device.type == "cuda":
        jobs = [job for contest in contests for job in contest.compilations(routings)]
        with compilers() as pool:
            list(pool.map(lambda job: job(), jobs))
    headings = ("gate_up", "down", "both", "of bf16", "block", "block adds")
    print_row("scheme", "tokens", "rows", "experts", "kernel", *headings)
    verdicts = [contest.run(routing) for routing in routings for contest in contests]
    return all(verdicts)


def installed_peers(names: Sequence[str]) -> Iterator[type[GroupedPeer]]:
    for kind in (PEERS[name] for name in dict.fromkeys(names)):
        try:
            print(f"{kind.name} {metadata.version(kind.packages[0])}. {kind.note}")
        except metadata.PackageNotFoundError:
            print(f"{kind.name} is not installed.")
        else:
            yield kind


def require_among(option: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise typer.BadParameter(f"{option} must be one of {', '.join(known)}, got {name!r}")


@torch.no_grad()
def main(
    model: Annotated[
        list[str] | None, typer.Option(help=f"Only {' or '.join(MODELS)}. May be repeated.")
    ] = None,
    scheme: Annotated[
        list[str] | None, typer.Option(help=f"With 16-bit x, or {BLOCK_FP8}. May be repeated.")
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(help=f"Between commas. Each token is {CHOICES} rows.")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Time the other libraries, on a GPU.")] = True,
    peer: Annotated[
        list[str] | None, typer.Option(help=f"Only {' or '.join(PEERS)}. May be repeated.")
    ] = None,
    experts: Annotated[
        int | None, typer.Option(min=CHOICES, help="Instead of the model's.")
    ] = None,
    hidden: Annotated[int | None, typer.Option(min=1, help="Instead of the model's.")] = None,
    inner: Annotated[int | None, typer.Option(min=1, help="Instead of the model's.")] = None,
    device: str | None = None,
) -> None:
    models, schemes, peer_names = model or list(MODELS), scheme or SCHEMES, peer or list(PEERS)
    require_among("--model", models, list(MODELS))
    require_among("--peer", peer_names, list(PEERS))
    for name in schemes:
        if name == DENSE or (name != BLOCK_FP8 and Scheme.parse(name).quantizes_activations):
            raise typer.BadParameter(
                f"--scheme must quantise only the weight, or be {BLOCK_FP8}, got {name!r}"
            )
    target = choose_device(device)
    print(f"{device_name(target)}, PyTorch {torch.__version__}. A wrong result is marked with !")
    kinds = list(installed_peers(peer_names)) if peers and target.type == "cuda" else []

    given = {"experts": experts, "hidden": hidden, "inner": inner, "tokens": tokens}
    changes = {field: value for field, value in given.items() if value is not None}
    is_right = True
    for name in models:
        shape = MODELS[name]._replace(**changes)
        print(f"\n{name}: {shape.experts} experts, hidden {shape.hidden}, inner {shape.inner}")
        is_right &= time_model(shape, schemes, kinds, target)
    raise typer.Exit(0 if is_right else 1)


if __name__ == "__main__":
    typer.run(main)
