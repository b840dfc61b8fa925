"""Decides which of a module's layers are joined, and says why the others are not."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import combinations
from types import FunctionType
from typing import NamedTuple

from torch import nn

from needlefish._core.checks import first_difference
from needlefish._core.module import Linear
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.slicing import difference
from needlefish._fusion._callees import is_observed, is_sealed, look_up
from needlefish._fusion._forward import Forward, Join, read_forward
from needlefish._fusion._gating import gated_form
from needlefish._fusion._source import Unfusable
from needlefish._models.syntax import names_in


class Fusion(NamedTuple):
    layers: tuple[str, ...]
    activation: str | None = None  # As `linear` names it.
    gate: tuple[str, object] | None = None  # The parent's attribute that it stands for, if any.

    @property
    def join(self) -> Join:
        return Join(self.layers, self.activation is not None)


class Survey:
    """What the rest of a model means for a layer."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        held = (each for m in modules for each in (*m._modules.values(), *m._parameters.values()))
        self._holders = Counter(map(id, held))
        self._outer_names: dict[nn.Module, set[str]] = {m: set() for m in modules}
        for module in modules:
            names = names_in(inspect.unwrap(type(module).forward))
            for inner in list(module.modules())[1:]:
                self._outer_names[inner] |= names

    def require_private(self, parent: nn.Module, name: str) -> None:
        """Refuses a layer that anything but its parent's forward may depend on."""
        layer = parent.get_submodule(name)
        if type(layer) is not Linear:
            raise Unfusable(f"it is a {type(layer).__name__}, which may do more than a Linear")
        if is_observed(layer) or _has_state_hooks(layer):
            raise Unfusable("it has hooks, or a forward of its own")
        if layer._buffers or layer._modules or layer._parameters.keys() != {"weight", "bias"}:
            raise Unfusable("it holds more than a weight and a bias")
        if layer.bias is not None and type(layer.bias) is not nn.Parameter:
            raise Unfusable(f"its bias is a {type(layer.bias).__name__}")
        if layer.weight.is_meta:
            raise Unfusable("it is on the meta device")
        if any(self._holders[id(each)] > 1 for each in (layer, *layer.parameters())):
            raise Unfusable("it is shared, or its weight or bias is")
        parent_class: type = type(parent)
        if name in self._outer_names[parent] | _names_in_other_methods(parent_class):
            raise Unfusable("code outside its parent's forward names it")


def plan(
    parent: nn.Module, survey: Survey, reasons: dict[str, str]
) -> Iterator[tuple[Fusion, list[QuantizedWeight]]]:
    """Gives each fusion with its layers' weights, and fills `reasons` for the other layers."""
    layers = {name: child for name, child in parent._modules.items() if isinstance(child, Linear)}
    try:
        forward = _read_forward(parent)
    except Unfusable as reason:
        reasons |= dict.fromkeys(layers, str(reason))
        return
    for name in layers:
        try:
            survey.require_private(parent, name)
            if name not in forward.calls:
                raise Unfusable(f"its one use is not an unconditional `self.{name}(variable)`")
        except Unfusable as reason:
            reasons[name] = str(reason)

    for group in forward.by_input(layers.keys() - reasons.keys()):
        if len(group) == 1 and not forward.gating(group):
            reasons[group[0]] = "no other layer that can be fused is sure to get its input"
            continue
        weights = {name: layers[name].weight.unpack() for name in group}
        for alike in _partition(parent, forward, layers, weights, reasons):
            fusion = _fusion_of(parent, forward, {n: layers[n].out_features for n in alike})
            if len(alike) == 1 and not fusion.activation:
                reasons.setdefault(alike[0], "no epilogue can stand in for its gating")
                continue
            for name in alike:
                reasons.pop(name, None)
            yield fusion, [weights[name] for name in fusion.layers]


def possible_fusions(parent: nn.Module, sizes: Mapping[str, int]) -> Iterator[Fusion]:
    """All that `plan` might give for children with these outputs, whatever their values."""
    try:
        forward = _read_forward(parent)
    except Unfusable:
        return
    for group in forward.by_input(sizes):
        for count in range(1, len(group) + 1):
            for alike in combinations(group, count):
                if not _hazard(parent, forward, alike):
                    yield _fusion_of(parent, forward, {name: sizes[name] for name in alike})


def _read_forward(parent: nn.Module) -> Forward:
    if "forward" in vars(parent):
        raise Unfusable("its parent's forward has been replaced, as a device map's hooks do")
    if isinstance(forward := read_forward(type(parent).forward), str):
        raise Unfusable(forward)
    return forward


def _fusion_of(parent: nn.Module, forward: Forward, sizes: Mapping[str, int]) -> Fusion:
    """`sizes` has the outputs of each layer."""
    layers = tuple(sizes)
    ungated, gating = Fusion(layers), forward.gating(layers)
    if gating is None or _hazard(parent, forward, layers):
        return ungated
    activation, gate = look_up(parent, gating.activation), None
    match gating.activation:
        case ("self", name):
            gate = (name, activation)
        case ("self", *_):
            return ungated
    is_hidden = isinstance(activation, nn.Module) and (gate is None or is_observed(activation))
    has_halves = len(set(sizes.values())) == 1 and sum(sizes.values()) % 2 == 0
    if is_hidden or not has_halves or not (form := gated_form(activation)):
        return ungated
    return Fusion(gating.layers, form, gate)


def _hazard(parent: nn.Module, forward: Forward, layers: Sequence[str]) -> str | None:
    return forward.hazard(layers, partial(is_sealed, parent))


def _partition(
    parent: nn.Module,
    forward: Forward,
    layers: Mapping[str, Linear],
    weights: Mapping[str, QuantizedWeight],
    reasons: dict[str, str],
) -> list[list[str]]:
    """Puts each weight's layer with the first that it can join, and notes each refusal."""
    sets: list[list[str]] = []
    for name in weights:
        for alike in sets:
            first = alike[0]
            conflict = first_difference(_settings(layers[first]), _settings(layers[name]))
            if conflict := conflict or difference([weights[first], weights[name]]):
                reasons[first] = reasons[name] = f"{first} and {name} {conflict}"
            elif hazard := _hazard(parent, forward, [*alike, name]):
                reasons[first] = reasons[name] = hazard
            else:
                alike.append(name)
                break
        else:
            sets.append([name])
    return sets


def _settings(layer: Linear) -> dict[str, object]:
    return {
        "the device": layer.weight.device,
        "the dtype": layer.weight.dtype,
        "fast_accum": layer.fast_accum,
        "having a bias": layer.bias is not None,
        "the bias's dtype": getattr(layer.bias, "dtype", None),
        "the bias's requires_grad": getattr(layer.bias, "requires_grad", None),
    }


def _has_state_hooks(layer: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(layer).items() if "state_dict" in name)


@cache
def _names_in_other_methods(module_class: type) -> set[str]:
    methods = (
        member
        for base in module_class.__mro__
        if base is not nn.Module
        for name, member in vars(base).items()
        if name not in ("__init__", "forward") and isinstance(member, FunctionType)
    )
    return {name for method in methods for name in names_in(inspect.unwrap(method))}
