"""What Python needs to know of a scheme, which only C++ parses."""

from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from needlefish._core.checks import require_type
from needlefish._core.library import ops


class SchemeFacts(NamedTuple):
    """torch.compile cannot trace the parser, so code that it traces reads a scheme's text."""

    scale_type: torch.dtype | None  # None unless the scheme allows only one.
    bits: int
    is_integer: bool
    group_size: int  # 0 for one scale a row.
    per_tensor: bool
    block_rows: int
    takes_group_index: bool
    zero_code: int  # The code of zero, unless a zero point says otherwise.
    zero_points: Literal["none", "integer", "float"]
    activation_bits: int  # 16 if they stay float.
    has_integer_activations: bool
    activation_group_size: int
    has_activation_zero_points: bool
    has_input_scale: bool
    has_input_zero_point: bool
    prunes_weights: bool
    prunes_activations: bool
    has_squared_relu: bool

    @staticmethod
    @lru_cache(maxsize=1024)  # PyTorch leaks each string that an operator returns.
    def of(scheme: str) -> "SchemeFacts":
        scale_type, *others = ops._describe_scheme(scheme.encode(errors="replace"))
        return SchemeFacts(getattr(torch, scale_type) if scale_type else None, *others)

    @property
    def has_fp8_weights(self) -> bool:
        return self.bits == 8 and not self.is_integer

    @property
    def is_sparse(self) -> bool:
        return self.prunes_weights or self.prunes_activations

    @property
    def quantizes_activations(self) -> bool:
        return self.activation_bits < 16

    @property
    def has_fp8_activations(self) -> bool:
        return self.quantizes_activations and not self.has_integer_activations


def describe_scheme(operation: str, scheme: str) -> SchemeFacts:
    """For a scheme that a caller gave."""
    require_type(operation, "scheme", scheme, str)
    return SchemeFacts.of(scheme)
