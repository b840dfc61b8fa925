"""Every kernel configuration, forced. This file runs early, and so compiles for the others."""

from dataclasses import replace

import pytest
import torch

import needlefish as nf
from forcing import SHARES, check_forced, each_kind, forced, precompile, sample_of, share_of
from operands import FILE_SCHEMES
from problems import both_kinds, ops, problem
from reference import GATE_FACTORS, Expected, group_size

pytestmark = pytest.mark.gpu

X_TYPES = [torch.bfloat16, torch.float16]
# M, N and K. The alignment of y's rows and a lone group each make for another kernel, so every list
# has one alignment and several groups.
ALIGNED = [
    (1, 8, 129),  # K is shorter than any pipeline, and leaves most of a split with nothing.
    (257, 328, 576),
    (9, 72, 7392),  # Every pipeline wraps round.
    (130, 1408, 10944),
    (1300, 8264, 384),  # Several tiles for each block.
]
ODD = [(1, 1, 232), (33, 17, 1000), (257, 331, 576), (1300, 8261, 136)]
EVEN = [(7, 2, 232), (257, 330, 576)]
# Each size of slot, with and without zero points. Over the two types of x, each meets two types of
# scale, and every pairing of types occurs with and without zero points.
FORMATS = [
    (f"w4a16{group}{zp}", [torch.float32, torch.float16, torch.bfloat16][(i + j + shift) % 3], x)
    for shift, x in enumerate(X_TYPES)
    for j, zp in enumerate(["", "-zp"])
    for i, group in enumerate(["", "-g16", "-g32", "-g64", "-g128", "-g256"])
] + [
    (scheme, scale_type, x)
    for x in X_TYPES
    for scheme, scale_type in [
        ("w4a16-g128", torch.float16),  # As most downloads have it.
        ("w4a16-g32-fzp", torch.float32),
        ("w2a16-g128", torch.bfloat16),
        ("w3a16-g32-zp", torch.float16),
        ("w5a16-g64", torch.float32),
        ("w6a16-g128-zp", torch.bfloat16),
        ("w8a16-g128", torch.bfloat16),
        ("w8a16-g16-zp", torch.float16),
        ("w8a16-g64-fzp", torch.bfloat16),
        ("wfp8a16", torch.float32),
        ("wfp8a16-g32", torch.float16),
        ("wfp8a16-b128x128", torch.float32),
        ("nvfp4", None),
        ("mxfp4", None),
    ]
]
# Schemes, and whether with fast_accum, that run in every configuration.
QUANTIZED = [
    *((scheme, False) for scheme in ["w4a8", "w4a4", "w4a8-g128", "w8a8"]),
    *((scheme, fast) for scheme in ["wfp8afp8", "w4afp8-g128"] for fast in (False, True)),
    ("wfp8afp8-b128x128-ag128", False),
]
# And those that share the configurations out.
OTHER_QUANTIZED = [
    ("w4a8-zp-azp", torch.float32),
    ("w4a8-g128-zp", torch.float16),
    ("w4a8-g64", torch.float32),
    ("w4a8-g32-zp", torch.bfloat16),
    ("w3a8-g16", torch.float16),
    ("w8a8-azp", torch.float32),
    ("w8a8-g128", torch.float16),
    ("w4afp8", torch.float32),
    ("wfp8afp8-b128x128", torch.float32),
    ("wfp8afp8-ag128", torch.float32),
    ("wfp8afp8-g128-ag128", torch.bfloat16),  # Neighbouring channels have different scales.
    ("w8a8-g32-zp-azp", torch.bfloat16),  # These two widen x.
    ("w4afp8-g32", torch.float16),
    ("w2a8-g32-zp", torch.bfloat16),  # The codes of these are squeezed.
    ("w3a8-g128", torch.float16),
    ("w3afp8-g128", torch.bfloat16),
    ("w5a8-g128", torch.bfloat16),
    ("w6a8-zp-azp", torch.float32),
]
# Each term of the epilogue, and each kind of consumer.
GATED_SCHEMES = [
    "nvfp4",
    "w4a16-g128-2of4",
    "w4a8-g128",
    "w8a8-azp",
    "wfp8afp8-b128x128-ag128",
    "wfp8afp8-a2of4",
]
SPARSE = [
    ("w4a16-g128-2of4", torch.bfloat16),
    ("w8a16-2of4", torch.float16),
    ("wfp8afp8-2of4", torch.bfloat16),
    ("w8a8-2of4", torch.float16),
]


