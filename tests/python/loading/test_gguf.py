"""Loads the GGUF files that llama.cpp wrote, and the same models as users may bring them."""

import pickle
import re
import shutil
import sys

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import needlefish as nf
from checkpoint_files import quantized_layers
from command_line import run
from gguf_files import LOGITS, TOKENS, TYPES, WRITTEN, GgufFile, Type, last_logits

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:from_pretrained", "ignore:.*no scheme holds IQ3_S"),
]

UP = "blk.0.ffn_up.weight"


def assert_logits(model, name):
    torch.testing.assert_close(last_logits(model), LOGITS[name], rtol=0, atol=1e-4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture(scope="module")
def float_twin(tmp_path_factory):
    """The model with a layer of each type, as the package dequantises it."""
    path = tmp_path_factory.mktemp("twin") / "twin.gguf"
    return nf.from_pretrained(GgufFile.read("types").convert(Type.F32).write(path))


@pytest.mark.parametrize("name", LOGITS)
def test_each_architecture_gives_the_logits_of_the_model_that_was_converted(name):
    # In Transformers 5.17, only this attention has Gemma 2's cap.
    model = nf.from_pretrained(WRITTEN, gguf_file=f"{name}.gguf", attn_implementation="eager")
    assert_logits(model, name)
    assert {weight.scheme for weight in quantized_layers(model).values()} == {"w8a16-g32"}
    assert isinstance(model.get_input_embeddings().weight, nf.PackedWeight)
    has_experts = any(isinstance(module, nf.Experts) for module in model.modules())
    assert has_experts == (name in ("mixtral", "gpt-oss") or name.endswith("moe"))


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", Type.F16), ("mixtral", Type.BF16), ("qwen35moe", Type.F32)]
)
def test_a_float_file_is_a_float_checkpoint(name, kind, path):
    GgufFile.read(name).convert(kind).write(path)
    assert_logits(nf.from_pretrained(path, dtype=torch.float32), name)
    model = nf.from_pretrained(path, scheme="w4a16-g32")
    assert model.dtype == {"F16": torch.float16, "BF16": torch.bfloat16}.get(kind.name, torch.float)
    assert {weight.scheme for weight in quantized_layers(model).values()} == {"w4a16-g32"}


@pytest.mark.parametrize("shard", [1, 2])
def test_mixed_types_load_from_either_shard(shard, float_twin):
    with pytest.warns(UserWarning, match=r"blk\.1\.attn_k\.weight: no scheme holds IQ3_S"):
        model = nf.from_pretrained(WRITTEN / f"types-0000{shard}-of-00002.gguf")
    weights = quantized_layers(model)
    assert len({weight.scheme for weight in weights.values()}) == 13
    for path, weight in weights.items():
        assert torch.equal(weight.dequantize(), float_twin.get_submodule(path).weight), path
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(last_logits(model), last_logits(float_twin), rtol=0, atol=1e-4)


def test_experts_may_have_a_type_for_each_projection(path, tmp_path):
    file = GgufFile.read("qwen3moe").convert(Type.Q4_1, "_exps").convert(Type.Q5_0, "down_exps")
    model = nf.from_pretrained(file.write(path))
    experts = model.model.layers[0].mlp.experts
    assert (experts.gate_up.scheme, experts.down.scheme) == ("w4a16-g32-min", "w5a16-g32")
    twin = nf.from_pretrained(file.convert(Type.F32).write(tmp_path / "twin.gguf"))
    torch.testing.assert_close(last_logits(model), last_logits(twin), rtol=0, atol=1e-4)


def test_other_forms_of_a_file_give_the_same_model(tmp_path):
    file = GgufFile.read("llama3")
    file.tensors = dict(reversed(file.tensors.items()))
    file.metadata |= {
        "general.alignment": 1024,
        "general.tags": ["a"],
        "quantize.imatrix.file": "i",
    }
    for key in ("llama.attention.key_length", "llama.rope.dimension_count", "llama.vocab_size"):
        del file.metadata[key]
    path = file.write(tmp_path / "Ünusual name.GGUF")
    path.write_bytes(path.read_bytes() + bytes(100))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')  # It is another model's.
    model = nf.from_pretrained(str(path), trust_remote_code=True)
    assert model.config.rope_parameters["rope_type"] == "llama3"
    path.write_bytes(bytes(path.stat().st_size))  # The model holds nothing of the file.
    assert_logits(model, "llama3")

    del file.metadata["general.alignment"]
    file.write(tmp_path / "small.gguf", split_max_tensors=4, small_first_shard=True)
    assert_logits(nf.from_pretrained(min(tmp_path.glob("small-*"))), "llama3")


