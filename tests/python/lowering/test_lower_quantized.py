"""lower on PyTorch's quantisers: written by hand, from torchao, and against golden data."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.testing.pt2e._xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)

import needlefish as nf
from checkpoint_files import vectors
from edge_models import (
    INT8,
    Layer,
    assert_within_one_step,
    decomposed,
    export,
    lower,
    operators,
    per_tensor,
    per_token,
    random_layer,
    schemes,
)

EDGE = "needlefish.edge_linear"
edge_linear = torch.ops.needlefish.edge_linear.default
each_type = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


def check_product(y, layer, x):
    """PyTorch rounds x and the weight to their type first, and we do not."""
    x, weight = layer.before(x).double(), layer.weight(torch.float32).double()
    bias = 0 if layer.bias is None else layer.bias.double()
    exact = layer.after(x @ weight.T + bias)
    magnitude = x.abs() @ weight.abs().T + abs(bias)
    unit = torch.finfo(y.dtype).eps / 2
    assert ((y - exact).abs() <= (2 * unit + (x.shape[-1] / 8 + 6) * 2.0**-24) * magnitude).all()


def dequantized_by_operator(x, scales=None, zero_points=None):
    """In float32, where every code shows."""
    k = x.shape[-1]
    weight = nf.pack(nf.QuantizedWeight("w8a8-azp", (torch.eye(k) + 128).byte(), torch.ones(k, 1)))
    options = (torch.float32, scales, zero_points, None, 0, False)
    return edge_linear(x, weight._bytes, weight._layout, k, None, None, *options)


@each_type
def test_each_token_gets_the_codes_that_pytorch_gives_it(dtype):
    x = (torch.randn(20000, 48) + torch.randn(20000, 1)) * 4.0 ** torch.randint(-12, 5, (20000, 1))
    x[0], x[1], x[2] = 0, x[1].abs(), -x[2].abs()
    x[3:1000] = torch.randint(-255, 256, (997, 48)) / 2  # Ties, of codes and of zero points.
    x[3:1000, :2] = torch.tensor([-127.5, 127.5])
    x = x.to(dtype)
    scales, zero_points = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
    codes = decomposed.quantize_per_token(x, scales, zero_points, *INT8)
    expected = decomposed.dequantize_per_token(codes, scales, zero_points, *INT8, torch.float32)
    assert torch.equal(dequantized_by_operator(x), expected)


@pytest.mark.parametrize("scale", [0.25, 0.1, 0.0123])
def test_a_static_scale_gives_the_codes_that_pytorch_gives(scale):
    x = torch.arange(-400, 400).view(-1, 16) * scale / 2
    x[0, :2] = torch.tensor([torch.inf, -torch.inf])
    grid = (torch.tensor([scale], dtype=torch.float64), torch.tensor([-3]))
    assert torch.equal(dequantized_by_operator(x, *grid), per_tensor(x, scale, -3))


def test_a_token_with_no_right_codes_gives_nan():
    x = torch.tensor([[1, 2], [torch.nan, 0], [torch.inf, 0], [6e4, -6e4]]).half()
    assert dequantized_by_operator(x).isnan().all(1).tolist() == [False, True, True, True]
    static = dequantized_by_operator(x, torch.ones(1), torch.tensor([0]))
    assert static.isnan().all(1).tolist() == [False, True, False, False]


@each_type
@pytest.mark.parametrize(
    ("bits", "k", "groups", "scheme"),
    [
        (8, 37, (), "w8a8-azp"),
        (4, 17, (), "w4a8-azp"),
        (4, 64, (8,), "w4a8-g8-azp"),
        (4, 128, (4,), "w4a8-g32-azp"),
        (8, 48, (2,), "w8a8-g24-azp"),
    ],
)
def test_dynamic_layers(dtype, bits, k, groups, scheme):
    layer = random_layer(19, k, bits, (19, *groups), dtype, before=per_token, after=nn.ReLU())
    lowered = lower(layer, torch.randn(3, 2, k).to(dtype))
    assert (operators(lowered), schemes(lowered)) == ([EDGE], [scheme])
    assert list(lowered.state_dict) == ["bias"]
    x = torch.randn(2, 31, k).to(dtype).transpose(0, 1)
    y = lowered.module()(x)
    assert y.dtype == dtype
    check_product(y, layer, x)


@pytest.mark.parametrize(
    ("code_type", "low", "high", "before", "scheme"),
    [
        (torch.int8, -8, 8, per_token, "w4a8-g16-zp-azp"),
        (torch.uint8, 0, 16, None, "w4a16-g16-zp"),
        (torch.uint8, 0, 256, per_token, "w8a8-g16-zp-azp"),
        (torch.int8, -128, 128, None, "w8a16-g16-zp"),
    ],
)
def test_weights_with_zero_points(code_type, low, high, before, scheme):
    codes = torch.randint(low, high, (9, 32), dtype=code_type)
    zero_points = torch.randint(low, high, (9, 2)).float()
    layer, x = Layer(codes, torch.rand(9, 2), zero_points, before=before), torch.randn(5, 32)
    lowered = lower(layer, x)
    assert schemes(lowered) == [scheme]
    check_product(lowered.module()(x), layer, x)


def by_largest_magnitude(x):
    scales = x.abs().amax(-1, keepdim=True) / 127
    zero_points = torch.zeros_like(scales, dtype=torch.int32)
    codes = decomposed.quantize_per_token(x, scales, zero_points, *INT8)
    return decomposed.dequantize_per_token(codes, scales, zero_points, *INT8, torch.float32)


def to_seven_bits(x):
    codes = decomposed.quantize_per_tensor(x, 0.01, 3, -64, 63, torch.int8)
    return decomposed.dequantize_per_tensor(codes, 0.01, 3, -64, 63, torch.int8)


@pytest.mark.parametrize("before", [by_largest_magnitude, to_seven_bits])
def test_another_quantiser_stays_and_hands_over_its_codes(before):
    layer, x = random_layer(9, 20, 8, 9, before=before), torch.randn(5, 20)
    lowered = lower(layer, x)
    assert operators(lowered)[-2].startswith("quantized_decomposed.quantize")
    check_product(lowered.module()(x), layer, x)


def to_uint8(x):
    codes = decomposed.quantize_per_tensor(x, 0.1, 128, 0, 255, torch.uint8)
    return decomposed.dequantize_per_tensor(codes, 0.1, 128, 0, 255, torch.uint8)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"before": to_uint8}, "codes of x must be int8, got torch.uint8"),
        ({"zero_points": torch.full((4,), 0.5)}, "whole zero points"),
        ({"zero_points": torch.full((4,), 300)}, "must fit 8 bits"),
    ],
)
def test_what_has_no_scheme_is_left(options, reason):
    program = export(random_layer(4, 20, 8, 4, **options), torch.randn(5, 20))
    assert reason in nf.not_lowered(program)["linear"]
    assert operators(nf.lower(program)) == operators(program)


@pytest.mark.filterwarnings("ignore:XNNPACKQuantizer is deprecated")
@pytest.mark.parametrize(
    ("per_channel", "dynamic", "fold", "decompose"),
    [
        (False, False, True, False),
        (True, False, True, True),
        (True, False, False, False),
        (True, True, True, False),
    ],
)
def test_programs_from_torchao(per_channel, dynamic, fold, decompose):
    model = nn.Sequential(nn.Linear(37, 33), nn.ReLU(), nn.Linear(33, 17, bias=False)).eval()
    x = torch.randn(40, 3, 37)
    config = get_symmetric_quantization_config(is_per_channel=per_channel, is_dynamic=dynamic)
    observed = prepare_pt2e(export(model, x).module(), XNNPACKQuantizer().set_global(config))
    observed(x)
    program = export(convert_pt2e(observed, fold_quantize=fold), x[:4], decompose)
    lowered = nf.lower(program)

    assert schemes(lowered) == ["w8a8-azp"] * 2
    assert all(tensor.numel() <= 33 for tensor in lowered.state_dict.values())
    y, expected = lowered.module()(x), program.module()(x)
    if dynamic:  # One scale for the whole of x, which PyTorch still finds.
        assert operators(lowered) == ["quantized_decomposed.choose_qparams", EDGE] * 2
        torch.testing.assert_close(y, expected)
    else:
        assert operators(lowered) == [EDGE] * 2
        first, last = lowered.graph.find_nodes(op="call_function", target=edge_linear)
        assert first.meta["val"].dtype == torch.int8
        assert_within_one_step(y, expected, step=last.args[-3])


def golden(case):
    tensors = load_file(vectors() / "int8_linear.safetensors")
    prefix = f"{case}."
    return {key.removeprefix(prefix): v for key, v in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("case", ["qd8_ch8", "qd8_ch4", "qd8_g4", "qd8_g4_small", "qd8_g4_fp16"])
def test_golden_dynamic_layers(case):
    data = golden(case)
    x = data["x"]
    layer = Layer(data["w_q"], data["w_scale"], bias=data.get("bias"), before=per_token)
    steps = dequantized_by_operator(x) / data["x_scale"]
    assert torch.equal(steps.round() + data["x_zero_point"], data["x_q"].double())
    assert torch.equal(dequantized_by_operator(x).to(x.dtype), data["x_dq"])
    y = nf.lower(torch.export.export(layer, (x,))).module()(x)
    check_product(y, layer, x)
    tolerance = 1e-3 if x.dtype == torch.float32 else 0.1  # The upstream tests'.
    torch.testing.assert_close(y, data["out"], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", ["qs8", "qs8_relu", "qc8"])
def test_golden_static_layers(case):
    data = golden(case)
    x_grid, y_grid = ((data[f"{s}_scale"].item(), data[f"{s}_zero_point"].item()) for s in "xy")
    activate = torch.relu if "relu" in case else nn.Identity()
    make = partial(Layer, data["w_q"], data["w_scale"].squeeze(), bias=data.get("bias"))
    floats = make(
        before=lambda x: per_tensor(x, *x_grid), after=lambda y: per_tensor(activate(y), *y_grid)
    )
    codes = make(
        before=lambda x: decomposed.dequantize_per_tensor(x, *x_grid, *INT8),
        after=lambda y: decomposed.quantize_per_tensor(activate(y), *y_grid, *INT8),
    )
    for layer, x, y, step in [(floats, "x", "out", y_grid[0]), (codes, "x_q", "y_q", 1)]:
        lowered = lower(layer, data[x])
        assert operators(lowered) == [EDGE]
        assert_within_one_step(lowered.module()(data[x]), data[y], step)


def test_golden_ties():
    data = golden("ties")
    scale, zero_point = data["scale"][0], data["zero_point"][0]
    codes = dequantized_by_operator(data["x"][0], scale, zero_point) / scale + zero_point
    assert torch.equal(codes.round().clamp(-8, 7), data["per_tensor_row0"].float())


def test_the_operator_checks_its_arguments_and_has_no_gradient():
    weight, x = nf.pack(nf.quantize(torch.randn(5, 8), "w8a8-azp")), torch.randn(3, 8)
    grid = (torch.tensor([0.1]), torch.tensor([2]))

    def arguments(x=x, grid=grid, y_grid=(0.1, 0)):
        return (x, weight._bytes, weight._layout, 5, None, "relu", torch.float32, *grid, *y_grid)

    for returns_codes in (False, True):
        torch.library.opcheck(edge_linear, (*arguments(), returns_codes))
    assert edge_linear(*arguments(x[:0]), False).shape == (0, 5)
    for changes, message in [
        ({"x": x[:, 1:]}, r"K = 8, got \[3, 7\]"),
        ({"x": x / 0 * 0}, "cannot hold NaN"),
        ({"x": x.char(), "grid": (None, None)}, "got int8"),
        ({"grid": (torch.ones(2), torch.tensor([0, 0]))}, "each of its 3 rows"),
        ({"grid": (grid[0], torch.tensor([2**32]))}, "from -128 to 127"),
        ({"grid": (grid[0], None)}, "or neither"),
        ({"y_grid": (None, 0)}, "needs a scale"),
    ]:
        with pytest.raises(ValueError, match=message):
            edge_linear(*arguments(**changes), True)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        edge_linear(*arguments(x.requires_grad_()), False).sum().backward()


def with_torchao(config, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(64, 37)).to(dtype)
    ao.quantize_(model, config)
    return model


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), "w4a8-g32-azp"),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0)), "w8a8-azp"),
        (
            ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16), ao.MappingType.ASYMMETRIC),
            "w4a16-g16-zp",
        ),
    ],
)
def test_torchaos_affine_layers_become_one_operator(config, scheme):
    model, x = with_torchao(config), torch.randn(500, 3, 64) + torch.randn(500, 3, 1)
    x[0], x[1], x[2] = 0, x[1].abs(), x[2].round()
    program = lower(model, x)
    assert (operators(program), schemes(program)) == (["needlefish.linear"], [scheme])
    assert list(program.state_dict) == ["0.bias"]
    # One wrong code of x would move y by about 1e-3.
    torch.testing.assert_close(program.module()(x), model(x), rtol=0, atol=1e-5)


def test_int8_weights_behind_a_cast_stay_int8():
    model, x = with_torchao(ao.Int8WeightOnlyConfig()), torch.randn(5, 64)
    program = lower(model, x)
    assert schemes(program) == ["w8a16"]
    torch.testing.assert_close(program.module()(x), model(x))


def affine(x, mapping="ASYMMETRIC", width=64, low=-128, eps=None):
    ops = torch.ops.torchao
    block, codes = (1, width), (torch.int8, low, 127)
    grid = ops.choose_qparams_affine(x, mapping, block, *codes, eps)
    return ops.dequantize_affine(ops.quantize_affine(x, block, *grid, *codes), block, *grid, *codes)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mapping": "SYMMETRIC"}, "as ASYMMETRIC, got SYMMETRIC"),
        ({"width": 32}, "by token, [1, 64], got blocks of [1, 32]"),
        ({"low": -127}, "all of int8, got torch.int8 from -127 to 127"),
        ({"eps": 0.5}, "2^-23 at most, got 0.5"),
    ],
)
def test_other_affine_quantisers_of_x_are_reported(options, reason):
    model = random_layer(8, 64, 4, (8,), before=partial(affine, **options))
    (given,) = nf.not_lowered(export(model, torch.randn(5, 64))).values()
    assert reason in given
