"""Bad arguments raise ValueError or TypeError, naming the rule and the value received."""

import re
from dataclasses import replace

import pytest
import torch

import needlefish as nf
from needlefish._core.refusals import raising_value_errors, refusal_behind
from operands import random_weight
from problems import ops


def raises(kind, *parts):
    return pytest.raises(kind, match=".*".join(map(re.escape, parts)))


def raised_through_the_wrapper(error):
    def operator():
        raise error

    with pytest.raises((ValueError, RuntimeError)) as caught:
        raising_value_errors(operator)()
    assert str(caught.value) == str(error)
    return caught.type


def test_only_a_refusal_becomes_a_value_error_where_pytorch_loses_its_type():
    with pytest.raises(ValueError, match="x must be") as caught:
        nf.linear(torch.ones(1, 3), nf.pack(nf.quantize(torch.ones(4, 32), "w8a16")))
    assert raised_through_the_wrapper(RuntimeError(str(caught.value))) is ValueError
    for error in (
        RuntimeError("PyTorch could not allocate [8] of float32"),
        RuntimeError("compiling linear for sm_90 failed:\nexpected a name, got 1"),
        RuntimeError("linear: the GPU kernels need Ampere or later, got T4"),
        RuntimeError("NVRTC was not found: it must name a file, got 'a'"),
        NotImplementedError("linear: vmap can batch x alone, got a bias"),
    ):
        assert raised_through_the_wrapper(error) is type(error)


@pytest.mark.parametrize("field", ["scales", "channel_scales"])
def test_a_refusal_gives_its_field_as_data_whichever_thread_found_it(field):
    tensors = {"scales": torch.ones(4096, 1), "channel_scales": torch.ones(4096)}
    tensors[field][-1] = torch.nan
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        with pytest.raises(ValueError, match="finite") as caught:
            nf.QuantizedWeight("w8a16", u8(4096, 8), **tensors)
    finally:
        torch.set_num_threads(threads)
    refusal = refusal_behind(caught.value)
    assert (refusal.field, f"QuantizedWeight: {refusal.rule}") == (field, str(caught.value))
    assert refusal_behind(ValueError("QuantizedWeight: another, got 1")) is None


def u8(*shape, value=0):
    return torch.full(shape, value, dtype=torch.uint8)


@pytest.mark.parametrize(
    "scheme",
    ["", "int4", "W4A16", "w4a16-g0", "w4a16-g-8", "w4a16-gx", "w4a16-zp-g32", "w4a16 ", "w7a16"],
)
def test_bad_scheme(scheme):
    for call in (
        lambda: nf.quantize(torch.ones(4, 4), scheme),
        lambda: nf.QuantizedWeight(scheme, u8(4, 4), torch.ones(4, 1)),
        lambda: nf.quantize_(torch.nn.ReLU(), scheme),
    ):
        with raises(ValueError, "scheme", "must be", f'got "{scheme}"'):
            call()


@pytest.mark.parametrize(
    "scheme", ["w4a16\0-zp", "é" * 999, "a" + "é" * 999, "w4a16\ud800"], ids=ascii
)
def test_a_scheme_of_strange_text(scheme):
    with raises(ValueError, "scheme"):
        nf.quantize(torch.ones(4, 4), scheme)


