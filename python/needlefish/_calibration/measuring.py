"""Measures a float model: forward through its blocks, and then backward through one at a time."""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from needlefish._calibration.batches import (
    Call,
    Loss,
    outputs_agree,
    probing_loss,
    tensors_in,
)
from needlefish._calibration.blocks import Chain, find_blocks
from needlefish._calibration.folds import Fold, FoldFinder
from needlefish._calibration.input_ranges import InputRange
from needlefish._calibration.layers import Layer, Place
from needlefish._calibration.moments import Moments
from needlefish._calibration.patching import (
    evaluating,
    exact_products,
    fast_products,
    working_copies,
)
from needlefish._calibration.progress import Progress
from needlefish._calibration.taps import Taps

_MOST_BYTES_OF_MOMENTS = 8 << 30  # A block that needs more is run again for the rest.


class Measured(NamedTuple):
    """Some matrices, as float32 on the working device, and the folds among them."""

    weights: dict[Place, Tensor]
    moments: dict[Place, Moments]
    ranges: dict[Place, InputRange]
    folds: list[Fold]


def measure(
    model: nn.Module,
    layers: Mapping[str, Layer],
    calls: list[Call],
    device: torch.device | None,
    progress: Progress,
) -> Generator[Measured, None, None]:
    """Yields each matrix once. The model is as it was given whenever this is not running."""
    with _working(model, device), torch.no_grad():
        chain, folds = _plan(model, layers, calls[0], device)
        stages = _by_stage(layers, chain.prefixes)
        replay = _Replay(chain, stages, calls, progress)
    # The shell finds the angles of rotary embeddings with a product, which must not be rounded.
    # Blocks that run apart keep the exact angles that were recorded for them.
    products = fast_products if chain.blocks else exact_products
    first = next(index for index, inside in enumerate(stages) if inside)
    runs = {index: _within_memory(stages[index]) for index in reversed(range(first, len(stages)))}
    advance = progress.task("Measuring", sum(map(len, runs.values())) * len(calls))

    for index, shares in runs.items():
        is_shell = index == len(chain.blocks)
        modules = chain.shell if is_shell else list(chain.blocks[index].modules())
        for places in shares:
            with _working(model, device), working_copies(modules, device):
                measured = _blank(stages[index], places, folds)
                taps = Taps(measured.moments, measured.ranges)
                with taps.on(stages[index]), products():
                    gradients = replay.backward(index, taps, advance)
            yield measured
            del measured, taps
        replay.step_back(gradients)


class _Replay:
    """Holds the input of every block for every batch, in host memory."""

    def __init__(
        self, chain: Chain, stages: list[list[Layer]], calls: list[Call], progress: Progress
    ) -> None:
        self._chain, self._calls = chain, calls
        self._gradients: list[Tensor | None] = [None] * len(calls)
        self._hidden: list[list[Tensor]] = []  # By block and batch. The last is the last's output.
        if not chain.blocks:
            return
        with working_copies(chain.shell, chain.device):
            records = [(hidden.cpu(), others) for hidden, others in map(chain.record, calls)]
        self._others = [others for _, others in records]
        self._hidden.append([hidden for hidden, _ in records])
        advance = progress.task("Running the float model", len(chain.blocks))
        for index in range(len(chain.blocks)):
            idle = Taps({}, {})  # Their experts, unlike some of Transformers', repeat bit for bit.
            with (
                working_copies(chain.blocks[index].modules(), chain.device),
                idle.on(stages[index]),
                fast_products(),
            ):
                pairs = zip(self._hidden[-1], self._others, strict=True)
                self._hidden.append([chain.run_block(index, h, o[index]).cpu() for h, o in pairs])
            advance()
        _require_finite(self._hidden[-1])

    def backward(
        self, index: int, taps: Taps, advance: Callable[[], object]
    ) -> list[Tensor | None]:
        """Runs a block, or the shell after the last. Returns the gradients of its inputs."""
        gradients = []
        loss: Loss | None
        for batch, call in enumerate(self._calls):
            start = self._hidden[index][batch].detach().requires_grad_() if self._hidden else None
            if start is None or index == len(self._chain.blocks):
                output = self._chain.run_shell(call, start)
                _require_finite(output)
                loss = probing_loss(output, call, seed=batch)
            else:
                output = self._chain.run_block(index, start, self._others[batch][index])
                gradient = self._gradients[batch]
                loss = None if gradient is None else Loss(output, gradient.to(output))
            gradients.append(taps.backward(loss, start))
            del output, loss  # Logits are large, and the next batch needs their memory.
            advance()
        return gradients

    def step_back(self, gradients: list[Tensor | None]) -> None:
        self._gradients = gradients
        del self._hidden[-1:]


