"""The orders of stored codes that C++ decodes and encodes. A format may use one, or its own."""

from typing import NamedTuple

import torch

from needlefish._core.library import ops
from needlefish._core.quantized_weight import (
    TENSOR_NAMES,
    QuantizedWeight,
    from_operands,
    plain_group_index,
)
from needlefish._core.scheme import Scheme
from needlefish._core.stored_codes import Storage, StoredCodes
from needlefish._files.errors import located
from needlefish._formats.common.stored import Arrays, Outline, Shape, StoredLayer


class Layout(NamedTuple):
    """The StoredLayout of formats.h. The roles of its arrays are QuantizedWeight's fields."""

    name: str  # "gptq", "gptq_v2", "awq", "words", "bytes" or "qqq"
    ten_codes_a_word: bool = False
    byte_zero_points: bool = False

    def shapes(self, place: object, outline: Outline) -> tuple[Shape, Shape, Shape]:
        """The shapes of the codes, scales and zero points. It refuses what it cannot hold."""
        with located(place):
            sizes = tuple(ops._stored_shapes(*self, *outline.operands))
        return sizes[0:2], sizes[2:4], sizes[4:6]

    def decode(
        self, layer: StoredLayer, arrays: Arrays, scheme: Scheme | None = None
    ) -> QuantizedWeight:
        """A layer's decoder. `scheme` is that of the arrays, if it is not the layer's.

        The codes are checked, but are decoded only as they are packed, or when `codes` is read. So
        `with_scheme`, cuts and joins cost little, and the stored codes must not change meanwhile.
        """
        if arrays["scales"].dtype == torch.uint8:
            arrays["scales"] = arrays["scales"].view(torch.float8_e8m0fnu)
        arrays["scales"] = arrays["scales"].to(layer.scale_type)
        if "input_scale" in arrays:
            arrays["input_scale"] = arrays["input_scale"].float()
        index = arrays.get("group_index")
        if index is not None and torch.equal(index, plain_group_index(layer.scheme, layer.k)):
            del arrays["group_index"]
        scheme = scheme or layer.scheme
        defers = self.name != "qqq" and not scheme.prunes_weights  # These are decoded whole.
        text, codes, *others = ops._decode(
            *self, str(scheme), layer.n, layer.k, *map(arrays.get, TENSOR_NAMES), defers
        )
        if defers:
            storage = Storage(self.name, self.ten_codes_a_word, text, layer.k)
            codes = StoredCodes.of_layer(storage, arrays["codes"], layer.n)
        return from_operands((text, codes, *others))

    def encode(self, weight: QuantizedWeight) -> Arrays:
        """Returns each stored array as a matrix. Codes in bytes are int8."""
        arrays = zip(TENSOR_NAMES, ops._encode(*weight._operands(), self.name), strict=True)
        return {role: array for role, array in arrays if array.numel()}


BYTES = Layout("bytes")
