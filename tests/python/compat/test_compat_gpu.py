"""The raw GEMMs on a GPU: every configuration and format, views, graphs and bad indices."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from forcing import SHARES, check_forced, forced, sample_of, share_of
from problems import capture
from raw_gemms import (
    guarded,
    marlin_16,
    marlin_operands,
    marlin_problem,
    qqq,
    rowwise,
    sm90,
    tensors_of,
)
from reference import Expected

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_one_thread")]

HALF, BFLOAT = torch.float16, torch.bfloat16
# M, N and K, before a layout rounds them up. M is odd throughout, as it is y's width for sm90.
SHAPES = [
    (1, 8, 32),  # K is shorter than any pipeline, and leaves most of a split with nothing.
    (257, 392, 544),
    (9, 136, 7328),  # Every pipeline wraps round.
    (1301, 8264, 384),  # Several tiles for each block.
]
UNALIGNED = [(1, 1, 2), (33, 17, 1002), (130, 331, 202)]


def marlin_format(scheme, dtype, order=None):
    name = "-".join(filter(None, [scheme, order, str(dtype).removeprefix("torch.")]))
    return name, partial(marlin_16, scheme=scheme, dtype=dtype, order=order)


MAIN = dict(
    [
        marlin_format("w4a16-g128", BFLOAT),
        marlin_format("w4a16-g128-2of4", HALF),
        marlin_format("wfp8a16", HALF),
        ("qqq-g128", partial(qqq, size=128)),
        ("s8s4", partial(rowwise, bits=8, dtype=BFLOAT)),
        ("s4s4", partial(rowwise, bits=4, dtype=HALF)),
        ("sm90", sm90),
        ("sm90-b-is-the-weight", partial(sm90, a_is_weight=False)),
    ]
)
# Every way of finding a scale, for both widths. Types and zero points take turns among them.
GROUPS = ["", "-g16", "-g32", "-g64", "-g128", "-g384", "-g24"]
ZERO_POINTS = ["", "-zp", "-fzp"]
OTHER = dict(
    [
        *(
            marlin_format(f"w{bits}a16{group}{ZERO_POINTS[(i + j + t) % 3]}", dtype)
            for t, dtype in enumerate([HALF, BFLOAT])
            for j, bits in enumerate([4, 8])
            for i, group in enumerate(GROUPS)
        ),
        marlin_format("w4a16-g128", HALF),
        marlin_format("w4a16-g128", HALF, "full"),
        marlin_format("w8a16-g32-zp", BFLOAT, "full"),
        marlin_format("w4a16", BFLOAT, "full"),
        marlin_format("w4a16-g128", BFLOAT, "shard"),
        marlin_format("w8a16-g64-zp", HALF, "shard"),
        marlin_format("w4a16-g16-fzp", HALF, "unsorted"),
        *(
            marlin_format(f"w{bits}a16{group}-2of4", [BFLOAT, HALF][(i + j) % 2])
            for j, bits in enumerate([4, 8])
            for i, group in enumerate(["", "-g32", "-g64", "-g256", "-g128", "-g12", "-g16"])
        ),
        marlin_format("wfp8a16", BFLOAT),
        ("qqq", qqq),
        *((f"qqq-g{size}", partial(qqq, size=size)) for size in (16, 32, 64, 256, 24)),
        ("s8s4-half", partial(rowwise, bits=8, dtype=HALF, scale_type=HALF, has_bias=False)),
        ("s4s4-bfloat", partial(rowwise, bits=4, dtype=BFLOAT, scale_type=BFLOAT, has_bias=False)),
        ("sm90-no-scales", partial(sm90, scales=())),
        ("sm90-a-scale", partial(sm90, scales=("a_scale",), a_is_weight=False)),
        ("sm90-b-scale", partial(sm90, scales=("b_scale",))),
    ]
)
# Between them, they pass every kind of tensor.
EACH_OPERAND = MAIN | {name: OTHER[name] for name in OTHER if "-full" in name or "-shard" in name}


def problems_of(make, shapes):
    return [make("cuda", *shape, exact) for shape in shapes for exact in (True, False)]


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("name", MAIN)
def test_every_configuration(name, share):
    """Twice, since a race would show on some tiles only, and not every time."""
    check_forced(2 * forced(problems_of(MAIN[name], SHAPES), share_of(share)))


@pytest.mark.parametrize("name", OTHER)
def test_every_format(name):
    """The formats share out the configurations, so that each of those meets other decoders."""
    problems = problems_of(OTHER[name], [*SHAPES[:3], (33, 72, 1002)])
    check_forced(forced(problems, sample_of(list(OTHER).index(name))))


@pytest.mark.parametrize("name", MAIN)
def test_unaligned_sizes(name):
    problems = problems_of(MAIN[name], UNALIGNED)
    check_forced(forced(problems, sample_of(list(MAIN).index(name))))


@pytest.mark.parametrize("name", MAIN)
def test_the_chosen_configurations(name):
    batches = [1, 2, 7, 16, 17, 40, 64, 100, 129, 256, 300]
    check_forced([(MAIN[name]("cuda", m, 1408, 1024, True), None) for m in batches])


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize(
    "scheme", ["w4a16-g128", "w8a16-g32-zp", "w4a16-g64-fzp", "w8a16-g64-2of4"]
)
def test_weights_are_rounded_as_upstream_whatever_their_size(scheme, dtype):
    """An identity matrix brings out each weight. The scales reach float16's subnormals."""
    _, q = marlin_operands("cuda", 0, 192, 256, False, scheme, dtype)
    q = replace(
        q, scales=(q.scales.float() * 2.0 ** torch.randint(-12, 16, q.scales.shape)).to(dtype)
    )
    p = marlin_problem(torch.eye(256, dtype=dtype, device="cuda"), q, exact=True)
    check_forced(forced([p], lambda names: [names[0], names[-1]]))


