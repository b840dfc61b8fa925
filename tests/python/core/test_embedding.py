"""`F.embedding` on a packed weight gives the rows that dequantising gives."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import needlefish as nf

SCHEMES = [
    *("w8a16", "w8a16-g32", "w8a16-g64-zp", "w8a16-fzp", "w8a8", "w8a8-g32", "w8a8-g128"),
    *("w4a16", "w4a16-g32-zp", "w4a16-g256", "w4a8-g16", "w4a8-g128-zp", "w8a16-t"),
    *("w2a8-g128", "w3a16-g32", "w5a8-g128", "w6a16-g16-zp"),
]


def quantized(scheme, n=131, k=300, dtype=torch.bfloat16):
    sizes = 4.0 ** torch.randint(-3, 2, (n, 1)) * torch.linspace(0.1, 1, k)
    return nf.quantize((torch.randn(n, k) * sizes).to(dtype), scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_row(scheme, device, dtype):
    weight = quantized(scheme, dtype=dtype)
    indices = torch.randperm(131).repeat(2).view(2, -1).T
    found = functional.embedding(indices.to(device), nf.pack(weight, device, dtype))
    # A GPU subtracts a float zero point in float32, and so may round twice.
    rounding = torch.finfo(dtype).eps if device == "cuda" and "fzp" in scheme else 0
    expected = weight.dequantize(dtype)[indices]
    torch.testing.assert_close(found.cpu(), expected, rtol=rounding, atol=rounding * 2**-14)


def test_float32_scales_and_rows(device):
    weight = quantized("w8a16-g32")
    weight = replace(weight, scales=weight.scales.float() * 1.001)
    found = functional.embedding(torch.arange(131, device=device), nf.pack(weight, device))
    assert torch.equal(found.cpu(), weight.dequantize())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_shapes_and_types_of_indices(shape, index_type, device):
    weight = quantized("w8a16")
    indices = torch.full(shape, 7, dtype=index_type)
    found = functional.embedding(indices.to(device), nf.pack(weight, device))
    assert torch.equal(found.cpu(), functional.embedding(indices, weight.dequantize(found.dtype)))


@pytest.mark.parametrize("index", [-1, 131, 2**40])
def test_an_index_out_of_range(index, device):
    weight, indices = nf.pack(quantized("w8a16"), device), torch.tensor([0, index], device=device)
    if device == "cuda":
        assert functional.embedding(indices, weight).isnan().sum(1).tolist() == [0, 300]
    else:
        with pytest.raises(ValueError, match=f"an index must be from 0 to 130, got {index}"):
            functional.embedding(indices, weight)


@pytest.mark.parametrize("scheme", ["wfp8a16", "w4a16-2of4", "w4afp8-g128", "mxfp4", "w8a16-g20"])
def test_other_weights_are_refused(scheme, device):
    weight = nf.pack(quantized(scheme, k=320), device)
    with pytest.raises(ValueError, match="embedding: the weight must"):
        functional.embedding(torch.tensor([0], device=device), weight)


def test_bad_arguments():
    weight = nf.pack(quantized("w8a16"))
    with pytest.raises(ValueError, match="the indices must"):
        functional.embedding(torch.zeros(1), weight)
    with pytest.raises(ValueError, match="max_norm"):
        functional.embedding(torch.tensor([0]), weight, max_norm=1.0)


def test_the_operator_can_be_traced():
    weight = nf.pack(quantized("w8a16"))
    operands = (torch.tensor([[3, 1]]), weight._bytes, weight._layout, 300, torch.float32)
    torch.library.opcheck(torch.ops.needlefish.embedding.default, operands)
