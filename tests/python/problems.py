"""Random operands, and a runner that poisons the output and guards the memory round it."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import torch

import needlefish as nf
from reference import code_bits, code_values, element, expect, group_size, is_integer, sharing_rows

ops = torch.ops.needlefish

GUARD = 4096  # Elements on each side of an operand.
GUARD_VALUE = 12288.0

FP4_SCALE_TYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
# One scheme for each way of decoding. The hard cases run on these, and so share their GPU kernels.
DECODERS = ["w4a16-g128", "w4a16-g64-fzp", "w8a16-g128-zp", "wfp8a16-b128x128", "nvfp4", "mxfp4"]
# Every element, with every kind of scale and zero point.
SCHEMES = [
    f"w{bits}a16{scales}{zero_points}"
    for bits in ["2", "3", "4", "8", "fp8"]
    for scales in ["", "-t", "-g24", "-g32", "-b16x128"]
    for zero_points in (["", "-zp", "-fzp"] if bits.isdigit() else [""])
] + list(FP4_SCALE_TYPES)


def random_signs(shape):
    return torch.randint(2, shape) * 2 - 1


def random_sizes(shape, exact, powers_of_two):
    if not exact:
        return 0.25 + torch.rand(shape)
    return 2 ** torch.randint(3, shape) if powers_of_two else torch.randint(1, 4, shape)


def random_codes(scheme, shape, exact):
    if element(scheme) != "fp8":
        return torch.randint(2 ** code_bits(scheme), shape, dtype=torch.uint8)
    values = code_values(scheme)
    usable = (values.abs() < 32) & (values % 0.125 == 0) if exact else values.isfinite()
    codes = usable.nonzero()[:, 0].to(torch.uint8)
    return codes[torch.randint(len(codes), shape, dtype=torch.int32)]


def random_zero_points(scheme, shape, scale_type, exact):
    if "-fzp" not in scheme:
        return random_codes(scheme, shape, exact) if "-zp" in scheme else None
    count = 2 ** code_bits(scheme)
    if exact:  # Eight bits leave bfloat16 no room for halves.
        halves = torch.randint(2, shape) / 2 if count < 256 else 0
        return (torch.randint(count, shape) + halves).to(scale_type)
    return (count * (1.5 * torch.rand(shape) - 0.25)).to(scale_type)  # Some lie outside the codes.


def random_weight(
    scheme, n, k, scale_type, exact=False, group_index=None, groups=None, channel_scales=None
):
    """Weights of about 0.1. With `exact`, any 16-bit float holds each, and all share a coarse grid.

    FP4 ignores `scale_type`. `channel_scales` is "none", "multiply" or "divide"; by default they
    divide in nvfp4, and are absent otherwise.
    """
    channel_scales = channel_scales or ("divide" if scheme == "nvfp4" else "none")
    scale_type = FP4_SCALE_TYPES.get(scheme, scale_type)
    shape = (n, groups or math.ceil(k / group_size(scheme, k)))
    shared = torch.arange(n) // sharing_rows(scheme, n)

    typical_code = 2 ** (code_bits(scheme) - 1) if is_integer(scheme) or not exact else 8
    scales = random_sizes(shape, exact, element(scheme) == "8" or scheme == "mxfp4")
    scales = scales / (8 * typical_code) * (1 if scheme == "mxfp4" else random_signs(shape))
    channels = None
    if channel_scales != "none":
        scales = scales * 2.0**12
        channels = random_signs((n,)) * random_sizes((n,), exact, powers_of_two=True)
        channels = channels * 2.0 ** (12 if channel_scales == "divide" else -12)
    zero_points = random_zero_points(scheme, shape, scale_type, exact)
    return nf.QuantizedWeight(
        scheme,
        random_codes(scheme, (n, k), exact),
        scales[shared].to(scale_type),
        None if zero_points is None else zero_points[shared],
        group_index,
        channels,
        channel_scales == "divide",
    )


def random_values(shape, dtype, device, exact=False):
    if exact:
        return torch.randint(-3, 4, shape, device=device).to(dtype)
    return torch.randn(shape, device=device).to(dtype)


def among_nans(tensor):
    """A copy with NaN before it, after it, and between its rows, which stay aligned."""
    matrix = torch.atleast_2d(tensor)
    rows, columns = matrix.shape
    stride = (columns // 8 + 1) * 8
    memory = tensor.new_full((rows * stride + 2 * GUARD,), math.nan)
    view = memory.as_strided(matrix.shape, (stride, 1), GUARD).copy_(matrix)
    return view if tensor.dim() == 2 else view[0]


@dataclass
class Problem:
    """One call of linear.

    A bound that allows for the worst rounding grows with K until it could hide a lost tile. So
    problems are also made `exact`: small integers, whose sums round in no order of adding.
    """

    x: torch.Tensor
    q: nf.QuantizedWeight
    bias: torch.Tensor | None = None
    activation: str | None = None
    exact: bool = False

    @cached_property
    def weight(self):
        return nf.pack(self.q, self.x.device)

    @cached_property
    def expected(self):
        return expect(self.x, self.q, self.bias, self.activation, self.exact)

    def __str__(self):
        return (
            f"x {list(self.x.shape)} {self.x.dtype} strides {self.x.stride()}, {self.q} with "
            f"{self.q.scales.dtype} scales, activation {self.activation}, exact {self.exact}"
        )

    def chosen_configuration(self):
        m = self.x.numel() // self.q.shape[1]
        return ops._chosen_configuration(self.weight._layout, max(m, 1), self.x.device.index)

    def linear(self):
        return nf.linear(self.x, self.weight, self.bias, self.activation)

    def run(self, configuration=None):
        """Returns y, and the guard bands that lay round it."""
        shape = (*self.x.shape[:-1], self.q.shape[0])
        memory = self.x.new_full((math.prod(shape) + 2 * GUARD,), GUARD_VALUE)
        y = memory[GUARD:-GUARD].view(shape).fill_(math.nan)
        packed, layout = self.weight._bytes, self.weight._layout
        ops._linear_into(y, self.x, packed, layout, self.bias, self.activation, configuration)
        return y, torch.cat((memory[:GUARD], memory[-GUARD:]))

    def check(self, configuration=None):
        y, guards = self.run(configuration)
        name = configuration or (self.chosen_configuration() if self.x.is_cuda else "cpu")
        self.expected.check(y, f"{name}: {self}")
        assert (guards == GUARD_VALUE).all(), f"{name}: {self}: wrote outside y"


def problem(
    device, dtype, m, n, k, scheme="w4a16-g128", scale_type=None, activation=None, exact=False, **kw
):
    """Scales default to x's type, so that most GPU tests share their kernels."""
    q = random_weight(scheme, n, k, scale_type or dtype, exact, **kw)
    x = among_nans(random_values((m, k), dtype, device, exact))
    bias = among_nans(random_values((n,), dtype, device, exact))
    return Problem(x, q, bias, activation, exact)


def both_kinds(*args, **kwargs):
    return [problem(*args, **kwargs, exact=exact) for exact in (True, False)]


def precompile(cases):
    """Compiles for (problem, configuration) pairs side by side: each takes most of a second."""
    jobs = {(p.weight._layout, p.x.dtype, p.activation, name): p for p, name in cases}

    def compile_one(key):
        layout, dtype, activation, name = key
        if activation is None:
            ops._precompile(layout, dtype, name, 0)
        else:  # Only a call names an activation.
            jobs[key].run(name)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_one, jobs))


def check_all(problems):
    precompile((p, p.chosen_configuration()) for p in problems if p.x.is_cuda)
    for p in problems:
        p.check()
