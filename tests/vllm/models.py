"""Small checkpoints for vLLM's models, with the weights that they hold."""

from dataclasses import replace

import torch

import needlefish as nf
from checkpoint_files import Checkpoint, float_model, random_weight
from command_line import run
from command_models import CPU, make_tokenizer

GOLDEN = [
    "gptq_sym",
    "gptq_asym_act",
    "gptq_v2_dynamic",
    "awq",
    "ct_w4a16_asym",
    "ct_fp8_dynamic",
]

# vLLM runs Llama through Transformers' model, and Mistral through a Llama of its own.
AS_MISTRAL = {"hf_overrides": {"architectures": ["MistralForCausalLM"]}}

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 4, 2, 64, 96
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE, "norm_topk_prob": True}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

# By model_type: the rest of its config, where its experts are stored, and their projections.
MIXTURES = {
    "qwen3_moe": (
        _QWEN | {"architectures": ["Qwen3MoeForCausalLM"], "head_dim": 32},
        "mlp",
        _PROJECTIONS,
    ),
    "qwen2_moe": (
        _QWEN | {"architectures": ["Qwen2MoeForCausalLM"], "shared_expert_intermediate_size": 64},
        "mlp",
        _PROJECTIONS,
    ),
    "mixtral": (
        {"architectures": ["MixtralForCausalLM"], "num_local_experts": EXPERTS},
        "block_sparse_moe",
        ("w1", "w3", "w2"),
    ),
}

# By name: a format, a scheme, and whether it has act-order.
FORMATS = {
    "gptq-act-order": ("gptq", "w4a16-g32-zp", True),
    "gptq-3-bits": ("gptq_v2", "w3a16-g32-zp", False),
    "awq": ("awq", "w4a16-g32-zp", False),
    "compressed-tensors": ("compressed-tensors", "w8a16-g32", False),
    "fp8-blocks": ("fp8", "wfp8afp8-b128x128-ag128", False),
    "fp8-static": ("fp8", "wfp8afp8-t-as", False),
    "modelopt-fp8": ("modelopt", "wfp8afp8-t-as", False),
    "modelopt-nvfp4": ("modelopt", "nvfp4", False),
    "mxfp8": ("mxfp8", "wfp8a16-g32", False),
}
INTEGER_FORMATS = ("gptq", "gptq_v2", "awq", "compressed-tensors")


def dense(name, **changes):
    format, scheme, act_order = FORMATS[name]
    if format in INTEGER_FORMATS:
        return Checkpoint.make(format, scheme, act_order, **changes)
    checkpoint = Checkpoint.make(**changes)
    checkpoint.config["quantization_config"] = {
        "quant_method": format,
        "activation_scheme": "static" if "-as" in scheme else "dynamic",
        "weight_block_size": [128, 128] if "-b" in scheme else None,
    }
    if format == "modelopt":
        checkpoint.settings["quant_algo"] = name.partition("-")[2].upper()
    for path, weight in dict(checkpoint.weights).items():
        put(checkpoint, path, name, weight_of(name, *weight.shape))
    return checkpoint


def mixture(name, model_type="qwen3_moe", **changes):
    """Stored one expert at a time."""
    config, block, projections = MIXTURES[model_type]
    config = config | {"model_type": model_type, "num_experts_per_tok": TOP_K} | changes
    checkpoint = dense(name, num_hidden_layers=1, **config)
    for path in [path for path in checkpoint.weights if path.endswith("shared_expert_gate")]:
        checkpoint.weights[path] = nf.quantize(torch.randn(1, HIDDEN), "w8a16")
        checkpoint.make_float(path)
    checkpoint.tensors = {
        key.replace(".mlp.", f".{block}."): tensor
        for key, tensor in checkpoint.tensors.items()
        if ".experts." not in key
    }
    checkpoint.tensors[f"model.layers.0.{block}.gate.weight"] = torch.randn(EXPERTS, HIDDEN).half()
    inner = config.get("moe_intermediate_size", INTERMEDIATE)
    for expert in range(EXPERTS):
        gate, up = (weight_of(name, inner, HIDDEN) for _ in range(2))
        up = replace(up, group_index=gate.group_index, input_scale=gate.input_scale)  # One input.
        weights = gate, up, weight_of(name, HIDDEN, inner)
        for projection, weight in zip(projections, weights, strict=True):
            put(checkpoint, f"model.layers.0.{block}.experts.{expert}.{projection}", name, weight)
    return checkpoint


def calibrated(parent, scheme, **config):
    """The folder that `needlefish quantize --calibrate` makes of a float model."""
    source, folder = parent / "float", parent / "calibrated"
    float_model(**config).save_pretrained(source)
    make_tokenizer().save_pretrained(source)
    run("quantize", source, folder, "--scheme", scheme, "--calibrate", "--tokens", 256, *CPU)
    return folder


def weight_of(name, n, k):
    format, scheme, act_order = FORMATS[name]
    if format in INTEGER_FORMATS:
        return random_weight(scheme, n, k, act_order)
    input_scale = 0.01 + 0.01 * torch.rand(()) if "-as" in scheme else None
    weight = nf.quantize(0.1 * torch.randn(n, k), scheme, input_scale=input_scale)
    if scheme == "nvfp4":
        return replace(
            weight, channel_scales=1 / weight.channel_scales, channel_scales_divide=False
        )
    if format == "mxfp8":
        return replace(weight, scales=weight.scales.to(torch.float8_e8m0fnu).bfloat16())
    return weight


def put(checkpoint, path, name, weight):
    format = FORMATS[name][0]
    if format in INTEGER_FORMATS:
        checkpoint.put(path, format, weight)
        return
    tensors = {"weight": weight.codes.view(torch.float8_e4m3fn)}
    if weight.scheme == "nvfp4":
        tensors["weight"] = weight.codes[:, ::2] | weight.codes[:, 1::2] << 4
        tensors |= {"weight_scale": weight.scales, "weight_scale_2": weight.channel_scales[0]}
        tensors["input_scale"] = torch.tensor(0.01)
    elif format == "mxfp8":
        tensors["weight_scale_inv"] = weight.scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    elif weight.input_scale is None:
        tensors["weight_scale_inv"] = weight.scales[::128]
    else:
        tensors |= {"weight_scale": weight.scales[0, 0], "input_scale": weight.input_scale[0]}
    checkpoint.put_tensors(path, tensors)
    checkpoint.weights[path] = weight


def linear(x, weight, bias=None):
    return nf.linear(x, nf.pack(weight), bias)
