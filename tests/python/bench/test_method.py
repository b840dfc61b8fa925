"""The benchmark's method: its check, and its timing on a simulated GPU."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import needlefish as nf
from needlefish._bench import timing
from needlefish._bench.reference import _CHUNK_ELEMENTS, Reference
from needlefish._bench.variant import Variant
from reference import exact_weight

CPU = torch.device("cpu")
LAUNCH_MICROSECONDS = 7
KERNEL_MICROSECONDS = {torch.ops.aten.add_: 1, torch.ops.aten.mul: 10, torch.ops.aten.neg: 25}


@pytest.fixture
def gpu(monkeypatch):
    """Graphs that record operators and replay them, against a clock that only they advance."""
    state = SimpleNamespace(now=0.0, graphs=[])

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.nodes = []
            state.graphs.append(self)

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.nodes.append((operator, args, operator(*args)))
            return self.nodes[-1][-1]

        def replay(self):
            state.now += LAUNCH_MICROSECONDS
            for operator, args, output in self.nodes:
                output.copy_(operator(*args))
                state.now += KERNEL_MICROSECONDS[operator.overloadpacket]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = state.now

        def elapsed_time(self, end):
            return (end.time - self.time) / 1e3

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(timing, "_capture_stream", lambda device: None)
    return state


def contenders():
    weights = [torch.full((2,), float(index)) for index in range(7)]
    return [[partial(torch.mul, w, w) for w in weights], [partial(torch.neg, weights[1])]]


def test_the_spacer_and_the_launch_are_subtracted(gpu):
    first, second = timing.time_on_gpu(contenders(), CPU, back_to_back=False)
    assert (first.microseconds, second.microseconds) == pytest.approx((10, 25))
    assert [y[0].item() for y in first.outputs] == [0, 1, 4, 9, 16, 25, 36] * 3
    kernels = [node[0].overloadpacket for node in gpu.graphs[1].nodes]
    assert kernels == [torch.ops.aten.neg, torch.ops.aten.add_] * 16


def test_back_to_back_has_no_spacer(gpu):
    _, timed = timing.time_on_gpu(contenders(), CPU, back_to_back=True)
    assert timed.microseconds == pytest.approx(25 + LAUNCH_MICROSECONDS / 16)


def test_outputs_that_replays_never_write_stay_poisoned(gpu):
    stale = torch.zeros(2)
    (timed,) = timing.time_on_gpu([[lambda: stale]], CPU, back_to_back=False)
    assert timed.outputs[0].isnan().all()


def test_copies_of_a_packed_weight_are_distinct_and_pass_the_rotated_size(monkeypatch):
    weight = nf.pack(nf.quantize(torch.randn(64, 128), "w4a16"))
    monkeypatch.setattr(timing, "ROTATED_BYTES", 5 * weight.nbytes)
    assert len({copy._bytes.data_ptr() for copy in timing.cold_copies(weight)}) == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_check_sees_one_lost_group_of_one_channel_in_a_late_output(dtype, monkeypatch):
    monkeypatch.setitem(_CHUNK_ELEMENTS, "cpu", 2 * 28672)
    torch.manual_seed(0)
    quantized = nf.quantize(torch.randn(5, 28672) * 0.02, "w4a16-g128-zp")
    reference = Reference(quantized, CPU)
    assert torch.equal(reference.dense(torch.float32), quantized.dequantize())

    x = torch.randn(16, 28672).to(dtype)
    weight = reference.dense(dtype).float()
    right = (x.float() @ weight.T).to(dtype)
    weight[-1, -128:] = 0
    wrong = (x.float() @ weight.T).to(dtype)
    good, bad = reference.check(x, [right, right], [right, right, wrong])
    assert (good.correct, bad.correct) == (True, False)
    assert good.error < 2 * torch.finfo(dtype).eps + 1e-5 < bad.error


def on_tensor_cores(quantized, tokens, fast_accum):
    """A product in which group scales are folded into 8 bits, as a GPU may do."""
    weight = quantized.dequantize()
    step = weight.abs().amax(1, keepdim=True) / (448 if fast_accum else 126)
    codes = (weight / step).to(torch.float8_e4m3fn) if fast_accum else (weight / step).round()
    return (tokens.codes.float() * tokens.scales) @ (codes.float() * step).T


@pytest.mark.parametrize(
    ("scheme", "fast_accum", "k"), [("w4a8-g128", False, 28672), ("w4afp8-g128", True, 1024)]
)
def test_the_check_allows_folding_only_where_it_is_done_and_still_sees_a_lost_group(
    scheme, fast_accum, k
):
    quantized = nf.quantize(torch.randn(3, k) * 0.02, scheme)
    reference = Reference(quantized, CPU)
    x = torch.randn(128, k)
    tokens = nf.quantize_activations(x, nf.pack(quantized))
    right = on_tensor_cores(quantized, tokens, fast_accum)
    quantized.scales[-1, -1] = 0
    wrong = on_tensor_cores(quantized, tokens, fast_accum)

    def is_correct(y, configuration):
        return reference.check_quantized(x, tokens, [y], configuration, fast_accum).correct

    assert not is_correct(right, "avx2")
    reference._is_on_gpu = True
    assert (is_correct(right, "wgmma-fold"), is_correct(wrong, "wgmma-fold")) == (True, False)


@pytest.mark.parametrize("scheme", ["w4a4", "w8a8-azp", "w8a8-as-azp", "wfp8afp8-ag128"])
def test_the_check_sees_a_wrong_quantiser_even_if_the_product_follows_it(scheme):
    quantized = Variant(scheme, torch.float16, False).random_weight(4, 200, torch.Generator())
    reference, weight = Reference(quantized, CPU), nf.pack(quantized)
    x = torch.randn(3, 200)

    def is_correct(tokens):
        return reference.check_quantized(x, tokens, [nf.linear(tokens, weight)], "avx2").correct

    right = nf.quantize_activations(x, weight)
    codes = right.codes.clone()
    codes.view(torch.uint8)[-1, -1] ^= 2
    assert is_correct(right)
    assert not is_correct(replace(right, codes=codes))
    assert not is_correct(replace(right, scales=right.scales * 1.0001))


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(
    "scheme",
    ["w2a16-g7", "w3a16-g32-zp", "w4a16-g32-fzp", "w8a16-g64", "wfp8a16-b4x32", "nvfp4", "mxfp4"],
)
def test_the_reference_decodes_every_scheme(scheme, act_order, device):
    variant = Variant.checked(scheme, None, act_order, torch.bfloat16)
    weight = variant.random_weight(9, 200, torch.Generator(device).manual_seed(0))
    weights = [weight, replace(weight, channel_scales=torch.rand(9), channel_scales_divide=False)]
    for each in weights:
        dense = Reference(each, torch.device(device)).dense(torch.float64)
        assert torch.equal(dense.cpu(), exact_weight(each))


@pytest.mark.parametrize("scale_type", [torch.float16, torch.float32])
def test_a_variant_has_scales_that_need_their_type_and_shuffled_whole_groups(scale_type):
    weight = Variant("w4a16-g32", scale_type, True).random_weight(8, 200, torch.Generator())
    assert weight.scales.dtype == scale_type
    assert (weight.scales.bfloat16().to(scale_type) != weight.scales).float().mean() > 0.5
    assert weight.group_index.bincount().tolist() == [32] * 6 + [8]
    assert (weight.group_index.diff() < 0).sum() > 50


def test_the_check_allows_for_weights_that_underflow():
    values = torch.logspace(-7, -3, 100)[:, None]
    reference = Reference(nf.quantize(values, "wfp8a16"), CPU)
    x = torch.tensor([[1000.0]], dtype=torch.float16)
    y = (x.float() @ reference.dense(torch.float16).float().T).half()
    assert [each.correct for each in reference.check(x, [y], [y * 1.02])] == [True, False]
