"""Experts of other kinds than Mixtral's, and layers whose rows Transformers rearranges."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import needlefish as nf
from checkpoint_files import layer_tensors, quantized_layers, random_weight, settings_for
from expert_files import assert_same_logits, experts_of, float_model, packed_weights
from published_layers import fp8_static, nvfp4
from tiny_models import run, tiny_model

pytestmark = [pytest.mark.usefixtures("_one_thread"), pytest.mark.filterwarnings("ignore:from_pre")]

LOSSLESS = "wfp8a16"  # For the weights of `tiny_model`.


def assert_same(found, expected):
    assert (found - expected).norm() <= 1e-4 * expected.norm()


def tensors_in(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def rewrite(folder, tensors, settings=None):
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "activation"),
    [("llama4_text", "swiglu"), ("deepseek_v4", "swiglu_limit10"), ("nemotron_h", "relu2")],
)
@torch.no_grad()
def test_each_kind_of_experts_computes_what_its_float_module_does(
    kind, activation, device, tmp_path
):
    reference = tiny_model(kind, tmp_path)
    model = nf.from_pretrained(tmp_path, device, torch.bfloat16, scheme=LOSSLESS)
    (path, experts), *_ = ((p, m) for p, m in model.named_modules() if isinstance(m, nf.Experts))
    assert experts.activation == activation

    x = (20 * torch.randn(4, 9, 64)).bfloat16().float()  # Many gates pass DeepSeek-V4's limit.
    weights, index = torch.rand(36, 4).topk(2)
    operands = (x.flatten(0, 1), index, weights)
    if kind == "llama4_text":
        operands = ((x * (torch.rand(4, 9, 1) < 0.4)).flatten(0, 1),)
    expected = reference.get_submodule(path)(*operands)
    first, *others = (each.to(device) for each in operands)
    found = experts(first.bfloat16(), *others).float().cpu()
    assert (found - expected).norm() <= 2**-7 * expected.norm()


def test_transformers_reads_our_llama_4(tmp_path):
    pytest.importorskip("compressed_tensors")
    reference = tiny_model("llama4_text", tmp_path / "floats")
    nf.save_pretrained(nf.quantize_(copy.deepcopy(reference), LOSSLESS), tmp_path / "saved")
    assert_same(run(type(reference).from_pretrained(tmp_path / "saved")), run(reference))


@pytest.mark.parametrize(("algorithm", "make"), [("FP8", fp8_static), ("NVFP4", nvfp4)])
def test_modelopt_stores_llama_4_transposed_with_shared_scales(algorithm, make, tmp_path):
    tiny_model("llama4_text", tmp_path)
    tensors, expected = tensors_in(tmp_path), {}
    for name in [name for name in tensors if ".experts." in name]:
        count, k, n = tensors[name].shape
        parts, values = make(count * n, k)
        expected[name.removesuffix("_proj")] = values.view(count, n, k)
        for suffix, part in parts.items():
            key = name if suffix == "weight" else f"{name}_{suffix}"
            tensors[key] = part.unflatten(0, (count, n)).mT if part.dim() else part
    rewrite(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": algorithm})
    found = packed_weights(nf.from_pretrained(tmp_path))
    assert found.keys() == expected.keys()
    for key, weights in found.items():
        values = torch.stack([weight.dequantize() for weight in weights])
        if key.endswith("gate_up"):
            values = torch.cat([values[:, ::2], values[:, 1::2]], dim=1)
        assert torch.equal(values, expected[key]), key


def test_biases_may_be_stored_with_each_expert(tmp_path):
    model = nf.quantize_(float_model("gpt_oss"), "w8a16")
    nf.save_pretrained(model, tmp_path)
    fused, tensors = tensors_in(tmp_path), {}
    for name, tensor in fused.items():
        path, _, suffix = name.rpartition(".")
        parts = {"down": tensor} if suffix == "down_proj_bias" else {}
        if suffix == "gate_up_proj_bias":
            parts = {"gate": tensor[:, ::2], "up": tensor[:, 1::2]}
        by_expert = {f"{path}.{e}.{p}_proj.bias": b for p in parts for e, b in enumerate(parts[p])}
        tensors |= by_expert or {name: tensor}
    rewrite(tmp_path, tensors)
    loaded = nf.from_pretrained(tmp_path)
    assert experts_of(loaded)
    assert_same_logits(loaded, model)

    rewrite(tmp_path, tensors | fused)
    with pytest.raises(ValueError, match="is a second copy"):
        nf.from_pretrained(tmp_path)
    del tensors["model.layers.1.mlp.experts.2.up_proj.bias"]
    rewrite(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"experts\.2\.up_proj\.bias: is missing"):
        nf.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "pattern", "format", "act_order"),
    [
        ("nomic_bert", r"Wqkv", "gptq", True),
        ("nomic_bert", r"Wqkv", "compressed-tensors", False),
        ("kimi_k25", r"wqkv", "awq", False),  # Its rows are reordered for the rotary embedding too.
    ],
)
def test_a_fused_layer_that_transformers_splits(kind, pattern, format, act_order, tmp_path):
    model_class, scheme = type(tiny_model(kind, tmp_path)), "w4a16-g32-zp"
    floats, tensors = tensors_in(tmp_path), {}
    for name, tensor in floats.items():
        if not re.search(rf"{pattern}\.weight", name):
            tensors[name] = tensor
            continue
        weight = random_weight(scheme, *tensor.shape, act_order)
        floats[name] = weight.dequantize()
        tensors |= {name.replace("weight", s): t for s, t in layer_tensors(format, weight).items()}
    rewrite(tmp_path, floats)
    reference = model_class.from_pretrained(tmp_path)
    reference = copy.deepcopy(reference)  # The file that it maps is about to change.
    rewrite(tmp_path, tensors, settings_for(format, scheme, act_order))

    model = nf.from_pretrained(tmp_path)
    nf.save_pretrained(model, tmp_path / "saved")
    for each in (model, nf.from_pretrained(tmp_path / "saved")):
        layers = quantized_layers(each)
        assert {path.rpartition(".")[2] for path in layers} == {"q_proj", "k_proj", "v_proj"}
        for key, expected in reference.named_parameters():
            weight = layers.get(key.removesuffix(".weight"))
            assert torch.equal(weight.dequantize() if weight else each.get_parameter(key), expected)


def test_split_layers_are_saved_so_that_transformers_reads_them_and_vllm_refuses(tmp_path):
    pytest.importorskip("compressed_tensors")
    reference = tiny_model("nomic_bert", tmp_path / "floats")
    model = nf.from_pretrained(tmp_path / "floats", scheme=LOSSLESS, ignore=["k_proj"])
    nf.save_pretrained(model, tmp_path / "saved")
    for load in (nf.from_pretrained, type(reference).from_pretrained):
        assert_same(run(load(tmp_path / "saved")), run(reference))
    assert "needlefish_vllm_would_misread" in (tmp_path / "saved/config.json").read_text()
