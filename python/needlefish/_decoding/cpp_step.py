"""Readies a recording for Inductor to write as one C++ function, which never returns to Python.

On a CPU, the weights push Python's code out of the caches, and each call then costs tens of µs.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from needlefish._core import operators
from needlefish._core.library import ops
from needlefish._decoding.attention import prepare_mask
from needlefish._decoding.nodes import calls_of, has_effects, replace
from needlefish._decoding.recording import Recording, value_of

_linear_without_strings = ops._linear_without_strings.default


def prepare_for_cpp(recording: Recording) -> None:
    _pass_strings_as_tensors(recording)
    _make_masks_first(recording)
    _declare_one_capacity(recording)


def _pass_strings_as_tensors(recording: Recording) -> None:
    graph = recording.graph

    @cache
    def text(string: str) -> fx.Node:
        characters = torch.tensor(list(string.encode()), dtype=torch.uint8, device="cpu")
        return recording.add_constant(characters)

    for target in (operators.linear_forward, operators.linear_fused):
        for node in calls_of(graph, target):
            given: Any = node.args
            # The last of these is `fast_accum`, which means nothing to a CPU.
            x, packed, layout, n, bias, activation, _, *neighbours = given
            if node.kwargs or len(neighbours) not in (0, 3):
                continue
            operands = x, packed, text(layout), n, bias, activation and text(activation)
            others = *(neighbours or (None, 0.0, None)), value_of(node).shape[-1]
            replace(node, _linear_without_strings, *operands, *others)


def _make_masks_first(recording: Recording) -> None:
    """A mask's length depends on a value, so compiled code can start only after the last."""
    graph = recording.graph
    needed = set(calls_of(graph, prepare_mask))
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    calls = [node for node in graph.nodes if node.op != "placeholder"]
    early = [node for node in calls if node in needed]
    if recording.is_stable(*needed) and not any(map(has_effects, early)):
        first_other = next(node for node in calls if node not in needed)
        for node in early:
            first_other.prepend(node)


def _declare_one_capacity(recording: Recording) -> None:
    """Otherwise each tensor of the cache has a size of its own, for Python to read on each step."""
    graph = recording.graph
    states = [node for node in graph.find_nodes(op="placeholder") if not recording.is_stable(node)]
    states = [node for node in states if len(value_of(node).shape) == 4]
    if len({value_of(node).shape[2] for node in states}) == 1:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(_check_capacities, tuple(states))


def _check_capacities(first: Tensor, *others: Tensor) -> None:
    for other in others:
        torch._check(other.shape[2] == first.shape[2])


def _fake_linear(x: Tensor, *others: Any) -> Tensor:
    """The last argument is the number of y's columns."""
    return x.new_empty((*x.shape[:-1], others[-1]))


torch.library.register_fake(_linear_without_strings, _fake_linear)
