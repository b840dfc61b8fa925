"""What other tools really write, and the settings of theirs that change what a tensor means."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import needlefish as nf
from checkpoint_files import (
    DOWN,
    UP,
    Checkpoint,
    float_model,
    gptq_tensors,
    logits,
    quantized_layers,
    random_weight,
)

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings(
        "error:from_pretrained", "ignore:.*against (..fp4|wfp8a16-g32) weights"
    ),
]

WRITTEN = Path(__file__).parents[1] / "data/written"  # By `make written-checkpoints`.
CT = "compressed-tensors"


def load(checkpoint, folder):
    model = nf.from_pretrained(checkpoint.write(folder))
    checkpoint.check(model)
    return model


@pytest.mark.parametrize(
    ("name", "schemes"),
    [
        ("gptqmodel_gptq", {"w4a16-g128"}),
        ("gptqmodel_gptq_rules", {"w4a16-g32-zp", "w8a16-g64-zp", "w3a16-g32-zp"}),
        ("gptqmodel_awq", {"w4a16-g128"}),
        ("gptqmodel_fp8", {"wfp8a16", "wfp8a16-t", "wfp8a16-b64x32"}),
        ("gptqmodel_qqq", {"w4a8-g128"}),
        ("auto_round_gptq", {"w4a16-g128", "w8a16-g128", "w3a16-g32"}),
        ("auto_round_awq", {"w4a16-g128"}),
        ("auto_round_fp8", {"wfp8afp8-b128x128-ag128"}),
        ("auto_round_w4a16", {"w4a16-g128"}),
        ("auto_round_fp8_static", {"wfp8afp8-as"}),
        ("auto_round_nvfp4", {"nvfp4"}),
        ("auto_round_mxfp4", {"mxfp4"}),
        ("auto_round_mxfp8", {"wfp8a16-g32"}),
        ("auto_round_own", {"w4a16-g128", "w8a16-g128", "w3a16-g32"}),
        ("auto_round_own_asymmetric", {"w2a16-g32-zp"}),
        ("auto_round_own_fp8", {"wfp8afp8-b128x128-ag128"}),
        ("auto_round_own_fp4", {"mxfp4", "wfp8a16-g32"}),
        ("auto_round_own_nvfp4", {"nvfp4"}),
        ("modelopt_fp8", {"wfp8afp8-t-as"}),
        ("modelopt_nvfp4", {"nvfp4"}),
        ("modelopt_mixed", {"wfp8afp8", "wfp8a16-b128x128", "wfp8a16-g32", "nvfp4"}),
    ],
)
def test_files_hold_the_weights_that_their_writer_meant(name, schemes, tmp_path):
    products = load_file(WRITTEN / name / "products.safetensors")
    inputs = products.pop("inputs").double()
    model = nf.from_pretrained(WRITTEN / name)
    weights = quantized_layers(model)
    assert weights.keys() == products.keys()
    assert {weight.scheme for weight in weights.values()} == schemes
    writer_type = torch.bfloat16 if name.startswith("auto_round") else torch.float16
    if name.startswith("modelopt"):  # Its own decoding is in float32, as the products are.
        writer_type = torch.float32
    for path, weight in weights.items():
        x, values = inputs[:, : weight.shape[1]], weight.dequantize(torch.float64)
        if name.endswith("qqq") and weight.channel_scales is not None:
            steps = weight.channel_scales[:, None].double()
            values = (values / steps).round().clamp(-128, 127) * steps  # As its kernel does.
        # The writer rounded each scale and each weight to its type.
        rounding = torch.finfo(writer_type).eps * values.abs()
        spread = (x.square() @ rounding.square().T).sqrt()
        assert ((x @ values.T - products[path]).abs() <= 4 * spread).all(), path

    nf.save_pretrained(model, tmp_path)
    for path, weight in quantized_layers(nf.from_pretrained(tmp_path)).items():
        assert weight.scheme == weights[path].scheme
        assert torch.equal(weight.dequantize(), weights.pop(path).dequantize()), path
    assert not weights


@pytest.mark.parametrize("name", ["modelopt_fp8", "modelopt_nvfp4", "modelopt_mixed"])
def test_modelopt_is_saved_as_its_own_package_writes_it(name, tmp_path):
    nf.save_pretrained(nf.from_pretrained(WRITTEN / name), tmp_path, format="modelopt")
    ours, theirs = (
        load_file(folder / "model.safetensors") for folder in (tmp_path, WRITTEN / name)
    )
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert ours[key].dtype == tensor.dtype, key
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (ours[key], tensor))), key
    ours, theirs = (
        json.loads((folder / "config.json").read_text())["quantization_config"]
        for folder in (tmp_path, WRITTEN / name)
    )
    for key in ("quant_method", "quant_algo", "group_size", "quantized_layers"):
        assert ours.get(key) == theirs.get(key), key


def test_a_global_scale_is_never_inverted_to_suit_a_format(tmp_path):
    with pytest.raises(ValueError, match="does not hold a global scale that multiplies"):
        nf.save_pretrained(nf.from_pretrained(WRITTEN / "modelopt_nvfp4"), tmp_path, format=CT)
    with pytest.raises(ValueError, match="got one that divides"):
        nf.save_pretrained(nf.quantize_(float_model(), "nvfp4"), tmp_path, format="modelopt")


def test_auto_rounds_expressions_choose_a_layers_settings(tmp_path):
    checkpoint = Checkpoint.make("awq")
    checkpoint.put(UP, "awq", random_weight("w4a16-g16-zp", 96, 64))
    rules = {r"layers\.1\..*up_proj$": {"group_size": 16}, DOWN: {"group_size": 32}}
    packing = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
    checkpoint.settings.update(
        packing, sym=False, extra_config=rules | {".*0.mlp.down.*": {"bits": 16}}
    )
    load(checkpoint, tmp_path)
    del checkpoint.settings["extra_config"][DOWN]
    with pytest.raises(ValueError, match=f"{DOWN}: is quantised, though its settings give it 16"):
        load(checkpoint, tmp_path)


@torch.no_grad()
def test_awq_divides_the_outputs_of_an_activation_with_no_gate(tmp_path):
    changes = {"model_type": "starcoder2", "architectures": None, "dtype": "float32"}
    checkpoint, reference = Checkpoint.make("awq", **changes), float_model(**changes)
    reference.load_state_dict(checkpoint.tensors, strict=False)
    for path, weight in checkpoint.weights.items():
        reference.get_submodule(path).weight.copy_(weight.dequantize())
    for number, layer in enumerate(reference.model.layers):
        scales = (2 ** torch.randn(96)).half()
        checkpoint.tensors[f"model.layers.{number}.mlp.act.scales"] = scales
        layer.mlp.c_proj.weight /= scales

    model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    assert nf.save_pretrained(model, tmp_path / "out") == "awq"
    for each in (model, nf.fuse(nf.from_pretrained(tmp_path / "out"))):
        torch.testing.assert_close(logits(each), logits(reference), rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match=r"mlp\.act: it has scales of its own, and only awq"):
        nf.save_pretrained(model, tmp_path / "other", format=CT)
    checkpoint.tensors["model.layers.0.mlp.act.scales"] = torch.ones(95)
    with pytest.raises(ValueError, match=r"mlp\.act\.scales: is a quantised tensor"):
        nf.from_pretrained(checkpoint.write(tmp_path / "in"))


def test_qqq_is_saved_so_that_its_kernel_clips_no_weight(tmp_path):
    def folded(model):
        weight = quantized_layers(model)[DOWN]
        return (weight.dequantize() / weight.channel_scales[:, None]).round()

    model = nf.from_pretrained(WRITTEN / "gptqmodel_qqq")
    assert folded(model).min() < -128
    nf.save_pretrained(model, tmp_path)
    low, high = folded(nf.from_pretrained(tmp_path)).aminmax()
    assert -128 <= low < high <= 127


@pytest.mark.parametrize(
    "preset",
    ["W2A16", "W3A8", "W4A16_ASYM", "W8A8", "W4AFP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4XFP8"],
)
@torch.no_grad()
def test_what_compressed_tensors_writes(preset, tmp_path):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = float_model(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    groups = {preset: ["Linear"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    expected = {}
    for path, layer in model.model.layers.named_modules(prefix="model.layers"):
        if not isinstance(layer, torch.nn.Linear):
            continue
        settings, scales = layer.quantization_scheme.weights, layer.weight_scale
        scales.copy_(2.0 ** torch.randint(-8, -5, scales.shape))
        zero_points = None if settings.symmetric else layer.weight_zero_point.random_(-8, 8)
        expected[path] = quantization.fake_quantize(layer.weight, scales, zero_points, settings)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    weights = quantized_layers(nf.from_pretrained(tmp_path))
    values = {path: weight.dequantize(torch.float16) for path, weight in weights.items()}
    torch.testing.assert_close(values, expected, rtol=0, atol=0)

    # The preset's name alone means the same.
    saved = json.loads((tmp_path / "config.json").read_text())
    saved["quantization_config"]["config_groups"] = groups
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert quantized_layers(nf.from_pretrained(tmp_path)) == weights


@pytest.mark.parametrize("scheme", ["w3a16-g32", "w3a16-g32-zp"])
@pytest.mark.parametrize("quantizer", ["gptqmodel:0.9.0", ["optimum:1.24.0", "gptqmodel:6.0.3"]])
def test_3_bit_zero_points_of_gptqmodel_before_7(scheme, quantizer, tmp_path):
    checkpoint = Checkpoint.make("gptq_v2", scheme)
    checkpoint.settings.update(checkpoint_format="gptq", meta={"quantizer": quantizer})
    for path in checkpoint.weights:
        zeros = checkpoint.tensors[f"{path}.qzeros"]
        for first, pattern in enumerate(["001", "100", "010"]):
            zeros[:, first::3] -= torch.tensor(int((pattern * 11)[:32], 2)).int()
    nf.save_pretrained(load(checkpoint, tmp_path / "in"), tmp_path / "out", format="gptq")
    checkpoint.check(nf.from_pretrained(tmp_path / "out"))
    checkpoint.settings["meta"] = {"quantizer": ["gptqmodel:6.1.0-dev"]}
    with pytest.raises(ValueError, match=r"meta: quantizer must be .* in two ways"):
        load(checkpoint, tmp_path / "in")


@pytest.mark.parametrize(
    ("format", "value"), [("gptq", 5), ("gptq", 7), ("gptq_v2", 9), ("gptq_v2", 0)]
)
def test_zero_points_that_no_other_version_explains_are_kept(format, value, tmp_path):
    checkpoint = Checkpoint.make(format, "w4a16-g32")
    weight = random_weight("w4a16-g32-zp", 96, 64)
    checkpoint.put(UP, format, replace(weight, zero_points=weight.zero_points.fill_(value)))
    with pytest.warns(UserWarning, match=f"are all {value}; using them as stored"):
        load(checkpoint, tmp_path)


def test_a_misstated_version_is_refused_where_it_would_move_zero_points(tmp_path):
    checkpoint = Checkpoint.make("gptq_v2", "w4a16-g32")
    checkpoint.settings.update(checkpoint_format="gptq", dynamic={UP: {"sym": False}})
    checkpoint.put_tensors(UP, gptq_tensors(random_weight("w4a16-g32-zp", 96, 64), 2))
    with pytest.raises(ValueError, match=r"qzeros: .* so correct checkpoint_format"):
        load(checkpoint, tmp_path)


def test_symmetric_awq_takes_rules_and_its_stored_zero_points(tmp_path):
    checkpoint = Checkpoint.make("awq", "w4a16-g32")
    checkpoint.settings.update(zero_point=False, dynamic={UP: {"group_size": 64, "sym": False}})
    checkpoint.put(UP, "awq", random_weight("w4a16-g64-zp", 96, 64))
    load(checkpoint, tmp_path)


def test_gptqmodels_fp8_activations(tmp_path):
    checkpoint = Checkpoint.make("gptq", "w4a16-g32")
    checkpoint.settings["activation"] = {"mode": "w4afp8"}
    checkpoint.weights = {p: replace(w, scheme="w4afp8-g32") for p, w in checkpoint.weights.items()}
    load(checkpoint, tmp_path)


def fp8_by_row(shape=(-1, 1)):
    checkpoint = Checkpoint.make()
    checkpoint.config["quantization_config"] = {"quant_method": "fp8"}
    for path, old in dict(checkpoint.weights).items():
        weight = checkpoint.weights[path] = nf.quantize(torch.randn(old.shape), "wfp8afp8")
        codes = weight.codes.view(torch.float8_e4m3fn)
        checkpoint.put_tensors(path, {"weight": codes, "weight_scale": weight.scales.view(shape)})
    return checkpoint


@pytest.mark.parametrize(("shape", "fmt"), [((-1, 1), "E4M3"), ((-1,), "float8_e4m3fn")])
def test_fp8_scales_by_row_and_spellings_of_e4m3(shape, fmt, tmp_path):
    checkpoint = fp8_by_row(shape)
    checkpoint.settings.update(fmt=fmt, extra_config={DOWN: {"bits": 16}}, note=["unknown"])
    load(checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("format", "changes", "named"),
    [
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("awq", {"adapter": {"name": "lora"}}, "adapter"),
        ("fp8", {"spinquant_config": {"r4": True}}, "spinquant_config"),
        (CT, {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (CT, {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config: method"),
        ("gptq", {"activation": {"mode": "w4a_nvfp4"}}, "activation"),
        ("gptq", {"dynamic": {".*": {"pack_dtype": "int8"}}}, r"dynamic: \.\*: pack_dtype"),
        ("awq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("fp8", {"fmt": "e5m2"}, "fmt"),
        ("fp8", {"expert_dtype": "fp6"}, "expert_dtype"),
        ("fp8", {"quant_method": "mxfp8", "weight_block_size": [32, 32]}, "weight_block_size"),
        ("fp8", {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, "moe_quant_algo"),
        ("fp8", {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo"),
        (CT, {"quant_method": None, "quant_algo": "W4A8_AWQ"}, "quant_algo"),
        (CT, {"quant_method": None, "quant_algo": "NVFP4", "group_size": 32}, "group_size"),
        (CT, {"quant_method": None, "quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "mlx"}, "packing_format"),
        ("gptq", {"quant_method": "auto-round", "data_type": "int_asym_dq"}, "data_type"),
        ("gptq", {"quant_method": "auto-round", "act_bits": 8}, "act_bits"),
        ("fp8", {"weight_scale_semantics": "direct"}, "weight_scale_semantics"),
        ("fp8", {"weight_scale_method": "row", "format": "float8_e4m3fnuz"}, "format"),
        ("fp8", {"extra_config": {UP: {"group_size": [64, 64]}}}, "extra_config: .*: group_size"),
        ("gptq", {"quant_method": "qqq", "sym": False}, "sym"),
        ("gptq", {"quant_method": "qqq", "sym": True, "desc_act": True}, "desc_act"),
    ],
)
def test_settings_that_are_not_honoured_are_refused_by_name(format, changes, named, tmp_path):
    checkpoint = fp8_by_row() if format == "fp8" else Checkpoint.make(format)
    checkpoint.settings.update(changes)
    with pytest.raises(ValueError, match=f"quantization_config: {named} must be"):
        load(checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("format", "schemes", "reason"),
    [
        (CT, ("w4a16-g32", "w4a16-g32-zp"), "one scheme"),
        (CT, ("nvfp4", "nvfp4"), "one global scale"),
        ("gptq", ("w8a16-g32", "w4a16-g32"), "one scheme"),
    ],
)
def test_a_folder_that_vllm_would_misread_says_so_until_it_would_not(
    format, schemes, reason, tmp_path
):
    def saved_reason(model, folder):
        nf.save_pretrained(model, folder, format=format)
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        return config.get("needlefish_vllm_would_misread")

    model = nf.quantize_(float_model(), schemes[0], lambda path, _: path == UP)
    nf.quantize_(model, schemes[1])
    assert f"_proj {reason}" in saved_reason(model, tmp_path / "mixed")
    loaded = nf.from_pretrained(tmp_path / "mixed")
    assert quantized_layers(loaded) == quantized_layers(model)

    for path, weight in quantized_layers(loaded).items():
        loaded.set_submodule(path, nf.Linear(nf.pack(random_weight("w4a16-g32", *weight.shape))))
    assert saved_reason(loaded, tmp_path / "alike") is None
