"""Random operands, and a runner that poisons the output and guards the memory round it."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import torch

import needlefish as nf
from reference import expect, group_size

ops = torch.ops.needlefish

GUARD = 4096  # Elements on each side of an operand.
GUARD_VALUE = 12288.0


def random_weight(scheme, n, k, scale_type, exact=False, group_index=None, groups=None):
    """With `exact`, each weight is a multiple of 1/64 that any 16-bit float holds."""
    groups = groups or math.ceil(k / group_size(scheme, k))
    signs = torch.randint(2, (n, groups)) * 2 - 1
    sizes = torch.randint(1, 4, (n, groups)) if exact else 0.25 + torch.rand(n, groups)
    zero_points = torch.randint(16, (n, groups), dtype=torch.uint8) if "-zp" in scheme else None
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    scales = (signs * sizes / 64).to(scale_type)
    return nf.QuantizedWeight(scheme, codes, scales, zero_points, group_index)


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
