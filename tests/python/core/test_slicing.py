"""Shards of a QuantizedWeight, and joining weights by rows."""

import itertools

import pytest
import torch

import needlefish as nf
from needlefish._core.slicing import concatenate, interleave
from operands import ROADS, SCHEMES, random_weight, random_x
from problems import Problem
from reference import activation_element

pytestmark = pytest.mark.usefixtures("_one_thread")

SPARSE = ["w4a16-g128-2of4", "w8a8-2of4", "wfp8afp8-a2of4", "wfp8afp8-relu2"]
N, K = 40, 400


def shards_of(q, cuts):
    spans = [slice(*ends) for ends in itertools.pairwise([0, *cuts, K])]
    return [(span, q[:, span]) for span in spans]


def check_shards(q, cuts):
    weight = q.dequantize(torch.float64)
    x = random_x(q.scheme, 3, K, torch.float32, "cpu", exact=True)
    total = 0
    for span, shard in shards_of(q, cuts):
        assert torch.equal(shard.dequantize(torch.float64), weight[:, span])
        Problem(x[:, span], shard).check()
        torch.ops.needlefish._pack(*shard._operands(), "cuda")
        total += nf.linear(x[:, span], nf.pack(shard))
    if activation_element(q.scheme) == "16":
        assert torch.equal(total, nf.linear(x, nf.pack(q)))


@pytest.mark.parametrize("scheme", [*SCHEMES, *ROADS, *SPARSE])
def test_shards_of_k_keep_their_values_and_sum_to_the_whole(scheme):
    q = random_weight(scheme, N, K, torch.float16, exact=True)
    cuts = [128, 192, 200, 204 if "2of4" in scheme else 203]
    check_shards(q, [*cuts, 256] if "-ag" in scheme else cuts)


@pytest.mark.parametrize("scheme", ["w4a16-g32-zp", "w4a8-g32"])
def test_shards_under_act_order_have_uneven_and_absent_groups(scheme):
    index = torch.randperm(K, dtype=torch.int32) // 32
    check_shards(random_weight(scheme, N, K, torch.float16, True, index, 13), [5, 200])


@pytest.mark.parametrize("scheme", ["w4a16-g32-fzp", "nvfp4", "wfp8a16-b16x128", "w8a8-t-as"])
def test_rows_come_apart_and_join_again(scheme):
    q = random_weight(scheme, N, K, torch.float16)
    assert torch.equal(q[7:-3].dequantize(), q.dequantize()[7:-3])
    assert concatenate([q[:7], q[7:]]) == q
    assert interleave(q[::2], q[1::2]) == q
    assert q[3 :: 2**62, -(10**30) :] == q[3:4]


def test_a_cut_between_groups_keeps_them_regular():
    shard = random_weight("w4a16-g128", N, K, torch.float16)[:, 128:]
    assert (shard.scheme, shard.group_index, shard.scales.shape) == ("w4a16-g128", None, (N, 3))


def test_what_cannot_be_cut_or_joined_is_refused():
    q = random_weight("w4a16-g32-2of4", N, K, torch.float16)
    with pytest.raises(ValueError, match="multiples of 4, got 2:400"):
        q[:, 2:]
    with pytest.raises(ValueError, match="between groups of 128, got 64:400"):
        random_weight("wfp8afp8-b128x128-ag128", N, K, torch.float16)[:, 64:]
    for index in (slice(5, 5), slice(None, None, -1), (slice(None), slice(None, None, 2))):
        with pytest.raises(ValueError, match="must run forwards and not be empty"):
            q[index]
    with pytest.raises(TypeError, match="one slice or two, got 3"):
        q[3]
    static = [random_weight("w8a8-as", N, K, torch.float16) for _ in range(2)]
    with pytest.raises(ValueError, match="agree on input_scale"):
        concatenate(static)
