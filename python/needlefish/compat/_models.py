"""torchao's changes to a whole model, in place."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from needlefish._core.checks import errors_of
from needlefish._core.packed_weight import PackedWeight, as_parameter, pack
from needlefish._models import own_save
from needlefish._models.float_layers import become_linear, select_layers
from needlefish.compat._checks import FLOATS, Checks
from needlefish.compat._configs import Config
from needlefish.compat._quads import QUAD, two_largest_magnitudes

FilterFn = Callable[[nn.Module, str], bool]
Device = torch.device | str | int


def quantize_(
    model: nn.Module,
    config: Config,
    filter_fn: FilterFn | None = None,
    device: Device | None = None,
) -> None:
    """Makes a `needlefish.Linear` of each `nn.Linear` for which `filter_fn(layer, name)` holds.

    Each stays the same object, and if one fails, none changes. The model then moves to `device`.
    """
    _convert("quantize_", model, config, filter_fn, device)


def sparsify_(model: nn.Module, config: Config, filter_fn: FilterFn | None = None) -> None:
    """As `quantize_`. Upstream calls it with the squared-ReLU config."""
    _convert("sparsify_", model, config, filter_fn, None)


def apply_fake_sparsity(model: nn.Module, filter_fn: FilterFn | None = None) -> None:
    """Zeroes the two smallest magnitudes in each four along K, in each `nn.Linear`'s weight."""
    check = Checks("apply_fake_sparsity")
    weights = {name: _weight(layer) for name, layer in _layers(check, model, filter_fn).items()}
    for name, weight in weights.items():
        check.multiple(f"the K of layer {name!r}", weight.shape[1], QUAD)
    for weight in weights.values():
        weight.masked_fill_(~two_largest_magnitudes(weight), 0)


def _convert(
    operation: str,
    model: nn.Module,
    config: Config,
    filter_fn: FilterFn | None,
    device: Device | None,
) -> None:
    if not isinstance(config, Config):
        raise TypeError(
            f"{operation}: config must be one of needlefish.compat.torchao's own, got "
            f"{type(config).__module__}.{type(config).__name__}"
        )
    layers = _layers(Checks(operation), model, filter_fn)
    if not layers:
        warnings.warn(
            f"{operation}: converted nothing, because it found no layer to take", stacklevel=3
        )
    if unfit := [name for name, each in layers.items() if not config._takes(*_weight(each).shape)]:
        warnings.warn(
            f"{operation}: left these layers alone, because their shapes do not suit {config}: "
            f"{', '.join(map(repr, unfit))}",
            stacklevel=3,
        )
    layers = {name: layer for name, layer in layers.items() if name not in unfit}

    packed: dict[int, PackedWeight] = {}  # Layers that share a weight still do after.
    keys = {name: id(layer.weight) for name, layer in layers.items()}
    for name, layer in layers.items():
        if keys[name] not in packed:
            packed[keys[name]] = _pack(f"{operation}: layer {name!r}", layer, config, device)

    for name, layer in layers.items():
        become_linear(layer, packed[keys[name]], config._fast_accum)
    own_save.guard(model)
    if device is not None:
        model.to(device)


def _layers(check: Checks, model: nn.Module, filter_fn: FilterFn | None) -> dict[str, nn.Module]:
    check.instance("model", model, nn.Module)
    if filter_fn is not None:
        check.instance("filter_fn", filter_fn, Callable)  # type: ignore[arg-type]

    def wanted(name: str, layer: nn.Module) -> bool:
        return isinstance(layer, nn.Linear) and (filter_fn is None or filter_fn(layer, name))

    return select_layers(model, wanted)


def _weight(layer: nn.Module) -> Tensor:
    return layer.get_parameter("weight").detach()


def _pack(place: str, layer: nn.Module, config: Config, device: Device | None) -> PackedWeight:
    weight, check = _weight(layer), Checks(place)
    check.tensor("weight", weight, FLOATS)
    check.require(not weight.is_meta, "weight", "hold data", "a tensor on the meta device")
    weight = weight.to(device)
    check.finite("weight", weight)
    with errors_of(place):
        return as_parameter(pack(config._quantize(weight), weight.device, weight.dtype))
