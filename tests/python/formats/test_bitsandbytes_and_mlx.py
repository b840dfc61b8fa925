"""The checkpoints that bitsandbytes and MLX wrote, neither of which is installed."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import needlefish as nf
from checkpoint_files import Checkpoint, describe, quantized_layers

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:from_pretrained", "ignore:.*a router runs as floats"),
]

WRITTEN = Path(__file__).parents[1] / "data/written"  # By `make written-checkpoints`.
UP = "model.layers.0.mlp.up_proj"
STATE = f"{UP}.weight.quant_state.bitsandbytes__nf4"
TOKENS = torch.tensor([[1, 5, 9, 30, 7]])


def read(name):
    config = json.loads((WRITTEN / name / "config.json").read_text())
    return Checkpoint(config, load_file(WRITTEN / name / "model.safetensors"), {})


def values_by_stored_path(model):
    values = {path: each.dequantize() for path, each in quantized_layers(model).items()}
    if isinstance(weight := model.model.embed_tokens.weight, nf.PackedWeight):
        values["model.embed_tokens"] = weight.unpack().dequantize()
    if model.config.tie_word_embeddings:
        del values["lm_head"]
    if hasattr(mlp := model.model.layers[0].mlp, "experts"):
        gate_up, down = (
            torch.stack([each.dequantize() for each in stack.unpack()])
            for stack in (mlp.experts.gate_up, mlp.experts.down)
        )
        path = "model.layers.0.block_sparse_moe"
        stacks = {"gate": gate_up[:, 0::2], "up": gate_up[:, 1::2], "down": down}
        values |= {f"{path}.switch_mlp.{name}_proj": each for name, each in stacks.items()}
        values[f"{path}.gate"] = mlp.gate.weight
    return values


@pytest.mark.parametrize(
    ("name", "schemes"),
    [
        ("bitsandbytes_nf4", {"nf4", "wnf4a16-g32"}),
        ("bitsandbytes_fp4", {"wbfp4a16-g64"}),
        ("mlx", {"w4a16-g64-min", *(f"w{bits}a16-g32-min" for bits in (2, 3, 5, 6, 8))}),
        ("mlx_experts", {"w4a16-g64-min"}),
    ],
)
def test_files_hold_the_weights_that_their_writer_reads(name, schemes, tmp_path):
    products = load_file(WRITTEN / name / "products.safetensors")
    inputs = products.pop("inputs").double()
    model = nf.from_pretrained(WRITTEN / name, dtype=torch.float32)
    assert {weight.scheme for weight in quantized_layers(model).values()} == schemes
    values = values_by_stored_path(model)
    assert values.keys() == products.keys()
    for path, weight in values.items():
        x, weight = inputs[:, : weight.shape[-1]], weight.double()
        bound = 4 * torch.finfo(torch.float32).eps * (x.abs() @ weight.abs().mT)
        assert ((x @ weight.mT - products[path]).abs() <= bound).all(), path
    sharded = nf.from_pretrained(read(name).write(tmp_path / "shards", 3), dtype=torch.float32)
    assert torch.equal(sharded(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(ValueError, match="no format that is written holds"):
        nf.save_pretrained(model, tmp_path / "saved")


def test_nf4_loads_through_transformers_and_takes_lora():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        WRITTEN / "bitsandbytes_nf4", dtype="float32", quantization_config=nf.QuantizationConfig()
    )
    twin = transformers.AutoModelForCausalLM.from_config(model.config)
    floats = {f"{path}.weight": q.dequantize() for path, q in quantized_layers(model).items()}
    twin.load_state_dict(dict(model.named_parameters()) | floats)
    gradients = []
    for each in (model, twin):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(peft.prepare_model_for_kbit_training(each), config)
        adapted(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        gradients.append({k: p.grad for k, p in adapted.named_parameters() if p.requires_grad})
    assert len(gradients[0]) == 14
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_rows_of_nf4_may_start_inside_a_byte(tmp_path):
    checkpoint = read("bitsandbytes_fp4")
    whole = quantized_layers(nf.from_pretrained(WRITTEN / "bitsandbytes_fp4"))
    checkpoint.config["intermediate_size"] = 63
    shapes = {"gate_proj": [63, 64], "up_proj": [63, 64], "down_proj": [64, 63]}
    for name, shape in shapes.items():
        weight = f"model.layers.0.mlp.{name}.weight"
        checkpoint.tensors[weight] = checkpoint.tensors[weight][: 63 * 16]  # Four codes each.
        checkpoint.tensors[f"{weight}.absmax"] = checkpoint.tensors[f"{weight}.absmax"][:63]
        change_state(checkpoint, f"{weight}.quant_state.bitsandbytes__fp4", shape=shape)
    path = "model.layers.0.mlp.down_proj"
    found = quantized_layers(nf.from_pretrained(checkpoint.write(tmp_path)))[path].dequantize()
    assert torch.equal(found.flatten(), whole[path].dequantize().flatten()[: 63 * 64])


def change_state(checkpoint, name, **changes):
    state = json.loads(checkpoint.tensors[name].numpy().tobytes()) | changes
    checkpoint.tensors[name] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [64, 288]}, r"shape must be \[288, 64\]"),
        ({"blocksize": 128}, "blocksize must be a size that cuts 18432 values into the 288"),
        ({"nested_blocksize": 512}, "nested_blocksize must be a size that cuts 288 values"),
        ({"nested_offset": None}, "nested_offset must be a number"),
        ({"quant_type": "fp4"}, "quant_type must be 'nf4'"),
    ],
)
def test_a_state_that_disagrees_with_its_tensors_is_refused(changes, message, tmp_path):
    checkpoint = read("bitsandbytes_nf4")
    change_state(checkpoint, STATE, **changes)
    with pytest.raises(ValueError, match=f"{STATE}: {message}"):
        nf.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("bitsandbytes_nf4", f"{UP}.weight", lambda t: t[1:], "the config makes its shape"),
        ("bitsandbytes_nf4", f"{UP}.weight.absmax", lambda t: t[1:], "the config makes its shape"),
        ("bitsandbytes_nf4", f"{UP}.weight.quant_map", torch.neg, "must be the usual table"),
        ("bitsandbytes_nf4", f"{UP}.weight.nested_absmax", None, "is missing"),
        ("bitsandbytes_nf4", STATE, lambda t: t[1:], "must be valid JSON"),
        ("bitsandbytes_fp4", f"{UP}.weight.absmax", lambda t: t / 0, "must be finite"),
        ("mlx", f"{UP}.weight", lambda t: t[:, :8], "the config makes its shape"),
        ("mlx", f"{UP}.biases", None, "is missing"),
        ("mlx", f"{UP}.biases", lambda t: t / 0, "must be finite"),
        ("mlx", f"{UP}.scales", lambda t: t[:, :1], "the config makes its shape"),
    ],
)
def test_a_damaged_tensor_is_named(name, tensor, change, message, tmp_path):
    checkpoint = read(name)
    stored = checkpoint.tensors.pop(tensor)
    checkpoint.tensors |= {tensor: change(stored)} if change else {}
    with pytest.raises(ValueError, match=f"{UP}.*{tensor.rpartition('.')[2]}: .*{message}"):
        nf.from_pretrained(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("name", "section", "changes", "message"),
    [
        (
            "bitsandbytes_nf4",
            "quantization_config",
            {"load_in_8bit": True, "_load_in_8bit": True},
            "only 4 bits are read",
        ),
        ("mlx", "quantization", {"mode": "mxfp4"}, "mode must be 'affine'"),
        ("mlx", "quantization", {"bits": 1}, "bits must be"),
        ("mlx", None, {"model_type": "qwen3_next"}, "whose values MLX stores"),
        ("mlx", None, {"rope_traditional": True}, "rope_traditional must be false"),
    ],
)
def test_other_variants_are_refused_by_name(name, section, changes, message, tmp_path):
    checkpoint = read(name)
    checkpoint.config.get(section, checkpoint.config).update(changes)
    with pytest.raises(ValueError, match=message):
        nf.from_pretrained(checkpoint.write(tmp_path))


def test_an_early_config_of_mlx_names_no_layer(tmp_path):
    checkpoint = read("mlx")
    del checkpoint.config["quantization_config"]
    checkpoint.config["quantization"] = {"group_size": 64, "bits": 4}
    assert describe(checkpoint.write(tmp_path)).layers == describe(WRITTEN / "mlx").layers
