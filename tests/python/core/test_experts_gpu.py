"""Experts on a GPU: every configuration and scheme, bad offsets and indices, and graphs."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import needlefish as nf
from expert_problems import BlockProblem, grouped_problem, offsets_of, random_experts
from forcing import SHARES, check_forced, each_kind, forced, sample_of, share_of
from operands import DECODERS, ROADS, random_values, random_weight
from problems import VIEWS, capture, ops
from reference import GATE_FACTORS, SINGLE, rounded

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_one_thread")]

X_TYPES = HALF, BFLOAT = [torch.float16, torch.bfloat16]
BLOCK_FP8 = "wfp8afp8-b128x128-ag128"
# No offset but 0 is a multiple of 4, and tiles of every height have tails.
COUNTS = [0, 3, 0, 2, 29, 0, 0, 257, 8, 130, 0]
# Rows of each expert, N and K.
SHAPES = [
    ([0, 1, 0], 8, 132),  # K is shorter than any pipeline, and leaves most of a split with nothing.
    (COUNTS, 328, 576),
    ([9, 0, 2], 72, 7392),  # Every pipeline wraps round.
    ([401, 0, 77, 640, 1, 300], 4168, 384),  # Several tiles for each block.
]
SCHEMES = [
    *DECODERS,
    *ROADS,
    "w4a16-g32",
    "w4a16",
    "w3a16-g24-zp",
    "w8a8-as-azp",
    "w4a16-g128-2of4",
    "w8a8-2of4",
    "wfp8afp8-2of4",
    "wfp8afp8-a2of4",
    "w2a8-g128",
    "w5a16-g32-min",
    "w6a8-g128",
    "wiq4a16-g32",
]


def problem(scheme, counts, n, k, dtype=BFLOAT, exact=True, spare=3, **options):
    experts = random_experts(scheme, len(counts), n, k, dtype, exact=exact)
    return grouped_problem("cuda", dtype, experts, counts, exact=exact, spare=spare, **options)


def both_kinds(scheme, shapes, **options):
    return [problem(scheme, *shape, exact=e, **options) for shape in shapes for e in (True, False)]


def chosen_and(choose):
    return lambda names: [None, *choose(names)]


def both_ends(names):
    return [None, names[0], names[-1]]


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("scheme", ["w4a16-g32", BLOCK_FP8])
def test_every_configuration(scheme, share):
    check_forced(forced(both_kinds(scheme, SHAPES), share_of(share)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme(scheme):
    """The schemes share out the configurations, so that each of those meets other decoders."""
    index = SCHEMES.index(scheme)
    problems = both_kinds(scheme, SHAPES[:3], dtype=X_TYPES[index % 2])
    check_forced(forced(problems, chosen_and(sample_of(index, 17))))


@pytest.mark.parametrize("scheme", [BLOCK_FP8, "w8a8-as-azp", "w4a8-g32-azp"])
def test_x_may_come_quantised(scheme):
    problems = [replace(p, prequantized=True) for p in both_kinds(scheme, SHAPES[:2])]
    check_forced(forced(problems, both_ends))


@pytest.mark.parametrize("scheme", ["wfp8afp8", "w4afp8-g128", "w4a8-g128"])
def test_fast_accum(scheme):
    check_forced(forced(both_kinds(scheme, SHAPES[1:2], fast_accum=True), both_ends))


def test_scales_of_another_type_and_no_bias():
    experts = random_experts("w4a16-g128", len(COUNTS), 328, 576, HALF)
    p = replace(grouped_problem("cuda", BFLOAT, experts, COUNTS), bias=None)
    check_forced(forced([p], both_ends))


@pytest.mark.parametrize("widths", [[64, 320, 448], [1, 67, 331]], ids=str)
def test_any_number_of_strips(widths):
    problems = [problem("w4a16-g32", COUNTS, n, 232) for n in widths]
    check_forced(forced(problems, each_kind if widths[0] == 64 else sample_of(3, 17)))


@pytest.mark.parametrize("n", [336, 330])
@pytest.mark.parametrize("activation", [*GATE_FACTORS, "gelu"])
def test_activations(activation, n):
    problems = both_kinds("w4a16-g32", [(COUNTS, n, 576)], activation=activation)
    is_main = (activation, n) == ("swiglu", 336)
    check_forced(forced(problems, chosen_and(each_kind) if is_main else both_ends))


@pytest.mark.parametrize("count", [1, 33, 200, 4096])
def test_any_number_of_experts(count):
    """Most are empty, but for the first, the last and those round each power of two."""
    counts = torch.randint(1, 20, (count,)) * (torch.rand(count) < 40 / count)
    edges = [e for power in range(13) for e in (2**power - 1, 2**power) if e < count]
    counts[[*edges, count - 1]] = 3
    counts[count // 3] = 150
    check_forced(forced([problem("w4a16-g32", counts.tolist(), 72, 232)], chosen_and(each_kind)))


@pytest.mark.parametrize("scheme", ["w4a16-g32", "w8a8-t-as"])
def test_a_row_for_each_of_many_experts(scheme):
    check_forced(forced([problem(scheme, [1] * 600, 72, 232)], both_ends))


@pytest.mark.parametrize("counts", [[0, 0, 0], [0, 0, 700], [700, 0, 0]], ids=str)
@pytest.mark.parametrize("scheme", ["w4a16-g32", "w4a8-g128"])
def test_rows_that_no_expert_takes_are_zero(scheme, counts):
    check_forced(forced([problem(scheme, counts, 328, 232, spare=300)], both_ends))


def test_no_rows_launch_nothing():
    p = problem("w4a16-g32", [0, 0], 72, 232, spare=0)
    assert p.grouped_linear().shape == (0, 72)
    with pytest.warns(UserWarning, match="Graph is empty"):
        capture(p.grouped_linear)


def with_act_order(scheme, counts):
    regular = torch.randperm(512, dtype=torch.int32) // 128
    uneven = torch.randint(4, (512,), dtype=torch.int32)
    experts = [
        random_weight(scheme, 72, 512, BFLOAT, group_index=index, groups=4)
        for index in (regular, uneven, torch.zeros_like(regular), regular.flip(0))
    ]
    return grouped_problem("cuda", BFLOAT, experts, counts, spare=2)


@pytest.mark.parametrize("counts", [[1, 1, 0, 1], [2, 150, 1, 70]], ids=str)
@pytest.mark.parametrize("scheme", ["w4a16-g128-zp", "w4a8-g128"])
def test_each_expert_has_its_own_act_order(scheme, counts):
    check_forced(forced([with_act_order(scheme, counts)], both_ends))


@pytest.mark.parametrize("scheme", ["w4a16-g32", "w4a8-g128"])
def test_x_may_be_any_view(scheme):
    p = problem(scheme, [3, 0, 37], 72, 232, exact=False, spare=0)
    for view in VIEWS.values():
        x = view(lambda *shape: random_values(shape, BFLOAT, "cuda"), 40, 232)
        if x.dim() == 2:
            replace(p, x=x).check()


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["w4a16-g32", "w8a8-t-as", BLOCK_FP8, "act-order"])
def test_bad_offsets_make_all_of_y_nan(kind):
    counts = [40, 50, 30, 30]
    p = with_act_order("w4a16-g128-zp", counts) if kind == "act-order" else None
    p = p or problem(kind, counts, 72, 232)
    # In allocations of their own, whose ends a sanitizer can see.
    p = replace(p, x=p.x[:150].clone(memory_format=torch.contiguous_format), bias=p.bias.clone())
    bad = [
        [70, 20, 90, 80],
        [-1, 2, -(2**31), 149],
        [1, 2, 3, 151],
        [2**31 - 1, 0, 5, 150],
        [30, 2**31 - 1, -(2**31), 2**31 - 1],
        [-5, -4, -3, -2],
    ]
    for name, ends in product(both_ends(p.configurations()), bad):
        y = p.x.new_zeros(p.shape)
        operands = (p.x, p.weight._bytes, p.weight._layout, p.offsets.new_tensor(ends), p.bias)
        ops._grouped_linear_into(y, *operands, None, name)
        assert y.isnan().all(), (name, ends)


@pytest.mark.parametrize("scheme", ["w4a16-g32", "w8a8-azp", BLOCK_FP8])
def test_a_nan_stays_in_its_experts_rows(scheme):
    p = problem(scheme, COUNTS, 328, 576)
    expected = p.expected
    is_spoilt = torch.zeros(len(p.x), dtype=torch.bool, device="cuda")
    is_spoilt[:3] = is_spoilt[5:34] = is_spoilt[291:299] = True
    p.x[is_spoilt] = torch.nan
    for name in each_kind(p.configurations()):
        y, _ = p.run(name)
        expected[~is_spoilt].check(y[~is_spoilt], name)
        assert y[is_spoilt].isnan().all(), name


@pytest.mark.parametrize("rows", [8, 600])
@pytest.mark.parametrize("scheme", ["w4a16-g32", "w8a8-t-as", BLOCK_FP8])
def test_a_graph_follows_offsets_that_its_previous_kernel_wrote(scheme, rows):
    p = problem(scheme, [rows, 0, 0, 0, 0], 328, 576, spare=0)
    source, _ = p.offsets.clone(), p.weight

    def call():
        torch.mul(source, 1, out=p.offsets)  # A kernel, where copy_ would be a memcpy.
        return p.grouped_linear()

    graph, y = capture(call)
    for counts in ([0, 0, 0, 0, rows], [1, rows - 6, 0, 2, 3], [0] * 5, [rows // 8] * 5):
        litter = [torch.full((2**size,), torch.nan, device="cuda") for size in range(7, 20)]
        del litter
        source.copy_(offsets_of(counts))
        y.fill_(torch.nan)
        graph.replay()
        replace(p, offsets=source).expected.check(y, f"{counts}")


def test_operands_must_be_on_the_gpu():
    p = problem("w4a16-g32", [1, 2], 72, 232)
    with pytest.raises(ValueError, match="offsets must be on x's device"):
        replace(p, offsets=p.offsets.cpu()).grouped_linear()
    with pytest.raises(ValueError, match="float32"):
        replace(p, x=p.x.float(), bias=None).grouped_linear()
    with pytest.raises(ValueError, match="no-such-kernel"):
        p.check("no-such-kernel")


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", ["w4a16-g32", BLOCK_FP8])
def test_each_loop(scheme):
    p = problem(scheme, [3, 0, 130, 2], 136, 232, spare=0)
    p = replace(p, x=p.x.clone(memory_format=torch.contiguous_format), bias=p.bias.clone())
    check_forced(forced([replace(p, offsets=p.offsets.clone())], sample_of(8, 17)))


@pytest.mark.parametrize(
    ("scheme", "activation", "dtype"),
    [
        ("w4a16-g32", "swiglu", BFLOAT),
        ("w4a16-g32", "relu", HALF),
        ("mxfp4", "swiglu_clamped", BFLOAT),
        ("mxfp4", "swiglu_limit10", BFLOAT),
        ("nvfp4", "relu2", BFLOAT),
        ("w8a16-g128-zp", "geglu", HALF),
        ("w4a16-g128-2of4", "geglu_tanh", BFLOAT),
        ("w4a8", "relu", BFLOAT),
        ("w8a8-t-as", "relu", BFLOAT),
        (BLOCK_FP8, "relu", BFLOAT),
    ],
    ids=str,
)
def test_a_block_is_the_weighted_sum_of_each_tokens_experts(scheme, activation, dtype):
    p = BlockProblem.of("cuda", dtype, scheme, 6, 256, 160, 136, activation)
    for tokens, choices in [(1, 1), (1, 8), (21, 3), (700, 2)]:
        p.check(*p.routed(tokens, choices, dtype))


@pytest.mark.parametrize(
    ("count", "tokens", "choices"),
    [(1, 300, 1), (33, 5, 40), (128, 4, 8), (128, 4100, 8), (200, 129, 8), (4096, 70, 4)],
)
def test_a_block_routes_any_number_of_tokens_and_experts(count, tokens, choices):
    p = BlockProblem.of("cuda", BFLOAT, "w4a16-g32", count, 64, 64, 72, has_bias=count < 128)
    p.check(*p.routed(tokens, choices, BFLOAT))


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [7, 150])
@pytest.mark.parametrize(("scheme", "activation"), [("w4a16-g32", "swiglu"), ("w4a8", "relu")])
def test_an_index_out_of_range_makes_its_token_nan(scheme, activation, tokens):
    p = BlockProblem.of("cuda", BFLOAT, scheme, 5, 67, 35, 33, activation)
    x, indices, weights = p.routed(tokens, 5, BFLOAT)
    indices.diagonal().copy_(torch.tensor([-2, 6, 2**32 + 1, -(2**63), 2**63 - 1]))
    weights[(indices == -1) | (indices == 5)] = torch.nan  # Elsewhere, so never used.
    y = p.block(x.clone(memory_format=torch.contiguous_format), indices, weights)
    assert y[:5].isnan().all()
    p.expected(x, indices, weights)[5:].check(y[5:])


def test_a_block_takes_batches_views_16_bit_weights_and_nothing():
    p = BlockProblem.of("cuda", BFLOAT, "w4a16-g32", 4, 64, 64, 72)
    x, indices, weights = p.routed(12, 3, BFLOAT)
    for dtype in X_TYPES:
        p.check(x, indices, weights.to(dtype))
    views = [t.T.contiguous().T.unflatten(0, (3, 4)) for t in (x, indices, weights)]
    assert torch.equal(p.block(*views), p.block(x, indices, weights).view(3, 4, 72))
    p.check(x, torch.full_like(indices, 2), weights)
    assert not p.block(x, torch.full_like(indices, -1), weights).any()
    assert p.block(x[:0], indices[:0], weights[:0]).shape == (0, 72)
    assert torch.equal(p.block(x, indices[:, :0], weights[:, :0]), x.new_zeros(12, 72))


def test_a_nan_stays_with_its_token():
    p = BlockProblem.of("cuda", BFLOAT, "w4a16-g32", 4, 64, 64, 72)
    x, indices, weights = p.routed(40, 3, BFLOAT)
    indices[::3, 0] = 1
    expected = p.expected(x, indices, weights)
    x[::3] = torch.nan
    y = p.block(x, indices, weights)
    assert y[::3].isnan().all()
    for first in (1, 2):
        expected[first::3].check(y[first::3])


@pytest.mark.parametrize("tokens", [1, 16, 600])
@pytest.mark.parametrize(("scheme", "activation"), [("w4a16-g32", "swiglu"), (BLOCK_FP8, "relu")])
def test_a_graph_follows_routing_that_its_previous_kernels_wrote(scheme, activation, tokens):
    p = BlockProblem.of("cuda", BFLOAT, scheme, 16, 256, 160, 136, activation)
    versions = [p.routed(tokens, 4, BFLOAT) for _ in range(3)]
    targets = p.routed(tokens, 4, BFLOAT)

    def each_version():
        outputs = []
        for turn, sources in enumerate(versions):
            writes = list(zip(targets, sources, strict=True))
            for target, source in writes[turn:] + writes[:turn]:  # Each is last in turn.
                torch.mul(source, 1, out=target)
            outputs.append(p.block(*targets))
        return outputs

    graph, outputs = capture(each_version)
    for _ in range(3):
        for _, indices, _ in versions:
            indices.random_(-1, 17)
        graph.replay()
        for operands, y in zip(versions, outputs, strict=True):
            p.expected(*operands).check(y)
            assert torch.equal(y, p.block(*operands))


def check_against_grouped_linear(block, tokens, choices=3):
    """Invariance gives grouped_linear the block's bits, so only the last sum is in doubt."""
    count, _, k = block.gate_up.shape
    x = random_values((tokens, k), BFLOAT, "cuda")
    indices = torch.randint(-1, count, (tokens, choices), device="cuda")
    weights = torch.randn(tokens, choices, device="cuda")
    terms = x.new_zeros((tokens, choices, block.down.shape[1]), dtype=torch.float64)
    for e in range(count):
        offsets = offsets_of([tokens * (each == e) for each in range(count)]).to("cuda")
        hidden = nf.grouped_linear(x, block.gate_up, offsets, block.gate_up_bias, block.activation)
        y = nf.grouped_linear(hidden, block.down, offsets)
        terms += ((indices == e) * weights)[..., None] * y[:, None].double()
    expected = rounded(terms.sum(1), 4 * SINGLE * terms.abs().sum(1), BFLOAT)
    expected.check(block(x, indices, weights))


