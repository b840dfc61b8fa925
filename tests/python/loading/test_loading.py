"""Good checkpoints, however they are spelt, and the model that they make."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub.errors import HTTPError, OfflineModeIsEnabled

import needlefish as nf
from checkpoint_files import (
    DOWN,
    TOKENS,
    UP,
    Checkpoint,
    describe,
    float_model,
    gptq_tensors,
    logits,
    quantized_layers,
    random_weight,
    words,
)

pytestmark = [
    pytest.mark.filterwarnings("error:from_pretrained"),
    pytest.mark.usefixtures("_one_thread"),
]

FORMATS = ["gptq", "gptq_v2", "awq", "compressed-tensors"]


def load(checkpoint, folder, *arguments, **options):
    model = nf.from_pretrained(checkpoint.write(folder), *arguments, **options)
    checkpoint.check(model)
    return model


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("format", ["gptq", "gptq_v2", "compressed-tensors"])
def test_every_zero_point_survives_load_pack_and_save(format, bits, device, tmp_path):
    checkpoint = Checkpoint.make(format, f"w{bits}a16-g32-zp")
    model = load(checkpoint, tmp_path / "in", device)
    # All three load as the same model, so each is saved in just one format.
    saved = {"gptq": "compressed-tensors", "gptq_v2": "awq" if bits == 4 else "gptq"}
    nf.save_pretrained(model, tmp_path / "out", format=saved.get(format, "gptq"))
    checkpoint.check(nf.from_pretrained(tmp_path / "out", device))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-g32", "w4a16-zp"])
def test_symmetric_and_per_channel_weights(format, scheme, tmp_path):
    load(Checkpoint.make(format, scheme), tmp_path)


@pytest.mark.parametrize("bits", [3, 4, 8])
@pytest.mark.parametrize(("stored", "claimed"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_symmetric_gptq_means_the_midpoint(bits, stored, claimed, tmp_path):
    checkpoint = Checkpoint.make(stored, f"w{bits}a16-g32")
    checkpoint.settings["checkpoint_format"] = claimed
    with pytest.warns(UserWarning, match=r"qzeros \(and 13 more\): .* says symmetric") as caught:
        load(checkpoint, tmp_path)
    assert len(caught) == 1


def test_zero_points_that_vary_outweigh_a_symmetric_config(tmp_path):
    checkpoint = Checkpoint.make("gptq", "w4a16-g32-zp")
    del checkpoint.settings["sym"]
    with pytest.warns(UserWarning, match="vary; using them as stored"):
        load(checkpoint, tmp_path)


@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
def test_act_order_with_zero_points_and_uneven_or_absent_groups(format, device, tmp_path):
    checkpoint = Checkpoint.make(format, "w4a16-g32-zp", act_order=True)
    uneven = (torch.rand(96) < 0.2).int() * 2  # Group 1 is empty.
    checkpoint.put(DOWN, format, replace(checkpoint.weights[DOWN], group_index=uneven))
    model = load(checkpoint, tmp_path / "in", device)
    # Each row of the identity picks one weight, rounded once.
    y = model.get_submodule(DOWN)(torch.eye(96, dtype=torch.float16, device=device))
    assert torch.equal(y.t().cpu(), checkpoint.weights[DOWN].dequantize(torch.float16))
    assert nf.save_pretrained(model, tmp_path / "out") == "gptq"
    checkpoint.check(nf.from_pretrained(tmp_path / "out", device))


@pytest.mark.parametrize("act_order", [False, True])
def test_g_idx_outweighs_desc_act(act_order, tmp_path):
    checkpoint = Checkpoint.make(act_order=act_order)
    checkpoint.settings["desc_act"] = not act_order
    load(checkpoint, tmp_path)


def test_the_first_dynamic_rule_wins(tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.settings["dynamic"] = {
        r"mlp": {"bits": 2},  # Matches nothing, since it is not at the start.
        r"-:model\.layers\.0\.mlp\.down": {},
        r"model\.layers\.1\.mlp\.up": {"bits": 8, "sym": True},
        r"+:.*mlp\.(up|down)": {"group_size": 64},
    }
    checkpoint.make_float(DOWN)
    checkpoint.put(UP, "gptq", random_weight("w8a16-g32", 96, 64))
    checkpoint.put("model.layers.0.mlp.up_proj", "gptq", random_weight("w4a16-g64-zp", 96, 64))
    checkpoint.put("model.layers.1.mlp.down_proj", "gptq", random_weight("w4a16-g64-zp", 64, 96))
    load(checkpoint, tmp_path)


def test_a_path_beats_an_expression_which_beats_a_class(tmp_path):
    checkpoint = Checkpoint.make("compressed-tensors")
    checkpoint.settings["config_groups"] = {
        "by path": {"targets": [UP], "weights": {"num_bits": 2, "group_size": 32}},
        "W8A16": ["re:.*up_proj"],
        **checkpoint.settings["config_groups"],
    }
    checkpoint.put(UP, "compressed-tensors", random_weight("w2a16-g32", 96, 64))
    other = UP.replace("1", "0")
    checkpoint.put(other, "compressed-tensors", random_weight("w8a16-g128", 96, 64))
    load(checkpoint, tmp_path)


def ten_a_word(fields):
    tens = torch.nn.functional.pad(fields, (0, -fields.shape[1] % 10)).reshape(-1, 10)
    return words(tens, 3).reshape(len(fields), -1)


@pytest.mark.parametrize(
    ("k", "scheme", "version", "is_old"),
    [
        (48, "w3a16", "0.17.1", True),
        (120, "w3a16", "0.9.4.20250410", True),
        (80, "w3a16", "0.18.0", False),
        (80, "w3a16-zp", None, True),  # The shape of the zero points settles it.
    ],
)
def test_3_bit_layouts_of_the_same_shape(k, scheme, version, is_old, tmp_path):
    checkpoint = Checkpoint.make("compressed-tensors", scheme, intermediate_size=k)
    checkpoint.settings["version"] = version
    for path, q in checkpoint.weights.items() if is_old else ():
        checkpoint.tensors[f"{path}.weight_packed"] = ten_a_word(q.codes)
        if q.zero_points is not None:
            checkpoint.tensors[f"{path}.weight_zero_point"] = ten_a_word(q.zero_points.t()).t()
    nf.save_pretrained(load(checkpoint, tmp_path / "in"), tmp_path / "out")
    checkpoint.check(nf.from_pretrained(tmp_path / "out"))


def test_a_side_file_supplies_what_the_config_leaves_out(tmp_path):
    checkpoint = Checkpoint.make("gptq_v2")
    side = checkpoint.settings | {"quant_method": "GPTQ", "damp_percent": 0.1}
    (tmp_path / "quantize_config.json").write_text(json.dumps(side))
    del checkpoint.settings["checkpoint_format"]
    checkpoint.settings["damp_percent"] = 0.01  # Decoding does not depend on it.
    load(checkpoint, tmp_path)


def test_older_compressed_tensors_layouts(tmp_path):
    checkpoint = Checkpoint.make("compressed-tensors", "w3a16-g32-zp")
    q = checkpoint.weights[DOWN]
    checkpoint.tensors[f"{DOWN}.weight_packed"] = ten_a_word(q.codes)
    checkpoint.tensors[f"{DOWN}.weight_zero_point"] = q.zero_points.to(torch.int8) - 4
    checkpoint.tensors[f"{DOWN}.weight_g_idx"] = torch.full((96,), -1, dtype=torch.int32)
    del checkpoint.settings["quant_method"]
    checkpoint.config["compression_config"] = checkpoint.config.pop("quantization_config")
    load(checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"wbits": 4, "q_group_size": 32, "sym": False}),
        ("gptq", "quantize_config.json", {"bits": 4.0, "group_size": 32, "sym": False, "x": []}),
        (
            "gptq_v2",
            None,
            {"method": "GPTQ", "format": "GPTQ_V2", "w_bit": 4, "group_size": 32, "sym": False},
        ),
        (
            "awq",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
        ),
        ("awq", None, {"quant_method": "AWQ", "group_size": 32, "modules_to_not_convert": None}),
    ],
)
def test_older_spellings_and_places(format, file, settings, tmp_path):
    checkpoint = Checkpoint.make(format)
    checkpoint.config["quantization_config"] = None if file else settings
    checkpoint.config["torch_dtype"] = checkpoint.config.pop("dtype")
    checkpoint.config["architectures"] = ["LLaMAForCausalLM"]
    if file:
        (tmp_path / file).write_text(json.dumps(settings))
    assert load(checkpoint, tmp_path).dtype == torch.float16


def test_what_autogptq_wrote(tmp_path):
    checkpoint = Checkpoint.make()
    for path, weight in checkpoint.weights.items():
        del checkpoint.tensors[f"{path}.g_idx"]
        checkpoint.tensors[f"{path}.bias"] = torch.zeros(weight.shape[0]).half()
    checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    checkpoint.write(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    checkpoint.check(nf.from_pretrained(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(encoding, tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.config["note"] = "naïve"
    checkpoint.write(tmp_path, shards=2)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 3}')
    for path in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
    model = nf.from_pretrained(str(tmp_path))
    checkpoint.check(model)
    assert (model.config.note, model.generation_config.max_new_tokens) == ("naïve", 3)


@pytest.mark.parametrize("format", FORMATS)
def test_shards_biases_tied_heads_and_forgotten_float_layers(format, tmp_path):
    checkpoint = Checkpoint.make(format, tie_word_embeddings=True, mlp_bias=True)
    del checkpoint.tensors["lm_head.weight"]
    checkpoint.tensors[f"{DOWN}.bias"] = torch.randn(64).half()
    checkpoint.make_float(UP)
    model = nf.from_pretrained(checkpoint.write(tmp_path, shards=3))
    checkpoint.check(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(model.get_submodule(UP)) is torch.nn.Linear


def test_a_quantised_head_is_not_tied(tmp_path):
    checkpoint = Checkpoint.make(tie_word_embeddings=True)
    checkpoint.put("lm_head", "gptq", random_weight("w4a16-g32-zp", 64, 64))
    model = load(checkpoint, tmp_path)
    model.tie_weights()
    checkpoint.check(model)


def test_scales_that_go_unused_are_warned_of(tmp_path):
    checkpoint = Checkpoint.make("compressed-tensors")
    dense = {"targets": [UP], "format": "dense", "weights": {"strategy": "channel"}}
    checkpoint.settings["config_groups"]["group_1"] = dense
    checkpoint.make_float(UP)
    checkpoint.tensors[f"{UP}.weight_scale"] = torch.ones(96, 1)
    checkpoint.tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    with pytest.warns(UserWarning, match=r"\(and 1 more\) is a scale .* kept for saving"):
        load(checkpoint, tmp_path)


def test_layers_that_transformers_renames(tmp_path):
    """Llava's files hold language_model.model.*, and its modules are model.language_model.*."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 64, **sizes},
        vision_config={"model_type": "clip_vision_model", "image_size": 28, **sizes},
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "float")
    model = nf.from_pretrained(tmp_path / "float", scheme="w4a16-g32")
    nf.save_pretrained(model, tmp_path / "packed", format="gptq")
    paths = [layer.path for layer in describe(tmp_path / "packed").layers if layer.scheme]
    assert "language_model.model.layers.0.mlp.up_proj" in paths

    values = json.loads((tmp_path / "packed/config.json").read_text())
    values["text_config"]["quantization_config"] = values.pop("quantization_config")
    (tmp_path / "packed/config.json").write_text(json.dumps(values))
    assert quantized_layers(nf.from_pretrained(tmp_path / "packed")) == quantized_layers(model)


