"""Tables, minimums and two levels of scales, which GGUF, bitsandbytes and MLX files need."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import needlefish as nf
from forcing import check_all
from needlefish._core.quantized_weight import from_operands
from needlefish._core.requantize import with_change
from operands import FILE_SCHEMES, random_weight
from problems import both_kinds
from reference import code_values, column_groups, exact_weight, group_zero_points

ops = torch.ops.needlefish
each_scheme = pytest.mark.parametrize("scheme", FILE_SCHEMES)
each_family = pytest.mark.parametrize("family", ["cpu", "cuda"])
FLOAT_TYPES = [torch.float32, torch.float16, torch.bfloat16]
GGUF_BITS = {
    "w2a16-g16-min-k4": 2.625,
    "w3a16-g16-k8": 3.4375,
    "w4a16-g32-min": 5,
    "w4a16-g32-min-k8": 4.5,
    "w5a16-g32": 5.5,
    "w5a16-g32-min-k8": 5.5,
    "w6a16-g16-k8": 6.5625,
    "wiq4a16-g32": 4.5,
    "wiq4a16-g32-k8": 4.25,
}


def packed_bits(q, family):
    return 8 * ops._pack(*q._operands(), family)[0].nbytes / q.codes.numel()


@each_scheme
@pytest.mark.parametrize("activations", ["a16", "a8"])
def test_linear(device, dtype, scheme, activations):
    scale_type = FLOAT_TYPES[FILE_SCHEMES.index(scheme) % 3]
    scheme = ("wnf4a16-g64" if scheme == "nf4" else scheme).replace("a16", activations)
    check_all(
        [p for m in (1, 40) for p in both_kinds(device, dtype, m, 72, 768, scheme, scale_type)]
    )


@each_scheme
def test_dequantize_rounds_once(scheme):
    q = random_weight(scheme, 9, 512, torch.float16)
    assert torch.equal(q.dequantize(torch.float64), exact_weight(q))
    assert torch.equal(q.dequantize(), exact_weight(q).float())


@each_scheme
def test_embedding(device, scheme):
    q = random_weight(scheme, 70, 512, torch.float16)
    rows = functional.embedding(torch.arange(70, device=device), nf.pack(q, device, torch.float32))
    assert torch.equal(rows.cpu(), q.dequantize())


@each_scheme
@pytest.mark.parametrize("weight_type", FLOAT_TYPES, ids=str)
def test_quantize_takes_the_nearest_code_of_a_grid_that_covers_the_group(scheme, weight_type):
    weight = (torch.randn(12, 512) * torch.logspace(-2, 2, 12)[:, None]).to(weight_type)
    weight[3], weight[4], weight[5, :128] = weight[3].abs(), -weight[4].abs(), 0
    q = nf.quantize(weight, scheme)
    groups, values = column_groups(q), code_values(scheme)
    scales = q.scales.double()[:, groups, None]
    grids = (values - group_zero_points(q)[:, groups, None]) * scales
    if "-min" in scheme:
        grids += q.zero_points[:, groups, None]
    errors, slack = (exact_weight(q) - weight).abs(), 2.0**-20 * grids.abs().amax(-1)
    assert (errors <= (grids - weight[..., None]).abs().amin(-1) + slack).all()
    assert (errors <= values.sort().values.diff().max() / 2 * scales[..., 0].abs() + slack).all()
    # The grids are tight. Two levels round a scale up to a multiplier, and a minimum down.
    spans, largest = grids.amax(-1) - grids.amin(-1), weight.double().abs().amax(1, keepdim=True)
    assert (spans <= (2.3 if "-k" in scheme else 2.02) * largest).all()
    assert not errors[5, :128].any()


@each_scheme
@each_family
def test_packing_loses_nothing(scheme, family):
    q = random_weight(scheme, 67, 512, torch.bfloat16)
    q.scales[0, :16], q.scales[1] = 0, 2.0**-24 * torch.randint(4, q.scales[1].shape)
    q.scales[2] = 65504 * torch.randint(2, q.scales[2].shape)
    assert from_operands(ops._unpack(*ops._pack(*q._operands(), family))) == q


@each_family
@pytest.mark.parametrize("multipliers", [[-128, 127], [63, 63], [1, 0], [-3, 111], [97, -97]])
@pytest.mark.parametrize("factor", [2.0**-24, -1023 * 2.0**-24, 2047 * 2.0**-14, 65504])
def test_any_superblock_is_factored(family, multipliers, factor):
    q = random_weight("w4a16-g32-k8", 1, 256, torch.float32)
    q = replace(q, scales=factor * torch.tensor([multipliers * 4], dtype=torch.float32) + 0)
    assert from_operands(ops._unpack(*ops._pack(*q._operands(), family))) == q


@each_family
def test_sizes(family):
    for scheme, bits in GGUF_BITS.items():
        assert packed_bits(random_weight(scheme, 256, 4096, torch.float16), family) <= 1.1 * bits
    for bits in (2, 3, 5, 6):
        for scheme in (f"w{bits}a16-g128", f"w{bits}a8-g128"):
            q = random_weight(scheme, 256, 4096, torch.float16)
            assert packed_bits(q, family) <= 1.05 * (bits + 16 / 128)


@each_scheme
def test_a_state_dict_holds_it(scheme):
    saved, loaded = (nf.Linear(nf.pack(random_weight(scheme, 5, 256, torch.float16))) for _ in "ab")
    loaded.load_state_dict(saved.state_dict())
    assert loaded.weight.unpack() == saved.weight.unpack()


@pytest.mark.parametrize(
    ("columns", "scheme"),
    [
        (slice(256, 512), "w4a16-g32-min-k8"),
        (slice(0, 128), "w4a16-g32-min"),
        (slice(40, 296), "w4a16-g32-min"),
    ],
)
def test_a_cut_inside_a_superblock_keeps_the_values_in_one_level(columns, scheme):
    q = random_weight("w4a16-g32-min-k8", 5, 768, torch.float32)
    assert q[:, columns].scheme == scheme
    assert torch.equal(q[:, columns].dequantize(), q.dequantize()[:, columns])


@pytest.mark.parametrize("scheme", [*FILE_SCHEMES, "wbfp4a16-g64-2of4", "wnf4a16-g64-2of4"])
def test_a_small_change_is_kept_on_average(scheme):
    q = nf.quantize(torch.randn(64, 512), scheme)
    change = 0.004 * torch.randn(q.shape) * (q.dequantize() != 0)
    changed = with_change(q, change)
    assert torch.equal(changed.scales, q.scales)
    kept = ((changed.dequantize() - q.dequantize()) * change).sum() / change.square().sum()
    assert 0.6 < kept < 1.2  # Codes at the ends of a grid can move only one way.


def test_nf4_is_a_name():
    q = nf.quantize(torch.randn(2, 64), "wnf4a16-g64")
    assert q.scheme == "nf4"
    assert replace(q, scheme="wnf4a16-g64") == q


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ("w4a16-g32-k4", "must be -k8 or -min-k4"),
        ("w4a16-g32-k6", "must be -k8 or -min-k4"),
        ("w4a16-g64-k8", "need -g16 or -g32"),
        ("w8a16-g32-k8", "under 8 bits"),
        ("w4a16-g32-zp-k8", "with no -zp"),
        ("w4a16-g32-min-2of4", "minimums lack"),
        ("wiq4a16-g32-2of4", "wiq4 lacks"),
        ("wnf4a16-g32-min", "zero points need integer weights"),
    ],
)
def test_schemes_that_do_not_exist(scheme, message):
    with pytest.raises(ValueError, match=message):
        nf.quantize(torch.randn(2, 256), scheme)


def test_weights_that_do_not_fit_their_scheme():
    with pytest.raises(ValueError, match="K to be a multiple of 256, got 576"):
        nf.quantize(torch.randn(2, 576), "w6a16-g16-k8")
    with pytest.raises(ValueError, match="must be small multiples of a float16"):
        nf.quantize(1e10 * torch.randn(2, 256), "w6a16-g16-k8")
    q = random_weight("w4a16-g32-min-k8", 2, 512, torch.float32)
    for changes, message in [
        ({"scales": torch.rand(2, 16)}, "each 8 scales must be multiples of one float16"),
        ({"zero_points": torch.rand(2, 16)}, "each 8 zero_points must be multiples"),
        ({"scales": q.scales.half()}, "must be float32"),
        ({"zero_points": None}, "needs zero_points"),
        ({"channel_scales": torch.ones(2)}, "exclude channel_scales"),
        ({"group_index": column_groups(q).int()}, "exclude a group_index"),
    ]:
        with pytest.raises(ValueError, match=message):
            replace(q, **changes)