@pytest.mark.usefixtures("_batch_invariant")
@pytest.mark.parametrize("kind", ["w4a16-g128-zp", "w4a8-g128"])
def test_a_block_gathers_each_experts_own_columns(kind):
    down = nf.pack(random_experts(kind, 4, 136, 36, BFLOAT), "cuda")
    check_against_grouped_linear(nf.Experts(with_act_order(kind, [1] * 4).weight, down), 50)


@pytest.fixture
def block_that_shows_its_codes():
    """The second layer is the identity, and the experts' rows fill two waves of the widest tile."""
    if not any("-swap" in name for name in problem(BLOCK_FP8, [1], 8, 128).configurations()):
        pytest.skip("only Hopper quantises in an epilogue")
    distinct = [nf.quantize(torch.randn(2048, 512) / 16, BLOCK_FP8) for _ in range(3)]
    identity = nf.quantize(448 * torch.eye(1024), BLOCK_FP8)
    gate_up, down = nf.pack(11 * distinct, "cuda"), nf.pack(33 * [identity], "cuda")
    block = nf.Experts(gate_up, down, random_values((33, 2048), BFLOAT, "cuda"))
    indices = torch.randint(-1, 33, (3301, 1), device="cuda")
    x = random_values((len(indices), 512), BFLOAT, "cuda")
    return block.requires_grad_(False), (x, indices, torch.ones_like(indices, dtype=BFLOAT))


