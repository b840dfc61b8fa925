"""Quantises a language model's embedding and output head, as one weight if they are tied."""

from typing import Any, TypeVar

import torch
from torch import nn

from needlefish._core.checks import errors_of, require_type
from needlefish._core.embedding import packed_class, require_rows
from needlefish._core.packed_weight import PackedWeight, as_parameter, pack
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight, quantize
from needlefish._core.scheme import parse_scheme
from needlefish._models import own_save
from needlefish._models.float_layers import become_linear, is_conv1d, sort_layers
from needlefish._models.weight_uses import find_read_layers
from needlefish._transformers.modules import follow_class_change

Model = TypeVar("Model", bound=nn.Module)

_OPERATION = "quantize_embeddings_"


def quantize_embeddings_(model: Model, scheme: str) -> Model:
    """Quantises a Transformers model's input embedding and output head in place, and returns it.

    If they are tied, they stay one weight. One that is already quantised is left as it is. If
    either cannot be converted, neither changes. Call it before `optimize`.

    The embedding stays an `nn.Embedding`, whose `weight` is a `PackedWeight`. It gives the rows of
    `weight.unpack().dequantize()`. An index out of range raises on the CPU, and gives NaN on a GPU.

    Args:
        model: It needs `get_input_embeddings()`, and may have no head.
        scheme: Dense integers or a table, such as "w8a16-g32" or "nf4". A group's size must be a
            multiple of 16. Activations may be floats or integers, and matter only to the head.
    """
    require_type(_OPERATION, "model", model, nn.Module)
    parse_scheme(_OPERATION, scheme)
    embedding, head = _find(model)
    packed: dict[int, PackedWeight] = {}
    for layer in (embedding, head):
        weight = None if layer is None else layer.weight
        if isinstance(weight, PackedWeight) and weight.scheme == UNQUANTIZED:
            raise ValueError(
                f"{_OPERATION}: the head must not be packed as {UNQUANTIZED}; call this before "
                "optimize"
            )
        if weight is not None and not isinstance(weight, PackedWeight) and id(weight) not in packed:
            with errors_of(_OPERATION):
                new = as_parameter(pack(quantize(weight, scheme), weight.device, weight.dtype))
                require_rows(new)
            packed[id(weight)] = new

    for layer, weight in [(each, packed[id(each.weight)]) for each in _holders(model, set(packed))]:
        become_packed(layer, weight)
    own_save.guard(model)
    return model


def blank_embedding(model: nn.Module, scheme: str) -> QuantizedWeight:
    """A row of zeros in the scheme. It raises as `quantize_embeddings_` would, with no weights."""
    embedding, head = _find(model)
    _holders(model, {id(layer.weight) for layer in (embedding, head) if layer is not None})
    with errors_of(_OPERATION):
        blank = quantize(torch.zeros(1, embedding.embedding_dim, device="cpu"), scheme)
        require_rows(pack(blank))
    return blank


def become_packed(layer: nn.Module, weight: PackedWeight) -> None:
    """Converts an embedding, or a linear layer that may share its weight."""
    if not isinstance(layer, nn.Embedding):
        become_linear(layer, weight, fast_accum=False)
        return
    own_class: type = type(layer)
    layer.__class__ = packed_class(own_class)  # type: ignore[assignment]
    layer.weight = weight
    follow_class_change(layer)


def can_look_up(scheme: str, k: int) -> bool:
    """Whether an embedding can hold what `quantize` makes of rows of this length."""
    try:
        require_rows(pack(quantize(torch.zeros(1, k, device="cpu"), scheme)))
    except ValueError:
        return False
    return True


def is_plain_embedding(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding) and layer.max_norm is None


def _find(model: Any) -> tuple[Any, Any]:
    embedding = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    if not isinstance(embedding, nn.Embedding):
        raise ValueError(
            f"{_OPERATION}: the model's get_input_embeddings() must give an nn.Embedding, got "
            f"{'none' if embedding is None else f'a {type(embedding).__name__}'} in this "
            f"{type(model).__name__}"
        )
    return embedding, model.get_output_embeddings()


def _holders(model: nn.Module, weights: set[int]) -> list[Any]:
    """The layers that hold these weights, by `id`. An encoder and a decoder each have one."""
    holders = {
        name: layer
        for name, layer in model.named_modules()
        if any(id(each) in weights for each in layer._parameters.values())
    }
    linear, _ = sort_layers(model, lambda name, _: name in holders)
    read = find_read_layers(model)
    for name, layer in holders.items():
        is_linear = name in linear and not is_conv1d(layer)
        if not (is_linear or (is_plain_embedding(layer) and layer not in read)):
            raise ValueError(
                f"{_OPERATION}: {name} must be a plain embedding or linear layer, whose weight the "
                f"model does not compute with or keep in float32, got a {type(layer).__name__}"
            )
    return list(holders.values())
