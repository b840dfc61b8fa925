"""Tensors, settings and files that the model does not use pass through loading and saving."""

import json
import pickle
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import needlefish as nf
from checkpoint_files import (
    DOWN,
    UP,
    Checkpoint,
    describe,
    layer_tensors,
    logits,
    quantized_layers,
    random_weight,
)
from command_line import run
from expert_files import Mixture, float_model, fp8_layer

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:(from_pretrained|save_pretrained)"),
]

CT = "compressed-tensors"
DRAFT = "model.layers.2"
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
NOT_APPLIED = "is not applied, and is kept for saving"


def opened(folder):
    config = json.loads((folder / "config.json").read_text())
    return Checkpoint(config, load_file(folder / "model.safetensors"), {})


def saved_again(source, folder, format=None):
    nf.save_pretrained(nf.from_pretrained(source), folder, format=format)
    return opened(folder)


def assert_holds(checkpoint, tensors):
    assert tensors
    for name, tensor in tensors.items():
        found = checkpoint.tensors[name]
        assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found.double(), tensor.double()), name


def add_draft(checkpoint, path=DRAFT):
    """A copy of the last layer, and a projection of its own. Returns their tensors."""
    draft = {
        name.replace("model.layers.1", path): tensor
        for name, tensor in checkpoint.tensors.items()
        if name.startswith("model.layers.1.")
    }
    draft[f"{path}.eh_proj.weight"] = torch.randn(64, 128)
    checkpoint.tensors |= draft
    checkpoint.config["num_nextn_predict_layers"] = 1
    return draft


@pytest.mark.parametrize("path", [DRAFT, "mtp.layers.0"])
def test_the_command_passes_on_a_float_draft_layer_and_a_processor(path, tmp_path):
    float_model("qwen3_moe").save_pretrained(tmp_path / "in")
    checkpoint = opened(tmp_path / "in")
    draft = add_draft(checkpoint, path)
    (checkpoint.write(tmp_path / "in") / "preprocessor_config.json").write_text('{"size": 7}')
    run("quantize", tmp_path / "in", tmp_path / "out", "--scheme", "w8a16")
    saved = opened(tmp_path / "out")
    assert_holds(saved, draft)
    assert saved.config["num_nextn_predict_layers"] == 1
    assert (tmp_path / "out/preprocessor_config.json").read_text() == '{"size": 7}'

    ignored = saved.settings["ignore"]
    assert {f"{path}.eh_proj", f"{path}.self_attn.q_proj"} <= {*ignored}
    patterns = [each.removeprefix("re:") for each in ignored if each.startswith("re:")]
    assert any(re.match(each, f"{path}.mlp.experts.3.up_proj") for each in patterns)
    assert not any(re.match(each, "model.layers.1.mlp.experts.3.up_proj") for each in patterns)


@pytest.mark.parametrize(
    ("stored", "scheme", "written"),
    [
        ("gptq", "w3a16-g32", CT),
        ("awq", "w4a16-g32-zp", "gptq_v2"),
        (CT, "w4a16-g32-zp", "awq"),
    ],
)
def test_a_quantised_draft_layer_takes_the_new_format(stored, scheme, written, tmp_path):
    checkpoint = Checkpoint.make(stored, scheme)
    add_draft(checkpoint)
    weight = random_weight(scheme, 64, 128)
    checkpoint.put_tensors(f"{DRAFT}.eh_proj", layer_tensors(stored, weight))
    model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    checkpoint.check(model)

    shutil.rmtree(tmp_path / "in")
    model = pickle.loads(pickle.dumps(model))
    nf.save_pretrained(model, tmp_path / "out", format=written.removesuffix("_v2"))
    saved = opened(tmp_path / "out")
    for path, each in {"eh_proj": weight, "mlp.up_proj": checkpoint.weights[UP]}.items():
        tensors = {f"{DRAFT}.{path}.{s}": t for s, t in layer_tensors(written, each).items()}
        assert {name for name in saved.tensors if f"{DRAFT}.{path}." in name} == tensors.keys()
        assert_holds(saved, tensors)


