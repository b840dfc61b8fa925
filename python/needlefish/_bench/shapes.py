"""The layers and the numbers of tokens that are timed."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch


class Shape(NamedTuple):
    n: int
    k: int


Models = Mapping[str, Mapping[str, Shape]]


def _llama_block(
    hidden: int, key_value: int, intermediate: int, ranks: int = 1
) -> dict[str, Shape]:
    """One rank's share under tensor parallelism, which splits N and then K."""
    return {
        "qkv": Shape((hidden + 2 * key_value) // ranks, hidden),
        "o": Shape(hidden, hidden // ranks),
        "gate_up": Shape(2 * intermediate // ranks, hidden),
        "down": Shape(hidden, intermediate // ranks),
    }


MODELS = {
    "llama-3.2-1b": _llama_block(2048, 512, 8192),
    "llama-3-8b": _llama_block(4096, 1024, 14336),
    "llama-3-70b-tp8": _llama_block(8192, 1024, 28672, ranks=8),
    "llama-3-70b": _llama_block(8192, 1024, 28672),
}
_DEFAULT_MODEL = {"cpu": "llama-3.2-1b", "cuda": "llama-3-8b"}


def choose_models(
    names: list[str] | None, n: int | None, k: int | None, device: torch.device
) -> Models:
    if n is None and k is None:
        names = names or [_DEFAULT_MODEL[device.type]]
        for name in names:
            if name not in MODELS:
                raise ValueError(f"--model must be one of {', '.join(MODELS)}, got {name!r}")
        return {name: MODELS[name] for name in names}
    if n is None or k is None or names:
        raise ValueError(f"give --model, or both --n and --k, got model={names}, n={n}, k={k}")
    return {f"N = {n}, K = {k}": {"linear": Shape(n, k)}}


def parse_batches(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]{0,17}(, ?[1-9][0-9]{0,17})*", text):
        raise ValueError(f"--m must be positive integers between commas, got {text!r}")
    return sorted({int(part) for part in text.split(",")})
