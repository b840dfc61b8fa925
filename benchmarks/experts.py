"""Times the experts of Qwen3-30B-A3B, routed at random, in µs: each grouped GEMM, and the block.

Run it as `python benchmarks/experts.py`. The method is that of `needlefish bench`. A few tokens
read only a few experts, so there are as many copies as make the experts that are read cold.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
import typer
from torch import Tensor

import needlefish as nf
from needlefish._activation_functions import GATED
from needlefish._packed_weight import _wrap
from needlefish.cli import _timing
from needlefish.cli._bench import _parse_batches
from needlefish.cli._machine import device_name
from needlefish.cli._options import choose_device
from needlefish.cli._reference import Reference

DTYPE = torch.bfloat16
DENSE = "bf16"
CHOICES = 8
DISTINCT = 7  # Experts' values repeat, which spares quantising and packing them all on the host.
# A block's output has been through six roundings to bfloat16, which leave it about 2⁻⁸ of its
# token's root mean square from the exact one. No element should be 16 times that.
BLOCK_TOLERANCE = 2.0**-4


class Stack:
    """One projection of all experts."""

    def __init__(self, scheme: str, count: int, n: int, k: int, device: torch.device) -> None:
        values = torch.randn(DISTINCT, n, k, dtype=DTYPE, device=device) / k**0.5
        distinct = [nf.quantize(each, "w16a16" if scheme == DENSE else scheme) for each in values]
        self.references = [Reference(each, device) for each in distinct]
        sources = torch.arange(count, device=device) % DISTINCT
        if scheme == DENSE:
            self.weight = values[sources]
        else:
            packed = nf.pack(distinct, device)
            self.weight = _wrap(
                packed._bytes[sources], (count, n, k), packed._layout, scheme, DTYPE
            )

    def multiply(self, x: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
        if isinstance(weight, nf.PackedWeight):
            return nf.grouped_linear(x, weight, offsets)
        return torch._grouped_mm(x, weight.mT, offsets)


@dataclass
class Routing:
    indices: Tensor  # [tokens, choices]
    weights: Tensor
    experts: Tensor  # Of each sorted row.
    offsets: Tensor
    share: float  # Of the experts, that have a row.

    @staticmethod
    def typical(tokens: int, count: int, device: torch.device) -> "Routing":
        """Of several draws, the one that reaches the median number of experts."""
        draws = [torch.rand(tokens, count).topk(CHOICES) for _ in range(15)]
        weights, indices = sorted(draws, key=lambda draw: len(draw.indices.unique()))[7]
        counts = indices.flatten().bincount(minlength=count)
        tensors = (
            indices,
            weights.softmax(-1),
            indices.flatten().sort().values,
            counts.cumsum(0, dtype=torch.int32),
        )
        return Routing(*(t.to(device) for t in tensors), counts.count_nonzero().item() / count)

    def copies(self, *weights: Tensor) -> Iterator[list[Tensor]]:
        count = _timing.copies_for(int(self.share * sum(w.nbytes for w in weights)))
        return ([w.clone() for w in weights] for _ in range(count))


@dataclass
class Job:
    call: Callable[..., Tensor]  # Takes the weights.
    weights: list[Tensor]
    is_right: Callable[[Tensor], bool]

    def measure(self, routing: Routing) -> tuple[float, bool]:
        calls = [partial(self.call, *each) for each in routing.copies(*self.weights)]
        device = self.weights[0].device
        if device.type == "cuda":
            (timing,) = _timing.time_on_gpu([calls], device, back_to_back=False)
        else:
            (timing,) = _timing.time_on_cpu([calls])
        first, *others = timing.outputs
        are_alike = all(torch.equal(first, y) for y in others)
        return timing.microseconds, are_alike and self.is_right(first)


def gemm(stack: Stack, routing: Routing) -> Job:
    shape = (len(routing.experts), stack.weight.shape[2])
    x = torch.randn(shape, dtype=DTYPE, device=stack.weight.device)

    def is_right(y: Tensor) -> bool:
        masks = (routing.experts % DISTINCT == source for source in range(DISTINCT))
        return all(
            reference.check(x[rows], [y[rows]])[0].correct
            for reference, rows in zip(stack.references, masks, strict=True)
            if rows.any()
        )

    return Job(partial(stack.multiply, x, routing.offsets), [stack.weight], is_right)


def block(gate_up: Stack, down: Stack, routing: Routing) -> Job:
    shape = (len(routing.indices), gate_up.weight.shape[2])
    x = torch.randn(shape, dtype=DTYPE, device=gate_up.weight.device)

    def is_right(y: Tensor) -> bool:
        exact = torch.zeros_like(y, dtype=torch.float64)
        for source, pair in enumerate(zip(gate_up.references, down.references, strict=True)):
            first, second = (each.dense(torch.float64) for each in pair)
            share = (routing.weights * (routing.indices % DISTINCT == source)).sum(1, keepdim=True)
            exact += share * (GATED["swiglu"](x.double() @ first.T) @ second.T)
        typical = exact.square().mean(1, keepdim=True).sqrt()
        return bool(((y - exact).abs() <= BLOCK_TOLERANCE * typical).all())

    def call(*weights: Tensor) -> Tensor:
        return nf.Experts(*weights)(x, routing.indices, routing.weights)

    return Job(call, [gate_up.weight, down.weight], is_right)


def print_row(*cells: object) -> None:
    print("".join(f"{cell:>12}" for cell in cells), flush=True)


@torch.no_grad()
def main(
    scheme: Annotated[
        list[str] | None, typer.Option(help=f"With 16-bit x, or {DENSE}. May be repeated.")
    ] = None,
    tokens: str = "1,4,16,64,256,1024,4096",
    experts: Annotated[int, typer.Option(min=CHOICES)] = 128,
    hidden: Annotated[int, typer.Option(min=1)] = 2048,
    inner: Annotated[int, typer.Option(min=1)] = 768,
    device: str | None = None,
) -> None:
    target = choose_device(device)
    torch.manual_seed(0)
    shapes = [(2 * inner, hidden), (hidden, inner)]
    stacks = {
        name: [Stack(name, experts, n, k, target) for n, k in shapes]
        for name in scheme or [DENSE, "w4a16-g32", "mxfp4"]
    }
    rows = []
    for count in _parse_batches(tokens):  # Fewest first: many draw so much power that clocks fall.
        routing = Routing.typical(count, experts, target)
        for name, pair in stacks.items():
            jobs = [gemm(stack, routing) for stack in pair]
            rows.append((name, routing, jobs if name == DENSE else [*jobs, block(*pair, routing)]))
    if target.type == "cuda":  # A first call compiles, so all cores make them.
        ours = [job for name, _, jobs in rows if name != DENSE for job in jobs]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda job: job.call(*job.weights).shape, ours))

    print(f"{device_name(target)}, PyTorch {torch.__version__}. A wrong result is marked with !")
    print_row("tokens", "experts", "scheme", "gate_up", "down", "both", "block", "block adds")
    is_right = True
    for name, routing, jobs in rows:
        results = [job.measure(routing) for job in jobs]
        is_right &= all(right for _, right in results)
        cells = [f"{time:.1f}" + ("" if right else "!") for time, right in results]
        both = results[0][0] + results[1][0]
        added = [f"{time - both:+.1f}" for time, _ in results[2:]]
        labels = (len(routing.indices), round(routing.share * experts), name)
        print_row(*labels, *cells[:2], f"{both:.1f}", *cells[2:], *added)
    raise typer.Exit(0 if is_right else 1)


if __name__ == "__main__":
    typer.run(main)
