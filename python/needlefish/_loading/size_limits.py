"""Bounds on what a config can make loading build, where no stored tensor bounds it."""

import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

from torch import Tensor
from torch.nn.modules import module as torch_module

from needlefish._files.errors import show
from needlefish._files.header import Header

# Transformers makes a Python object for each of these, even on the meta device.
_MOST = {
    re.compile(
        r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks)|(\w+_)?((en|de)coder_layers|depths?)"
    ): 1024,
    re.compile("num_labels"): 2**20,
}
# Each bound is this much, and grows with the checkpoint.
_FREE_PARTS = 2**13
_FREE_VALUES = 2**28
_PARTS_PER_TENSOR = 8


class TooLarge(ValueError):
    pass


def check_counts(values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            check_counts(value)
        counts = value if isinstance(value, list) else [value]
        for names, most in _MOST.items():
            if names.fullmatch(key) and any(isinstance(n, int) and n > most for n in counts):
                raise TooLarge(f"{key} must be at most {most}, got {show(value)}")


@contextmanager
def bounded_building(headers: Collection[Header]) -> Iterator[None]:
    """Stops this thread once it has built far more modules and parameters than are stored."""
    most = _FREE_PARTS + _PARTS_PER_TENSOR * len(headers)
    thread, count = threading.get_ident(), 0

    def count_part(owner: object, name: str, part: object) -> None:
        nonlocal count
        if threading.get_ident() == thread and (count := count + 1) > most:
            raise TooLarge(
                f"it must make at most {most} modules and parameters for {len(headers)} stored "
                f"tensors, got more by {type(owner).__name__}.{name}"
            )

    with (
        torch_module.register_module_module_registration_hook(count_part),
        torch_module.register_module_parameter_registration_hook(count_part),
    ):
        yield


def check_computed(tensors: dict[str, Tensor], headers: Collection[Header]) -> None:
    """`tensors` are those that the model computes from its config, such as position tables."""
    most = _FREE_VALUES + sum(prod(header.shape) for header in headers)
    if (total := sum(tensor.numel() for tensor in tensors.values())) > most:
        key = max(tensors, key=lambda key: tensors[key].numel())
        raise TooLarge(
            f"it must make at most {most} values that no file holds, got {total}, with "
            f"{list(tensors[key].shape)} for {key}"
        )
