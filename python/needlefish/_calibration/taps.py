"""Catches the inputs of a model's matrices, and the gradients of their outputs."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from needlefish._calibration.batches import Loss
from needlefish._calibration.input_ranges import InputRange
from needlefish._calibration.layers import Layer, Place
from needlefish._calibration.moments import Moments
from needlefish._calibration.patching import replaced_forward
from needlefish._core.activation_functions import FUNCTIONS


class _Product(NamedTuple):
    moments: Moments
    x: Tensor
    probe: Tensor  # Zeros that were added to the output, and so have its gradient.


class Taps:
    """Feeds the `ranges`, and the `moments` of some of the matrices that have one."""

    def __init__(
        self, moments: Mapping[Place, Moments], ranges: Mapping[Place, InputRange]
    ) -> None:
        self._moments, self._ranges = moments, ranges
        self._products: list[_Product] = []

    @contextmanager
    def on(self, layers: Sequence[Layer]) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in layers:
                if layer.experts:
                    forward = partial(self._run_experts, layer, dict(layer.matrices()))
                    stack.enter_context(replaced_forward(layer.module, forward))
                    continue
                hook = partial(self._after_linear, Place(layer.name))
                for module in (layer.module, *layer.twins):
                    handle = module.register_forward_hook(hook, with_kwargs=True, prepend=True)
                    stack.enter_context(handle)
            yield

    def backward(self, loss: Loss | None, start: Tensor | None) -> Tensor | None:
        """Adds the products since the last call to their moments. Returns `start`'s gradient."""
        products, self._products = self._products, []
        leaves = [product.probe for product in products] + ([] if start is None else [start])
        gradients: Sequence[Tensor | None] = [None] * len(leaves)
        if loss is not None and loss.output.requires_grad and leaves:
            try:
                gradients = torch.autograd.grad(
                    loss.output, leaves, loss.gradient, allow_unused=True
                )
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                warnings.warn(
                    "quantize_: calibration is less accurate without the model's gradients, which "
                    f"failed: {error}",
                    stacklevel=1,
                )
        for (moments, x, _), gradient in zip(products, gradients, strict=False):
            moments.add(x, None if gradient is None else gradient.reshape(len(x), -1))
        return None if start is None else gradients[-1]

    def _tap(self, place: Place, x: Tensor, y: Tensor) -> Tensor:
        if x.numel() == 0 or place not in self._ranges:
            return y
        x = x.detach().reshape(-1, x.shape[-1]).float()
        self._ranges[place].add(x)
        if place not in self._moments:
            return y
        probe = y.new_zeros(()).expand(y.shape).requires_grad_()
        self._products.append(_Product(self._moments[place], x.clone(), probe))
        return y + probe

    def _after_linear(
        self, place: Place, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor
    ) -> Tensor:
        return self._tap(place, (*args, *kwargs.values())[0], y)

    def _run_experts(
        self,
        layer: Layer,
        matrices: Mapping[Place, Tensor],
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        """Computes what `Experts` or `MaskedExperts` will, one expert at a time."""
        form = layer.experts
        assert form is not None
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        count = len(getattr(layer.module, form.stacks[0]))
        if top_k_index is None or top_k_weights is None:
            owners = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)
            top_k_index, top_k_weights = owners.where((x != 0).any(1), -1), x.new_ones(len(x))
        top_k_index, top_k_weights = (t.reshape(len(x), -1) for t in (top_k_index, top_k_weights))

        def project(stack: str, expert: int, x: Tensor) -> Tensor:
            biases = getattr(layer.module, f"{stack}_bias", None)
            outputs = []
            for part in range(2):
                if (place := Place(layer.name, stack, expert, part)) in matrices:
                    bias = None if biases is None else form.parts(stack, biases[expert])[part]
                    outputs.append(self._tap(place, x, functional.linear(x, matrices[place], bias)))
            return torch.stack(outputs, -1).flatten(1)

        y = x.new_zeros(len(x), len(matrices[Place(layer.name, form.stacks[1])]))
        for expert in range(count):
            tokens, slots = (top_k_index == expert).nonzero(as_tuple=True)
            if len(tokens):
                inner = FUNCTIONS[form.activation](project(form.stacks[0], expert, x[tokens]))
                weighted = (
                    project(form.stacks[1], expert, inner) * top_k_weights[tokens, slots, None]
                )
                y.index_add_(0, tokens, weighted)
        return y.view(*hidden_states.shape[:-1], -1)
