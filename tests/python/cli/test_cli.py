import json
import os
import subprocess
import sys

import pytest
import torch

import needlefish as nf
from command_line import run
from needlefish._bench import measure, timing
from needlefish._bench.shapes import MODELS, Shape
from needlefish._bench.variant import Variant
from needlefish.cli import _doctor

SMALL_LAYER = ("--n", "33", "--k", "232", "--device", "cpu")


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_MICROSECONDS", 0)
    monkeypatch.setattr(timing, "MAX_COPIES", 3)


def spoil_one_element(x, weight, **options):
    y = nf.linear(x, weight, **options)
    y[-1, -1] += y.std()
    return y


@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-g128", "w4a16-g32-zp"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_bench_reports_one_layer(tmp_path, scheme, dtype):
    path = tmp_path / "report.json"
    options = ("--scheme", scheme, "--dtype", dtype, "--m", "17,1", "--json", path)
    output = run("bench", *SMALL_LAYER, *options)

    (report,) = json.loads(path.read_text())["reports"]
    assert (report["scheme"], report["dtype"]) == (scheme, dtype)
    assert [(row["m"], row["n"], row["k"]) for row in report["results"]] == [
        (1, 33, 232),
        (17, 33, 232),
    ]
    for row in report["results"]:
        assert row["correct"]
        assert row["dense_correct"]
        assert not row["cold"]
        assert row["operations"] == 2 * row["m"] * 33 * 232
        assert row["configuration"] == torch.ops.needlefish._instruction_set_in_use()
        assert f"{row['dense_microseconds'] / row['microseconds']:.2f}" in output.out
    assert "stayed in a cache" in output.out


@pytest.mark.parametrize(
    ("options", "schemes", "scale_dtype"),
    [
        ((), ["w8a16", "wfp8a16-t", "w2a16-g7-fzp"], "bfloat16"),
        ((), ["w4a8", "w4a4-g32-zp", "w8a8-azp", "w8a8-as-azp", "w8a4-as"], "bfloat16"),
        ((), ["wfp8afp8-t-as", "wfp8afp8-b16x128-ag128", "w4afp8-g128"], "bfloat16"),
        (("--act-order",), ["nvfp4"], "float8_e4m3fn"),
        ((), ["mxfp4"], "float8_e8m0fnu"),
        (("--scale-dtype", "float16", "--act-order"), ["w4a8-g128", "w3a16-g32-zp"], "float16"),
        (("--scale-dtype", "float32"), ["wfp8a16-b16x128", "w4a16-g32-fzp"], "float32"),
    ],
)
def test_bench_times_what_it_records(tmp_path, device, options, schemes, scale_dtype):
    path, picture = tmp_path / "report.json", tmp_path / "plot.svg"
    act_order = "--act-order" in options
    options += tuple(f"--scheme={scheme}" for scheme in schemes)
    layer = ("-n", "33", "-k", "232", "-m", "3", "--device", device, "--dtype", "bfloat16")
    output = run("bench", *layer, *options, "--json", path, "--plot", picture)

    reports = json.loads(path.read_text())["reports"]
    assert [(r["scheme"], r["scale_dtype"], r["act_order"]) for r in reports] == [
        (scheme, scale_dtype, act_order) for scheme in schemes
    ]
    scales = "" if scale_dtype == "bfloat16" else f", {scale_dtype} scales"
    for scheme, report in zip(schemes, reports, strict=True):
        label = scheme + scales + ", act-order" * act_order
        assert f"{label}, bfloat16 activations" in output.out
        assert f"needlefish {label}" in picture.read_text()
        variant = Variant(scheme, getattr(torch, scale_dtype), act_order)
        packed = nf.pack(variant.random_weight(33, 232, torch.Generator()), device)
        assert report["results"][0]["bytes"] == packed.nbytes + 3 * (33 + 232) * 2
    assert run("bench", "--load", path).out == output.out


def test_fast_accum_is_for_the_schemes_that_it_changes():
    def checked(scheme):
        return Variant.checked(scheme, None, False, torch.bfloat16, fast_accum=True)

    assert all(checked(scheme).fast_accum for scheme in ("wfp8afp8", "w4a8-g128", "w3a4-g32"))
    for scheme in ("w4a16-g128", "w4a8", "w8a8-g128"):
        with pytest.raises(ValueError, match=f"--fast-accum needs .* got {scheme}$"):
            checked(scheme)


