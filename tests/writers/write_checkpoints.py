"""Has the formats' own tools write the tiny checkpoints in tests/python/data/written.

Beside each goes products.safetensors: random inputs times each weight, as its writer reads it.
These tools need a newer PyTorch than the tests use, so `make written-checkpoints` runs this.
"""

import copy
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

WRITTEN = Path(__file__).parents[1] / "python/data/written"
KEPT_FILES = (
    "config.json",
    "quantize_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
    "*.safetensors*",
)
VOCABULARY = 32
LENGTH = 32


def write_float_model(folder, model_type="llama", **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 128}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, initializer_range=0.1, pad_token_id=0, **sizes | counts | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def calibration():
    return list(torch.randint(3, VOCABULARY, (16, 1, LENGTH)))


def gptqmodel(config_class, backend, source, target, **settings):
    """Returns the [N, K] weights that it reads from its own file."""
    from gptqmodel import GPTQModel
    from gptqmodel.nn_modules.qlinear import BaseQuantLinear
    from gptqmodel.quantization import config

    quantize_config = getattr(config, config_class)(offload_to_disk=False, **settings)
    model = GPTQModel.load(source, quantize_config, device="cpu", dtype=torch.float16)
    batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in calibration()]
    model.quantize(batches, backend=backend)
    model.save(target)
    loaded = GPTQModel.load(target, device="cpu", backend=backend, dtype=torch.float16).model
    return {
        path: layer(torch.eye(layer.in_features, dtype=torch.float16)).T
        for path, layer in loaded.named_modules()
        if isinstance(layer, BaseQuantLinear)
    }


def auto_round(format, source, target, **settings):
    """Returns the rounded weights that it means to export."""
    from auto_round import AutoRound

    sizes = {"iters": 0, "nsamples": 16, "seqlen": LENGTH, "disable_opt_rtn": True}
    tool = AutoRound(source, dataset=calibration(), device_map="cpu", **sizes, **settings)
    model, layers = tool.quantize()
    weights = {
        path: getattr(layer, "orig_layer", layer).weight.clone()
        for path, layer in model.named_modules()
        if layers.get(path, {}).get("bits", 16) < 16
    }
    tool.save_quantized(target, format=format)
    return weights


