"""vLLM's own models, layers and loaders, against `nf.linear` on the weights of the checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import needlefish as nf
from checkpoint_files import (
    Checkpoint,
    float_model,
    quantized_layers,
    random_weight,
    vectors,
    with_bitmasks,
)
from models import AS_MISTRAL, FORMATS, GOLDEN, dense, linear
from needlefish._core.slicing import concatenate, interleave

OURS = "NeedlefishLinearMethod"
QKV = "model.layers.0.self_attn.qkv_proj"
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def check_model(ranks, folder, weights, dtype=torch.float32, **options):
    """Each of `weights` must be in a layer of ours, and each of those must be right."""
    methods, *_ = ranks("load", folder, dtype=dtype, **options)
    stored = load_file(folder / "model.safetensors")
    checked = set()
    for name in (name for name, method in methods.items() if method == OURS):
        parent, _, leaf = name.rpartition(".")
        is_split = leaf in FUSED and name not in weights
        paths = [f"{parent}.{part}" for part in FUSED[leaf]] if is_split else [name]
        assert weights.keys() & paths, f"{name} is float, and must stay vLLM's"
        parts = [
            weights.get(path) or nf.quantize(stored[f"{path}.weight"], "w16a16") for path in paths
        ]
        biases = [stored.get(f"{path}.bias") for path in paths]
        if ranks("attribute", name, "bias")[0] is None:
            biases = [None] * len(paths)
        check_layer(ranks, name, parts, [b if b is None else b.to(dtype) for b in biases], dtype)
        checked.update(paths)
    assert checked >= weights.keys()


@pytest.mark.parametrize("name", ["auto_round_own", "auto_round_own_fp4", "modelopt_mixed"])
@pytest.mark.filterwarnings("ignore:from_pretrained")
def test_what_other_tools_write(ranks, name, tmp_path):
    written = Path(__file__).parents[1] / "python/data/written" / name
    folder = shutil.copytree(written, tmp_path / name, ignore=shutil.ignore_patterns("products.*"))
    check_model(ranks, folder, quantized_layers(nf.from_pretrained(folder)))


def test_modelopts_own_file_may_hold_the_settings(one_rank, tmp_path):
    checkpoint = dense("modelopt-nvfp4")
    del checkpoint.config["quantization_config"]
    settings = {"quant_method": "modelopt", "producer": {"name": "modelopt"}}
    settings["quantization"] = {"quant_algo": "NVFP4", "group_size": 16}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    check_model(one_rank, checkpoint.write(tmp_path), checkpoint.weights)


def check_layer(ranks, name, parts, biases, dtype=torch.float32):
    x = torch.randn(5, parts[0].shape[1]).to(dtype)
    outputs = ranks("multiply", name, x)
    wholes = [linear(x, part, bias) for part, bias in zip(parts, biases, strict=True)]
    if activation := ranks("gate_of", name)[0]:
        whole = concatenate(parts)
        half = whole.shape[0] // 2
        wholes = [nf.linear(x, nf.pack(interleave(whole[:half], whole[half:])), None, activation)]
    if name.endswith(("o_proj", "down_proj")) and ranks.count == 2:
        half = x.shape[1] // 2
        (weight,), (whole,) = parts, wholes
        shares = [
            linear(x[:, :half], weight[:, :half], biases[0]),
            linear(x[:, half:], weight[:, half:]),
        ]
        for (y,) in outputs:
            assert torch.equal(y, shares[0] + shares[1]), name
        if "a16" in weight.scheme and dtype == torch.float32:
            torch.testing.assert_close(outputs[0][0], whole)
    elif name == "lm_head":
        assert torch.equal(outputs[0][0], wholes[0]), name
    else:
        if len(wholes) < len(outputs[0]):  # Its parts are stored as one.
            sizes = [y.shape[1] * ranks.count for y in outputs[0]]
            wholes = wholes[0].split(sizes, dim=1)
        for rank, ys in enumerate(outputs):
            for y, whole in zip(ys, wholes, strict=True):
                is_whole = y.shape == whole.shape  # Gathered, or the only key or value head.
                assert torch.equal(y, whole if is_whole else whole.chunk(2, 1)[rank]), name


@pytest.mark.parametrize("name", GOLDEN)
@pytest.mark.parametrize("options", [{}, AS_MISTRAL], ids=["transformers", "native"])
def test_golden_checkpoints_match_linear(ranks, name, options):
    folder = vectors() / "checkpoints" / name
    model = nf.from_pretrained(folder)
    for dtype in (model.dtype, torch.float32):
        check_model(ranks, folder, quantized_layers(model), dtype, **options)


@pytest.mark.parametrize("name", FORMATS)
def test_cuts_inside_groups_with_biases_and_one_key_head(ranks, name, tmp_path):
    checkpoint = dense(name, attention_bias=True, mlp_bias=True)
    for key in [key for key in checkpoint.tensors if key.endswith(".bias")]:
        checkpoint.tensors[key].normal_()
    check_model(ranks, checkpoint.write(tmp_path), checkpoint.weights)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8-g32", "nvfp4", "mxfp4", "w4a16-g32-2of4"])
def test_what_the_library_saves_is_served(ranks, scheme, tmp_path):
    model = float_model(intermediate_size=128)
    nf.quantize_(model, scheme)
    nf.save_pretrained(model, tmp_path)
    check_model(ranks, tmp_path, quantized_layers(model))


@pytest.mark.parametrize("options", [{}, AS_MISTRAL], ids=["transformers", "native"])
def test_layers_that_are_stored_fused(ranks, options, tmp_path):
    phi = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "pad_token_id": 0}
    checkpoint = dense("gptq-act-order", num_key_value_heads=2, **phi)
    assert QKV in checkpoint.weights
    check_model(ranks, checkpoint.write(tmp_path), checkpoint.weights, **options)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("vocabulary", [24, 72])  # With 24, the second rank has only padding.
def test_a_quantised_head_is_padded(ranks, vocabulary, tied, tmp_path):
    checkpoint = dense("gptq-act-order", vocab_size=vocabulary, tie_word_embeddings=tied)
    checkpoint.put("lm_head", "gptq", random_weight("w4a16-g32-zp", vocabulary, 64, True))
    check_model(ranks, checkpoint.write(tmp_path), checkpoint.weights, **AS_MISTRAL)


def test_a_model_may_reorder_rows(ranks, tmp_path):
    """Falcon stores each group's queries, key and value together, and vLLM separates them."""
    falcon = {"model_type": "falcon", "architectures": ["FalconForCausalLM"], "num_kv_heads": 2}
    model = float_model(new_decoder_architecture=True, num_hidden_layers=1, **falcon)
    config = model.config.to_dict() | {"quantization_config": dense("awq").settings}
    checkpoint = Checkpoint(config, model.state_dict(), {})
    path = "transformer.h.0.self_attention.query_key_value"
    checkpoint.put(path, "awq", weight := random_weight("w4a16-g32-zp", 192, 64))
    ranks("load", checkpoint.write(tmp_path))
    x = torch.randn(3, 64)
    by_kind = linear(x, weight).unflatten(1, (2, 3, 32)).unbind(2)
    for rank, ys in enumerate(ranks("multiply", path, x)):
        for y, whole in zip(ys, by_kind, strict=True):
            assert torch.equal(y, whole.flatten(1).chunk(ranks.count, dim=1)[rank])