def _plan(
    model: nn.Module, layers: Mapping[str, Layer], call: Call, device: torch.device | None
) -> tuple[Chain, list[Fold]]:
    """Takes the model apart, and finds folds, as far as it then gives the same output."""
    chain, finder = Chain(model, find_blocks(model), device), FoldFinder(model, layers)
    expected = chain.run_whole(call)
    _require_finite(expected)
    if chain.blocks:
        for attempt in (finder, None):
            try:
                output, folds = _run_apart(chain, call, attempt)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # A model that needs its real blocks may fail in any way.
                continue
            if outputs_agree(output, expected):
                return chain, folds
        if device is not None:
            warnings.warn(
                "quantize_: this model's blocks do not just follow one another, so all of it must "
                f"fit on {device} in float32",
                stacklevel=1,
            )
    whole = Chain(model, {}, device)
    with working_copies(whole.shell, device):
        return whole, finder.find("", partial(whole.run_shell, call, None))


def _run_apart(chain: Chain, call: Call, finder: FoldFinder | None) -> tuple[Any, list[Fold]]:
    """The model's output, with random scales in all the folds that it also returns."""
    folds: list[Fold] = []
    with working_copies(chain.shell, chain.device):
        hidden, others = chain.record(call)
        for index, (prefix, block) in enumerate(zip(chain.prefixes, chain.blocks, strict=True)):
            run: Callable[[], Tensor] = partial(chain.run_block, index, hidden, others[index])
            with working_copies(block.modules(), chain.device):
                for fold in finder.find(prefix, run) if finder else ():
                    finder.scramble(fold)  # type: ignore[union-attr]
                    folds.append(fold)
                hidden = run()
        return chain.run_shell(call, hidden), folds


def _by_stage(layers: Mapping[str, Layer], prefixes: list[str]) -> list[list[Layer]]:
    """The layers of each block, and last those of the shell."""
    blocks = [[each for name, each in layers.items() if name.startswith(p)] for p in prefixes]
    return [
        *blocks,
        [each for name, each in layers.items() if not name.startswith(tuple(prefixes))],
    ]


def _within_memory(layers: Sequence[Layer]) -> list[set[Place]]:
    """Shares the matrices among runs. There is always one, which passes the gradients on."""
    runs: list[set[Place]] = [set()]
    used = 0
    for layer in sorted(layers, key=lambda each: each.experts is not None):
        for place, weight in layer.matrices():
            if used and used + Moments.nbytes(weight) > _MOST_BYTES_OF_MOMENTS:
                runs.append(set())
                used = 0
            runs[-1].add(place)
            used += Moments.nbytes(weight)
    return runs


def _blank(layers: Sequence[Layer], places: set[Place], folds: list[Fold]) -> Measured:
    matrices = {place: weight for layer in layers for place, weight in layer.matrices()}
    weights = {place: weight for place, weight in matrices.items() if place in places}
    # The experts of a stack share one range, so that a rare expert's is not too narrow.
    shared = {place[:2]: InputRange(weight) for place, weight in matrices.items()}
    elsewhere = {layer.name for layer in layers} - {place.layer for place in places}
    return Measured(
        weights,
        {place: Moments(weight) for place, weight in weights.items()},
        {place: shared[place[:2]] for place in matrices},
        [f for f in folds if {*map(Place, f.consumers)} <= places and f.producer not in elsewhere],
    )


@contextmanager
def _working(model: nn.Module, device: torch.device | None) -> Iterator[None]:
    with ExitStack() as stack:
        for context in (evaluating(model), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        devices = {device} if device else {each.device for each in model.parameters()}
        if any(each.type == "cuda" for each in devices):
            # The fused kernels add their gradients in an order that changes from run to run.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            # On a thread of its own, a backward pass would start with no CUDA context, and warn.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def _require_finite(output: Any) -> None:
    # Models bar tokens with logits of minus infinity.
    if not all(each.max() < torch.inf for each in tensors_in(output) if each.numel()):
        raise ValueError("the float model must give finite outputs for calibration, got others")
