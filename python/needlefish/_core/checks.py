"""Checks of Python types, and the wording of errors. Rules about shapes and values live in C++."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch

MOST_PINNED_BYTES = 2**29


def require_type(operation: str, name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        article = "an" if expected.__name__[0] in "AEIOUaeiou" else "a"
        raise TypeError(
            f"{operation}: {name} must be {article} {expected.__name__}, got {type(value).__name__}"
        )


def host_tensor(
    operation: str, name: str, value: torch.Tensor, reuse_memory: bool = False
) -> torch.Tensor:
    """Returns `value` in host memory and outside autograd, copying only if it must.

    `reuse_memory` suits a copy that is dropped at once.
    """
    require_type(operation, name, value, torch.Tensor)
    if hasattr(value, "__tensor_flatten__"):
        raise TypeError(f"{operation}: {name} must be a plain tensor, got {type(value).__name__}")
    if value.is_meta:
        raise ValueError(f"{operation}: {name} must hold data, got a tensor on the meta device")
    if value.layout != torch.strided:
        raise ValueError(f"{operation}: {name} must be dense, got layout {value.layout}")
    if value.is_cuda and reuse_memory and value.nbytes <= MOST_PINNED_BYTES:
        # PyTorch keeps pinned memory for the next call, so the copy meets no page faults.
        return torch.empty_like(value, device="cpu", pin_memory=True).copy_(value.detach())
    return value.detach().cpu()


@contextmanager
def errors_of(place: str) -> Iterator[None]:
    """Puts `place` before the message of a bad argument's error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{place}: {error}") from error


def either(choices: Iterable[object]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last


def first_difference(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    name = next((name for name in ours if ours[name] != theirs[name]), None)
    return name and f"must agree on {name}, got {ours[name]} and {theirs[name]}"