def configurations(p):
    names = p.configurations()
    assert names
    return names


def crossed(shapes, x_type, choose=list, **options):
    problems = [p for shape in shapes for p in both_kinds("cuda", x_type, *shape, **options)]
    return forced(problems, choose)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("x_type", X_TYPES, ids=str)
def test_every_configuration(x_type, share):
    check_forced(crossed(ALIGNED, x_type, share_of(share)))


@pytest.mark.parametrize("share", range(SHARES))
def test_every_configuration_with_unaligned_rows_of_y(share):
    check_forced(crossed(ODD, X_TYPES[share % 2], share_of(share)))


def test_rows_of_y_that_are_aligned_to_a_pair():
    check_forced(crossed(EVEN, torch.bfloat16, each_kind))


@pytest.mark.parametrize("share", range(SHARES))
def test_every_configuration_with_scales_of_another_type(share):
    check_forced(crossed(ALIGNED[1:3], torch.bfloat16, share_of(share), scale_type=torch.float16))


@pytest.mark.parametrize("index", range(len(FORMATS)), ids=lambda i: "-".join(map(str, FORMATS[i])))
def test_every_format(index):
    """The formats share out the configurations, so that each of those meets other decoders."""
    scheme, scale_type, x_type = FORMATS[index]
    shapes = [(7, 24, group_size(scheme, 16) + 1), (257, 328, 576), (9, 72, 7392)]

    def share(names):
        return dict.fromkeys([*names[index % 23 :: 23], names[0], names[-1]])

    check_forced(crossed(shapes, x_type, share, scheme=scheme, scale_type=scale_type))


@pytest.mark.parametrize("scheme", FILE_SCHEMES)
def test_every_scheme_of_files(scheme):
    index, shapes = FILE_SCHEMES.index(scheme), [(257, 328, 512), (9, 72, 7424)]
    check_forced(crossed(shapes, X_TYPES[index % 2], sample_of(index, 13), scheme=scheme))


@pytest.mark.parametrize("share", range(2))
@pytest.mark.parametrize(("scheme", "fast_accum"), QUANTIZED)
def test_every_configuration_with_quantized_x(scheme, fast_accum, share):
    shapes = [*ALIGNED[:3], (1300, 4168, 384)]
    options = {"scheme": scheme, "fast_accum": fast_accum}
    check_forced(crossed(shapes, torch.bfloat16, share_of(share, 2), **options))


@pytest.mark.parametrize("index", range(len(OTHER_QUANTIZED)), ids=lambda i: OTHER_QUANTIZED[i][0])
def test_every_format_with_quantized_x(index):
    scheme, scale_type = OTHER_QUANTIZED[index]
    shapes = ODD[1:3] if index % 3 == 0 else ALIGNED[1:3]

    def share(names):
        swapped = [name for name in names if "-swap" in name]
        return dict.fromkeys([*names[index % 13 :: 13], names[0], names[-1], *swapped])

    check_forced(crossed(shapes, X_TYPES[index % 2], share, scheme=scheme, scale_type=scale_type))


@pytest.mark.parametrize("scale_type", [torch.bfloat16, torch.float32], ids=str)
def test_one_channel_that_differs_from_its_block(scale_type):
    """Of every second strip of 64 channels, one has another scale: each place has its turn."""
    p = problem(
        "cuda", torch.bfloat16, 200, 8192, 256, "wfp8afp8-g128-ag128", scale_type, exact=True
    )
    scales = p.q.scales[::64].repeat_interleave(64, 0)
    places = torch.arange(64)
    scales[places * 129, places % 2] *= -1
    p.q = replace(p.q, scales=scales)
    # Only a tiling that swaps looks for shared scales, and only Hopper has one.
    check_forced(forced([p], lambda names: [name for name in names if "-swap" in name] or names))


