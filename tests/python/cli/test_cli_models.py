"""The commands that run or convert a model: generate and quantize."""

import copy
import json
import re
import resource
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

import needlefish as nf
from checkpoint_files import UP, quantized_layers
from command_line import run
from command_models import CODES, CPU, PLAIN, SPELLED, WORDS, make_tokenizer, rounded
from needlefish.cli import _generate, _models


def continuation(model):
    tokens = model.generate(torch.tensor([[5, 9]]), max_new_tokens=12, do_sample=False)
    return [WORDS[token] for token in tokens[0, 2:]]


def generate(folder, *options, embeddings="float"):
    options = ("--embeddings", embeddings, *options) if embeddings else options
    return run("generate", folder, "--prompt", "[w5] [w9]", "--max-new-tokens", 12, *CPU, *options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("options", "scheme"), [(("--scheme", "w4a16"), "w4a16"), ((), "w4a16-g32-zp")]
)
def test_generate_quantises_a_float_model(folder, model, options, scheme):
    output = generate(folder, *options)
    assert output.out.split() == continuation(rounded(model, scheme)) != continuation(model)
    assert f"14 layers in {scheme}," in output.err
    assert "step by step" not in output.err


def test_generate_gives_a_speed_that_leaves_out_its_start(folder, monkeypatch):
    clock = accumulate([0, 2, 30, *[0.25] * 10])
    monkeypatch.setattr(_generate, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert "12 tokens in 34.5 s, 4.0 a second" in generate(folder).err


def test_generate_fuses_layers_and_prepacks_the_output_head(folder, monkeypatch):
    models, load = [], _models.Checkpoint.load
    monkeypatch.setattr(_models.Checkpoint, "load", lambda c: models.append(load(c)) or models[0])
    generate(folder)
    assert models[0].lm_head.weight.scheme == "w16a16"
    left = {path.rpartition(".")[2] for path in nf.not_fused(models[0])}
    assert left == {"o_proj", "down_proj", "lm_head"}


@pytest.mark.parametrize(("offset", "is_quantized"), [(0, True), (30, False)])
def test_generate_holds_embeddings_in_8_bits_if_that_costs_little(
    model, copied, offset, is_quantized
):
    model = copy.deepcopy(model)
    # A large part that all rows share changes no prediction, but coarsens their rounding.
    model.lm_head.weight.data += offset * model.lm_head.weight.data[0]
    model.save_pretrained(copied)
    log = generate(copied, embeddings=None).err
    assert ("1 layer in w8a16-g128" in log) == is_quantized
    assert ("The head stays float" in log) != is_quantized


def test_the_commands_take_a_scheme_for_embeddings(folder, model, tmp_path):
    options = ("--scheme", "w8a16", "--embeddings", "w4a16-g32")
    expected = continuation(nf.quantize_embeddings_(rounded(model, "w8a16"), "w4a16-g32"))
    assert generate(folder, *options).out.split() == expected != continuation(model)
    run("quantize", folder, tmp_path, *options)
    assert generate(tmp_path).out.split() == expected
    assert "w4a16-g32" in run("check", tmp_path).out


def test_generate_runs_a_quantised_checkpoint_as_it_is(folder, model, tmp_path):
    run("quantize", folder, tmp_path, "--scheme", "w3a16-g16")
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert generate(tmp_path).out.split() == continuation(rounded(model, "w3a16-g16"))
    refusal = run("generate", tmp_path, "--scheme", "w4a16", status=1).err
    assert "generate: a scheme needs a float checkpoint" in refusal


def test_generate_quantises_activations(folder, model):
    expected = continuation(nf.quantize_(copy.deepcopy(model), "w4a4"))
    assert generate(folder, "--scheme", "w4a4").out.split() == expected
    assert expected != continuation(rounded(model, "w4a4"))


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 50.0, "no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(60)), "forced_eos_token_id": 63},
        {"num_beams": 3, "do_sample": True, "temperature": 9.0, "return_dict_in_generate": True},
    ],
)
def test_generate_takes_the_likeliest_token_whatever_the_model_asks(
    folder, model, copied, settings
):
    tokens, exact = [5, 9], rounded(model, "w4a16-g32-zp")
    while len(tokens) < 14:
        tokens.append(int(exact(torch.tensor([tokens])).logits[0, -1].argmax()))
    words = [WORDS[token] for token in tokens[2:]]
    assert len(set(tokens)) < len(tokens), "a penalty needs a repetition"
    (copied / "generation_config.json").write_text(json.dumps(settings))
    assert generate(copied).out.split() == words
    (copied / "generation_config.json").write_text(
        json.dumps(settings | {"eos_token_id": [tokens[5]], "min_new_tokens": 12})
    )
    assert generate(copied).out.split() == words[: words.index(words[3]) + 1]


def test_a_chat_template_from_windows_gives_the_same_prompt(folder, copied):
    template = "[w5]\n{{ messages[0].content }}"
    (copied / "chat_template.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    assert generate(copied, "--prompt", "[w9]").out == generate(folder).out


def test_generate_spells_out_the_control_codes_of_a_model(model, copied):
    make_tokenizer([word if word in PLAIN else word + CODES for word in WORDS]).save_pretrained(
        copied
    )
    words = continuation(rounded(model, "w4a16-g32-zp"))
    expected = [word if word in PLAIN else word + SPELLED for word in words]
    assert generate(copied).out.split() == expected != words


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", '{"a": 1}', "the tokenizer in .* cannot be loaded: "),
        ("tokenizer_config.json", "{,}", "tokenizer_config.json: must be valid JSON"),
        ("chat_template.jinja", "{% if %}", "the chat template in .* TemplateSyntaxError"),
        (
            "chat_template.jinja",
            '{{ raise_exception("needs\\na system\\x1b[2J message" * 999) }}',
            r"the chat template in .* needs a system\\x1b\[2J message",
        ),
        ("generation_config.json", '{"eos_token_id": "2"}', "could not generate its text"),
    ],
)
def test_generate_ends_in_one_line_on_a_damaged_file(copied, file, content, message):
    (copied / file).write_text(content)
    last = run("generate", copied, "--max-new-tokens", 1, *CPU, status=1).err.splitlines()[-1]
    assert re.match(f"needlefish: .*{message}", last)
    assert len(last) < 2100


