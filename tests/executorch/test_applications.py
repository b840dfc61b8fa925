"""C++ programs that link the installed delegate, with neither Python nor PyTorch.

NEEDLEFISH_APPLICATIONS names the folder in which this folder's CMakeLists.txt was built.
"""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn

import needlefish as nf
from edge_models import per_tensor, per_token, random_layer
from needlefish import cli
from needlefish._transformers.stateful import StatefulDecoder
from needlefish.executorch import NeedlefishPartitioner
from needlefish.executorch._language_model import export_language_model
from pte_files import Runner, delegate, export

APPLICATIONS = Path(os.environ["NEEDLEFISH_APPLICATIONS"])
SIZE = 512
SCRATCH_BYTES = 2**20


def run(program, *arguments):
    command = [APPLICATIONS / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=False)


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """Every kind of product, as one file and with its weights apart."""
    torch.manual_seed(0)
    schemes = ("w4a8-g32-azp", "w8a8-2of4", "w4a16-g32", "wfp8afp8")
    model = nn.Sequential(
        *(nf.Linear(nf.pack(nf.quantize(torch.randn(SIZE, SIZE) / 16, s))) for s in schemes),
        random_layer(SIZE, SIZE, 4, (SIZE,), before=per_token, after=lambda y: per_tensor(y, 1, 0)),
        nn.Linear(SIZE, 37),
    )
    program, folder = export(model, torch.ones(3, SIZE)), tmp_path_factory.mktemp("layers")
    (folder / "whole.pte").write_bytes(delegate(program).buffer)
    split = delegate(program, weights_file="weights")
    (folder / "split.pte").write_bytes(split.buffer)
    split.write_tensor_data_to_file(str(folder))
    return nf.lower(program).module(), folder


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("mode", ["mapped", "copied"])
@pytest.mark.parametrize("files", [["whole.pte"], ["split.pte", "weights.ptd"]], ids="+".join)
def test_an_application_gets_pytorchs_results_with_no_heap(layers, files, mode, rows):
    model, folder = layers
    program, *weights = (folder / name for name in files)
    printed = run("run_file", program, mode, rows, SCRATCH_BYTES, *weights).stdout
    total, loading, executing = map(float, printed.split())
    assert total == pytest.approx(model(torch.ones(rows, SIZE)).double().sum().item(), rel=1e-12)
    assert executing == 0
    assert mode == "copied" or loading < SIZE * SIZE / 8  # Less than the smallest weight.


def test_an_application_is_told_what_it_lacks(layers):
    _, folder = layers
    result = run("run_file", folder / "split.pte", "mapped", 5, SCRATCH_BYTES)
    assert (result.returncode, b"in a .ptd file" in result.stderr) == (0x30, True)
    result = run("run_file", folder / "whole.pte", "mapped", 70, 4096)
    assert (result.returncode, b"temp allocator" in result.stderr) == (0x21, True)


def test_an_application_needs_neither_python_nor_pytorch():
    libraries = subprocess.check_output(["ldd", APPLICATIONS / "example/generate"], text=True)
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libexecutorch.so" in names
    assert not [name for name in names if name.startswith(("libtorch", "libc10", "libpython"))]


def tiny(kind, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 300}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_chat_model(folder, model):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<start>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    core.train_from_iterator(["the sky is blue, and the sea is blue"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "<start>{{ messages[0].content }}<end><start>"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return tokenizer


def needlefish(*arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main(list(map(str, arguments)))
    return stop.value.code


def test_the_example_writes_the_text_that_transformers_does(tmp_path):
    tokenizer = save_chat_model(tmp_path / "model", tiny("llama", eos_token_id=[1, 299]))
    file = tmp_path / "model.pte"
    options = ("--scheme", "w8a16", "--head", "w16a16", "--context", 160)
    assert needlefish("export", tmp_path / "model", file, *options) == 0

    prompt = "the sky is blü" * 22  # It takes two calls.
    chat = [{"role": "user", "content": prompt}]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)["input_ids"]
    model = nf.from_pretrained(tmp_path / "model", "cpu", torch.float32, scheme="w8a16")
    new = model.generate(tokens, max_new_tokens=12, do_sample=False)[0, tokens.shape[1] :]
    result = run("example/generate", file, prompt, 12)
    assert tokens.shape[1] > 128
    assert f"{tokens.shape[1]} tokens of prompt, then 11 steps".encode() in result.stderr
    expected = tokenizer.decode(new, skip_special_tokens=True)
    assert result.stdout.decode(errors="replace") == f"{expected}\n"
    assert b"from 1 to 160 tokens" in run("example/generate", file, prompt * 2).stderr


def test_a_quantised_embedding_is_exported(tmp_path):
    model = nf.quantize_embeddings_(
        tiny("llama", tie_word_embeddings=True, num_hidden_layers=1), "w8a16"
    )
    tokenizer = save_chat_model(tmp_path, tiny("llama"))
    tokens = torch.randint(300, (1, 5))
    expected = nf.quantize_(model, "w8a16")(tokens).logits[:, -1]
    program = export_language_model(model, tokenizer, 8, [NeedlefishPartitioner()])
    logits = Runner(program.buffer)(tokens, torch.tensor([0]))
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def test_export_refuses_before_it_works(tmp_path, capsys):
    save_chat_model(tmp_path / "model", tiny("mistral", sliding_window=32))
    (old := tmp_path / "old.pte").write_text("kept", "utf-8")
    for out, options, message in [
        (old, [], "OUT must be new without --overwrite"),
        (tmp_path / "no" / "new.pte", [], "in a folder that exists"),
        (old, ["--overwrite", "--context", 33], "any sliding window, 32, got 33"),
    ]:
        assert needlefish("export", tmp_path / "model", out, *options) == 1
        assert message in capsys.readouterr().err
    assert old.read_text("utf-8") == "kept"


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "phi3", "gpt2"])
def test_a_stateful_decoder_gives_the_models_logits(kind):
    model, tokens = tiny(kind, pad_token_id=0), torch.randint(300, (1, 20))
    with torch.no_grad():
        expected = model(tokens).logits
        decoder = StatefulDecoder(model, 24)
        for start, end in [(0, 9), (9, 10), (10, 20), (4, 7)]:
            logits = decoder(tokens[:, start:end], torch.tensor([start]))
            torch.testing.assert_close(logits, expected[:, end - 1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gemma2", {}), ("mamba", {}), ("bloom", {}), ("lfm2", {"full_attn_idxs": [1]})],
)
def test_a_model_that_remembers_in_other_ways_is_refused(kind, settings):
    with pytest.raises(ValueError, match="plain causal attention"):
        StatefulDecoder(tiny(kind, **settings), 24)
