"""quantize, QuantizedWeight, pack and unpack."""

import math
from dataclasses import replace

import pytest
import torch

import needlefish as nf
from needlefish._core.quantized_weight import from_operands
from operands import DECODERS, SCHEMES, random_weight
from problems import ops
from reference import (
    code_values,
    column_groups,
    element,
    exact_weight,
    group_scales,
    group_zero_points,
    is_integer,
    sharing_rows,
)

FLOAT_TYPES = [torch.float32, torch.float16, torch.bfloat16]
CHANNEL_SCALES = ["none", "multiply", "divide"]


def largest_sharing_a_scale(weight, q):
    """[N, G]: the largest magnitude among the weights that share each scale."""
    rows = torch.arange(len(weight)) // sharing_rows(q.scheme, len(weight))
    blocks = rows[:, None] * q.scales.shape[1] + column_groups(q)
    largest = torch.zeros(q.scales.numel(), dtype=torch.float64)
    largest.scatter_reduce_(0, blocks.flatten(), weight.double().abs().flatten(), "amax")
    return largest.view(q.scales.shape)[rows]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantize_takes_the_nearest_code_of_a_tight_grid(scheme):
    values = code_values(scheme)
    values = values[values.isfinite()].unique()
    last_gap = values[-1] - values[-2]
    for weight_type in FLOAT_TYPES:
        weight = (torch.randn(33, 300) * torch.logspace(-1, 2, 33)[:, None]).to(weight_type)
        weight[3] = weight[3].abs()
        q = nf.quantize(weight, scheme)
        assert (q.scheme, q.shape) == (scheme, weight.shape)
        assert q.scales.element_size() == (1 if element(scheme) == "fp4" else 2)
        groups, scales = column_groups(q), group_scales(q)
        wanted = weight / scales[:, groups] + group_zero_points(q)[:, groups]
        missed = (code_values(scheme)[q.codes.int()] - wanted).abs()
        slack = 2.0**-22 * values[-1]  # The quotient is a float32.
        assert (missed <= (values - wanted[..., None]).abs().amin(-1) + slack).all()
        assert (missed <= last_gap / 2 + slack).all()

        # The least value that a group's largest magnitude may have, in units of its scale.
        reach = values[-1] / 2 if is_integer(scheme) else values[-1]
        reach = {"nvfp4": 6 * 16 / 17, "mxfp4": 3.5}.get(scheme, reach / (1 + 2.0**-7))
        assert (scales.abs() * reach <= largest_sharing_a_scale(weight, q)).all()
        first_sharer = torch.arange(33) - torch.arange(33) % sharing_rows(scheme, 33)
        assert torch.equal(scales, scales[first_sharer])


def test_nvfp4_has_one_divisor_that_fills_the_range_of_its_scales():
    weight = torch.randn(8, 64)
    weight[5, 20] = -10.5
    q = nf.quantize(weight, "nvfp4")
    assert (q.channel_scales.tolist(), q.channel_scales_divide) == ([448 * 6 / 10.5] * 8, True)
    assert (q.scales.dtype, q.scales[5, 1].item()) == (torch.float8_e4m3fn, 448)
    assert nf.pack(q).dtype == torch.bfloat16


@pytest.mark.parametrize("scheme", DECODERS)
def test_quantize_takes_any_device_and_strides(device, scheme):
    weight = torch.randn(300, 17)
    expected = nf.quantize(weight.T.contiguous(), scheme)
    q = nf.quantize(torch.nn.Parameter(weight.to(device)).T, scheme)
    assert q == expected
    assert q.codes.device.type == "cpu"


def test_the_default_device_does_not_move_host_tensors():
    weight = torch.randn(8, 64)
    with torch.device("meta"):
        state = nf.Linear(nf.pack(nf.quantize(weight, "w4a16-g32-zp"))).state_dict()
    assert {tensor.device.type for tensor in state.values()} == {"cpu"}


@pytest.mark.parametrize("scale_type", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, torch.float64], ids=str)
def test_dequantize_gives_the_nearest_value(scale_type, dtype):
    index = torch.randint(9, (300,), dtype=torch.int32)
    for q in (
        random_weight("w4a16", 64, 300, scale_type),
        random_weight("w4a16-g24", 64, 300, scale_type),
        *(
            random_weight(s, 64, 300, scale_type, channel_scales=use)
            for s in DECODERS
            for use in CHANNEL_SCALES
        ),
        random_weight("w4a16-g32-zp", 64, 300, scale_type, group_index=index, groups=12),
    ):
        w, exact = q.dequantize(dtype), exact_weight(q)
        assert w.dtype == dtype
        for direction in (-math.inf, math.inf):
            neighbour = torch.nextafter(w, torch.full_like(w, direction))
            assert ((w.double() - exact).abs() <= (neighbour.double() - exact).abs()).all()


