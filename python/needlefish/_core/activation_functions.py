"""What the kernels' epilogues compute, in PyTorch's operators."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

_CLAMP_LIMIT = 7.0
_CLAMPED_SLOPE = 1.702
_SWIGLU_LIMIT = 10.0


def _gated(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    return function(y[..., ::2]) * y[..., 1::2]


def _clamped_pair(y: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    return y[..., ::2].clamp(max=limit), y[..., 1::2].clamp(-limit, limit)


def _clamped_swiglu(y: Tensor) -> Tensor:
    gate, up = _clamped_pair(y, _CLAMP_LIMIT)
    return gate * (_CLAMPED_SLOPE * gate).sigmoid() * (up + 1)


def _limited_swiglu(y: Tensor) -> Tensor:
    gate, up = _clamped_pair(y, _SWIGLU_LIMIT)
    return functional.silu(gate) * up


GATED: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": partial(_gated, functional.silu),
    "geglu": partial(_gated, functional.gelu),
    "geglu_tanh": partial(_gated, partial(functional.gelu, approximate="tanh")),
    "swiglu_clamped": _clamped_swiglu,
    "swiglu_limit10": _limited_swiglu,
}
UNGATED: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "relu2": lambda y: functional.relu(y).square(),
    "none": lambda y: y,
}
FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {None: UNGATED["none"]}
FUNCTIONS.update((UNGATED | GATED).items())


def output_columns(operation: str, n: int, activation: str | None) -> int:
    """The width of y. It checks the activation, for callers that run before C++ does."""
    if activation not in FUNCTIONS:
        names = ", ".join(name for name in FUNCTIONS if name not in (None, "none"))
        raise ValueError(f"{operation}: the activation must be {names} or none, got {activation!r}")
    if activation not in GATED:
        return n
    if n % 2:
        raise ValueError(f"{operation}: a gated activation needs an even N, got {n}")
    return n // 2
