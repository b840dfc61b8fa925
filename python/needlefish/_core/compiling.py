"""Compiles the GPU kernels of packed weights in the background, so that no call waits for one."""

import os
import random
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from needlefish._core import blas
from needlefish._core.library import ops

_NICENESS = 10  # Loading goes on meanwhile, and comes first.


class BackgroundCompiler:
    """Fills the kernel cache on as many threads as PyTorch has."""

    def __init__(self, architecture: str | None = None) -> None:
        """`architecture`, such as "sm_90", stands in for that of the device."""
        self._architecture = architecture
        self._calls: set[tuple[object, ...]] = set()
        self._kernels: set[tuple[str, ...]] = set()
        self._tasks: list[Future[bool]] = []
        self._pool: ThreadPoolExecutor | None = None

    def add(
        self, layout: str, dtype: torch.dtype, activation: str | None, is_experts: bool, gpu: int
    ) -> None:
        """Starts on every kernel that a weight of this layout can need, at any M."""
        call = (layout, dtype, activation, gpu, self._architecture, is_experts)
        if layout in blas.TYPES or call in self._calls:
            return
        self._calls.add(call)
        kernels = list(set(zip(*ops._kernels_of_layout(*call), strict=True)) - self._kernels)
        self._kernels.update(kernels)
        # Ranks share the cache, so in different orders they share the work.
        random.SystemRandom().shuffle(kernels)
        self._pool = self._pool or ThreadPoolExecutor(
            torch.get_num_threads(), initializer=partial(os.nice, _NICENESS)
        )
        self._tasks += [self._pool.submit(ops._compile_into_cache, *each) for each in kernels]

    def wait(self) -> int:
        """Returns how many kernels were not in the cache. Raises if that cannot be written."""
        pool, tasks, self._pool, self._tasks = self._pool, self._tasks, None, []
        try:
            return sum(task.result() for task in tasks)
        finally:
            if pool:
                pool.shutdown(cancel_futures=True)