@pytest.mark.parametrize("scheme", ["w4a16-g32-zp-2of4", "w8a8-zp-2of4", "w2a16-g16-zp-2of4"])
def test_float64_keeps_the_zero_points_that_mark_pruned_weights(scheme):
    q = nf.quantize(torch.randn(4, 32), scheme)
    assert torch.equal(q.dequantize(torch.float64), exact_weight(q))


def test_dequantize_does_not_round_through_float32():
    # Three times this is just above halfway between two bfloat16s; in float32 it is halfway.
    halfway = 3 + 2.0**-7 + 2.0**-5
    scale = torch.tensor([[halfway / 3]], dtype=torch.float64).float()
    assert 3 * scale.double() > halfway == 3 * scale
    q = nf.QuantizedWeight("w4a16", torch.tensor([[11]], dtype=torch.uint8), scale)
    assert q.dequantize(torch.bfloat16).item() == halfway + 2.0**-7


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("option", "dtype"), [("-zp", torch.uint8), ("-fzp", torch.bfloat16)])
def test_zero_points_default_to_the_middle_code(bits, option, dtype):
    q = random_weight(f"w{bits}a16-g32", 4, 64, torch.bfloat16)
    with_default = nf.QuantizedWeight(q.scheme + option, q.codes, q.scales)
    assert with_default.zero_points.dtype == dtype
    assert with_default.zero_points.tolist() == [[2 ** (bits - 1)] * 2] * 4
    assert torch.equal(with_default.dequantize(), q.dequantize())


def test_equality_compares_bits():
    q = replace(random_weight("w4a16-g32", 4, 64, torch.float16), scales=torch.zeros(4, 2))
    assert q == replace(q, codes=q.codes.clone())
    assert q != replace(q, scales=-q.scales)
    assert q != replace(q, scales=q.scales.half())
    assert q != replace(q, codes=q.codes ^ 1)
    scaled = replace(q, channel_scales=torch.ones(4))
    assert q != scaled != replace(scaled, channel_scales_divide=True)
    assert q != replace(q, group_index=column_groups(q).int())


def awkward_weights(scale_type):
    info = torch.finfo(scale_type)
    index = torch.randint(9, (300,), dtype=torch.int32)
    weights = [
        random_weight(scheme, 67, 300, scale_type, channel_scales=CHANNEL_SCALES[i // 4 % 3])
        for i, scheme in enumerate([*SCHEMES, "w4a16-g16", "w4a16-g256-zp"])
    ]
    weights += [
        random_weight(scheme, 67, 300, scale_type, group_index=index, groups=12)
        for scheme in ["w4a16-g32-zp", *DECODERS]
    ]
    for q in weights:
        if element(q.scheme) == "fp4":
            q.scales.view(torch.uint8)[:4, 0] = torch.tensor([0, 0x80, 1, 0xE0], dtype=torch.uint8)
        else:
            special = [0.0, -0.0, info.smallest_normal * info.eps, -60000.0]
            q.scales[:4, 0] = torch.tensor(special, dtype=torch.float64)
    return weights


@pytest.mark.parametrize("scale_type", FLOAT_TYPES, ids=str)
def test_unpack_gives_back_every_bit(device, scale_type):
    for q in awkward_weights(scale_type):
        packed = nf.pack(q, device)
        assert (packed.scheme, packed.shape, packed.device.type) == (q.scheme, q.shape, device)
        assert packed.unpack() == q


@pytest.mark.parametrize("scale_type", FLOAT_TYPES, ids=str)
def test_the_gpu_layout_loses_nothing_and_needs_no_gpu(scale_type):
    for q in awkward_weights(scale_type):
        assert from_operands(ops._unpack(*ops._pack(*q._operands(), "cuda"))) == q


@pytest.mark.parametrize("family", ["cpu", "cuda"])
@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-g128-zp", "w4a16-g32-zp", "wfp8a16", *DECODERS])
@pytest.mark.parametrize("k", [4096, 14336])
def test_packing_adds_at_most_three_percent(family, scheme, k):
    q = random_weight(scheme, 256, k, torch.bfloat16)
    stored = nf.Linear(nf.pack(q)).state_dict()
    del stored["weight.format"]
    packed, _ = ops._pack(*q._operands(), family)
    assert 1 <= packed.nbytes / sum(tensor.nbytes for tensor in stored.values()) <= 1.03


def test_nbytes_is_the_packed_size(device):
    packed = nf.pack(random_weight("w4a16-g128", 256, 1024, torch.float16), device)
    assert packed.nbytes == packed._bytes.untyped_storage().nbytes() < 0.55 * 256 * 1024
