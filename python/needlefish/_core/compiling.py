"""Compiles the GPU kernels of packed weights in the background, so that no call waits for one."""

import random
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from needlefish._core import blas
from needlefish._core.invariance import is_batch_invariant
from needlefish._core.library import ops

# Asking the chooser about more values of M takes longer than compiling what it would rule out.
_MOST_ROWS_ASKED = 32768


class BackgroundCompiler:
    """Fills the kernel cache on as many threads as PyTorch has."""

    def __init__(self, architecture: str | None = None) -> None:
        """`architecture`, such as "sm_90", stands in for that of the device."""
        self._architecture = architecture
        self._calls: set[tuple[object, ...]] = set()
        self._kernels: set[tuple[str, ...]] = set()
        self._lock = threading.Lock()
        self._tasks: deque[Future[bool]] = deque()
        self._pool: ThreadPoolExecutor | None = None

    def add(
        self,
        layout: str,
        dtype: torch.dtype,
        activation: str | None,
        is_experts: bool,
        gpu: int,
        most_rows: int | None = None,
    ) -> None:
        """Starts on every kernel that a weight of this layout can need, for up to `most_rows`."""
        call = (layout, dtype, activation, gpu)
        if layout in blas.TYPES or (*call, is_experts, most_rows) in self._calls:
            return
        self._calls.add((*call, is_experts, most_rows))
        # Under batch invariance, each choice takes many times as long.
        if is_experts or is_batch_invariant() or not most_rows or most_rows > _MOST_ROWS_ASKED:
            list_kernels = partial(ops._kernels_of_layout, *call, self._architecture, is_experts)
        else:
            list_kernels = partial(ops._chosen_kernels, *call, most_rows)
        self._pool = self._pool or ThreadPoolExecutor(torch.get_num_threads())
        self._tasks.append(self._pool.submit(self._start, self._pool, list_kernels))

    def wait(self) -> int:
        """Returns how many kernels were not in the cache. Raises if that cannot be written."""
        compiled = 0
        try:
            while self._tasks:  # A task that lists kernels adds theirs before it ends.
                compiled += self._tasks.popleft().result()
        finally:
            if self._pool:
                self._pool.shutdown(cancel_futures=True)
            self._pool = None
            self._tasks.clear()
        return compiled

    def _start(
        self, pool: ThreadPoolExecutor, list_kernels: Callable[[], Sequence[list[str]]]
    ) -> bool:
        listed = set(zip(*list_kernels(), strict=True))
        with self._lock:
            kernels = list(listed - self._kernels)
            self._kernels |= listed
        # Ranks share the cache, so in different orders they share the work.
        random.SystemRandom().shuffle(kernels)
        self._tasks.extend([pool.submit(ops._compile_into_cache, *each) for each in kernels])
        return False  # It has compiled nothing itself.
