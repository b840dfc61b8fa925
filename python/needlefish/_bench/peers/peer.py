"""What the benchmark asks of a peer."""

import multiprocessing
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import FP8, Scheme

Product = Callable[..., Tensor]
BLOCK = 128  # The side of the only blocks of scales that any peer takes.
_MOST_PROCESSES = 16  # Each takes about half a gigabyte of the GPU's memory.


def compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))


def compile_in_processes(jobs: Sequence[Callable[[], None]]) -> None:
    """Runs the compilers of a library that holds Python's lock, and keeps its kernels on disk."""
    count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


@dataclass(frozen=True)
class Task:
    scheme: Scheme
    device: torch.device
    dtype: torch.dtype
    quantized_input: bool = False
    fast_accum: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether x is float or has symmetric 8-bit codes, with no sparsity and no squared ReLU.

        The weight also has no table, no minimums, and one level of group scales.
        """
        scheme = self.scheme
        is_special = scheme.has_table or scheme.zero_points == "minimum" or scheme.multiplier_bits
        return self.has_plain_tokens and not (scheme.is_sparse or is_special)

    @property
    def has_plain_tokens(self) -> bool:
        scheme = self.scheme
        is_special = scheme.prunes_activations or scheme.has_squared_relu
        return scheme.activation_bits >= 8 and not (is_special or scheme.has_activation_zero_points)

    @property
    def has_byte_rows(self) -> bool:
        """Whether the weight is symmetric int8 or FP8, with one scale a row."""
        return (
            self.scheme.bits == 8 and not self.scheme.group_size and not self.scheme.has_zero_points
        )

    @property
    def has_fp8_blocks(self) -> bool:
        return self.scheme == Scheme(
            FP8, "fp8", BLOCK, block_rows=BLOCK, activation_group_size=BLOCK
        )


class Peer(ABC):
    """One kernel, with one weight. Any method but `runs` may raise, to refuse a shape or a type."""

    name: ClassVar[str]
    packages: ClassVar[tuple[str, ...]] = ("torch",)  # The names are pip's, with its own first.
    installation: ClassVar[str | None] = None  # What to do, if pip cannot install them.
    devices: ClassVar[tuple[str, ...]] = ("cuda",)
    applies_scales: ClassVar[bool] = True
    most_copies: ClassVar[int | None] = None
    # Beyond what any kernel may err by, as a share of each weight.
    slack: ClassVar[float] = 0

    tensors: Sequence[Tensor]  # The weight, as the kernel reads it.

    def __init__(self, weight: QuantizedWeight, task: Task) -> None:
        self.task = task
        self.n, self.k = weight.shape
        self.tensors = self._pack(weight)

    @staticmethod
    @abstractmethod
    def runs(task: Task) -> bool:
        """Whether the kernel is for this scheme."""

    @staticmethod
    def quantizes(task: Task) -> bool:
        """Whether its time includes quantising x, for a scheme that does so."""
        return False

    @classmethod  # noqa: B027
    def precompile(cls, peers: Sequence[Any], batches: Sequence[int]) -> None:
        """Compiles what those instances need, on all cores."""

    def copy(self) -> Sequence[Any]:
        """The arguments of a product, in memory of their own."""
        return [tensor.clone() for tensor in self.tensors]

    @abstractmethod
    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        """Does what is not timed, and returns what is: a function of `*copy()`."""

    def finish(self, output: Tensor, tokens: QuantizedActivations | None) -> Tensor:
        """Makes y of a product's output, to be checked."""
        return output

    @abstractmethod
    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]: ...

    def _require_multiples(self, n: int, k: int) -> None:
        """Some kernels do not check, and would read out of bounds."""
        if self.n % n or self.k % k:
            raise ValueError(f"N must be a multiple of {n}, and K of {k}")

    def _require_type(self, *dtypes: torch.dtype) -> None:
        if self.task.dtype not in dtypes:
            names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise ValueError(f"it needs --dtype {names}")

    def _byte_codes(self, weight: QuantizedWeight) -> Tensor:
        """8-bit codes in the type of their values."""
        codes = weight.codes.to(self.task.device)
        if self.task.scheme.is_integer:
            return (codes ^ 0x80).view(torch.int8)  # Subtracts 128.
        return codes.view(torch.float8_e4m3fn)

    def _zero_points(self, weight: QuantizedWeight) -> Tensor:
        """The zero points in float32. Symmetric codes get the code of zero."""
        if weight.zero_points is None:
            return torch.full(weight.scales.shape, float(self.task.scheme.weight.zero_code))
        return weight.zero_points.float()
