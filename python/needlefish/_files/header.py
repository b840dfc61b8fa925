"""A stored tensor without its data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

# The float types, by the names that headers give them.
FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}

Read = Callable[["Header"], torch.Tensor]  # Reads a tensor that a file holds under its own name.


@dataclass(frozen=True)
class Header:
    name: str
    file: str
    place: str  # The file, as errors name it.
    dtype: str
    shape: tuple[int, ...]

    def load(self, read: Read) -> torch.Tensor:
        """Returns the data. A subclass may stand for a part of a stored tensor, or for several."""
        return read(self)

    def __str__(self) -> str:
        return f"{self.place}: {self.name}"


@dataclass(frozen=True, eq=False)
class LoadedHeader(Header):
    """Stands for a tensor that is already in memory."""

    tensor: torch.Tensor

    def load(self, read: Read) -> torch.Tensor:
        return self.tensor
