"""Rounding one weight against its curvatures."""

import pytest
import torch

import needlefish as nf
from needlefish._calibration import rounding, tiles
from needlefish._calibration.factors import cholesky
from needlefish._calibration.grids import levels_of, propose_grids
from needlefish._calibration.moments import damped_rows
from needlefish._calibration.pruning import Pruning, round_pruned
from needlefish._calibration.rounding import Problem, round_weights
from needlefish._core.library import ops
from needlefish._core.scheme import Scheme

pytestmark = pytest.mark.usefixtures("_one_thread")

SCHEMES = [
    *("w2a16-g16-zp", "w3a16-g32-fzp", "w4a16-g32-zp", "w4a16-g64", "w4a8-g24", "w4a16-g136"),
    *("w4a16", "w8a8-t", "w4a16-b16x32-zp", "wfp8a16", "wfp8afp8-b128x128", "nvfp4", "mxfp4"),
    *("w4a16-g32-zp-2of4", "wfp8a16-2of4", "wnf4a16-g32-2of4", "w5a16-g32", "w6a16-g16-zp"),
    *("nf4", "wiq4a16-g32", "wbfp4a16-g64", "w4a16-g32-min", "w3a16-min", "w4a16-b16x32-min"),
]


def curvature(size):
    """Its columns are correlated, and uneven."""
    x = torch.randn(4 * size, size) + 2 * torch.randn(4 * size, 6) @ torch.randn(6, size)
    x *= torch.rand(size) + 0.2
    return x.T @ x / len(x)


def random_problem(n=44, k=160, device="cpu"):
    return Problem(*(t.to(device) for t in (torch.randn(n, k), curvature(k), curvature(n))))


def loss(problem, weight):
    error = weight.to(problem.weight.device) - problem.weight
    return float((problem.rows @ error @ problem.columns * error).sum())


def solve(problems, scheme):
    if not Scheme.parse(scheme).prunes_weights:
        return round_weights(problems, [nf.quantize(each.weight, scheme) for each in problems])
    prunings = list(map(Pruning, problems))
    nearest = [nf.quantize(each.sparse_problem().weight, scheme) for each in prunings]
    return round_pruned(prunings, nearest)


def pruned(problem):
    return Pruning(problem).sparse_problem()


