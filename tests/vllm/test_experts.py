"""vLLM's routed experts, against one `nf.linear` for each projection of each expert."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.nn.functional import gelu, silu

from models import EXPERTS, FORMATS, HIDDEN, INTERMEDIATE, MIXTURES, TOP_K, linear, mixture, put

BLOCK = "model.layers.0.mlp.experts"


def swiglu(gate, up):
    return silu(gate) * up


def expert(checkpoint, paths, x, cuts, function=swiglu):
    """Summed over `cuts` of its inner dimension, since each rounds its activations for itself."""
    gate, up, down = (checkpoint.weights[path] for path in paths)
    inner = function(linear(x, gate), linear(x, up))
    step = inner.shape[1] // cuts
    shares = [slice(start, start + step) for start in range(0, inner.shape[1], step)]
    return sum(linear(inner[:, share], down[:, share]) for share in shares)


def routed(checkpoint, x, weights, indices, cuts, model_type="qwen3_moe", function=swiglu):
    _, block, projections = MIXTURES[model_type]
    y = torch.zeros_like(x)
    for number in range(EXPERTS):
        paths = [f"model.layers.0.{block}.experts.{number}.{each}" for each in projections]
        share = (weights * (indices == number)).sum(1, keepdim=True)
        y += share * expert(checkpoint, paths, x, cuts, function)
    return y


def check_block(ranks, checkpoint, folder, model_type="qwen3_moe", expert_parallel=False):
    methods, *_ = ranks("load", checkpoint.write(folder), enable_expert_parallel=expert_parallel)
    (name,) = (name for name in methods if name.endswith(".routed_experts"))
    assert methods[name] == "NeedlefishMoEMethod"
    block = f"model.layers.0.{MIXTURES[model_type][1]}"
    x = torch.randn(9, HIDDEN)
    scores = (x @ checkpoint.tensors[f"{block}.gate.weight"].float().T).softmax(1)
    weights, indices = scores.topk(TOP_K)
    weights /= weights.sum(1, keepdim=True)
    cuts = 1 if expert_parallel else ranks.count
    expected = routed(checkpoint, x, weights, indices, cuts, model_type)
    if model_type == "qwen2_moe":
        paths = [f"{block}.shared_expert.{each}" for each in MIXTURES[model_type][2]]
        gate = checkpoint.tensors[f"{block}.shared_expert_gate.weight"].float()
        expected += (x @ gate.T).sigmoid() * expert(checkpoint, paths, x, ranks.count)
        x, expected = x[None], expected[None]  # vLLM runs this model through Transformers' own.
    for y in ranks("forward", name.removesuffix(".experts.routed_experts"), x):
        torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(ranks, name, tmp_path):
    check_block(ranks, mixture(name), tmp_path)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe"])
def test_other_names_and_shared_experts(ranks, model_type, tmp_path):
    check_block(ranks, mixture("compressed-tensors", model_type), tmp_path, model_type)


@pytest.mark.parametrize("name", ["gptq-act-order", "fp8-static"])
def test_expert_parallelism(two_ranks, name, tmp_path):
    checkpoint = mixture(name)
    check_block(two_ranks, checkpoint, tmp_path, expert_parallel=True)

    # vLLM gives padding the expert -1, which as an index would be the last one.
    x, weights = torch.randn(3, HIDDEN), torch.rand(3, TOP_K)
    indices = torch.tensor([[-1, -1], [0, 3], [2, -1]])
    shares = two_ranks("run_experts", f"{BLOCK}.routed_experts", x, weights, indices)
    torch.testing.assert_close(sum(shares), routed(checkpoint, x, weights, indices, cuts=1))


def stacked():
    checkpoint = mixture("fp8-blocks", moe_intermediate_size=256)
    stacks = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    for (stack, parts), suffix in product(stacks.items(), ("", "_scale_inv")):
        names = [f"{BLOCK}.{e}.{part}.weight{suffix}" for e in range(EXPERTS) for part in parts]
        rows = torch.cat([checkpoint.tensors.pop(name) for name in names])
        checkpoint.tensors[f"{BLOCK}.{stack}{suffix}"] = rows.unflatten(0, (EXPERTS, -1))
    return checkpoint


def test_experts_that_are_stored_as_stacks(ranks, tmp_path):
    check_block(ranks, stacked(), tmp_path)


def test_stacks_that_are_stored_transposed(one_rank, tmp_path):
    checkpoint = stacked()
    checkpoint.tensors |= {k: t.mT for k, t in checkpoint.tensors.items() if k.startswith(BLOCK)}
    options = {"intermediate_size": 256, "is_fused_checkpoint_transposed": True}
    load_experts(one_rank, checkpoint.write(tmp_path), "silu", **options)
    x, weights = torch.randn(6, HIDDEN), torch.rand(6, TOP_K)
    indices = torch.rand(6, EXPERTS).topk(TOP_K).indices
    (y,) = one_rank("run_experts", "routed_experts", x, weights, indices)
    torch.testing.assert_close(y, routed(checkpoint, x, weights, indices, 1))


def test_experts_that_vllm_renames(one_rank, tmp_path):
    checkpoint = mixture("awq", "mixtral")
    for ours, theirs in zip(MIXTURES["qwen3_moe"][2], MIXTURES["mixtral"][2], strict=True):
        checkpoint.tensors = {
            key.replace(f".{theirs}.", f".{ours}."): t for key, t in checkpoint.tensors.items()
        }
    check_block(one_rank, checkpoint, tmp_path, "mixtral")


def test_an_expert_that_calibration_never_reached(ranks, tmp_path):
    """Its columns keep their order, or its zero points are all the middle code."""
    for name in ("gptq-act-order", "awq"):
        checkpoint = mixture(name)
        for projection in ("gate_proj", "up_proj", "down_proj"):
            weight = checkpoint.weights[path := f"model.layers.0.mlp.experts.1.{projection}"]
            put(checkpoint, path, name, replace(weight, group_index=None, zero_points=None))
        check_block(ranks, checkpoint, tmp_path)


def test_a_missing_expert_is_named(one_rank, tmp_path):
    checkpoint = mixture("awq")
    checkpoint.put_tensors("model.layers.0.mlp.experts.2.up_proj", {})
    with pytest.raises(ValueError, match=r"mlp\.experts\.2\.up_proj: is missing"):
        one_rank("load", checkpoint.write(tmp_path))


def test_experts_of_another_size_are_refused(one_rank, tmp_path):
    checkpoint = mixture("awq")
    checkpoint.config["moe_intermediate_size"] = INTERMEDIATE - 32
    with pytest.raises(ValueError, match=r"experts\.0\.\w+\.qweight: the config makes its shape"):
        one_rank("load", checkpoint.write(tmp_path))


def load_experts(ranks, folder, activation, top_k=TOP_K, **options):
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
    options |= {"activation": activation, "top_k": top_k}
    ranks("load_experts", folder, BLOCK, **(sizes | options))


def clamped(gate, up):
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


@pytest.mark.parametrize(
    ("activation", "options", "function"),
    [
        ("silu", {"swiglu_limit": 10.0}, lambda g, up: silu(g.clamp(max=10)) * up.clamp(-10, 10)),
        ("gelu", {}, lambda gate, up: gelu(gate) * up),
        ("gelu_tanh", {}, lambda gate, up: gelu(gate, approximate="tanh") * up),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
            clamped,
        ),
    ],
)
def test_activations(one_rank, activation, options, function, tmp_path):
    checkpoint = mixture("awq")
    load_experts(one_rank, checkpoint.write(tmp_path), activation, **options)
    x, weights = 10 * torch.randn(6, HIDDEN), torch.rand(6, TOP_K)
    indices = torch.rand(6, EXPERTS).topk(TOP_K).indices
    (y,) = one_rank("run_experts", "routed_experts", x, weights, indices)
    torch.testing.assert_close(y, routed(checkpoint, x, weights, indices, 1, function=function))


def test_experts_with_no_gate(one_rank, tmp_path):
    """vLLM takes Nemotron-H's up projection as a gate with no up."""
    checkpoint = mixture("awq")
    checkpoint.tensors = {key: t for key, t in checkpoint.tensors.items() if "up_proj" not in key}
    load_experts(
        one_rank,
        checkpoint.write(tmp_path),
        "relu2_no_mul",
        ckpt_names=("gate_proj", "down_proj", None),
    )
    x, weights = torch.randn(6, HIDDEN), torch.rand(6, TOP_K)
    indices = torch.rand(6, EXPERTS).topk(TOP_K).indices
    (y,) = one_rank("run_experts", "routed_experts", x, weights, indices)
    expected = routed(checkpoint, x, weights, indices, 1, function=lambda g, _: g.relu().square())
    torch.testing.assert_close(y, expected)


