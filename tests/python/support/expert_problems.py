"""Random calls of grouped_linear and of a block of experts, each with its answer."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch

import needlefish as nf
from operands import random_values, random_weight, random_x
from problems import (
    GUARD_VALUE,
    among_nans,
    between_bands,
    guarded_tokens,
    ops,
    output_columns,
    run_guarded,
)
from reference import (
    GATE_FACTORS,
    SINGLE,
    Expected,
    activation_element,
    exact_weight,
    expect,
    float_sums_error,
    quantize_tokens,
    rounded,
)

DISTINCT_EXPERTS = 7  # More repeat, with biases of their own. No power of two is a multiple.


def offsets_of(counts):
    return torch.tensor(counts).cumsum(0, dtype=torch.int32)


def random_experts(scheme="w4a16-g32", count=4, n=48, k=64, scale_type=torch.float16, **options):
    distinct = min(count, DISTINCT_EXPERTS)
    experts = [random_weight(scheme, n, k, scale_type, **options) for _ in range(distinct)]
    return [experts[e % distinct] for e in range(count)]


@dataclass
class GroupedProblem:
    """One call of grouped_linear. See problems.Problem."""

    x: torch.Tensor
    experts: list
    offsets: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str | None = None
    exact: bool = False
    fast_accum: bool = False
    prequantized: bool = False

    @cached_property
    def weight(self):
        return nf.pack(self.experts, self.x.device)

    @cached_property
    def tokens(self):
        """Each expert's rows as it would quantise them, and the spare rows as the last would."""
        ends = [0, *self.offsets.tolist()[:-1], len(self.x)]
        runs = zip(pairwise(ends), self.experts, strict=True)
        parts = [quantize_tokens(self.x[begin:end], q) for (begin, end), q in runs]
        arrays = zip(*((t.codes, t.scales, t.zero_points) for t in parts), strict=True)
        joined = (None if each[0] is None else torch.cat(each) for each in arrays)
        return guarded_tokens(nf.QuantizedActivations(*joined, self.x.dtype))

    @property
    def shape(self):
        return len(self.x), output_columns(self.experts[0].shape[0], self.activation)

    @cached_property
    def _answers(self):
        return {}

    def answer(self, folds):
        """Rows that no expert takes are zero."""
        if folds not in self._answers:
            value, bound = self.x.new_zeros((2, *self.shape), dtype=torch.float64)
            for e, (begin, end) in enumerate(pairwise([0, *self.offsets.tolist()])):
                if begin < end:
                    bias = None if self.bias is None else self.bias[e]
                    operands = (self.x[begin:end], self.experts[e], bias, self.activation)
                    own = expect(*operands, self.exact, fast_accum=self.fast_accum, folds=folds)
                    value[begin:end], bound[begin:end] = own.value, own.bound
            self._answers[folds] = Expected(value, bound)
        return self._answers[folds]

    @property
    def expected(self):
        """Of grouped_linear, whichever kernel that chooses."""
        return self.answer(self.x.is_cuda and any("-fold" in n for n in self.configurations()))

    def __str__(self):
        return (
            f"x {list(self.x.shape)} {self.x.dtype} strides {self.x.stride()}, {len(self.experts)} "
            f"of {self.experts[0]}, activation {self.activation}, exact {self.exact}, "
            f"fast_accum {self.fast_accum}, prequantized {self.prequantized}"
        )

    def configurations(self):
        layout = self.weight._layout
        return ops._grouped_configurations(layout, self.x.device.index, self.fast_accum)

    def grouped_linear(self):
        x = self.tokens if self.prequantized else self.x
        operands = (x, self.weight, self.offsets, self.bias, self.activation)
        return nf.grouped_linear(*operands, fast_accum=self.fast_accum)

    @property
    def kernel_key(self):
        return self.weight._layout, self.x.dtype, self.activation, self.fast_accum

    def run(self, configuration=None):
        x, tokens = self.x, ()
        if self.prequantized:
            x, *tokens = self.tokens.codes, self.tokens.scales, self.tokens.zero_points
        operands = (x, self.weight._bytes, self.weight._layout, self.offsets, self.bias)
        options = (self.activation, configuration, self.fast_accum, *tokens)
        return run_guarded(
            lambda y: ops._grouped_linear_into(y, *operands, *options), self.x, self.shape
        )

    compile = run  # Only a call compiles.

    def check(self, configuration=None):
        y, guards = self.run(configuration)
        label = f"{configuration or 'chosen'}: {self}"
        expected = self.answer("-fold" in configuration) if configuration else self.expected
        expected.check(y, label)
        assert (guards == GUARD_VALUE).all(), f"{label}: wrote outside y"


