"""Against what each format's own packer wrote."""

import hashlib
import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.initialization import no_init_weights

import needlefish as nf
from checkpoint_files import quantized_layers, vectors
from needlefish._files.header import Header
from needlefish._files.settings import Settings
from needlefish._formats.common.layout import Layout
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.common.writer import SavedLayer
from needlefish._formats.qqq import QqqWriter
from needlefish._formats.registry import open_format

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:from_pretrained"),
]

CHECKPOINTS = [
    "gptq_sym",
    "gptq_asym_act",
    "gptq_v2_dynamic",
    "awq",
    "ct_w4a16_asym",
    "ct_fp8_dynamic",
]


def settings_of(file, case):
    if file != "ct":
        return {"quant_method": file.removesuffix("_block"), **case}
    group = {"targets": ["Linear"], "weights": case, "format": case["format"]}
    return {"version": "0.18.0", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("file", "count"), [("gptq", 10), ("awq", 2), ("ct", 12), ("fp8_block", 1)]
)
def test_single_layers_decode_exactly_and_encode_to_the_same_bytes(file, count, device):
    path = vectors() / f"format_{file}.safetensors"
    tensors = load_file(path)
    with safe_open(path, "pt") as opened:
        cases = json.loads(opened.metadata()["cases"])
        types = {name: opened.get_slice(name).get_dtype() for name in tensors}
    assert len(cases) == count
    for name, case in cases.items():
        expected = tensors.pop(f"{name}.dequant")
        headers = {
            key.removeprefix(f"{name}."): Header(key, file, file, types[key], tuple(tensor.shape))
            for key, tensor in tensors.items()
            if key.startswith(f"{name}.")
        }
        layer = StoredLayer(name, expected.shape, headers)
        open_format(Settings(settings_of(file, case), file)).take(layer)
        weight = layer.decode(lambda header: tensors[header.name])
        assert (layer.untaken, layer.surprise) == ({}, None), name
        weight = nf.pack(weight, device).unpack()
        assert torch.equal(weight.dequantize(expected.dtype), expected), name
        layout = {"gptq": layer.format, "awq": "awq"}.get(file, "bytes")
        layout = "words" if layer.format == "pack-quantized" else layout
        for role, array in Layout(layout).encode(weight).items():
            original = tensors[layer.arrays[role].name].flatten().view(torch.uint8)
            assert torch.equal(array.flatten().view(torch.uint8), original), (name, role)


@pytest.mark.parametrize(("case", "group_size"), [("ch", -1), ("g128", 128)])
def test_qqq_decodes_multiplies_and_encodes_to_the_same_bytes(case, group_size, device):
    golden = load_file(vectors() / "marlin_qqq.safetensors")
    tensors = {suffix: golden[f"{case}.{suffix}"] for suffix in ("B", "s_channel", "s_group")}
    headers = {
        suffix: Header(suffix, "qqq", "qqq", dtype, tuple(tensors[suffix].shape))
        for suffix, dtype in zip(tensors, ("I32", "F32", "F16"), strict=True)
    }
    layer = StoredLayer(case, (128, 256), headers)
    settings = Settings({"quant_method": "qqq", "wbits": 4, "group_size": group_size}, "qqq")
    open_format(settings).take(layer)
    weight = layer.decode(lambda header: tensors[header.name])
    assert layer.untaken == {}

    expected = golden[f"{case}.w_ref"].t()
    values, folding = weight.dequantize(torch.float64), torch.zeros(128, 1)
    if case == "g128":
        # Its quantiser rounds the weight to int8 once more, from a product rounded to float16.
        channels = weight.channel_scales[:, None]
        differences = (values / channels).round() - (expected / channels).round()
        assert differences.abs().max() <= 1
        assert differences.count_nonzero() < 0.01 * expected.numel()
        folding = 0.75 * channels + 0.75 / 126 * values.abs().amax(1, keepdim=True)
    else:
        assert torch.equal(values.half(), expected)

    packed = nf.pack(weight, device)
    tokens = [golden[name].to(device) for name in ("q_a", "s_a")]
    y = nf.linear(nf.QuantizedActivations(*tokens, dtype=torch.float16), packed).cpu()
    x = golden["q_a"].double() * golden["s_a"]
    spread = (x.square() @ (folding + 2**-11 * values.abs()).square().T).sqrt()
    assert ((y - golden[f"{case}.out"]).abs() <= 4 * spread + 2**-11 * y.abs()).all()

    saved = SavedLayer.of(case, case, packed.unpack(), {})
    torch.testing.assert_close(
        QqqWriter([saved], []).tensors(saved, weight), tensors, rtol=0, atol=0
    )