@pytest.mark.parametrize("share", range(2))
@pytest.mark.parametrize(("scheme", "x_type"), SPARSE, ids=str)
def test_every_configuration_with_sparse_weights(scheme, x_type, share):
    """A race for the patterns' register would show on some tiles only, and not every time."""
    shapes = [(1, 8, 132), (257, 328, 580), (1300, 4168, 384)]
    cases = crossed(shapes, x_type, share_of(share, 2), scheme=scheme)
    long_k = problem("cuda", x_type, 300, 1408, 10944, scheme, exact=True)
    check_forced(cases + [(long_k, name) for name in configurations(long_k)[share::2]] * 5)


@pytest.mark.parametrize("scheme", ["wfp8afp8-a2of4", "wfp8afp8-a2of4-relu2"])
def test_every_configuration_that_compresses_x(scheme):
    squares = "-relu2" in scheme  # No square makes a scale that is a power of two.
    shapes = [(1, 8, 4), (257, 331, 580), (1300, 4168, 384), (300, 1408, 10944)]
    problems = [problem("cuda", X_TYPES[squares], *s, scheme, exact=not squares) for s in shapes]
    problems[1].x = problems[1].x.T.contiguous().T
    names = configurations(problems[0])
    names = [names[0], names[-1], *(name for name in names if "-swap" in name)]
    check_forced([(p, name) for p in problems for name in names] * 3)


@pytest.mark.parametrize("share", range(SHARES))
def test_every_configuration_gates(share):
    shapes = [(1, 16, 129), (257, 336, 576), (9, 80, 7392), (1300, 8272, 384)]
    check_forced(crossed(shapes, torch.bfloat16, share_of(share), activation="swiglu"))


@pytest.mark.parametrize("activation", GATE_FACTORS)
@pytest.mark.parametrize("n", [330, 332])
def test_gating_into_unaligned_rows_of_y(activation, n):
    """N / 2 is odd, or a multiple of 2 alone."""
    index = list(GATE_FACTORS).index(activation)

    def share(names):
        return [*each_kind(names)[index::4], names[-1]]

    shapes = [(1, n % 8, 232), (257, n, 576)]
    check_forced(crossed(shapes, X_TYPES[index % 2], share, activation=activation))


@pytest.mark.parametrize("n", [330, 336])
@pytest.mark.parametrize("scheme", GATED_SCHEMES)
def test_gating_follows_the_scales_of_both_channels(scheme, n):
    def share(names):
        special = [name for name in names if "-swap" in name or "-multicast" in name]
        return dict.fromkeys([*sample_of(n)(names), *each_kind(special)])

    shapes = [(9, n % 64, 1160), (300, n, 576)]
    check_forced(crossed(shapes, torch.bfloat16, share, scheme=scheme, activation="swiglu"))


@pytest.mark.sanitize
@pytest.mark.parametrize("n", [2, 134, 144])
def test_gating_in_each_loop(n):
    problems = [problem("cuda", torch.bfloat16, m, n, 232, activation="swiglu") for m in (3, 130)]
    check_forced(forced(problems, sample_of(0)))


def test_the_activation_follows_the_whole_sum():
    check_forced(crossed(ALIGNED[1:3], torch.bfloat16, each_kind, activation="relu"))


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1408, 576), (256, 14336), (28672, 512)])
def test_both_sides_of_every_change_of_configuration(n, k):
    p = problem("cuda", torch.bfloat16, 4200, n, k, exact=True)
    chosen = {m: ops._chosen_configuration(p.weight._layout, m, 0) for m in range(1, len(p.x) + 1)}
    changes = [m for m in range(1, len(p.x)) if chosen[m] != chosen[m + 1]]
    assert changes
    assert set(chosen.values()) <= set(configurations(p))
    precompile((p, name) for name in set(chosen.values()))
    for m in sorted({*changes, *(m + 1 for m in changes)}):
        y = nf.linear(p.x[:m], p.weight, p.bias)
        Expected(p.expected.value[:m], 0.0).check(y, f"{chosen[m]} at M = {m}")
        y.fill_(torch.nan)  # The next call may be given this memory, and must not find its answer.


