"""Has a causal language model write its own calibration text."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CAPITALISED_WORD = re.compile(r" ?[A-Z][a-z]{2,}")


@torch.no_grad()
def sample_text(
    model: Any,
    tokenizer: Any,
    sequences: int,
    length: int,
    seed: int = 0,
    on_token: Callable[[], object] = lambda: None,
) -> Tensor:
    """Returns [sequences, length] tokens, drawn at temperature 1 with special tokens barred.

    Each sequence starts from a random capitalised word, so that their subjects differ.
    """
    generator = torch.Generator().manual_seed(seed)
    known = min(len(tokenizer), model.config.get_text_config().vocab_size)
    special = {*tokenizer.all_special_ids}
    special |= {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    ordinary = [token for token in range(known) if token not in special]
    words = _capitalised_words(tokenizer, ordinary) or ordinary
    start = start_tokens(tokenizer)
    picks = torch.randint(len(words), (sequences,), generator=generator, device="cpu")
    prompts = torch.tensor([[*start, words[pick]] for pick in picks], device=model.device)
    barred = torch.tensor([token for token in special if token < known], dtype=torch.int64)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Leaves one token possible. `multinomial` would draw a number for every token."""
        allowed = logits[:, :known].index_fill(1, barred.to(logits.device), -torch.inf)
        # The sums are made on the host, because a GPU's cumsum does not repeat bit for bit.
        sums = allowed.softmax(1).cpu().cumsum(1)
        if not sums[:, -1].isfinite().all():
            raise ValueError("the model cannot sample text, because its logits are not finite")
        points = (1 - torch.rand(sequences, 1, generator=generator, device="cpu")) * sums[:, -1:]
        on_token()
        chosen = torch.searchsorted(sums, points).to(logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

    # A checkpoint's own settings could add penalties, or end a sequence early.
    own_settings, model.generation_config = model.generation_config, type(model.generation_config)()
    try:
        tokens: Tensor = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_length=length,
            do_sample=False,
            logits_processor=[draw],
        )
    finally:
        model.generation_config = own_settings
    return tokens.cpu()


def start_tokens(tokenizer: Any) -> list[int]:
    """A model that was trained with a start token predicts badly without one."""
    return [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]


def _capitalised_words(tokenizer: Any, tokens: list[int]) -> list[int]:
    texts = tokenizer.batch_decode([[token] for token in tokens])
    pairs = zip(tokens, texts, strict=True)
    return [token for token, text in pairs if _CAPITALISED_WORD.fullmatch(text)]
