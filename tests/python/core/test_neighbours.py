"""The RMSNorm before a layer and the residual after it."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import needlefish as nf
from forcing import check_all, check_forced, each_kind, forced
from operands import random_weight
from problems import VIEWS, between_bands, ops, output_columns, problem

EPSILON = 1e-5
SCHEMES = ["w4a16-g128", "w4a8-g128", "w8a8-azp", "wfp8afp8-b128x128-ag128", "wfp8afp8-a2of4"]


def with_residual(p, offset=0):
    shape = (*p.x.shape[:-1], output_columns(p.q.shape[0], p.activation))
    values = (4 * torch.randn(shape)).to(p.x)
    return replace(p, residual=between_bands(values, math.nan, offset))


def gain_for(x):
    return between_bands((1 + torch.randn(x.shape[-1]) / 4).to(x), math.nan)


def selector(columns, k, device):
    """A weight whose product is those columns of x, exactly."""
    codes = torch.full((len(columns), k), 8, dtype=torch.uint8)
    codes[range(len(columns)), columns] = 9
    return nf.pack(nf.QuantizedWeight("w4a16", codes, torch.ones(len(columns), 1)), device)


def normalized(x, gain):
    """The library's own norm of x."""
    k = x.shape[-1]
    return nf.linear(x, selector(range(k), k, x.device), norm_weight=gain, norm_eps=EPSILON)


def assert_is_rounded_norm(found, x, gain, columns=slice(None)):
    exact = functional.rms_norm(x.double(), x.shape[-1:], gain.double(), EPSILON)[..., columns]
    info = torch.finfo(x.dtype)
    # Half a step of x's type, after float32 has summed the squares.
    rtol = info.eps / 2 + 2.0**-19
    torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=info.tiny * info.eps)


@pytest.mark.parametrize("k", [1, 7, 256, 1000, 4104, 65536])
@pytest.mark.parametrize("m", [1, 5])
def test_the_norm_is_rounded_once(device, dtype, m, k):
    sizes = torch.tensor([1, 1e-3, 300, 0, 2])[:m, None]
    x = (torch.randn(m, k) * sizes).to(device, dtype)
    gain, columns = gain_for(x), [*range(0, k, 1 + k // 200), k - 1]
    y = nf.linear(x, selector(columns, k, device), norm_weight=gain, norm_eps=EPSILON)
    assert_is_rounded_norm(y, x, gain, columns)


@pytest.mark.parametrize("view", VIEWS)
def test_the_norm_takes_any_strides(device, view):
    x = VIEWS[view](lambda *shape: torch.randn(shape).to(device, torch.bfloat16), 5, 136)
    unaligned = between_bands(gain_for(x), math.nan, offset=1)
    for gain in (gain_for(x), unaligned, torch.randn(272).to(x)[::2]):
        assert_is_rounded_norm(normalized(x, gain), x, gain)


@pytest.mark.parametrize("scheme", [*SCHEMES, "w8a8-as", "w4afp8-g32"])
@pytest.mark.parametrize("m", [1, 70])
def test_a_fused_norm_gives_the_bits_of_a_separate_one(device, scheme, m):
    p = problem(device, torch.bfloat16, m, 72, 640, scheme)
    gain = gain_for(p.x)
    fused = nf.linear(p.x, p.weight, p.bias, norm_weight=gain, norm_eps=EPSILON)
    assert torch.equal(fused, nf.linear(normalized(p.x, gain), p.weight, p.bias))


@pytest.mark.parametrize("scheme", ["w4a16-g32", "w4a8-g32"])
def test_the_norm_follows_reordered_columns(device, scheme):
    k = 200
    codes = torch.randint(16, (24, k), dtype=torch.uint8)
    scales, groups = torch.ones(24, 7), torch.randint(7, (k,), dtype=torch.int32)
    weight = nf.pack(nf.QuantizedWeight(scheme, codes, scales, group_index=groups), device)
    # Squares of small integers add up exactly in any order.
    x = torch.randint(-9, 10, (3, k)).to(device, torch.bfloat16)
    gain = gain_for(x)
    fused = nf.linear(x, weight, norm_weight=gain, norm_eps=EPSILON)
    assert torch.equal(fused, nf.linear(normalized(x, gain), weight))


@pytest.mark.usefixtures("_batch_invariant")
@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_a_row_does_not_depend_on_the_batch(device, scheme):
    p = with_residual(problem(device, torch.bfloat16, 1100, 8, 4096, scheme))
    options = {"norm_weight": gain_for(p.x)}
    whole = nf.linear(p.x, p.weight, residual=p.residual, **options)
    assert torch.equal(
        whole[:40], nf.linear(p.x[:40], p.weight, residual=p.residual[:40], **options)
    )


@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_a_nan_spoils_only_its_own_row(device, scheme):
    p = problem(device, torch.bfloat16, 3, 8, 256, scheme)
    p.x[1, 200] = math.nan
    y = nf.linear(p.x, p.weight, norm_weight=gain_for(p.x))
    assert y.isnan().all(1).tolist() == y.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
def test_the_residual_is_added_after_the_activation(device, dtype, activation):
    shapes = [(1, 64, 256), (33, 34, 200), (130, 336, 256)]
    problems = [problem(device, dtype, *shape, activation=activation) for shape in shapes]
    check_all([*map(with_residual, problems), with_residual(problems[0], offset=1)])


@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_a_residual_with_quantized_x(device, scheme):
    for prequantized in (False, True):
        p = with_residual(
            problem(device, torch.float16, 9, 72, 256, scheme, prequantized=prequantized)
        )
        p.expected.check(p.linear())


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "activation"), [(328, None), (331, None), (656, "swiglu")])
@pytest.mark.parametrize("scheme", ["w4a16-g128", "wfp8afp8-b128x128-ag128"])
def test_every_kind_of_configuration_adds_the_residual(scheme, n, activation):
    p = problem("cuda", torch.bfloat16, 257, n, 1152, scheme, activation=activation)
    check_forced(forced([with_residual(p)], each_kind))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_every_kind_of_configuration_waits_for_the_norm(scheme):
    p = problem("cuda", torch.bfloat16, 257, 328, 1152, scheme)
    gain, y = gain_for(p.x), p.x.new_empty(257, 328)
    separate = replace(p, x=normalized(p.x, gain))
    for name in each_kind(p.configurations()):
        operands = (p.x, p.weight._bytes, p.weight._layout, p.bias, None, name)
        ops._linear_into(y.fill_(math.nan), *operands, norm_weight=gain, norm_eps=EPSILON)
        assert torch.equal(y, separate.run(name)[0]), name


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_a_chain_of_layers_reads_each_result_in_time(scheme):
    weight = nf.pack(random_weight(scheme, 520, 520, torch.bfloat16), "cuda")
    first = torch.randn(5, 520).to("cuda", torch.bfloat16)
    gain = gain_for(first)

    def chain(between):
        x = first
        for _ in range(8):
            x = nf.linear(x, weight, norm_weight=gain, residual=x)
            between()
        return x

    assert torch.equal(chain(torch.cuda.synchronize), chain(lambda: None))


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer = nf.Linear(nf.pack(nf.quantize(torch.randn(64, 64) / 8, "w8a16"), device))
        self.gain = torch.nn.Parameter(torch.rand(64).to(device, torch.bfloat16))

    def forward(self, x):
        return self.layer(x, norm_weight=self.gain, residual=x)

    def unfused(self, x):
        return self.layer(functional.rms_norm(x, [64], self.gain, 1e-6)) + x


