"""Codes that are packed straight from a checkpoint must give the bytes that decoded ones do."""

from dataclasses import replace

import pytest
import torch

import needlefish as nf
from needlefish._core.library import ops
from needlefish._core.packed_weight import pack_tall
from needlefish._core.packing import _pack_stored_into
from needlefish._core.quantized_weight import take_rows, with_scheme
from needlefish._core.scheme import Scheme
from needlefish._core.slicing import concatenate, interleave, share_of_rows
from needlefish._files.header import Header
from needlefish._formats.common.layout import Layout
from needlefish._formats.common.stored import StoredLayer

N, K = 96, 736  # A strip and a half, and over two of the decoder's tiles.
CASES = [
    *(("gptq_v2", f"w{bits}a16-g32-zp") for bits in (2, 3, 4, 8)),
    *(("words", f"w{bits}a16-g64") for bits in (2, 3, 4, 8)),
    ("awq", "w4a16-g32-zp"),
    ("words", "w4a8-g128"),
    ("words", "w4afp8-g128"),
    ("bytes", "w4a16"),
    ("bytes", "w8a8-azp"),
    ("bytes", "wfp8afp8"),
    ("bytes", "nvfp4"),
    ("bytes", "mxfp4"),
]
each_case = pytest.mark.parametrize(("format", "scheme"), CASES)


def stored(format, weight):
    """The same weight, as a loader has it."""
    header = Header("layer.codes", "file", "file", "I32", ())
    layer = StoredLayer("layer", weight.shape, {"codes": header})
    layer.scheme, layer.scale_type = Scheme.parse(weight.scheme), weight.scales.dtype
    return Layout(format).decode(layer, Layout(format).encode(weight))


def pair(format, scheme, n=N):
    weight = nf.quantize(torch.randn(n, K), scheme)
    return stored(format, weight), weight


def assert_packs_alike(undecoded, weight):
    """Packing needs no GPU, so it is checked for both families."""
    for family in ("cpu", "cuda"):
        expected, expected_layout = ops._pack(*weight._operands(), family)
        layout, size = ops._plan_stored(*undecoded._operands_but_codes(), 0, family)
        found = torch.full((1, size), 0xA5, dtype=torch.uint8)
        _pack_stored_into(found, undecoded, layout)
        assert layout == expected_layout
        assert torch.equal(found[0], expected)
    assert undecoded == weight


@each_case
def test_a_whole_layer(format, scheme):
    assert_packs_alike(*pair(format, scheme))


@each_case
def test_a_ranks_share(format, scheme):
    undecoded, weight = pair(format, scheme)
    for rows, columns in [((5, 90), (0, K)), ((1, N, 2), (320, 704)), ((0, N), (331, 650))]:
        share = slice(*rows), slice(*columns)
        assert_packs_alike(undecoded[share], weight[share])
    order = torch.randperm(N)
    assert_packs_alike(take_rows(undecoded, order), take_rows(weight, order))


@each_case
def test_joined_layers(format, scheme):
    (a, gate), (b, up), (c, short) = (pair(format, scheme, n) for n in (N, N, 32))
    assert_packs_alike(interleave(a, b), interleave(gate, up))
    assert_packs_alike(concatenate([c, a[3:], c]), concatenate([short, gate[3:], short]))


def test_act_order():
    weight = nf.quantize(torch.randn(N, K), "w4a16-g32-zp")
    weight = replace(weight, group_index=(torch.randperm(K) // 32).int())
    assert_packs_alike(stored("gptq_v2", weight)[:, 100:500], weight[:, 100:500])


def test_layers_that_are_stored_differently_are_decoded_to_be_joined():
    (a, gate), (b, up) = pair("awq", "w4a16-g32-zp"), pair("words", "w4a16-g32-zp")
    assert interleave(a, b) == interleave(gate, up)


def test_a_pattern_of_2_of_4_is_still_checked():
    undecoded, weight = pair("words", "w4a16-g32")
    with pytest.raises(ValueError, match="2of4"):
        with_scheme(undecoded, replace(Scheme.parse(weight.scheme), sparsity="weights"))


@pytest.mark.parametrize(("format", "scheme"), [("gptq_v2", "w4a16-g32-zp"), ("bytes", "wfp8afp8")])
def test_a_stack_of_experts(device, monkeypatch, format, scheme):
    monkeypatch.setattr("needlefish._core.packing.STAGING_BYTES", 2 * N * K // 2)
    undecoded, weight = pair(format, scheme, 5 * N)
    expected = nf.pack([weight[N * e + N // 2 : N * (e + 1)] for e in range(5)], device)
    for tall in (undecoded, weight):
        found = pack_tall(share_of_rows(tall, 1, 2, 5), 5, torch.device(device))
        assert (found._layout, found.shape) == (expected._layout, expected.shape)
        assert torch.equal(found._bytes, expected._bytes)