@pytest.mark.parametrize(
    ("weight", "kind", "parts"),
    [
        ([[1.0]], TypeError, ["weight must be a Tensor", "got list"]),
        (torch.ones(4), ValueError, ["must be [N, K]", "[4]"]),
        (torch.ones(4, 4).long(), ValueError, ["float32, float16 or bfloat16", "got int64"]),
        (torch.ones(4, 4).double(), ValueError, ["float32, float16 or bfloat16", "got float64"]),
        (torch.ones(0, 4), ValueError, ["N must be from 1", "got 0"]),
        (torch.ones(4, 0), ValueError, ["K must be from 1", "got 0"]),
        (torch.ones(1).expand(2**24, 2**24), ValueError, ["at most", "16777216"]),
        (torch.tensor([[1, torch.nan]]), ValueError, ["finite", "nan", "row 0, column 1"]),
        (torch.ones(4, 4, device="meta"), ValueError, ["must hold data", "meta"]),
        (torch.eye(4).to_sparse(), ValueError, ["must be dense", "sparse"]),
        (nf.pack(nf.quantize(torch.eye(4), "w4a16")), TypeError, ["plain", "PackedWeight"]),
    ],
)
def test_quantize(weight, kind, parts):
    with raises(kind, "quantize", *parts):
        nf.quantize(weight, "w4a16-g32")


@pytest.mark.parametrize(
    ("change", "kind", "parts"),
    [
        ({"scheme": 4}, TypeError, ["scheme must be a str", "got int"]),
        ({"scheme": "w4a16-g32"}, ValueError, ["zero_points need", "-zp", "got w4a16-g32"]),
        ({"codes": None}, TypeError, ["codes must be a Tensor", "got NoneType"]),
        ({"codes": u8(4, 64).int()}, ValueError, ["codes must be uint8", "got int32"]),
        ({"codes": u8(256)}, ValueError, ["codes must be a matrix", "[256]"]),
        ({"codes": u8(4, 64, value=16)}, ValueError, ["codes must be from 0 to 15", "got 16"]),
        ({"codes": u8(4, 65)}, ValueError, ["K = 65 needs G = 3", "got 2"]),
        ({"scales": torch.ones(2, 4)}, ValueError, ["[N, G] with N = 4", "got [2, 4]"]),
        ({"scales": u8(4, 2)}, ValueError, ["scales must be float32", "got uint8"]),
        ({"scales": torch.full((4, 2), torch.inf)}, ValueError, ["finite", "got inf"]),
        ({"zero_points": u8(2, 4)}, ValueError, ["shape of scales, [4, 2]", "got [2, 4]"]),
        ({"zero_points": u8(4, 2, value=16)}, ValueError, ["zero_points must be", "got 16"]),
        ({"zero_points": torch.ones(4, 2)}, ValueError, ["must be uint8", "got float32"]),
        ({"group_index": u8(64).long()}, ValueError, ["must be int32", "got int64"]),
        ({"group_index": u8(63).int()}, ValueError, ["K = 64", "got 63"]),
        ({"group_index": u8(64).int() + 2}, ValueError, ["from 0 to G - 1 = 1", "got 2"]),
        ({"group_index": u8(64).int() - 1}, ValueError, ["from 0 to G - 1 = 1", "got -1"]),
    ],
)
def test_quantized_weight(change, kind, parts):
    with raises(kind, "QuantizedWeight", *parts):
        replace(random_weight("w4a16-g32-zp", 4, 64, torch.float16), **change)


