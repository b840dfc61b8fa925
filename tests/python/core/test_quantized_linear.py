"""linear's results with quantised activations, on every device."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import needlefish as nf
from forcing import check_all
from operands import ROADS, random_values, random_weight, random_x
from problems import VIEWS, Problem, both_kinds, guarded_tokens, problem
from reference import (
    Expected,
    activation_element,
    code_bits,
    exact_tokens,
    exact_weight,
    expect,
    group_size,
    quantize_tokens,
)

FLOAT_TYPES = [torch.float32, torch.float16, torch.bfloat16]
BATCHES = [1, 40]  # One for each main loop.
FP8_ROADS = [scheme for scheme in ROADS if activation_element(scheme) == "fp8"]
# What ROADS leaves out: the other elements, slots and pairings, several of which a GPU widens.
RARER_SCHEMES = [
    "w2a8-g16",
    "w3a4-g64-zp",
    "w4a8-zp-as-azp",
    "w4a8-g24",
    "w4a8-g256-zp",
    "w4a8-g64-fzp",
    "w4a4-azp",
    "w5a8-g128",
    "w5a8-g32",
    "w6a8-zp-azp",
    "w6afp8",
    "w8a8-g128",
    "w8a8-g32",
    "w8a4-zp-azp",
    "w8afp8",
    "w2afp8-g128",
    "w3afp8",
    "w4afp8-g32-zp",
    "wfp8a8-g128",
    "wfp8afp8-t-as",
    "wfp8afp8-ag128",
    "wfp8afp8-g256-ag128",
]

pytestmark = pytest.mark.usefixtures("_one_thread")
each_road = pytest.mark.parametrize("scheme", ROADS)


def type_for(scheme):
    """The roads share out the types of x, which halves the kernels that a GPU must compile."""
    return FLOAT_TYPES[1 + ROADS.index(scheme) % 2]


def problems_of(device, scheme, shapes, **options):
    return [
        p
        for shape in shapes
        for p in both_kinds(device, type_for(scheme), *shape, scheme, **options)
    ]


@each_road
def test_awkward_k(device, scheme):
    ks = [1, 17, 129, 232, 576, 7392, 10944]
    check_all(problems_of(device, scheme, [(m, 40, k) for k in ks for m in BATCHES]))


@each_road
def test_awkward_n(device, scheme):
    check_all(
        problems_of(device, scheme, [(m, n, 384) for n in [1, 17, 32, 1408] for m in BATCHES])
    )


@each_road
def test_any_m(device, scheme):
    ms = [0, 1, 2, 33, 257, 16384 if device == "cuda" else 1000]
    check_all(problems_of(device, scheme, [(m, 80, 256) for m in ms]))


@each_road
def test_many_groups(device, scheme):
    check_all(problems_of(device, scheme, [(m, 8, 28672) for m in BATCHES]))


def test_every_scheme(device, dtype):
    """Types of scale, channel scales and main loops take turns, so a scheme needs one kernel."""
    uses = ["none", "multiply", "none", "divide"]
    check_all(
        [
            p
            for i, scheme in enumerate(ROADS + RARER_SCHEMES, FLOAT_TYPES.index(dtype))
            for p in both_kinds(
                device,
                dtype,
                BATCHES[i % 2],
                72,
                600,
                scheme,
                FLOAT_TYPES[i // 2 % 3],
                channel_scales=uses[i % 4],
            )
        ]
    )


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(0, 70), st.integers(1, 150), st.integers(1, 700)),
    elements=st.tuples(
        st.sampled_from(["2", "3", "4", "8", "fp8"]), st.sampled_from(["4", "8", "fp8"])
    ),
    group=st.sampled_from([0, 16, 32, 128]) | st.integers(1, 300),
    zero_points=st.sampled_from(["", "-zp", "-fzp"]),
    tokens=st.tuples(st.sampled_from(["", "-as"]), st.sampled_from(["", "-azp"])),
    types=st.tuples(st.sampled_from(FLOAT_TYPES), st.sampled_from(FLOAT_TYPES)),
    activation=st.sampled_from([None, "relu", "silu", "gelu"]),
    flags=st.fixed_dictionaries({"exact": st.booleans(), "prequantized": st.booleans()}),
)
def test_any_problem_on_the_cpu(
    shape, elements, group, zero_points, tokens, types, activation, flags
):
    torch.manual_seed(0)
    w, a = elements
    scheme = f"w{w}a{a}" + f"-g{group}" * bool(group) + zero_points * (w != "fp8")
    scheme += tokens[0] + tokens[1] * (a != "fp8")
    problem("cpu", types[0], *shape, scheme, types[1], activation, **flags).check()


@pytest.mark.parametrize("scheme", ["w4a8-g128", "wfp8afp8"])
def test_activations_and_no_bias(device, scheme):
    problems = [
        problem(device, type_for(scheme), m, 72, 256, scheme, activation=activation, exact=True)
        for m, activation in [(1, "silu"), (40, "relu"), (40, "gelu"), (1, None), (40, None)]
    ]
    check_all([p if p.activation else replace(p, bias=None) for p in problems])


@each_road
def test_activations_that_are_already_quantised(device, scheme):
    shapes = [(m, 72, k) for m in [0, *BATCHES] for k in (232, 256)]
    problems = problems_of(device, scheme, shapes, prequantized=True)
    check_all(problems)
    for p in problems:
        y = nf.linear(p.x, p.weight, p.bias)
        shared = nf.quantize_activations(p.x, p.weight)
        columns = shared.codes.T.contiguous().T
        scales = (shared.scales.contiguous(), shared.scales.T.contiguous().T)
        for tokens in (
            guarded_tokens(shared, offset=1),
            replace(shared, codes=columns),
            *(replace(shared, scales=each) for each in scales),
        ):
            assert torch.equal(nf.linear(tokens, p.weight, p.bias), y)


@each_road
def test_given_codes_scales_and_zero_points_that_no_quantiser_makes(device, scheme):
    for m in BATCHES:
        p = problem(device, type_for(scheme), m, 72, 256, scheme)
        x = quantize_tokens(p.x, p.q)
        if x.codes.dtype == torch.int8:
            x.codes[:, ::3] = -8 if activation_element(scheme) == "4" else -128
        if x.zero_points is not None:
            x.zero_points[::2], x.zero_points[1::2] = 127, -128
        x.scales[::2] *= -0.75
        x.scales[1::4] = 0
        expect(x, p.q, p.bias, folds=p.folds()).check(nf.linear(x, p.weight, p.bias))


@pytest.mark.parametrize("scheme", [*FP8_ROADS, "w8afp8", "w4afp8-g32-zp"])
def test_a_nan_among_given_codes_gives_its_token_nan(device, scheme):
    for m in [3, 40, 300]:
        p = problem(device, torch.bfloat16, m, 72, 256, scheme)
        x = quantize_tokens(p.x, p.q)
        x.codes.view(torch.uint8)[0, 7], x.codes.view(torch.uint8)[1, 254] = 0x7F, 0xFF
        y = nf.linear(x, p.weight, p.bias)
        assert y[:2].isnan().all()
        p.expected[2:].check(y[2:])


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w8a8-azp", "w4a8-g32-azp"])
def test_a_given_zero_point_out_of_range_gives_its_token_nan(scheme):
    for m in [3, 40, 300]:
        p = problem("cuda", torch.bfloat16, m, 72, 256, scheme)
        x = quantize_tokens(p.x, p.q)
        x.zero_points[0], x.zero_points[1] = 128, -(2**31)
        y = nf.linear(x, p.weight, p.bias)
        assert y[:2].isnan().all()
        p.expected[2:].check(y[2:])


@pytest.mark.parametrize("scheme", [*FP8_ROADS, "w4a8-g128"])
def test_fast_accum(device, scheme):
    check_all(problems_of(device, scheme, [(1, 72, 576), (300, 72, 7392)], fast_accum=True))


@pytest.mark.parametrize("scheme", [*FP8_ROADS, "w4afp8"])
def test_long_fp8_sums_of_positive_terms_stay_within_a_fifth_of_a_percent(device, scheme):
    """Errors that are all of one sign do not cancel. y's own rounding counts against the limit."""
    q = nf.quantize(torch.rand(16, 28672), scheme)
    weight, w64 = nf.pack(q, device), exact_weight(q, device)
    for m in [1, 40, 300 if device == "cuda" else 2]:
        x = torch.rand(m, 28672, device=device).half()
        sums = exact_tokens(quantize_tokens(x, q), scheme, device) @ w64.T
        Expected(sums, 0.002 * sums).check(nf.linear(x, weight), f"M = {m}")