def test_fp8_draft_experts_and_the_scale_format_come_back_from_another_format(tmp_path):
    def make_layer(n, k, _):
        codes, scales, values = fp8_layer(n, k, (128, 128))
        return {"weight": codes, "weight_scale_inv": scales}, values

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32}
    checkpoint = Mixture.per_expert("qwen3_moe", settings, make_layer, **sizes)
    add_draft(checkpoint)
    with pytest.warns(UserWarning, match="scale_fmt"):
        between = saved_again(checkpoint.write(tmp_path / "in"), tmp_path / "between")
    assert f"{DRAFT}.mlp.experts.3.up_proj.weight_scale" in between.tensors
    saved = saved_again(tmp_path / "between", tmp_path / "out", "fp8")
    assert_holds(saved, checkpoint.tensors)
    assert settings.items() <= saved.settings.items()


def test_codes_that_cannot_be_decoded_keep_their_format(tmp_path):
    checkpoint = Checkpoint.make()
    odd = {"mtp.fc.qweight": torch.ones(3, 5, dtype=torch.int32)}
    checkpoint.tensors |= odd
    saved = saved_again(checkpoint.write(tmp_path / "in"), tmp_path / "out")
    assert saved.settings["quant_method"] == "gptq"
    assert_holds(saved, odd)
    with pytest.raises(ValueError, match=r"mtp\.fc\.qweight: .*only gptq can hold it, got awq"):
        saved_again(tmp_path / "in", tmp_path / "awq", "awq")


@pytest.mark.parametrize("format", [CT, "gptq"])
@pytest.mark.parametrize("suffix", ["_scale", "_proj.output_scale"])
def test_cache_scales_and_unknown_settings(suffix, format, tmp_path):
    checkpoint = Checkpoint.make(CT, "w4a16-g32")
    checkpoint.make_float("model.layers.0.self_attn.v_proj")
    paths = [f"model.layers.{number}.self_attn.{name}" for number in (0, 1) for name in "kv"]
    scales = {path + suffix: torch.rand(1) for path in paths}
    others = {"kv_cache_scheme": FP8_CACHE, "recipe": {"samples": 512}}
    checkpoint.tensors |= scales
    checkpoint.settings.update(others)
    with pytest.warns(UserWarning, match=f"attention cache.*{NOT_APPLIED}"):
        saved = saved_again(checkpoint.write(tmp_path / "in"), tmp_path / "out", format)
    assert_holds(saved, scales)
    assert others.items() <= saved.settings.items()
    with pytest.warns(UserWarning, match=NOT_APPLIED):
        assert quantized_layers(nf.from_pretrained(tmp_path / "out")) == checkpoint.weights
    if format == CT:  # Transformers knows only the later names.
        assert ("transformers_weights" in saved.config) == (suffix != "_scale")


def test_a_group_for_attention_comes_back_from_another_format(tmp_path):
    checkpoint = Checkpoint.make(CT, "w4a16-g32")
    group = {"targets": ["LlamaAttention"], "input_activations": FP8_CACHE}
    checkpoint.settings["config_groups"]["attention"] = group
    saved_again(checkpoint.write(tmp_path / "in"), tmp_path / "between", "gptq")
    saved = saved_again(tmp_path / "between", tmp_path / "out")
    assert group in saved.settings["config_groups"].values()


def test_settings_that_describe_the_old_tensors_are_replaced(tmp_path):
    checkpoint = Checkpoint.make("gptq", "w4a16-g32")
    checkpoint.settings["modules_in_block_to_quantize"] = [["mlp.up_proj"]]
    side_file = checkpoint.write(tmp_path / "in") / "quantize_config.json"
    side_file.write_text(json.dumps({"w_bit": 4, "damp_percent": 0.01}))
    model = nf.from_pretrained(tmp_path / "in")
    nf.save_pretrained(model, tmp_path / "out", format="awq")
    del vars(model)["_kept"]
    nf.save_pretrained(model, tmp_path / "bare", format="awq")
    expected = opened(tmp_path / "bare").settings | {"damp_percent": 0.01}
    assert opened(tmp_path / "out").settings == expected