@pytest.mark.parametrize("scheme", ["w4a16-g32-zp", "wfp8a16-b32x32", "nvfp4"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantising_while_loading_equals_quantising_afterwards(family, scheme, device, tmp_path):
    model = float_model(model_type=family, architectures=None, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    loaded = nf.from_pretrained(tmp_path, device, scheme=scheme)
    nf.quantize_(model.to(device), scheme)
    assert quantized_layers(loaded) == quantized_layers(model)
    assert torch.equal(logits(loaded), logits(model))


def test_a_float_checkpoint_loads_as_in_transformers(tmp_path):
    model = float_model()
    model.save_pretrained(tmp_path / "in")
    loaded = nf.from_pretrained(tmp_path / "in")
    assert torch.equal(logits(loaded), logits(model))
    loaded.float().save_pretrained(tmp_path / "out")


def test_generate_and_pipeline(device, dtype, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    checkpoint = Checkpoint.make(eos_token_id=None)
    words_only = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words_only.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words_only)
    nf.save_pretrained(load(checkpoint, tmp_path / "in"), tmp_path / "out", tokenizer=tokenizer)
    model = nf.from_pretrained(tmp_path / "out", device, dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    assert (type(model), model.dtype, model.training) == (
        transformers.LlamaForCausalLM,
        dtype,
        False,
    )

    tokens = model.generate(TOKENS.to(device), max_new_tokens=4, do_sample=False)
    assert tokens.shape == (1, 10)
    assert tokens[0, 6] == logits(model)[0, -1].argmax()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    prompt = tokenizer.decode(TOKENS[0])
    [result] = pipeline(prompt, max_new_tokens=4, do_sample=False, return_tensors=True)
    assert result["generated_token_ids"] == tokens[0].tolist()


def test_device_maps(device, tmp_path, monkeypatch):
    checkpoint = Checkpoint.make()
    whole = logits(load(checkpoint, tmp_path / "in", device))
    # The float weights would not fit, and so would be sent to the disk.
    room = describe(tmp_path / "in", "cpu").nbytes + 60_000
    assert room < sum(2 * q.codes.numel() for q in checkpoint.weights.values()) + 16_384
    limits = {0: "1GiB"} if device == "cuda" else {"cpu": room}
    automatic = load(checkpoint, tmp_path / "in", device_map="auto", max_memory=limits)
    assert torch.equal(logits(automatic), whole)

    other = device
    if device == "cpu":
        other = "cpu:0"  # Passes for a second device, so long as Accelerate moves nothing to it.
        monkeypatch.setattr("accelerate.utils.modeling.check_device_same", lambda a, b: True)
    rest = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    device_map = dict.fromkeys(rest, other) | {"model.layers.1": "cpu"}
    split = load(checkpoint, tmp_path / "in", device_map=device_map)
    assert hasattr(split.model.layers[1], "_hf_hook")
    assert split.get_submodule(DOWN).weight.device.type == device
    assert split.get_submodule(UP).weight.device.type == "cpu"
    exact = logits(load(checkpoint, tmp_path / "in", "cpu", torch.float32))
    assert (logits(split) - exact).abs().max() <= 2 * (whole - exact).abs().max()
    assert split.generate(TOKENS.to(device), max_new_tokens=2, min_new_tokens=2).shape == (1, 8)
    nf.save_pretrained(split, tmp_path / "out")
    checkpoint.check(nf.from_pretrained(tmp_path / "out"))


def test_the_description_is_what_loads(device, tmp_path):
    checkpoint = Checkpoint.make(act_order=True, tie_word_embeddings=True)
    del checkpoint.tensors["lm_head.weight"]
    checkpoint.make_float(UP)
    model = load(checkpoint, tmp_path, device)
    description = describe(tmp_path, device)
    assert (description.method, description.problems) == ("gptq", [])
    assert description.nbytes == sum(parameter.nbytes for parameter in model.parameters())
    layers = {layer.path: layer for layer in description.layers}
    assert len(layers) == 15
    down, up = layers[DOWN], layers[UP]
    assert (down.format, down.scheme, down.shape) == ("gptq", "w4a16-g32-zp", (64, 96))
    assert (down.act_order, up.act_order, up.format, up.scheme) == (True, False, "float", None)


def test_the_description_lists_every_fault(tmp_path):
    checkpoint = Checkpoint.make()
    del checkpoint.tensors[f"{UP}.qzeros"], checkpoint.tensors["model.norm.weight"]
    checkpoint.put_tensors(DOWN, gptq_tensors(random_weight("w8a16-g32", 64, 96), 1))
    description = describe(checkpoint.write(tmp_path), "cuda")
    assert [layer.path for layer in description.layers if layer.problem] == [DOWN, UP]
    assert len(description.problems) == 3


def test_code_in_a_checkpoint_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", tmp_path / "cache")
    monkeypatch.syspath_prepend(tmp_path / "cache")
    checkpoint = Checkpoint.make()
    checkpoint.config["attn_implementation"] = "./kernels"
    checkpoint.config["_attn_implementation_internal"] = "./kernels"
    checkpoint.config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    folder, trace = tmp_path / "model", tmp_path / "ran"
    folder.mkdir()
    (folder / "own.py").write_text(f"""
import transformers
open({str(trace)!r}, "w").close()
class Config(transformers.LlamaConfig):
    model_type = "own"
class Own(transformers.LlamaForCausalLM):
    config_class = Config
""")
    assert load(checkpoint, folder).config._attn_implementation == "sdpa"
    checkpoint.config["model_type"] = "own"
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        load(checkpoint, folder)
    assert not trace.exists()

    del checkpoint.config["attn_implementation"], checkpoint.config["_attn_implementation_internal"]
    model = load(checkpoint, folder, trust_remote_code=True)
    assert (type(model).__name__, trace.exists()) == ("Own", True)
    nf.save_pretrained(model, tmp_path / "out")
    shutil.rmtree(folder)
    checkpoint.check(nf.from_pretrained(tmp_path / "out", trust_remote_code=True))


def test_a_hub_name_loads_from_the_cache_when_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    commit, repository = "1" * 40, tmp_path / "models--someone--model"
    for folder in ["refs", "snapshots"]:
        (repository / folder).mkdir(parents=True)
    (repository / "refs/4bit").write_text(commit)
    checkpoint = Checkpoint.make()
    settings = checkpoint.config.pop("quantization_config")
    snapshot = checkpoint.write(repository / "snapshots" / commit, shards=2)
    (snapshot / "quantize_config.json").write_text(json.dumps(settings))
    checkpoint.check(nf.from_pretrained("someone/model", revision="4bit"))
    with pytest.raises(ValueError, match=r"'someone/model', whose config\.json could not be"):
        nf.from_pretrained("someone/model")


@pytest.mark.parametrize("failure", [OfflineModeIsEnabled("offline"), HTTPError("no route")])
def test_cached_weights_of_any_name_load_without_the_hub(failure, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.list_repo_files", Mock(side_effect=failure))
    snapshot = tmp_path / "models--someone--model/snapshots" / ("1" * 40)
    snapshot.mkdir(parents=True)
    checkpoint = Checkpoint.make()
    weights = snapshot / "gptq_model-4bit-32g.safetensors"
    (checkpoint.write(snapshot) / "model.safetensors").rename(weights)
    checkpoint.check(nf.from_pretrained("someone/model", revision=snapshot.name))
    weights.unlink()
    with pytest.raises(ValueError, match=rf"reached \({failure}\), and the file is not cached"):
        nf.from_pretrained("someone/model", revision=snapshot.name)


def test_shards_need_no_index_and_a_missing_one_is_named(tmp_path):
    checkpoint = Checkpoint.make()
    (checkpoint.write(tmp_path, shards=3) / "model.safetensors.index.json").unlink()
    checkpoint.check(nf.from_pretrained(tmp_path))
    for name in ["model-00003-of-00003.safetensors", "model-00001-of-00003.safetensors"]:
        (tmp_path / name).unlink()
        with pytest.raises(ValueError, match=f"{name}: the file is missing"):
            nf.from_pretrained(tmp_path)


def test_loading_shows_progress(tmp_path, capfd):
    transformers.logging.enable_progress_bar()
    load(Checkpoint.make(), tmp_path)
    assert "21/21" in capfd.readouterr().err
