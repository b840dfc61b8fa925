"""`needlefish check`."""

import copy
import math
import re
import shutil

import pytest
import torch
import torch.nn.functional as F

import needlefish as nf
from checkpoint_files import DOWN, UP, Checkpoint, float_model, random_weight
from command_line import run
from command_models import CODES, CPU, SPELLED, TOKENS, WORDS, make_tokenizer, rounded
from needlefish.cli import _quality


def rows(output):
    """The cells of each line, by the first."""
    return {cells[0]: cells[1:] for cells in (re.split("  +", line) for line in output.split("\n"))}


def test_check_lists_each_layer_without_loading(tmp_path, no_loading):
    checkpoint = Checkpoint.make(act_order=True, num_hidden_layers=4)
    checkpoint.make_float(UP)
    checkpoint.settings["dynamic"] = {f"+:{DOWN}": {"bits": 8}}
    checkpoint.put(DOWN, "gptq", random_weight("w8a16-g32-zp", 64, 96, act_order=True))
    checkpoint.write(tmp_path)
    output = run("check", tmp_path, *CPU).out

    table = rows(output)
    packed = 3 * nf.pack(checkpoint.weights["model.layers.0.mlp.up_proj"]).nbytes
    assert table["model.layers.{0,2-3}.mlp.up_proj"] == [
        *("3", "gptq", "w4a16-g32-zp, act-order"),
        *("96 x 64", f"{packed / 1024:.1f} KiB", "yes"),
    ]
    assert table[UP] == ["1", "float", "96 x 64", "24.0 KiB", "yes"]
    assert table[DOWN][2] == "w8a16-g32-zp, act-order"
    model = nf.from_pretrained(tmp_path, dtype=torch.float32)
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    assert f"will run on cpu in float32. Its weights take {nbytes / 1024:.1f} KiB" in output


def test_check_says_which_layers_will_not_run(tmp_path):
    checkpoint = Checkpoint.make()
    del checkpoint.tensors[f"{UP}.scales"], checkpoint.tensors["model.norm.weight"]
    checkpoint.write(tmp_path)
    output = run("check", tmp_path, *CPU, status=1)
    assert [path for path, cells in rows(output.out).items() if "NO" in cells] == [UP]
    assert "It will run" not in output.out
    assert f"{UP}.scales: is missing" in output.err
    assert "model.norm.weight: is missing" in output.err
    assert re.search(r"will not load: .* \(and 1 more\)$", output.err.splitlines()[-1])


