"""`needlefish bench --peers`."""

import json
import math
import sys
from importlib import metadata

import numpy as np
import pytest
import torch

import needlefish as nf
from command_line import run
from needlefish._bench import rivals, timing
from needlefish._bench.peers import LIBRARIES, Task, TorchInt4
from needlefish._bench.peers.deep_gemm import by_columns
from needlefish._bench.peers.humming import _words
from needlefish._bench.peers.pytorch_codes import TorchFp8, TorchInt8
from needlefish._bench.reference import Reference
from needlefish._bench.shapes import MODELS, Shape
from needlefish._bench.variant import Variant
from needlefish._core.scheme import Scheme

CPU = torch.device("cpu")
NEEDS_VNNI = pytest.mark.skipif(
    "vnni" not in torch.ops.needlefish._instruction_sets(),
    reason="without VNNI, oneDNN's 16-bit sums saturate",
)
ON_A_GPU = {
    "w4a16-g128": {"PyTorch int4", "Humming", "GemLite"},
    "w8a16-g128": {"Humming", "GemLite"},
    "w8a16": {"PyTorch w8a16", "Humming", "GemLite"},
    "w4a8": {"Humming"},
    "w4afp8-g128": {"Humming", "GemLite"},
    "w8a8": {"PyTorch int8", "Humming", "GemLite"},
    "wfp8afp8": {"PyTorch FP8", "Humming", "GemLite"},
    "wfp8afp8-b128x128-ag128": {"PyTorch FP8", "Humming", "DeepGEMM", "GemLite"},
    "wfp8afp8-t-as": {"PyTorch FP8"},
    "wfp8afp8-2of4": {"PyTorch 2:4"},
    "w8a8-2of4": {"PyTorch 2:4"},
    "nvfp4": {"Humming"},
    "w3a16-g128": {"Humming"},
    "nf4": {"bitsandbytes"},
    "w4a16-g32-min": set(),
    "wfp8afp8-a2of4": set(),
    "w4a16-g128-2of4": set(),
    "w8a8-azp": set(),
    "w8afp8": set(),
    "w4a4": set(),
    "w16a16": set(),
}


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    for name in ("_CPU_MICROSECONDS", "_BURST_MICROSECONDS", "_PAUSE_SECONDS"):
        monkeypatch.setattr(timing, name, 0)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setattr(timing, "_BURSTS", 2)
    monkeypatch.setattr(rivals, "_HOPELESS", math.inf)
    monkeypatch.setitem(MODELS, "tiny", {"up": Shape(64, 384), "down": Shape(32, 128)})
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, several take milliseconds to meet.
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def bench(tmp_path):
    """Returns the report, with what was printed as its `text`."""

    def call(*options, layers=("--model", "tiny", "--device", "cpu")):
        path = tmp_path / "report.json"
        text = run("bench", *layers, "-m", "1,5", "--json", path, *options).out
        assert run("bench", "--load", path).out == text
        (report,) = json.loads(path.read_text())["reports"]
        return report | {"text": text}

    return call


def names(result):
    return [peer["name"] for peer in result["peers"]]


@pytest.mark.parametrize(
    ("scheme", "dtype", "expected"),
    [
        ("w4a16-g128-zp", "float32", {"PyTorch int4": None, "ONNX Runtime": None}),
        ("w4a16-g32", "bfloat16", {"PyTorch int4": None}),
        ("w4a8-g32", "float32", {"ONNX Runtime": True}),
        ("w8a16", "bfloat16", {"PyTorch w8a16": None}),
        pytest.param("w8a8", "float32", {"oneDNN int8": False}, marks=NEEDS_VNNI),
    ],
)
def test_cpu_peers_are_right_and_the_fastest_is_shown(bench, scheme, dtype, expected):
    report = bench("--peers", "--scheme", scheme, "--dtype", dtype)
    for result in report["results"] + report["totals"]:
        peers = result["peers"]
        assert {peer["name"]: peer["includes_quantizing"] for peer in peers} == expected
        assert all(peer["correct"] for peer in peers)
        best = result["best_peer"]
        assert best == min(peers, key=lambda peer: peer["microseconds"])
        assert f"{best['microseconds'] / result['microseconds']:.2f}" in report["text"]
    times = [result["peers"][0]["microseconds"] for result in report["results"][:2]]
    assert report["totals"][0]["peers"][0]["microseconds"] == sum(times)
    assert ("includes quantising x" in report["text"]) == (True in expected.values())
    assert ("leaves out quantising x" in report["text"]) == (False in expected.values())
    assert all(kind.name in report["text"] for kinds in LIBRARIES.values() for kind in kinds)


def test_no_peer_is_imported_or_mentioned_unless_asked_for(bench, monkeypatch):
    for module in ("onnxruntime", "onnx"):
        monkeypatch.setitem(sys.modules, module, None)  # Importing it now raises.
    assert "peer" not in bench()["text"]
    assert names(bench("--peer", "pytorch")["totals"][0]) == ["PyTorch int4"]
    assert "ONNX Runtime did not take the weight: ModuleNotFoundError" in bench("--peers")["text"]


def test_an_absent_peer_gets_a_line(bench, monkeypatch):
    monkeypatch.setattr(LIBRARIES["onnxruntime"][0], "packages", ("onnxruntime", "absent-package"))
    assert bench("--peer", "onnxruntime")["peer_notes"] == [
        "ONNX Runtime is not installed: pip install onnxruntime absent-package"
    ]


