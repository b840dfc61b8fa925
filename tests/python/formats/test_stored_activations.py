"""Checkpoints with quantised activations run as they were calibrated, or say how they differ."""

import copy
import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import needlefish as nf
from checkpoint_files import DOWN, UP, Checkpoint, float_model, logits, quantized_layers

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:(from|save)_pretrained"),
]

TOKEN = {"dynamic": True, "strategy": "token"}
FP8 = {"type": "float"}
SCALE = {"input_scale": torch.tensor([0.03], dtype=torch.float16)}
ZERO_POINT = {"input_zero_point": torch.tensor([-7], dtype=torch.int8)}
QQQ_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


def with_activations(inputs, tensors=(), side="input"):
    checkpoint = Checkpoint.make("compressed-tensors", "w4a16-g32")
    checkpoint.settings["config_groups"]["group_0"][f"{side}_activations"] = inputs
    for path in checkpoint.weights:
        checkpoint.tensors |= {f"{path}.{name}": value for name, value in dict(tensors).items()}
    return checkpoint


def expect_scheme(checkpoint, scheme, tensors=()):
    static = {name: t.float() if "scale" in name else t.int() for name, t in dict(tensors).items()}
    for path, weight in checkpoint.weights.items():
        checkpoint.weights[path] = replace(weight, scheme=scheme, **static)


def check_saves_as_it_came(checkpoint, model, folder, format=None):
    nf.save_pretrained(copy.deepcopy(model), folder, format=format)
    saved = load_file(folder / "model.safetensors")
    assert saved.keys() == checkpoint.tensors.keys()
    for name, tensor in checkpoint.tensors.items():
        assert (saved[name].dtype, saved[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(saved[name].double(), tensor.double()), name
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("inputs", "tensors", "scheme"),
    [
        (TOKEN, {}, "w4a8-g32"),
        (TOKEN | {"num_bits": 4, "symmetric": False}, {}, "w4a4-g32-azp"),
        (TOKEN | FP8, {}, "w4afp8-g32"),
        (FP8, SCALE, "w4afp8-g32-as"),
        ({"num_bits": 8}, {"input_scale": torch.tensor([0.03])}, "w4a8-g32-as"),
        ({"strategy": "tensor", "symmetric": False}, SCALE | ZERO_POINT, "w4a8-g32-as-azp"),
    ],
)
def test_compressed_tensors(inputs, tensors, scheme, device, tmp_path):
    checkpoint = with_activations(inputs, tensors)
    expect_scheme(checkpoint, scheme, tensors)
    model = nf.from_pretrained(checkpoint.write(tmp_path / "in"), device)
    checkpoint.check(model)
    check_saves_as_it_came(checkpoint, model, tmp_path / "out")
    checkpoint.check(nf.from_pretrained(tmp_path / "out"))


def test_one_dynamic_scale_becomes_one_a_token(tmp_path):
    checkpoint = with_activations({"dynamic": True}, SCALE)
    expect_scheme(checkpoint, "w4a8-g32")
    with pytest.warns(UserWarning, match=r"\(and 13 more\): .* each token will have its own"):
        checkpoint.check(nf.from_pretrained(checkpoint.write(tmp_path)))


@pytest.mark.parametrize(
    ("side", "settings", "tensors", "named"),
    [
        ("input", {"dynamic": True, "group_size": 32}, {}, "dynamic int8 by group of 32"),
        ("input", TOKEN | FP8 | {"symmetric": False}, {}, "dynamic asymmetric float8 by token"),
        ("input", TOKEN | {"num_bits": 6}, {}, "dynamic int6"),
        ("input", {"strategy": "token"}, SCALE, "static int8 by token"),
        ("output", {"num_bits": 8}, {"output_scale": torch.ones(1)}, "the layer's outputs"),
    ],
)
def test_other_activations_stay_float_and_are_saved_again(side, settings, tensors, named, tmp_path):
    checkpoint = with_activations(settings, tensors, side)
    with pytest.warns(UserWarning, match=f"{named}.* they stay float"):
        model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    torch.save(model.get_submodule(DOWN), tmp_path / "layer.pt")
    model.set_submodule(DOWN, torch.load(tmp_path / "layer.pt", weights_only=True))
    checkpoint.check(model)
    saved = check_saves_as_it_came(checkpoint, model, tmp_path / "out")
    assert saved["config_groups"]["group_0"][f"{side}_activations"] == settings
    nf.save_pretrained(model, tmp_path / "gptq", format="gptq")
    saved = json.loads((tmp_path / "gptq/config.json").read_text())["quantization_config"]
    assert saved["needlefish_unapplied"]["activations"][UP] == {f"{side}_activations": settings}


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("input_scale", None, "is missing"),
        ("input_scale", torch.zeros(1), "comes from calibration"),
        ("input_scale", torch.tensor([torch.nan]), "must be finite"),
        ("input_scale", torch.ones(2), r"shape \[1\], got \[2\]"),
        ("input_zero_point", None, "is missing"),
        ("input_zero_point", torch.tensor([8], dtype=torch.int8), "from -8 to 7, got 8"),
        ("input_global_scale", torch.ones(1), "is no part"),
    ],
)
def test_bad_static_tensors_are_named(name, tensor, cause, tmp_path):
    checkpoint = with_activations({"num_bits": 4, "symmetric": False}, SCALE | ZERO_POINT)
    checkpoint.tensors[f"{UP}.{name}"] = tensor
    if tensor is None:
        del checkpoint.tensors[f"{UP}.{name}"]
    with pytest.raises(ValueError, match=f"safetensors: {UP}.{name}: .*{cause}"):
        nf.from_pretrained(checkpoint.write(tmp_path))


