"""Turns a model's linear layers into `Linear`, and its experts into `Experts`, in place."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from needlefish._core.checks import errors_of, require_type
from needlefish._core.packed_weight import PackedWeight, as_parameter, pack
from needlefish._core.quantized_weight import UNQUANTIZED, narrowest, quantize
from needlefish._core.scheme import Scheme, parse_scheme
from needlefish._models import own_save
from needlefish._models.calibrated import Packed, calibrated_weights
from needlefish._models.float_experts import (
    Form,
    become_experts,
    holds_float_experts,
    joined,
    read_form,
)
from needlefish._models.float_layers import (
    Filter,
    become_linear,
    default_filter,
    finds_output_heads,
    is_conv1d,
    select_layers,
    sort_layers,
)
from needlefish._models.squared_relu import SquaredRelus, without_squared_relu

Model = TypeVar("Model", bound=nn.Module)


def quantize_(
    model: Model,
    scheme: str,
    filter: Filter | None = None,
    *,
    fast_accum: bool = False,
    keep: Mapping[str, torch.Tensor] | None = None,
    calibration: Iterable[Any] | None = None,
    calibration_device: torch.device | str | None = None,
) -> Model:
    """Quantises the `nn.Linear` layers of `model`, and Transformers' `Conv1D` and experts.

    Each layer stays the same object, so its hooks and every reference to it survive. If any layer
    fails, none is changed. If there is none to quantise, it warns. It leaves, and names, the layers
    that the model keeps in float32 or whose weight it computes with itself. Returns `model`.

    These layers always stay float:

    - a subclass with its own `forward`, other than Falcon's, and a layer with a computed weight;
    - the projections of `nn.MultiheadAttention`;
    - experts, if the scheme is "w16a16" or if they compute something that `Experts` does not;
    - a layer whose weight the model computes with. Reading the weight's shape, type or device, or
      passing it to `F.linear`, does not count. Uses are found in the source of each `forward`, and
      of the methods and functions that it names.

    The output head is `get_output_embeddings()`, a layer named `lm_head`, a layer that is tied to
    an embedding, or a Transformers model's head for a task, such as `classifier` or `score`.
    Routers are Transformers' router modules, and the linear layers beside experts that are named
    `gate`, `*_gate` or `*router*`. A module of experts has no `.weight` for a filter to read. On
    the CPU, "w16a16" keeps a float32 weight in 16 bits if that loses nothing.

    With "-relu2", a layer gets the whole scheme if its input is a squared ReLU's output that
    nothing else uses, and that activation becomes `nn.Identity`. If the output is first multiplied
    by a gate, the layer gets the scheme without "-relu2". A layer gets neither option if it is
    shared, or if a module further out calls it or its activation directly. A model with no suitable
    layer is refused.

    With `calibration`, codes, scales and 2:4 masks are chosen to keep the model's output on those
    batches: the KL divergence of its `logits`, or else the squared error of its first output. The
    same batches give the same bits, on one device with one number of threads. Scales are folded
    into norms' weights and into biases wherever a trial shows that to be exact, so adapters that
    were trained on the float model no longer fit. A layer that no batch reaches is warned of. The
    work is done in float32, on one block at a time, and the host holds every block's input. A
    model whose blocks do not just follow one another is worked on whole, which takes more memory.

    Args:
        model: On the CPU, GPUs or both. It may be a linear layer itself.
        scheme: Such as "w4a16-g128". With "-relu2", each of Transformers' squared ReLUs moves into
            the layer that it feeds, and the layers that none reaches get neither that nor "-a2of4".
        filter: `filter(name, layer)` says whether to quantise a layer, or a module of experts.
            The default takes all but the output head and the experts' routers.
        fast_accum: Becomes each layer's attribute; see `linear`.
        keep: By layer name, `quantize`'s mask or scores, shaped like that layer's weight.
        calibration: Batches of the model's inputs, best of 16,384 tokens or more in all. Each is a
            tensor, or a tuple or dictionary of arguments. Schemes with "-as" need them.
        calibration_device: Where to calibrate. By default, wherever each block is.
    """
    require_type("quantize_", "model", model, nn.Module)
    parsed = parse_scheme("quantize_", scheme)
    require_type("quantize_", "fast_accum", fast_accum, bool)
    if filter is not None and not callable(filter):
        raise TypeError(f"quantize_: filter must be callable, got {type(filter).__name__}")
    if calibration is None and calibration_device is not None:
        raise ValueError("quantize_: calibration_device needs calibration, got None")
    wanted = filter or default_filter(model)
    layers = select_layers(model, wanted)
    experts = _select_experts(model, wanted, scheme)

    if keep is not None:
        require_type("quantize_", "keep", keep, Mapping)
    keep = keep or {}
    if unknown := keep.keys() - layers.keys():
        raise ValueError(f"quantize_: keep must name layers to quantise, got {unknown.pop()!r}")
    schemes = dict.fromkeys(layers, parsed)
    if parsed.has_squared_relu:
        schemes = SquaredRelus(model).schemes("quantize_", layers, parsed)
    schemes |= dict.fromkeys(experts, without_squared_relu(parsed))
    forms = {name: form for name, (_, form) in experts.items()}
    convert_layers(model, schemes, forms, keep, fast_accum, calibration, calibration_device)
    if not schemes:
        warnings.warn(
            f"quantize_: changed nothing, because this {type(model).__name__} has no float layer "
            f"that {'the' if filter else 'the default'} filter takes",
            stacklevel=2,
        )
    return model


def convert_layers(
    model: nn.Module,
    schemes: Mapping[str, Scheme],
    forms: Mapping[str, Form],
    keep: Mapping[str, torch.Tensor],
    fast_accum: bool = False,
    calibration: Iterable[Any] | None = None,
    calibration_device: torch.device | str | None = None,
) -> None:
    """Gives each named layer its scheme, or changes nothing. Those in `forms` are experts."""
    modules = {name: model.get_submodule(name) for name in schemes}
    owners: dict[str, str] = {}  # Layers that share a weight still do after: the first one's.
    firsts: dict[object, str] = {}
    for name, layer in modules.items():
        weight = layer if name in forms else layer.weight
        key = id(weight), is_conv1d(layer), schemes[name], id(keep.get(name))
        owners[name] = firsts.setdefault(key, name)
    squaring = [name for name, scheme in schemes.items() if scheme.has_squared_relu]
    squared_relus = SquaredRelus(model) if squaring else None

    packed: dict[str, Packed] = {}
    folded: list[tuple[torch.Tensor, torch.Tensor]] = []
    if calibration is None or not schemes:
        for name in dict.fromkeys(owners.values()):
            layer, scheme = modules[name], str(schemes[name])
            if name in forms:
                packed[name] = _pack_stacks(name, layer, forms[name], scheme)
            else:
                packed[name] = (_pack_layer(name, layer, scheme, keep.get(name)),)
    else:
        with errors_of("quantize_"):
            packed, folded = calibrated_weights(
                model, schemes, forms, keep, owners, calibration, calibration_device
            )

    for parameter, value in folded:
        parameter.detach().copy_(value)
    for name, layer in modules.items():
        weights = packed[owners[name]]
        if name in forms:
            become_experts(layer, forms[name], weights[0], weights[1], fast_accum)
        else:
            become_linear(layer, weights[0], fast_accum)
        if squared_relus and name in squaring:
            squared_relus.remove(name)
    own_save.guard(model)


def pack_output_head(model: nn.Module) -> None:
    """Prepacks a float head on the CPU, where it can be half of the bytes read for a token."""
    is_head = finds_output_heads(model)

    def is_head_on_cpu(name: str, layer: nn.Module) -> bool:
        return is_head(name, layer) and layer.weight.device == torch.device("cpu")

    heads, _ = sort_layers(model, is_head_on_cpu)
    if heads:
        quantize_(model, UNQUANTIZED, lambda name, _: name in heads)


def _select_experts(
    model: nn.Module, wanted: Filter, scheme: str
) -> dict[str, tuple[nn.Module, Form]]:
    selected = {}
    left: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if holds_float_experts(module) and wanted(name, module):
            form = read_form(module) if scheme != UNQUANTIZED else f"{scheme} is for linear layers"
            if isinstance(form, Form):
                selected[name] = module, form
            else:
                left.setdefault(form, []).append(name)
    for reason, names in left.items():
        warnings.warn(
            f"quantize_: left these experts alone, because {reason}: {', '.join(map(repr, names))}",
            stacklevel=3,
        )
    return selected


def _pack_layer(
    name: str, layer: nn.Module, scheme: str, keep: torch.Tensor | None
) -> PackedWeight:
    weight = layer.get_parameter("weight")
    with errors_of(f"quantize_: layer {name!r}"):
        values = weight.t() if is_conv1d(layer) else weight
        if scheme == UNQUANTIZED and weight.is_cpu:
            values = narrowest(values.detach())
        if isinstance(keep, torch.Tensor) and is_conv1d(layer):
            keep = keep.t()
        quantized = quantize(values, scheme, keep=keep)
        return as_parameter(pack(quantized, weight.device, weight.dtype))


def _pack_stacks(
    name: str, module: nn.Module, form: Form, scheme: str
) -> tuple[PackedWeight, PackedWeight]:
    def packed(stack_name: str) -> PackedWeight:
        stack = module.get_parameter(stack_name).detach()
        # Gate and up are quantised apart, as files hold them: no scale is shared between them.
        experts = [
            joined([quantize(part, scheme) for part in form.parts(stack_name, rows)])
            for rows in (stack.mT if form.is_transposed else stack)
        ]
        return pack(experts, stack.device, stack.dtype)

    with errors_of(f"quantize_: layer {name!r}"):
        gate_up, down = map(packed, form.stacks)
    return gate_up, down
