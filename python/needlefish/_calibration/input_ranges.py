"""Static scales of x."""

from typing import Any

import torch
from torch import Tensor

from needlefish._core.scheme import Scheme


class InputRange:
    """The extremes of each column of x, so that they can follow a folded scale."""

    def __init__(self, weight: Tensor) -> None:
        self.lowest = weight.new_zeros(weight.shape[1])
        self.highest = weight.new_zeros(weight.shape[1])

    def add(self, x: Tensor) -> None:
        self.lowest = self.lowest.minimum(x.amin(0))
        self.highest = self.highest.maximum(x.amax(0))

    @property
    def magnitudes(self) -> Tensor:
        return self.highest.maximum(-self.lowest)

    def static_values(self, scheme: Scheme, column_scales: Tensor | float) -> dict[str, Any]:
        """The arguments of `quantize` that clip none of the inputs, once those are divided."""
        if not scheme.has_input_scale:
            return {}
        below = -float((self.lowest / column_scales).min())
        above = float((self.highest / column_scales).max())
        if max(below, above) == 0:
            raise ValueError(f"{scheme} needs inputs for its static scale, got none but zeros")
        half = 2 ** (scheme.activation_bits - 1)
        if scheme.has_input_zero_point:
            scale = _in_bfloat16((below + above) / (2 * half - 1))
            return {"input_scale": scale, "input_zero_point": round(below / scale) - half}
        largest = torch.finfo(torch.float8_e4m3fn).max if scheme.has_fp8_activations else half - 1
        return {"input_scale": _in_bfloat16(max(below, above) / largest)}


def placeholder_static_values(scheme: Scheme) -> dict[str, Any]:
    """Arguments of `quantize` that let a scheme be tried before it is calibrated."""
    return {
        "input_scale": 1.0 if scheme.has_input_scale else None,
        "input_zero_point": 0 if scheme.has_input_zero_point else None,
    }


def _in_bfloat16(scale: float) -> float:
    """Rounds up to a value that other loaders keep whole when they cast it to the model's type."""
    limits = torch.finfo(torch.bfloat16)
    raised = max(scale * (1 + limits.eps / 2), limits.tiny)
    return float(torch.tensor(raised, dtype=torch.bfloat16, device="cpu"))