def grouped_problem(
    device, dtype, experts, counts, activation=None, exact=False, spare=0, fast_accum=False
):
    """`spare` rows of NaN follow the last expert's."""
    n, k = experts[0].shape
    x = random_x(experts[0].scheme, sum(counts) + spare, k, dtype, device, exact, fast_accum)
    x[sum(counts) :] = math.nan
    bias = between_bands(random_values((len(experts), n), dtype, device, exact), math.nan)
    offsets = between_bands(offsets_of(counts).to(device), 2**30)
    return GroupedProblem(among_nans(x), experts, offsets, bias, activation, exact, fast_accum)


@dataclass
class BlockProblem:
    """The first layer is exact, so that only its activation leaves the second's input in doubt.

    Quantising would magnify that doubt, so a scheme that does takes "relu", and must not fold.
    """

    gate_up: list
    down: list
    block: nf.Experts

    @staticmethod
    def of(device, dtype, scheme, count, k, inner, n, activation="swiglu", has_bias=True):
        rows = 2 * inner if activation in GATE_FACTORS else inner
        gate_up = random_experts(scheme, count, rows, k, dtype, exact=True)
        down = random_experts(scheme, count, n, inner, dtype)
        biases = [random_values((count, size), dtype, device, exact=True) for size in (rows, n)]
        weights = (nf.pack(each, device) for each in (gate_up, down))
        block = nf.Experts(*weights, *(biases if has_bias else ()), activation=activation)
        return BlockProblem(gate_up, down, block.requires_grad_(False))

    def routed(self, tokens, choices, dtype):
        """A token may choose an expert twice, or one that is elsewhere."""
        (_, k), device = self.gate_up[0].shape, self.block.down.device
        x = among_nans(random_x(self.gate_up[0].scheme, tokens, k, dtype, device, exact=True))
        indices = torch.randint(-1, len(self.down) + 1, (tokens, choices), device=device)
        return x, indices, torch.randn(tokens, choices, device=device)

    def expected(self, x, indices, weights):
        shape = (len(x), self.down[0].shape[0])
        value, error, magnitude = x.new_zeros((3, *shape), dtype=torch.float64)
        for e in set(indices.flatten().tolist()) & set(range(len(self.down))):
            tokens, choices = (indices == e).nonzero(as_tuple=True)
            output, share = self._output(e, x[tokens]), weights[tokens, choices, None].double()
            value.index_add_(0, tokens, share * output.value)
            error.index_add_(0, tokens, share.abs() * output.bound)
            magnitude.index_add_(0, tokens, (share * output.value).abs())
        return rounded(
            value, error + (indices.shape[1] + 1) * SINGLE * (magnitude + error), x.dtype
        )

    def _output(self, e, x):
        block, q = self.block, self.down[e]
        first, second = (b if b is None else b[e] for b in (block.gate_up_bias, block.down_bias))
        hidden = expect(x, self.gate_up[e], first, block.activation, exact=True)
        nearest = hidden.value.to(x.dtype)
        output = expect(nearest, q, second)
        # The kernel's value is of x's type and within the bound, so it lies between these.
        ends = [(hidden.value + sign * hidden.bound).to(x.dtype).double() for sign in (-1, 1)]
        doubt = (ends[1] - ends[0]).cpu()
        if activation_element(q.scheme) != "16":
            assert not doubt.any()
            return output
        w = exact_weight(q)
        moved = doubt @ w.abs().T + float_sums_error(doubt, w, q, x.device, x.dtype)
        moved *= 1 + torch.finfo(x.dtype).eps  # The output's rounding grows with it.
        return Expected(output.value, output.bound + moved.to(x.device))

    def check(self, *operands):
        label = f"{self.block}, indices {list(operands[1].shape)}"
        y = self.block(*operands)
        self.expected(*operands).check(y, label)
        y.fill_(math.nan)  # The next call may be given this memory.