def fp8_checkpoint(scheme, block=None, static=False, exponents=False):
    checkpoint = Checkpoint.make(hidden_size=192)
    checkpoint.config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static" if static else "dynamic",
        "weight_block_size": block and [block, block],
        "scale_fmt": "ue8m0" if exponents else None,
    }
    for path, (n, k) in {path: q.shape for path, q in checkpoint.weights.items()}.items():
        tensors = {"weight": torch.randn(n, k).to(torch.float8_e4m3fn)}
        if block:  # Edge blocks are partial.
            powers = torch.randint(-8, -4, (-(-n // block), -(-k // block)))
            scales = (2.0**powers).repeat_interleave(block, 0)[:n]
            tensors["weight_scale_inv"] = (powers + 127).byte() if exponents else 2.0**powers
        else:
            scales, tensors["weight_scale"] = torch.full((n, 1), 0.01), torch.tensor(0.01)
        if static:
            tensors["input_scale"] = torch.rand(()) + 0.01
        checkpoint.put_tensors(path, tensors)
        checkpoint.weights[path] = nf.QuantizedWeight(
            scheme,
            tensors["weight"].view(torch.uint8),
            scales,
            input_scale=tensors.get("input_scale"),
        )
    return checkpoint


@pytest.mark.parametrize(
    ("scheme", "block", "static"),
    [
        ("wfp8afp8-t", None, False),
        ("wfp8afp8-t-as", None, True),
        ("wfp8afp8-b128x128-ag128", 128, False),
        ("wfp8afp8-b64x64-as", 64, True),
    ],
)
def test_fp8(scheme, block, static, device, tmp_path):
    checkpoint = fp8_checkpoint(scheme, block, static)
    model = nf.from_pretrained(checkpoint.write(tmp_path / "in"), device)
    checkpoint.check(model)
    saved = check_saves_as_it_came(checkpoint, model, tmp_path / "fp8", "fp8")
    assert all(saved.get(key) == value for key, value in checkpoint.settings.items())
    default = "fp8" if scheme.endswith("-ag128") else "compressed-tensors"  # K is 192 or 96.
    assert nf.save_pretrained(model, tmp_path / "default") == default
    checkpoint.check(nf.from_pretrained(tmp_path / "default"))


def test_fp8_static_scales_under_transformers_name_and_under_a_dynamic_config(tmp_path):
    checkpoint = fp8_checkpoint("wfp8afp8-t-as", static=True)
    checkpoint.tensors[f"{UP}.activation_scale"] = checkpoint.tensors.pop(f"{UP}.input_scale")
    checkpoint.check(nf.from_pretrained(checkpoint.write(tmp_path)))
    checkpoint.settings["activation_scheme"] = "dynamic"
    with pytest.raises(ValueError, match="input_scale: needs a static activation_scheme"):
        nf.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("scheme", "block", "warning"),
    [("wfp8afp8-b128x128-ag128", 128, "powers of two"), ("wfp8a16-b64x64", 64, "group of 64")],
)
def test_fp8_that_runs_otherwise_says_so(scheme, block, warning, tmp_path):
    checkpoint = fp8_checkpoint(scheme, block, exponents=True)
    with pytest.warns(UserWarning, match=warning):
        checkpoint.check(nf.from_pretrained(checkpoint.write(tmp_path)))


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_transformers_reads_our_block_fp8(tmp_path):
    model = nf.quantize_(float_model(**QQQ_SIZES, num_key_value_heads=2), "wfp8afp8-b128x128-ag128")
    nf.save_pretrained(model, tmp_path, format="fp8")
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, dtype=torch.float32
    )
    for path, weight in quantized_layers(model).items():
        actual = theirs.get_submodule(path).weight
        assert torch.equal(actual.half(), weight.dequantize(torch.float16)), path


@pytest.mark.parametrize("scheme", ["w4a8", "w4a8-g128"])
@pytest.mark.parametrize("dtype_name", ["float16", "bfloat16"])
def test_qqq_keeps_every_value_and_then_every_bit(scheme, dtype_name, device, tmp_path):
    model = nf.quantize_(float_model(**QQQ_SIZES, dtype=dtype_name).to(device), scheme)
    nf.save_pretrained(model, tmp_path / "first", format="qqq")
    loaded = nf.from_pretrained(tmp_path / "first", device)
    weights = quantized_layers(loaded)
    for path, weight in quantized_layers(model).items():
        assert weights[path].scheme == scheme
        assert torch.equal(weights[path].dequantize(), weight.dequantize())
    assert torch.equal(logits(loaded), logits(model))
    # Only down_proj has more than one group.
    grouped = [path for path, weight in weights.items() if weight.channel_scales is not None]
    assert grouped == [DOWN] * (scheme == "w4a8-g128")

    format = nf.save_pretrained(loaded, tmp_path / "second")
    assert format == ("qqq" if grouped else "compressed-tensors")
    assert quantized_layers(nf.from_pretrained(tmp_path / "second", device)) == weights


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"wbits": 8}, "wbits must be 4, got 8"),
        ({"group_size": 64}, "group_size must be -1 or 128, got 64"),
        ({"group_size": -1}, rf"{DOWN}.s_group: the config makes its shape \[0\]"),
    ],
)
def test_qqq_that_disagrees_with_its_config_is_refused(changes, cause, tmp_path):
    nf.save_pretrained(nf.quantize_(float_model(**QQQ_SIZES), "w4a8-g128"), tmp_path, format="qqq")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        nf.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "format", "changes", "cause"),
    [
        ("w4a8-g128", "qqq", {"scales": torch.full((128, 2), 0.1)}, "group scales in float16"),
        ("w4a8-g128", "qqq", {"scheme": "w4a16-g128"}, "QQQ holds w4a8 or w4a8-g128"),
        ("w4a8", "qqq", {"scheme": "w4a8-g128", "scales": torch.ones(128, 2)}, "one scheme"),
        ("wfp8afp8-t", "fp8", {"scheme": "wfp8a16-t"}, "one scheme"),
        ("wfp8afp8", "fp8", {}, "fp8 holds wfp8afp8 with .* got wfp8afp8$"),
    ],
)
def test_what_qqq_and_fp8_cannot_hold_is_refused(scheme, format, changes, cause, tmp_path):
    model = nf.quantize_(float_model(**QQQ_SIZES), scheme)
    model.set_submodule(DOWN, nf.Linear(nf.pack(replace(quantized_layers(model)[DOWN], **changes))))
    with pytest.raises(ValueError, match=f"model.layers.0.*{cause}"):
        nf.save_pretrained(model, tmp_path / "out", format=format)
    assert list(tmp_path.iterdir()) == []
