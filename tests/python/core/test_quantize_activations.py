"""The quantiser of x, which must give the reference's bits on every device."""

import math
from dataclasses import replace

import pytest
import torch

import needlefish as nf
from operands import random_weight, random_x
from problems import VIEWS, among_nans
from reference import (
    TOKEN_CODES,
    activation_element,
    check_tokens,
    exact_tokens,
    quantize_tokens,
    token_rounding,
)

# Each kind of code and each kind of scale.
QUANTIZERS = [
    "w4a8",
    "w4a4",
    "wfp8afp8",
    "w8a8-azp",
    "w4a4-azp",
    "w8a8-t-as",
    "w4a4-as-azp",
    "wfp8afp8-t-as",
    "wfp8afp8-b128x128-ag128",
]

pytestmark = pytest.mark.usefixtures("_one_thread")
each_quantizer = pytest.mark.parametrize("scheme", QUANTIZERS)


def weight_for(scheme, k):
    return random_weight(scheme, 1, k, torch.float16)


def check(x, q):
    found = nf.quantize_activations(x, nf.pack(q, x.device))
    check_tokens(found, quantize_tokens(x, q), f"{q}, x {list(x.shape)} strides {x.stride()}")
    return found


def every_value(dtype):
    """The finite values of a 16-bit type, by magnitude. Those of bfloat16 stand in for float32."""
    values = torch.arange(2**16).short().view(torch.bfloat16 if dtype.itemsize == 4 else dtype)
    values = values[values.isfinite()]
    return values[values.abs().argsort()].to(dtype)


@pytest.mark.parametrize(
    ("scheme", "x", "codes", "scale", "zero_point"),
    [
        ("w4a8", [-254, 1, 3, 5, -1, -3], [-127, 0, 2, 2, 0, -2], 2, None),
        ("w4a4", [7, 0.5, 1.5, -2.5, -6.5, 0], [7, 0, 2, -2, -6, 0], 1, None),
        ("w4a4-azp", [-3, 12, 0, 0.5, 1.5, 2], [-8, 7, -5, -5, -3, -3], 1, -5),
        ("w8a8-azp", [255, 1, 2, 3, 4, 128], [127, -127, -126, -125, -124, 0], 1, -128),
        ("wfp8afp8", [-896, 34, 38, 2**-9, 3 * 2**-9, 0], [-448, 16, 20, 0, 2**-8, 0], 2, None),
    ],
)
def test_examples_worked_out_on_paper(device, scheme, x, codes, scale, zero_point):
    found = check(torch.tensor(x, dtype=torch.bfloat16, device=device), weight_for(scheme, 6))
    assert (found.codes.float().tolist(), found.scales.item()) == (codes, scale)
    assert zero_point == (None if found.zero_points is None else found.zero_points.item())


@each_quantizer
def test_awkward_shapes(device, dtype, scheme):
    shapes = [(0, 8), (3, 1), (5, 17), (1, 129), (300, 232), (33, 4096), (2, 10944), (3, 28673)]
    for m, k in [*shapes, (2, 65536)]:
        x, q = among_nans(random_x(scheme, m, k, dtype, device)), weight_for(scheme, k)
        x64 = x.cpu().double()
        assert (
            (exact_tokens(check(x, q), scheme, "cpu") - x64).abs() <= token_rounding(x64, q)
        ).all()


@each_quantizer
def test_every_value_from_the_subnormal_to_the_largest(device, dtype, scheme):
    x, q = every_value(dtype).view(-1, 256).to(device), weight_for(scheme, 256)
    for rows in (x, x.abs(), -x.abs(), x.T.reshape(x.shape)):
        assert check(rows, q).scales.isfinite().all()


@each_quantizer
def test_every_tie(device, dtype, scheme):
    """With a scale of 1, every value that lies between two codes, or that is clipped."""
    lowest, highest = TOKEN_CODES[activation_element(scheme)]
    x, q = every_value(dtype).view(-1, 64), weight_for(scheme, 66)
    if "-as" in scheme:
        q = replace(q, input_scale=torch.ones(1))
    ends = torch.tensor([lowest if "-azp" in scheme else -highest, highest], dtype=dtype)
    x = torch.cat((x if "-as" in scheme else x.clamp(*ends), ends.expand(len(x), 2)), 1)
    assert (check(x.to(device), q).scales == 1).all()


@each_quantizer
def test_rows_of_zeros_and_rows_that_are_not_finite(device, dtype, scheme):
    x = random_x(scheme, 9, 300, dtype, device)
    x[0], x[1] = 0.0, -0.0
    x[2, 0], x[3, 150], x[4, -1], x[5, 7] = math.nan, math.inf, -math.inf, -math.nan
    x[6, :128] = 0
    found = check(x, weight_for(scheme, 300))
    assert not exact_tokens(found, scheme, "cpu")[:2].any()
    assert found.scales.isnan().any(1).tolist() == [row in (2, 3, 4, 5) for row in range(9)]


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    def new(*shape):
        return torch.randn(shape, device=device).bfloat16()

    for scheme in ("w8a8-azp", "wfp8afp8-b128x128-ag128"):
        assert check(VIEWS[view](new, 5, 264), weight_for(scheme, 264)).codes.is_contiguous()


def test_codes_keep_the_order_of_x_under_act_order(device):
    index = (torch.randperm(256) // 32).int()
    q = random_weight("w4a8-g32", 1, 256, torch.float16, group_index=index)
    check(random_x(q.scheme, 3, 256, torch.bfloat16, device), q)
