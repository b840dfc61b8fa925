"""Schemes as values. Only C++ reads and writes their text, and says which of them exist."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

import torch

from needlefish._core.checks import require_type
from needlefish._core.library import ops

# Each of these lists a C++ enumeration, in its order.
Activation = Literal["float", "int4", "int8", "fp8"]
ZeroPoints = Literal["none", "integer", "float", "minimum"]
Sparsity = Literal["none", "weights", "activations"]

SUPERBLOCK_COLUMNS = 256  # With -k, this many columns share the factor of their scales.
INTEGER_ACTIVATIONS: dict[int, Activation] = {4: "int4", 8: "int8"}  # By their bits.


class Element(NamedTuple):
    """The number format of a weight's codes: a row of the table in elements.h."""

    spelling: str
    bits: int
    is_integer: bool
    zero_code: int  # The code of zero, unless a zero point says otherwise.


_ELEMENTS = tuple(Element(*ops._describe_element(i)) for i in range(ops._count_elements()))
INTEGERS = {element.bits: element for element in _ELEMENTS if element.is_integer}  # By their bits.

# These fields travel to and from C++ as their positions in these tuples.
_CHOICES: dict[object, tuple[Any, ...]] = {
    Element: _ELEMENTS,
    bool: (False, True),
    **{kind: get_args(kind) for kind in (Activation, ZeroPoints, Sparsity)},
}

# PyTorch leaks each string that an operator returns, so no call is made twice.
_remembered = lru_cache(maxsize=1024)
# A graph that is being traced must not record a question about a scheme as one of its steps.
_untraced = torch._C._DisableTorchDispatch


@dataclass(frozen=True)
class Scheme:
    """The fields of the struct in scheme.h, in its order. `str` gives the text that users see.

    Any fields can be combined, but only a scheme that exists can be parsed again or used.
    """

    weight: Element
    activation: Activation = "float"
    group_size: int = 0  # The columns of a group or block; 0 for all of a row.
    zero_points: ZeroPoints = "none"
    per_tensor: bool = False
    block_rows: int = 0
    has_input_scale: bool = False  # -as
    has_activation_zero_points: bool = False
    activation_group_size: int = 0
    sparsity: Sparsity = "none"
    has_squared_relu: bool = False
    multiplier_bits: int = 0  # -k

    @staticmethod
    @_remembered
    def parse(text: str) -> "Scheme":
        with _untraced():
            numbers = ops._parse_scheme(text.encode(errors="replace"))
        pairs = zip(fields(Scheme), numbers, strict=True)
        return Scheme(*(_CHOICES[f.type][n] if f.type in _CHOICES else n for f, n in pairs))

    @staticmethod
    @_remembered
    def of_layout(layout: str) -> "Scheme":
        with _untraced():
            return Scheme.parse(ops._scheme_of_layout(layout))

    def __str__(self) -> str:
        return _spell(self)

    def checked(self) -> "Scheme":
        """Returns it if it exists, and otherwise raises a `ValueError` that says why not."""
        return Scheme.parse(str(self))

    @property
    def dense(self) -> "Scheme":
        """The scheme of the same codes, with no sparsity and no squared ReLU."""
        return replace(self, sparsity="none", has_squared_relu=False)

    @property
    def bits(self) -> int:
        return self.weight.bits

    @property
    def is_integer(self) -> bool:
        return self.weight.is_integer

    @property
    def has_fp8_weights(self) -> bool:
        return self.weight == FP8

    @property
    def has_table(self) -> bool:
        """Whether codes are looked up in a table. E2M1 is decoded as the float that it is."""
        return self.bits == 4 and not self.is_integer and self.weight != NVFP4.weight

    @property
    def has_zero_points(self) -> bool:
        return self.zero_points != "none"

    @property
    def has_float_zero_points(self) -> bool:
        """Whether `zero_points` have the scales' type, as minimums do too."""
        return self.zero_points in ("float", "minimum")

    @property
    def scale_type(self) -> torch.dtype | None:
        """The type of the scales, if the scheme allows only one."""
        return _describe(self)[0]

    @property
    def takes_group_index(self) -> bool:
        return _describe(self)[1]

    @property
    def activation_bits(self) -> int:
        return {"float": 16, "int4": 4, "int8": 8, "fp8": 8}[self.activation]

    @property
    def quantizes_activations(self) -> bool:
        return self.activation != "float"

    @property
    def has_integer_activations(self) -> bool:
        return self.activation in INTEGER_ACTIVATIONS.values()

    @property
    def has_fp8_activations(self) -> bool:
        return self.activation == "fp8"

    @property
    def has_input_zero_point(self) -> bool:
        return self.has_input_scale and self.has_activation_zero_points

    @property
    def is_sparse(self) -> bool:
        return self.sparsity != "none"

    @property
    def prunes_weights(self) -> bool:
        return self.sparsity == "weights"

    @property
    def prunes_activations(self) -> bool:
        return self.sparsity == "activations"


FP8 = Scheme.parse("wfp8a16").weight
NF4 = Scheme.parse("wnf4a16").weight
IQ4 = Scheme.parse("wiq4a16").weight
BNB_FP4 = Scheme.parse("wbfp4a16").weight
NVFP4 = Scheme.parse("nvfp4")
MXFP4 = Scheme.parse("mxfp4")


def parse_scheme(operation: str, scheme: str) -> Scheme:
    """Parses the `scheme` argument of a public function."""
    require_type(operation, "scheme", scheme, str)
    return Scheme.parse(scheme)


@_remembered
def _spell(scheme: Scheme) -> str:
    values = ((field.type, getattr(scheme, field.name)) for field in fields(scheme))
    return str(ops._spell_scheme([_CHOICES[t].index(v) if t in _CHOICES else v for t, v in values]))


@_remembered
def _describe(scheme: Scheme) -> tuple[torch.dtype | None, bool]:
    scale_type, takes_group_index = ops._describe_scheme(str(scheme))
    return getattr(torch, scale_type) if scale_type else None, takes_group_index