def test_draft_layers_are_left_out(path):
    file = GgufFile.read("qwen35")
    file.metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    file.tensors["blk.2.nextn.eh_proj.weight"] = file.tensors[UP]
    assert_logits(nf.from_pretrained(file.write(path)), "qwen35")


def test_a_hub_repository_needs_no_config(monkeypatch, tmp_path):
    def download(repository, file, revision=None, **options):
        assert (repository, options["token"]) == ("owner/models", "secret")
        assert revision in (None, "commit")
        if not file.startswith("Q4/types-"):
            raise huggingface_hub.errors.EntryNotFoundError(file)
        (tmp_path / "commit/Q4").mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(WRITTEN / file.removeprefix("Q4/"), tmp_path / "commit" / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    expected = last_logits(nf.from_pretrained(TYPES))
    for name, options in (
        ("owner/models", {"gguf_file": f"Q4/{TYPES.name}"}),
        ("owner/models", {"gguf_file": TYPES.name, "subfolder": "Q4"}),
        (f"owner/models/Q4/{TYPES.name}", {}),
    ):
        model = nf.from_pretrained(name, token="secret", **options)
        assert torch.equal(last_logits(model), expected)
    with pytest.raises(ValueError, match=r"whose other\.gguf could not be fetched"):
        nf.from_pretrained("owner/models", gguf_file="other.gguf", token="secret")


def test_a_truncated_file_names_the_tensor(path):
    content = (WRITTEN / "llama.gguf").read_bytes()
    reader = gguf.GGUFReader(WRITTEN / "llama.gguf")
    for tensor in reader.tensors:
        path.write_bytes(content[: tensor.data_offset + tensor.n_bytes - 1])
        with pytest.raises(ValueError, match=f"model.gguf: {tensor.name}: the file is truncated"):
            nf.from_pretrained(path)
    for length in range(0, int(reader.data_offset), 37):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"model\.gguf: .*is truncated"):
            nf.from_pretrained(path)


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (Type.Q4_0, f"where the type and shape of {UP} make it end"),
        (Type.Q4_K, f"{UP}: must have rows that are whole blocks of 256"),
        (999, f"{UP}: the gguf package knows no type 999"),
    ],
)
def test_a_wrong_type_names_the_tensor(number, message, path):
    reader = gguf.GGUFReader(shutil.copyfile(WRITTEN / "llama.gguf", path), "r+")
    next(tensor for tensor in reader.tensors if tensor.name == UP).field.parts[4][0] = number
    with pytest.raises(ValueError, match=message):
        nf.from_pretrained(path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "clip"}, {}, "architecture must be one of llama, .* got 'clip'"),
        ({"general.type": "adapter"}, {}, "general.type must be 'model', got 'adapter'"),
        ({"prism.hadamard.version": 1}, {}, "run-time rotations are not applied"),
        ({"llama.block_count": 2}, {}, r"layers\.1\..*: is missing"),
        ({"llama.block_count": 2**30}, {}, "must be at most 1024"),
        ({"llama.feed_forward_length": 64}, {}, r"blk\.0\.ffn_\w+\.weight: the config makes"),
        ({"llama.attention.head_count_kv": 4}, {}, r"attn_k\.\w+: the config makes 64 rows"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count must be one integer"),
        ({"llama.attention.causal": False}, {}, "causal must be True"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count must be 16, got 8"),
        ({"llama.rope.scaling.type": "other"}, {}, "type must be none, linear or yarn"),
        ({"llama.rope.scaling.attn_factor": 1.5}, {}, "attn_factor must be 1, since it cannot"),
        ({}, {UP: None}, r"up_proj\.weight: is missing"),
        ({}, {"token_embd.weight": None}, r"token_embd\.weight: is missing"),
        ({}, {"blk.0.ffn_up.scale": "output_norm.weight"}, r"ffn_up\.scale: is no tensor of llama"),
        ({}, {"blk.0.attn_q_norm.weight": "output_norm.weight"}, r"q_norm\.weight: is no tensor"),
        ({}, {"blk.1.ffn_up.weight": UP}, r"blk\.1\.ffn_up\.weight: the config counts fewer"),
        ({}, {"rope_freqs.weight": "output_norm.weight"}, r"rope_freqs\.weight: must be 8 of F32"),
    ],
)
def test_an_inconsistent_file_is_refused(metadata, tensors, message, path):
    file = GgufFile.read("llama")
    file.metadata |= metadata
    for name, source in tensors.items():
        file.tensors[name] = file.tensors.get(source)
    file.tensors = {name: tensor for name, tensor in file.tensors.items() if tensor}
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        nf.from_pretrained(file.write(path))


