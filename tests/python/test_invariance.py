"""With the switch on, a row's bits depend on nothing else in its batch."""

import pytest
import torch

import needlefish as nf
from problems import DECODERS, ROADS, problem

pytestmark = pytest.mark.usefixtures("_batch_invariant")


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


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w16a16"])
def test_a_gpu_says_that_it_cannot(scheme):
    x = torch.ones(8, 32, dtype=torch.float16, device="cuda")
    with pytest.raises(ValueError, match="batch invariance needs the CPU"):
        nf.linear(x, nf.pack(nf.quantize(x, scheme), "cuda"))
