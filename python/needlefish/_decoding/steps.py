"""Takes `generate`'s steps by replaying a recording of one, over a static cache."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from needlefish._decoding import model_state
from needlefish._decoding.programs import Program, make_program, replayer
from needlefish._decoding.recording import UnrepeatableError
from needlefish._transformers import generation

_MASK = "attention_mask"
_LEAST_GROWTH = 256  # In tokens.
_GPU_GROWTH = 2048  # In the tokens of a whole batch.
_MOST_PROGRAMS = 32


def capacity_for(length: int, most: int, batch: int, device: torch.device) -> int:
    """Room for more than `length` tokens of a text that will have at most `most`."""
    unit = max(_LEAST_GROWTH, _power_above(length) // 8)
    if device.type == "cuda":  # There a recording takes as long as hundreds of steps.
        unit = max(unit, min(_power_above(most), _GPU_GROWTH // _power_above(batch - 1)))
    return (length // unit + 1) * unit


def _power_above(number: int) -> int:
    return 1 << number.bit_length()


class Shape(NamedTuple):
    """All that a recording fixes, apart from the model."""

    arguments: tuple[tuple[str, Hashable], ...]
    capacity: int


class Buffers(NamedTuple):
    """The tensors that a step reads, which keep their addresses, and the step on them."""

    shape: Shape
    position: Tensor
    arguments: dict[str, Tensor]
    states: list[Tensor]
    replay: Callable[[], Tensor]


class Decoder(generation.Stepper):
    """What one model keeps between calls of `generate`. A copy or a pickle starts afresh."""

    def __init__(self, compiles: bool) -> None:
        self.compiles = compiles
        self._lock = threading.RLock()
        self._reasons_given: set[str] = set()
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self.compiles,)

    def forget(self) -> None:
        self._state: object = None
        self._programs: dict[Shape, Program | str] = {}  # A text says why there is none.
        self._spare: Buffers | None = None

    def decline(self, reason: str) -> None:
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            warnings.warn(f"optimize: generate runs step by step, because {reason}", stacklevel=1)

    @contextmanager
    def steps(self, model: Any, max_length: int, keeps_cache: bool) -> Iterator[generation.Forward]:
        steps = _Steps(self, model, max_length)
        try:
            yield steps
        finally:
            steps.release(keeps_cache)

    def notice(self, model: Any) -> object:
        """Forgets all that was recorded if the model has changed. Returns a token for `keep`."""
        state = model_state.summary(model)
        with self._lock:
            if state != self._state:
                self.forget()
                self._state = state
            return self._state

    def keep(self, buffers: Buffers, token: object) -> None:
        with self._lock:
            if token is self._state:
                self._spare = buffers

    def buffers(self, model: Any, shape: Shape, cache: Any, given: Mapping[str, Any]) -> Buffers:
        """Moves the cache into buffers that are the caller's alone, until it calls `keep`."""
        with self._lock:
            if isinstance(program := self._programs.get(shape), str):
                raise UnrepeatableError(program)
            spare, self._spare = self._spare, None
            if spare is not None and spare.shape == shape:
                generation.lend(cache, shape.capacity, spare.states)
                spare.arguments[_MASK].zero_()
                return spare
            del spare  # Its memory is needed now.
            states = generation.lend(cache, shape.capacity, None)
            position = torch.tensor(cache.get_seq_length(), device=states[0].device)
            arguments = _static_arguments(given, shape.capacity, position.device)
            inputs = [position, *arguments.values(), *states]
            if program is None:
                program = self._record(model, shape, partial(_forward, model, given), inputs)
            return Buffers(shape, position, arguments, states, replayer(program, inputs))

    def _record(
        self, model: Any, shape: Shape, forward: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Program:
        if len(self._programs) == _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        try:
            before = model_state.summary(model)
            program = make_program(forward, inputs, self.compiles)
            if model_state.summary(model) != before:
                raise UnrepeatableError("its forward changes the model's attributes")
        except UnrepeatableError as error:
            self._programs[shape] = str(error)
            raise
        self._programs[shape] = program
        return program


class _Steps:
    """Stands in for the model during one call of `generate`."""

    def __init__(self, decoder: Decoder, model: Any, max_length: int) -> None:
        self._decoder, self._model, self._max_length = decoder, model, max_length
        self._buffers: Buffers | None = None
        self._cache: Any = None
        self._token: object = None
        self._has_declined = False

    def __call__(self, **given: Any) -> Any:
        name = generation.cache_name(given)
        tokens = given.get("input_ids")
        # A prompt comes here too, if it is read in chunks.
        is_step = name and tokens is not None and tokens.shape[1] == 1
        if is_step and given[name].get_seq_length() and not self._has_declined:
            try:
                with torch.inference_mode():
                    logits = self._step(given[name], given)
                return generation.step_output(logits, name, given[name])
            except UnrepeatableError as error:
                self._has_declined = True
                reason = str(error)
            self.release(keeps_cache=True)
            self._decoder.decline(reason)
        self.release(keeps_cache=True)
        return self._model(**given)

    def release(self, keeps_cache: bool) -> None:
        if self._cache is not None and keeps_cache:
            generation.give_back(self._cache)
        if self._buffers is not None:
            self._decoder.keep(self._buffers, self._token)
        self._cache = self._buffers = None

    def _step(self, cache: Any, given: Mapping[str, Any]) -> Tensor:
        length, tokens = cache.get_seq_length(), given["input_ids"]
        if given.get(_MASK) is None:  # Without one, some models search the tokens for padding.
            given = {**given, _MASK: tokens.new_ones(len(tokens), length + 1)}
        capacity = capacity_for(length + 1, self._max_length, len(tokens), tokens.device)
        shape = Shape(_describe(given, length), capacity)
        if self._buffers is None:
            model_state.require_replayable(self._model)
            if not generation.is_filled(cache):
                raise UnrepeatableError("the model leaves some layers of its cache empty")
            self._cache, self._token = cache, self._decoder.notice(self._model)
        elif cache is not self._cache or shape.arguments != self._buffers.shape.arguments:
            raise UnrepeatableError("the model's arguments change from step to step")
        if self._buffers is None or shape != self._buffers.shape:
            self._buffers = None
            self._buffers = self._decoder.buffers(self._model, shape, cache, given)

        self._buffers.position.fill_(length)
        for name, buffer in self._buffers.arguments.items():
            (buffer[:, : length + 1] if name == _MASK else buffer).copy_(given[name])
        logits = self._buffers.replay()
        generation.advance(cache)
        return logits


def _describe(given: Mapping[str, Any], length: int) -> tuple[tuple[str, Hashable], ...]:
    described: list[tuple[str, Hashable]] = []
    for name, argument in given.items():
        if isinstance(argument, Tensor):
            if name == _MASK and argument.shape[1:] != (length + 1,):
                raise UnrepeatableError("its attention mask does not have one entry for each token")
            described.append((name, (name == _MASK or argument.shape, argument.dtype)))
        elif argument is None or isinstance(argument, int | float | str):
            described.append((name, argument))
        elif name not in (generation.cache_name(given), *generation.UNREAD_ARGUMENTS):
            raise UnrepeatableError(f"the model's argument {name} is a {type(argument).__name__}")
    return tuple(described)


def _static_arguments(
    given: Mapping[str, Any], capacity: int, device: torch.device
) -> dict[str, Tensor]:
    tensors = {n: each.to(device, copy=True) for n, each in given.items() if torch.is_tensor(each)}
    spare = capacity - tensors[_MASK].shape[1]
    tensors[_MASK] = torch.nn.functional.pad(tensors[_MASK], (0, spare))
    return tensors


def _forward(model: Any, given: Mapping[str, Any], position: Tensor, *inputs: Tensor) -> Tensor:
    """`inputs` are the tensors among the arguments, and then the cache's keys and values."""
    names = [name for name, argument in given.items() if torch.is_tensor(argument)]
    arguments = {**given, **dict(zip(names, inputs, strict=False))}
    arguments[generation.cache_name(given)] = generation.static_cache(
        inputs[len(names) :], position
    )
    try:
        logits: Tensor = model(**arguments).logits
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        # If the static cache is not the cause, the ordinary step raises this again.
        raise UnrepeatableError(f"its forward fails on a static cache: {error!r:.200}") from error
    return logits
