"""A causal language model that holds its own keys and values, in a form that exports.

Transformers' static cache has attention read, and ExecuTorch copy, every position on each step.
Here attention reads only those that are filled.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

_ATTENTION = "needlefish_stateful"
_WINDOWS = ("sliding_window", "attention_chunk_size")


def longest_context(config: Any) -> int | None:
    """The most positions in which each token attends to all that came before it."""
    config = config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ["any"])
    names = ("max_position_embeddings", *(_WINDOWS if kinds != {"full_attention"} else ()))
    return min(filter(None, (getattr(config, name, None) for name in names)), default=None)


class StatefulDecoder(nn.Module):
    """`forward(tokens, start)` takes [1, T] tokens and the first one's position, as [1].

    It returns the logits after the last token, as [1, vocabulary]. Earlier calls must have covered
    the positions before `start`. This changes `model`, which is then of no use alone.
    """

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.context = model, context
        self.caches = nn.ModuleList()
        tokens = torch.arange(1, min(context, 6) + 1)[None]
        with torch.no_grad():
            expected = model(tokens, use_cache=False).logits[:, -1]
            AttentionInterface.register(_ATTENTION, _attend)
            model.set_attn_implementation(_ATTENTION)
            self(tokens[:, :-1], torch.tensor([0]))  # This makes the caches.
            found = self(tokens[:, -1:], torch.tensor([tokens.shape[1] - 1]))
        # Rounding can change a code of a quantised x. A model that forgot its past differs by more.
        difference = ((found - expected).norm() / (expected - expected.mean()).norm()).item()
        if not (self.caches and difference < 0.1):
            raise ValueError(
                "the model must see earlier tokens through plain causal attention alone, "
                f"got a {type(model).__name__}, which does not"
            )

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        step = _Step(self, tokens.shape[1], start)
        logits: Tensor = self.model(
            tokens,
            position_ids=step.positions[None],
            use_cache=False,
            logits_to_keep=1,
            needlefish_step=step,
        ).logits
        return logits[:, -1]


class _Cache(nn.Module):
    """One layer's keys, as [heads, size of a head, context], and its values, transposed."""

    keys: Tensor
    values: Tensor

    def __init__(self, context: int, key: Tensor, value: Tensor) -> None:
        super().__init__()
        heads = key.shape[1]
        self.register_buffer("keys", key.new_zeros(heads, key.shape[3], context))
        self.register_buffer("values", value.new_zeros(heads, context, value.shape[3]))


class _Step:
    """What the layers share during one call. They must attend in the same order in every call."""

    def __init__(self, decoder: StatefulDecoder, count: int, start: Tensor) -> None:
        self.decoder, self.layer = decoder, 0
        self.positions = torch.arange(count) + start
        self.filled: Any = (start + count).item()
        torch._check(self.filled >= 1)
        torch._check(self.filled <= decoder.context)
        is_later = torch.arange(self.filled) > self.positions[:, None]
        self.mask = torch.where(is_later, -torch.inf, 0.0)

    def remember(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the next layer's keys and values, and returns all that it has so far."""
        caches = self.decoder.caches
        if self.layer == len(caches):
            caches.append(_Cache(self.decoder.context, key, value))
        cache = caches[self.layer]
        assert isinstance(cache, _Cache)
        self.layer += 1
        cache.keys[:, :, self.positions] = key[0].transpose(1, 2)
        cache.values[:, self.positions] = value[0]
        return cache.keys.narrow(2, 0, self.filled), cache.values.narrow(1, 0, self.filled)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    needlefish_step: _Step | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name in ("softcap", "s_aux") if options.get(name) is not None]
    if needlefish_step is None or attention_mask is not None or unknown:
        raise ValueError(f"the model must have plain causal attention, got {type(module).__name__}")
    keys, values = needlefish_step.remember(key, value)
    _, heads, count, size = query.shape
    # The queries that share a head of keys are rows of one product, so the cache is not repeated.
    rows = (query * (scaling or size**-0.5)).reshape(len(keys), -1, size)
    scores = rows.bmm(keys).reshape(heads, count, keys.shape[2]) + needlefish_step.mask
    weights = scores.softmax(dim=-1).to(values.dtype)
    mixed = weights.reshape(len(keys), rows.shape[1], keys.shape[2]).bmm(values)
    return mixed.reshape(1, heads, count, -1).transpose(1, 2), None
