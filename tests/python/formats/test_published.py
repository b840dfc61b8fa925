"""The quantisation settings of published models, restated in short, each on a tiny model.

docs/formats.md lists the same models. Lists of float layers are cut, since the tensors tell them.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import needlefish as nf
import published_layers as layers
from checkpoint_files import describe, settings_for
from expert_files import packed_weights
from needlefish._core.packed_weight import as_parameter
from needlefish._models.float_experts import STACKS, read_form
from tiny_models import run, tiny_model

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("ignore:from_pretrained"),
]

BLOCK_FP8, STATIC_FP8, MXFP8 = "wfp8afp8-b128x128-ag128", "wfp8afp8-t-as", "wfp8a16-g32"
# These are patterns of stored paths, outside the vision towers.
EXPERTS = r"\.(experts\.\d+\.\w+|experts\.\w+_proj|moe\.\w+_proj)$"
MLP = r"(mlp|experts?|mixer)\.((gate|up|down)_proj|w[123])$"
PROJECTIONS = rf"{EXPERTS}|_proj(_with_mqa|_qkv|_z)?$|\.w[123]$"
TOWER = re.compile(r"vision|visual|audio|projector")


class Published(NamedTuple):
    kind: str
    settings: dict
    makers: dict[str, Callable]  # By pattern, of which the first to match counts.
    schemes: set[str]
    file: str = "config.json"
    is_fused: bool = False  # Whether its experts are.
    sizes: dict = {}  # noqa: RUF012


def fp8(**more):
    block = {"weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    return {"quant_method": "fp8", "fmt": "e4m3", **block, **more}


def in_blocks(kind, **more):
    return Published(kind, fp8(**more), {PROJECTIONS: layers.fp8_blocks}, {BLOCK_FP8})


def modelopt(algorithm, **more):
    """As ModelOpt writes config.json. Its groups look like those of compressed-tensors."""
    kind = {"dynamic": False, "type": "float", "num_bits": 8}
    kind |= {"num_bits": 4, "group_size": 16} if algorithm == "NVFP4" else {}
    return {
        "quant_method": "modelopt",
        "quant_algo": algorithm,
        "config_groups": {"group_0": {"weights": kind, "input_activations": kind}},
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
        "ignore": ["lm_head"],
        **more,
    }


def nvfp4(kind, pattern):
    return Published(kind, modelopt("NVFP4"), {pattern: layers.nvfp4}, {"nvfp4"})


def in_own_file(kind, algorithm, makers, schemes, **more):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", **more}
    return Published(kind, {"quantization": settings}, makers, schemes, "hf_quant_config.json")


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def integers(kind, format, scheme, settings=None, pattern=PROJECTIONS):
    settings = settings or settings_for(format, scheme, False)
    sizes = {"hidden_size": 128, "head_dim": 32}
    makers = {pattern: layers.integers(format, scheme)}
    return Published(kind, settings, makers, {scheme}, sizes=sizes)


# The test replaces this with a rule for each layer, by the function that made it.
LISTED = {"quantized_layers": "each"}
ALGORITHMS = {
    layers.fp8_static: {"quant_algo": "FP8"},
    layers.nvfp4: {"quant_algo": "NVFP4", "group_size": 16},
    layers.nvfp4_weights: {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    (modelopt_mxfp8 := layers.fp8_powers((1, 32), "weight_scale", torch.uint8)): {
        "quant_algo": "MXFP8"
    },
}
FP8_AND_FP4 = {
    rf"{EXPERTS}|{MLP}|lm_head": layers.nvfp4_weights,
    PROJECTIONS: layers.fp8_static,
}
DEEPSEEK_FP8 = {
    r"\.(wq_[ab]|wo_[ab]|attn\.wkv|w[123])$": layers.fp8_powers(
        (128, 128), "scale", torch.float8_e8m0fnu
    )
}
FP8_ROWS = {"num_bits": 8, "type": "float", "strategy": "channel"}

STEP = {"sliding_window": 8, "mlp_layer_types": ["dense", "sparse"]}

MODELS = {
    "Qwen3-32B-FP8": in_blocks("qwen3"),
    "Qwen3-30B-A3B-FP8": in_blocks("qwen3_moe", modules_to_not_convert=["lm_head"]),
    "DeepSeek-V3": in_blocks("deepseek_v3"),
    "DeepSeek-V3.2": in_blocks("deepseek_v32", scale_fmt="ue8m0"),
    "GLM-5-FP8": in_blocks("glm_moe_dsa"),
    "MiniMax-M2.5": in_blocks("minimax_m2", fmt="float8_e4m3fn"),
    "MiMo-V2-Flash": in_blocks("mimo_v2_flash"),
    "Step-3.7-Flash-FP8": in_blocks("step3p7", fmt=None)._replace(is_fused=True, sizes=STEP),
    "DeepSeek-V4-Flash": Published(
        "deepseek_v4",
        fp8(scale_fmt="ue8m0"),
        {EXPERTS: layers.deepseek_fp4, **DEEPSEEK_FP8},
        {BLOCK_FP8, "mxfp4"},
        sizes={"hidden_size": 128, "q_lora_rank": 128},
    ),
    "MiniMax-M3-MXFP8": Published(
        "minimax_m3_vl",
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
        {PROJECTIONS: layers.fp8_powers((1, 32), "weight_scale_inv", torch.uint8)},
        {MXFP8},
    ),
    "gpt-oss-20b": Published(
        "gpt_oss",
        {"quant_method": "mxfp4"},
        {EXPERTS: layers.gpt_oss_fp4},
        {"mxfp4"},
        is_fused=True,
    ),
    "Kimi-K2.5": Published(
        "kimi_k25",
        compressed("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
        {EXPERTS: layers.integers("compressed-tensors", "w4a16-g32")},
        {"w4a16-g32"},
    ),
    "Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": Published(
        "llama4",
        compressed("float-quantized", FP8_ROWS, FP8_ROWS | {"strategy": "token", "dynamic": True}),
        {EXPERTS: layers.fp8_rows},
        {"wfp8afp8"},
    ),
    "Qwen2.5-0.5B-Instruct-GPTQ-Int4": integers("qwen2", "gptq", "w4a16-g128"),
    "dolphin-2.8-mistral-7b-v02-AWQ": integers("mistral", "awq", "w4a16-g128-zp"),
    "Llama-3.1-70B-Instruct-FP8": in_own_file(
        "llama", "FP8", {PROJECTIONS: layers.fp8_static}, {STATIC_FP8}
    ),
    "Qwen3-32B-FP8-Static-PerTensor": Published(
        "qwen3",
        modelopt("FP8", quant_method=None, kv_cache_scheme="FP8"),
        {PROJECTIONS: layers.fp8_static},
        {STATIC_FP8},
    ),
    "Nemotron-3-Super-120B-A12B-FP8": in_own_file(
        "nemotron_h", "FP8", {PROJECTIONS: layers.fp8_static}, {STATIC_FP8}
    ),
    "Nemotron-3-Nano-30B-A3B-NVFP4": in_own_file(
        "nemotron_h", "NVFP4", {PROJECTIONS: layers.nvfp4}, {"nvfp4"}, group_size=16
    ),
    "Qwen3-235B-A22B-NVFP4": in_own_file(
        "qwen3_moe", "NVFP4", {PROJECTIONS: layers.nvfp4}, {"nvfp4"}, group_size=16
    ),
    "GLM-5.1-NVFP4": nvfp4("glm_moe_dsa", EXPERTS),
    "Gemma-4-31B-IT-NVFP4": nvfp4("gemma4_text", MLP),
    "Kimi-K2.5-NVFP4": nvfp4("kimi_k25", f"{EXPERTS}|{MLP}"),
    "MiniMax-M2.5-NVFP4": nvfp4("minimax_m2", EXPERTS),
    "Qwen3.5-122B-A10B-NVFP4": nvfp4("qwen3_5_moe", EXPERTS),
    "Qwen3.6-27B-NVFP4": Published(
        "qwen3_5", modelopt("MIXED_PRECISION", **LISTED), FP8_AND_FP4, {STATIC_FP8, "nvfp4"}
    ),
    "Nemotron-3.5-Lightning-30B-A3B-NVFP4": in_own_file(
        "nemotron_h", "MIXED_PRECISION", FP8_AND_FP4, {STATIC_FP8, "nvfp4"}, **LISTED
    ),
    "MiniMax-M3-NVFP4": Published(
        "minimax_m3_vl",
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", **LISTED},
        {EXPERTS: layers.nvfp4, PROJECTIONS: modelopt_mxfp8},
        {MXFP8, "nvfp4"},
    ),
    "DeepSeek-V4-Flash-NVFP4": Published(
        "deepseek_v4",
        modelopt("MIXED_PRECISION", **fp8(scale_fmt="ue8m0"), moe_quant_algo="NVFP4", **LISTED),
        {EXPERTS: layers.nvfp4, **DEEPSEEK_FP8},
        {BLOCK_FP8, "nvfp4"},
    ),
}


def matrices(path, tensor, published):
    """The stored path of each layer in a float tensor, and a view of its [N, K] values."""
    if tensor.dim() == 2:
        return [(path, tensor)]
    stack = tensor.mT if published.kind in ("llama4", "gpt_oss") else tensor
    if published.is_fused:
        return [(path, each) for each in stack]
    parent, _, name = path.rpartition(".")
    names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    return [
        (f"{parent}.{expert}.{name}", part)
        for expert, rows in enumerate(stack)
        for name, part in zip(names, rows.chunk(len(names)), strict=True)
    ]


def write(published, floats, folder):
    """Writes the checkpoint, and gives the float one in `floats` the same values."""
    tensors = {name: t.clone() for name, t in load_file(floats / "model.safetensors").items()}
    stored, rules = {}, {}
    for name, tensor in tensors.items():
        path = name.removesuffix(".weight")
        makers = [make for pattern, make in published.makers.items() if re.search(pattern, path)]
        if not makers or tensor.dim() < 2 or TOWER.search(path):
            stored[name] = tensor.clone()
            continue
        made = []
        for layer, values in matrices(path, tensor, published):
            parts, meant = makers[0](*values.shape)
            values.copy_(meant)
            made.append(
                {f"{layer}.{suffix}": part.contiguous().clone() for suffix, part in parts.items()}
            )
            if makers[0] in ALGORITHMS:
                rules[re.sub(r"(?<=experts)\.\d.*", "", layer)] = ALGORITHMS[makers[0]]
        if published.is_fused and tensor.dim() == 3:
            made = [{key: torch.stack([each[key] for each in made]) for key in made[0]}]
        for each in made:
            stored |= {
                re.sub(r"\.(blocks|scales)$", r"_\1", k) if published.is_fused else k: t
                for k, t in each.items()
            }
    save_file(tensors, floats / "model.safetensors", {"format": "pt"})

    folder.mkdir()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads(json.dumps(published.settings).replace('"each"', json.dumps(rules)))
    config = json.loads((floats / "config.json").read_text())
    if published.file == "config.json":
        config["quantization_config"] = settings
    else:
        (folder / published.file).write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))


def float_values(reference, key):
    """The [N, K] values that a packed parameter should have, for each of its experts."""
    path, _, name = key.rpartition(".")
    module = reference.get_submodule(path)
    if name == "weight":
        return [module.weight]
    form = read_form(module)
    (stack,) = (module.get_parameter(each) for each in form.stacks if STACKS[each] == name)
    stack = stack.mT if form.is_transposed else stack
    return list(stack if name == "down" else stack[:, form.row_order(stack.shape[1])])


def with_float_inputs(weight):
    scheme = re.sub(r"-as$|-ag128$", "", weight.scheme.replace("afp8", "a16"))
    return replace(weight, scheme=scheme, input_scale=None)


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_matches_its_dequantised_weights(name, tmp_path):
    published, floats, folder = MODELS[name], tmp_path / "floats", tmp_path / "published"
    try:
        model_class = type(tiny_model(published.kind, floats, **published.sizes))
    except KeyError:
        pytest.skip(f"this Transformers has no {published.kind}")
    if published.kind == "step3p7" and transformers.__version__.startswith("5.17."):
        pytest.skip("in this Transformers its experts have a forward of their own")
    write(published, floats, folder)
    reference, model = model_class.from_pretrained(floats), nf.from_pretrained(folder)

    weights = {k: w if isinstance(w, list) else [w] for k, w in packed_weights(model).items()}
    assert {each[0].scheme for each in weights.values()} == published.schemes
    assert {layer.scheme for layer in describe(folder).layers} - {None} == published.schemes
    for key, each in weights.items():
        found = [weight.dequantize() for weight in each]
        torch.testing.assert_close(found, float_values(reference, key), rtol=0, atol=0, msg=key)
    nf.save_pretrained(model, tmp_path / "saved")
    assert torch.equal(run(nf.from_pretrained(tmp_path / "saved")), run(model))

    # Rounded activations would send some tokens to other experts.
    for key, each in weights.items():
        path, _, name = key.rpartition(".")
        exact = list(map(with_float_inputs, each))
        packed = as_parameter(nf.pack(exact[0] if name == "weight" else exact))
        setattr(model.get_submodule(path), name, packed)
    expected = run(reference)
    assert (run(model) - expected).norm() <= 1e-4 * expected.norm()


def test_the_docs_list_the_same_models():
    page = (Path(__file__).parents[3] / "docs/formats.md").read_text("utf-8")
    table = page.partition("### Published models")[2].partition("\n#")[0]
    rows = [row.split("|")[2] for row in table.splitlines() if row.startswith("|")][2:]
    assert sorted(name.strip() for row in rows for name in row.split(",")) == sorted(MODELS)