def load_golden(name, *arguments):
    return nf.from_pretrained(vectors() / "checkpoints" / name, *arguments)


def expected_of(name):
    path = vectors() / "checkpoints" / f"{name}.expected.safetensors"
    with safe_open(path, "pt") as opened:
        return load_file(path), json.loads(opened.metadata()["sha256"])


def dense_twin(model, weight_type, dtype):
    """Transformers' own model, on weights that were dequantised to `weight_type`."""
    state = {k: v for k, v in model.named_parameters() if not isinstance(v, nf.PackedWeight)}
    for path, weight in quantized_layers(model).items():
        state[f"{path}.weight"] = weight.dequantize(weight_type)
    config = transformers.LlamaConfig.from_dict(model.config.to_dict())
    with no_init_weights():
        twin = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    twin.load_state_dict(state)
    return twin.to(model.device).eval()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_whole_models_give_their_hashes_and_survive_saving(name, device, tmp_path):
    model = load_golden(name, device)
    hashes = {}
    for path, weight in quantized_layers(model).items():
        values = weight.dequantize(model.dtype) + 0.0  # Makes each -0.0 a 0.0.
        hashes[path] = hashlib.sha256(values.view(torch.uint8).numpy().tobytes()).hexdigest()
    assert hashes == expected_of(name)[1]
    assert {parameter.device.type for parameter in model.parameters()} == {device}

    format = nf.save_pretrained(model, tmp_path)
    assert format == ("gptq" if name == "gptq_asym_act" else "compressed-tensors")
    assert quantized_layers(nf.from_pretrained(tmp_path, device)) == quantized_layers(model)


def round_tokens_to_fp8(_, inputs):
    x = inputs[0].float()
    scales = x.abs().amax(-1, keepdim=True) / 448
    return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(inputs[0].dtype)


@pytest.mark.parametrize("name", CHECKPOINTS)
@torch.no_grad()
def test_whole_models_give_their_logits(name, device, dtype):
    expected, _ = expected_of(name)
    model = load_golden(name, device, dtype)
    weight_type = expected["model.layers.0.self_attn.k_proj.weight"].dtype

    def logits_of(network):
        return network(expected["input_ids"].to(device)).logits.float().cpu()

    def error(network, reference=expected["logits"]):
        return (logits_of(network) - reference).abs().max()

    if name == "ct_fp8_dynamic":
        # Its golden logits are of float activations. A twin rounds them by the format's rule.
        twin = dense_twin(model, torch.float32, dtype)
        for path, weight in quantized_layers(model).items():
            assert weight.scheme == "wfp8afp8"
            twin.get_submodule(path).register_forward_pre_hook(round_tokens_to_fp8)
        assert 0.5 * error(twin) <= error(model) <= 2 * error(twin)
        for path, weight in quantized_layers(model).items():
            packed = nf.pack(replace(weight, scheme="wfp8a16"), device, dtype)
            model.set_submodule(path, nf.Linear(packed))

    # The golden logits are of weights rounded to 16 bits, which our kernels do not round so.
    if dtype == torch.float32:
        tolerance = 2e-5 * expected["logits"].abs().max()  # Sums in float32, in another order.
        assert error(dense_twin(model, weight_type, dtype)) <= tolerance
        assert error(model, logits_of(dense_twin(model, dtype, dtype))) <= tolerance
    # No further from them than twice what the types alone cost Transformers' own model.
    assert error(model) <= 2 * error(dense_twin(model, torch.float32, dtype))