@pytest.mark.parametrize(
    ("scheme", "change", "kind", "parts"),
    [
        ("w2a16", {"codes": u8(4, 32, value=4)}, ValueError, ["from 0 to 3", "got 4"]),
        ("wfp8a16", {"codes": u8(4, 32, value=255)}, ValueError, ["not be NaN", "got 255"]),
        ("wfp8a16", {"zero_points": u8(4, 1)}, ValueError, ["zero_points need", "got wfp8a16"]),
        (
            "w8a16",
            {"scales": u8(4, 1).view(torch.float8_e4m3fn)},
            ValueError,
            ["got float8_e4m3fn"],
        ),
        ("mxfp4", {"scales": u8(4, 1)}, ValueError, ["must be float8_e8m0fnu", "got uint8"]),
        (
            "mxfp4",
            {"scales": u8(4, 1, value=255).view(torch.float8_e8m0fnu)},
            ValueError,
            ["finite", "nan"],
        ),
        ("nvfp4", {"scales": torch.ones(4, 2)}, ValueError, ["be float8_e4m3fn", "got float32"]),
        ("w4a16-fzp", {"zero_points": torch.ones(4, 1)}, ValueError, ["be float16", "got float32"]),
        (
            "w4a16-fzp",
            {"zero_points": u8(4, 1).half() / 0},
            ValueError,
            ["zero_points must be finite"],
        ),
        ("nvfp4", {"channel_scales": torch.ones(1)}, ValueError, ["N = 4", "got 1"]),
        ("nvfp4", {"channel_scales": torch.ones(4, 1)}, ValueError, ["a vector", "[4, 1]"]),
        ("nvfp4", {"channel_scales": torch.ones(4).half()}, ValueError, ["float32", "got float16"]),
        ("nvfp4", {"channel_scales": torch.zeros(4)}, ValueError, ["not be zero", "row 0"]),
        ("nvfp4", {"channel_scales": torch.ones(4) / 0}, ValueError, ["finite", "got inf"]),
        (
            "nvfp4",
            {"channel_scales": torch.full((4,), 1e-40)},
            ValueError,
            ["scales / channel_scales", "inf"],
        ),
        ("nvfp4", {"channel_scales": None}, ValueError, ["needs channel_scales", "got None"]),
        ("nvfp4", {"channel_scales_divide": "no"}, TypeError, ["must be a bool", "got str"]),
    ],
)
def test_quantized_weights_of_other_schemes(scheme, change, kind, parts):
    with raises(kind, "QuantizedWeight", *parts):
        replace(random_weight(scheme, 4, 32, torch.float16), **change)


def test_pack_and_dequantize():
    q = random_weight("w4a16-g32", 4, 64, torch.float16)
    with raises(TypeError, "pack: weight must be a QuantizedWeight, got Tensor"):
        nf.pack(torch.ones(4, 64))
    for device in ("meta", "gpu"):
        with raises(ValueError, "pack: device must be cpu or cuda, got", device):
            nf.pack(q, device)
    with raises(TypeError, "floating-point", "got torch.int8"):
        nf.pack(q, dtype=torch.int8)
    with raises(ValueError, "dequantize: dtype must be", "got int8"):
        q.dequantize(torch.int8)
    q.codes[1, 2] = 200  # After it was checked.
    for call in (q.dequantize, lambda: nf.pack(q)):
        with raises(ValueError, "from 0 to 15, got 200 at row 1, column 2"):
            call()


def test_linear(device):
    q = random_weight("w4a16-g128", 8, 256, torch.float16)
    x = torch.ones(2, 256, dtype=torch.float16, device=device)
    bias = x.new_ones(8)
    good = {"x": x, "weight": nf.pack(q, device), "bias": bias}
    for change, kind, parts in [
        ({"x": [1.0]}, TypeError, ["x must be a Tensor", "got list"]),
        ({"x": x[:, :255]}, ValueError, ["K = 256", "got [2, 255]"]),
        ({"x": x[:0, :0]}, ValueError, ["K = 256", "got [0, 0]"]),
        ({"x": x[0, 0]}, ValueError, ["K = 256", "got []"]),
        ({"x": x.double()}, ValueError, ["x must be float32, float16 or bfloat16", "got float64"]),
        ({"x": x.long()}, ValueError, ["x must be float32, float16 or bfloat16", "got int64"]),
        ({"x": x[:1].expand(2**40, 256)}, ValueError, ["at most", "rows", f"got {2**40}"]),
        ({"x": x.to("meta")}, ValueError, ["weight must be on x's device, meta", f"got {device}"]),
        ({"weight": q}, TypeError, ["weight must be a PackedWeight", "got QuantizedWeight"]),
        ({"weight": x}, TypeError, ["weight must be a PackedWeight", "got Tensor"]),
        ({"weight": good["weight"].to("meta")}, ValueError, ["x's device", "got meta"]),
        ({"bias": 1.0}, TypeError, ["bias must be a Tensor", "got float"]),
        ({"bias": bias[:7]}, ValueError, ["[N] = [8]", "got [7]"]),
        ({"bias": bias[None]}, ValueError, ["[N] = [8]", "got [1, 8]"]),
        ({"bias": bias.bfloat16()}, ValueError, ["x's type, float16", "got bfloat16"]),
        ({"bias": bias.to("meta")}, ValueError, ["bias must be on x's device", "got meta"]),
        ({"activation": "tanh"}, ValueError, ["relu, silu, gelu", 'got "tanh"']),
        ({"activation": torch.relu}, TypeError, ["activation must be a str", "got builtin"]),
    ]:
        with raises(kind, "linear", *parts):
            nf.linear(**{**good, **change})


