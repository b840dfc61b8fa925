"""Exported programs hold packed bytes and name operators, and every later release runs them.

A program holds each weight in the portable form or, after `run_decompositions`, as packed bytes.
Its graph names the layout of its own release in both cases.

The files are never written again: a new layout gets new ones. Their weights come from formulas,
so that no random generator can change them.
"""

from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn

import needlefish as nf
from edge_models import Layer, assert_within_one_step, per_tensor, per_token
from reference import expect

DATA = Path(__file__).parent / "data"
N, K = 64, 256
OUTPUT_STEP = 0.5


def pattern(rows, columns, step, limit):
    index = torch.arange(1, rows * columns + 1).view(rows, columns)
    return (index * index // 7 + index * step) % 8191 % limit


def scales(groups, dtype, step=5):
    return ((pattern(N, groups, step, 13) + 8) / 1024).to(dtype)


def weights():
    """One for each kind of record, and for each optional section of the packed bytes."""
    make = nf.QuantizedWeight
    nibbles, octets = pattern(N, K, 7, 16).byte(), pattern(N, K, 37, 256).byte()
    fp8 = (octets & 0x80) | (0x20 + octets % 0x30)
    is_kept = (torch.arange(K) + torch.arange(N)[:, None]) % 4 < 2
    group_index = (torch.arange(K) * 5 % 4).int()
    zero_points = pattern(N, 4, 3, 8).byte()
    e4m3 = (pattern(N, 16, 5, 16) + 0x30).byte().view(torch.float8_e4m3fn)
    divisors = torch.arange(N) + 100.0
    static = {"input_scale": torch.tensor([0.03]), "input_zero_point": torch.tensor([-5]).int()}
    block_scales = scales(2, torch.float32)[:1].repeat(N, 1)
    return {
        "w4": make("w4a16-g128", nibbles, scales(2, torch.bfloat16)),
        "w3": make("w3a16-g64-zp", nibbles % 8, scales(4, torch.half), zero_points, group_index),
        "nvfp4": make("nvfp4", nibbles, e4m3, channel_scales=divisors, channel_scales_divide=True),
        "sparse": make("w4a16-g128-2of4", nibbles.where(is_kept, 8), scales(2, torch.bfloat16)),
        "outliers": make("w4a8-g128", nibbles, scales(2, torch.bfloat16) * torch.tensor([1, 64])),
        "static": make("w8a8-as-azp", octets, scales(1, torch.bfloat16), **static),
        "blocks": make("wfp8afp8-b128x128-ag128", fp8, block_scales),
        "floats": make("w16a16", (nibbles[:8] / 16).bfloat16(), torch.ones(8, 1).bfloat16()),
    }


def stacks():
    """The two layers of a block of two experts."""
    codes = [pattern(N, K, step, 16).byte() for step in (3, 5)]
    first = [nf.QuantizedWeight("w4a8-g128", c, scales(2, torch.bfloat16)) for c in codes]
    return first, [
        nf.QuantizedWeight("w4a16", q.codes[:, : N // 2], q.scales[:, :1]) for q in first
    ]


def inputs(m, device):
    x = (pattern(m, K, 11, 33) / 8 - 2).bfloat16()
    offsets = torch.tensor([m // 3, m], dtype=torch.int32)
    shares = (pattern(m, 2, 3, 8) / 8).bfloat16()
    return tuple(each.to(device) for each in (x, offsets, pattern(m, 2, 1, 2), shares))


def bias(device):
    return (torch.arange(N, device=device) / 16 - 2).bfloat16()


class EveryOperator(nn.Module):
    """What the stored programs were exported from."""

    def __init__(self, device):
        super().__init__()
        packed = {name: nf.pack(q, device) for name, q in weights().items()}
        self.layers = nn.ModuleDict({name: nf.Linear(weight) for name, weight in packed.items()})
        self.experts = nf.Experts(*(nf.pack(stack, device) for stack in stacks()))
        self.bias = nn.Buffer(bias(device))

    def forward(self, x, offsets, choices, shares):
        outputs = {name: layer(x) for name, layer in self.layers.items()}
        weight = self.layers["outliers"].weight
        outputs["shared"] = nf.linear(nf.quantize_activations(x, weight), weight)
        outputs["gated"] = nf.linear(x, self.layers["blocks"].weight, self.bias, "swiglu")
        outputs["grouped"] = nf.grouped_linear(x, self.experts.gate_up, offsets)
        outputs["experts"] = self.experts(x, choices, shares)
        return outputs


def narrow_weights():
    """The first CPU layout holds these in nibbles. The last is too short for the second."""
    make = nf.QuantizedWeight
    codes, zero_points = pattern(N, K, 7, 8).byte(), pattern(N, 4, 3, 4).byte()
    is_kept = (torch.arange(K) + torch.arange(N)[:, None]) % 4 < 2
    return {
        "w2": make("w2a16-g128", codes % 4, scales(2, torch.bfloat16)),
        "w2a8": make("w2a8-g64-zp", codes % 4, scales(4, torch.half), zero_points),
        "w3a8": make("w3a8-azp", codes, scales(1, torch.half)),
        "sparse": make("w3a16-g128-2of4", codes.where(is_kept, 4), scales(2, torch.half)),
        "short": make("w3a16-g16", codes[:, :32], scales(2, torch.half)),
    }


class NarrowLayers(nn.Module):
    """What the stored programs with narrow codes were exported from."""

    def __init__(self):
        super().__init__()
        stored = narrow_weights()
        self.layers = nn.ModuleDict({name: nf.Linear(nf.pack(q)) for name, q in stored.items()})
        self.experts = nf.Experts(nf.pack([stored["w2a8"]] * 2), nf.pack([stored["short"]] * 2))

    def forward(self, x, offsets):
        outputs = {name: layer(x[:, : layer.in_features]) for name, layer in self.layers.items()}
        outputs["grouped w2a8"] = nf.grouped_linear(x, self.experts.gate_up, offsets)
        outputs["grouped short"] = nf.grouped_linear(x[:, :32], self.experts.down, offsets)
        return outputs


def compact_weights():
    """CPU layout 2 and GPU layout 3 were the first to hold these in their own bits."""

    def make(scheme, bits, group_scales, zero_points=None):
        codes = pattern(N, K, 7, 2**bits).byte()
        if scheme.endswith("-2of4"):
            is_kept = (torch.arange(K) + torch.arange(N)[:, None]) % 4 < 2
            codes = codes.where(is_kept, 2 ** (bits - 1))
        return nf.QuantizedWeight(scheme, codes, group_scales, zero_points)

    def multiples(groups, step, lowest, count):
        factors = scales(1, torch.float32, step)
        return factors * (pattern(N, groups, step, count) + lowest)

    halves, minimums = scales(8, torch.half), -scales(8, torch.half, 3) * 16
    made = [
        make("w2a16-g32", 2, halves),
        make("w3a8-g32-zp", 3, halves, pattern(N, 8, 3, 8).byte()),
        make("w3a16-g32-2of4", 3, halves),
        make("w5a16-g32-min", 5, halves, minimums),
        make("w5a8-g32-zp", 5, halves, pattern(N, 8, 3, 32).byte()),
        make("w6a16-g32", 6, halves),
        make("w6a8-g32-2of4", 6, halves),
        make("wnf4a16-g64", 4, scales(4, torch.float32)),
        make("wbfp4a16-g64", 4, scales(4, torch.float32)),
        make("wiq4a8-g32-k8", 4, multiples(8, 5, -32, 64)),
        make("w2a16-g16-min-k4", 2, multiples(16, 5, 0, 16), -multiples(16, 3, 0, 16)),
        make("w4a8-g32-min-k8", 4, multiples(8, 5, 0, 64), -multiples(8, 3, 0, 64)),
        make("w6a8-g16-k8", 6, multiples(16, 5, -128, 256)),
    ]
    return {q.scheme: q for q in made}


class CompactLayers(nn.Module):
    """What the stored program in the second CPU layout was exported from."""

    def __init__(self):
        super().__init__()
        stored = compact_weights()
        self.layers = nn.ModuleDict({name: nf.Linear(nf.pack(q)) for name, q in stored.items()})

    def forward(self, x):
        return {name: layer(x) for name, layer in self.layers.items()}


class EdgeLayers(nn.Module):
    """What the stored result of `lower` was made from."""

    def __init__(self):
        super().__init__()
        codes = (pattern(N, K, 7, 16) - 8).char()
        self.floats = Layer(codes, scales(8, torch.float32))
        self.dynamic = Layer(codes, scales(8, torch.float32), before=per_token)
        self.static = Layer(
            codes,
            scales(1, torch.float32)[:, 0],
            before=lambda x: per_tensor(x, 0.03, -5),
            after=lambda y: per_tensor(y, OUTPUT_STEP, 3),
        )

    def forward(self, x):
        return self.floats(x), self.dynamic(x), self.static(x)


@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize("form", ["portable", "packed"])
def test_a_stored_program_runs(device, form, m):
    check_program(f"program_{device}_{form}_v1.pt2", device, m)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 300])
def test_a_program_in_the_second_gpu_layout_runs(m):
    check_program("program_cuda_packed_v2.pt2", "cuda", m)


def check_program(file, device, m):
    program = torch.export.load(DATA / file).module()
    x, offsets, choices, shares = inputs(m, device)
    outputs = program(x, offsets, choices, shares)
    stored, (gate_up, down) = weights(), stacks()
    torch.testing.assert_close(outputs["floats"], x @ stored.pop("floats").codes.to(device).T)
    for name, q in stored.items():
        expect(x, q).check(outputs[name], name)
    expect(x, stored["outliers"]).check(outputs["shared"])
    expect(x, stored["blocks"], bias(device), "swiglu").check(outputs["gated"])
    for rows, q in zip((slice(m // 3), slice(m // 3, m)), gate_up, strict=True):
        expect(x[rows], q).check(outputs["grouped"][rows])

    def dense(q):
        return q.dequantize().to(device)

    hidden = torch.stack([x.float() @ dense(q).T for q in gate_up], 1)
    hidden = nn.functional.silu(hidden[..., ::2]) * hidden[..., 1::2]
    each = torch.einsum("tek,enk->ten", hidden, torch.stack([dense(q) for q in down]))
    block = (each.take_along_dim(choices[..., None], 1) * shares[..., None]).sum(1)
    assert (outputs["experts"] - block).norm() < 0.03 * block.norm()  # x was rounded to 8 bits.


@pytest.mark.parametrize("form", ["portable", "packed"])
def test_a_stored_program_with_two_and_three_bits_runs(form):
    program = torch.export.load(DATA / f"program_cpu_narrow_{form}_v1.pt2").module()
    stored = narrow_weights()
    for m in (1, 3, 20):
        x, offsets, *_ = inputs(m, "cpu")
        outputs = program(x, offsets)
        assert len(outputs) == 7
        for name, y in outputs.items():
            q = stored[name.removeprefix("grouped ")]
            expect(x[:, : q.codes.shape[1]], q).check(y, name)


def test_a_program_in_the_second_cpu_layout_runs():
    program = torch.export.load(DATA / "program_cpu_packed_v2.pt2").module()
    stored = compact_weights()
    for m in (1, 3, 40):
        x = inputs(m, "cpu")[0]
        outputs = program(x)
        for name, q in stored.items():
            expect(x, q).check(outputs[name], name)


def test_a_stored_lowered_program_runs():
    x = inputs(5, "cpu")[0].float()
    *found, requantised = torch.export.load(DATA / "program_lowered_v1.pt2").module()(x)
    *expected, rounded = EdgeLayers()(x)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert_within_one_step(requantised, rounded, OUTPUT_STEP)


@pytest.mark.parametrize("version", [1, 2])
def test_the_bytes_of_a_stored_gpu_program_unpack_without_a_gpu(version):
    with safetensors.safe_open(DATA / f"packed_cuda_v{version}.safetensors", "pt") as file:
        layouts = file.metadata()
        found = {n: nf._core.operators.unpack(file.get_tensor(n), layouts[n]) for n in layouts}
    assert found == {name: q for name, q in weights().items() if name != "floats"}


def packed_in_the_third_gpu_layout():
    with safetensors.safe_open(DATA / "packed_cuda_v3.safetensors", "pt") as file:
        return {name: (file.get_tensor(name), layout) for name, layout in file.metadata().items()}


def test_the_third_gpu_layout_unpacks_without_a_gpu():
    stored = packed_in_the_third_gpu_layout()
    for name, q in compact_weights().items():
        found = nf._core.operators.unpack(*stored[name])
        assert torch.equal(found.codes, q.codes), name
        assert torch.equal(found.dequantize(torch.float64), q.dequantize(torch.float64)), name


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 300])
def test_the_third_gpu_layout_runs(m):
    """A program holds these bytes, and gives them to this operator."""
    stored, x = packed_in_the_third_gpu_layout(), inputs(m, "cuda")[0]
    for name, q in compact_weights().items():
        packed, layout = stored[name]
        y = torch.ops.needlefish.linear(x, packed.cuda(), layout, N, None, None, False)
        folds = torch.ops.needlefish._chosen_configuration(layout, m, 0).endswith("-fold")
        expect(x, q, folds=folds).check(y, name)
