"""A bad checkpoint raises an error that names the file, the tensor and the cause."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import needlefish as nf
from checkpoint_files import DOWN, UP, Checkpoint, float_model, random_weight

pytestmark = pytest.mark.usefixtures("_one_thread")

SUFFIXES = {
    "gptq": ["qweight", "qzeros", "scales", "g_idx"],
    "awq": ["qweight", "qzeros", "scales"],
    "compressed-tensors": [
        "weight_packed",
        "weight_scale",
        "weight_zero_point",
        "weight_g_idx",
        "weight_shape",
    ],
}
CT = "compressed-tensors"


def refused(folder, *parts, **options):
    pattern = "(?s:.*)".join(map(re.escape, ["from_pretrained: ", *parts]))
    with pytest.raises(ValueError, match=pattern):
        nf.from_pretrained(folder, **options)


def make(format):
    return Checkpoint.make(format, act_order=format != "awq")


@pytest.mark.parametrize("format", SUFFIXES)
def test_each_packed_tensor_missing_misshapen_or_mistyped(format, tmp_path):
    checkpoint = make(format)
    for name in (f"{UP}.{suffix}" for suffix in SUFFIXES[format]):
        good = checkpoint.tensors.pop(name)
        refused(checkpoint.write(tmp_path), f"model.safetensors: {name}: is missing")
        checkpoint.tensors[name] = good[:-1]
        refused(checkpoint.write(tmp_path), f"model.safetensors: {name}: ", str([*good.shape]))
        checkpoint.tensors[name] = good.to(torch.int16)
        refused(checkpoint.write(tmp_path), f"model.safetensors: {name}: ", "got I16")
        checkpoint.tensors[name] = good


@pytest.mark.parametrize(
    ("format", "suffix", "value", "cause"),
    [
        ("gptq", "g_idx", 2, "got 2"),
        ("gptq", "g_idx", -1, "got -1"),
        (CT, "weight_g_idx", -1, "got -1"),
        ("gptq", "scales", torch.nan, "finite"),
        (CT, "weight_scale", torch.inf, "finite"),
        (CT, "weight_shape", 63, "got [96, 63]"),
    ],
)
def test_values_out_of_range(format, suffix, value, cause, tmp_path):
    checkpoint = make(format)
    checkpoint.tensors[f"{UP}.{suffix}"][1] = value
    refused(checkpoint.write(tmp_path), f"model.safetensors: {UP}.{suffix}: ", cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{UP}.weight", torch.ones(96, 64), "no part of this gptq layer"),
        (f"{UP}.pre_quant_scale", torch.ones(64), "no part of this gptq layer"),
        (f"{UP}.input_quantizer._pre_quant_scale", torch.ones(64), f"of the linear layer {UP}"),
        (f"{UP}.lora_A.default.weight", torch.ones(4, 64), f"of the linear layer {UP}"),
        ("lm_head.lora_A.weight", torch.ones(4, 64), "no part of the linear layer lm_head"),
        (f"{UP}.bias", torch.ones(96), "not all zeros"),
        ("model.layers.2.mlp.up_proj.qweight", torch.ones(8, 96).int(), "no linear layer"),
        ("model.layers.0.mlp.act.scales", torch.ones(96), "no linear layer"),
        ("model.norm.weight", torch.ones(64).char(), "not the weight of a plain"),
        ("model.norm.weight", torch.ones(1), "[64], got [1]"),
        ("lm_head.weight", torch.ones(65, 64), "[64, 64], got [65, 64]"),
        ("norm.weight", torch.ones(64), "second copy"),
    ],
)
def test_tensors_that_do_not_belong(name, tensor, cause, tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.tensors[name] = tensor
    refused(checkpoint.write(tmp_path), f"model.safetensors: {name}: ", cause)


def test_an_embedding_of_codes_needs_its_scales(tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.tensors["model.embed_tokens.weight"] = torch.ones(64, 64).char()
    refused(checkpoint.write(tmp_path), "model.embed_tokens.scales: is missing")


@pytest.mark.parametrize("suffix", ["pre_quant_scale", "lora_A.weight"])
def test_unknown_tensors_in_a_float_layer(suffix, tmp_path):
    checkpoint = Checkpoint.make(CT)
    checkpoint.settings["format"] = "dense"
    for path in list(checkpoint.weights):
        checkpoint.make_float(path)
    checkpoint.tensors[f"{UP}.{suffix}"] = torch.ones(64)
    refused(checkpoint.write(tmp_path), f"{UP}.{suffix}: is no part of")
    checkpoint.config["quantization_config"] = None
    refused(checkpoint.write(tmp_path), f"{UP}.{suffix}: is no part of", scheme="w8a16")


@pytest.mark.parametrize("float_path", [None, UP, UP.removeprefix("model.")])
def test_a_second_copy_of_a_quantised_layer(float_path, tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.put(UP.removeprefix("model."), "gptq", random_weight("w4a16-g32-zp", 96, 64))
    if float_path:
        checkpoint.make_float(float_path)
    refused(checkpoint.write(tmp_path), "mlp.up_proj.", "is a second copy of ", "mlp.up_proj.")


@pytest.mark.parametrize(
    ("format", "file", "changes", "values"),
    [
        ("gptq", None, {"format": "gptq_v2"}, "'gptq' and 'gptq_v2'"),
        ("gptq", None, {"w_bit": 8}, "4 and 8"),
        ("gptq", None, {"method": "awq"}, "'gptq' and 'awq'"),
        ("gptq", "quantize_config.json", {"format": "gptq_v2"}, "'gptq' and 'gptq_v2'"),
        ("gptq", "quantize_config.json", {"sym": True}, "False and True"),
        ("awq", "quant_config.json", {"q_group_size": 64}, "32 and 64"),
    ],
)
def test_settings_that_disagree(format, file, changes, values, tmp_path):
    checkpoint = Checkpoint.make(format)
    if file:
        (tmp_path / file).write_text(json.dumps(changes))
    else:
        checkpoint.settings.update(changes)
    other = f"{file or 'quantization_config'}: {next(iter(changes))}"
    refused(checkpoint.write(tmp_path), "config.json: ", "must agree with", other, values)


@pytest.mark.parametrize("version", [None, "0.17.2a20260707", "unknown"])
def test_a_3_bit_layout_that_nothing_settles(version, tmp_path):
    checkpoint = Checkpoint.make(CT, "w3a16", intermediate_size=80)
    checkpoint.settings["version"] = version
    refused(checkpoint.write(tmp_path), f"{DOWN}.weight_packed: is ambiguous", repr(version))


@pytest.mark.parametrize("path", [UP, "model.norm", "lm_head"])
def test_a_missing_layer_is_never_left_random(path, tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.put_tensors(path, {})
    refused(checkpoint.write(tmp_path), f"model.safetensors: {path}.weight: is missing")


def test_fp8_codes_without_their_scale_or_with_a_nan(tmp_path):
    checkpoint = Checkpoint.make()
    for path in list(checkpoint.weights):
        checkpoint.make_float(path)
    codes = torch.full((96, 64), torch.nan).to(torch.float8_e4m3fn)
    checkpoint.put_tensors(UP, {"weight": codes})
    checkpoint.config["quantization_config"] = None
    refused(checkpoint.write(tmp_path), f"{UP}.weight: is quantised, but no config says how")
    checkpoint.config["quantization_config"] = {"quant_method": "fp8"}
    refused(checkpoint.write(tmp_path), f"{UP}.weight_scale: is missing")
    checkpoint.tensors[f"{UP}.weight_scale"] = torch.ones(())
    refused(checkpoint.write(tmp_path), f"{UP}.weight: ", "NaN")
    checkpoint.tensors[f"{UP}.weight"] = torch.ones(96, 64)
    refused(checkpoint.write(tmp_path), f"{UP}.weight: must be F8_E4M3, got F32")


def test_copied_or_missing_float_experts(tmp_path):
    float_model(model_type="mixtral", architectures=None, num_local_experts=2).save_pretrained(
        tmp_path
    )
    config = json.loads((tmp_path / "config.json").read_text())
    checkpoint = Checkpoint(config, load_file(tmp_path / "model.safetensors"), {})
    expert = "model.layers.0.block_sparse_moe.experts.1.w2"
    copy = f"{expert.removeprefix('model.')}.weight"
    checkpoint.tensors[copy] = checkpoint.tensors[f"{expert}.weight"]
    refused(checkpoint.write(tmp_path), f"is a second copy of {copy}")
    del checkpoint.tensors[copy]
    checkpoint.put_tensors(expert, {})
    refused(checkpoint.write(tmp_path), "experts.down_proj: ", "[2, 64, 96]", "[1, 64, 96]")
    refused(tmp_path, f"model.safetensors: {expert}: is missing", scheme="w4a16")


def group(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("format", "changes", "named"),
    [
        *[("gptq", {"quant_method": m}, m) for m in ["quark", "hqq"]],
        *[("gptq", {"checkpoint_format": f}, f) for f in ["marlin", "marlin_24", "bitblas"]],
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"pack_dtype": "int16"}, "int16"),
        ("gptq", {"bits": 5}, "bits must be 2, 3, 4 or 8, got 5"),
        ("gptq", {"group_size": 0}, "group_size must be"),
        ("gptq", {"sym": "false"}, "sym must be true or false, got 'false'"),
        ("gptq", {"dynamic": {"-:(": {}}}, "regular expression"),
        ("gptq", {"dynamic": {".*": {"format": "gptq_v2"}}}, "must be 'gptq', got 'gptq_v2'"),
        ("gptq", {"dynamic": [1]}, "dynamic: must be a JSON object"),
        ("awq", {"version": "GEMV"}, "GEMV"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"modules_to_not_convert": "mlp"}, "list of strings"),
        (CT, {"format": "marlin-12"}, "marlin-12"),
        (CT, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (CT, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (CT, {"config_groups": {"W5A5": ["Linear"]}}, "W5A5"),
        (CT, group(num_bits=7), "num_bits"),
        (CT, group(strategy="token"), "token"),
        (CT, group(strategy="group"), "group_size"),
        (CT, group(strategy="block", block_structure=[128]), "block_structure"),
    ],
)
def test_unknown_variants_are_refused_by_name(format, changes, named, tmp_path):
    checkpoint = Checkpoint.make(format)
    checkpoint.settings.update(changes)
    refused(checkpoint.write(tmp_path), "config.json: quantization_config", named)


@pytest.mark.parametrize(
    ("format", "changes", "cause"),
    [
        ("gptq", {"bits": 8}, "qweight: the config makes its shape"),
        ("gptq", {"group_size": 64}, "scales: the config makes its shape"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, "qweight: the config makes"),
        ("gptq", {"dynamic": {"-:.*down": {}}}, "a dynamic rule leaves it out"),
        ("awq", {"modules_to_not_convert": ["down"]}, "modules_to_not_convert names it"),
        (CT, {"ignore": ["re:.*down"]}, "no config group"),
        (CT, group(num_bits=4, group_size=32), "weight_zero_point: the config has no use for it"),
    ],
)
def test_configs_that_contradict_the_tensors(format, changes, cause, tmp_path):
    checkpoint = Checkpoint.make(format)
    checkpoint.settings.update(changes)
    refused(checkpoint.write(tmp_path), f"model.safetensors: {DOWN}", cause)


def test_damaged_and_missing_files(tmp_path):
    Checkpoint.make().write(tmp_path, shards=2)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-10])
    refused(tmp_path, f"{shard}: model.", "truncated within it")
    for damaged in [whole[:100], b"", b"version https://git-lfs.github.com/spec/v1\n"]:
        shard.write_bytes(damaged)
        refused(tmp_path, f"{shard}: is truncated, or is no safetensors file")
    shard.write_bytes((tmp_path / "model-00001-of-00002.safetensors").read_bytes())
    refused(tmp_path, "must be stored once")
    shard.unlink()
    refused(tmp_path, f"{shard}: the file is missing, and with it model.")

    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../model.safetensors"}}))
    refused(tmp_path, f"{index}: must name files within the checkpoint")
    config = tmp_path / "config.json"
    config.write_text(config.read_text()[:-5])
    refused(tmp_path, f"{config}: must be valid JSON")
    config.unlink()
    refused(tmp_path, f"{config}: the file is missing")
    refused(tmp_path / "absent", "must be a folder or a Hub name", "absent")


@pytest.mark.parametrize("trust_remote_code", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10**9},
        {"model_type": "gpt2", "n_layer": 10**9},
        {"model_type": "t5", "num_decoder_layers": 10**9},
        {"model_type": "bart", "encoder_layers": 10**9},
        {"vision_config": {"depths": [2, 10**9]}},
        {"num_labels": 10**9},
    ],
)
def test_absurd_counts_are_refused_before_they_are_built(changes, trust_remote_code, tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.config |= changes
    parts = ("config.json: ", "must be at most", str(10**9))
    refused(checkpoint.write(tmp_path), *parts, trust_remote_code=trust_remote_code)


@pytest.mark.parametrize("key", ["hidden_size", "intermediate_size", "vocab_size"])
def test_absurd_sizes_are_refused_before_they_are_allocated(key, tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.config[key] = 2**30
    refused(checkpoint.write(tmp_path), "model.safetensors: ", str(2**30))


@pytest.mark.parametrize("changes", [{"model_type": "unheard"}, {"hidden_size": "big"}])
def test_models_that_cannot_be_built(changes, tmp_path):
    checkpoint = Checkpoint.make()
    checkpoint.config |= changes
    refused(checkpoint.write(tmp_path), "config.json: ", str(*changes.values()))


def test_pickles_are_never_opened(tmp_path):
    checkpoint = Checkpoint.make()
    (checkpoint.write(tmp_path) / "model.safetensors").unlink()
    torch.save(checkpoint.tensors, tmp_path / "pytorch_model.bin")
    refused(tmp_path, "pytorch_model.bin is never opened")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheme": "w8a16"}, "needs a float checkpoint"),
        ({"scheme": "w7a16"}, "w7a16"),
        ({"dtype": torch.float64}, "torch.float64"),
        ({"device": "meta"}, "cpu or cuda"),
        ({"device": "cpu", "device_map": "auto"}, "a device or a device_map"),
        ({"device_map": {"": "disk"}}, "cpu or cuda"),
        ({"device_map": {"model": "cpu"}}, "no device for lm_head.weight"),
        ({"device_map": "auto", "max_memory": {"cpu": 1000}}, "must fit in memory"),
        ({"revision": "main"}, "a folder has no revisions"),
    ],
)
def test_bad_arguments(options, cause, tmp_path):
    refused(Checkpoint.make().write(tmp_path), cause, **options)
