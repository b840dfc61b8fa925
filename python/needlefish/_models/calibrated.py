"""Describes a model's layers to calibration, and packs what comes back."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from needlefish._calibration import Layer, Place, Request, calibrate, require_supported
from needlefish._calibration.input_ranges import placeholder_static_values
from needlefish._core.checks import errors_of, host_tensor
from needlefish._core.packed_weight import PackedWeight, as_parameter, pack
from needlefish._core.quantized_weight import QuantizedWeight, quantize
from needlefish._core.scheme import Scheme
from needlefish._models.float_experts import Form, joined
from needlefish._models.float_layers import is_conv1d

Packed = tuple[PackedWeight, ...]  # A linear layer's weight, or the two stacks of experts.


def calibrated_weights(
    model: nn.Module,
    schemes: Mapping[str, Scheme],
    forms: Mapping[str, Form],
    keep: Mapping[str, Tensor],
    owners: Mapping[str, str],
    batches: Iterable[Any],
    device: torch.device | str | None,
) -> tuple[dict[str, Packed], list[tuple[Tensor, Tensor]]]:
    """The weights of the layers that own them, and the new values of some float parameters."""
    layers, requests = {}, {}
    for name in dict.fromkeys(owners.values()):
        module = model.get_submodule(name)
        twins = (other for other, owner in owners.items() if owner == name != other)
        layers[name] = Layer(
            name, module, is_conv1d(module), forms.get(name), tuple(map(model.get_submodule, twins))
        )
        with errors_of(f"layer {name!r}"):
            requests[name] = _request(layers[name], schemes[name], keep.get(name))
    packed: dict[str, Packed] = {}

    def pack_layer(name: str, weights: dict[Place, QuantizedWeight]) -> None:
        with errors_of(f"layer {name!r}"):
            packed[name] = _packed(layers[name], weights)

    working_device = None if device is None else torch.empty(0, device=device).device
    return packed, calibrate(model, layers, requests, batches, working_device, pack_layer)


def _request(layer: Layer, scheme: Scheme, keep: Tensor | None) -> Request:
    """Refuses now whatever rounding would refuse later."""
    require_supported(scheme)
    static = placeholder_static_values(scheme)
    for place, weight in layer.matrices():
        if place.expert == 0:
            first_row = host_tensor("quantize", "weight", weight[:1])
            pack(quantize(first_row, str(scheme), **static), weight.device, weight.dtype)
        if not weight.isfinite().all():
            raise ValueError("the weight must be finite, got NaN or an infinity")
    if keep is None:
        return Request(scheme)
    keep = keep.t() if isinstance(keep, Tensor) and layer.is_transposed else keep
    ones = torch.ones((), device="cpu").expand(weight.shape)
    return Request(scheme, quantize(ones, str(scheme), keep=keep, **static).dequantize() != 0)


def _packed(layer: Layer, weights: Mapping[Place, QuantizedWeight]) -> Packed:
    if layer.experts is None:
        weight = layer.module.get_parameter("weight")
        return (as_parameter(pack(weights[Place(layer.name)], weight.device, weight.dtype)),)
    stacks = []
    for name in layer.experts.stacks:
        places = sorted(place for place in weights if place.parameter == name)
        by_expert = groupby(places, lambda place: place.expert)
        experts = [joined([weights[place] for place in parts]) for _, parts in by_expert]
        stack = layer.module.get_parameter(name)
        stacks.append(pack(experts, stack.device, stack.dtype))
    return tuple(stacks)
