"""Measures how well causal language models predict a text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from needlefish._calibration.sampling import start_tokens
from needlefish.cli._errors import failing_as

_CHUNK_ELEMENTS = 1 << 21  # Logits go in chunks of this size, to keep temporaries small.
_FIRST_CHARACTERS = 4096


@dataclass(frozen=True)
class Window:
    inputs: torch.Tensor
    targets: torch.Tensor  # What follows each of the last inputs.


@dataclass(frozen=True)
class Quality:
    perplexity: float
    divergence: float  # KL(first model ‖ this one), in nats a token.


def read_text(path: Path, operation: str = "check") -> str:
    rule = f"{operation}: --text must be in UTF-8, got {path}"
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{rule}: {error}") from error
    if "\0" in text:  # UTF-16 can decode without an error.
        raise ValueError(f"{rule}, which has NUL characters")
    return text


def make_windows(
    tokenizer: Any, text: str, context: int, max_tokens: int | None, operation: str = "check"
) -> list[Window]:
    """Every token but the text's first is a target once."""
    with failing_as(f"{operation}: the tokenizer failed on the text"):
        tokens = _first_tokens(tokenizer, text, None if max_tokens is None else max_tokens + 1)
    if len(tokens) < 2:
        raise ValueError(f"{operation}: the text must have at least two tokens, got {len(tokens)}")
    start = start_tokens(tokenizer)
    step = context - len(start)
    pieces = (tokens[first : first + step + 1] for first in range(0, len(tokens) - 1, step))
    return [Window(torch.tensor(start + piece[:-1]), torch.tensor(piece[1:])) for piece in pieces]


@torch.inference_mode()
def evaluate(models: Sequence[Any], windows: Iterable[Window]) -> list[Quality]:
    """The models take turns at each window: a whole text's logits would be too large to keep."""
    sums = torch.zeros(len(models), 2, dtype=torch.float64, device=models[0].device)
    count = 0
    for window in windows:
        targets = window.targets.to(sums.device)
        first = _logits(models[0], window)
        for index, model in enumerate(models):
            sums[index] += _losses(_logits(model, window) if index else first, first, targets)
        count += len(targets)
    surprises, divergences = (sums / count).unbind(1)
    return list(map(Quality, surprises.exp().tolist(), divergences.tolist()))


def divergence(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """The mean over their rows of KL(reference ‖ logits)."""
    return float(_losses(logits, reference, reference.argmax(1))[1]) / len(logits)


def first_output(output: Any) -> torch.Tensor:
    """Of a Transformers model that was given no labels: its logits, if it has a head."""
    result: torch.Tensor = output.get("logits", output[0])
    return result


def _first_tokens(tokenizer: Any, text: str, count: int | None) -> list[int]:
    """A cut can change the tokens before it, so the part that is read doubles until they settle."""
    size = len(text) if count is None else max(count, _FIRST_CHARACTERS)
    previous: list[int] = []
    while True:
        encoded = tokenizer(text[:size], add_special_tokens=False, verbose=False)
        tokens: list[int] = encoded["input_ids"][:count]
        if size >= len(text) or (len(tokens) == count and tokens == previous):
            return tokens
        previous, size = tokens, 2 * size


def _logits(model: Any, window: Window) -> torch.Tensor:
    logits: torch.Tensor = model(window.inputs[None].to(model.device), use_cache=False).logits
    return logits[0, -len(window.targets) :]


def _losses(logits: torch.Tensor, reference: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Returns the sums of the targets' negative log-likelihoods, and of KL(reference ‖ logits)."""
    sums = logits.new_zeros(2, dtype=torch.float64)
    rows = max(1, _CHUNK_ELEMENTS // logits.shape[1])
    for ours, theirs, wanted in zip(
        logits.split(rows), reference.split(rows), targets.split(rows), strict=True
    ):
        log_q, log_p = ours.float().log_softmax(1), theirs.float().log_softmax(1)
        sums[0] -= log_q.gather(1, wanted[:, None]).sum()
        sums[1] += (log_p.exp() * (log_p - log_q)).sum()
    return sums
