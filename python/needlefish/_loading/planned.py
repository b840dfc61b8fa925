"""A weight of the model that will be packed: where it is stored, and how it is read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch

from needlefish._core.quantized_weight import (
    QuantizedWeight,
    plain_group_index,
    quantize,
    take_rows,
    with_fields,
)
from needlefish._core.scheme import Scheme
from needlefish._core.slicing import in_common_form
from needlefish._files.errors import located
from needlefish._files.header import Header, Read
from needlefish._formats.common.stored import Outline, StoredLayer, Unapplied
from needlefish._formats.common.together import decode_gate_and_up, decode_together
from needlefish._loading.description import LayerDescription
from needlefish._models.float_experts import GATE_UP, Form, joined


@dataclass(frozen=True)
class ExpertSlice(Header):
    """One expert's share of a fused tensor."""

    whole: Header
    expert: int
    is_transposed: bool

    def load(self, read: Read) -> torch.Tensor:
        tensor = self.whole.load(read)[self.expert]
        return tensor.T.contiguous() if self.is_transposed else tensor

    def __str__(self) -> str:
        return f"{self.whole}[{self.expert}]"


@dataclass(frozen=True)
class PlannedWeight:
    """The weight of a linear layer, or a stack: one projection of all of a module's experts.

    A linear layer counts as a single expert with one stored layer.
    """

    module_path: str
    name: str  # "weight", or one of STACKS.
    form: Form | None  # None for a linear layer.
    outline: Outline  # The outline of one expert.
    # The stored layers of each expert, which are two if gate and up are stored apart. It is empty
    # if the weight is float and exists only once Transformers has split, fused or tied it.
    experts: list[list[StoredLayer]]
    description: LayerDescription
    is_transposed: bool  # Whether a float layer is stored as [K, N].

    @property
    def layers(self) -> Iterator[StoredLayer]:
        return (layer for layers in self.experts for layer in layers)

    def read(self, read: Read) -> list[QuantizedWeight]:
        """Returns each expert's weight, decoded or quantised, and ready to pack."""
        read = self._reader(read)
        weights = []
        for layers in self.experts:
            parts = [part for layer in layers for part in self._read_parts(layer, read)]
            place = layers[-1].arrays["codes"]
            with located(f"{place}: an expert's gate and up become one weight"):
                weights.append(joined(in_common_form(parts)))
        if indexed := next((each for each in weights if each.group_index is not None), None):
            plain = plain_group_index(Scheme.parse(indexed.scheme), indexed.shape[1])
            weights = [
                w if w.group_index is not None else with_fields(w, group_index=plain)
                for w in weights
            ]
        return in_common_form(weights)

    def read_tall(self, read: Read) -> QuantizedWeight | None:
        """Returns what `read` does as one weight, if this is a stack whose experts allow that."""
        if self.form is None:
            return None
        read = self._reader(read)
        projections = list(zip(*self.experts, strict=True))
        if len(projections) == 2:
            return decode_gate_and_up(projections[0], projections[1], read)
        tall = decode_together(projections[0], read)
        if tall is None or self.name != GATE_UP:
            return tall
        rows = torch.arange(tall.shape[0], device="cpu").view(len(self.experts), -1)
        return take_rows(tall, rows[:, self.form.row_order(rows.shape[1])].flatten())

    def read_unapplied(self, read: Read) -> list[list[dict[str, Unapplied]]]:
        read = self._reader(read)
        return [[layer.read_unapplied(read) for layer in layers] for layers in self.experts]

    def _reader(self, read: Read) -> Read:
        """Keeps fused tensors, since the library reads all of a tensor for any slice of it."""
        return cache(read) if isinstance(next(self.layers).arrays["codes"], ExpertSlice) else read

    def _read_parts(self, layer: StoredLayer, read: Read) -> list[QuantizedWeight]:
        """A fused gate and up come apart first, so that they are quantised with no shared scale."""
        form = self.form if len(self.experts[0]) == 1 else None
        if layer.is_quantized:
            weight = layer.decode(read)
            return form.parts(self.name, weight) if form else [weight]
        values = layer.arrays["codes"].load(read)
        parts = form.parts(self.name, values) if form else [values]
        scheme = str(self.outline.scheme)
        with located(layer.arrays["codes"]):
            return [quantize(part.t() if self.is_transposed else part, scheme) for part in parts]