def test_gradients_reach_x_and_the_norm(device):
    block = Block(device)
    x = torch.randn(3, 64).to(block.gain).requires_grad_()
    fused, unfused = (
        torch.autograd.grad(run(x).square().sum(), (x, block.gain))
        for run in (block, block.unfused)
    )
    torch.testing.assert_close(fused, unfused, rtol=0, atol=0)


def test_a_compiled_block_keeps_the_fused_operator(device):
    block, graphs = Block(device), []
    compiled = torch.compile(
        block, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    with torch.no_grad():
        for m in (3, 9):
            x = torch.randn(m, 64).to(block.gain)
            assert torch.equal(compiled(x), block(x))
    assert ["_linear_fused" in graph.code for graph in graphs] == [True]


def test_an_exported_block_names_only_lasting_operators():
    block = Block("cpu")
    x = torch.randn(3, 64).bfloat16()
    with torch.no_grad():
        program = torch.export.export(block, (x,))
        assert torch.equal(program.module()(x), block.unfused(x))
    assert "_linear_fused" not in program.graph_module.code


def test_autocast_keeps_a_float32_residual_stream(device):
    block = Block(device).float()
    x = torch.randn(3, 64, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(block(x), block.unfused(x), rtol=0, atol=0)


@pytest.mark.parametrize("records_gradients", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"norm_weight": torch.ones(1)}, ValueError, r"norm_weight must be .*\[64\], got \[1\]"),
        ({"norm_weight": torch.ones(64).half()}, ValueError, "norm_weight must be .*float32"),
        ({"norm_weight": torch.ones(64, device="meta")}, ValueError, "norm_weight must be on x's"),
        ({"norm_weight": 1.0}, TypeError, "norm_weight must be"),
        ({"norm_weight": torch.ones(64), "norm_eps": -1}, ValueError, "not negative, got -1"),
        ({"norm_weight": torch.ones(64), "norm_eps": None}, ValueError, "not negative, got None"),
        ({"residual": torch.ones(8)}, ValueError, r"residual must be .*\[3, 8\], got \[8\]"),
        ({"residual": torch.ones(3, 8).double()}, ValueError, "residual must be .*float32"),
        ({"residual": 1.0}, TypeError, "residual must be"),
    ],
)
def test_bad_neighbours_are_refused(options, error, message, records_gradients):
    weight = nf.pack(nf.quantize(torch.randn(8, 64), "w4a16"))
    with pytest.raises(error, match=message):
        nf.linear(torch.randn(3, 64, requires_grad=records_gradients), weight, **options)


def test_a_norm_needs_floats_and_a_row_that_a_block_can_hold():
    weight = nf.pack(nf.quantize(torch.randn(8, 64), "w4a8"))
    codes = nf.quantize_activations(torch.randn(3, 64), weight)
    with pytest.raises(TypeError, match="an x with a norm must be"):
        nf.linear(codes, weight, norm_weight=torch.ones(64))
    k = 65536 + 8
    with pytest.raises(ValueError, match="with a norm K must be at most 65536"):
        nf.linear(torch.ones(1, k), selector([0], k, "cpu"), norm_weight=torch.ones(k))
