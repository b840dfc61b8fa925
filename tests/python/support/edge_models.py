"""Layers written with PyTorch's quantisers, and what the tests of `lower` ask of programs."""

import torch
import torch.ao.quantization.fx._decomposed  # Defines the operators.
from torch import nn
from torch.nn import functional

import needlefish as nf

decomposed = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


def per_token(x):
    scales, zero_points = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
    codes = decomposed.quantize_per_token(x, scales, zero_points, *INT8)
    return decomposed.dequantize_per_token(codes, scales, zero_points, *INT8, x.dtype)


def per_tensor(x, scale, zero_point):
    codes = decomposed.quantize_per_tensor(x, scale, zero_point, *INT8)
    return decomposed.dequantize_per_tensor(codes, scale, zero_point, *INT8, out_dtype=x.dtype)


class Layer(nn.Module):
    """`after(linear(before(x)))`. The shape of `scales` says how the weight is quantised."""

    def __init__(self, codes, scales, zero_points=None, bias=None, before=None, after=None):
        super().__init__()
        self.tensor_scale = scales.item() if scales.dim() == 0 else None
        for name, tensor in {"codes": codes, "scales": scales, "zero_points": zero_points}.items():
            self.register_buffer(name, tensor)
        self.bias = None if bias is None else nn.Parameter(bias)
        self.before, self.after = before or nn.Identity(), after or nn.Identity()

    def weight(self, dtype):
        stored = (self.codes, self.scales, self.zero_points)
        limits = torch.iinfo(self.codes.dtype)
        codes = (limits.min, limits.max, self.codes.dtype)
        if self.scales.dim() == 0:
            return decomposed.dequantize_per_tensor(self.codes, self.tensor_scale, 0, *codes)
        if self.scales.dim() == 1:
            return decomposed.dequantize_per_channel(*stored, 0, *codes).to(dtype)
        group_size = self.codes.shape[1] // self.scales.shape[1]
        return decomposed.dequantize_per_channel_group(*stored, *codes, group_size, dtype)

    def forward(self, x):
        x = self.before(x)
        return self.after(functional.linear(x, self.weight(x.dtype), self.bias))


def random_layer(n, k, bits, scale_shape, dtype=torch.float32, **options):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (n, k), dtype=torch.int8)
    scales = (0.5 + torch.rand(scale_shape)) / 2**bits
    return Layer(codes, scales, bias=torch.randn(n).to(dtype), **options)


def export(model, x, decompose=False):
    """The first dimension of x is dynamic."""
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    return program.run_decompositions() if decompose else program


def lower(model, x, decompose=False):
    return nf.lower(export(model, x, decompose))


def operators(program):
    """In order, but for those that compute sizes."""
    names = [str(getattr(node.target, "overloadpacket", "")) for node in program.graph.nodes]
    return [name for name in names if name not in ("", "aten.sym_size")]


def schemes(program):
    calls = [node for node in program.graph.nodes if str(node.target).startswith("needlefish.")]
    return [node.args[2].split(":")[2] for node in calls]


def assert_within_one_step(y, expected, step):
    """Only a sum that lies next to a tie may round the other way."""
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    steps = ((y.double() - expected.double()) / step).abs()
    assert steps.max() < 1.001
    assert (steps > 0.001).sum() <= 1 + y.numel() // 100
