"""One of the vLLM engines that serving.py starts. It takes each step only when it is told to."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from vllm import LLM, SamplingParams

BATCHES = (1, 16, 64)
PROMPT, LONG_PROMPT, STEPS = 16, 2048, 64
NEW_LENGTHS = (3, 24, 50, 100, 200, 400, 800, 1600)
OPTIONS = {
    "dtype": "bfloat16",
    "worker_cls": "serving_worker.TimedWorker",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": LONG_PROMPT + PROMPT,
    "max_num_batched_tokens": LONG_PROMPT + PROMPT,
    "max_num_seqs": max(BATCHES),
    "gpu_memory_utilization": 0.02,  # With the cache's size given, this only checks what is free.
}


def wait_for_turn(step: str, report: str = "") -> None:
    signals = Path(os.environ["SERVING_SIGNALS"])
    (signals / "report").write_text(report)
    (signals / "report").rename(signals / f"{step}.ready")  # So it is never read half written.
    while not (signals / f"{step}.go").exists():
        time.sleep(0.02)


def milliseconds(llm: LLM, batch: int, length: int, tokens: int) -> float:
    """It samples, since greedy texts of a random model merge and then share their experts."""
    prompts = [{"prompt_token_ids": ids} for ids in torch.randint(500, (batch, length)).tolist()]
    sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return 1e3 * (time.perf_counter() - start)


def stall(llm: LLM, batch: int, length: int) -> float:
    """The time by which a request of a new size exceeds its own repeat."""
    return milliseconds(llm, batch, length, 4) - milliseconds(llm, batch, length, 4)


def step_time(llm: LLM, batch: int) -> float:
    longer, shorter = (milliseconds(llm, batch, PROMPT, tokens) for tokens in (4 + STEPS, 4))
    return (longer - shorter) / STEPS


def measure(llm: LLM) -> str:
    sizes = [(batch, PROMPT) for batch in BATCHES] + [(1, length) for length in NEW_LENGTHS]
    first, *later = (stall(llm, *size) for size in sizes)
    steps = [statistics.median(step_time(llm, batch) for _ in range(3)) for batch in BATCHES]
    prefill = statistics.median(milliseconds(llm, 1, LONG_PROMPT, 1) for _ in range(5))
    return (
        f"a step of {BATCHES} takes {', '.join(f'{step:.2f}' for step in steps)} ms, "
        f"and a prompt of {LONG_PROMPT} takes {prefill:.1f}; "
        f"the first request stalls for {first:.0f}, and others for at most {max(later):.0f}"
    )


def main(folder: str, options: str) -> None:
    wait_for_turn("configure")
    llm = LLM(folder, **(OPTIONS | json.loads(options)))
    wait_for_turn("measure")
    wait_for_turn("end", measure(llm))


if __name__ == "__main__":
    main(*sys.argv[1:])