@pytest.mark.parametrize("quantized_input", [False, True])
def test_bench_times_the_quantiser_unless_told_not_to(quantized_input, device, monkeypatch):
    calls = set()

    def spy(x, weight, fast_accum):
        calls.add((type(x), fast_accum))
        return nf.linear(x, weight, fast_accum=fast_accum)

    monkeypatch.setattr(measure, "linear", spy)
    fast_accum = device == "cuda"
    options = ["--quantized-input"] * quantized_input + ["--fast-accum"] * fast_accum
    layer = ("-n", "33", "-k", "232", "-m", "3,300", "--device", device)
    output = run("bench", *layer, "--scheme", "w4afp8-g128", *options).out
    assert calls == {(nf.QuantizedActivations if quantized_input else torch.Tensor, fast_accum)}
    assert ("quantised input" in output, "fast accum" in output) == (quantized_input, fast_accum)


def test_bench_is_invariant_only_while_it_times(device, monkeypatch):
    modes = set()

    def spy(x, weight, fast_accum):
        modes.add(nf.is_batch_invariant())
        return nf.linear(x, weight)

    monkeypatch.setattr(measure, "linear", spy)
    layer = ("-n", "33", "-k", "232", "-m", "3,300", "--device", device)
    assert ", batch invariant, " in run("bench", *layer, "--batch-invariant").out
    assert modes == {True}
    assert not nf.is_batch_invariant()


def test_bench_times_small_m_first_and_sums_each_model(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "one", {"up": Shape(64, 32), "down": Shape(32, 64)})
    monkeypatch.setitem(MODELS, "two", {"up": Shape(8, 256)})
    path = tmp_path / "report.json"
    run("bench", "--model", "one", "--model", "two", "-m", "4,1", "--device", "cpu", "--json", path)

    (report,) = json.loads(path.read_text())["reports"]
    assert [row["m"] for row in report["results"]] == [1, 1, 1, 4, 4, 4]
    totals = {(row["model"], row["m"]): row["microseconds"] for row in report["totals"]}
    assert list(totals) == [("one", 1), ("one", 4), ("two", 1), ("two", 4)]
    assert totals["one", 4] == sum(row["microseconds"] for row in report["results"][3:5])


def test_named_models_have_their_published_shapes():
    assert list(MODELS["llama-3-8b"].values()) == [
        (6144, 4096),
        (4096, 4096),
        (28672, 4096),
        (4096, 14336),
    ]
    assert list(MODELS["llama-3-70b"].values()) == [
        (10240, 8192),
        (8192, 8192),
        (57344, 8192),
        (8192, 28672),
    ]
    assert list(MODELS["llama-3-70b-tp8"].values()) == [
        (1280, 8192),
        (8192, 1024),
        (7168, 8192),
        (8192, 3584),
    ]


def test_bench_plots_saved_reports_and_keeps_their_text(tmp_path):
    first, second, picture = tmp_path / "a.json", tmp_path / "b.json", tmp_path / "plot.svg"
    run("bench", *SMALL_LAYER, "--m", "1,4", "--json", first)
    name = "[/bold] $x^$ :smile:"
    document = json.loads(first.read_text())
    document["reports"][0]["device"] = name
    second.write_text(json.dumps(document))

    assert name in run("bench", "--load", first, "--load", second, "--plot", picture).out
    assert picture.read_text().count('id="axes_') == 2


