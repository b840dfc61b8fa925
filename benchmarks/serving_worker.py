"""The worker of serving_engine.py. An engine that imported it could no longer fork."""

import time
from typing import Any

import torch
from serving_engine import wait_for_turn
from vllm.v1.worker.gpu_worker import Worker


class TimedWorker(Worker):
    def load_model(self, **options: Any) -> None:
        wait_for_turn("load")
        start = time.perf_counter()
        super().load_model(**options)
        torch.cuda.synchronize()
        wait_for_turn("compile", f"loads in {time.perf_counter() - start:.1f} s")