def modelopt(recipe, source, target, **by_layer):
    """Returns the weights that its own tensor classes make of its file."""
    import modelopt.torch.quantization as tool
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    settings = copy.deepcopy(getattr(tool, recipe))
    for name, other in by_layer.items():
        settings["quant_cfg"] += [
            rule | {"quantizer_name": f"*{name}{rule['quantizer_name']}"}
            for rule in getattr(tool, other)["quant_cfg"]
            if rule["quantizer_name"] in ("*", "*weight_quantizer", "*input_quantizer")
        ]
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tool.quantize(model, settings, lambda model: [model(ids) for ids in calibration()])
    export_hf_checkpoint(model, export_dir=target)

    stored, weights = load_file(Path(target, "model.safetensors")), {}
    for name, scale in stored.items():
        if (path := name.removesuffix(".weight_scale")) == name:
            continue
        codes, options = stored[f"{path}.weight"], {"scale": scale, "block_sizes": None}
        n, k = codes.shape
        kind = qtensor.MXFP8QTensor if scale.dtype == torch.uint8 else qtensor.FP8QTensor
        if codes.dtype == torch.uint8:
            kind = qtensor.MXFP4QTensor if scale.dtype == torch.uint8 else qtensor.NVFP4QTensor
            k, options["double_scale"] = 2 * k, stored.get(f"{path}.weight_scale_2")
            options["block_sizes"] = {-1: k // scale.shape[1]}
        elif scale.dim() == 4:
            options = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
        elif scale.dim() == 1:
            options["scale"] = scale[:, None]
        weights[path] = kind((n, k), torch.float32, codes).dequantize(**options)
    return weights


def bitsandbytes(source, target, **settings):
    """Returns the weights that it reads from its own file, in float32."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    options = {f"bnb_4bit_{key}": value for key, value in settings.items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu"
    ).save_pretrained(target)
    stored, weights = load_file(Path(target, "model.safetensors")), {}
    for name in (name.removesuffix(".absmax") for name in stored if name.endswith(".absmax")):
        parts = {key: each for key, each in stored.items() if key.startswith(f"{name}.")}
        state = QuantState.from_dict(parts, torch.device("cpu"))
        state.dtype = torch.float32
        weights[name.removesuffix(".weight")] = dequantize_4bit(stored[name], state)
    return weights


def mlx(source, target, **by_layer):
    """Returns the weights that it reads from its own file, in float32. Experts are stacked."""
    import mlx.core as mx
    import mlx_lm
    import numpy as np

    def choose(path, _):
        return by_layer.get(path.rpartition(".")[2], True)

    mlx_lm.convert(source, target, quantize=True, quant_predicate=choose)
    weights = {}
    for path, layer in mlx_lm.load(target)[0].named_modules():
        if "scales" in layer:
            wide = (each.astype(mx.float32) for each in (layer.scales, layer.biases))
            values = mx.dequantize(layer.weight, *wide, layer.group_size, layer.bits)
            weights[path] = torch.from_numpy(np.array(values))
    return weights


gptq = partial(gptqmodel, "GPTQConfig", "gptq_torch")
awq = partial(gptqmodel, "AWQConfig", "awq_torch")
fp8 = partial(gptqmodel, "FP8Config", "fp8_torch")
qqq = partial(gptqmodel, "QQQConfig", "qqq_torch")

# The first rule to match wins, and sorting these would put another first.
RULES = {
    r"-:.*\.o_proj": {},
    r"+:model.*\.up_proj": {"bits": 8, "group_size": 64},
    r"+:.*mlp": {"bits": 3},
}
BLOCKS = {"weight_scale_method": "block", "weight_block_size": [64, 32]}
MIXED = {"up_proj": {"bits": 8}, "down_proj": {"bits": 3, "group_size": 32}, "o_proj": {"bits": 16}}

CASES = {
    "gptqmodel_gptq": gptq,
    "gptqmodel_gptq_rules": partial(gptq, group_size=32, sym=False, desc_act=True, dynamic=RULES),
    "gptqmodel_awq": awq,
    "gptqmodel_fp8": partial(
        fp8, dynamic={r".*\.q_proj": {"weight_scale_method": "tensor"}, r".*\.up_proj": BLOCKS}
    ),
    "gptqmodel_qqq": qqq,
    "auto_round_gptq": partial(auto_round, "auto_gptq", layer_config=MIXED),
    "auto_round_awq": partial(auto_round, "auto_awq"),
    "auto_round_fp8": partial(auto_round, "fp8", scheme="FP8_BLOCK"),
    "auto_round_w4a16": partial(auto_round, "llm_compressor", scheme="W4A16"),
    "auto_round_fp8_static": partial(auto_round, "llm_compressor", scheme="FP8_STATIC"),
    "auto_round_nvfp4": partial(auto_round, "llm_compressor", scheme="NVFP4"),
    "auto_round_mxfp4": partial(auto_round, "llm_compressor", scheme="MXFP4"),
    "auto_round_mxfp8": partial(auto_round, "llm_compressor", scheme="MXFP8"),
    "auto_round_own": partial(auto_round, "auto_round", layer_config=MIXED),
    "auto_round_own_asymmetric": partial(auto_round, "auto_round", scheme="W2A16G32", sym=False),
    "auto_round_own_fp8": partial(auto_round, "auto_round", scheme="FP8_BLOCK"),
    "auto_round_own_fp4": partial(
        auto_round, "auto_round", scheme="MXFP4", layer_config={"up_proj": "MXFP8"}
    ),
    "auto_round_own_nvfp4": partial(auto_round, "auto_round", scheme="NVFP4"),
    "modelopt_fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt_nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt_mixed": partial(
        modelopt,
        "W4A16_NVFP4_CFG",
        _attn="FP8_PER_CHANNEL_PER_TOKEN_CFG",
        o_proj="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        gate_proj="MXFP8_DEFAULT_CFG",
        up_proj="MXFP8_DEFAULT_CFG",
    ),
    "bitsandbytes_nf4": partial(bitsandbytes, quant_type="nf4", use_double_quant=True),
    "bitsandbytes_fp4": partial(bitsandbytes, quant_type="fp4", quant_storage="float16"),
    "mlx": partial(
        mlx,
        o_proj=False,
        **{
            f"{name}_proj": {"bits": bits, "group_size": 32}
            for name, bits in {"q": 2, "k": 3, "v": 5, "gate": 6, "up": 8}.items()
        },
    ),
    "mlx_experts": mlx,
}
# The settings that some cases change in their model.
NARROW = {"hidden_size": 64, "intermediate_size": 64}
MODELS = {
    "gptqmodel_qqq": {"intermediate_size": 256},  # QQQ has groups only where K is above 128.
    # The MLP has more than 256 blocks, and those of down_proj run on from row to row.
    "bitsandbytes_nf4": NARROW | {"intermediate_size": 288},
    "bitsandbytes_fp4": NARROW,
    "mlx": NARROW | {"tie_word_embeddings": True},
    "mlx_experts": NARROW | {"model_type": "mixtral", "num_local_experts": 2, "head_dim": 32},
}


def write(name):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "float"), Path(scratch, "quantized")
        write_float_model(source, **MODELS.get(name, {}))
        weights = CASES[name](str(source), str(target))
        (config,) = target.rglob("config.json")
        shutil.rmtree(WRITTEN / name, ignore_errors=True)
        (WRITTEN / name).mkdir(parents=True)
        for file in (file for pattern in KEPT_FILES for file in config.parent.glob(pattern)):
            shutil.copyfile(file, WRITTEN / name / file.name)
    inputs = torch.randn(2, max(256, *(weight.shape[-1] for weight in weights.values())))
    products = {path: inputs[:, : w.shape[-1]] @ w.float().mT for path, w in weights.items()}
    save_file(products | {"inputs": inputs}, WRITTEN / name / "products.safetensors")


if __name__ == "__main__":
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few on two cores.
    for case in sys.argv[1:] or CASES:
        write(case)
