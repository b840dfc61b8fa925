"""DeepSeek-V4, whose model in vLLM renames its scales and multiplies `wo_a` for itself."""

import pytest
import torch

import published_layers
from checkpoint_files import Checkpoint

WIDTH, EXPERTS = 256, 2
CONFIG = {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "layer_types": ["sliding_attention"],
    "mlp_layer_types": ["moe"],
    "max_position_embeddings": 64,
    "quantization_config": {
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
SHAPES = {
    "attn.wq_a": (128, WIDTH),
    "attn.wkv": (512, WIDTH),
    "attn.wq_b": (1024, 128),
    "attn.wo_a": (256, 512),
    "attn.wo_b": (WIDTH, 256),
    **{f"ffn.shared_experts.w{number}": (WIDTH, WIDTH) for number in (1, 2, 3)},
}
FP8 = published_layers.fp8_powers((128, 128), "scale", torch.float8_e8m0fnu)
LAYER = "model.layers.0"


def write(folder, expert_dtype):
    """Returns each layer's values, by its stored path within the block."""
    make = published_layers.deepseek_fp4 if expert_dtype == "fp4" else FP8
    layers = {path: FP8(*shape) for path, shape in SHAPES.items()}
    layers |= {
        f"ffn.experts.{e}.w{number}": make(WIDTH, WIDTH) for e in range(EXPERTS) for number in "123"
    }
    tensors = {
        f"layers.0.{path}.{suffix}": tensor
        for path, (stored, _) in layers.items()
        for suffix, tensor in stored.items()
    }
    Checkpoint(CONFIG | {"expert_dtype": expert_dtype}, tensors, {}).write(folder)
    return {path: values.float() for path, (_, values) in layers.items()}


@pytest.mark.parametrize("expert_dtype", ["fp4", "fp8"])
def test_each_layer_gets_its_own_scales(ranks, expert_dtype, tmp_path):
    values = write(tmp_path, expert_dtype)
    ranks("load_deepseek_v4", tmp_path)
    x = torch.randn(5, WIDTH).sign()  # FP8 holds these exactly.

    def check(found, path, x=x):
        torch.testing.assert_close(found, x @ values[path].T, rtol=1e-4, atol=1e-4)

    for q, kv in ranks("multiply", f"{LAYER}.attn.fused_wqa_wkv", x):
        check(q, "attn.wq_a")
        check(kv, "attn.wkv")
    shares = ranks("multiply", f"{LAYER}.attn.wq_b", x[:, :128])
    check(torch.cat([y for (y,) in shares], 1), "attn.wq_b", x[:, :128])
    check(ranks("multiply", f"{LAYER}.attn.wo_b", x)[0][0], "attn.wo_b")
    shares = ranks("multiply", f"{LAYER}.ffn.shared_experts.gate_up_proj", x)
    for part, number in enumerate("13"):
        check(torch.cat([share[part] for share in shares], 1), f"ffn.shared_experts.w{number}")
    grouped = torch.cat(ranks("plain_weight", f"{LAYER}.attn.wo_a"))
    assert torch.equal(grouped.float().flatten(0, -2), values["attn.wo_a"])

    weights, indices = torch.rand(5, EXPERTS), torch.arange(EXPERTS).repeat(5, 1)
    found = sum(ranks("run_experts", f"{LAYER}.ffn.experts.routed_experts", x, weights, indices))
    expected = 0
    for e in range(EXPERTS):
        gate, down, up = (values[f"ffn.experts.{e}.w{number}"] for number in "123")
        hidden = torch.nn.functional.silu((x @ gate.T).clamp(max=10)) * (x @ up.T).clamp(-10, 10)
        expected += weights[:, e, None] * (hidden @ down.T)
    # With FP8 experts, `hidden` is rounded to FP8.
    assert (found - expected).norm() < (0.05 if expert_dtype == "fp8" else 1e-4) * expected.norm()
