"""What a recording refuses, and that its rewrites keep the result."""

import ctypes
from functools import partial

import pytest
import torch
from torch.nn import functional

import needlefish as nf
from decoders import calls
from needlefish._decoding.attention import _attend_by_products
from needlefish._decoding.programs import make_program, replayer
from needlefish._decoding.recording import UnrepeatableError, record

pytestmark = pytest.mark.usefixtures("_one_thread")

STATE = torch.zeros(4)


def unseen_kernel(x):
    y = torch.zeros_like(x)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's values"),
        (lambda x: x * x.tolist()[0], "reads a tensor's values"),
        (lambda x: torch.from_numpy(x.numpy()), "reads a tensor's values"),
        (lambda x: x[x > 0], "shapes depend on values"),
        (lambda x: torch.where(x > 0)[0], "shapes depend on values"),
        (lambda x: x + STATE.add_(1), "writes to one of its own tensors"),
        (lambda x: x + torch.rand(4), "random"),
        (unseen_kernel, "kernels that PyTorch does not see"),
        (lambda x: x.to("meta"), "copies a tensor"),
    ],
)
@torch.inference_mode()
def test_refusals(function, reason):
    with pytest.raises(UnrepeatableError, match=reason):
        record(function, [torch.randn(4)])


@torch.inference_mode()
def replayed(function, *inputs):
    """Checks a replay on new values, and returns the names of its operators."""
    program = make_program(function, inputs, compiles=False)
    replay = replayer(program, inputs)
    for _ in range(2):
        for each in inputs:
            each.copy_(torch.randn(each.shape) if each.is_floating_point() else each.roll(1))
        expected = function(*(each.clone() for each in inputs))
        torch.testing.assert_close(replay(), expected)
    return calls(program)


def test_a_literal_is_fresh_in_each_replay():
    replayed(lambda x: torch.tensor([1.0, 2.0]).add_(x), torch.randn(2))


def test_only_what_never_changes_is_computed_once():
    def function(x):
        y, z = x + 1, x + 1
        before = y.sin()
        y[0] = 5
        return before + y.sin() + z.cos() + z.cos()

    names = replayed(function, torch.randn(4))
    assert (names.count("sin"), names.count("cos")) == (2, 1)


def norm(x, dim=-1, eps=1e-2):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def overwritten_before_the_weight(x, weight):
    y = x + 1
    normalized = norm(y)
    y.zero_()
    return normalized * weight


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x, w: w * norm(x), []),
        (lambda x, w: norm(x) * (1 + w), ["add"]),
        (lambda x, w: norm(x) * w[:, None], ["unsqueeze", "mul"]),
        (lambda x, w: norm(x) * 2 * w, ["mul", "mul"]),
        (lambda x, w: norm(x, 0) * w, None),
        (lambda x, w: (x + 1) * torch.rsqrt(x.pow(2).mean(-1, True) + 0.1), None),
        (overwritten_before_the_weight, None),
    ],
)
def test_norms(function, left):
    names = replayed(function, torch.randn(8, 8), torch.randn(8))
    if left is None:
        assert "rms_norm" not in names
    else:
        assert sorted(names) == sorted(["rms_norm", *left])


def overwritten_before_the_sum(layer, x, w):
    y = x + 1
    product = layer(y)
    y.zero_()
    return product + y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda layer, x, w: x + layer(w * norm(x)), ["_linear_fused"]),
        (lambda layer, x, w: layer(functional.rms_norm(x, [32], w, 0.1)), ["_linear_fused"]),
        (lambda layer, x, w: layer(x) + x.sin(), ["sin", "_linear_fused"]),
        (lambda layer, x, w: layer(x) + layer(x.sin()), None),
        (lambda layer, x, w: layer(x) + w, ["_linear_forward", "add"]),
        (lambda layer, x, w: layer(x) + 1, ["_linear_forward", "add"]),
        (lambda layer, x, w: layer(x).add(x, alpha=2), ["_linear_forward", "add"]),
        (lambda layer, x, w: (y := layer(x)) + y, ["_linear_forward", "add"]),
        (lambda layer, x, w: layer(y := w * norm(x)) + y, ["rms_norm", "_linear_fused"]),
        (lambda layer, x, w: layer(norm(x)), ["rms_norm", "_linear_forward"]),
        (overwritten_before_the_sum, ["add", "_linear_forward", "zero_", "add"]),
    ],
)
def test_neighbours_of_a_layer(function, expected):
    layer = nf.Linear(nf.pack(nf.quantize(torch.randn(32, 32) / 8, "w8a16")), torch.randn(32))
    names = replayed(partial(function, layer), torch.randn(3, 32), torch.randn(32))
    assert names == (expected or ["sin", "_linear_forward", "_linear_fused"])


@pytest.mark.parametrize(("mask_heads", "axis"), [(1, 2), (6, 2), (1, 1)])
def test_heads_are_grouped_only_if_neighbours_share_keys_and_mask(mask_heads, axis):
    def repeat(states):
        sizes = [2, 2, 5, 8]
        sizes.insert(axis, 3)
        return states.unsqueeze(axis).expand(sizes).reshape(2, 6, 5, 8)

    def function(position, query, keys, values, mask):
        mask = mask & (torch.arange(5) <= position)
        return functional.scaled_dot_product_attention(
            query, repeat(keys), repeat(values), mask, scale=0.3
        )

    mask = (torch.arange(10 * mask_heads) % 3 > 0).view(2, mask_heads, 1, 5)
    states = [torch.randn(2, 2, 5, 8) for _ in range(2)]
    names = replayed(function, torch.tensor(3), torch.randn(2, 6, 1, 8), *states, mask)
    assert ("clone" not in names) == ((mask_heads, axis) == (1, 2))


@pytest.mark.parametrize("query_shape", [(2, 6, 1, 8), (2, 2, 3, 8)])
def test_attention_by_products(query_shape):
    """Only a GPU chooses it. Some releases of Transformers have grouped the heads already."""
    query, keys = torch.randn(query_shape), torch.randn(2, 2, 5, 8)
    values, mask = torch.randn(2, 2, 5, 4), torch.randn(2, 1, 1, 5)
    expected = functional.scaled_dot_product_attention(
        query, keys, values, mask, scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(_attend_by_products(query, keys, values, mask, 0.3), expected)