def test_unapplied_activations_are_kept_in_a_format_that_has_no_words_for_them(tmp_path):
    checkpoint = Mixture.integers("qwen3_moe", CT, "w4a16-g32")
    inputs = {"num_bits": 6, "strategy": "tensor"}
    checkpoint.settings["config_groups"]["group_0"]["input_activations"] = inputs
    paths = [name.removesuffix(".weight_packed") for name in checkpoint.tensors if "packed" in name]
    scales = {f"{path}.input_scale": torch.rand(1) for path in paths}
    checkpoint.tensors |= scales
    with pytest.warns(UserWarning, match="they stay float"):
        saved_again(checkpoint.write(tmp_path / "in"), tmp_path / "between", "gptq")
    with pytest.warns(UserWarning, match=NOT_APPLIED):
        saved = saved_again(tmp_path / "between", tmp_path / "out", "awq")
    assert_holds(saved, scales)
    activations = saved.settings["needlefish_unapplied"]["activations"]
    assert activations["model.layers.1.mlp.experts.*.up_proj"] == {"input_activations": inputs}


def test_scales_beside_a_float_weight_are_kept_until_it_is_quantised(tmp_path):
    checkpoint = Checkpoint.make(CT, "w4a16-g32")
    checkpoint.settings["format"] = "dense"
    for path in list(checkpoint.weights):
        checkpoint.make_float(path)
    scales = {f"{DOWN}.weight_scale": torch.rand(64, 3)}
    checkpoint.tensors |= scales | {f"{UP}.weight_scale": torch.rand(96, 2)}
    checkpoint.tensors[f"{UP}.weight_zero_point"] = torch.ones(96, 2, dtype=torch.int8)
    with pytest.warns(UserWarning, match=NOT_APPLIED):
        model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    nf.save_pretrained(nf.quantize_(model, "w8a16", lambda path, _: path == UP), tmp_path / "out")
    saved = opened(tmp_path / "out")
    assert_holds(saved, scales)
    assert f"{UP}.weight_zero_point" not in saved.tensors
    with pytest.warns(UserWarning, match=NOT_APPLIED):
        assert torch.equal(logits(nf.from_pretrained(tmp_path / "out")), logits(model))


def test_generation_settings_of_an_older_config(tmp_path):
    checkpoint = Checkpoint.make()
    settings = {"do_sample": True, "temperature": 0.5, "max_length": 33}
    checkpoint.config |= settings
    saved_again(checkpoint.write(tmp_path / "in"), tmp_path / "out")
    saved = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert settings.items() <= saved.items()


def test_an_unknown_tensor_is_named_and_kept(tmp_path):
    checkpoint = Checkpoint.make()
    unknown = {"value_head.summary.weight": torch.rand(1, 64)}
    checkpoint.tensors |= unknown
    with pytest.warns(UserWarning, match=r"value_head\.summary\.weight is no part of the model"):
        assert_holds(saved_again(checkpoint.write(tmp_path / "in"), tmp_path / "out"), unknown)


@pytest.mark.parametrize("drafts", ["none", "only counted", "only stored", "counted and stored"])
def test_layers_that_the_config_does_not_count_are_refused(drafts, tmp_path):
    float_model("llama").save_pretrained(tmp_path)
    checkpoint = opened(tmp_path)
    if "stored" in drafts:
        add_draft(checkpoint)
    checkpoint.config["num_nextn_predict_layers"] = int("counted" in drafts)
    checkpoint.config["num_hidden_layers"] = 2 if drafts == "only stored" else 1
    cause = rf"layers\.{checkpoint.config['num_hidden_layers']}\..*the config counts fewer layers"
    with pytest.raises(ValueError, match=cause):
        nf.from_pretrained(checkpoint.write(tmp_path))
    assert re.search(cause, describe(tmp_path, scheme="w8a16").problems[0])
