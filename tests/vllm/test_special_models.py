"""Models and options of vLLM's that do more with a layer than load it and call it."""

import pytest
import torch
from torch.nn.functional import gelu

from checkpoint_files import Checkpoint, float_model
from models import dense, linear, mixture, put, weight_of

INDEXER = "model.layers.0.self_attn.indexer"
DEEPSEEK_V32 = {
    "model_type": "deepseek_v32",
    "architectures": ["DeepseekV32ForCausalLM"],
    "num_hidden_layers": 1,
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "index_n_heads": 8,
}

IN_PROJ = "backbone.layers.0.mixer.in_proj"
INNER, STATE, HEADS = 128, 16, 8
MAMBA2 = {
    "model_type": "mamba2",
    "architectures": ["Mamba2ForCausalLM"],
    "num_hidden_layers": 1,
    "num_heads": HEADS,
    "head_dim": INNER // HEADS,
    "state_size": STATE,
    "intermediate_size": INNER,
}


def with_indexer(name):
    checkpoint = dense(name, **DEEPSEEK_V32)
    checkpoint.make_float(f"{INDEXER}.weights_proj")
    return checkpoint


@pytest.mark.parametrize("name", ["fp8-blocks", "gptq-act-order"])
def test_an_indexer_gets_its_keys_weight_as_floats(one_rank, name, tmp_path):
    for step in ("load_without_attention", "load_again"):
        checkpoint = with_indexer(name)
        one_rank(step, checkpoint.write(tmp_path / step))
        (found,) = one_rank("attribute", f"{INDEXER}.wk_weights_proj", "weight")
        keys = checkpoint.weights[f"{INDEXER}.wk"].dequantize()
        heads = checkpoint.tensors[f"{INDEXER}.weights_proj.weight"]
        assert torch.equal(found, torch.cat([keys, heads]))


@pytest.mark.parametrize("name", ["fp8-blocks", "gptq-act-order"])
def test_an_indexer_refuses_quantised_weights_of_its_heads(one_rank, name, tmp_path):
    """vLLM builds that layer without asking any method."""
    folder = dense(name, **DEEPSEEK_V32).write(tmp_path)
    with pytest.raises((KeyError, ValueError), match=r"indexer\.weights_proj"):
        one_rank("load_without_attention", folder)


def mamba2(name, groups):
    settings = MAMBA2 | {"n_groups": groups}
    checkpoint = dense(name)
    checkpoint.config |= settings
    checkpoint.tensors, checkpoint.weights = float_model(**settings).state_dict(), {}
    rows = 2 * INNER + 2 * groups * STATE + HEADS
    put(checkpoint, IN_PROJ, name, weight_of(name, rows, 64))
    return checkpoint


@pytest.mark.parametrize("name", ["gptq-act-order", "compressed-tensors", "fp8-static"])
@pytest.mark.parametrize("groups", [1, 2])
def test_mamba2_gives_each_rank_its_heads_and_their_groups(ranks, name, groups, tmp_path):
    x = torch.randn(5, 64)
    for step in ("load", "load_again"):
        checkpoint = mamba2(name, groups)
        ranks(step, checkpoint.write(tmp_path / step))
        sizes = [INNER, INNER, groups * STATE, groups * STATE, HEADS]
        parts = linear(x, checkpoint.weights[IN_PROJ]).split(sizes, dim=1)
        for rank, outputs in enumerate(ranks("multiply", IN_PROJ, x)):
            shares = [y if y.shape[1] == STATE else y.chunk(ranks.count, 1)[rank] for y in parts]
            assert torch.equal(torch.cat(outputs, dim=1), torch.cat(shares, dim=1))


@pytest.mark.parametrize(
    ("model_type", "architecture", "mlp", "first", "second"),
    [
        ("starcoder2", "Starcoder2ForCausalLM", "model.layers.0.mlp", "c_fc", "c_proj"),
        ("falcon", "FalconForCausalLM", "transformer.h.0.mlp", "dense_h_to_4h", "dense_4h_to_h"),
    ],
)
def test_awq_divides_an_activations_output(
    ranks, model_type, architecture, mlp, first, second, tmp_path
):
    x = torch.randn(5, 64)
    for step in ("load", "load_again"):
        changes = {"model_type": model_type, "architectures": [architecture], "hidden_act": "gelu"}
        model = float_model(use_bias=False, **changes)
        config = model.config.to_dict() | {"quantization_config": dense("awq").settings}
        checkpoint = Checkpoint(config, model.state_dict(), {})
        for path in (f"{mlp}.{first}", f"{mlp}.{second}"):
            put(checkpoint, path, "awq", weight_of("awq", *model.get_submodule(path).weight.shape))
        up, down = checkpoint.weights.values()
        checkpoint.tensors[f"{mlp}.act.scales"] = scales = (2 ** torch.randn(up.shape[0])).half()
        ranks(step, checkpoint.write(tmp_path / step))
        results = ranks("forward", mlp, x)
        if model_type == "falcon":  # Its block adds the ranks' shares.
            results = [sum(y for y, _ in results)]
        for y in results:
            torch.testing.assert_close(y, linear(gelu(linear(x, up)) / scales, down))


def test_lora_is_refused_for_quantised_experts_alone(one_rank, tmp_path):
    folder = mixture("awq").write(tmp_path)
    (error,) = one_rank("refusal", folder, enable_lora=True)
    assert "model.layers.0.mlp.experts: quantised experts take no LoRA adapters" in error
    targets = ["qkv_proj", "o_proj"]
    one_rank("load", folder, enable_lora=True, lora_target_modules=targets)
    assert one_rank("layers_with_lora") == [{f"model.layers.0.self_attn.{t}" for t in targets}]
