"""The quantised tensors of GGUF files. Each is a single array of blocks, with their own scales."""

from dataclasses import replace
from functools import cache
from typing import ClassVar

import torch

from needlefish._core.library import ops
from needlefish._core.quantized_weight import QuantizedWeight, from_operands
from needlefish._core.scheme import Scheme
from needlefish._core.stored_codes import Storage, StoredCodes
from needlefish._files.settings import Settings
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.stored import Arrays, StoredLayer

COLUMNS = "gguf_columns"  # With this suffix, a tensor gives the stored place of each column.


class Gguf(Format):
    name = "gguf"
    parts: ClassVar = {"weight": Part("codes", row_axis=0, counts_rows=True)}
    is_served = False

    def __init__(self, settings: Settings) -> None:
        pass  # Each tensor's type says all.

    def take(self, layer: StoredLayer) -> None:
        kind = layer.peek("weight").dtype
        if (form := form_of(kind)) is None:
            raise ValueError(f"{layer.peek('weight')}: must have a type of GGUF, got {kind}")
        layer.arrays["codes"] = layer.take("weight", [kind], (layer.n, layer.k))
        layer.format, (layer.scheme, layer.scale_type) = kind, form
        layer.decoder = _decode
        if COLUMNS in layer.untaken:
            layer.arrays["columns"] = layer.take(COLUMNS, ["I64"], (layer.k,))
            layer.scheme = replace(layer.scheme, multiplier_bits=0)  # Superblocks come apart.


@cache
def form_of(kind: str) -> tuple[Scheme, torch.dtype] | None:
    """The scheme that holds a type such as "Q4_K" exactly, and the type of its scales."""
    scheme, scale_type = ops._describe_gguf_type(kind)
    return (Scheme.parse(scheme), getattr(torch, scale_type)) if scheme else None


def _decode(layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
    """The codes stay in their blocks until they are packed, unless their columns must move."""
    kind, blocks = layer.arrays["codes"].dtype, arrays["codes"]
    scheme, _, *others = ops._decode_gguf_scales(kind, layer.n, layer.k, blocks)
    codes = StoredCodes.of_layer(Storage(kind, False, scheme, layer.k), blocks, layer.n)
    if (columns := arrays.get("columns")) is None:
        return from_operands((scheme, codes, *others))
    size = layer.scheme.group_size
    groups = columns[::size] // size
    if not torch.equal(columns // size, groups.repeat_interleave(size)):
        raise ValueError(f"{layer.arrays['codes']}: its heads must be whole groups of {size}")
    by_group = [each[:, groups] for each in others[:2] if each is not None]  # Scales and minimums.
    return QuantizedWeight(str(layer.scheme), codes.decode().index_select(1, columns), *by_group)