def test_a_refused_shape_and_act_order_get_a_line(bench):
    text = bench("--peers", layers=("-n", "33", "-k", "128", "--device", "cpu"))["text"]
    assert "PyTorch int4 did not take the weight: N must be a multiple of 16" in text
    text = bench("--peers", "--act-order")["text"]
    assert "No peer was timed.\nNot for these weights on this device: PyTorch int4" in text


def test_a_peer_that_fails_at_one_point_is_timed_at_the_others(bench, monkeypatch):
    product = TorchInt4.product

    def picky(peer, x, tokens):
        if x.shape == (1, 384):
            raise AssertionError("too few\nrows")
        return product(peer, x, tokens)

    monkeypatch.setattr(TorchInt4, "product", picky)
    report = bench("--peer", "pytorch")
    assert [len(result["peers"]) for result in report["results"]] == [0, 1, 1, 1]
    assert [len(result["peers"]) for result in report["totals"]] == [0, 1]
    assert "PyTorch int4 did not run: AssertionError: too few (tiny up at M = 1)." in report["text"]


def test_we_are_timed_alone_if_all_cannot_run_together(bench, monkeypatch):
    def exhausted(contenders):
        raise torch.OutOfMemoryError("no memory")

    monkeypatch.setattr(timing, "time_in_bursts", exhausted)
    report = bench("--peer", "pytorch")
    assert [(result["correct"], result["peers"]) for result in report["results"]] == [
        (True, [])
    ] * 4
    assert "PyTorch int4 did not run beside the others: no memory" in report["text"]


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_wrong_peer_is_never_the_best(bench, monkeypatch, factor):
    monkeypatch.setattr(TorchInt4, "finish", lambda peer, y, tokens: y * factor)
    report = bench("--peers")
    assert {result["best_peer"]["name"] for result in report["results"]} == {"ONNX Runtime"}
    assert "WRONG" in report["text"]
    assert "int4 gave a wrong result (tiny up at M = 1, 5; tiny down at M = 1, 5)" in report["text"]


def test_a_hopeless_peer_is_left_out_of_larger_m_with_a_line(bench, monkeypatch):
    monkeypatch.setattr(rivals, "_HOPELESS", 0)
    report = bench("--peer", "pytorch")
    assert [names(result) for result in report["totals"]] == [["PyTorch int4"], []]
    assert "as slow at a smaller M (tiny up at M = 5; tiny down at M = 5)" in report["text"]


def test_each_scheme_meets_only_the_gpu_peers_that_run_it():
    kinds = [kind for kinds in LIBRARIES.values() for kind in kinds if "cuda" in kind.devices]
    for scheme, expected in ON_A_GPU.items():
        task = Task(Scheme.parse(scheme), torch.device("cuda"), torch.bfloat16)
        assert {kind.name for kind in kinds if kind.runs(task)} == expected, scheme


@pytest.mark.parametrize(("kind", "scheme"), [(TorchInt8, "w8a8"), (TorchFp8, "wfp8afp8-t-as")])
def test_gpu_peers_whose_operators_the_cpu_has_pass_a_check_that_sees_a_lost_group(kind, scheme):
    generator = torch.Generator().manual_seed(0)
    weight = Variant(scheme, torch.bfloat16, False).random_weight(64, 512, generator)
    x = torch.randn(3, 512, generator=generator).bfloat16()
    tokens = nf.quantize_activations(x, nf.pack(weight))
    peer, reference = kind(weight, Task(Scheme.parse(scheme), CPU, x.dtype)), Reference(weight, CPU)
    y = peer.finish(peer.product(x, tokens)(*peer.copy()), tokens)
    assert reference.check_peer(x, [y]).correct
    lost = x[:, :128] @ weight.dequantize(x.dtype)[:, :128].T
    assert not reference.check_peer(x, [y - lost]).correct


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_hummings_words_hold_each_row_from_the_lowest_bit(bits):
    codes = torch.randint(1 << bits, (64, 3), dtype=torch.uint8).T
    digits = np.unpackbits(_words(codes, bits).numpy().view(np.uint8), axis=1, bitorder="little")
    assert np.array_equal(digits.reshape(3, 64, bits) @ (1 << np.arange(bits)), codes.numpy())


@pytest.mark.parametrize(("m", "column_stride"), [(1, 4), (4, 4), (130, 132)])
def test_deepgemms_scales_of_x_are_in_columns_that_start_at_multiples_of_16_bytes(m, column_stride):
    scales = torch.arange(3.0 * m).view(m, 3)
    columns = by_columns(scales)
    assert torch.equal(columns, scales)
    assert columns.stride() == (1, column_stride)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [scheme for scheme, peers in ON_A_GPU.items() if peers])
def test_gpu_peers_but_gemlite_are_right(bench, scheme):
    if "fp8" in scheme and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has all of PyTorch's FP8 kernels")
    optional = {
        "Humming": "humming-kernels",
        "DeepGEMM": "deep_gemm",
        "bitsandbytes": "bitsandbytes",
    }
    absent = {name for name, each in optional.items() if not any(metadata.distributions(name=each))}
    expected = ON_A_GPU[scheme] - absent - {"GemLite"}
    options = [f"--peer={library}" for library in LIBRARIES if library != "gemlite"]
    report = bench(*options, "--scheme", scheme, layers=("-n", "512", "-k", "1024"))
    for result in report["results"]:
        assert {peer["name"] for peer in result["peers"] if peer["correct"]} == expected, report
