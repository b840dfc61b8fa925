"""The GPU kernel that gives a backward pass its dense weight."""

import re

import pytest
import torch

import needlefish as nf
from operands import DECODERS, FILE_SCHEMES, ROADS, random_weight

pytestmark = pytest.mark.gpu

ops = torch.ops.needlefish
SPARSE = ["w4a16-g32-zp-2of4", "w8a16-g16-2of4", "w4a8-g32-2of4", "w8a8-2of4", "wfp8afp8-2of4"]
SCHEMES = [*DECODERS, *ROADS, *SPARSE, "w4afp8-g128-2of4", "w2a16-g16", "w3a16-g24-zp"]
SCHEMES += ["w3afp8-g128", "w3a8-g32", "w5a8-g128", "w6a16-g32-zp-2of4"]
each_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def check(weights, dtype):
    packed = nf.pack(weights, "cuda")
    found = ops._expand(packed._bytes, packed._layout, dtype).cpu()
    is_list = isinstance(weights, list)
    for one, weight in zip(found, weights, strict=True) if is_list else [(found, weights)]:
        # float32 holds the product of a code and one 16-bit scale. Others may round twice.
        is_exact = weight.scales.element_size() <= 2 and weight.channel_scales is None
        is_exact &= not re.search("-fzp|-min|nf4|bfp4", weight.scheme)
        step = 0 if is_exact else torch.finfo(dtype).eps
        torch.testing.assert_close(one, weight.dequantize(dtype), rtol=step, atol=step * 2**-14)


@each_type
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_code(scheme, dtype):
    for n, k in [(128, 256), (77, 328), (3, 12)]:
        check(random_weight(scheme, n, k, dtype), dtype)


@each_type
@pytest.mark.parametrize("scheme", FILE_SCHEMES)
def test_the_schemes_of_files(scheme, dtype):
    check(random_weight(scheme, 77, 512, dtype), dtype)


@each_type
@pytest.mark.parametrize("channel_scales", ["none", "multiply", "divide"])
def test_wide_scales(channel_scales, dtype):
    check(random_weight("w4a16-g32", 70, 200, torch.float32, channel_scales=channel_scales), dtype)


@each_type
def test_experts_with_their_own_act_order(dtype):
    def expert(index):
        return random_weight("w4a16-g32-zp", 70, 192, dtype, group_index=index, groups=6)

    check([expert(None) for _ in range(3)], dtype)
    check([expert(torch.randint(6, (192,), dtype=torch.int32)) for _ in range(3)], dtype)


def test_float32_is_refused():
    packed = nf.pack(random_weight("w4a16", 8, 8, torch.float16), "cuda")
    with pytest.raises(ValueError, match="must be float16 or bfloat16, got float32"):
        ops._expand(packed._bytes, packed._layout, torch.float32)