@pytest.mark.gpu
def test_linear_across_devices_and_in_float32():
    q = random_weight("w4a16-g128", 8, 256, torch.float16)
    x = torch.ones(2, 256, dtype=torch.float16)
    with raises(ValueError, "weight must be on x's device, cuda:0, got cpu"):
        nf.linear(x.cuda(), nf.pack(q))
    with raises(ValueError, "weight must be on x's device, cpu, got cuda:0"):
        nf.linear(x, nf.pack(q, "cuda"))
    with raises(ValueError, "bias must be on x's device, cuda:0, got cpu"):
        nf.linear(x.cuda(), nf.pack(q, "cuda"), x[0, :8])
    with raises(ValueError, "float16 or bfloat16", "got float32", "cast"):
        nf.linear(x.cuda().float(), nf.pack(q, "cuda"))


def test_the_operator_checks_what_an_exported_program_gives_it():
    q = random_weight("w4a16-g128", 8, 256, torch.float16)
    x = torch.ones(2, 256, dtype=torch.float16)
    packed, layout = ops._pack(*q._operands(), "cpu")
    with raises(ValueError, "must be packed for cpu", "got one packed for cuda"):
        ops.linear(x, *ops._pack(*q._operands(), "cuda"), 8, None, None, False)
    with raises(ValueError, "reads up to version", "got version 999"):
        ops.linear(x, packed, re.sub(r":v\d+:", ":v999:", layout), 8, None, None, False)
    with raises(ValueError, f"must have {len(packed)} bytes", f"got {len(packed) - 1}"):
        ops.linear(x, packed[:-1], layout, 8, None, None, False)
    with raises(ValueError, "N = 8", "got 4"):
        ops.linear(x, packed, layout, 4, None, None, False)


@pytest.mark.parametrize(
    ("scheme", "rule"),
    [
        ("w4a16-as", "a static scale needs quantised activations"),
        ("w4a16-azp", "-azp needs integer activations"),
        ("wfp8afp8-azp", "-azp needs integer activations"),
        ("wfp8afp8-ag64", "must have 128 columns"),
        ("w4a8-ag128", "need wfp8afp8"),
        ("wfp8afp8-as-ag128", "a static scale excludes groups"),
        ("wfp8afp8-g64-ag128", "whole groups of activations"),
        ("w4a8-azp-as", "must be nvfp4"),
    ],
)
def test_activations_that_do_not_exist(scheme, rule):
    with raises(ValueError, rule, "got", scheme):
        nf.quantize(torch.ones(4, 4), scheme)