def test_a_stored_layer_may_fill_several_shards(ranks, tmp_path):
    """Qwen3.5 stores q, k and v as one, beside z. Gemma 4 uses its keys as values too."""
    checkpoint = dense("gptq-act-order")
    checkpoint.settings["dynamic"] = {"z": {"bits": 8}}
    first, z = (
        random_weight("w4a16-g32-zp", 96, 64, True),
        random_weight("w8a16-g32-zp", 32, 64, True),
    )
    checkpoint.put("first", "gptq", first)
    checkpoint.put("z", "gptq", z)
    folder = checkpoint.write(tmp_path)
    ranks("load_merged", folder, "merged", [64, 16, 16, 32], {"first": (0, 1, 2), "z": 3})
    check_layer(ranks, "merged", [first[:64], first[64:80], first[80:], z], [None] * 4)
    ranks("load_merged", folder, "merged", [96, 32, 32], {"first": 0, "z": [1, 2], "absent": None})
    check_layer(ranks, "merged", [first, z, z], [None] * 3)


def test_a_model_that_was_saved_without_its_head(one_rank, tmp_path):
    checkpoint = dense("awq")
    del checkpoint.tensors["lm_head.weight"]
    checkpoint.tensors = {key.removeprefix("model."): t for key, t in checkpoint.tensors.items()}
    check_model(
        one_rank, checkpoint.write(tmp_path), checkpoint.weights, runner="pooling", **AS_MISTRAL
    )


def test_a_tied_float_head_stays_vllms(one_rank, tmp_path):
    checkpoint = dense("awq", tie_word_embeddings=True)
    del checkpoint.tensors["lm_head.weight"]
    check_model(one_rank, checkpoint.write(tmp_path), checkpoint.weights)