@pytest.fixture(params=["cpp", "batches", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    """A device. With "batches", the CPU runs the code that a GPU does."""
    if request.param == "batches":
        monkeypatch.setattr(rounding, "round_tiles", tiles.round_in_batches)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_loses_far_less_than_rounding_to_nearest(scheme, where):
    problem = random_problem(device=where)
    (result,), nearest = solve([problem], scheme), nf.quantize(problem.weight, scheme)
    assert (result.scheme, result.scales.dtype) == (scheme, nearest.scales.dtype)
    assert result.group_index is None
    assert loss(problem, result.dequantize()) < 0.1 * loss(problem, nearest.dequantize())


def test_feedback_between_rows_helps():
    problem = random_problem()
    (both,), (columns,) = (
        solve([p], "w4a16-g32") for p in (problem, Problem(problem.weight, problem.columns, None))
    )
    assert loss(problem, both.dequantize()) < 0.6 * loss(problem, columns.dequantize())


def test_errors_are_not_heaped_on_rows_that_calibration_hardly_used():
    gradients = torch.randn(4096, 64)
    gradients[:, :8] = gradients[:, 8:].view(-1, 8, 7).sum(2) / 50
    rows = damped_rows(gradients.T @ gradients / 4096, 4096)
    problem = Problem(torch.randn(64, 160), torch.eye(160), rows)
    errors = (solve([problem], "w4a16-g32")[0].dequantize() - problem.weight).square()
    assert errors[:8].mean() < 1.3 * errors[8:].mean()


@pytest.mark.parametrize("scheme", ["w4a16-g32-zp", "nvfp4", "w8a16-b16x32", "w4a16-2of4"])
def test_the_weights_of_a_batch_do_not_mix(scheme, where):
    problems = [random_problem(device=where), random_problem(device=where)]
    problems[1].weight.mul_(100)
    for problem, together in zip(problems, solve(problems, scheme), strict=True):
        alone = loss(problem, solve([problem], scheme)[0].dequantize())
        assert loss(problem, together.dequantize()) == pytest.approx(alone, rel=0.3)


@pytest.mark.parametrize("scheme", ["w8a16-t", "wfp8a16-b16x32"])
def test_rows_still_share_their_scales(scheme):
    problem = random_problem()
    (result,) = solve([problem], scheme)
    assert torch.equal(result.scales, nf.quantize(problem.weight, scheme).scales)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ["w4a16-g32-min", "w4a16-b4x32-min"])
def test_a_grid_with_a_minimum_need_not_reach_zero(scheme, dtype):
    weight = (torch.rand(8, 64) + 5).to(dtype)
    weight[:4, :32] = -3  # These groups have no width.
    problem = Problem(weight.float(), torch.eye(64), torch.eye(8))
    nearest = nf.quantize(weight, scheme)
    (result,) = round_weights([problem], [nearest])
    assert loss(problem, result.dequantize(torch.float32)) <= 1.001 * loss(
        problem, nearest.dequantize(torch.float32)
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_of_zeros_stays_zero(scheme):
    (result,) = solve([Problem(torch.zeros(5, 160), torch.eye(160), torch.eye(5))], scheme)
    assert result.dequantize().abs().max() < 1e-30


@pytest.mark.parametrize("scheme", ["w3a16-g32-zp", "w4a16-g32", "wfp8a16", "nvfp4", "wiq4a16"])
@pytest.mark.parametrize("has_feedback", [False, True])
def test_tiles_are_rounded_as_defined(scheme, has_feedback, where, monkeypatch):
    monkeypatch.setattr(tiles, "_MOST_TRIED_WEIGHTS", 3000)
    scheme, targets = Scheme.parse(scheme), torch.randn(2, 5, 12)
    keep, pivots = torch.rand(2, 5, 12) < 0.8, torch.rand(2, 12) + 0.1
    feedback = torch.randn(2, 12, 12) * 0.3 * has_feedback
    grids = propose_grids(targets, scheme, scheme.scale_type or torch.bfloat16, torch.ones(()))
    steps, zero_points = grids.steps[..., 3:], grids.zero_points[..., 3:]  # An odd number of them.

    levels = levels_of(scheme, targets.device).values
    errors, values = torch.zeros(2, *steps.shape, 12, dtype=torch.float64)
    losses = torch.zeros(steps.shape, dtype=torch.float64)
    for j in reversed(range(12)):
        wanted = targets[:, :, None, j] + (errors * feedback[:, None, None, j]).sum(-1)
        nearest = levels[((wanted / steps + zero_points)[..., None] - levels).abs().argmin(-1)]
        values[..., j] = nearest.where(keep[:, :, None, j], zero_points)
        weight = (values[..., j] - zero_points) * steps
        errors[..., j] = targets[:, :, None, j] - weight
        losses += pivots[:, None, None, j] * (wanted - weight) ** 2

    parts = targets, keep, pivots, feedback if has_feedback else None, steps, zero_points
    given = tiles.Tiles(*(None if part is None else part.to(where) for part in parts))
    found, choices = (each.cpu() for each in rounding.round_tiles(scheme, given))
    torch.testing.assert_close(
        losses.gather(2, choices[..., None])[..., 0], losses.amin(2), rtol=1e-4, atol=0
    )
    assert torch.equal(found.double(), values.take_along_dim(choices[..., None, None], 2)[:, :, 0])


def test_tiles_of_the_wrong_size_are_refused():
    grids = torch.ones(2, 3, 5)
    with pytest.raises(ValueError, match="pivots must have 8 elements, got 6"):
        ops._round_tiles("w4a16", torch.ones(2, 3, 4), None, torch.ones(2, 3), None, grids, grids)


def test_pruning_chooses_a_better_mask_than_magnitudes_do():
    problem = random_problem()
    by_magnitude = nf.quantize(problem.weight, "w8a16-2of4").dequantize() != 0
    refitted = pruned(Problem(problem.weight, problem.columns, problem.rows, by_magnitude))
    assert torch.equal(refitted.keep, by_magnitude)
    assert loss(problem, pruned(problem).weight) < 0.9 * loss(problem, refitted.weight)


def test_a_later_stage_leaves_rounded_columns_alone_and_may_change_the_mask_of_others():
    problem, is_rounded = random_problem(), torch.arange(160) % 8 < 3  # This splits some quads.
    state = Pruning(problem)
    before = state.sparse_problem()
    errors = (before.weight - before.weight.round()) * is_rounded
    state.make_up_for(errors, is_rounded)
    after = state.sparse_problem()
    torch.testing.assert_close(after.weight[:, is_rounded], before.weight.round()[:, is_rounded])
    assert torch.equal(after.keep[:, is_rounded], before.keep[:, is_rounded])
    assert not torch.equal(after.keep, before.keep)
    assert (after.keep.view(-1, 4).sum(1) == 2).all()
    assert loss(problem, after.weight) < loss(problem, before.weight - errors)


@pytest.mark.parametrize(("pruned_weight", "gain"), [(0.1, 1.01), (0.5, 1.05)])
def test_pruning_keeps_each_outputs_covariance_up_to_a_limit(pruned_weight, gain):
    weight = torch.tensor([1, pruned_weight]).repeat(8, 80)
    sparse = pruned(Problem(weight, torch.eye(160), None)).weight
    torch.testing.assert_close(sparse, gain * (weight == 1), rtol=1e-4, atol=0)


def test_a_weight_that_is_already_sparse_keeps_its_zeros():
    problem = random_problem()
    problem.weight.mul_(torch.tensor([False, True, True, False]).repeat(40))
    (result,) = solve([problem], "w8a16-2of4")
    assert not result.dequantize()[problem.weight == 0].any()


@pytest.mark.parametrize(
    "matrix", [torch.ones(4, 4), torch.zeros(4, 4), -torch.eye(4), torch.full((4, 4), torch.nan)]
)
def test_any_matrix_gets_a_factor(matrix, device):
    factor = cholesky(matrix.to(device))
    assert factor.isfinite().all()
    assert (factor.diagonal() > 0).all()
