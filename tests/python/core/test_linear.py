"""linear's results, on every device, where other libraries have gone wrong."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import needlefish as nf
from forcing import check_all
from operands import DECODERS, SCHEMES, random_values, random_weight
from problems import VIEWS, Problem, both_kinds, problem
from reference import (
    Expected,
    code_bits,
    code_values,
    column_groups,
    exact_weight,
    group_size,
    unit_roundoff,
    weight_error,
    weight_roundoff,
)

FLOAT_TYPES = [torch.float32, torch.float16, torch.bfloat16]
BATCHES = [1, 40]  # One for each main loop.

FLOAT_SCALED = [scheme for scheme in DECODERS if "fp4" not in scheme]

each_decoder = pytest.mark.parametrize("scheme", DECODERS)


@each_decoder
def test_awkward_k(device, dtype, scheme):
    ks = [1, 17, 129, 232, 576, 7392, 10944]
    check_all([p for k in ks for m in BATCHES for p in both_kinds(device, dtype, m, 72, k, scheme)])


@each_decoder
def test_awkward_n(device, dtype, scheme):
    ns = [1, 17, 32, 66, 1408]
    check_all(
        [p for n in ns for m in BATCHES for p in both_kinds(device, dtype, m, n, 384, scheme)]
    )


@each_decoder
def test_any_m(device, dtype, scheme):
    ms = [0, 1, 2, 33, 257, 16384]
    check_all([p for m in ms for p in both_kinds(device, dtype, m, 80, 256, scheme)])


def test_many_groups(device, dtype):
    check_all(
        [
            p
            for scheme in ["w4a16-g32-zp", *DECODERS]
            for m in BATCHES
            for p in both_kinds(device, dtype, m, 40, 28672, scheme)
        ]
    )


def test_group_sizes_and_scale_types(device, dtype):
    groups = ["", "-g1", "-g24", "-g32", "-g48", "-g64", "-g256", "-g1000"]
    schemes = [f"w4a16{group}{zp}" for zp in ["", "-zp"] for group in groups]
    check_all(
        [
            p
            for i, scheme in enumerate(schemes)
            for p in both_kinds(device, dtype, BATCHES[i % 2], 72, 600, scheme, FLOAT_TYPES[i % 3])
        ]
    )


def test_every_scheme(device, dtype):
    """Types of scale, channel scales and main loops take turns, so a scheme needs one kernel."""
    uses = ["none", "multiply", "none", "divide"]
    shift = FLOAT_TYPES.index(dtype)
    check_all(
        [
            p
            for i, scheme in enumerate(SCHEMES, shift)
            for p in both_kinds(
                device,
                dtype,
                BATCHES[i % 2],
                72,
                600,
                scheme,
                FLOAT_TYPES[i // 5 % 3],
                channel_scales=uses[i // 2 % 4],
            )
        ]
    )


@each_decoder
def test_channel_scales(device, dtype, scheme):
    check_all(
        [
            p
            for use in ["none", "multiply", "divide"]
            for m in BATCHES
            for p in both_kinds(device, dtype, m, 72, 256, scheme, channel_scales=use)
        ]
    )


@each_decoder
def test_every_code_is_read_back_exactly(device, dtype, scheme):
    codes = code_values(scheme).isfinite().nonzero()[:, 0].to(torch.uint8)
    q = random_weight(scheme, 256, 256, dtype, exact=True)
    diagonals = torch.arange(256)[:, None] + torch.arange(256)  # Each code at each place.
    q = replace(q, codes=codes[diagonals % len(codes)])
    identity = torch.eye(256, dtype=dtype, device=device)
    check_all([Problem(x, q, exact=True) for x in (identity, *identity.split(1)[:128:9])])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(0, 70), st.integers(1, 150), st.integers(1, 700)),
    group=st.sampled_from([0, 16, 32, 128]) | st.integers(1, 300),
    element=st.sampled_from(["w2", "w3", "w4", "w8", "wfp8", "nvfp4", "mxfp4"]),
    zero_points=st.sampled_from(["", "-zp", "-fzp"]),
    use=st.sampled_from(["none", "multiply", "divide"]),
    types=st.tuples(st.sampled_from(FLOAT_TYPES), st.sampled_from(FLOAT_TYPES)),
    activation=st.sampled_from([None, "relu", "silu", "gelu"]),
    exact=st.booleans(),
)
def test_any_problem_on_the_cpu(shape, group, element, zero_points, use, types, activation, exact):
    torch.manual_seed(0)
    scheme = element
    if element.startswith("w"):
        scheme += "a16" + f"-g{group}" * bool(group) + zero_points * (element != "wfp8")
    problem(
        "cpu", types[0], *shape, scheme, types[1], activation, exact, channel_scales=use
    ).check()


def test_activations(device, dtype):
    problems = [
        problem(device, dtype, m, 200, 256, activation=activation, exact=True)
        for activation in ["relu", "silu", "gelu"]
        for m in BATCHES
    ]
    for p in problems:
        p.bias[:6] = torch.tensor([-60000, -200, -20, 20, 200, 60000])  # Where exp overflows.
    check_all(problems)
    for p in problems:
        p.expected.check(p.linear(), str(p))


def test_a_squared_relu(device):
    """Exact problems have sums whose squares would overflow float16."""
    kinds = [(torch.bfloat16, True), (torch.float16, False)]
    check_all(
        [
            problem(device, dtype, m, 200, 256, activation="relu2", exact=exact)
            for dtype, exact in kinds
            for m in (1, 70)
        ]
    )


def test_without_bias(device, dtype):
    check_all([replace(problem(device, dtype, m, 72, 256), bias=None) for m in BATCHES])


@each_decoder
def test_one_weight_serves_every_type_of_x(device, scheme):
    q = random_weight(scheme, 72, 256, torch.float16)
    weight = nf.pack(q, device)
    for dtype in FLOAT_TYPES[device == "cuda" :]:
        p = Problem(random_values((3, 256), dtype, device), q)
        y = nf.linear(p.x, weight)
        assert y.dtype == dtype
        p.expected.check(y)


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    def new(*shape):
        return random_values(shape, torch.bfloat16, device, exact=True)

    q = random_weight("w4a16-g128", 72, 256, torch.bfloat16, exact=True)
    for m in BATCHES:
        for bias in (new(73)[1:], new(144)[::2], new(1).expand(72)):
            p = Problem(VIEWS[view](new, m, 256), q, bias, exact=True)
            p.check()
            y = p.linear()
            assert y.is_contiguous()
            p.expected.check(y)


@pytest.mark.parametrize("scheme", FLOAT_SCALED)
def test_zero_and_subnormal_scales(device, dtype, scheme):
    problems = []
    # x is large enough to lift the products back into its type's range.
    for scale_type in [torch.float16] if dtype == torch.float16 else FLOAT_TYPES:
        p = problem(device, dtype, 40, 72, 384, scheme, scale_type)
        info = torch.finfo(scale_type)
        multiples = torch.randint(-100, 101, p.q.scales.shape).double()
        multiples[::3, 1] = 0
        multiples[5] = 0
        scales = (multiples * info.smallest_normal * info.eps).to(scale_type)
        x = p.x * (2.0**10 if scale_type == torch.float16 else 2.0**80)
        problems += [Problem(x[:m], replace(p.q, scales=scales)) for m in (1, 40)]
    check_all(problems)


def test_every_nvfp4_scale(device, dtype):
    scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    q = random_weight("nvfp4", 16, 256, None, exact=True, channel_scales="none")
    q = replace(q, scales=scales[torch.randperm(256)].view(16, 16).to(torch.float8_e4m3fn))
    Problem(torch.eye(256, dtype=dtype, device=device), q, exact=True).check()


def test_mxfp4_scales_from_the_least_to_the_huge(device):
    exponents = torch.arange(240, dtype=torch.uint8)[:, None] + torch.tensor(
        [0, 3], dtype=torch.uint8
    )
    q = replace(random_weight("mxfp4", 240, 64, None), scales=exponents.view(torch.float8_e8m0fnu))
    Problem(torch.eye(64, dtype=torch.bfloat16, device=device), q, exact=True).check()


def test_scales_of_very_different_sizes_in_one_row(device, dtype):
    p = problem(device, dtype, 3, 72, 384)
    scales = p.q.scales * torch.tensor([2.0**14, 1, 2.0**-6], dtype=dtype)
    p.x[1:, :128] = 0
    p.x[2:, :256] = 0
    p.x[0] /= 16
    Problem(p.x, replace(p.q, scales=scales)).check()


@pytest.mark.parametrize("scheme", [scheme for scheme in FLOAT_SCALED if "-fzp" not in scheme])
def test_scales_are_not_narrowed_before_use(device, dtype, scheme):
    """An identity reads each weight back: rounding its scale first would double the error."""
    problems = [
        Problem(torch.eye(256, dtype=dtype, device=device), random_weight(scheme, 72, 256, type_))
        for type_ in FLOAT_TYPES
    ]
    check_all(problems)
    for p in problems:
        w = exact_weight(p.q, device).T
        roundoff = weight_roundoff(device, dtype, p.q)
        if device == "cpu":
            roundoff += unit_roundoff(dtype)
        underflow = weight_error(device, dtype, p.q)[:, column_groups(p.q)].T.to(device)
        underflow += unit_roundoff(dtype) * torch.finfo(dtype).smallest_normal  # Of y.
        Expected(w, roundoff * w.abs() + underflow).check(p.linear(), str(p))


@pytest.mark.parametrize(
    "scheme", ["w2a16-g32-zp", "w3a16-g32-zp", "w4a16-g32-zp", "w8a16-g128-zp"]
)
def test_extreme_zero_points(device, dtype, scheme):
    largest = 2 ** code_bits(scheme) - 1
    p = problem(device, dtype, 1, 40, 512, scheme, exact=True)
    zero_points = largest * torch.randint(2, p.q.scales.shape, dtype=torch.uint8)
    codes = largest * torch.randint(2, p.q.shape, dtype=torch.uint8)
    replace(p, q=replace(p.q, codes=codes, zero_points=zero_points)).check()


def test_float_zero_points_far_outside_the_codes(device, dtype):
    for m in BATCHES:
        p = problem(device, dtype, m, 72, 256, "w4a16-g64-fzp")
        zero_points = torch.randn(72, 4) * 10 ** torch.randint(-3, 4, (72, 4)).float()
        replace(p, q=replace(p.q, zero_points=zero_points.to(dtype))).check()


@pytest.mark.parametrize("scheme", ["w4a16-g32-zp", *DECODERS[1:]])
def test_act_order(device, dtype, scheme):
    shuffled = (torch.randperm(512) // group_size(scheme, 512)).int()
    # A shard of a longer K: its groups are uneven, and those from 20 on, and 3, are absent.
    shard = torch.randint(20, (300,), dtype=torch.int32)
    shard[shard == 3] = 4
    check_all(
        [
            p
            for index, groups in [(shuffled, int(shuffled.max()) + 1), (shard, 32)]
            for m in BATCHES
            for p in both_kinds(
                device, dtype, m, 72, len(index), scheme, group_index=index, groups=groups
            )
        ]
    )


@each_decoder
def test_shards_split_inside_a_group_sum_to_the_whole(device, scheme):
    whole = problem(device, torch.float16, 5, 72, 512, scheme, exact=True)
    groups = column_groups(whole.q).int()
    shards = [
        Problem(
            whole.x[:, part],
            replace(whole.q, codes=whole.q.codes[:, part], group_index=groups[part]),
            exact=True,
        )
        for part in (slice(0, 200), slice(200, 512))
    ]
    check_all(shards)
    outputs = [shard.linear().double() for shard in shards]
    total = whole.x.double().cpu() @ exact_weight(whole.q).T
    rounding = unit_roundoff(torch.float16) * sum(y.abs() for y in outputs)
    Expected(total.to(device), rounding).check(sum(outputs))


@pytest.mark.parametrize(("x_size", "scale_size"), [(60000, 2.0**-8), (2.0**-11, 2.0**21)])
@each_decoder
def test_float16_range(device, scheme, x_size, scale_size):
    """Either x or W is at or past the top of float16, but y is not."""
    for m in BATCHES:
        p = problem(device, torch.float16, m, 72, 512, scheme)
        x = (x_size * (1 - torch.rand(m, 512, device=device) / 16)).half()
        if scheme == "nvfp4":
            q = replace(p.q, channel_scales=p.q.channel_scales / scale_size)
        else:
            q = replace(p.q, scales=(p.q.scales.float() * scale_size).to(p.q.scales.dtype))
        p = Problem(x, q)
        assert p.expected.value.abs().max() < torch.finfo(torch.float16).max
        p.check()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@each_decoder
def test_a_non_finite_row_leaves_the_others_alone(device, dtype, scheme, bad):
    for m in [3, 40]:
        p = problem(device, dtype, m, 72, 232, scheme)
        x = p.x.contiguous()
        clean = nf.linear(x, p.weight, p.bias)
        x[1, 0] = x[1, -1] = bad
        y = nf.linear(x, p.weight, p.bias)
        assert not y[1].isfinite().any()
        assert torch.equal(y[0], clean[0])
        assert torch.equal(y[2:], clean[2:])


@each_decoder
def test_rows_of_zeros_give_zeros(device, dtype, scheme):
    dense = torch.randn(72, 256, dtype=dtype)
    dense[7] = 0
    x = random_values((3, 256), dtype, device)
    x[1] = 0
    y = nf.linear(x, nf.pack(nf.quantize(dense, scheme), device))
    assert y.isfinite().all()
    assert not y[1].any()
    assert not y[:, 7].any()


@pytest.mark.parametrize("m", [1, 40, 130])
@each_decoder
def test_repeatability(device, scheme, m):
    size = (4096, 4096) if device == "cuda" else (72, 512)
    p = problem(device, torch.bfloat16, m, *size, scheme)
    first = p.linear()
    assert all(torch.equal(p.linear(), first) for _ in range(100))


def test_one_weight_on_several_threads_and_streams(device):
    size = (2048, 2048) if device == "cuda" else (72, 512)
    q = random_weight("w4a16-g128", *size, torch.bfloat16, exact=True)
    weight = nf.pack(q, device)
    # Transposed inputs need scratch, which calls must not share.
    inputs = [
        random_values((size[1], m), torch.bfloat16, device, exact=True).T for m in (2, 9, 70, 300)
    ]
    expected = [Problem(x, q, exact=True).expected for x in inputs]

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
        for outputs, answer in zip(pool.map(work, inputs), expected, strict=True):
            for y in outputs:
                answer.check(y)


def test_the_number_of_threads_does_not_change_the_bits():
    p = problem("cpu", torch.float32, 33, 300, 1000)
    threads = torch.get_num_threads()
    outputs = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            outputs.append(p.linear())
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*outputs)


@pytest.mark.parametrize("strides", [(2**30 + 8, 1), (1, 2**23 + 2**17)])
def test_offsets_into_x_past_two_to_the_31(device, strides):
    p = problem(device, torch.bfloat16, 3, 72, 256, exact=True)
    # On the CPU, only the few pages that are written take any memory.
    x = torch.empty_strided(p.x.shape, strides, dtype=p.x.dtype, device=device).copy_(p.x)
    p.expected.check(nf.linear(x, p.weight, p.bias))


@pytest.mark.slow
def test_offsets_into_y_past_two_to_the_31_on_the_cpu():
    period = 509  # A prime, so that an offset that wraps round lands on a different row.
    p = problem("cpu", torch.bfloat16, period, 4096, 2, exact=True)
    repeats = 2**31 // (period * 4096) + 2
    y = nf.linear(p.x.repeat(repeats, 1), p.weight, p.bias).view(repeats, period, -1)
    for repeat in (0, 1, -2, -1):
        p.expected.check(y[repeat])
