"""Transformers' own loaders read a saved folder as the same model, or raise."""

import json

import pytest
import torch
import transformers

import needlefish as nf
from expert_files import float_model, packed_weights

pytestmark = pytest.mark.usefixtures("_one_thread")

_BLOCK_FP8 = "wfp8afp8-b128x128-ag128"
_FIRST_EXPERTS = "0.mlp.experts"


def converted(model_type, steps, **changes):
    """Each step is a scheme, and the end of the paths that it is for."""
    model = float_model(model_type, dtype="bfloat16", **changes)
    for scheme, end in steps:
        nf.quantize_(model, scheme, end and (lambda path, _, end=end: path.endswith(end)))
    return model


def values_of(model):
    """QQQ keeps the values, but not the type of the scales."""
    return {
        key: [each.dequantize().tolist() for each in (held if isinstance(held, list) else [held])]
        for key, held in packed_weights(model).items()
    }


def distance(theirs, ours, **inputs):
    inputs = {"input_ids": torch.arange(2, 18)[None]} | inputs
    with torch.no_grad():
        found, expected = (model(**inputs).logits.float() for model in (theirs, ours))
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("model_type", "steps", "format", "changes", "reason"),
    [
        ("gpt2", [("w8a16", None)], None, {}, "Conv1D"),
        ("llama", [("wfp8afp8-t", None)], "fp8", {}, "weight_scale"),
        ("llama", [(_BLOCK_FP8, None)], None, {"intermediate_size": 192}, "do not divide"),
        ("llama", [("w4a8", "q_proj")], "qqq", {}, "QQQ"),
        ("gpt_oss", [("w4a16-g32", None)], None, {}, "skip the quantised experts"),
        ("llama4_text", [("wfp8a16", "q_proj")], None, {"num_local_experts": 2}, "fused ones"),
        ("qwen3_moe", [("nvfp4", None)], None, {}, "global scales"),
        ("qwen3_moe", [("mxfp4", "experts")], "mxfp4", {}, "gpt-oss's"),
        ("mixtral", [("w4a16", "q_proj")], None, {}, "float experts"),
        ("mixtral", [("wfp8a16", _FIRST_EXPERTS), ("w4a16", None)], None, {}, "one scheme"),
    ],
)
def test_what_it_would_misread_raises(model_type, steps, format, changes, reason, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = converted(model_type, steps, **changes)
    nf.save_pretrained(model, tmp_path, format=format)
    with pytest.raises(ValueError, match=rf"use needlefish\.from_pretrained.*{reason}"):
        type(model).from_pretrained(tmp_path)
    assert values_of(nf.from_pretrained(tmp_path)) == values_of(model)


def test_the_package_itself_refuses_pruned_activations(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = converted("llama", [("wfp8afp8-a2of4-relu2", None)], hidden_act="relu2")
    nf.save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match="layers prune their activations"):
        type(model).from_pretrained(tmp_path)
    assert packed_weights(nf.from_pretrained(tmp_path)) == packed_weights(model)


@pytest.mark.parametrize(
    ("model_type", "steps", "format", "reason"),
    [
        ("llama", [("w4a16-g32", None)], "gptq", None),
        ("llama", [("w4a16-g32", "q_proj")], "awq", None),
        ("llama", [("w4a16-g32", "q_proj")], "gptq", "float layers"),
        ("llama", [("w8a16", "q_proj"), ("w4a16", None)], "gptq", "dynamic rules"),
        ("llama", [("w4a16", ("_proj", "lm_head"))], "gptq", "outside the decoder's blocks"),
        ("mixtral", [("w4a16-g32", None)], "awq", "experts"),
    ],
)
def test_gptq_and_awq_are_barred_only_where_needed(model_type, steps, format, reason, tmp_path):
    """It needs packages for these that the tests do not install, so only the config is read."""
    nf.save_pretrained(converted(model_type, steps), tmp_path, format=format)
    bar = json.loads((tmp_path / "config.json").read_text()).get("transformers_weights")
    assert bar is None if reason is None else reason in bar


@pytest.mark.parametrize(
    ("model_type", "steps", "format"),
    [
        ("llama", [(_BLOCK_FP8, None)], "fp8"),
        ("arcee", [("wfp8afp8-2of4-relu2", None)], None),
        ("qwen3_moe", [("w8a16", "q_proj"), ("w4a16-g32", None)], None),
        ("mixtral", [("wfp8a16", _FIRST_EXPERTS)], None),
        ("gpt_oss", [("w4a16-g32", "q_proj")], None),
    ],
)
def test_it_reads_the_rest_as_the_same_model(model_type, steps, format, tmp_path):
    pytest.importorskip("compressed_tensors")
    # With every expert chosen, rounding cannot tip a router.
    model = converted(model_type, steps, num_experts_per_tok=4, initializer_range=0.05)
    nf.save_pretrained(model, tmp_path, format=format)
    theirs, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    # FP8 activations have three bits of mantissa, and bfloat16 ones seven.
    assert distance(theirs, model) < (2**-3 if "afp8" in steps[0][0] else 2**-5)


@pytest.mark.parametrize("name", ["gemma3", "llava"])
def test_it_runs_a_float32_model_with_a_vision_tower(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        name,
        text_config=sizes | {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 64},
        vision_config=sizes | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=63,
        vision_feature_layer=-1,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.model.multi_modal_projector.parameters():
        parameter.data.normal_(std=0.1)  # Gemma's starts as zeros, which would hide the tower.
    nf.save_pretrained(nf.quantize_(model, "w4a16-g32-zp"), tmp_path)
    inputs = {"input_ids": torch.tensor([[2, 63, 63, 63, 63, 5]])}
    inputs["pixel_values"] = torch.randn(1, 3, 8, 8)
    assert distance(type(model).from_pretrained(tmp_path), model, **inputs) < 1e-5
    assert packed_weights(nf.from_pretrained(tmp_path)) == packed_weights(model)
