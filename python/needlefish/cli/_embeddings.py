"""Decides whether `needlefish generate` may hold a model's embedding and head in 8 bits."""

from typing import Any

import torch
from torch import Tensor

from needlefish._models.embeddings import quantize_embeddings_

SCHEME = "w8a16-g128"
MOST_DIVERGENCE = 0.005  # In nats a token. SmolLM2's head adds less, and GPT-2's adds more.

_TEXT = (
    "The ferry left at dawn, carrying 42 passengers and a crate of oranges. Halfway across the "
    'lake, its engine stopped. "Does anyone know how to mend a fuel pump?" the captain asked. '
    "Nobody did, so they rowed, and reached the harbour shortly before dark."
)


@torch.no_grad()
def try_quantizing(model: Any, tokenizer: Any, positions: int | None) -> float | None:
    """Quantises them, and returns the KL divergence that the head then adds on a short text.

    It returns None, and changes nothing, for a model whose embedding or head cannot be converted.
    """
    known = model.get_input_embeddings().weight.shape[0]
    tokens = [token for token in tokenizer(_TEXT)["input_ids"] if token < known][:positions]
    head = model.get_output_embeddings()
    if head is None or not tokens:
        return None
    calls: list[tuple[Tensor, Tensor]] = []
    with head.register_forward_hook(lambda _, x, y: calls.append((x[0], y.clone()))):
        model(torch.tensor([tokens], device=model.device), use_cache=False)
    if not calls:
        return None
    try:
        quantize_embeddings_(model, SCHEME)
    except ValueError:
        return None
    x, logits = calls[0]
    before, after = (each.float().log_softmax(-1) for each in (logits, head(x)))
    return float((before.exp() * (before - after)).sum(-1).mean())
