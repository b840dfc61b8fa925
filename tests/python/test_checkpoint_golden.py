"""Against what each format's own packer wrote."""

import hashlib
import json
import warnings
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.initialization import no_init_weights

import needlefish as nf
from checkpoint_files import quantized_layers, vectors
from needlefish.checkpoints import _config, _stored
from needlefish.checkpoints._settings import Settings
from needlefish.checkpoints._tensors import Header

pytestmark = pytest.mark.usefixtures("_one_thread")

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
        layer = _stored.LayerTensors(name, name, ["Linear"], expected.shape, headers)
        stored = _config.make_reader(Settings(settings_of(file, case), file)).read_layer(layer)
        weight, note = _stored.decode(stored, lambda header: tensors[header.name])
        assert (layer.untaken, note) == ({}, None), name
        weight = nf.pack(weight, device).unpack()
        assert torch.equal(weight.dequantize(expected.dtype), expected), name
        for role, array in _stored.encode(weight, stored.layout.format).items():
            original = tensors[stored.arrays[role].name].flatten().view(torch.uint8)
            assert torch.equal(array.flatten().view(torch.uint8), original), (name, role)


@contextmanager
def warns_only_of_activations(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    ours = [str(each.message) for each in caught if "from_pretrained" in str(each.message)]
    assert ["float activations" in text for text in ours] == [True] * (name == "ct_fp8_dynamic")


def load_golden(name, *arguments):
    with warns_only_of_activations(name):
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
    with warns_only_of_activations(name):
        assert quantized_layers(nf.from_pretrained(tmp_path, device)) == quantized_layers(model)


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

    # The golden logits are of weights rounded to 16 bits, which our kernels do not round so.
    if dtype == torch.float32:
        tolerance = 2e-5 * expected["logits"].abs().max()  # Sums in float32, in another order.
        assert error(dense_twin(model, weight_type, dtype)) <= tolerance
        assert error(model, logits_of(dense_twin(model, dtype, dtype))) <= tolerance
    # No further from them than twice what the types alone cost Transformers' own model.
    assert error(model) <= 2 * error(dense_twin(model, torch.float32, dtype))
