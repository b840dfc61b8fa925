"""w16a16: prepacked on the CPU, and plain rows for PyTorch's BLAS on a GPU."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import needlefish as nf
from needlefish._core import blas
from needlefish._core.packed_weight import _wrap

each_weight_type = pytest.mark.parametrize(
    "weight_type", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


def check_product(y, x, weight, bias):
    """Against ReLU in float64. A GPU may round the weight, and the sum before its bias."""
    x, weight, bias = (tensor.cpu().double() for tensor in (x, weight, bias))
    exact = functional.linear(x, weight, bias).relu()
    magnitude = functional.linear(x.abs(), weight.abs(), bias.abs())
    unit = torch.finfo(y.dtype).eps / 2
    share = (x.shape[-1] + 2) * 2.0**-24 + (2 * unit if y.is_cuda else 0)
    assert ((y.cpu() - exact).abs() <= share * magnitude + unit * exact + 2.0**-24).all()


@each_weight_type
def test_one_weight_serves_every_type_of_x(device, dtype, weight_type):
    weight = torch.randn(70, 232).to(weight_type)
    packed = nf.pack(nf.quantize(weight, "w16a16"), device)
    bias = torch.randn(70).to(device, dtype)
    assert packed.nbytes < 1.5 * weight.nbytes
    for m in [0, 1, 5, 40]:
        x = torch.randn(m, 232).to(device, dtype)
        check_product(nf.linear(x, packed, bias, "relu"), x, weight, bias)


@each_weight_type
def test_the_bits_survive_moving_and_saving(device, weight_type):
    weight = torch.randn(37, 17).to(weight_type).T
    q = nf.quantize(weight, "w16a16")
    assert q.codes.dtype == weight_type
    assert torch.equal(q.dequantize(torch.float64), weight.double())
    layer = nf.Linear(nf.pack(q)).to(device)
    loaded = nf.quantize_(nn.Linear(37, 17, bias=False), "w16a16")
    loaded.load_state_dict(layer.state_dict())
    for each in (layer, loaded, copy.deepcopy(layer).cpu(), pickle.loads(pickle.dumps(layer))):
        assert each.weight.unpack() == q


def test_the_gpu_form_runs_on_any_device():
    weight, x, bias = torch.randn(9, 20).bfloat16(), torch.randn(3, 20), torch.randn(9)
    q = nf.quantize(weight, "w16a16")
    packed, layout = blas.pack(q)
    rows = _wrap(packed, q.shape, layout, q.scheme, weight.dtype)
    assert rows.unpack() == q
    check_product(nf.linear(x, rows, bias, "relu"), x, weight, bias)
    compiled = torch.compile(nf.Linear(rows, bias), fullgraph=True, backend="aot_eager")
    check_product(compiled(x).relu(), x, weight, bias)
    with pytest.raises(ValueError, match=r"K = 20, got torch.float32 \[3, 19\]"):
        nf.linear(x[:, 1:], rows)
    with pytest.raises(ValueError, match="got 'tanh'"):
        nf.linear(x, rows, activation="tanh")
    with pytest.raises(ValueError, match="quantised activations, got w16a16"):
        nf.quantize_activations(x, rows)


def gpu_form(weight):
    packed, layout = blas.pack(nf.quantize(weight, "w16a16"))
    return _wrap(packed, weight.shape, layout, "w16a16", weight.dtype)


def test_the_gpu_form_checks_what_other_weights_do():
    rows, x = gpu_form(torch.randn(4, 8)), torch.randn(3, 8)
    with pytest.raises(ValueError, match=r"shape \[4, 8\], got \[8, 4\]"):
        rows.copy_(gpu_form(torch.randn(8, 4)))
    for bias in (torch.ones(1), torch.ones(()), torch.ones(3, 4)):
        with pytest.raises(ValueError, match=r"bias must be \[N\] = \[4\]"):
            nf.linear(x, rows, bias)
    with pytest.raises(ValueError, match="bias must be on x's device"):
        nf.linear(x, rows, torch.ones(4, device="meta"))
    with pytest.raises(ValueError, match="bias must have x's type"):
        nf.linear(x.bfloat16(), rows, torch.ones(4))
    with torch.autocast("cpu"):
        assert nf.linear(x.bfloat16(), rows, torch.ones(4)).dtype == torch.bfloat16
    y = nf.linear(x.requires_grad_(), rows)
    rows.copy_(gpu_form(torch.randn(4, 8)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_codes_must_be_finite_floats_of_the_scales_type():
    ones = torch.ones(2, 1)
    with pytest.raises(ValueError, match="codes must be float32, got float16"):
        nf.QuantizedWeight("w16a16", torch.ones(2, 3).half(), ones)
    with pytest.raises(ValueError, match="scales of w16a16 must be 1, got 2"):
        nf.QuantizedWeight("w16a16", torch.ones(2, 3), 2 * ones)
    with pytest.raises(ValueError, match="must be finite, got inf"):
        nf.quantize(ones / 0, "w16a16")
