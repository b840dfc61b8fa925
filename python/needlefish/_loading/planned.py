"""One projection of a module's experts as a file stores it, and the reading of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from needlefish._core.quantized_weight import QuantizedWeight, quantize
from needlefish._core.slicing import in_common_form
from needlefish._files.errors import located
from needlefish._files.tensors import Header, Read
from needlefish._formats.common.stored import (
    Outline,
    StoredLayer,
    Unapplied,
    plain_group_index,
    read_unapplied,
)
from needlefish._models.float_experts import Form, joined

Decode = Callable[[StoredLayer, Read], QuantizedWeight]


@dataclass(frozen=True)
class ExpertSlice(Header):
    """One expert's share of a fused tensor."""

    whole: Header
    expert: int
    is_transposed: bool

    def __str__(self) -> str:
        return f"{self.whole}[{self.expert}]"


@dataclass(frozen=True)
class StoredStack:
    """Each expert's layers: quantised ones, or float [N, K] weights to give `outline`'s scheme."""

    name: str  # GATE_UP or DOWN.
    form: Form
    outline: Outline  # Of one expert.
    experts: list[list[StoredLayer]] | list[list[Header]]

    @property
    def quantized_layers(self) -> list[StoredLayer]:
        return [each for parts in self.experts for each in parts if isinstance(each, StoredLayer)]

    def read(self, read: Read, decode: Decode) -> list[QuantizedWeight]:
        """Each expert's weight, as `Experts` takes it."""
        read_slice = _slice_reader(read)
        weights = []
        for layers in self.experts:
            parts = []
            for layer in layers:
                if isinstance(layer, StoredLayer):
                    place, weight = layer.arrays["codes"], decode(layer, read_slice)
                    parts += self.form.parts(self.name, weight) if len(layers) == 1 else [weight]
                else:
                    place, values = layer, read_slice(layer)
                    rows = self.form.parts(self.name, values) if len(layers) == 1 else [values]
                    with located(place):
                        parts += [quantize(each, self.outline.scheme) for each in rows]
            with located(f"{place}: an expert's gate and up become one weight"):
                weights.append(joined(in_common_form(parts)))
        indexed = next((each for each in weights if each.group_index is not None), None)
        if indexed is not None:
            plain = plain_group_index(indexed.scheme, indexed.shape[1])
            weights = [
                w if w.group_index is not None else replace(w, group_index=plain) for w in weights
            ]
        return in_common_form(weights)

    def read_unapplied(self, read: Read) -> list[list[dict[str, Unapplied]]]:
        read_slice = _slice_reader(read)
        return [
            [read_unapplied(each, read_slice) for each in layers if isinstance(each, StoredLayer)]
            for layers in self.experts
        ]


def _slice_reader(read: Read) -> Read:
    read_once = cache(read)  # The library reads all of a tensor for any slice of it.

    def read_slice(header: Header) -> torch.Tensor:
        if not isinstance(header, ExpertSlice):
            return read(header)
        tensor = read_once(header.whole)[header.expert]
        return tensor.T.contiguous() if header.is_transposed else tensor

    return read_slice