def test_an_unknown_configuration_is_refused():
    with pytest.raises(ValueError, match="no-such-kernel"):
        problem("cuda", torch.bfloat16, 1, 16, 256).check("no-such-kernel")


@pytest.mark.sanitize
def test_each_kind_of_kernel():
    shapes = [(1, 8, 129), (9, 72, 2056), (257, 136, 232), (33, 17, 232)]
    problems = [problem("cuda", torch.bfloat16, *shape, exact=True) for shape in shapes]
    for p in problems:  # In allocations of their own, whose ends a sanitizer can see.
        p.x, p.bias = p.x.clone(memory_format=torch.contiguous_format), p.bias.clone()
    check_forced([(p, name) for p in problems for name in each_kind(configurations(p))])


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", ["w8a16-g64-fzp", "nvfp4"])
def test_other_codes_in_each_loop(scheme):
    p = problem("cuda", torch.bfloat16, 9, 72, 1160, scheme)
    names = configurations(p)
    check_forced([(p, names[0]), (p, names[-1])])


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", ["w4a8-g128", "w8a8-azp", "wfp8afp8-b128x128-ag128"])
def test_quantized_x_in_each_loop(scheme):
    problems = [problem("cuda", torch.bfloat16, m, 72, 1160, scheme) for m in (3, 130)]
    names = configurations(problems[0])
    check_forced([(p, name) for p in problems for name in (*names[::17], names[-1])])


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", ["w4a16-g128-2of4", "wfp8afp8-2of4", "wfp8afp8-a2of4-relu2"])
def test_sparse_operands(scheme):
    problems = [problem("cuda", torch.bfloat16, m, 72, 1164, scheme) for m in (3, 130)]
    names = configurations(problems[0])
    pairs = [name for name in names if "-multicast" in name]
    check_forced([(p, name) for p in problems for name in (names[0], names[-1], *pairs[-1:])])


def sharing(names):
    if not any(name.startswith("wgmma") for name in names):
        pytest.skip("only Hopper's blocks share strips")
    return [name for name in names if "-share" in name]


@pytest.mark.parametrize("scheme", ["w4a16-g128", "wfp8afp8"])
@pytest.mark.parametrize("narrow_strips", [0, 2, 4, 6])
def test_blocks_that_share_a_strip(scheme, narrow_strips):
    """Each pair of blocks has `narrow_strips`, and five pairs have one more."""
    pairs = torch.cuda.get_device_properties(0).multi_processor_count // 2
    n = 64 * (narrow_strips * pairs + 5) - 8
    shapes = [(40, 128), (96, 384), (125, 1792)]  # The first leaves one block without a record.
    check_forced(
        forced([problem("cuda", torch.bfloat16, m, n, k, scheme) for m, k in shapes], sharing)
    )


@pytest.mark.sanitize
def test_a_shared_strip_under_the_sanitizers():
    p = problem("cuda", torch.bfloat16, 70, 72, 1164, "wfp8afp8")
    check_forced(forced([p], lambda names: sharing(names)[-2:]))


@pytest.mark.sanitize
def test_gathered_columns_and_the_largest_records():
    index = torch.randint(20, (304,), dtype=torch.int32)
    for m in (1, 40, 70):
        p = problem(
            "cuda",
            torch.float16,
            m,
            17,
            304,
            "w4a16-g16-zp",
            torch.float32,
            group_index=index,
            groups=24,
        )
        p.x = p.x.T.contiguous().T if m < 64 else p.x.clone(memory_format=torch.contiguous_format)
        p.expected.check(p.linear())
