"""Activations that take a gate from even rows of the weight and up from odd ones."""

import pytest
import torch
from torch.autograd.functional import hessian
from torch.utils.checkpoint import checkpoint

import needlefish as nf
from problems import problem
from reference import unit_roundoff


def sigmoid_gate(argument):
    return lambda gate, up: gate * argument(gate).sigmoid() * up


def clamped(gate, up):
    return sigmoid_gate(lambda g: 1.702 * g)(gate.clamp(max=7), up.clamp(-7, 7) + 1)


DEFINITIONS = {
    "swiglu": sigmoid_gate(lambda g: g),
    "geglu": lambda gate, up: gate * torch.special.erfc(-gate / 2**0.5) / 2 * up,
    "geglu_tanh": sigmoid_gate(lambda g: (8 / torch.pi) ** 0.5 * (g + 0.044715 * g**3)),
    "swiglu_clamped": clamped,
}


def defined(activation, x, q, bias):
    sums = x.double() @ q.dequantize(torch.float64).T + bias
    return DEFINITIONS[activation](sums[:, ::2], sums[:, 1::2])


@pytest.mark.parametrize("activation", DEFINITIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "n"), [(1, 2), (3, 290), (40, 70)])
def test_it_gates_the_unrounded_sums(activation, dtype, m, n):
    p = problem("cpu", dtype, m, n, 256, exact=True)
    expected = defined(activation, p.x, p.q, p.bias)
    # Rounding an exponent of up to 100 to float32 is a relative error of 2^-17 after it.
    tolerance = {"rtol": 2.0**-15 + unit_roundoff(dtype), "atol": 2.0**-110}
    y = nf.linear(p.x, p.weight, p.bias, activation)
    torch.testing.assert_close(y.double(), expected, **tolerance)


@pytest.mark.parametrize("activation", DEFINITIONS)
@pytest.mark.parametrize("channel", [4, 5])
def test_a_nan_in_either_half_comes_through(activation, channel):
    p = problem("cpu", torch.float32, 1, 8, 32)
    p.bias[channel] = torch.nan
    y = nf.linear(p.x, p.weight, p.bias, activation)
    assert y.isnan().tolist() == [[False, False, True, False]]


@pytest.mark.parametrize("activation", DEFINITIONS)
def test_it_compiles_and_has_a_gradient(activation):
    p = problem("cpu", torch.float32, 3, 10, 32)
    operands = (p.x.clone().requires_grad_(), p.bias.clone().requires_grad_())
    compiled = torch.compile(nf.linear, fullgraph=True, backend="aot_eager")
    y = compiled(operands[0], p.weight, operands[1], activation)
    expected = defined(activation, operands[0], p.q, operands[1])
    grad = torch.randn(3, 5)
    torch.testing.assert_close(
        torch.autograd.grad(y, operands, grad), torch.autograd.grad(expected, operands, grad)
    )


def test_n_must_be_even():
    p = problem("cpu", torch.float32, 1, 7, 32)
    with pytest.raises(ValueError, match="needs an even N, got 7"):
        nf.linear(p.x, p.weight, activation="swiglu")


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_the_gradient_is_the_same_in_any_mode_of_autograd(activation):
    p = problem("cpu", torch.float32, 3, 10, 32)
    x = p.x.clone().requires_grad_()

    def loss(x):
        return nf.linear(x, p.weight, p.bias, activation).sum()

    (expected,) = torch.autograd.grad(loss(x), x)
    assert torch.equal(
        torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x)[0], expected
    )
    value = loss(x)
    with torch.inference_mode():
        assert torch.equal(torch.autograd.grad(value, x)[0], expected)
    with torch.autograd.graph.save_on_cpu():
        assert torch.equal(torch.autograd.grad(loss(x), x)[0], expected)


def test_it_has_a_second_derivative():
    p = problem("cpu", torch.float32, 1, 10, 32)
    ours = hessian(lambda x: nf.linear(x, p.weight, p.bias, "swiglu").sum(), p.x)
    torch.testing.assert_close(
        ours, hessian(lambda x: defined("swiglu", x, p.q, p.bias).sum(), p.x)
    )
