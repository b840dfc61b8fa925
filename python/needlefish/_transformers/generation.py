"""The hooks through which `generate` lets another function take its steps, and its caches."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
)
from transformers.generation.utils import DeferredStopCheck
from transformers.modeling_outputs import CausalLMOutputWithPast

Forward = Callable[..., Any]

UNREAD_ARGUMENTS = ("tokenizer",)  # `generate` passes these on to a forward that ignores them.

# The model whose loop is running, and what takes its steps. A stop rule may run another model.
_running: ContextVar[tuple[object, Forward | None]] = ContextVar("running", default=(None, None))


class Stepper:
    """What a model's `generate` asks for its steps."""

    def steps(
        self, model: Any, max_length: int, keeps_cache: bool
    ) -> AbstractContextManager[Forward]:
        """Gives what one call of `generate` runs in place of the model, after the prompt."""
        raise NotImplementedError

    def decline(self, reason: str) -> None:
        """Hears why a call of `generate` runs the model itself."""
        raise NotImplementedError

    def forget(self) -> None:
        """Lets go of the model's tensors."""
        raise NotImplementedError


def install(model: Any, stepper: Stepper) -> None:
    if not isinstance(model, _Stepped):
        own_class: type = type(model)
        model.__class__ = _stepped_class(own_class)
    model._stepper = stepper


