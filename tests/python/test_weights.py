"""quantize, QuantizedWeight, pack and unpack."""

import math
from dataclasses import replace

import pytest
import torch

import needlefish as nf
from problems import ops, random_weight
from reference import column_groups, exact_weight

FLOAT_TYPES = [torch.float32, torch.float16, torch.bfloat16]
SCHEMES = ["w4a16", "w4a16-zp", "w4a16-g16", "w4a16-g24-zp", "w4a16-g128", "w4a16-g256-zp"]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("weight_type", FLOAT_TYPES, ids=str)
def test_quantize_rounds_to_the_nearest_step_of_a_tight_grid(scheme, weight_type):
    weight = (torch.randn(17, 300) * torch.logspace(-2, 2, 17)[:, None]).to(weight_type)
    weight[3] = weight[3].abs()
    q = nf.quantize(weight, scheme)
    assert (q.scheme, q.shape, q.scales.element_size()) == (scheme, weight.shape, 2)
    groups = column_groups(q)
    steps = q.scales.double().abs()
    assert ((exact_weight(q) - weight).abs() <= steps[:, groups] * (0.5 + 2.0**-20)).all()
    for group in range(steps.shape[1]):
        largest = weight[:, groups == group].double().abs().amax(1)
        assert (steps[:, group] <= largest / 7.5 * (1 + 2.0**-7)).all()


def test_quantize_takes_any_device_and_strides(device):
    weight = torch.randn(300, 17)
    expected = nf.quantize(weight.T.contiguous(), "w4a16-g32-zp")
    q = nf.quantize(torch.nn.Parameter(weight.to(device)).T, "w4a16-g32-zp")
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
        random_weight("w4a16-g32-zp", 64, 300, scale_type, group_index=index, groups=12),
    ):
        w, exact = q.dequantize(dtype), exact_weight(q)
        assert w.dtype == dtype
        for direction in (-math.inf, math.inf):
            neighbour = torch.nextafter(w, torch.full_like(w, direction))
            assert ((w.double() - exact).abs() <= (neighbour.double() - exact).abs()).all()


def test_dequantize_does_not_round_through_float32():
    # Three times this is just above halfway between two bfloat16s; in float32 it is halfway.
    halfway = 3 + 2.0**-7 + 2.0**-5
    scale = torch.tensor([[halfway / 3]], dtype=torch.float64).float()
    assert 3 * scale.double() > halfway == 3 * scale
    q = nf.QuantizedWeight("w4a16", torch.tensor([[11]], dtype=torch.uint8), scale)
    assert q.dequantize(torch.bfloat16).item() == halfway + 2.0**-7


def test_zero_points_default_to_the_middle_code():
    q = random_weight("w4a16-g32", 4, 64, torch.float16)
    with_default = nf.QuantizedWeight("w4a16-g32-zp", q.codes, q.scales)
    assert with_default.zero_points.tolist() == [[8, 8]] * 4
    assert torch.equal(with_default.dequantize(), q.dequantize())


def test_equality_compares_bits():
    q = replace(random_weight("w4a16-g32", 4, 64, torch.float16), scales=torch.zeros(4, 2))
    assert q == replace(q, codes=q.codes.clone())
    assert q != replace(q, scales=-q.scales)
    assert q != replace(q, scales=q.scales.half())
    assert q != replace(q, codes=q.codes ^ 1)
    assert q != replace(q, group_index=column_groups(q).int())


def awkward_weights(scale_type):
    info = torch.finfo(scale_type)
    index = torch.randint(9, (300,), dtype=torch.int32)
    weights = [random_weight(scheme, 67, 300, scale_type) for scheme in SCHEMES]
    weights.append(random_weight("w4a16-g32-zp", 67, 300, scale_type, group_index=index, groups=12))
    for q in weights:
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
        assert nf.QuantizedWeight(*ops._unpack(*ops._pack(*q._operands(), "cuda"))) == q


@pytest.mark.parametrize("family", ["cpu", "cuda"])
@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-g128", "w4a16-g128-zp", "w4a16-g32-zp"])
@pytest.mark.parametrize("k", [4096, 14336])
def test_packing_adds_at_most_three_percent(family, scheme, k):
    q = random_weight(scheme, 256, k, torch.bfloat16)
    nibbles = q.codes.numel() + (0 if q.zero_points is None else q.zero_points.numel())
    packed, _ = ops._pack(*q._operands(), family)
    assert 1 <= packed.nbytes / (nibbles / 2 + q.scales.nbytes) <= 1.03


def test_nbytes_is_the_packed_size(device):
    packed = nf.pack(random_weight("w4a16-g128", 256, 1024, torch.float16), device)
    assert packed.nbytes == packed._bytes.untyped_storage().nbytes() < 0.55 * 256 * 1024