def test_bitmasks(ranks, tmp_path):
    model = nf.quantize_(float_model(), "w8a8-2of4")
    nf.save_pretrained(model, tmp_path / "dense")
    settings = json.loads((tmp_path / "dense/config.json").read_text())["quantization_config"]
    del settings["needlefish_scheme_suffixes"]
    tensors = load_file(tmp_path / "dense/model.safetensors")
    check_model(
        ranks, with_bitmasks(tmp_path / "sparse", tensors, settings), quantized_layers(model)
    )


def test_parts_share_a_call_when_they_can(one_rank, tmp_path):
    for name, calls in (("awq", 1), ("fp8-blocks", 1), ("gptq-act-order", 3)):
        one_rank("load", dense(name).write(tmp_path))
        assert len(one_rank("addresses", QKV)[0]) == calls


def test_a_reload_keeps_addresses(ranks, tmp_path):
    first, second = dense("awq"), dense("awq")
    ranks("load", first.write(tmp_path / "first"))
    before = ranks("addresses", QKV)
    ranks("load_again", second.write(tmp_path / "second"))
    parts = [second.weights[QKV.replace("qkv_proj", part)] for part in FUSED["qkv_proj"]]
    check_layer(ranks, QKV, parts, [None] * 3)
    assert ranks("addresses", QKV) == before


def test_kernels_are_compiled_after_loading_and_before_serving(one_rank):
    assert one_rank("compiler_calls", True) == [([], ["add"], ["add", "wait"])]
    assert one_rank("compiler_calls", False) == [([], ["add", "wait"], ["add", "wait"])]


def test_layouts_are_in_the_key_of_compiled_graphs(one_rank, tmp_path):
    checkpoint, keys = dense("gptq-act-order"), []
    for _ in range(2):
        one_rank("load", checkpoint.write(tmp_path))
        keys += one_rank("compile_key")
    checkpoint.make_float("model.layers.0.self_attn.k_proj")
    one_rank("load", checkpoint.write(tmp_path))
    assert keys[0] == keys[1] != one_rank("compile_key")[0]


def test_batch_invariance_follows_vllms_switch(one_rank, tmp_path):
    folder = dense("awq").write(tmp_path)
    one_rank("load", folder)
    assert one_rank("is_batch_invariant") == [False]
    one_rank("load", folder, {"VLLM_BATCH_INVARIANT": "1"})
    assert one_rank("is_batch_invariant") == [True]
    x = torch.randn(300, 64)
    (together,), (alone,) = (one_rank("multiply", QKV, rows) for rows in (x, x[7:8]))
    assert torch.equal(torch.cat(together, dim=1)[7:8], torch.cat(alone, dim=1))


@pytest.mark.skipif(
    not torch.cpu._is_avx512_supported(), reason="vLLM refuses an FP8 cache without AVX-512"
)
@pytest.mark.parametrize("name", ["fp8-static", "compressed-tensors", "modelopt-nvfp4"])
def test_scales_of_the_attention_cache_reach_vllm(one_rank, name, tmp_path):
    checkpoint, attention = dense(name), "model.layers.0.self_attn"
    keys, options = ("k_proj.output_scale", "v_proj.output_scale"), {"kv_cache_dtype": "fp8"}
    if name == "compressed-tensors":
        scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}
        checkpoint.settings["kv_cache_scheme"] = scheme
        keys, options = ("k_scale", "v_scale"), {}
    if name == "modelopt-nvfp4":
        checkpoint.settings["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        keys, options = ("k_proj.k_scale", "v_proj.v_scale"), {}
    for key, value in zip(keys, (0.25, 0.5), strict=True):
        checkpoint.tensors[f"{attention}.{key}"] = torch.tensor([value])
    one_rank("load", checkpoint.write(tmp_path), **AS_MISTRAL, **options)
    found = [
        one_rank("attribute", f"{attention}.attn", key)[0]
        for key in ("kv_cache_dtype", "_k_scale_float", "_v_scale_float")
    ]
    assert found == ["fp8_e4m3" if name.startswith("modelopt") else "fp8", 0.25, 0.5]


def test_latent_attention_recovers_its_weight_despite_a_static_scale(one_rank, tmp_path):
    deepseek = {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_key_value_heads": 2,
        "q_lora_rank": 64,
    }
    checkpoint = dense("fp8-static", **deepseek)
    one_rank("load", checkpoint.write(tmp_path))
    path = "model.layers.0.self_attn.kv_b_proj"
    (found,) = one_rank("recovered_weight", path)
    torch.testing.assert_close(found, checkpoint.weights[path].dequantize())