def test_experts_with_biases(ranks, tmp_path):
    checkpoint = mixture("awq", moe_intermediate_size=128)
    x, weights = torch.randn(6, HIDDEN), torch.rand(6, TOP_K)
    indices = torch.rand(6, EXPERTS).topk(TOP_K).indices

    def biased(path, x):
        weight = checkpoint.weights[path]
        checkpoint.tensors[f"{path}.bias"] = bias = torch.randn(weight.shape[0])
        return linear(x, weight, bias)

    expected = torch.zeros_like(x)
    for number in range(EXPERTS):
        gate, up, down = (f"{BLOCK}.{number}.{each}" for each in MIXTURES["qwen3_moe"][2])
        share = (weights * (indices == number)).sum(1, keepdim=True)
        expected += share * biased(down, swiglu(biased(gate, x), biased(up, x)))
    load_experts(ranks, checkpoint.write(tmp_path), "silu", has_bias=True, intermediate_size=128)
    shares = ranks("run_experts", "routed_experts", x, weights, indices)
    torch.testing.assert_close(sum(shares), expected)


def test_routing_weights_may_scale_the_input(one_rank, tmp_path):
    checkpoint = mixture("awq")
    load_experts(one_rank, checkpoint.write(tmp_path), "silu", 1, apply_router_weight_on_input=True)
    x, weights, indices = torch.randn(6, HIDDEN), torch.rand(6, 1), torch.randint(EXPERTS, (6, 1))
    (y,) = one_rank("run_experts", "routed_experts", x, weights, indices)
    torch.testing.assert_close(y, routed(checkpoint, x * weights, torch.ones(6, 1), indices, 1))


@pytest.mark.parametrize(
    ("activation", "options", "message"),
    [
        ("swiglustep", {}, r"the experts' activation.*got \('swiglustep'"),
        ("silu", {"swiglu_limit": 9.0}, r"the experts' activation.*got \('silu', 9"),
        ("silu", {"has_bias": True}, "did not pass all of its tensors"),
        ("silu", {"apply_router_weight_on_input": True}, "one expert a token, got 2"),
    ],
)
def test_what_the_block_cannot_compute_is_refused(one_rank, activation, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_experts(one_rank, mixture("awq").write(tmp_path), activation, **options)