@pytest.mark.parametrize(
    ("scheme", "scale", "zero_point", "kind", "parts"),
    [
        ("w8a8-as", None, None, ValueError, ["needs input_scale", "calibration"]),
        ("w8a8-as-azp", 1, None, ValueError, ["needs input_zero_point"]),
        ("w8a8", 1, None, ValueError, ["w8a8 has no static input_scale"]),
        ("w8a8-as", 1, 0, ValueError, ["has no static input_zero_point"]),
        ("w8a8-as", 0, None, ValueError, ["at least 2^-126", "got 0"]),
        ("w8a8-as", -1.0, None, ValueError, ["at least 2^-126", "got -1"]),
        ("w8a8-as", torch.nan, None, ValueError, ["must be finite", "nan"]),
        ("w8a8-as", torch.ones(2), None, ValueError, ["one element", "got [2]"]),
        ("w8a8-as", "1", None, TypeError, ["input_scale must be a float", "got str"]),
        ("w4a4-as-azp", 1, 8, ValueError, ["from -8 to 7", "got 8"]),
        ("w8a8-as-azp", 1, 2**40, ValueError, ["input_zero_point", f"got {2**40}"]),
        ("w8a8-as-azp", 1, 0.5, TypeError, ["input_zero_point must be", "got float"]),
    ],
)
def test_static_scales(scheme, scale, zero_point, kind, parts):
    with raises(kind, *parts):
        nf.quantize(torch.ones(4, 4), scheme, input_scale=scale, input_zero_point=zero_point)


def test_conversion_has_no_calibration_for_static_scales():
    with raises(ValueError, "needs input_scale", "calibration"):
        nf.quantize_(torch.nn.Sequential(torch.nn.Linear(4, 4)), "w8a8-as")


def test_weights_that_cannot_take_quantised_activations():
    with raises(ValueError, "K must be at most 65536", "got 65537"):
        nf.quantize(torch.ones(1, 65537), "w8a8")
    with raises(ValueError, "K must be at most 65536", "padded"):
        nf.quantize(torch.ones(1, 65536), "w8a8-g24")
    with raises(ValueError, "exclude a group_index", "wfp8afp8-g128-ag128"):
        random_weight("wfp8afp8-g128-ag128", 4, 64, torch.float16, group_index=u8(64).int())


def test_activations_that_are_already_quantised(device):
    weight, symmetric, unquantized = (
        nf.pack(random_weight(scheme, 8, 64, torch.float16), device)
        for scheme in ("w8a8-azp", "w8a8", "w8a16")
    )
    floats = torch.ones(2, 64, dtype=torch.bfloat16, device=device)
    x = nf.quantize_activations(floats, weight)
    for change, kind, parts in [
        ({"codes": x.codes.byte()}, ValueError, ["codes of x must be int8", "got uint8"]),
        ({"codes": x.codes[:, :63]}, ValueError, ["K = 64", "got [2, 63]"]),
        ({"scales": x.scales.half()}, ValueError, ["scales of x must be float32", "got float16"]),
        (
            {"scales": x.scales[:, 0]},
            ValueError,
            ["scales of x must be [..., groups] = [2, 1]", "got [2]"],
        ),
        ({"scales": x.scales[:1]}, ValueError, ["= [2, 1]", "got [1, 1]"]),
        ({"scales": x.scales.to("meta")}, ValueError, ["scales must be on x's device", "meta"]),
        ({"scales": 1.0}, TypeError, ["scales must be a Tensor", "got float"]),
        ({"scales": x.scales.clone().requires_grad_()}, NotImplementedError, ["no gradient"]),
        ({"zero_points": None}, ValueError, ["zero_points exactly if", "got None"]),
        ({"zero_points": x.zero_points.long()}, ValueError, ["must be int32", "got int64"]),
        ({"dtype": torch.float64}, ValueError, ["dtype of x must be", "got float64"]),
    ]:
        with raises(kind, *parts):
            nf.linear(replace(x, **change), weight).sum().backward()
    with raises(ValueError, "zero_points exactly if", "got some with w8a8"):
        nf.linear(x, symmetric)
    with raises(TypeError, "fast_accum must be a bool", "got str"):
        nf.linear(x, weight, fast_accum="no")
    with raises(ValueError, "linear", "must have quantised activations, got w8a16"):
        nf.linear(x, unquantized)
    with raises(ValueError, "quantize_activations", "must have quantised activations, got w8a16"):
        nf.quantize_activations(floats, unquantized)
    with raises(ValueError, "quantize_activations", "K = 64", "got [2, 63]"):
        nf.quantize_activations(floats[:, 1:], weight)


