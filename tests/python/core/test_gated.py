"""Activations that take a gate from even rows of the weight and up from odd ones."""

import pytest
import torch
from torch.autograd.functional import hessian
from torch.utils.checkpoint import checkpoint

import needlefish as nf
from needlefish._core.activation_functions import GATED
from problems import problem
from reference import GATE_FACTORS, activated, unit_roundoff


def defined(activation, x, q, bias):
    return activated(activation, x.double() @ q.dequantize(torch.float64).T + bias)


@pytest.mark.parametrize("activation", GATE_FACTORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "n"), [(1, 2), (3, 290), (40, 70)])
def test_it_gates_the_unrounded_sums(activation, dtype, m, n):
    p = problem("cpu", dtype, m, n, 256, exact=True)
    expected = defined(activation, p.x, p.q, p.bias)
    # Rounding an exponent of up to 100 to float32 is a relative error of 2^-17 after it.
    tolerance = {"rtol": 2.0**-15 + unit_roundoff(dtype), "atol": 2.0**-110}
    y = nf.linear(p.x, p.weight, p.bias, activation)
    torch.testing.assert_close(y.double(), expected, **tolerance)


@pytest.mark.parametrize("activation", GATE_FACTORS)
def test_gates_far_into_both_tails(activation, device):
    """Their exponentials overflow float32, which must not make a NaN."""
    p = problem(device, torch.bfloat16, 3, 64, 256, activation=activation, exact=True)
    p.bias[::2] = torch.cat([sign * 2.0 ** torch.arange(16) for sign in (-1, 1)])
    p.expected.check(p.linear())


@pytest.mark.parametrize("activation", GATE_FACTORS)
@pytest.mark.parametrize("channel", [4, 5])
def test_a_nan_in_either_half_comes_through(activation, channel, device):
    p = problem(device, torch.bfloat16, 1, 8, 256)
    p.bias[channel] = torch.nan
    y = nf.linear(p.x, p.weight, p.bias, activation)
    assert y.isnan().tolist() == [[False, False, True, False]]


@pytest.mark.parametrize("activation", GATE_FACTORS)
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


@pytest.mark.gpu
@pytest.mark.parametrize("activation", GATE_FACTORS)
def test_the_gradient_on_a_gpu_is_that_of_gating_in_pytorch(activation):
    p = problem("cuda", torch.bfloat16, 3, 8, 256, exact=True)
    operands = (p.x.clone().requires_grad_(), p.bias.clone().requires_grad_())
    fused = nf.linear(operands[0], p.weight, operands[1], activation)
    apart = GATED[activation](nf.linear(operands[0], p.weight, operands[1]))
    grad = torch.randn_like(fused)
    found, expected = (torch.autograd.grad(y, operands, grad) for y in (fused, apart))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_n_must_be_even(device):
    p = problem(device, torch.bfloat16, 1, 7, 32)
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
