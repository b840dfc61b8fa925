"""One of the vLLM engines that serving.py starts. It takes each step only when it is told to."""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.v1.worker.gpu_worker import Worker

BATCHES = (1, 16, 64)
PROMPT, LONG_PROMPT, STEPS = 16, 2048, 64
NEW_LENGTHS = (3, 24, 50, 100, 200, 400, 800, 1600)


def wait_for_turn(step: str) -> None:
    signals = Path(os.environ["SERVING_SIGNALS"])
    (signals / f"{step}.ready").touch()
    while not (signals / f"{step}.go").exists():
        time.sleep(0.02)


class TimedWorker(Worker):
    def load_model(self, **options: Any) -> None:
        wait_for_turn("load")
        start = time.perf_counter()
        super().load_model(**options)
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - start
        wait_for_turn("compile")

    def load_seconds(self) -> float:
        return self.seconds


def milliseconds(llm: LLM, batch: int, length: int, tokens: int) -> float:
    prompts = [{"prompt_token_ids": ids} for ids in torch.randint(500, (batch, length)).tolist()]
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return 1e3 * (time.perf_counter() - start)


def measure(llm: LLM) -> dict[str, float]:
    """A stall is the time by which a request of a new length exceeds its own repeat."""
    results = {"Loading, s": llm.collective_rpc("load_seconds")[0]}
    milliseconds(llm, 1, PROMPT, 4)
    pairs = [[milliseconds(llm, 1, length, 2) for _ in range(2)] for length in NEW_LENGTHS]
    results["Longest stall"] = max(first - repeat for first, repeat in pairs)
    for batch in BATCHES:
        milliseconds(llm, batch, PROMPT, 4)
        extra = [
            milliseconds(llm, batch, PROMPT, 4 + STEPS) - milliseconds(llm, batch, PROMPT, 4)
            for _ in range(3)
        ]
        results[f"Step of {batch}"] = statistics.median(extra) / STEPS
    prefills = [milliseconds(llm, 1, LONG_PROMPT, 1) for _ in range(5)]
    return results | {f"Prefill of {LONG_PROMPT}": statistics.median(prefills)}


def main(folder: str, quantization: str | None = None) -> None:
    llm = LLM(
        folder,
        quantization=quantization,
        dtype="bfloat16",
        worker_cls="serving_engine.TimedWorker",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=LONG_PROMPT + PROMPT,
        max_num_batched_tokens=LONG_PROMPT + PROMPT,
        max_num_seqs=max(BATCHES),
        kv_cache_memory_bytes=2**30,
        gpu_memory_utilization=0.02,  # With the cache's size given, this only checks what is free.
    )
    wait_for_turn("measure")
    Path(os.environ["SERVING_SIGNALS"], "results.json").write_text(json.dumps(measure(llm)))
    wait_for_turn("end")


if __name__ == "__main__":
    main(*sys.argv[1:])
