"""Transformers' usual arguments and entry points, and the choice of layers by pattern."""

import pickle

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import needlefish as nf
from checkpoint_files import DOWN, UP, Checkpoint, float_model, logits, quantized_layers
from tiny_models import tiny_model

pytestmark = [pytest.mark.usefixtures("_one_thread"), pytest.mark.filterwarnings("error:from_pre")]

SCHEME = "w4a16-g32"


@pytest.fixture
def folder(tmp_path):
    float_model().save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def schemes(model):
    return {
        key.removesuffix(".weight"): weight.scheme
        for key, weight in model.named_parameters()
        if isinstance(weight, nf.PackedWeight)
    }


def test_the_usual_arguments_take_effect(folder):
    model = nf.from_pretrained(
        folder.parent,
        subfolder=folder.name,
        scheme=SCHEME,
        dtype="bfloat16",
        attn_implementation="eager",
        rms_norm_eps=0.5,
        low_cpu_mem_usage=False,
        ignore_mismatched_sizes=False,
        generation_config=transformers.GenerationConfig(max_new_tokens=3),
    )
    assert model.generation_config.max_new_tokens == 3
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model.model.norm.variance_epsilon == 0.5
    assert nf.from_pretrained(folder, dtype="auto").dtype == torch.float16
    assert nf.from_pretrained(folder, torch_dtype=torch.float32).dtype == torch.float32
    with pytest.raises(TypeError, match="'rms_norm_ups' is neither an argument nor a setting"):
        nf.from_pretrained(folder, rms_norm_ups=0.5)
    with pytest.raises(ValueError, match="use_safetensors=False is not supported"):
        nf.from_pretrained(folder, use_safetensors=False)
    with pytest.raises(ValueError, match=r"dtype must be .*got 'int8'"):
        nf.from_pretrained(folder, dtype="int8")


def test_a_subfolder_of_a_repository_loads_from_another_cache(tmp_path):
    checkpoint, home, commit = Checkpoint.make(), tmp_path / "models--owner--name", "a" * 40
    (home / "snapshots" / commit).mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    inner = checkpoint.write(home / "snapshots" / commit / "inner", shards=2)
    options = {"cache_dir": tmp_path, "local_files_only": True, "token": False}
    checkpoint.check(nf.from_pretrained("owner/name", subfolder="inner", **options))
    next(inner.glob("model-00002*")).unlink()
    with pytest.raises(ValueError, match=r"inner/model-00002.*local_files_only is set"):
        nf.from_pretrained("owner/name", subfolder="inner", **options)


def test_patterns_leave_layers_alone_or_give_them_another_scheme(folder, tmp_path):
    by_layer = {"layers.0.*.down_proj": "w8a16", "mlp": "w3a16-g32", "lm_head": "wfp8a16"}
    ignore = ["self_attn", "gate_*", "layers.0.mlp.up_proj"]
    model = nf.from_pretrained(folder, scheme=SCHEME, ignore=ignore, layer_schemes=by_layer)
    other_down = DOWN.replace("0", "1")
    expected = {DOWN: "w8a16", UP: "w3a16-g32", other_down: "w3a16-g32", "lm_head": "wfp8a16"}
    assert schemes(model) == expected
    nf.save_pretrained(model, tmp_path / "out")
    assert quantized_layers(nf.from_pretrained(tmp_path / "out")) == quantized_layers(model)


def test_a_pattern_matches_whole_names_and_spares_heads_and_routers(tmp_path):
    tiny_model("qwen2_moe", tmp_path)
    by_layer = {"experts.down_proj": "w8a16", "*": SCHEME}
    with pytest.warns(UserWarning, match="the pattern 'proj' matches no layer"):
        model = nf.from_pretrained(
            tmp_path, ignore=["proj", "layers.1.mlp.experts.down_proj"], layer_schemes=by_layer
        )
    found = schemes(model)
    experts = {key: scheme for key, scheme in found.items() if ".experts." in key}
    path = "model.layers.0.mlp.experts"
    assert experts == {f"{path}.gate_up": SCHEME, f"{path}.down": "w8a16"}
    assert not [key for key in found if key.endswith(("gate", "lm_head"))]
    with pytest.raises(ValueError, match="ignore needs a scheme"):
        nf.from_pretrained(tmp_path, ignore=["lm_head"])


@pytest.mark.parametrize("kind", ["llava", "mistral3", "qwen2_audio"])
def test_towers_and_their_projectors_can_stay_float(kind, tmp_path):
    tiny_model(kind, tmp_path)
    everything = schemes(nf.from_pretrained(tmp_path, scheme=SCHEME))
    text = {key: scheme for key, scheme in everything.items() if "language_model" in key}
    assert schemes(nf.from_pretrained(tmp_path, scheme=SCHEME, quantize_towers=False)) == text
    assert 0 < len(text) < len(everything)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_an_fp8_checkpoint_is_requantised(kind, tmp_path):
    """Its values are exact in FP8, so the result must be that of the float model."""
    tiny_model(kind, tmp_path / "float")
    blocks = "wfp8afp8-b32x128-ag128"
    fp8 = nf.from_pretrained(tmp_path / "float", scheme=blocks)
    nf.save_pretrained(fp8, tmp_path / "fp8", format="fp8")
    model = nf.from_pretrained(tmp_path / "fp8", scheme=SCHEME)
    assert torch.equal(logits(model), logits(nf.from_pretrained(tmp_path / "float", scheme=SCHEME)))
    nf.save_pretrained(model, tmp_path / "out")
    assert torch.equal(logits(nf.from_pretrained(tmp_path / "out")), logits(model))
    partly = nf.from_pretrained(tmp_path / "fp8", scheme=SCHEME, ignore=["o_proj"])
    assert {scheme for key, scheme in schemes(partly).items() if "o_proj" in key} == {blocks}


def test_an_auto_class_takes_a_quantization_config(folder, tmp_path):
    config = pickle.loads(pickle.dumps(nf.QuantizationConfig(SCHEME, ignore=["q_proj"])))
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, attn_implementation="eager"
    )
    expected = nf.from_pretrained(folder, scheme=SCHEME, ignore=["q_proj"])
    assert quantized_layers(model) == quantized_layers(expected) != {}
    assert (model.dtype, model.config._attn_implementation) == (torch.float32, "eager")
    assert not quantized_layers(AutoModelForCausalLM.from_pretrained(folder))

    checkpoint = Checkpoint.make()
    stored = checkpoint.write(tmp_path / "gptq")
    for loader in (AutoModelForCausalLM, transformers.LlamaForCausalLM):
        checkpoint.check(
            loader.from_pretrained(stored, quantization_config=nf.QuantizationConfig())
        )
    with pytest.raises(ValueError, match="w9a16"):
        nf.QuantizationConfig("w9a16")


def test_a_class_for_another_task_gets_a_new_float_head_and_nothing_else_new(tmp_path):
    checkpoint = Checkpoint.make()
    options = {"quantization_config": nf.QuantizationConfig(), "num_labels": 3}
    load = AutoModelForSequenceClassification.from_pretrained
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        model = load(checkpoint.write(tmp_path), **options)
    assert "score.weight is not in the checkpoint" in str(caught[0].message)
    assert quantized_layers(model) == checkpoint.weights
    assert (model.score.weight.shape, model.score.weight.requires_grad) == ((3, 64), True)
    del checkpoint.tensors["model.norm.weight"]
    with pytest.raises(ValueError, match=r"model\.norm\.weight: is missing"):
        load(checkpoint.write(tmp_path), **options)
