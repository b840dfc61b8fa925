"""Measures, on a GPU, all that a linear layer costs besides its kernel.

Run it as `python benchmarks/overheads.py`.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import needlefish as nf
from needlefish._bench.shapes import MODELS

SCHEME = "w4a16-g128"
DTYPE = torch.bfloat16
DEVICE = "cuda"


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def seconds_of(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def host_microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Times bursts too short to fill the GPU's queue, so that the host never waits for it."""
    burst = 200
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(21):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            samples[name].append((time.perf_counter() - start) / burst * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


@torch.no_grad()
def report_host_time() -> None:
    dense = torch.nn.Linear(4096, 4096, bias=False, dtype=DTYPE, device=DEVICE)
    module = nf.Linear(nf.pack(nf.quantize(dense.weight, SCHEME), DEVICE))
    print("Host time of an eager call, N = K = 4096, in µs")
    for m in (1, 16, 256):
        x = random(m, 4096)
        times = host_microseconds(
            {
                "nf.linear": partial(nf.linear, x, module.weight),
                "F.linear": partial(torch.nn.functional.linear, x, dense.weight),
                "nf.Linear": partial(module, x),
                "nn.Linear": partial(dense, x),
            }
        )
        print(f"  M = {m:<5}" + "".join(f"  {name} {value:5.1f}" for name, value in times.items()))


def first_call_seconds(m: int, cache: str) -> float:
    os.environ["NEEDLEFISH_CACHE_DIR"] = cache
    weight = nf.pack(nf.quantize(random(4096, 4096), SCHEME), DEVICE)
    return seconds_of(partial(nf.linear, random(m, 4096), weight))


def report_first_calls() -> None:
    """Comes before this process starts CUDA, so that it can fork instead of importing again."""

    def in_fresh_process(m: int, cache: str) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(first_call_seconds, m, cache).result()

    print("First call of a process, N = K = 4096, in ms")
    for m in (1, 4096):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = in_fresh_process(m, cache), in_fresh_process(m, cache)
        print(f"  M = {m:<5}  cold cache {cold * 1e3:6.0f}  warm cache {warm * 1e3:5.1f}")


def report_weights() -> None:
    print(f"From and to the GPU on {torch.get_num_threads()} threads, in G weights a second;")
    print("packed size over that of 4-bit codes, scales and 4-bit zero points")
    for model, scheme in (
        ("llama-3-8b", SCHEME),
        ("llama-3-8b", "w4a16-g32-zp"),
        ("llama-3-70b", SCHEME),
    ):
        quantising = packing = 0.0
        ratios = []
        for n, k in MODELS[model].values():
            weight = random(n, k)
            torch.cuda.synchronize()
            start = time.perf_counter()
            quantized = nf.quantize(weight, scheme)
            middle = time.perf_counter()
            packed = nf.pack(quantized, DEVICE)
            torch.cuda.synchronize()
            packing += time.perf_counter() - middle
            quantising += middle - start
            zero_points = 0 if quantized.zero_points is None else quantized.zero_points.numel()
            ratios.append(packed.nbytes / ((n * k + zero_points) / 2 + quantized.scales.nbytes))
        billions = sum(n * k for n, k in MODELS[model].values()) / 1e9
        print(
            f"  {model:<12} {scheme:<13} quantise {billions / quantising:5.2f}  "
            f"pack {billions / packing:5.2f}  size at most {max(ratios):.4f}"
        )


if __name__ == "__main__":
    report_first_calls()
    report_host_time()
    report_weights()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