class _Stepped:
    """Comes before the model's own class. `generate` finds its loop by class, not by instance."""

    _stepper: Stepper
    _own_class: Any

    def _validate_generation_mode(self, mode: Any, config: Any, *others: Any) -> None:
        self._own_class._validate_generation_mode(self, mode, config, *others)
        if mode.value not in ("greedy_search", "sample") and not config.disable_compile:
            self._stepper.decline(f"it uses {mode.value.replace('_', ' ')}")

    def _sample(self, *args: Any, generation_config: Any, **kwargs: Any) -> Any:
        def run(step: Forward | None) -> Any:
            outer = _running.set((self, step))
            try:
                return self._own_class._sample(
                    self, *args, generation_config=generation_config, **kwargs
                )
            finally:
                _running.reset(outer)

        if generation_config.disable_compile:
            return run(None)
        name = cache_name(kwargs)
        if reason := _obstacle(self, generation_config, kwargs[name] if name else None):
            self._stepper.decline(reason)
            return run(None)
        is_callers = getattr(kwargs[name], "_is_user_defined", False)
        keeps_cache = is_callers or generation_config.return_dict_in_generate
        with self._stepper.steps(self, generation_config.max_length, keeps_cache) as step:
            return run(step)

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        return bool(_step_of(self) or self._own_class._valid_auto_compile_criteria(self, *args))

    def get_compiled_call(self, *args: Any) -> Any:
        return _step_of(self) or self._own_class.get_compiled_call(self, *args)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._stepper.forget()
        return self._own_class._apply(self, *args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._stepper.forget()  # A layer refuses to replace a weight that a CUDA graph reads.
        return self._own_class.load_state_dict(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, (self._own_class,), self._own_class.__getstate__(self)


def _step_of(model: object) -> Forward | None:
    owner, step = _running.get()
    return step if owner is model else None


@cache
def _stepped_class(own_class: type) -> type:
    """It has the original's name, which Transformers and Accelerate go by."""
    members = {"_own_class": own_class, "__module__": own_class.__module__}
    return type(own_class.__name__, (_Stepped, own_class), members)


# Pickles name this function: keep it importable from here.
def _blank(own_class: type) -> object:
    return object.__new__(_stepped_class(own_class))


def _defers_stop(device: torch.device, *args: Any, **kwargs: Any) -> bool:
    """Lets the host queue the next step while a GPU replays this one, as later releases do."""
    is_replayed = device.type == "cuda" and _running.get()[1] is not None
    return bool(_own_defers_stop(torch.device("mps") if is_replayed else device, *args, **kwargs))


_own_defers_stop = DeferredStopCheck.is_supported
if "is_compiled" not in inspect.signature(_own_defers_stop).parameters:  # 5.17 defers only on MPS.
    DeferredStopCheck.is_supported = staticmethod(_defers_stop)  # type: ignore[method-assign]


def _obstacle(model: Any, config: Any, cache: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if not model._can_compile_fullgraph:
        return "the model does not support a static cache"
    if (attention := model.config.get_text_config()._attn_implementation) not in ("sdpa", "eager"):
        return f"the model's attention is {attention}, and not sdpa or eager"
    if config.output_attentions or config.output_hidden_states:
        return "it returns attentions or hidden states"
    if config.is_assistant:
        return "the model is another's assistant"
    if cache is None or not config.use_cache:
        return "it uses no cache"
    if type(cache) is not DynamicCache or cache.offloading:
        return "it uses another cache than the default one"
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"the model's cache has a {type(layer).__name__}"
    return None


def foreign_hooks(module: nn.Module) -> Iterator[object]:
    """Leaves out Transformers' own, which do nothing unless hidden states are asked for."""
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            yield hook


def cache_name(arguments: Mapping[str, Any]) -> str:
    """Releases differ on the name of this argument. Returns "" if there is no cache."""
    return next((name for name, each in arguments.items() if isinstance(each, Cache)), "")


def step_output(logits: Tensor, name: str, cache: Any) -> Any:
    return CausalLMOutputWithPast(logits=logits, **{name: cache})


class _SlotLayer(StaticLayer):
    """Writes one token at a position that all layers share, so that none counts for itself.

    It keeps tokens that have left a sliding window. The model's mask hides those.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        super().__init__(max_cache_len=keys.shape[2])
        self.keys, self.values, self.cumulative_length = keys, values, position
        self.batch_size, self.dtype, self.device = len(keys), keys.dtype, keys.device
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        position = self.cumulative_length
        self.cumulative_length = position + 1
        return (
            self.keys.index_copy_(2, position.view(1), key_states),
            self.values.index_copy_(2, position.view(1), value_states),
        )


def static_cache(states: Sequence[Tensor], position: Tensor) -> Any:
    """A cache for one step. `states` has each layer's keys and then its values."""
    pairs = zip(states[::2], states[1::2], strict=True)
    return Cache(layers=[_SlotLayer(keys, values, position) for keys, values in pairs])


class _LentLayer(DynamicLayer):
    """Stands in a dynamic cache for a layer whose tokens have moved to static buffers."""

    is_initialized = True

    def __init__(self, own: Any, buffers: Sequence[Tensor], length: int) -> None:
        self.own, self.buffers, self.length = own, buffers, length
        self.record_past = getattr(own, "record_past", False)

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return self.buffers[0][:, :, : self.length]

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self.buffers[1][:, :, : self.length]

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        self.length -= abs(tokens_to_remove)


def is_filled(cache: Any) -> bool:
    """Whether every layer holds keys and values for the same number of tokens, and some."""
    lengths = {layer.get_seq_length() for layer in cache.layers}
    return len(lengths) == 1 and 0 not in lengths


def lend(cache: Any, capacity: int, states: Sequence[Tensor] | None) -> list[Tensor]:
    """Moves a cache's tokens into `states`, or into new buffers, and returns those.

    It moves a layer at a time, so that memory never holds the whole cache twice.
    """
    length, moved = cache.get_seq_length(), list[Tensor]()
    for index, layer in enumerate(cache.layers):
        for source in (layer.keys, layer.values):
            batch, heads, kept, size = source.shape  # A sliding window keeps only the last.
            buffer = (
                states[len(moved)] if states else source.new_empty(batch, heads, capacity, size)
            )
            torch._dynamo.maybe_mark_dynamic(buffer, 2)  # Compiled code then serves every size.
            buffer.zero_()  # A mask would not hide a NaN.
            buffer[:, :, length - kept : length] = source
            moved.append(buffer)
        own = layer.own if isinstance(layer, _LentLayer) else layer
        own.keys, own.values, own.is_initialized = None, None, False
        cache.layers[index] = _LentLayer(own, moved[-2:], length)
    return moved


def advance(cache: Any) -> None:
    """Counts a token that a step has written to the buffers."""
    for layer in cache.layers:
        layer.length += 1


@torch.no_grad()
def give_back(cache: Any) -> None:
    """Makes an ordinary cache of it again, which shares nothing with the buffers."""
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, _LentLayer):
            if layer.own.is_sliding:
                layer.own.cumulative_length, layer.own.record_past = 0, layer.record_past
            layer.own.update(layer.keys, layer.values)
            cache.layers[index] = layer.own