@pytest.mark.parametrize("scheme", ["w4a8", "w4a8-zp-azp", "w8a8", "w8a8-azp", "w8a8-zp-azp"])
def test_the_largest_integer_sums(device, scheme):
    k, top = 65536, 2 ** code_bits(scheme) - 1
    codes = torch.tensor([0, top] * 4, dtype=torch.uint8)[:, None]
    zero_points = top - codes if "-zp" in scheme else None
    q = nf.QuantizedWeight(scheme, codes.expand(8, k), torch.full((8, 1), 2.0**-10), zero_points)
    weight = nf.pack(q, device)
    for m in (2, 18):
        ends = torch.tensor([-128, 127] * (m // 2), dtype=torch.int8, device=device)[:, None]
        zero_points = (~ends).int() if "-azp" in scheme else None
        x = nf.QuantizedActivations(ends.expand(m, k), torch.ones_like(ends).float(), zero_points)
        expect(x, q).check(nf.linear(x, weight))


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    def new(*shape):
        return random_values(shape, type_for("w4a8"), device)

    q = random_weight("w4a8", 72, 256, type_for("w4a8"))
    for m in BATCHES:
        p = Problem(VIEWS[view](new, m, 256), q, new(144)[::2])
        p.check()
        assert torch.equal(
            nf.linear(nf.quantize_activations(p.x, p.weight), p.weight, p.bias), p.linear()
        )


@each_road
def test_zero_and_subnormal_scales(device, scheme):
    dtype = type_for(scheme)
    p = problem(device, dtype, 3, 72, 384, scheme)
    multiples = torch.randint(-100, 101, p.q.scales.shape).double()
    multiples[::3, -1] = 0
    multiples[5] = 0
    if "-t" in scheme or "-b" in scheme:
        multiples[:] = multiples[1]
    info = torch.finfo(dtype)
    q = replace(p.q, scales=(multiples * info.smallest_normal * info.eps).to(dtype))
    lift = 2.0**10 if dtype == torch.float16 else 2.0**80  # Brings y back into its type's range.
    if q.input_scale is not None:
        q = replace(q, input_scale=q.input_scale * lift)
    Problem(p.x * lift, q).check()


@pytest.mark.parametrize("scheme", ["w4a4-g32-zp", "w4a8-g128-zp", "w8a8-g128-zp-azp"])
def test_extreme_zero_points_under_signed_scales(device, scheme):
    top = 2 ** code_bits(scheme) - 1
    for m in BATCHES:
        p = problem(device, torch.float16, m, 72, 384, scheme)
        zero_points = top * torch.randint(2, p.q.scales.shape, dtype=torch.uint8)
        codes = top * torch.randint(2, p.q.shape, dtype=torch.uint8)
        assert p.q.scales.min() < 0 < p.q.scales.max()
        replace(p, q=replace(p.q, codes=codes, zero_points=zero_points)).check()


@pytest.mark.parametrize("prequantized", [False, True])
@pytest.mark.parametrize("scheme", ["w4a8-g128", "w4a4-g32-zp", "w4a8-g32-azp", "w4afp8-g128"])
def test_act_order(device, scheme, prequantized):
    shuffled = (torch.randperm(512) // group_size(scheme, 512)).int()
    # A shard of a longer K: its groups are uneven, and those from 20 on, and 3, are absent.
    shard = torch.randint(20, (300,), dtype=torch.int32)
    shard[shard == 3] = 4
    for index, groups in [(shuffled, int(shuffled.max()) + 1), (shard, 32)]:
        shapes = [(m, 72, len(index)) for m in BATCHES]
        options = {"group_index": index, "groups": groups, "prequantized": prequantized}
        check_all(problems_of(device, scheme, shapes, **options))


@pytest.mark.parametrize(("x_size", "scale_size"), [(60000, 2.0**-8), (2.0**-11, 2.0**20)])
@each_road
def test_range(device, scheme, x_size, scale_size):
    """Either x or W is at or past the top of float16, but y is not."""
    for m in BATCHES:
        p = problem(device, type_for(scheme), m, 72, 512, scheme)
        x = (x_size * (1 - torch.rand(m, 512, device=device) / 16)).to(p.x.dtype)
        q = replace(p.q, scales=(p.q.scales.float() * scale_size).to(p.q.scales.dtype))
        if q.input_scale is not None:
            q = replace(q, input_scale=torch.tensor(x_size / 127))
        p = Problem(x, q)
        assert p.expected.value.abs().max() < torch.finfo(torch.float16).max
        p.check()


@each_road
def test_a_non_finite_row_gives_nan_and_leaves_the_others_alone(device, scheme):
    for m in [3, 40]:
        p = problem(device, type_for(scheme), m, 72, 232, scheme)
        clean = p.linear()
        for column, bad in [(0, math.nan), (130, math.inf), (-1, -math.inf)]:
            x = p.x.contiguous()
            x[1, column] = bad
            for operand in (x, nf.quantize_activations(x, p.weight)):
                y = nf.linear(operand, p.weight, p.bias)
                assert y[1].isnan().all()
                assert torch.equal(y[0], clean[0])
                assert torch.equal(y[2:], clean[2:])


@each_road
def test_empty_rows_give_the_bias(device, scheme):
    dtype = type_for(scheme)
    dense = torch.randn(72, 256, dtype=dtype)
    dense[7] = 0
    dense[:, :128] = 0  # Whole groups and blocks too.
    q = nf.quantize(dense, scheme, input_scale=0.02 if "-as" in scheme else None)
    for m in [3, 40]:
        x = random_x(scheme, m, 256, dtype, device)
        x[0], x[1], x[2, 128:] = 0.0, -0.0, 0.0
        p = Problem(x, q, random_values((72,), dtype, device))
        p.check()
        y = p.linear()
        assert (y[:2] == p.bias).all()
        assert (y[:, 7] == p.bias[7]).all()


@each_road
def test_repeatability(device, scheme):
    size = (2048, 4096) if device == "cuda" else (72, 512)
    q = random_weight(scheme, *size, type_for(scheme))
    weight = nf.pack(q, device)
    for m in [1, 40, 130]:
        x = random_x(scheme, m, size[1], type_for(scheme), device)
        first = nf.linear(x, weight)
        assert all(torch.equal(nf.linear(x, weight), first) for _ in range(100))


def test_one_weight_on_several_threads_and_streams(device):
    size = (2048, 2048) if device == "cuda" else (72, 512)
    q = random_weight("w8a8-azp", *size, torch.bfloat16, exact=True)
    weight = nf.pack(q, device)
    inputs = [random_x(q.scheme, m, size[1], torch.bfloat16, device, True) for m in (2, 9, 70, 300)]

    def work(x):
        if device == "cpu":
            return [nf.linear(x, weight) for _ in range(20)]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            outputs = [nf.linear(x, weight) for _ in range(20)]
        stream.synchronize()
        return outputs

    with ThreadPoolExecutor(len(inputs)) as pool:
        for outputs, x in zip(pool.map(work, inputs), inputs, strict=True):
            expected = expect(x, q, exact=True)
            for y in outputs:
                expected.check(y)


@each_road
def test_the_number_of_threads_does_not_change_the_bits(scheme):
    p = problem("cpu", torch.float32, 33, 300, 1000, scheme)
    alone = p.linear()
    torch.set_num_threads(3)
    assert torch.equal(p.linear(), alone)


@pytest.mark.parametrize("strides", [(2**30 + 8, 1), (1, 2**23 + 2**17)])
def test_offsets_into_x_past_two_to_the_31(device, strides):
    p = problem(device, type_for("w4a8"), 3, 72, 256, "w4a8", exact=True)
    # On the CPU, only the few pages that are written take any memory.
    x = torch.empty_strided(p.x.shape, strides, dtype=p.x.dtype, device=device).copy_(p.x)
    p.expected.check(nf.linear(x, p.weight, p.bias))
