"""Finds a model's squared ReLUs, and moves them into the linear layers that they feed."""

import inspect
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from needlefish._core.checks import require_type
from needlefish._core.module import Linear
from needlefish._core.scheme import Scheme
from needlefish._models.weight_uses import used_from_outside
from needlefish._transformers.modules import is_squared_relu


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


class SquaredRelus:
    """The layers whose whole input is a squared ReLU's output, or is gated by one."""

    def __init__(self, model: nn.Module) -> None:
        self._fed: dict[str, tuple[nn.Module, str]] = {}  # The activation's parent, and its name.
        self._gated: set[str] = set()
        holders = Counter(child for each in model.modules() for child in each._modules.values())
        for path, parent in model.named_modules():
            if any(map(is_squared_relu, parent.children())):
                exposed = used_from_outside(model, path) | {
                    name
                    for name, child in parent.named_children()
                    if holders[child] > 1 and not is_squared_relu(child)
                }
                self._search(parent, f"{path}." if path else "", exposed)

    def feeds(self, path: str) -> bool:
        return path in self._fed

    def schemes(self, operation: str, paths: Iterable[str], scheme: Scheme) -> dict[str, Scheme]:
        """What converting a model with a "-relu2" `scheme` gives each of these layers."""
        gated, plain = replace(scheme, has_squared_relu=False), without_squared_relu(scheme)
        special = dict.fromkeys(self._gated, gated) | dict.fromkeys(self._fed, scheme)
        schemes = {path: special.get(path, plain) for path in paths}
        if set(schemes.values()) <= {plain}:
            raise ValueError(
                f"{operation}: {scheme} needs a layer that Transformers' squared ReLU "
                '(hidden_act="relu2") feeds, got none'
            )
        return schemes

    def remove(self, path: str) -> None:
        """Removes the squared ReLU before a layer that now applies it itself."""
        parent, name = self._fed[path]
        setattr(parent, name, nn.Identity())

    def _search(self, parent: nn.Module, prefix: str, exposed: set[str]) -> None:
        """`exposed` are the children that have other callers, for whom they must not change."""
        # A tracer never takes an argument for None, so each default is also tried.
        parameters = inspect.signature(parent.forward).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        trials = [{}, defaults, *({name: value} for name, value in defaults.items())]
        first, *others = (_follow(parent, trial) for trial in trials)
        for layer, activation in first.intersection(*others):
            if exposed & {layer, activation}:
                continue
            if activation is None:
                self._gated.add(prefix + layer)
            else:
                self._fed[prefix + layer] = parent, activation


def without_squared_relu(scheme: Scheme) -> Scheme:
    """What a model's scheme gives to experts, and to any layer that no squared ReLU reaches."""
    if not scheme.has_squared_relu:
        return scheme
    return replace(scheme, has_squared_relu=False) if scheme.prunes_weights else scheme.dense


def _follow(parent: nn.Module, arguments: dict[str, Any]) -> set[tuple[str, str | None]]:
    """Children that a squared ReLU feeds, each with its name, or with None if it is gated."""
    try:
        nodes = _ChildTracer().trace(parent, arguments).nodes
    except Exception:  # A forward that cannot be followed fails in any way. It is left alone.
        return set()
    calls = {node: parent.get_submodule(node.target) for node in nodes if node.op == "call_module"}
    once = {node for node, module in calls.items() if list(calls.values()).count(module) == 1}
    found: set[tuple[str, str | None]] = set()
    for node in once:
        if not is_squared_relu(calls[node]) or len(node.users) != 1:
            continue
        (user,) = node.users
        if user in once and "." not in node.target:
            found.add((user.target, node.target))
        elif user.target in (operator.mul, torch.mul):
            found |= {(each.target, None) for each in user.users if each in once}
    return found


@contextmanager
def dropped_activations(model: nn.Module) -> Iterator[dict[str, float]]:
    """Measures what pruning costs the "-a2of4" layers of `model`, over the calls in the block.

    Afterwards the dictionary has, by the name of each layer that ran, the share of its non-zero
    inputs that were dropped.
    """
    require_type("dropped_activations", "model", model, nn.Module)
    counts: dict[str, torch.Tensor] = {}

    def count(
        name: str, is_squared: bool, _: Linear, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        (x,) = (*args, *kwargs.values())
        if isinstance(x, torch.Tensor):  # Codes are used as they are.
            is_nonzero = x > 0 if is_squared else x != 0
            quads = is_nonzero.unflatten(-1, (-1, 4)).sum(-1)
            counts[name] = torch.stack(((quads - 2).relu().sum(), quads.sum())) + counts.get(
                name, 0
            )

    hooks = [
        layer.register_forward_pre_hook(
            partial(count, name, scheme.has_squared_relu), with_kwargs=True
        )
        for name, layer in model.named_modules()
        if isinstance(layer, Linear)
        and (scheme := Scheme.parse(layer.weight.scheme)).prunes_activations
    ]
    if not hooks:
        raise ValueError('dropped_activations: the model must have "-a2of4" layers, got none')
    shares: dict[str, float] = {}
    try:
        yield shares
    finally:
        for hook in hooks:
            hook.remove()
    shares |= {name: int(dropped) / max(int(seen), 1) for name, (dropped, seen) in counts.items()}
