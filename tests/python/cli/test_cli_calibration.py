"""`needlefish quantize --calibrate`."""

import re

import pytest
import torch

import needlefish as nf
from command_line import run
from command_models import CPU, TOKENS, rounded
from needlefish.cli import _calibrate, _quality
from tiny_models import tiny_model


def reported_divergence(output):
    return float(re.fullmatch(r".*not calibrated on.* is ([0-9.]+)\.", output.splitlines()[-1])[1])


def test_quantize_calibrates_on_the_models_own_text(model, folder, tmp_path, device):
    options = ("--scheme", "w4a16-g32-zp", "--calibrate", "--tokens", 512, "--device", device)
    outputs = [run("quantize", folder, tmp_path / name, *options).out for name in "ab"]
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"]
    assert files[0] == files[1]
    windows = [_quality.Window(TOKENS[:32], TOKENS[1:33])]
    models = [model, nf.from_pretrained(tmp_path / "a"), rounded(model, "w4a16-g32-zp")]
    _, calibrated, nearest = (each.divergence for each in _quality.evaluate(models, windows))
    assert calibrated < nearest
    assert reported_divergence(outputs[0]) == pytest.approx(calibrated, rel=0.7)


def test_a_long_text_is_sampled_in_rounds_that_differ(folder, monkeypatch):
    monkeypatch.setattr(_calibrate, "_MOST_WINDOWS_SAMPLED_AT_ONCE", 4)
    cpu = torch.device("cpu")
    checkpoint = _calibrate.Checkpoint("quantize", str(folder), cpu, None)
    windows = _calibrate.Calibration(checkpoint, None, 5 * 32, cpu).windows
    assert windows.unique(dim=0).shape == (5, 32)


def test_quantize_calibrates_static_scales_on_a_text(model, folder, text, tmp_path):
    layers = ("--scheme", "w8a8-as", "--layer-scheme", "down_proj=w8a16", "--ignore", "o_proj")
    options = ("--calibrate", "--text", text, "--tokens", 20, *CPU)
    output = run("quantize", folder, tmp_path / "out", *layers, *options).out
    assert "10 layers in w8a8-as and 2 layers in w8a16" in output
    held_out = [_quality.Window(TOKENS[20:40], TOKENS[21:41])]
    _, quality = _quality.evaluate([model, nf.from_pretrained(tmp_path / "out")], held_out)
    assert reported_divergence(output) == pytest.approx(quality.divergence, abs=1e-4)


def test_quantize_refuses_what_it_cannot_calibrate_on(folder, text, tmp_path):
    start = ("quantize", folder, tmp_path / "out", "--scheme", "w8a16")
    assert "need --calibrate" in run(*start, "--text", text, status=1).err
    assert "over 64 tokens" in run(*start, "--calibrate", "--text", text, *CPU, status=1).err
    run(*start)
    again = ("quantize", tmp_path / "out", tmp_path / "again", "--scheme", "w4a16", "--calibrate")
    assert "float" in run(*again, *CPU, status=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--embeddings", "nf4"), "no format that is written holds nf4"),
        (("--embeddings", "w8a16", "--format", "gptq"), "only compressed-tensors holds"),
        (("--embeddings", "wfp8a16"), "quantize_embeddings_"),
    ],
)
def test_embeddings_that_cannot_be_saved_are_refused_before_calibrating(
    options, message, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(_calibrate.Calibration, "__init__", lambda *_: pytest.fail("it began"))
    start = ("quantize", folder, tmp_path / "out", "--scheme", "w8a16", "--calibrate", *CPU)
    assert message in run(*start, *options, status=1).err


def test_quantize_refuses_to_calibrate_a_speech_model_on_text(text, tmp_path):
    tiny_model("whisper", tmp_path / "speech")
    options = ("--scheme", "w8a16", "--calibrate", "--text", text, *CPU)
    errors = run("quantize", tmp_path / "speech", tmp_path / "out", *options, status=1).err
    assert "needs a model that reads text, got a WhisperForConditionalGeneration" in errors


@pytest.mark.parametrize("scheme", ["w2a16-g32", "w4a4", "w8a16-2of4", "w3a16-g32"])
def test_quantize_names_the_flag_if_a_scheme_needs_it(folder, tmp_path, scheme):
    errors = run("quantize", folder, tmp_path / "out", "--scheme", scheme).err
    assert (f"{scheme} will ruin most models without --calibrate" in errors) == ("w3" not in scheme)


def test_quantize_does_not_warn_of_a_model_that_is_already_sparse(model, tmp_path):
    rounded(model, "w8a16-2of4").save_pretrained(tmp_path / "sparse")
    result = run("quantize", tmp_path / "sparse", tmp_path / "out", "--scheme", "w8a16-2of4")
    assert "--calibrate" not in result.err
