"""Times the raw Marlin and torchao GEMMs, summed over the linear layers of a block, in µs.

Run it as `python benchmarks/compat.py`. The method is that of `needlefish bench`. All timed outputs
must be finite and agree, and one channel in every 64 is checked against float64 for every token.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated

import torch
import typer
from torch import Tensor

import needlefish as nf
from needlefish._bench import timing
from needlefish._bench.machine import device_name
from needlefish._bench.reference import Reference
from needlefish._bench.shapes import choose_models, parse_batches
from needlefish.cli._options import choose_device
from needlefish.compat import marlin
from needlefish.compat import torchao as ao
from needlefish.compat._fields import pack_fields
from needlefish.compat._marlin_packing import pack_in_order
from needlefish.compat._orders import (
    CHANNEL_SCALES,
    DENSE,
    GROUPED_SCALES,
    QQQ_CHANNEL,
    QQQ_GROUPED,
    WORD,
)

HALF, BFLOAT, E4M3 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
GROUP, STRIP = 128, 64
TOKEN_SCALE = 2.0**-5  # A power of two, so that a 16-bit float holds each quantised input.
MOST_OUTPUT_BYTES = 8 << 30  # Of the cases that take turns.
KEPT_PAIRS = [[1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1], [0, 0, 1, 1]]


@dataclass
class Layer:
    """N, K, and the channels that are checked."""

    n: int
    k: int
    rows: Tensor

    def random(self, *shape: int, low: float, high: float, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, device=self.rows.device).uniform_(low, high).to(dtype)

    def codes(self, bits: int, columns: int | None = None) -> Tensor:
        shape = (self.n, columns or self.k)
        return torch.randint(2**bits, shape, dtype=torch.uint8, device=self.rows.device)

    def normal(self) -> Tensor:
        return torch.randn(self.n, self.k, dtype=BFLOAT, device=self.rows.device)

    def scales(self, groups: int, size: float, dtype: torch.dtype) -> Tensor:
        return self.random(self.n, groups, low=size / 2, high=size, dtype=dtype)

    def kept(self) -> Tensor:
        pairs = torch.tensor(KEPT_PAIRS, dtype=torch.bool, device=self.rows.device)
        shape = (self.n, self.k // 4)
        return pairs[torch.randint(6, shape, dtype=torch.int32, device=pairs.device)].flatten(1)

    def spread(self, by_group: Tensor) -> Tensor:
        """The checked channels, as float32 [rows, K]."""
        return by_group[self.rows].float().repeat_interleave(self.k // by_group.shape[1], 1)


@dataclass
class Product:
    """`multiply(x, scales of x, *weight)` gives [M, N]. `values` are the checked rows of W."""

    weight: tuple[Tensor, ...]
    multiply: Callable[..., Tensor]
    values: Tensor
    x_kind: str
    dtype: torch.dtype


@cache
def tokens(kind: str, dtype: torch.dtype, m: int, k: int, device: torch.device) -> list[Tensor]:
    """What the GEMM takes as x, its scales, and the values that they stand for."""
    x = torch.randn(m, k, dtype=dtype, device=device)
    scales = torch.full((m, 1), TOKEN_SCALE, device=device)
    if kind == "float":
        return [x, scales, x]
    if kind == "fp8":
        codes = (32 * x).to(E4M3)
        return [codes, scales, codes.to(dtype) * TOKEN_SCALE]
    highest = 7 if kind == "int4" else 127
    codes = (x * (highest / 4)).round().clamp(-highest, highest)
    codes[:, 0] = highest  # So the native quantiser finds the same codes.
    values, codes = codes * TOKEN_SCALE, codes.to(torch.int8)
    if kind == "int4":
        return [pack_fields(codes & 15, 4, torch.int8), scales, values]
    return [codes if kind == "int8" else values, scales, values]


def cublas(layer: Layer) -> Product:
    w = layer.normal().mul_(0.02)
    return Product(
        (w,), lambda x, _, w: torch.nn.functional.linear(x, w), w[layer.rows], "float", BFLOAT
    )


def dense_marlin(
    layer: Layer,
    dtype: torch.dtype,
    bits: int = 4,
    act_order: bool = False,
    is_k_full: bool = True,
    has_zp: bool = False,
) -> Product:
    n, k, groups = layer.n, layer.k, layer.k // GROUP
    q, s = layer.codes(bits), layer.scales(groups, 0.1 / 2**bits, dtype)
    zeros = g_idx = perm = none = marlin.marlin_make_empty_g_idx(q.device)
    z = layer.codes(bits, groups) if has_zp else torch.full_like(s, 2 ** (bits - 1))
    if has_zp:
        zeros = pack_in_order(GROUPED_SCALES.arrange(z.T), WORD[bits], bits)
    values = (q[layer.rows] - layer.spread(z)) * layer.spread(s)
    if act_order:
        g_idx = torch.arange(k, dtype=torch.int32, device=q.device) // GROUP
        perm = torch.randperm(k, dtype=torch.int32, device=q.device)
        values = values[:, perm.argsort()]
    kind = marlin.query_marlin_supported_quant_types(has_zp)[bits // 8]

    def multiply(x: Tensor, _: Tensor, *weight: Tensor) -> Tensor:
        return marlin.gptq_marlin_gemm(x, *weight, none, kind, len(x), n, k, is_k_full, has_zp)

    stored = pack_in_order(q.T, DENSE[bits], bits), marlin.marlin_permute_scales(s.T, k, n, GROUP)
    return Product((*stored, zeros, g_idx, perm), multiply, values, "float", dtype)


def fp8_marlin(layer: Layer) -> Product:
    q, s = layer.normal().mul_(64).clamp_(-448, 448).to(E4M3), layer.scales(1, 4e-4, BFLOAT)
    q, none = q.view(torch.uint8), marlin.marlin_make_empty_g_idx(q.device)

    def multiply(x: Tensor, _: Tensor, *weight: Tensor) -> Tensor:
        return marlin.fp8_marlin_gemm(x, *weight, none, 8, len(x), layer.n, layer.k)

    weight = pack_in_order(q.T, DENSE[8], 8), CHANNEL_SCALES.arrange(s.T)
    values = q[layer.rows].view(E4M3).float() * layer.spread(s)
    return Product(weight, multiply, values, "float", BFLOAT)


def sparse_marlin(layer: Layer) -> Product:
    q, s = layer.codes(4).masked_fill_(~layer.kept(), 8), layer.scales(layer.k // GROUP, 0.01, HALF)
    words, scales, meta = ao.pack_to_marlin_24(q.T, s.T, 4, GROUP)
    none, kind = marlin.marlin_make_empty_g_idx(q.device), marlin.scalar_types.uint4b8

    def multiply(x: Tensor, _: Tensor, *weight: Tensor) -> Tensor:
        return marlin.gptq_marlin_24_gemm(x, *weight, none, kind, len(x), layer.n, layer.k)

    values = (q[layer.rows] - 8.0) * layer.spread(s)
    return Product((words, meta, scales), multiply, values, "float", HALF)


def qqq(layer: Layer, is_grouped: bool) -> Product:
    q, s_ch = layer.codes(4), layer.scales(1, 4e-4, torch.float32)
    none = marlin.marlin_make_empty_g_idx(q.device)
    if is_grouped:
        s = layer.scales(layer.k // GROUP, 15.8, HALF)
        words, s_group = pack_in_order(q.T, QQQ_GROUPED, 4), GROUPED_SCALES.arrange(s.T)
        w8 = ((q[layer.rows] - 8.0) * layer.spread(s)).round()
    else:
        words, s_group = pack_in_order(q.T ^ 8, QQQ_CHANNEL, 4), none.half()
        w8 = 16 * (q[layer.rows] - 8.0)

    def multiply(x: Tensor, s_tok: Tensor, words: Tensor, *scales: Tensor) -> Tensor:
        return marlin.marlin_qqq_gemm(x, words, s_tok, *scales, none, len(x), layer.n, layer.k)

    weight = (words, CHANNEL_SCALES.arrange(s_ch.T), s_group)
    return Product(weight, multiply, w8 * layer.spread(s_ch), "int8", HALF)


def rowwise(layer: Layer, bits: int) -> Product:
    q, s = layer.codes(4), layer.scales(1, 0.01, torch.float32)
    gemm = getattr(ao, f"rowwise_scaled_linear_cutlass_s{bits}s4")

    def multiply(x: Tensor, x_scale: Tensor, *weight: Tensor) -> Tensor:
        return gemm(x, x_scale[:, 0], *weight, None, BFLOAT)

    weight = pack_fields(q ^ 8, 4, torch.int8), s[:, 0]
    return Product(weight, multiply, (q[layer.rows] - 8.0) * layer.spread(s), f"int{bits}", BFLOAT)


def native_w4a8(layer: Layer) -> Product:
    """Its time includes quantising x."""
    q, s = layer.codes(4), layer.scales(1, 0.01, BFLOAT)
    weight = nf.pack(nf.QuantizedWeight("w4a8", q, s), q.device)
    values = (q[layer.rows] - 8.0) * layer.spread(s)
    return Product((weight,), lambda x, _, w: nf.linear(x, w), values, "unquantised int8", BFLOAT)


def sm90(layer: Layer) -> Product:
    """`a` is the weight, so y comes transposed."""
    q = layer.normal().mul_(64).clamp_(-448, 448).mul_(layer.kept()).to(E4M3)
    s = layer.scales(1, 4e-4, torch.float32)

    def multiply(x: Tensor, x_scale: Tensor, a: Tensor, meta: Tensor, a_scale: Tensor) -> Tensor:
        return ao.sparse24_fp8_sm90_cutlass_gemm(a, meta, x.T, a_scale=a_scale, b_scale=x_scale.T).T

    weight = (*ao.to_sparse_semi_structured_cutlass_sm9x_f8(q), s)
    values = q.view(torch.uint8)[layer.rows].view(E4M3).float() * layer.spread(s)
    return Product(weight, multiply, values, "fp8", BFLOAT)


CASES: dict[str, Callable[[Layer], Product]] = {
    "cublas": cublas,
    "w4": partial(dense_marlin, dtype=BFLOAT),
    "w4-fp16": partial(dense_marlin, dtype=HALF),
    "w8": partial(dense_marlin, dtype=BFLOAT, bits=8),
    "act": partial(dense_marlin, dtype=BFLOAT, act_order=True),
    "act-shard": partial(dense_marlin, dtype=BFLOAT, act_order=True, is_k_full=False),
    "awq": partial(dense_marlin, dtype=HALF, has_zp=True),
    "fp8": fp8_marlin,
    "2of4": sparse_marlin,
    "qqq": partial(qqq, is_grouped=False),
    "qqq-g128": partial(qqq, is_grouped=True),
    "s8s4": partial(rowwise, bits=8),
    "s4s4": partial(rowwise, bits=4),
    "w4a8": native_w4a8,
    "sm90": sm90,
}


class Contender:
    """One case on one layer."""

    def __init__(self, case: str, n: int, k: int, most_tokens: int, device: torch.device) -> None:
        self._rows = torch.arange(0, n, STRIP, device=device)
        self._rows += torch.randint_like(self._rows, STRIP)
        product = CASES[case](Layer(n, k, self._rows))
        self._multiply = product.multiply
        self._tokens = tokens(product.x_kind, product.dtype, most_tokens, k, device)
        self._reference = Reference(nf.quantize(product.values.float(), "w16a16"), device)
        count = timing.copies_for(sum(t.nbytes for t in product.weight))
        self._copies = [[t.clone() for t in product.weight] for _ in range(count)]

    def calls(self, m: int) -> list[timing.Call]:
        x, scales, _ = (t[:m] for t in self._tokens)
        return [partial(self._multiply, x, scales, *weight) for weight in self._copies]

    def is_right(self, timed: timing.Timing) -> bool:
        first, *others = timed.outputs
        (accuracy,) = self._reference.check(self._tokens[2][: len(first)], [first[:, self._rows]])
        are_alike = all(torch.equal(first, y) for y in others)
        return accuracy.correct and are_alike and bool(first.isfinite().all())


def measure(
    contenders: list[Contender], m: int, n: int, device: torch.device
) -> list[tuple[float, bool]]:
    """The time of each, and whether it is right. As many take turns as have room for outputs."""
    step = max(1, MOST_OUTPUT_BYTES // (timing.KEPT_OUTPUTS * m * n * 2))
    results = []
    for first in range(0, len(contenders), step):
        turn = contenders[first : first + step]
        calls = [each.calls(m) for each in turn]
        if device.type == "cuda":
            timings = timing.time_on_gpu(calls, device, back_to_back=False)
        else:
            timings = timing.time_on_cpu(calls)
        results += [(t.microseconds, c.is_right(t)) for c, t in zip(turn, timings, strict=True)]
        del timings
    return results


def print_row(label: str, cells: list[str]) -> None:
    print(f"{label:<26}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def cell(*results: tuple[float, bool]) -> str:
    times, are_right = zip(*results, strict=True)
    return f"{sum(times):.1f}" + ("" if all(are_right) else "!")


def main(
    case: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(CASES)}. May be repeated.")
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    n: Annotated[int | None, typer.Option("--n", help="One layer's outputs, in 64s.")] = None,
    k: Annotated[int | None, typer.Option("--k", help="One layer's inputs, in 128s.")] = None,
    m: Annotated[str, typer.Option("--m")] = "1,16,32,64,128,256,1024,4096",
    per_layer: Annotated[bool, typer.Option("--per-layer")] = False,
    device: str | None = None,
) -> None:
    cases, batches, target = case or list(CASES), parse_batches(m), choose_device(device)
    if unknown := set(cases) - CASES.keys():
        raise typer.BadParameter(f"--case must be of {', '.join(CASES)}, got {sorted(unknown)}")
    if (n or 0) % STRIP or (k is not None and (k % GROUP or k <= GROUP)):
        raise typer.BadParameter(f"N must be in 64s, and K two or more 128s, got {n} and {k}")
    models = choose_models(
        model or (None if n or k else ["llama-3-8b", "llama-3-70b"]), n, k, target
    )
    torch.manual_seed(0)
    contenders = {
        shape: [Contender(each, *shape, batches[-1], target) for each in cases]
        for layers in models.values()
        for shape in layers.values()
    }
    if target.type == "cuda":  # A first call compiles, so all cores make them.
        firsts = [c.calls(rows)[0] for row in contenders.values() for rows in batches for c in row]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda call: call().shape, firsts))

    print(f"{device_name(target)}, PyTorch {torch.__version__}. A wrong result is marked with !")
    print_row("µs", cases)
    is_right = True
    for rows in batches:  # Large M draws so much power that clocks fall.
        for name, layers in models.items():
            results = []
            for layer, shape in layers.items():
                results.append(measure(contenders[shape], rows, shape.n, target))
                is_right &= all(right for _, right in results[-1])
                if per_layer:
                    print_row(f"  {layer}", list(map(cell, results[-1])))
            print_row(f"{name}, M = {rows}", list(map(cell, *results)))
    raise typer.Exit(0 if is_right else 1)


if __name__ == "__main__":
    typer.run(main)