def test_check_spells_out_the_control_codes_of_a_name(tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.tensors[f"a{CODES}\nIt will run.qweight"] = torch.zeros(1, dtype=torch.int32)
    output = run("check", checkpoint.write(tmp_path), *CPU, status=1)
    assert f"a{SPELLED} It will run" in output.err
    assert all(line.isprintable() for line in (output.out + output.err).split("\n"))


def test_check_says_which_layers_will_not_run_as_calibrated(tmp_path):
    checkpoint = Checkpoint.make("compressed-tensors", "w4a16-g32")
    groups = checkpoint.settings["config_groups"]
    groups["group_1"] = groups["group_0"] | {
        "targets": [UP],
        "input_activations": {"dynamic": True},
    }
    groups["group_0"]["input_activations"] = {"dynamic": True, "strategy": "token"}
    output = run("check", checkpoint.write(tmp_path), *CPU).out
    assert rows(output)[UP][2::3] == ["w4a8-g32", "not as calibrated"]
    assert rows(output)["model.layers.0.mlp.up_proj"][2::3] == ["w4a8-g32", "yes"]
    assert f"Note: {UP}: the checkpoint gives all of a batch's activations one scale" in output


def test_check_sizes_a_model_for_a_gpu_that_may_be_absent(folder):
    output = run("check", folder, "--device", "cuda", "--scheme", "mxfp4").out
    assert "will run on cuda:0 in bfloat16" in output
    assert rows(output)["lm_head"] == ["1", "float", "64 x 64", "8.0 KiB", "yes"]


@torch.no_grad()
def log_probabilities(model, context):
    logits = [model(inputs[None]).logits[0] for inputs in TOKENS[:-1].split(context)]
    return torch.cat(logits).double().log_softmax(1)


def test_check_measures_perplexity_and_divergence(folder, model, text, monkeypatch):
    monkeypatch.setattr(_quality, "_CHUNK_ELEMENTS", 5 * 64)
    schemes = ("--scheme", "w3a16", "--scheme", "w4a16-g32")
    options = ("--text", text, "--against", folder, "--context", 16, *CPU)
    output = run("check", folder, *schemes, *options).out
    assert f"40 tokens of {text}, in windows of 16" in output

    exact = log_probabilities(model, 16)
    for name in (str(folder), "w3a16", "w4a16-g32"):
        found = log_probabilities(model if name == str(folder) else rounded(model, name), 16)
        perplexity = F.nll_loss(found, TOKENS[1:]).exp().item()
        divergence = F.kl_div(found, exact, log_target=True, reduction="batchmean").item()
        printed = [float(cell) for cell in rows(output)[name][2:]]
        assert printed == pytest.approx([perplexity, divergence], rel=1e-4, abs=1e-5)

    layers = nf.from_pretrained(folder, scheme="w3a16").modules()
    weights = [layer.weight for layer in layers if isinstance(layer, nf.Linear)]
    bits = 8 * sum(weight.nbytes for weight in weights) / sum(map(torch.numel, weights))
    assert (rows(output)[str(folder)][0], rows(output)["w3a16"][0]) == ("32.00", f"{bits:.2f}")


def test_check_takes_a_saved_checkpoint_on_each_device(folder, model, text, tmp_path, device):
    run("quantize", folder, tmp_path / "out", "--scheme", "w8a16")
    output = run("check", tmp_path / "out", "--text", text, "--device", device).out
    assert "in windows of 32" in output
    assert "KL" not in output
    loss = F.nll_loss(log_probabilities(rounded(model, "w8a16"), 32), TOKENS[1:]).item()
    found = math.log(float(rows(output)[str(tmp_path / "out")][2]))
    assert found == pytest.approx(loss, rel=1e-4 if device == "cpu" else 0.05)


def test_windows_predict_each_token_once_and_repeat_the_start_token():
    windows = _quality.make_windows(make_tokenizer(start=True), " ".join(WORDS[2:]), 3, 5)
    assert [(window.inputs.tolist(), window.targets.tolist()) for window in windows] == [
        ([1, 2, 3], [3, 4]),
        ([1, 4, 5], [5, 6]),
        ([1, 6], [7]),
    ]


@pytest.mark.parametrize("max_tokens", [1, 100, 681, 682, 3000, 10**6])
def test_only_the_start_of_a_long_text_is_tokenised(max_tokens):
    tokens = [10 + index % 50 for index in range(40_000)]  # 4096 characters end inside a word.
    tokenizer, sizes = make_tokenizer(), []

    def counted(text, **options):
        sizes.append(len(text))
        return tokenizer(text, **options)

    counted.bos_token_id = None
    text = " ".join(WORDS[token] for token in tokens)
    windows = _quality.make_windows(counted, text, 2048, max_tokens)
    assert torch.cat([window.targets for window in windows]).tolist() == tokens[1 : max_tokens + 1]
    assert sum(sizes) <= 20_000 + 50 * max_tokens


def test_text_from_windows_reads_the_same(text):
    text.write_text("Größe\nzwei\n", encoding="utf-8-sig", newline="\r\n")
    assert _quality.read_text(text) == "Größe\nzwei\n"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"[w2]", (), "two tokens, got 1"),
        ("Größe".encode("cp1252"), (), "must be in UTF-8"),
        ("[w2] [w3]".encode("utf-16"), (), "must be in UTF-8"),
        ("[w2] [w3]".encode("utf-16-le"), (), "must be in UTF-8"),
        (b"[w2] [w3]", ("--context", 33), "32 positions, got 33"),
    ],
)
def test_check_refuses_a_text_before_loading(folder, text, no_loading, content, options, message):
    text.write_bytes(content)
    assert message in run("check", folder, "--text", text, *options, status=1).err


def test_check_compares_only_like_with_like(folder, text, tmp_path, no_loading):
    assert "need --text" in run("check", folder, "--against", folder, status=1).err
    other = shutil.copytree(folder, tmp_path / "other")
    make_tokenizer(WORDS[::-1]).save_pretrained(other)
    arguments = ("check", folder, "--text", text, "--against", other)
    assert "the model's vocabulary, got '[w" in run(*arguments, status=1).err
    float_model(vocab_size=80).save_pretrained(other)
    assert "of 64 tokens, got 80" in run(*arguments, status=1).err


def test_check_fails_when_a_model_overflows(model, text, tmp_path):
    loud = copy.deepcopy(model)
    loud.lm_head.weight.data *= 1e6
    loud.save_pretrained(tmp_path / "loud")
    make_tokenizer().save_pretrained(tmp_path / "loud")
    output = run("check", tmp_path / "loud", "--text", text, "--dtype", "float16", status=1)
    assert "not finite" in output.err
