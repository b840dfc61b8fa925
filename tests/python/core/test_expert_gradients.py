"""Gradients through experts must be those of the same layers with dequantised weights."""

import pytest
import torch

import needlefish as nf
from expert_problems import offsets_of, random_experts
from needlefish._core.activation_functions import FUNCTIONS

COUNTS = [3, 0, 17, 1]  # Two more rows go to no expert.


def dense(experts, device):
    return torch.stack([each.dequantize(torch.float64) for each in experts]).to(device)


def leaves(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def assert_same_gradients(ours, theirs, inputs):
    """`theirs` gets float64 copies. Each of a few steps of `ours` rounds to the inputs' type."""
    wide = [each.detach().double().requires_grad_() for each in inputs]
    y = ours(*inputs)
    grad = torch.randn_like(y)
    found = torch.autograd.grad(y, inputs, grad)
    expected = torch.autograd.grad(theirs(*wide), wide, grad.double())
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < 4 * torch.finfo(y.dtype).eps * other.norm()


@pytest.mark.parametrize(("n", "k", "activation"), [(48, 64, None), (50, 36, "swiglu")])
def test_grouped_linear(device, dtype, n, k, activation):
    experts = random_experts("w4a16-g32-zp", len(COUNTS), n, k, dtype)
    weight, offsets = nf.pack(experts, device), offsets_of(COUNTS).to(device)
    of_row = torch.arange(len(COUNTS)).repeat_interleave(torch.tensor(COUNTS)).to(device)

    def theirs(x, bias):
        y = torch.einsum("mk,mnk->mn", x[:-2], dense(experts, device)[of_row]) + bias[of_row]
        return torch.nn.functional.pad(FUNCTIONS[activation](y), (0, 0, 0, 2))

    assert_same_gradients(
        lambda x, bias: nf.grouped_linear(x, weight, offsets, bias, activation),
        theirs,
        leaves(device, dtype, (sum(COUNTS) + 2, k), (len(COUNTS), n)),
    )


def block_problem(device, dtype, activation="swiglu", scheme="w4a16-g32"):
    gate_up = random_experts(scheme, 4, 96 if "glu" in activation else 48, 64, dtype)
    down = random_experts(scheme, 4, 40, 48, dtype)
    block = nf.Experts(nf.pack(gate_up, device), nf.pack(down, device), activation=activation)
    indices = torch.randint(-1, 5, (2, 9, 3), device=device)  # Some experts are elsewhere.

    def ours(x, weights, gate_up_bias, down_bias):
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return torch.func.functional_call(block, biases, (x, indices, weights))

    def theirs(x, weights, gate_up_bias, down_bias):
        chosen = indices.clamp(0, 3)
        y = torch.einsum("btk,btcnk->btcn", x, dense(gate_up, device)[chosen])
        y = FUNCTIONS[activation](y + gate_up_bias[chosen])
        y = torch.einsum("btck,btcnk->btcn", y, dense(down, device)[chosen]) + down_bias[chosen]
        return (y * (weights * (chosen == indices))[..., None]).sum(2)

    shapes = (2, 9, 64), (2, 9, 3), (4, gate_up[0].shape[0]), (4, 40)
    return ours, theirs, leaves(device, dtype, *shapes)


@pytest.mark.parametrize("activation", ["swiglu", "silu"])
def test_a_block(device, dtype, activation, monkeypatch):
    monkeypatch.setattr("needlefish._core.expert_gradients._MOST_DENSE_BYTES", 3 * 96 * 64 * 2)
    assert_same_gradients(*block_problem(device, dtype, activation))


def test_a_block_compiles_with_its_backward_pass(device):
    block = nf.Experts(*(nf.pack(random_experts(n=n, k=32), device) for n in (64, 32)))
    x, weights = leaves(device, torch.float16, (5, 32), (5, 2))
    indices = torch.randint(4, (5, 2), device=device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    found, expected = (
        torch.autograd.grad(call(x, indices, weights).sum(), (x, weights))
        for call in (compiled, block)
    )
    torch.testing.assert_close(found, expected)


def test_a_pruned_x_has_no_gradient():
    weight = nf.pack(random_experts("wfp8afp8-a2of4", k=128))
    (x,) = leaves("cpu", torch.float32, (sum(COUNTS), 128))
    with pytest.raises(NotImplementedError, match="x has no gradient through"):
        nf.grouped_linear(x, weight, offsets_of(COUNTS)).sum().backward()
