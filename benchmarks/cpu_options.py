"""Times what batch invariance costs on the CPU, and a block of experts against a loop over them.

Run it as `python benchmarks/cpu_options.py`. The method is that of cpu_peers.py.
"""

import itertools
import statistics
from collections.abc import Iterable
from functools import partial

import torch
from cpu_peers import COLD_BYTES, Layer, median_seconds

import needlefish as nf

ROUNDS = 9
EXPERTS, CHOICES, HIDDEN, INNER = 128, 8, 2048, 768  # Qwen3-30B-A3B's.


def report(label: str, x: torch.Tensor, *sides: Iterable[Layer]) -> None:
    cycles = [itertools.cycle(side) for side in sides]
    pairs = [[median_seconds(cycle, x) for cycle in cycles] for _ in range(ROUNDS)]
    first, second = (statistics.median(times) * 1e6 for times in zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    print(f"{label:<28} M = {len(x):<4} {first:7.0f} µs {second:7.0f} µs   ratio {ratio:.2f}")


def in_mode(invariant: bool, weight: nf.PackedWeight, x: torch.Tensor) -> torch.Tensor:
    nf.set_batch_invariant(invariant)
    y = nf.linear(x, weight)
    nf.set_batch_invariant(False)
    return y


def time_invariance(scheme: str, dtype: torch.dtype) -> None:
    q = nf.quantize(torch.randn(14336, 4096), scheme)
    copies = [nf.pack(q) for _ in range(COLD_BYTES // nf.pack(q).nbytes + 1)]
    sides = [[partial(in_mode, mode, weight) for weight in copies] for mode in (False, True)]
    for m in (1, 8, 64, 512):
        report(f"{scheme} {dtype}", torch.randn(m, 4096, dtype=dtype), *sides)


def expert_loop(
    gate_up: torch.Tensor,
    down: torch.Tensor,
    x: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    y = torch.zeros_like(x)
    for expert in top_k_index.unique().tolist():
        tokens, choices = (top_k_index == expert).nonzero(as_tuple=True)
        gate, up = torch.nn.functional.linear(x[tokens], gate_up[expert]).chunk(2, -1)
        outputs = torch.nn.functional.linear(torch.nn.functional.silu(gate) * up, down[expert])
        y.index_add_(0, tokens, outputs * top_k_weights[tokens, choices, None])
    return y


def time_experts(scheme: str) -> None:
    shapes = ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    floats = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    block = nf.Experts(*(nf.pack([nf.quantize(w, scheme)] * EXPERTS) for w in floats))
    loop = partial(expert_loop, *(w.repeat(EXPERTS, 1, 1) for w in floats))
    for m in (1, 8, 64, 512):
        routes = [torch.rand(m, EXPERTS).bfloat16().topk(CHOICES) for _ in range(64)]
        sides = [
            [partial(side, top_k_index=index, top_k_weights=weights) for weights, index in routes]
            for side in (block, loop)
        ]
        report(f"{scheme} experts", torch.randn(m, HIDDEN, dtype=torch.bfloat16), *sides)


if __name__ == "__main__":
    with torch.inference_mode():
        print("Without and with batch invariance")
        time_invariance("w4a16-g128", torch.float32)
        time_invariance("w4a16-g128", torch.bfloat16)
        time_invariance("w4a8-g32", torch.float32)
        print("Experts, and a loop over bfloat16 experts in PyTorch")
        for name in ("w4a16-g32", "mxfp4", "w4a8-g32"):
            time_experts(name)