def test_the_cpu_refuses_zero_points_of_x_that_are_no_codes():
    weight = nf.pack(random_weight("w8a8-azp", 8, 64, torch.float16))
    x = nf.quantize_activations(torch.ones(2, 64), weight)
    x.zero_points[1] = 128
    with raises(ValueError, "from -128 to 127, got 128 at row 1"):
        nf.linear(x, weight)


def test_an_output_too_large_to_allocate():
    weight = nf.pack(random_weight("w4a16", 2**17, 1, torch.float16))
    with raises(RuntimeError, "could not allocate [1073741824, 131072]", "out of memory"):
        nf.linear(torch.ones(1, 1).expand(2**30, 1), weight)


def test_a_copy_of_x_too_large_to_allocate():
    weight = nf.pack(random_weight("w4a16", 1, 2**17, torch.float16))
    with raises(RuntimeError, "could not allocate [2, 536870912, 131072]", "out of memory"):
        nf.linear(torch.ones(2, 1, 1).expand(2, 2**29, 2**17), weight)


@pytest.mark.parametrize("name", ["x", "bias"])
@pytest.mark.parametrize("view", [slice(8), slice(8, None), slice(None, None, 2)])
def test_an_operand_whose_storage_was_freed(device, name, view):
    weight = nf.pack(random_weight("w4a16", 8, 8, torch.float16), device)
    operands = {key: torch.ones(16, device=device).half()[view] for key in ("x", "bias")}
    operands[name].untyped_storage().resize_(0)
    with raises(ValueError, f"linear: {name} must have data", "storage was freed"):
        nf.linear(weight=weight, **operands)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_x_that_is_not_dense_raises_pytorchs_error():
    weight, x = nf.pack(random_weight("w4a16", 8, 8, torch.float16)), torch.ones(2, 8)
    nested = (torch.nested.nested_tensor([x], layout=way) for way in (torch.strided, torch.jagged))
    for other in (x.to_sparse(), *nested):
        with pytest.raises(NotImplementedError):
            nf.linear(other, weight)


def test_a_bad_activation_names_its_operation():
    q, x = random_weight("w4a16", 8, 8, torch.float16), torch.ones(2, 8)
    with pytest.raises(ValueError, match=r"^linear: the activation"):
        nf.linear(x, nf.pack(q), activation="tanh")
    with pytest.raises(ValueError, match=r"^grouped_linear: the activation"):
        nf.grouped_linear(x, nf.pack([q]), torch.tensor([2]).int(), activation="tanh")


def test_module_and_conversion():
    weight = nf.pack(random_weight("w4a16", 8, 64, torch.float16))
    with raises(TypeError, "Linear: weight must be a PackedWeight, got int"):
        nf.Linear(64, 8)
    with raises(ValueError, "Linear: bias must be [N] = [8], got [64]"):
        nf.Linear(weight, torch.ones(64))
    with raises(TypeError, "quantize_: model must be a Module, got str"):
        nf.quantize_("gpt2", "w4a16")
    with raises(TypeError, "quantize_: filter must be callable, got list"):
        nf.quantize_(torch.nn.ReLU(), "w4a16", ["lm_head"])
    with raises(NotImplementedError, "PackedWeight", "aten.mm", "filter"):
        weight @ torch.ones(64, 2, dtype=torch.float16)
    with raises(TypeError, "data must be a PackedWeight on cpu, got Tensor", "replace"):
        weight.data = torch.ones(8, 64)
    with raises(TypeError, "must be PackedWeights, got PackedWeight and Tensor"):
        weight.copy_(torch.ones(8, 64))
    with raises(ValueError, "copy_: the source must have the layout", "got", "g32"):
        weight.copy_(nf.pack(random_weight("w4a16-g32", 8, 64, torch.float16)))
