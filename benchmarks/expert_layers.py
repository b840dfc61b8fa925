"""The weights and routes that experts.py times, and the checks of their outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import needlefish as nf
from needlefish._bench.reference import Reference
from needlefish._bench.token_reference import TokenReference
from needlefish._core.activation_functions import GATED
from needlefish._core.packed_weight import _wrap
from needlefish._core.scheme import Scheme

DTYPE = torch.bfloat16
DENSE = "w16a16"
CHOICES = 8
DISTINCT = 7  # Experts' values repeat, which spares quantising and packing them all on the host.
# A block's output has been through six roundings to bfloat16, which leave it about 2⁻⁸ of its
# token's root mean square from the exact one. No element should be 16 times that.
BLOCK_TOLERANCE = 2.0**-4
# Small errors can move the gated product's FP8 codes by a step. That costs less than rounding to
# FP8 does, which is under 2⁻⁵.
FP8_BLOCK_TOLERANCE = 2.0**-2


@dataclass
class Routing:
    indices: Tensor  # [tokens, choices]
    weights: Tensor
    experts: Tensor  # Of each sorted row.
    counts: Tensor  # The rows of each expert.
    offsets: Tensor
    share: float  # Of the experts, that have a row.

    @staticmethod
    def typical(tokens: int, count: int, device: torch.device) -> "Routing":
        """Of several draws, the one that reaches the median number of experts."""
        draws = [torch.rand(tokens, count).topk(CHOICES) for _ in range(15)]
        weights, indices = sorted(draws, key=lambda draw: len(draw.indices.unique()))[7]
        counts = indices.flatten().bincount(minlength=count)
        tensors = (
            indices,
            weights.softmax(-1),
            indices.flatten().sort().values,
            counts,
            counts.cumsum(0, dtype=torch.int32),
        )
        return Routing(*(t.to(device) for t in tensors), counts.count_nonzero().item() / count)


class Stack:
    """One projection of all experts."""

    def __init__(self, scheme: str, count: int, n: int, k: int, device: torch.device) -> None:
        values = torch.randn(DISTINCT, n, k, dtype=DTYPE, device=device) / k**0.5
        self.scheme, self.k = scheme, k
        self.quantizes = Scheme.parse(scheme).quantizes_activations
        self.distinct = [nf.quantize(each, scheme) for each in values]
        self.references = [Reference(each, device) for each in self.distinct]
        self.sources = torch.arange(count, device=device) % DISTINCT
        if scheme == DENSE:
            self.weight = values[self.sources]
        else:
            packed = nf.pack(self.distinct, device)
            self.weight = _wrap(
                packed._bytes[self.sources], (count, n, k), packed._layout, scheme, DTYPE
            )

    def multiply(self, x: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
        if self.scheme == DENSE:
            return torch._grouped_mm(x, weight.mT, offsets)
        return nf.grouped_linear(x, weight, offsets)

    def tokens(self, x: Tensor) -> nf.QuantizedActivations | None:
        return nf.quantize_activations(x, self.weight[0]) if self.quantizes else None

    def is_right(self, x: Tensor, routing: Routing, outputs: Sequence[Tensor]) -> bool:
        """Judges the outputs of `multiply`."""
        y, tokens = outputs[0], self.tokens(x)
        accuracies = []
        for reference, rows in self._rows_by_source(routing):
            if tokens is None:
                accuracies += reference.check(x[rows], [y[rows]])
            else:
                codes = take(tokens.codes, rows)
                own = replace(tokens, codes=codes, scales=tokens.scales[rows])
                accuracies.append(reference.check_quantized(x[rows], own, [y[rows]], ""))
        return _are_alike(outputs) and all(accuracy.correct for accuracy in accuracies)

    def is_peer_right(self, x: Tensor, routing: Routing, outputs: Sequence[Tensor]) -> bool:
        return all(
            reference.check_peer(x[rows], [y[rows] for y in outputs]).correct
            for reference, rows in self._rows_by_source(routing)
        )

    def exact_product(self, x: Tensor, source: int) -> Tensor:
        """In float64, of x as the scheme quantises it."""
        if self.quantizes:
            x = x.to(DTYPE)
            x, _ = TokenReference(self.distinct[source]).decode(x, self.tokens(x))
        return x.double() @ self.references[source].dense(torch.float64).T

    def _rows_by_source(self, routing: Routing) -> Iterator[tuple[Reference, Tensor]]:
        for source, reference in enumerate(self.references):
            (rows,) = torch.where(self.sources[routing.experts] == source)
            if len(rows):
                yield reference, rows


def is_block_right(
    gate_up: Stack, down: Stack, x: Tensor, routing: Routing, outputs: Sequence[Tensor]
) -> bool:
    exact = torch.zeros_like(x, dtype=torch.float64)
    for source in range(DISTINCT):
        share = (routing.weights * (down.sources[routing.indices] == source)).sum(1, keepdim=True)
        gated = GATED["swiglu"](gate_up.exact_product(x, source))
        exact += share * down.exact_product(gated, source)
    typical = exact.square().mean(1, keepdim=True).sqrt()
    tolerance = FP8_BLOCK_TOLERANCE if down.quantizes else BLOCK_TOLERANCE
    return _are_alike(outputs) and bool(((outputs[0] - exact).abs() <= tolerance * typical).all())


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, which PyTorch lacks for some 8-bit floats."""
    return values.view(torch.uint8)[rows].view(values.dtype)


def _are_alike(outputs: Sequence[Tensor]) -> bool:
    first, *others = outputs
    return all(torch.equal(first, y) for y in others)
