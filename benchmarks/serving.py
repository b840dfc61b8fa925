"""Times vLLM with our plugin and with its own kernels, on checkpoints of random weights.

Run it as `python benchmarks/serving.py` on a GPU of 80 GB, in vLLM's environment. The engines of
one checkpoint share the GPU and compile together. While one loads or is timed, the others are
paused. Ours start with an empty kernel cache. The checkpoints take about 80 GB in TMPDIR.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from loading import SHAPES, Shape, write_checkpoint

# With more blocks, three engines of experts would not fit. With far fewer, vLLM's host code limits
# a step at batch 1, whatever the kernels.
BLOCKS = {"llama-3-8b": 32, "qwen3-30b-a3b": 32}
FORMATS = {
    "w4a16-g128": "compressed-tensors",
    "wfp8afp8": "compressed-tensors",
    "wfp8afp8-b128x128-ag128": "fp8",
}
KV_BYTES_OF_BLOCK = 2**25  # This holds 8192 tokens of Llama.
METHODS = {"needlefish": {"quantization": "needlefish"}, "vLLM's choice": {}}
EXPERT_METHODS = METHODS | {"vLLM's Triton": {"moe_backend": "triton"}}
# This gives Llama vLLM's own code, which compiles in a fraction of the time of Transformers'.
AS_MISTRAL = {"hf_overrides": {"architectures": ["MistralForCausalLM"]}}
POLL_SECONDS = 0.05
ENGINE = Path(__file__).with_name("serving_engine.py")


class Engine:
    """A process of serving_engine.py. Files in `signals` say whose turn it is."""

    def __init__(self, label: str, model: Path, options: dict[str, Any], logs: Path) -> None:
        self.label, self.model = label, model
        self._signals = Path(tempfile.mkdtemp(dir=model.parent))
        self._log = logs / (re.sub(r"\W+", "-", label) + ".log")
        environment = os.environ | {
            "SERVING_SIGNALS": str(self._signals),
            "NEEDLEFISH_CACHE_DIR": str(self._signals / "kernels"),
            "VLLM_NO_USAGE_STATS": "1",
        }
        with self._log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, ENGINE, model, json.dumps(options)],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def start(self, step: str) -> None:
        (self._signals / f"{step}.go").touch()

    def report_before(self, step: str) -> str | None:
        """What the engine says when it is ready for the step, or None while it is on its way."""
        if (ready := self._signals / f"{step}.ready").exists():
            return ready.read_text()
        return None if self._process.poll() is None else f"could not run, as {self._log} tells"

    def run_alone(self, step: str, next_step: str, patience: float) -> None:
        self.send(signal.SIGCONT)
        self.start(step)
        for _ in as_ready([self], next_step, patience):
            print(f"{self.label}: {self.report_before(next_step)}", flush=True)
        self.send(signal.SIGSTOP)

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def stop(self) -> None:
        self.send(signal.SIGKILL)
        self._process.wait()


def as_ready(engines: list[Engine], step: str, patience: float) -> Iterator[Engine]:
    """Yields each when it is ready for the step or has failed. Stops those that take too long."""
    waiting = list(engines)
    for _ in range(round(patience / POLL_SECONDS)):
        for engine in [each for each in waiting if each.report_before(step) is not None]:
            waiting.remove(engine)
            yield engine
        if not waiting:
            return
        time.sleep(POLL_SECONDS)
    for engine in waiting:
        print(f"{engine.label}: was not ready to {step} after {patience:.0f} s", flush=True)
        engine.stop()


def start_engines(
    shape: str, blocks: int, skip: str | None, root: Path, logs: Path
) -> Iterator[Engine]:
    has_experts = "num_experts" in SHAPES[shape].keywords
    shared = {"kv_cache_memory_bytes": blocks * KV_BYTES_OF_BLOCK}
    shared |= {} if has_experts else AS_MISTRAL
    for scheme in FORMATS:
        for method, options in (EXPERT_METHODS if has_experts else METHODS).items():
            label = f"{shape}, {scheme}, {method}"
            if not (skip and re.search(skip, label)):
                yield Engine(label, root / f"{shape}-{scheme}", shared | options, logs)


def write_checkpoints(depths: dict[str, int], root: Path, wanted: set[Path]) -> None:
    """Each writer has one thread. A team of them crawls whenever one must wait for a core."""
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as writers:
        writes = [
            writers.submit(write_checkpoint, model, shape, blocks, scheme, to)
            for shape, blocks in depths.items()
            for scheme, to in FORMATS.items()
            if (model := root / f"{shape}-{scheme}") in wanted
        ]
    for write in writes:
        write.result()


def compare(engines: list[Engine], patience: float) -> None:
    for engine in engines:
        engine.run_alone("load", "compile", patience)
    for engine in engines:
        engine.start("compile")
        engine.send(signal.SIGCONT)
    for engine in as_ready(engines, "measure", patience):
        for other in engines:
            other.send(signal.SIGSTOP)
        engine.run_alone("measure", "end", patience)
        for other in engines:
            other.send(signal.SIGCONT)
    for engine in engines:
        engine.stop()
    time.sleep(2)  # The driver frees their memory.


def main(
    shape: Annotated[
        list[Shape] | None, typer.Option(help=f"By default, {' and '.join(BLOCKS)}.")
    ] = None,
    blocks: Annotated[int | None, typer.Option(min=1, help="By default, as many as fit.")] = None,
    skip: Annotated[str | None, typer.Option(help="A regex for engines' labels.")] = None,
    patience: Annotated[float, typer.Option(help="The seconds that a step may take.")] = 900,
    logs: Annotated[Path, typer.Option(help="A folder for the engines' output.")] = Path("build"),
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The engines must not outlive it.
    logs.mkdir(parents=True, exist_ok=True)
    names = [each.value for each in shape] if shape else list(BLOCKS)
    depths = {name: blocks or BLOCKS.get(name, 2) for name in names}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        engines: list[Engine] = []
        for name, depth in depths.items():
            print(f"{depth} blocks of {name}", flush=True)
            for engine in start_engines(name, depth, skip, Path(folder), logs):
                running.callback(engine.stop)
                engines.append(engine)
        # Meanwhile the engines import vLLM.
        write_checkpoints(depths, Path(folder), {engine.model for engine in engines})
        for engine in engines:
            engine.start("configure")
        for engine in as_ready(engines, "load", patience):
            engine.send(signal.SIGSTOP)
        for _, rivals in groupby(engines, lambda engine: engine.model):
            compare(list(rivals), patience)


if __name__ == "__main__":
    typer.run(main)
