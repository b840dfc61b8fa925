"""Recognises a model's float linear layers, and turns them into `Linear`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from needlefish._core import portable
from needlefish._core.module import Linear
from needlefish._core.packed_weight import PackedWeight
from needlefish._models.float_experts import find_routers
from needlefish._models.weight_uses import find_read_layers
from needlefish._transformers.modules import (
    follow_class_change,
    is_conv1d_class,
    is_model,
    is_plain_linear_class,
    task_head_modules,
)

Filter = Callable[[str, nn.Module], bool]

# Why a linear layer stays float.
KEPT_IN_FLOAT32 = "the model keeps the weight in float32"
READ_BY_PARENT = "the model computes with the weight outside the layer"
_NOT_PLAIN = "they have a forward of their own or a computed weight"


def select_layers(model: nn.Module, wanted: Filter) -> dict[str, nn.Module]:
    """Returns the wanted layers that can be packed, and warns of the others."""
    layers, left = sort_layers(model, wanted)
    for reason, names in left.items():
        warnings.warn(
            f"quantize_: left these layers alone, because {reason}: {', '.join(map(repr, names))}",
            stacklevel=3,
        )
        if reason != _NOT_PLAIN:
            for name in names:
                accept_portable_state(model.get_submodule(name))
    accept_portable_heads(model)
    return layers


def sort_layers(
    model: nn.Module, wanted: Filter
) -> tuple[dict[str, nn.Module], dict[str, list[str]]]:
    """The wanted layers that can be packed, by name, and the names of the others, by reason."""
    reasons = dict.fromkeys(find_read_layers(model), READ_BY_PARENT)
    reasons |= dict.fromkeys(_find_float32_layers(model), KEPT_IN_FLOAT32)
    layers = {}
    left: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if is_called_linear(module) and wanted(name, module):
            if reason := reasons.get(module) if is_plain(module) else _NOT_PLAIN:
                left.setdefault(reason, []).append(name)
            else:
                layers[name] = module
    return layers, left


def _find_float32_layers(model: nn.Module) -> set[nn.Module]:
    """The float32 layers of Transformers' 16-bit models. Their values may not fit in 16 bits."""
    return {
        layer
        for whole in filter(is_model, model.modules())
        if any(each.dtype in (torch.float16, torch.bfloat16) for each in whole.parameters())
        for layer in filter(is_called_linear, whole.modules())
        if layer.weight.dtype == torch.float32
    }


def accept_portable_state(layer: nn.Module) -> None:
    """Lets a layer that must stay float load a state dict in which it is quantised."""
    if not layer._load_state_dict_pre_hooks:
        layer.register_load_state_dict_pre_hook(_dequantize_state)


def accept_portable_heads(model: nn.Module) -> None:
    """A task's head stays float by default, but a stored state dict may hold it quantised."""
    for layer in filter(is_float_linear, task_head_modules(model)):
        accept_portable_state(layer)


# Pickles name this function: keep it importable from here.
def _dequantize_state(layer: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    if isinstance(layer, Linear):  # It has been converted since.
        return
    if tensors := portable.take_from_state(state, f"{prefix}weight"):
        weight = portable.decode(tensors).dequantize(layer.get_parameter("weight").dtype)
        weight = weight.T.contiguous() if is_conv1d(layer) else weight
        state[f"{prefix}weight"] = weight.to(tensors["format"].device)


def is_called_linear(module: nn.Module) -> bool:
    # nn.MultiheadAttention never calls this layer: it takes the weight apart itself.
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return False
    return is_float_linear(module)


def is_float_linear(module: nn.Module) -> bool:
    """Our own `Linear` is an `nn.Linear` too."""
    return (isinstance(module, nn.Linear) and not isinstance(module, Linear)) or is_conv1d(module)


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
    is_head, others = finds_output_heads(model), find_routers(model) | task_head_modules(model)
    return lambda name, layer: not (is_head(name, layer) or layer in others)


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
    """Converts the layer in place, so that its hooks and references to it survive."""
    layer.__class__ = Linear
    layer.weight = weight
    layer.fast_accum = fast_accum  # type: ignore[assignment]
    layer.out_features, layer.in_features = weight.shape  # type: ignore[assignment]
    follow_class_change(layer)
