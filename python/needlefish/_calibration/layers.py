"""What is to be calibrated, in terms that need no knowledge of a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor, nn


class ExpertsForm(Protocol):
    """What a module of float experts computes, and how it lays out its two stacks."""

    @property
    def activation(self) -> str: ...
    @property
    def is_transposed(self) -> bool: ...
    @property
    def is_masked(self) -> bool: ...
    @property
    def stacks(self) -> tuple[str, str]: ...
    def parts(self, stack: str, rows: Tensor) -> list[Tensor]: ...


class Place(NamedTuple):
    """Where an [N, K] matrix lies in a model."""

    layer: str
    parameter: str = "weight"
    expert: int = 0
    part: int = 0  # An expert's gate and up are apart.


@dataclass(frozen=True)
class Layer:
    """A linear layer, or a module of experts."""

    name: str
    module: nn.Module
    is_transposed: bool = False  # Whether a linear layer's weight is [K, N].
    experts: ExpertsForm | None = None
    twins: tuple[nn.Module, ...] = ()  # Other linear layers that will share the quantised weight.

    def matrices(self) -> Iterator[tuple[Place, Tensor]]:
        """Views of the parameters that the module holds at present."""
        if (form := self.experts) is None:
            weight: Tensor = self.module.weight  # type: ignore[assignment]
            yield Place(self.name), weight.T if self.is_transposed else weight
            return
        for name in form.stacks:
            stack = getattr(self.module, name)
            for expert, rows in enumerate(stack.mT if form.is_transposed else stack):
                for part, matrix in enumerate(form.parts(name, rows)):
                    yield Place(self.name, name, expert, part), matrix
