"""vLLM's own loaders read what the library saves as the same model, or raise."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch

import needlefish as nf
from checkpoint_files import float_model, quantized_layers
from models import calibrated

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 128, "dtype": "bfloat16", "architectures": None}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}

CT = "compressed-tensors"
W4, W4_ZP, W8 = "w4a16-g128", "w4a16-g128-zp", "w8a16-g128"
SCHEMES = {CT: W4, "gptq": W4, "awq": W4_ZP, "fp8": "wfp8afp8-b128x128-ag128"}
ALL, ATTENTION, HEAD = "_proj$|experts$", "attn.*_proj$", "lm_head"
# How vLLM refuses each format's guard.
GUARDS = {
    CT: "instance of QuantizationArgs",
    "gptq": "needlefish_vllm_would_misread",
    "awq": r"Cannot find any of \['zero_point'\]",
    "fp8": "Unsupported activation scheme DYNAMIC",
    "modelopt": "exclude_modules must be a list",
}


def _call(function, *arguments):
    import without_plugin

    return getattr(without_plugin, function)(*arguments)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Calls a function of without_plugin.py, in a process that lasts."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_call, "start", tmp_path_factory.mktemp("rank") / "rendezvous").result()
        yield lambda *arguments: process.submit(_call, *arguments).result()


@pytest.fixture
def read(call, tmp_path):
    def save_and_read(model, format):
        nf.save_pretrained(model, tmp_path, format=format)
        return call("read", tmp_path)

    return save_and_read


def quantized(model_type, schemes):
    """Each layer gets the scheme of the first expression in `schemes` that is found in its path."""
    experts = {} if model_type in ("llama", "qwen3", "gpt2") else EXPERTS
    model = float_model(model_type=model_type, **SIZES, **experts)
    for pattern, scheme in schemes.items():
        nf.quantize_(model, scheme, lambda path, _, p=pattern: bool(re.search(p, path)))
    return model


@pytest.mark.parametrize(
    ("model_type", "format", "schemes"),
    [
        *[
            (model_type, format, {layers: scheme})
            for model_type in ("qwen3_moe", "mixtral")
            for format, scheme in SCHEMES.items()
            for layers in (ALL, ATTENTION)
        ],
        *[("qwen3", format, {ALL: scheme}) for format, scheme in SCHEMES.items()],
        *[("qwen3", CT, {ALL: scheme}) for scheme in ("w8a8", "wfp8afp8", "mxfp4")],
        ("qwen3", "modelopt", {ALL: "wfp8afp8"}),
        ("llama", CT, {ALL: W4, HEAD: W4}),
        ("qwen3", CT, {ALL: W4, HEAD: W8}),
        ("qwen3", "gptq", {ALL: W4, HEAD: W4}),
        *[("qwen3", format, {"[qkv]_proj": W8, ALL: W4}) for format in (CT, "gptq")],
        *[("qwen3", format, {"(gate|up)_proj": W8, ALL: W4}) for format in (CT, "gptq")],
        *[("qwen3_moe", format, {ATTENTION: W8, ALL: W4}) for format in (CT, "gptq")],
        ("gpt_oss", "mxfp4", {"experts$": "mxfp4"}),
    ],
)
def test_every_parameter_is_filled(read, model_type, format, schemes):
    assert read(quantized(model_type, schemes), format) == []


@pytest.mark.parametrize(
    ("model_type", "format", "schemes", "error"),
    [
        *[("gpt_oss", format, {ALL: s}, GUARDS[format]) for format, s in SCHEMES.items()],
        ("qwen3", CT, {"q_proj": W4, ALL: W4_ZP}, GUARDS[CT]),
        ("qwen3", "gptq", {"q_proj": W8, ALL: W4}, GUARDS["gptq"]),
        ("gpt2", CT, {"attn.c_proj": "w8a8"}, GUARDS[CT]),
        ("qwen3", CT, {ALL: "nvfp4"}, GUARDS[CT]),
        ("qwen3", "gptq", {"[qkv]_proj": W4_ZP, ALL: W4}, "sym=False"),
        ("qwen3_moe", "gptq", {ATTENTION: W4, ALL: W4_ZP}, "sym=False"),
        ("qwen3", "fp8", dict.fromkeys([ALL, HEAD], SCHEMES["fp8"]), "lm_head.weight_scale_inv"),
        ("qwen3_moe", "mxfp4", {"experts$": "mxfp4"}, "has no parameter"),
        ("qwen3", "modelopt", {"q_proj": "w8a16", ALL: "wfp8afp8"}, GUARDS["modelopt"]),
        ("qwen3", "qqq", {ALL: "w4a8"}, "Unknown quantization method"),
    ],
)
def test_what_it_would_misread_is_refused(read, model_type, format, schemes, error):
    assert re.search(error, str(read(quantized(model_type, schemes), format)))


def test_nvfp4_is_read_where_joined_layers_share_their_global_scale(read):
    model = quantized("qwen3", {ALL: "nvfp4"})
    for path, weight in quantized_layers(model).items():
        shared = replace(weight, channel_scales=torch.full_like(weight.channel_scales, 1024))
        model.set_submodule(path, nf.Linear(nf.pack(shared)))
    assert read(model, CT) == []


def test_a_calibrated_folder_is_read(call, tmp_path):
    folder = calibrated(tmp_path, W4, **SIZES)
    assert call("read", folder) == []
    path = "model.layers.0.mlp.down_proj"
    words = call("parameter", folder, f"{path}.weight_packed")
    scales = call("parameter", folder, f"{path}.weight_scale")
    codes = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    expected = quantized_layers(nf.from_pretrained(folder))[path].dequantize(torch.float32)
    assert torch.equal(codes * scales.float().repeat_interleave(128, 1), expected)