@pytest.mark.parametrize(
    "spoil", [spoil_one_element, lambda x, w, **_: nf.linear(x, w) * torch.nan]
)
@pytest.mark.parametrize("scheme", ["w4a16-g128", "w4a4"])
def test_bench_fails_on_a_wrong_result_but_saves_it(tmp_path, monkeypatch, spoil, scheme):
    monkeypatch.setattr(measure, "linear", spoil)
    path = tmp_path / "report.json"
    output = run("bench", *SMALL_LAYER, "--scheme", scheme, "--m", "5", "--json", path, status=1)
    assert "WRONG" in output.out
    assert "linear at M = 5" in output.err
    assert "dense PyTorch" not in output.err
    assert "WRONG" in run("bench", "--load", path, status=1).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bench", "--scheme", "[w5]"), "[w5]"),
        (("bench", "--scheme", "w4a16", "--scheme", "w9a16"), "w9a16"),
        (("bench", "--scheme", "nvfp4", "--scale-dtype", "float16"), "of scales, got nvfp4"),
        (("bench", "--scheme", "w8a16", "--act-order"), "with groups, got w8a16"),
        (("bench", "--load", __file__, "--scheme", "w8a16"), "only with --plot"),
        (("bench", "--model", "gpt-9"), "llama-3-70b, got 'gpt-9'"),
        (("bench", "--peer", "marlin"), "onnxruntime, got 'marlin'"),
        (("bench", "--load", __file__, "--peers"), "only with --plot"),
        (("bench", "--n", "8"), "both --n and --k"),
        (("bench", "--model", "llama-3-8b", "--n", "8", "--k", "8"), "both --n and --k"),
        (("bench", "--m", "1,0"), "got '1,0'"),
        (("bench", "--m", ""), "got ''"),
        (("bench", "--device", "tpu"), "got 'tpu'"),
        (("bench", "--device", "cpu", "--back-to-back"), "for a GPU"),
        (("bench", "--device", "cpu", "--scheme", "wfp8afp8", "--fast-accum"), "for a GPU"),
        (("bench", "--quantized-input"), "quantised activations, got w4a16-g128"),
        (("bench", "--scheme", "wfp8afp8-g128-ag128", "--act-order"), "groups of activations"),
        (("bench", "--n", "10000000", "--k", "10000000"), "must fit"),
        (("bench", "--m", "100000000000"), "must fit"),
        (("bench", "--json", "/no/such/folder/a.json"), "folder that exists"),
        (("bench", "--plot", "plot.txt"), "got 'plot.txt'"),
        (("bench", "--load", __file__), "not a report"),
        (("bench", "--load", "/no/such/report.json"), "/no/such/report.json"),
        (("bench", "--load", __file__, "--m", "1"), "only with --plot"),
        (("generate", "unused", "--scheme", "w7a16"), "w7a16"),
    ],
)
def test_bad_arguments_get_a_message(arguments, message):
    assert message in run(*arguments, status=1).err


@pytest.mark.parametrize(
    "content",
    [b"\xff" * 10**5, b"[" * 10**5, b'{"version": "' + b"9" * 10**5 + b'"}'],
    ids=["binary", "nested", "long value"],
)
def test_a_file_that_is_no_report_is_not_printed(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    message = run("bench", "--load", tmp_path / "file", status=1).err
    assert "not a report" in message
    assert len(message) < 500


@pytest.mark.gpu
@pytest.mark.parametrize("method", [(), ("--back-to-back",)])
def test_bench_on_a_gpu(tmp_path, method):
    path = tmp_path / "report.json"
    run("bench", "--n", "1408", "--k", "576", "--m", "1,33", "--json", path, *method)
    (report,) = json.loads(path.read_text())["reports"]
    assert report["device"] == torch.cuda.get_device_name()
    assert [row["correct"] for row in report["results"]] == [True, True]


def test_doctor_says_what_is_missing_while_the_cpu_works(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "NEEDLEFISH_NVRTC": str(tmp_path / "absent"),
        "NEEDLEFISH_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NEEDLEFISH_CUDA_ARCH": "sm_86",
    }
    command = [sys.executable, "-m", "needlefish.cli", "doctor"]
    text = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert f"{torch.ops.needlefish._instruction_set_in_use()}, checked" in text
    assert all(f"{scheme}, M = 16" in text for scheme in ("w4a16-g128", "w4a8-g128", "wfp8afp8"))
    assert "NVRTC was not found" in text
    assert "cannot be written" in text
    assert "act as sm_86" in text
    assert "no NVIDIA driver was found" in text or "no GPU was found" in text


def test_doctor_fails_on_a_wrong_result(monkeypatch):
    monkeypatch.setattr(_doctor, "_SHAPE", (64, 64))
    monkeypatch.setattr(_doctor, "linear", spoil_one_element)
    assert "gave a wrong result" in run("doctor", status=1).out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_an_absent_gpu_says_what_is_missing():
    assert "was found" in run("bench", "--device", "cuda", status=1).err
