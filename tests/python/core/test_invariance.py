"""With the switch on, a row's bits depend on nothing else in its batch."""

from dataclasses import replace

import pytest
import torch

import needlefish as nf
from expert_problems import grouped_problem, random_experts
from operands import DECODERS, ROADS
from problems import problem

pytestmark = pytest.mark.usefixtures("_batch_invariant")

BATCHES = [1, 7, 20, 64, 130, 300, 1000]
SPARSE = ["w4a16-g128-2of4", "w8a8-2of4", "wfp8afp8-2of4", "wfp8afp8-a2of4-relu2"]
EXPERT_SCHEMES = ["w4a16-g32", "mxfp4", "w4a8-g128", "wfp8afp8-b128x128-ag128"]


@pytest.mark.parametrize("scheme", [*DECODERS, *ROADS, "w4a16-g32-2of4", "wfp8afp8-a2of4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_has_the_same_bits_in_any_batch(scheme, dtype):
    p = problem("cpu", dtype, 250, 290, 648, scheme, activation="silu")
    p.x[[5, 6, 12]] *= 2.0**-120  # Rows like these need other kernels.
    y = p.linear()
    p.expected[13:].check(y[13:])
    for first, count in [(0, 1), (249, 1), (5, 2), (3, 4), (11, 8), (100, 13), (1, 64)]:
        rows = slice(first, first + count)
        assert torch.equal(nf.linear(p.x[rows], p.weight, p.bias, "silu"), y[rows]), rows


def test_the_switch_reaches_code_that_is_compiled_already():
    p = problem("cpu", torch.float32, 20, 64, 512)
    compiled = torch.compile(nf.linear, fullgraph=True, backend="aot_eager")
    expected = nf.linear(p.x, p.weight)[:1]
    for mode in (False, True):
        nf.set_batch_invariant(mode)
        assert nf.is_batch_invariant() is mode
        assert torch.equal(compiled(p.x[:1], p.weight), expected) is mode


def check_batches(multiply, total, counts):
    """`multiply(rows)` gives those rows of y. Each batch puts them at other places in a tile."""
    y = multiply(slice(0, total))
    batches = [slice(first, first + m) for m in counts for first in (0, (total - m) * 5 // 7)]
    assert not [rows for rows in batches if not torch.equal(multiply(rows), y[rows])]
    return y


def check_on_gpu(p, counts):
    def multiply(rows):
        return nf.linear(p.x[rows], p.weight, p.bias, p.activation, fast_accum=p.fast_accum)

    y = check_batches(multiply, len(p.x), counts)
    may_fold = any("-fold" in name for name in p.configurations())
    replace(p, x=p.x[-300:]).answer(may_fold).check(y[-300:], str(p))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [*DECODERS, *ROADS, *SPARSE, "w4a16-g32"])
def test_each_scheme_on_a_gpu(scheme):
    check_on_gpu(problem("cuda", torch.bfloat16, 2100, 1408, 2304, scheme), BATCHES)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"scale_type": torch.float32},  # Some kernels would scale sums, and others weights.
        {"scheme": "w4a16"},
        {"activation": "swiglu"},
        {"group_index": torch.arange(2304, dtype=torch.int32) % 18},
        {"scheme": "w4afp8-g128", "fast_accum": True},
        {"scheme": "wfp8afp8", "fast_accum": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option_on_a_gpu(options):
    check_on_gpu(problem("cuda", torch.float16, 1100, 330, 2304, **options), BATCHES[::2])


@pytest.mark.gpu
def test_blocks_of_scales_beside_a_ragged_one_on_a_gpu():
    """The last strip has several scales, and at some M it shares a tile with one that has one."""
    p = problem("cuda", torch.float16, 2100, 7184, 2304, "wfp8afp8-b128x128-ag128")
    check_on_gpu(p, BATCHES)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
def test_the_layers_of_a_llama_on_a_gpu(n, k):
    counts = [1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 300, 512, 1024]
    check_on_gpu(problem("cuda", torch.bfloat16, 4096, n, k), counts)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", EXPERT_SCHEMES)
def test_experts_on_a_gpu(scheme):
    counts = [700, 0, 3, 1200, 90, 1, 40]
    experts = random_experts(scheme, len(counts), 328, 2304, torch.bfloat16)
    p = grouped_problem("cuda", torch.bfloat16, experts, counts)

    def multiply(rows):
        offsets = p.offsets.clamp(rows.start, rows.stop) - rows.start
        return nf.grouped_linear(p.x[rows], p.weight, offsets, p.bias)

    p.expected.check(check_batches(multiply, len(p.x), BATCHES))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", EXPERT_SCHEMES)
def test_a_block_on_a_gpu(scheme):
    shapes = [(768, 1024), (1024, 384)]
    layers = [nf.pack(random_experts(scheme, 16, n, k, torch.bfloat16), "cuda") for n, k in shapes]
    x = torch.randn(1100, 1024, dtype=torch.bfloat16, device="cuda")
    weights, indices = torch.rand(1100, 16, device="cuda").topk(4)
    block = nf.Experts(*layers)
    y = check_batches(lambda r: block(x[r], indices[r], weights[r]), len(x), BATCHES[::2])
    assert y.any(1).all()


@pytest.mark.gpu
def test_unquantised_weights_on_a_gpu_are_refused():
    x = torch.ones(8, 32, dtype=torch.float16, device="cuda")
    with pytest.raises(ValueError, match="batch invariance on a GPU needs a quantised weight"):
        nf.linear(x, nf.pack(nf.quantize(x, "w16a16"), "cuda"))
