"""Times linear on the CPU against one peer for each scheme, with the spread of the speed-up.

Run it as `python benchmarks/cpu_peers.py`, after installing the `dev` extra. The peers are those
of `needlefish bench --peers`. The two sides take turns, and each goes round more copies of its
weight than the caches hold.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import onnxruntime
import torch
import typer

import needlefish as nf
from needlefish._bench import timing
from needlefish._bench.peers import OneDnn, OnnxRuntime, Task, TorchInt4
from needlefish._core.scheme import Scheme

Layer = Callable[[torch.Tensor], torch.Tensor]

COLD_BYTES = timing.ROTATED_BYTES
PEER_ERROR = 0.02  # Of the norm of y. Each side rounds x in its own way.

# The peer of each scheme, and the type of x that suits it best.
PEERS = {
    "w4a8-g32": (OnnxRuntime, torch.float32),
    "w4a8-g128": (OnnxRuntime, torch.float32),
    "w4a16-g128": (TorchInt4, torch.bfloat16),
    "w8a8": (OneDnn, torch.float32),
}
# These stand for w16a16, on a weight and an x of that type. Their peer is dense PyTorch.
PEERS |= {name: (None, getattr(torch, name)) for name in ("float32", "float16", "bfloat16")}


def median_seconds(layers: Iterator[Layer], x: torch.Tensor) -> float:
    return timing.burst(partial(layer, x) for layer in layers).microseconds / 1e6


def compare(scheme: str, n: int, k: int, batches: list[int], rounds: int) -> None:
    kind, dtype = PEERS[scheme]
    weight = torch.randn(n, k)
    q = nf.quantize(weight, scheme) if kind else nf.quantize(weight.to(dtype), "w16a16")
    peer = kind(q, Task(Scheme.parse(scheme), weight.device, dtype)) if kind else None
    name = peer.name if peer else "PyTorch"
    copies = min(timing.copies_for(nf.pack(q).nbytes), 64)
    layers = [nf.Linear(nf.pack(q)) for _ in range(copies)]
    weights = [peer.copy() if peer else [q.codes.clone()] for _ in range(copies)]
    for m in batches:
        x = torch.randn(m, k, dtype=dtype)
        product = peer.product(x, None) if peer else partial(torch.nn.functional.linear, x)
        sides = [
            itertools.cycle([partial(layer, x) for layer in layers]),
            itertools.cycle([partial(product, *copy) for copy in weights]),
        ]
        for _ in range(copies):
            y, peer_y = (next(side)().float() for side in sides)
        if not (y - peer_y).norm() <= PEER_ERROR * peer_y.norm():
            raise RuntimeError(f"{scheme} at M = {m} disagrees with {name}")
        pairs = [[timing.burst(side).microseconds for side in sides] for _ in range(rounds)]
        ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
        low, middle, high = statistics.quantiles([b / a for a, b in pairs])
        print(
            f"{scheme:<11} M = {m:<4} {ours:7.0f} µs   {name} {theirs:7.0f} µs   "
            f"speed-up {middle:.2f} (quartiles {low:.2f}, {high:.2f})"
        )


def main(
    scheme: Annotated[list[str] | None, typer.Option(help=", ".join(PEERS))] = None,
    m: Annotated[list[int] | None, typer.Option()] = None,
    n: int = 14336,
    k: int = 4096,
    rounds: Annotated[int, typer.Option(min=2)] = 9,
) -> None:
    if unknown := set(scheme or ()) - set(PEERS):
        raise typer.BadParameter(
            f"must be among {list(PEERS)}, got {unknown}", param_hint="--scheme"
        )
    print(
        f"N = {n}, K = {k}, {torch.get_num_threads()} threads, "
        f"{torch.ops.needlefish._instruction_set_in_use()}, "
        f"ONNX Runtime {onnxruntime.__version__}, PyTorch {torch.__version__}"
    )
    with torch.inference_mode():
        for name in scheme or PEERS:
            compare(name, n, k, m or [1, 8, 64, 512], rounds)


if __name__ == "__main__":
    typer.run(main)
