"""Compiles our GPU kernels while vLLM compiles its model, and holds its start until they are done.

NVRTC parses one kernel at a time, so a model's kernels take ten seconds even on 16 cores. Begun
any earlier, they would slow the loader's threads tenfold.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.model_executor.warmup.jit_warmup import VllmJitKernel

from needlefish._core.compiling import BackgroundCompiler
from needlefish._vllm._inbox import logger


class KernelWarmup(VllmJitKernel):
    """vLLM's warm-up takes all of our kernels for a single one."""

    def __init__(self, compiler: BackgroundCompiler) -> None:
        super().__init__()
        self._compiler = compiler
        self._queued: list[Callable[[], None]] = []

    def add(self, *call: Any) -> None:
        """Takes the arguments of `BackgroundCompiler.add`, and keeps them until `start`."""
        self._queued.append(partial(self._compiler.add, *call))

    def start(self, has_warmup: bool) -> None:
        """If vLLM will run no warm-up, as with `enforce_eager`, this waits for the kernels."""
        if not self._queued:
            return
        while self._queued:
            self._queued.pop()()
        if has_warmup:
            self.register_warmup()
        else:
            self.compile(None)

    def get_warmup_keys(self) -> list[None]:
        return [None]

    def compile(self, compile_key: None) -> None:
        start = time.perf_counter()
        try:
            if compiled := self._compiler.wait():
                waited = time.perf_counter() - start
                logger.info("needlefish: waited %.1f s for %d new GPU kernels", waited, compiled)
        except RuntimeError as error:
            logger.warning_once("needlefish: requests may wait for kernels: %s", str(error))