@pytest.mark.sanitize
def test_quantising_in_the_first_layers_epilogue_changes_no_bit(block_that_shows_its_codes):
    block, (x, indices, weights) = block_that_shows_its_codes
    order = indices[:, 0].remainder(34).argsort()  # Those of no expert go last.
    offsets = offsets_of([(indices == e).sum().item() for e in range(33)]).to("cuda")
    hidden = x.new_empty((len(x), 1024))
    first = (block.gate_up._bytes, block.gate_up._layout, offsets, block.gate_up_bias, "swiglu")
    ops._grouped_linear_into(hidden, x[order], *first, "wgmma-t128-n256-s1-c1-b1-swap")
    expected = nf.grouped_linear(hidden, block.down, offsets)
    assert torch.equal(block(x, indices, weights)[order], expected)


def test_blocks_that_quantise_in_an_epilogue_do_not_share_routing(block_that_shows_its_codes):
    block, (x, indices, weights) = block_that_shows_its_codes
    routings = [indices, indices // 2, indices // 5]
    graph, outputs = capture(lambda: [block(x, each, weights) for each in routings])
    graph.replay()
    for each, y in zip(routings, outputs, strict=True):
        torch.cuda.synchronize()
        assert torch.equal(y, block(x, each, weights))


def test_a_large_block_needs_only_one_quantiser(block_that_shows_its_codes):
    block, operands = block_that_shows_its_codes
    with torch.profiler.profile(acc_events=True) as profile:
        block(*operands)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events()].count("needlefish_quantize") == 1
