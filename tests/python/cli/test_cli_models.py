"""The commands that take a model: generate, quantize and check."""

import copy
import json
import math
import re
import resource
import shutil

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

import needlefish as nf
from checkpoint_files import DOWN, UP, Checkpoint, float_model, quantized_layers, random_weight
from command_line import run
from needlefish.cli import _models, _quality

CPU = ("--device", "cpu")
WORDS = [f"[w{index}]" for index in range(64)]
TOKENS = torch.randint(2, 64, (41,), generator=torch.Generator().manual_seed(0))
PLAIN = ("[w0]", "[w5]", "[w9]")  # The unknown word and the prompt.
CODES, SPELLED = "\x1b[2J\x07\x9b\u202e", r"\x1b[2J\x07\x9b\u202e"


def make_tokenizer(words=WORDS, start=False):
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[w0]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if start:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="[w1] $A", special_tokens=[("[w1]", 1)]
        )
    bos_token = "[w1]" if start else None
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=bos_token)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return float_model(
        dtype="float32", max_position_embeddings=32, initializer_range=0.3, eos_token_id=None
    )


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copied")


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(WORDS[token] for token in TOKENS))
    return path


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(_models, "from_pretrained", lambda *_, **__: pytest.fail("it was loaded"))


def rounded(model, scheme):
    """An ordinary float model with the scheme's values."""
    model = copy.deepcopy(model)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = nf.quantize(layer.weight, scheme).dequantize()
    return model


def continuation(model):
    tokens = model.generate(torch.tensor([[5, 9]]), max_new_tokens=12, do_sample=False)
    return [WORDS[token] for token in tokens[0, 2:]]


def generate(folder, *options, embeddings="float"):
    options = ("--embeddings", embeddings, *options) if embeddings else options
    return run("generate", folder, "--prompt", "[w5] [w9]", "--max-new-tokens", 12, *CPU, *options)


def rows(output):
    """The cells of each line, by the first."""
    return {cells[0]: cells[1:] for cells in (re.split("  +", line) for line in output.split("\n"))}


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
        ((new, "--scheme", "w5a16"), "w5a16"),
        ((new, "--scheme", "w4a16-g32-fzp"), "w4a16-g32-fzp"),
        ((new, "--scheme", "w8a16", "--format", "awq"), "w8a16"),
        ((new, "--scheme", "w8a8-as"), "comes from calibration, got w8a8-as"),
        ((new, "--scheme", "w4a8", "--format", "qqq"), "multiple of 64"),
        ((new, "--scheme", "w4a8-g64"), "GPTQ holds no quantised activations"),
        ((new, "--scheme", "w4a16-g64", "--format", "compressed-tensors"), "got 64 and 96"),
    ]:
        assert message in run("quantize", folder, *arguments, status=1).err
    assert list(tmp_path.iterdir()) == [text]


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


@pytest.mark.parametrize("scheme", ["w2a16-g32", "w4a4", "w8a16-2of4", "w3a16-g32"])
def test_quantize_names_the_flag_if_a_scheme_needs_it(folder, tmp_path, scheme):
    errors = run("quantize", folder, tmp_path / "out", "--scheme", scheme).err
    assert (f"{scheme} will ruin most models without --calibrate" in errors) == ("w3" not in scheme)


def test_quantize_does_not_warn_of_a_model_that_is_already_sparse(model, tmp_path):
    rounded(model, "w8a16-2of4").save_pretrained(tmp_path / "sparse")
    result = run("quantize", tmp_path / "sparse", tmp_path / "out", "--scheme", "w8a16-2of4")
    assert "--calibrate" not in result.err
