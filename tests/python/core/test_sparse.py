"""2:4 weights and activations, on every device."""

import math
from dataclasses import replace

import pytest
import torch

import needlefish as nf
from forcing import check_all
from operands import random_values, random_weight, random_x
from problems import VIEWS, Problem, both_kinds, problem
from reference import Expected, check_tokens, exact_tokens, exact_weight, kept, quantize_tokens

USUAL = ["w4a16-g128-2of4", "w8a16-2of4", "wfp8afp8-2of4", "w8a8-2of4", "wfp8afp8-a2of4"]
RARER = [
    "w4a16-2of4",
    "w2a16-g32-2of4",
    "w4a16-g16-zp-2of4",
    "w3a16-g20-zp-2of4",
    "w8a16-g64-zp-2of4",
    "wfp8a16-b128x128-2of4",
    "w4a8-2of4",
    "w4a8-g16-2of4",
    "w4a4-g32-zp-2of4",
    "w8a8-azp-2of4",
    "w8a8-g128-2of4",
    "w8a8-zp-2of4",
    "w4afp8-g128-2of4",
    "wfp8afp8-b128x128-ag128-2of4",
    "wfp8afp8-t-as-a2of4",
]
PRUNING = ["wfp8afp8-a2of4", "wfp8afp8-relu2", "wfp8afp8-a2of4-relu2", "wfp8afp8-as-a2of4-relu2"]

pytestmark = pytest.mark.usefixtures("_one_thread")


def every_quad(values):
    """[1, 4 * len(values) ** 4]"""
    return torch.cartesian_prod(*[torch.tensor(values)] * 4).view(1, -1)


@pytest.mark.parametrize("scheme", USUAL)
def test_awkward_shapes(device, scheme):
    shapes = [(m, 40, k) for k in (4, 20, 132, 232, 7392, 28672) for m in (1, 40)]
    shapes += [(0, 8, 256), (1, 1, 384), (40, 17, 384), (257, 80, 260), (1000, 200, 256)]
    check_all([p for shape in shapes for p in both_kinds(device, torch.bfloat16, *shape, scheme)])


@pytest.mark.parametrize("scheme", RARER)
def test_rarer_schemes(device, scheme):
    dtype = [torch.float16, torch.bfloat16][RARER.index(scheme) % 2]
    check_all([p for m in (3, 70) for p in both_kinds(device, dtype, m, 72, 600, scheme)])


@pytest.mark.parametrize("scheme", USUAL[:4] + RARER[:-1])
def test_unpacking_gives_the_weight_back(device, scheme):
    q = random_weight(scheme, 67, 300, torch.float16)
    codes = q.codes.where(q.codes != 0x80, 0) if scheme.startswith("wfp8") else q.codes
    assert nf.pack(q, device).unpack() == replace(q, codes=codes)


@pytest.mark.parametrize("scheme", [*USUAL[:4], "w4a16-g32-zp-2of4", "w4a16-t-2of4"])
def test_quantize_keeps_the_two_largest_of_four(scheme):
    dense = (1 + torch.rand(16, 256)) * (torch.randint(2, (16, 256)) * 2 - 1)
    found = nf.quantize(dense, scheme).dequantize()
    second = dense.abs().view(16, -1, 4).topk(2).values[..., 1:]
    assert torch.equal(found != 0, (dense.abs().view(16, -1, 4) >= second).view(16, 256))
    twin = nf.quantize(dense * (found != 0), scheme.removesuffix("-2of4"))
    assert torch.equal(found, twin.dequantize())


@pytest.mark.parametrize(
    ("scheme", "zero", "other"),
    [("w4a16-g32-2of4", 8, 0), ("w8a8-2of4", 128, 127), ("wfp8afp8-2of4", 0x80, 0x81)],
)
def test_three_in_a_quad_are_refused_by_row_and_column(scheme, zero, other):
    codes = torch.full((6, 32), zero, dtype=torch.uint8)
    codes[4, [12, 14]] = other
    nf.QuantizedWeight(scheme, codes, torch.ones(6, 1))
    codes[4, 15] = other
    with pytest.raises(ValueError, match="got 3 at row 4, column 12"):
        nf.QuantizedWeight(scheme, codes, torch.ones(6, 1))


@pytest.mark.parametrize(
    ("scheme", "k", "message"),
    [
        ("w4a16-2of4", 30, "multiple of 4, got 30"),
        ("wfp8afp8-a2of4", 30, "multiple of 4, got 30"),
        ("w4a16-g6-2of4", 24, "group size must be a multiple of 4"),
        ("w4a16-g32-fzp-2of4", 32, "float zero points"),
        ("w8a8-a2of4", 32, "need wfp8afp8"),
        ("wfp8afp8-g128-relu2", 128, "without groups"),
        ("wfp8afp8-2of4-a2of4", 32, "must be nvfp4"),
    ],
)
def test_what_cannot_be_sparse_is_refused(scheme, k, message):
    with pytest.raises(ValueError, match=message):
        nf.quantize(torch.ones(2, k), scheme)


