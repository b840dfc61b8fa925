"""Folding group scales into int8 must not make a result depend on M by more than rounding."""

from dataclasses import replace

import pytest
import torch

import needlefish as nf
from forcing import check_forced, each_kind, forced, precompile
from problems import Problem, ops
from reference import exact_tokens, exact_weight, quantize_tokens

N, K = 320, 1024
BATCHES = [1, 8, 16, 33, 64, 65, 128, 192, 300, 1024, 4096]
SCHEMES = ["w4a8-g128", "w4a8-g32"]

pytestmark = pytest.mark.usefixtures("_one_thread")


def with_outliers(device, scheme, size, m, rows=slice(None)):
    """One column of the weight is `size` times the rest, and the inputs of its group are small."""
    dense, x = torch.randn(N, K) * 0.02, torch.randn(m, K)
    dense[rows, 5] *= size
    x[:, :128] /= size
    dense, x = dense.bfloat16(), x.to(device, torch.bfloat16)
    return Problem(x, nf.quantize(dense, scheme)), dense


@pytest.mark.parametrize("size", [1, 30, 100, 1000])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_large_column_costs_under_half_of_the_schemes_own_error(device, scheme, size):
    whole, dense = with_outliers(device, scheme, size, BATCHES[-1])
    tokens = exact_tokens(quantize_tokens(whole.x, whole.q), scheme, "cpu")
    exact = tokens @ exact_weight(whole.q).T
    own_error = exact - whole.x.cpu().double() @ dense.double().T
    problems = [replace(whole, x=whole.x[:m]) for m in BATCHES]
    precompile((p, p.chosen_configuration()) for p in problems if p.x.is_cuda)
    for m, p in zip(BATCHES, problems, strict=True):
        assert (p.linear().cpu() - exact[:m]).norm() < own_error[:m].norm() / 2, f"M = {m}"


def folding(names):
    return each_kind(name for name in names if name.endswith("-fold"))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [*SCHEMES, "w4a8-g16", "w4a8-g128-zp", "w4a8-g64-2of4"])
def test_strips_that_fold_share_a_tile_with_strips_that_do_not(scheme):
    p, _ = with_outliers("cuda", scheme, 100, 300, rows=[70, 319])
    check_forced(forced([p], folding))


@pytest.mark.gpu
def test_fast_accum_folds_whatever_the_scales():
    p, _ = with_outliers("cuda", "w4a8-g128", 1000, 300)
    fast = replace(p, fast_accum=True)
    name = folding(fast.configurations())[-1]
    fast.check(name)
    with pytest.raises(AssertionError, match="wrong"):
        p.answer(folds=True).check(fast.run(name)[0])


@pytest.mark.parametrize(("scheme", "share"), [("w4a8-g128", 0.6), ("w4a16-g128", 0)])
def test_an_outlier_keeps_only_its_own_strip_from_folding(scheme, share):
    p, _ = with_outliers("cpu", scheme, 1000, 1, rows=[70, 319])
    assert ops._folding_share(*ops._pack(*p.q._operands(), "cuda")) == share