def test_a_setting_that_is_not_applied_is_warned_of(path):
    file = GgufFile.read("llama")
    file.metadata["llama.logit_scale"] = 0.5
    with pytest.warns(UserWarning, match=r"llama\.logit_scale: is not known"):
        nf.from_pretrained(file.write(path))


@pytest.mark.parametrize("pattern", [3, [True, True, False] * 2])
def test_a_file_may_say_which_layers_slide(pattern, path):
    file = GgufFile.read("gemma3")
    file.metadata["gemma3.attention.sliding_window_pattern"] = pattern
    types = nf.from_pretrained(file.write(path)).config.layer_types
    assert [each == "full_attention" for each in types] == [False, False, True] * 2


def test_files_that_are_absent_or_misnamed_are_refused(tmp_path, path):
    shutil.copyfile(TYPES, tmp_path / TYPES.name)
    with pytest.raises(ValueError, match=r"types-00002-of-00002\.gguf: the file is missing"):
        nf.from_pretrained(tmp_path / TYPES.name)
    with pytest.raises(ValueError, match=f"holds GGUF files; name one, such as {TYPES.name}"):
        nf.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"model\.gguf: the file is missing"):
        nf.from_pretrained(str(path))
    with pytest.raises(ValueError, match=r"shard 1 of 1, but it has .* split\.count = 2"):
        nf.from_pretrained(shutil.copyfile(TYPES, path))
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="is no GGUF file"):
        nf.from_pretrained(path)
    GgufFile.read("llama").convert(Type.F32).write(path, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="must be little-endian"):
        nf.from_pretrained(path)


def test_it_says_how_to_get_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "needlefish._files.gguf_tensors", raising=False)
    with pytest.raises(ValueError, match="pip install gguf"):
        nf.from_pretrained(TYPES)


def test_transformers_own_config_is_never_used():
    with pytest.raises(ValueError, match=r"load a GGUF file with needlefish\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(
            WRITTEN, gguf_file="llama3.gguf", quantization_config=nf.QuantizationConfig()
        )


def test_a_model_is_saved_exactly_or_refused(tmp_path):
    for name in ("llama3", "qwen3moe"):
        nf.save_pretrained(nf.from_pretrained(WRITTEN / f"{name}.gguf"), tmp_path / name)
        assert_logits(nf.from_pretrained(tmp_path / name), name)
    model = nf.from_pretrained(TYPES)
    with pytest.raises(ValueError, match=r"no format that is written holds w6a16-g16-k8"):
        nf.save_pretrained(model, tmp_path / "types")
    assert not (tmp_path / "types").exists()
    assert torch.equal(last_logits(pickle.loads(pickle.dumps(model))), last_logits(model))
    other = nf.from_pretrained(TYPES)
    other.load_state_dict(model.state_dict())
    assert torch.equal(last_logits(other), last_logits(model))


def test_the_commands_take_a_file(float_twin, tmp_path):
    path = tmp_path / "model.gguf"
    GgufFile.read("types").write(path)
    (tmp_path / "tokenizer.json").write_text("of another model")
    output = run("check", path, "--device", "cpu").out
    assert re.search(r"model\.layers\.0\.self_attn\.q_proj +1 +Q4_K +w4a16-g32-min-k8", output)
    assert "no scheme holds IQ3_S" in output

    result = run("generate", TYPES, "--prompt", "a b", "--max-new-tokens", 5, "--device", "cpu")
    prompt = torch.tensor([[1, 30, 3, 5]])  # The start token, " a", " " and "b".
    tokens = float_twin.generate(prompt, max_new_tokens=5, do_sample=False)[0, 4:]
    words = np.array(GgufFile.read("types").metadata["tokenizer.ggml.tokens"])[tokens[tokens > 2]]
    assert result.out.strip() == "".join(words).replace("\u2581", " ").strip() != ""
    assert (
        run("generate", path, "--prompt", "a b", "--max-new-tokens", 5, "--device", "cpu").out
        == result.out
    )


def test_an_optimised_model_generates_the_same_tokens(float_twin):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    found = nf.optimize(nf.from_pretrained(TYPES)).generate(TOKENS, **options)
    assert torch.equal(found, float_twin.generate(TOKENS, **options))


@pytest.mark.parametrize("kind", [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED])
def test_generation_stops_at_the_end_of_a_turn(kind, path):
    file = GgufFile.read("llama")
    file.metadata["tokenizer.ggml.token_type"][2] = int(kind)
    model = nf.from_pretrained(file.write(path))
    assert model.generation_config.eos_token_id == [0, 2]  # The file's own, and "<|im_end|>".
