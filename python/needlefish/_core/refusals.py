"""The C++ library's refusals of bad arguments: keeps them `ValueError`s, and gives their parts.

PyTorch 2.11 makes a `ValueError` of an operator's `std::invalid_argument`. Later releases make a
`RuntimeError`, and their stable ABI passes on nothing but the text. So the library keeps each
thread's last refusal, and an error is that refusal if it has that text.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch


class Refusal(NamedTuple):
    field: str  # The weight's tensor that is at fault, such as "scales". It may be empty.
    rule: str  # The message without its operation.


def refusal_behind(error: Exception) -> Refusal | None:
    """Returns None unless `error` is the last refusal that the library made in this thread."""
    message, field, rule = torch.ops.needlefish._last_refusal()
    return Refusal(field, rule) if message and message == str(error) else None


def restore_value_errors(ops: Any) -> None:
    """Wraps the namespace's operators themselves, since exported and compiled code calls them."""
    if _keeps_value_errors(ops):
        return
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == ops.name:
            packet = getattr(ops, name)
            for operator in (packet, packet.default):
                operator._op = raising_value_errors(operator._op)


def raising_value_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if type(error) is RuntimeError and refusal_behind(error):
                raise ValueError(str(error)) from None
            raise

    return call


def _keeps_value_errors(ops: Any) -> bool:
    try:
        ops._parse_scheme("")
    except (ValueError, RuntimeError) as error:
        return isinstance(error, ValueError)
    raise AssertionError("an empty scheme must be refused")
