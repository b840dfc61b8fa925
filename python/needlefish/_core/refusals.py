"""Keeps the C++ library's refusals of bad arguments `ValueError`s.

PyTorch 2.11 makes one of an operator's `std::invalid_argument`. Later releases make it a
`RuntimeError`, and their stable ABI cannot throw anything better. Only the wording is left to tell
it by, which is that of `src/core/errors.h`.
"""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

_REFUSAL = re.compile(r".*, got ")
# These have the same form, but the fault is the machine's.
_LACK = re.compile(r"NVRTC was not found|linear: the GPU kernels need")


def restore_value_errors(ops: Any) -> None:
    """For the namespace's operators themselves, which exported and compiled code calls too."""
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
            message = str(error)
            if type(error) is RuntimeError and _REFUSAL.match(message) and not _LACK.match(message):
                raise ValueError(message) from None
            raise

    return call


def _keeps_value_errors(ops: Any) -> bool:
    try:
        ops._describe_scheme("")
    except (ValueError, RuntimeError) as error:
        return isinstance(error, ValueError)
    raise AssertionError("an empty scheme must be refused")