def test_tokens_that_the_model_lacks_are_refused(copied, text, no_loading):
    make_tokenizer([*WORDS, "extra"]).save_pretrained(copied)
    text.write_text("[w2] extra")
    for arguments in (
        ("generate", "--prompt", "extra", "--max-new-tokens", 1),
        ("check", "--text", text),
    ):
        assert "model's 64 tokens, got token 64" in run(*arguments, copied, status=1).err


def test_generate_refuses_what_the_model_cannot_take(folder, no_loading):
    options = ("--prompt", "[w1]", "--max-new-tokens", "32")
    assert "32 positions, got 1 and 32" in run("generate", folder, *options, status=1).err
    for prompt in ("", " "):
        assert "at least one token" in run("generate", folder, "--prompt", prompt, status=1).err
    latin = b"caf\xe9".decode(errors="surrogateescape")
    assert r"got b'caf\xe9'" in run("generate", folder, "--prompt", latin, status=1).err


def test_predicting_needs_a_causal_model_and_a_tokenizer(model, text, tmp_path, no_loading):
    model.model.save_pretrained(tmp_path / "headless")
    model.save_pretrained(tmp_path / "wordless")
    for name, message in [("headless", "got a LlamaModel"), ("wordless", "have a tokenizer")]:
        assert message in run("generate", tmp_path / name, status=1).err
        assert message in run("check", tmp_path / name, "--text", text, status=1).err


@pytest.mark.parametrize(
    ("scheme", "options", "format"),
    [
        ("nvfp4", (), "compressed-tensors"),
        ("w8a8-azp", (), "compressed-tensors"),
        ("wfp8afp8-b128x128-ag128", ("--format", "fp8"), "fp8"),
        ("w4a16-g64", (), "gptq"),  # 64 does not divide 96.
        ("w8a16-g32", ("--format", "gptq"), "gptq"),
        ("w4a16-g32-zp", ("--format", "awq"), "awq"),
    ],
)
def test_quantize_saves_the_schemes_bits(folder, model, tmp_path, scheme, options, format):
    out = tmp_path / "new" / "out"
    output = run("quantize", folder, out, "--scheme", scheme, *options)
    assert f"14 layers in {scheme} to {out} as {format}, with the tokenizer" in output.out
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == format
    expected = nf.quantize_(copy.deepcopy(model), scheme)
    loaded = nf.from_pretrained(out)
    assert quantized_layers(loaded) == quantized_layers(expected)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_quantize_makes_up_no_tokenizer(model, tmp_path):
    model.save_pretrained(tmp_path / "float")
    output = run("quantize", tmp_path / "float", tmp_path / "out", "--scheme", "w8a16")
    assert "without a tokenizer" in output.out
    assert not list((tmp_path / "out").glob("token*"))


def test_quantize_overwrites_only_when_asked(folder, tmp_path):
    run("quantize", folder, tmp_path, "--scheme", "w8a16")
    (tmp_path / "README.md").write_text("Mine")
    before = contents(tmp_path)
    assert "--overwrite" in run("quantize", folder, tmp_path, "--scheme", "w4a16", status=1).err
    assert contents(tmp_path) == before
    run("quantize", folder, tmp_path, "--scheme", "w4a16", "--overwrite")
    assert quantized_layers(nf.from_pretrained(tmp_path))[UP].scheme == "w4a16"
    assert (tmp_path / "README.md").read_text() == "Mine"


def test_quantize_says_when_it_cannot_write(folder, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        output = run("quantize", folder, tmp_path / "out", "--scheme", "w8a16", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.fullmatch(
        "needlefish: quantize: .* could not be written: .*too large.*\n", output.err
    )
    assert not list(tmp_path.iterdir())


def test_quantize_refuses_before_loading(folder, text, tmp_path, no_loading):
    new = tmp_path / "new"
    for arguments, message in [
        ((folder, "--scheme", "w4a16", "--overwrite"), "own folder"),
        ((text, "--scheme", "w4a16", "--overwrite"), "got the file"),
        ((tmp_path, "--scheme", "w4a16", "--overwrite"), "only a checkpoint"),
        ((new, "--scheme", "w7a16"), "w7a16"),
        ((new, "--scheme", "w4a16-g32-fzp"), "w4a16-g32-fzp"),
        ((new, "--scheme", "w8a16", "--format", "awq"), "w8a16"),
        ((new, "--scheme", "w8a8-as"), "comes from calibration, got w8a8-as"),
        ((new, "--scheme", "w4a8", "--format", "qqq"), "multiple of 64"),
        ((new, "--scheme", "w4a8-g64"), "GPTQ holds no quantised activations"),
        ((new, "--scheme", "w4a16-g64", "--format", "compressed-tensors"), "got 64 and 96"),
    ]:
        assert message in run("quantize", folder, *arguments, status=1).err
    assert list(tmp_path.iterdir()) == [text]
