"""A call of `linear` that poisons its output, guards the memory round it, and checks itself."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

import needlefish as nf
from operands import (
    can_fold,
    random_values,
    random_weight,
    random_x,
)
from reference import (
    FINE_TABLES,
    GATE_FACTORS,
    activation_element,
    element,
    expect,
    quantize_tokens,
)

ops = torch.ops.needlefish

GUARD = 4096  # Elements on each side of an operand.
GUARD_VALUE = 12288.0

VIEWS = {
    "column slice": lambda new, m, k: new(m, 2 * k)[:, 8 : 8 + k],
    "odd row stride": lambda new, m, k: new(m, k + 3)[:, :k],
    "every other column": lambda new, m, k: new(m, 2 * k)[:, ::2],
    "transposed": lambda new, m, k: new(k, m).T,
    "off by one": lambda new, m, k: new(m * k + 1)[1:].view(m, k),
    "broadcast row": lambda new, m, k: new(1, k).expand(m, k),
    "broadcast column": lambda new, m, k: new(m, 1).expand(m, k),
    "overlapping rows": lambda new, m, k: new(8 * m + k).as_strided((m, k), (8, 1)),
    "vector": lambda new, m, k: new(k),
    "batch": lambda new, m, k: new(2, 1, m, k),
    "last token": lambda new, m, k: new(m, 3, k)[:, -1:],
    "swapped batch": lambda new, m, k: new(3, m, k).transpose(0, 1),
    "empty batch": lambda new, m, k: new(3, 0, m, k),
}


def between_bands(tensor, filler, offset=0):
    """A contiguous copy with `filler` on both sides, `offset` elements past an aligned address."""
    memory = tensor.new_full((tensor.numel() + offset + 2 * GUARD,), filler)
    return memory[GUARD + offset : -GUARD].view(tensor.shape).copy_(tensor)


def guarded_tokens(x, offset=0):
    """A copy among values that would spoil any sum. The byte 127 is NaN in FP8."""
    return nf.QuantizedActivations(
        between_bands(x.codes.view(torch.int8), 127, offset).view(x.codes.dtype),
        between_bands(x.scales, math.nan, offset),
        None if x.zero_points is None else between_bands(x.zero_points, 2**20, offset),
        x.dtype,
    )


def among_nans(tensor):
    """A copy with NaN before it, after it, and between its rows, which stay aligned."""
    matrix = torch.atleast_2d(tensor)
    rows, columns = matrix.shape
    stride = (columns // 8 + 1) * 8
    memory = tensor.new_full((rows * stride + 2 * GUARD,), math.nan)
    view = memory.as_strided(matrix.shape, (stride, 1), GUARD).copy_(matrix)
    return view if tensor.dim() == 2 else view[0]


def run_guarded(write, like, shape):
    """Has `write` fill a poisoned y. Returns y, and the guard bands that lay round it."""
    memory = like.new_full((math.prod(shape) + 2 * GUARD,), GUARD_VALUE)
    y = memory[GUARD:-GUARD].view(shape).fill_(math.nan)
    write(y)
    return y, torch.cat((memory[:GUARD], memory[-GUARD:]))


def output_columns(n, activation):
    return n // 2 if activation in GATE_FACTORS else n


@dataclass
class Problem:
    """One call of linear.

    A bound that allows for the worst rounding grows with K until it could hide a lost tile. So
    problems are also made `exact`: small integers, whose sums round in no order of adding.

    If `prequantized`, the call is given x's codes and scales, as the reference makes them.
    """

    x: torch.Tensor
    q: nf.QuantizedWeight
    bias: torch.Tensor | None = None
    activation: str | None = None
    exact: bool = False
    prequantized: bool = False
    fast_accum: bool = False
    residual: torch.Tensor | None = None

    @cached_property
    def weight(self):
        return nf.pack(self.q, self.x.device)

    @cached_property
    def operand(self):
        return guarded_tokens(quantize_tokens(self.x, self.q)) if self.prequantized else self.x

    @cached_property
    def _answers(self):
        return {}

    @property
    def expected(self):
        """Of linear(), whichever kernel that chooses."""
        return self.answer(self.folds())

    def folds(self, configuration=None):
        if not self.x.is_cuda or not can_fold(self.q):
            return False
        return (configuration or self.chosen_configuration()).endswith("-fold")

    def answer(self, folds=False, floats=False):
        """What a kernel that `folds` may return, the others may too. See reference.expect."""
        if (folds, floats) not in self._answers:
            self._answers[folds, floats] = expect(
                self.x if floats else self.operand,
                self.q,
                self.bias,
                self.activation,
                self.exact,
                fast_accum=self.fast_accum,
                folds=folds,
                floats=floats,
                residual=self.residual,
            )
        return self._answers[folds, floats]

    def __str__(self):
        return (
            f"x {list(self.x.shape)} {self.x.dtype} strides {self.x.stride()}, {self.q} with "
            f"{self.q.scales.dtype} scales, activation {self.activation}, exact {self.exact}, "
            f"prequantized {self.prequantized}, fast_accum {self.fast_accum}"
        )

    def configurations(self):
        return ops._configurations(self.weight._layout, self.x.device.index, self.fast_accum)

    def chosen_configuration(self):
        m = max(self.x.numel() // self.q.shape[1], 1)
        return ops._chosen_configuration(
            self.weight._layout, m, self.x.device.index, self.fast_accum
        )

    def linear(self):
        return nf.linear(
            self.operand,
            self.weight,
            self.bias,
            self.activation,
            fast_accum=self.fast_accum,
            residual=self.residual,
        )

    def run(self, configuration=None):
        """Returns y, and the guard bands that lay round it."""
        shape = (*self.x.shape[:-1], output_columns(self.q.shape[0], self.activation))
        x, tokens = self.operand, ()
        if self.prequantized:
            x, *tokens = x.codes, x.scales, x.zero_points
        options = (self.bias, self.activation, configuration, self.fast_accum)
        operands = (x, self.weight._bytes, self.weight._layout, *options, *tokens)
        return run_guarded(
            lambda y: ops._linear_into(y, *operands, residual=self.residual), self.x, shape
        )

    @property
    def kernel_key(self):
        """Problems that agree on it share their kernels."""
        return (
            self.weight._layout,
            self.x.dtype,
            self.activation,
            self.fast_accum,
            self.residual is None,
        )

    def compile(self, configuration):
        if self.activation is None and self.residual is None:
            ops._precompile(self.weight._layout, self.x.dtype, configuration, 0, self.fast_accum)
        else:  # Only a call names an activation or a residual.
            self.run(configuration)

    def check(self, configuration=None):
        y, guards = self.run(configuration)
        name = configuration or (self.chosen_configuration() if self.x.is_cuda else "cpu")
        folds = self.folds(name)
        self.answer(folds).check(y, f"{name}: {self}")
        if activation_element(self.q.scheme) != "16" and not self.exact:
            self.answer(folds, floats=True).check(y, f"{name}: {self}: against x itself")
        assert (guards == GUARD_VALUE).all(), f"{name}: {self}: wrote outside y"


def problem(
    device,
    dtype,
    m,
    n,
    k,
    scheme="w4a16-g128",
    scale_type=None,
    activation=None,
    exact=False,
    prequantized=False,
    fast_accum=False,
    **kw,
):
    """Scales default to x's type, so that most GPU tests share their kernels."""
    q = random_weight(scheme, n, k, scale_type or dtype, exact, **kw)
    x = among_nans(random_x(scheme, m, k, dtype, device, exact, fast_accum))
    bias = among_nans(random_values((n,), dtype, device, exact))
    return Problem(x, q, bias, activation, exact, prequantized, fast_accum)


def both_kinds(*args, **kwargs):
    """An exact problem, if the element allows one, and a problem that rounds."""
    problems = [problem(*args, **kwargs, exact=exact) for exact in (True, False)]
    return problems[1:] if element(problems[0].q.scheme) in FINE_TABLES else problems


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()
    return graph, output
