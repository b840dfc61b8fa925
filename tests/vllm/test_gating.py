"""An MLP's gate moves into the epilogue only where the MLP computes the same."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from models import AS_MISTRAL, dense, linear

MLP = "model.layers.0.mlp"
GEMMA = {"model_type": "gemma", "architectures": ["GemmaForCausalLM"], "head_dim": 32}
GEMMA |= {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
GATES = {"swiglu": silu, "geglu_tanh": lambda y: gelu(y, approximate="tanh")}


def check_mlp(ranks, checkpoint, gate=silu):
    x = torch.randn(5, 64)
    paths = [f"{MLP}.{name}_proj" for name in ("gate", "up", "down")]
    first, up, down = (checkpoint.weights[path] for path in paths)
    for y in ranks("forward", MLP, x):
        torch.testing.assert_close(y, linear(gate(linear(x, first)) * linear(x, up), down))


@pytest.mark.parametrize(
    ("changes", "options", "activation"),
    [({}, {}, "swiglu"), ({}, AS_MISTRAL, "swiglu"), (GEMMA, {}, "geglu_tanh")],
    ids=["transformers", "native", "gemma"],
)
def test_a_plain_mlp_gates_in_the_epilogue(ranks, changes, options, activation, tmp_path):
    checkpoint, other = dense("awq", **changes), dense("awq", **changes)
    ranks("load", checkpoint.write(tmp_path / "first"), **options)
    assert ranks("gate_of", f"{MLP}.gate_up_proj") == [activation] * ranks.count
    check_mlp(ranks, checkpoint, GATES[activation])
    ranks("load_again", other.write(tmp_path / "other"))
    check_mlp(ranks, other, GATES[activation])


@pytest.mark.parametrize(
    ("format", "options"), [("gptq-act-order", {}), ("awq", {"enable_lora": True})]
)
def test_two_calls_or_adapters_leave_the_gate_to_vllm(one_rank, format, options, tmp_path):
    checkpoint = dense(format)
    one_rank("load", checkpoint.write(tmp_path), **AS_MISTRAL, **options)
    assert one_rank("gate_of", f"{MLP}.gate_up_proj") == [None]
    check_mlp(one_rank, checkpoint)


def test_an_mlp_that_scales_its_gate_keeps_it(one_rank, tmp_path):
    checkpoint = dense("awq")
    one_rank("load_with_doubled_gate", checkpoint.write(tmp_path), **AS_MISTRAL)
    assert one_rank("gate_of", f"{MLP}.gate_up_proj") == [None]
    check_mlp(one_rank, checkpoint, lambda y: silu(2 * y))
