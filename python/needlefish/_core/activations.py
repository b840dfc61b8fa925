"""Activations that are already quantised."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from needlefish._core.checks import require_type


@dataclass(frozen=True, eq=False)
class QuantizedActivations:
    """An x of [..., K] for `linear` or `grouped_linear`, on any device.

    `x[m,k] = (codes[m,k] - zero_points[m]) * scales[m, k // activation group size]`

    The constructor takes codes that were made elsewhere. Their scales and zero points replace any
    static ones of the weight. Scales may have either sign, and be row-major or column-major. Codes
    are copied if they are not contiguous. An "-a2of4" layer uses them as they are, without pruning.

    A NaN code gives a row of NaN. A zero point out of range raises on the CPU, and gives a row of
    NaN on a GPU.

    Attributes:
        codes: [..., K]. int8 for "a8" and "a4", and float8_e4m3fn for "afp8".
        scales: float32 [..., G], where G is ceil(K / 128) with "-ag128", and otherwise 1.
        zero_points: int32 [..., 1], from -128 to 127, with "-azp".
        dtype: The type of the bias and of y.
    """

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    dtype: torch.dtype = torch.bfloat16
    # The x that they came from, if it needs a gradient.
    _source: Tensor | None = field(default=None, repr=False, kw_only=True)
    # Whether a squared ReLU was applied, if they came from quantize_activations.
    _is_squared: bool | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        require_type("QuantizedActivations", "codes", self.codes, Tensor)
        require_type("QuantizedActivations", "scales", self.scales, Tensor)
        if self.zero_points is not None:
            require_type("QuantizedActivations", "zero_points", self.zero_points, Tensor)
        require_type("QuantizedActivations", "dtype", self.dtype, torch.dtype)

    def _operands(self, operation: str, scheme: str, has_squared_relu: bool) -> tuple[object, ...]:
        """What an operator on codes takes after the arguments of its twin on floats."""
        if self._is_squared not in (None, has_squared_relu):
            raise ValueError(
                f"{operation}: shared codes must be made for a scheme that agrees on -relu2, got "
                f"others for {scheme}"
            )
        return self.scales, self.zero_points, self.dtype, self._source


torch.serialization.add_safe_globals([QuantizedActivations])