def every_other(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 1].copy_(tensor)


VIEWS = {
    "off by one": partial(guarded, offset=1),
    "every other": every_other,
    "row-major": lambda tensor: tensor.contiguous(),
    "column-major": lambda tensor: tensor.t().contiguous().t(),
}


@pytest.mark.parametrize("m", [3, 130])
@pytest.mark.parametrize("name", EACH_OPERAND)
def test_any_tensor_may_be_a_view(name, m):
    p = EACH_OPERAND[name]("cuda", m, 136, 256, True)
    for view, change in VIEWS.items():
        for keys in [None, *([key] for key in tensors_of(p.call))]:
            replace(p, label=f"{p.label}, {keys or 'all'} {view}").changed(change, keys).check()


def writable(p):
    """In types that `mul` takes."""
    tensors = (t for t in tensors_of(p.call).values() if t.numel())
    return [t.view(torch.int8) if t.element_size() == 1 else t for t in tensors]


@pytest.mark.parametrize("m", [3, 130])
@pytest.mark.parametrize("name", EACH_OPERAND)
def test_a_graph_sees_operands_that_were_overwritten(name, m):
    p, *later = (EACH_OPERAND[name]("cuda", m, 136, 256, True) for _ in range(3))
    graph, y = capture(p.multiply)
    for other in later:
        litter = [torch.full((2**size,), torch.nan, device="cuda") for size in range(7, 20)]
        del litter
        for target, source in zip(writable(p), writable(other), strict=True):
            target.copy_(source)
        y.fill_(torch.nan)
        graph.replay()
        other.expected.check(y, str(p))


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize("name", EACH_OPERAND)
def test_operands_written_by_the_previous_kernel(name, m):
    """In a graph nothing comes between launches, so a kernel that reads too early sees old data."""
    versions = [EACH_OPERAND[name]("cuda", m, 1408, 1024, True) for _ in range(3)]
    *sources, targets = map(writable, versions)

    def alternate():
        outputs = []
        for step in range(2 * len(targets)):
            writes, turn = list(zip(targets, sources[step % 2], strict=True)), step % len(targets)
            for target, source in writes[turn:] + writes[:turn]:  # Each is last in turn.
                torch.mul(source, 1, out=target)  # A kernel, where copy_ would be a memcpy.
            outputs.append(versions[-1].multiply())
        return outputs

    graph, outputs = capture(alternate)
    graph.replay()
    for step, y in enumerate(outputs):
        versions[step % 2].expected.check(y, f"step {step}: {versions[-1]}")


@pytest.mark.sanitize
@pytest.mark.parametrize(("order", "key"), [("full", "perm"), ("shard", "g_idx")])
@pytest.mark.parametrize("m", [3, 130])
def test_an_index_out_of_range_gives_nan(order, key, m):
    x, q = marlin_operands("cuda", m, 72, 576, True, "w4a16-g64-zp", BFLOAT, order)
    p = marlin_problem(x, q, exact=True, order=order).changed(torch.clone)
    count = x.shape[1] if key == "perm" else q.scales.shape[1]
    for name in [None, *sample_of(0)(p.configurations())]:
        for bad in (-1, count, -(2**31), 2**31 - 1):
            p.call[key][300] = bad
            assert p.run(name)[0].isnan().all(), (name, bad)


@pytest.mark.parametrize("name", ["qqq", "s8s4", "s4s4"])
def test_integer_sums_at_the_largest_k(name):
    """Each product is the largest there is, so that a sum of 32 bits has no room to spare."""
    p = (MAIN | OTHER)[name]("cuda", 3, 64, 65536, True)
    for key, tensor in tensors_of(p.call).items():
        if tensor.is_floating_point():
            tensor.fill_(0 if key == "bias" else 2.0**-10)
        elif tensor.numel():
            is_int8 = key in ("a", "input") and name != "s4s4"
            tensor.view(torch.uint8).fill_(0x80 if is_int8 else 0x88)
    product = {"qqq": 128 * 128, "s8s4": 128 * 8, "s4s4": 8 * 8}[name]
    p.expected = Expected(torch.full_like(p.expected.value, product * 65536 * 2.0**-20), 0.0)
    check_forced(forced([p], sample_of(0)))


def test_an_unknown_configuration_is_refused():
    with pytest.raises(ValueError, match="no-such-kernel"):
        qqq("cuda", 1, 64, 128, True).check("no-such-kernel")


@pytest.mark.sanitize
@pytest.mark.parametrize("name", MAIN)
def test_each_gemm_in_each_loop(name):
    # In allocations of their own, whose ends a sanitizer can see.
    shapes = [(3, 72, 1002), (131, 136, 288)]
    problems = [MAIN[name]("cuda", *shape, True).changed(torch.clone) for shape in shapes]
    check_forced(forced(problems, lambda names: [names[0], names[len(names) // 2], names[-1]]))
