"""Recognises a model's float linear layers, and turns them into `Linear`."""

import warnings
from collections.abc import Callable

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from needlefish._float_experts import find_routers
from needlefish._module import Linear
from needlefish._packed_weight import PackedWeight
from needlefish._transformers.modules import (
    follow_class_change,
    is_conv1d_class,
    is_plain_linear_class,
)

Filter = Callable[[str, nn.Module], bool]


def select_layers(model: nn.Module, wanted: Filter) -> dict[str, nn.Module]:
    layers = {
        name: module
        for name, module in model.named_modules()
        if is_called_linear(module) and wanted(name, module)
    }
    custom = [name for name, layer in layers.items() if not is_plain(layer)]
    if custom:
        warnings.warn(
            "quantize_: left these layers alone, because they have a forward of their own or a "
            f"computed weight: {', '.join(map(repr, custom))}",
            stacklevel=3,
        )
    return {name: layer for name, layer in layers.items() if name not in custom}


def is_called_linear(module: nn.Module) -> bool:
    # nn.MultiheadAttention never calls this layer: it takes the weight apart itself.
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return False
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [K, N]."""
    return any(map(is_conv1d_class, type(module).__mro__))


def is_plain(layer: nn.Module) -> bool:
    """Whether it computes x Wᵀ + b from its own two parameters."""
    defines_forward = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    if defines_forward is not nn.Linear and not is_plain_linear_class(defines_forward):
        return False
    return {"weight", "bias"} <= layer._parameters.keys()


def default_filter(model: nn.Module) -> Filter:
    is_head, routers = finds_output_heads(model), find_routers(model)
    return lambda name, layer: not (is_head(name, layer) or layer in routers)


def finds_output_heads(model: nn.Module) -> Filter:
    modules = list(model.modules())
    heads = [m.get_output_embeddings() for m in modules if hasattr(m, "get_output_embeddings")]  # type: ignore[operator]
    embeddings = {id(m.weight) for m in modules if isinstance(m, nn.Embedding)}

    def is_head(name: str, layer: nn.Module) -> bool:
        is_named_head = name.rpartition(".")[2] == "lm_head"
        return is_named_head or layer in heads or id(getattr(layer, "weight", None)) in embeddings

    return is_head


def weight_shape(layer: nn.Module) -> tuple[int, int]:
    """[N, K]."""
    rows, columns = layer.get_parameter("weight").shape
    return (columns, rows) if is_conv1d(layer) else (rows, columns)


def become_linear(layer: nn.Module, weight: PackedWeight, fast_accum: bool) -> None:
    """In place, so that hooks and references to the layer survive."""
    layer.__class__ = Linear
    layer.weight = weight
    layer.fast_accum = fast_accum  # type: ignore[assignment]
    layer.out_features, layer.in_features = weight.shape  # type: ignore[assignment]
    follow_class_change(layer)