def test_act_order_is_refused():
    with pytest.raises(ValueError, match="exclude a group_index"):
        random_weight("w4a16-g32-2of4", 2, 64, torch.float16, group_index=torch.zeros(64).int())


@pytest.mark.parametrize("scheme", ["wfp8afp8-2of4", "wfp8afp8-a2of4"])
def test_long_fp8_sums_of_positive_terms_stay_within_a_fifth_of_a_percent(device, scheme):
    n, ms = (4096, [1, 40, 1024]) if device == "cuda" else (16, [2])
    q = nf.quantize(torch.rand(16, 28672).repeat(n // 16, 1), scheme)
    weight, w64 = nf.pack(q, device), exact_weight(q, device)
    for m in ms:
        x = torch.rand(8, 28672, device=device).half().repeat(128, 1)[:m]
        sums = (exact_tokens(quantize_tokens(x[:8], q), scheme, device) @ w64.T).repeat(128, 1)[:m]
        Expected(sums, 0.002 * sums).check(nf.linear(x, weight), f"M = {m}")


@pytest.mark.parametrize("scheme", PRUNING)
def test_the_quantiser_gives_the_reference_s_bits(device, dtype, scheme):
    rows = [every_quad([-2.0, -1.0, -0.0, 0.0, 1.0, 2.0]), every_quad([1e-4, 1.001e-4, 1e-5, 3.0])]
    rows += [random_x(scheme, m, k, dtype, "cpu") for m, k in [(3, 4), (5, 20), (300, 232)]]
    rows += [view(lambda *s: random_values(s, dtype, device), 5, 264) for view in VIEWS.values()]
    for x in rows:
        q = random_weight(scheme, 1, x.shape[-1], torch.float16)
        x = x.to(device, dtype)
        check_tokens(nf.quantize_activations(x, nf.pack(q, device)), quantize_tokens(x, q))


def test_selection_worked_out_on_paper():
    x = torch.tensor([[1.0, 1, 1, 1], [3, 2, 1, -1], [1, 2, 2, -3], [0, 1, -2, 3], [1, 2, 1, 1]])
    assert kept(x.abs()).int().tolist() == [
        [1, 0, 1, 0],
        [1, 1, 0, 0],
        [0, 1, 0, 1],
        [0, 0, 1, 1],
        [0, 1, 1, 0],
    ]


@pytest.mark.parametrize("scheme", PRUNING[1:])
def test_the_squared_relu_layer(device, dtype, scheme):
    check_all([problem(device, dtype, m, 72, 580, scheme) for m in (1, 40, 300)])


@pytest.mark.parametrize("m", [3, 1500])
def test_it_agrees_with_the_dense_layer_where_nothing_is_pruned(device, m):
    q = random_weight("wfp8afp8", 2048 if device == "cuda" else 8, 512, torch.bfloat16)
    x = torch.randn(m, 512, device=device).bfloat16()
    x = x.where(kept(torch.rand_like(x)), -x.abs())
    dense = Problem(x.relu().square(), q)
    sparse = nf.pack(replace(q, scheme="wfp8afp8-a2of4-relu2"), device)
    check_tokens(nf.quantize_activations(x, sparse), nf.quantize_activations(dense.x, dense.weight))
    dense.expected.check(nf.linear(x, sparse))


@pytest.mark.parametrize("m", [4, 1500])
@pytest.mark.parametrize("scheme", PRUNING[::2])
def test_pruning_hides_no_nan_and_empty_rows_give_the_bias(device, scheme, m):
    p = problem(device, torch.bfloat16, m, 2048 if device == "cuda" else 8, 232, scheme)
    clean, x = p.linear(), p.x.contiguous()
    x[0, 4:8] = torch.tensor([9.0, 9.0, 9.0, math.nan])
    x[1, -1], x[2] = math.inf, 0
    y = nf.linear(x, p.weight, p.bias)
    assert y[:2].isnan().all()
    assert torch.equal(y[2], p.bias)
    assert torch.equal(y[3:], clean[3:])


def test_given_codes_are_used_as_they_are(device):
    dense = problem(
        device, torch.bfloat16, 1500, 72, 256, "wfp8afp8", exact=True, prequantized=True
    )
    weight = nf.pack(replace(dense.q, scheme="wfp8afp8-a2of4-relu2"), device)
    dense.expected.check(nf.linear(dense.operand, weight, dense.bias))


@pytest.mark.parametrize("scheme", PRUNING[:2])
def test_a_gradient_for_x_is_refused(scheme):
    p = problem("cpu", torch.float32, 2, 8, 32, scheme)
    y = nf.linear(p.x.clone().requires_grad_(), p.weight)
    with pytest.raises(NotImplementedError, match=scheme):
        y.sum().backward()


@pytest.mark.parametrize(
    ("scheme", "bits"), [("w4a16-g128-2of4", 3.125), ("w8a8-2of4", 5), ("wfp8afp8-2of4", 5)]
)
def test_weights_stay_compressed(device, scheme, bits):
    weight = nf.pack(random_weight(scheme, 128, 4096, torch.float16), device)
    assert bits <= 8 * weight.nbytes / (128 * 4096) < bits + 0.02
