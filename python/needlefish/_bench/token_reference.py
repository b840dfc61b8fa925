"""Checks quantised activations against the x that they came from."""

import torch

from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import Scheme

_ROUNDINGS = 2.0**-21  # The quantiser's few steps in float32.


def highest_code(scheme: Scheme) -> int:
    return (1 << scheme.activation_bits - 1) - 1 if scheme.has_integer_activations else 448


class TokenReference:
    def __init__(self, weight: QuantizedWeight) -> None:
        self._scheme = Scheme.parse(weight.scheme)
        self._static_scale = weight.input_scale
        self._static_zero_point = weight.input_zero_point
        self._highest = highest_code(self._scheme)
        self._lowest = -self._highest - self._scheme.has_integer_activations

    def decode(self, x: torch.Tensor, tokens: QuantizedActivations) -> tuple[torch.Tensor, bool]:
        """Returns their values in float64, and whether they are the scheme's nearest to x."""
        x = x.relu() if self._scheme.has_squared_relu else x
        x = _pruned(x) if self._scheme.prunes_activations else x
        x = x.square() if self._scheme.has_squared_relu else x
        size = self._scheme.activation_group_size or x.shape[1]
        zero_points = 0 if tokens.zero_points is None else tokens.zero_points
        values = tokens.codes.double().sub_(zero_points)
        verdicts = []
        for group, steps, scales in zip(
            x.split(size, 1), values.split(size, 1), tokens.scales.double().split(1, 1), strict=True
        ):
            expected = self._scales_for(group)
            verdicts.append(((scales - expected).abs() <= _ROUNDINGS * expected).all())
            verdicts.append(self._are_nearest(steps, group / scales))
            steps *= scales
        return values, bool(torch.stack(verdicts).all())

    def _scales_for(self, x: torch.Tensor) -> torch.Tensor:
        if self._static_scale is not None:
            return self._static_scale.to(x.device)
        low, high = (each.double() for each in x.aminmax(dim=1, keepdim=True))
        if self._scheme.has_activation_zero_points:
            return (high.clamp(min=0) - low.clamp(max=0)) / (self._highest - self._lowest)
        return high.maximum(-low) / self._highest

    def _are_nearest(self, steps: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        if self._static_scale is not None:  # A dynamic scale leaves nothing to clip.
            zero = 0 if self._static_zero_point is None else int(self._static_zero_point)
            wanted.clamp_(self._lowest - zero, self._highest - zero)
        errors = (steps - wanted).abs_().sub_(_ROUNDINGS * (self._highest - self._lowest))
        if self._scheme.has_integer_activations:
            return (errors <= 0.5).all()
        return (errors <= wanted.abs_().mul_(2.0**-4).clamp_(min=2.0**-10)).all()


def _pruned(x: torch.Tensor) -> torch.Tensor:
    """Keeps the larger of each pair, unless one pair of a quad is wholly above the other."""
    pairs = x.abs().unflatten(1, (-1, 2, 2))
    first, second = pairs.unbind(3)
    is_above = pairs.amin(3) > pairs.amax(3).flip(2)
    is_larger = torch.stack((first >= second, first < second), 3)
    is_kept: torch.Tensor = (is_larger | is_above[..., None]) & ~is_above.flip(2)[..., None]
    return x * is_kept.flatten(1)
