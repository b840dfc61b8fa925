"""Finds where a scale on a layer's columns can be undone exactly by the module before it.

Nothing here knows an architecture. Each guess is tried with random scales, and is kept only if the
outputs of all other modules stay the same.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from needlefish._calibration.batches import outputs_agree, tensors_in
from needlefish._calibration.layers import Layer

_PRODUCERS_TRIED = 4  # The modules that ran last before a layer.


class Fold(NamedTuple):
    """The consumers' columns are multiplied by scales, and the producer's outputs are divided."""

    consumers: tuple[str, ...]  # Linear layers that share their input.
    producer: str  # A norm, or a linear layer.
    channels: Tensor  # For each column, the producer's output that it comes from.
    offset: float = 0  # Some norms multiply by 1 + weight.

    def renamed(self, old_prefix: str, new_prefix: str) -> "Fold":
        *consumers, producer = (
            new_prefix + name.removeprefix(old_prefix) for name in (*self.consumers, self.producer)
        )
        return self._replace(consumers=tuple(consumers), producer=producer)


class FoldFinder:
    """Works on the tensors that the model holds when it is called, which must be copies."""

    def __init__(self, model: nn.Module, layers: Mapping[str, Layer]) -> None:
        self._model = model
        holders = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        self._unshared = {
            name: module
            for name, module in model.named_modules()
            if all(holders[id(each)] == 1 for each in module.parameters(recurse=False))
        }
        self._linear = {
            n: each for n, each in layers.items() if n in self._unshared and not each.experts
        }
        self._known: dict[object, tuple[str, list[Fold]]] = {}

    def find(self, prefix: str, run: Callable[[], Any]) -> list[Fold]:
        """The folds among the modules whose names have `prefix`. `run` calls those modules.

        A block that is built like an earlier one is given the same folds untried, so the caller
        must check the whole model with `scramble`.
        """
        modules = {n: module for n, module in self._unshared.items() if n.startswith(prefix)}
        build = tuple(
            (name.removeprefix(prefix), type(module), name in self._linear, _shapes(module))
            for name, module in modules.items()
        )
        if build not in self._known:
            self._known[build] = prefix, list(self._search(modules, run))
        known_prefix, folds = self._known[build]
        return [fold.renamed(known_prefix, prefix) for fold in folds]

    def scramble(self, fold: Fold, power: int = 1) -> None:
        """Folds in random powers of two, or with a `power` of -1 takes them out again."""
        producer: Any = self._model.get_submodule(fold.producer)
        outputs = self._outputs(fold.producer)
        generator = torch.Generator().manual_seed(0)
        exponents = torch.randint(-4, 5, (len(outputs),), generator=generator, device="cpu")
        scales = torch.ones(len(outputs), device="cpu")
        scales[fold.channels] = 2.0 ** (power * exponents[fold.channels])
        for name in fold.consumers:
            matrix = self._outputs(name)
            matrix *= scales[fold.channels].to(matrix.device)
        scales = scales.to(outputs.device)
        outputs.add_(fold.offset).div_(scales[:, None]).sub_(fold.offset)
        if isinstance(bias := getattr(producer, "bias", None), Tensor):
            bias /= scales

    def _outputs(self, name: str) -> Tensor:
        """A view of a module's weight, with a row for each output."""
        if name in self._linear:
            return next(self._linear[name].matrices())[1]
        weight: Any = self._model.get_submodule(name).weight
        return weight[:, None]  # type: ignore[no-any-return]

    def _search(self, modules: Mapping[str, nn.Module], run: Callable[[], Any]) -> Iterator[Fold]:
        expected = _trace(modules, run)
        order = [name for name, _ in expected.inputs]
        if any(_shapes(module) and name not in order for name, module in modules.items()):
            return  # A branch for other inputs, such as images, may read any of the producers.
        order = [name for name in order if name in self._linear or _is_like_norm(modules[name])]
        by_input = defaultdict(list)
        for name, x in expected.inputs:
            if name in self._linear and order.count(name) == 1:
                by_input[id(x)].append(name)
        for consumers in by_input.values():
            earlier = order[: order.index(consumers[0])][::-1][:_PRODUCERS_TRIED]
            guesses = (fold for name in earlier for fold in self._guesses(tuple(consumers), name))
            for fold in guesses:
                self.scramble(fold)
                is_exact = _trace(modules, run).agrees_with(expected, but_for=fold.producer)
                self.scramble(fold, -1)
                if is_exact:
                    yield fold
                    break

    def _guesses(self, consumers: tuple[str, ...], producer: str) -> Iterator[Fold]:
        n, k = len(self._outputs(producer)), self._outputs(consumers[0]).shape[1]
        columns = torch.arange(k, device="cpu")
        if producer not in self._linear:
            if n == k:
                yield from (Fold(consumers, producer, columns, offset) for offset in (0, 1))
        elif n >= k:  # A fused layer has v, or up, in its last rows.
            yield Fold(consumers, producer, columns + n - k)
        else:  # Several heads of queries share each head of values.
            size = getattr(self._model.get_submodule(producer.rpartition(".")[0]), "head_dim", None)
            if isinstance(size, int) and k % n == 0 and n % size == 0:
                yield Fold(consumers, producer, columns // (k // n * size) * size + columns % size)


class _Trace(NamedTuple):
    """One run, and the calls in it of modules that have parameters, by their names."""

    result: Any
    inputs: list[tuple[str, object]]  # First arguments.
    outputs: dict[str, list[Tensor]]

    def agrees_with(self, other: "_Trace", but_for: str) -> bool:
        """The result alone would miss a module that matters only to other inputs.

        One such is the indexer of sparse attention, which keeps every token of a short text.
        """
        names = (self.outputs.keys() | other.outputs.keys()) - {but_for}
        return outputs_agree(self.result, other.result) and all(
            outputs_agree(self.outputs[name], other.outputs[name]) for name in names
        )


def _trace(modules: Mapping[str, nn.Module], run: Callable[[], Any]) -> _Trace:
    inputs: list[tuple[str, object]] = []
    outputs: dict[str, list[Tensor]] = defaultdict(list)

    def before(name: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        inputs.append((name, next(iter((*args, *kwargs.values())), None)))

    def after(name: str, _: nn.Module, __: Any, output: Any) -> None:
        outputs[name] += [each.clone() for each in tensors_in(output)]  # It may be overwritten.

    with ExitStack() as stack:
        for name, module in modules.items():
            if _shapes(module):
                hook = partial(before, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(after, name)))
        return _Trace(run(), inputs, outputs)


def _shapes(module: nn.Module) -> tuple[torch.Size, ...]:
    return tuple(each.shape for each in module.parameters(recurse=False))


def _is_like_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 1 and set(_shapes(module)) == {weight.shape}
