"""torchao's model conversions on the native schemes, and our config for torchao's own."""

import copy
import subprocess
import sys

import pytest
import torch
import torchao.quantization
from torch import nn

import needlefish as nf
from needlefish.compat import torchao as ao
from reference import unit_roundoff

FP8 = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
SQUARED_RELU = ao.SRELUFloat8SemiSparseDynamicActivationFloat8WeightConfig()
CONFIGS = {
    "w4a16-g32-fzp": ao.int4_weight_only(32),
    "w4a16-g128-2of4": ao.int4_weight_only(layout=ao.MarlinSparseLayout()),
    "wfp8afp8": FP8,
    "wfp8afp8-a2of4-relu2": SQUARED_RELU,
}

pytestmark = pytest.mark.usefixtures("_one_thread")


def two_layers(device="cpu", dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 16)).to(device, dtype)


@pytest.mark.parametrize("scheme", CONFIGS)
def test_each_config_gives_its_scheme(scheme, device, dtype):
    model = two_layers(device, dtype)
    ao.apply_fake_sparsity(model)
    layer, bias, floats = model[0], model[0].bias, model[0].weight.detach().cpu().double()
    assert ((floats != 0).unflatten(1, (-1, 4)).sum(2) == 2).all()
    assert ao.quantize_(model, CONFIGS[scheme]) is None
    assert model[0] is layer
    assert layer.bias is bias
    assert [each.weight.scheme for each in model] == [scheme] * 2

    weight = layer.weight.unpack()
    steps = weight.scales.double().repeat_interleave(128 // weight.scales.shape[1], 1)
    half_steps = (floats.abs() / 16).maximum(steps / 1024) if "fp8" in scheme else steps / 2
    # Upstream rounds to the weight's type up to eight times on the way, at up to 15 steps.
    roundings = 8 * unit_roundoff(dtype) * (floats.abs() if "fp8" in scheme else 15 * steps)
    assert ((weight.dequantize(torch.float64) - floats).abs() <= half_steps + roundings).all()

    x = torch.randn(2, 3, 128, device=device, dtype=dtype)
    with torch.no_grad():
        assert layer(x).equal(nf.linear(x, nf.pack(weight, device), bias))


@pytest.mark.parametrize("scheme", CONFIGS)
def test_converted_models_compile(scheme):
    model, x = two_layers(), torch.randn(2, 3, 128).bfloat16()
    ao.quantize_(model, CONFIGS[scheme])
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.compile(model, fullgraph=True, backend="aot_eager")(x).equal(model(x))


def test_the_squared_relu_layer_agrees_with_the_dense_one():
    sparse = nn.Linear(128, 32, bias=False).bfloat16()
    dense = copy.deepcopy(sparse)
    ao.sparsify_(sparse, SQUARED_RELU)
    ao.quantize_(dense, FP8)
    x = torch.randn(5, 128).bfloat16()
    kept = torch.zeros(5, 32, 4).scatter(2, x.view(5, 32, 4).topk(2).indices, 1).view(5, 128)
    assert sparse(x).equal(dense((x.relu() * kept.bfloat16()).square()))


def test_a_constant_group_fits_float16():
    layer = nn.Linear(32, 1).half()
    nn.init.constant_(layer.weight, 3)
    ao.quantize_(layer, ao.int4_weight_only(32))
    assert (layer.weight.unpack().dequantize(torch.float16) == 3).all()


def test_filters_sharing_and_fast_sums():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    model[1].weight = model[0].weight
    config = ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=[ao.PerRow(), ao.PerRow()], mm_config=ao.Float8MMConfig(use_fast_accum=True)
    )
    ao.quantize_(model, config, lambda layer, name: layer.in_features == 16 and name != "2", "cpu")
    assert [type(layer) for layer in model] == [nf.Linear, nf.Linear, nn.Linear]
    assert model[0].weight is model[1].weight
    assert model[0].fast_accum


@pytest.mark.parametrize("config", [FP8, ao.int4_weight_only(32)])
def test_shapes_that_upstream_skips_are_named(config):
    model = nn.Sequential(nn.Linear(24, 32), nn.Linear(32, 16))
    with pytest.warns(UserWarning, match="left these layers alone.*: '0'$"):
        ao.quantize_(model, config)
    assert [type(layer) for layer in model] == [nn.Linear, nf.Linear]


def test_one_bad_layer_changes_none():
    model = two_layers()
    model[1].weight.data[2, 5] = torch.nan
    with pytest.raises(ValueError, match=r"layer '1': weight must be finite, got nan at \[2, 5\]"):
        ao.quantize_(model, FP8)
    assert type(model[0]) is nn.Linear


def test_bad_configs():
    with pytest.raises(ValueError, match=r"granularity must be PerRow\(\), got None"):
        ao.Float8DynamicActivationFloat8WeightConfig()
    with pytest.raises(ValueError, match="weight_dtype must be"):
        type(SQUARED_RELU)(weight_dtype=torch.float8_e5m2)
    with pytest.raises(TypeError, match="layout must be a MarlinSparseLayout"):
        ao.int4_weight_only(layout="sparse")
    with pytest.raises(TypeError, match=r"config must be .* got torchao\."):
        ao.quantize_(two_layers(), torchao.quantization.Int8WeightOnlyConfig())
    with pytest.raises(ValueError, match="w7a16"):
        ao.NeedlefishConfig("w7a16")


def test_torchao_takes_our_config():
    model, config = two_layers(), ao.NeedlefishConfig("w4a8-g32")
    expected = nf.quantize_(copy.deepcopy(model), config.scheme)
    root, by_name = copy.deepcopy(model[0]), copy.deepcopy(model)
    torchao.quantization.quantize_(model, config)
    torchao.quantization.quantize_(root, config)
    torchao.quantization.quantize_(
        by_name, torchao.quantization.FqnToConfig({"0.weight": config}), filter_fn=None
    )
    x = torch.randn(3, 128).bfloat16()
    assert model(x).equal(expected(x))
    assert root.weight.unpack() == by_name[0].weight.unpack() == expected[0].weight.unpack()
    with pytest.raises(NotImplementedError, match=r"got Linear\.bias"):
        torchao.quantization.quantize_(
            by_name, torchao.quantization.FqnToConfig({"1.bias": config}), filter_fn=None
        )


def test_importing_needs_no_torchao_and_claims_no_other_namespace():
    script = """
import sys, torch
sys.modules["torchao"] = None
from needlefish.compat.marlin import *
from needlefish.compat.torchao import *
assert not torch.cuda.is_initialized()
assert not [n for n in torch._C._dispatch_get_all_op_names() if n.startswith(("_C:", "torchao:"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
