"""Times vLLM with our plugin and with its own kernels, on checkpoints of random weights.

Run it as `python benchmarks/serving.py` on a GPU of 80 GB, in vLLM's environment. The engines of
one shape share the GPU and compile together, but each loads alone and is timed alone. Ours loads
twice: with an empty kernel cache, and then with the kernels that this left.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from loading import SHAPES, Shape, write_checkpoint

BLOCKS = {"llama-3-8b": 32, "qwen3-30b-a3b": 14}  # With more, the experts' engines would not fit.
FORMATS = {
    "w4a16-g128": "compressed-tensors",
    "wfp8afp8": "compressed-tensors",
    "wfp8afp8-b128x128-ag128": "fp8",
}
KV_BYTES_OF_BLOCK = 2**25  # This holds 8192 tokens of Llama.
COLD = "needlefish, cold"
METHODS = {
    COLD: {"quantization": "needlefish"},
    "needlefish": {"quantization": "needlefish"},
    "vLLM's choice": {},
}
EXPERT_METHODS = METHODS | {"vLLM's Triton": {"moe_backend": "triton"}}
ENGINE = Path(__file__).with_name("serving_engine.py")


class Engine:
    """A process of serving_engine.py. Files in `signals` say whose turn it is."""

    def __init__(self, label: str, model: Path, options: dict[str, Any], logs: Path) -> None:
        self.label, self.model = label, model
        self._signals = Path(tempfile.mkdtemp(dir=model.parent))
        self._log = logs / (re.sub(r"\W+", "-", label) + ".log")
        environment = os.environ | {
            "SERVING_SIGNALS": str(self._signals),
            "NEEDLEFISH_CACHE_DIR": f"{model}-kernels",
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

    def wait_until_ready(self, step: str) -> str:
        """Returns what the engine reports of the step before, or that it has failed."""
        ready = self._signals / f"{step}.ready"
        while not ready.exists():
            if self._process.poll() is not None:
                return f"could not run, as {self._log} tells"
            time.sleep(0.02)
        return ready.read_text()

    def run_alone(self, step: str, next_step: str) -> None:
        self.start(step)
        print(f"{self.label}: {self.wait_until_ready(next_step)}", flush=True)

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def prepare(
    shape: str, blocks: int, skip: str | None, logs: Path, running: ExitStack
) -> list[Engine]:
    """Writes the checkpoints while the engines import vLLM. Returns when all are ready to load."""
    root = Path(running.enter_context(tempfile.TemporaryDirectory()))
    methods = EXPERT_METHODS if "num_experts" in SHAPES[shape].keywords else METHODS
    cache = {"kv_cache_memory_bytes": blocks * KV_BYTES_OF_BLOCK}
    engines, writes = [], []
    with ProcessPoolExecutor(len(FORMATS)) as writers:
        for scheme, format in FORMATS.items():
            labels = {f"{shape}, {scheme}, {name}": each for name, each in methods.items()}
            wanted = [label for label in labels if not (skip and re.search(skip, label))]
            for label in wanted:
                engines.append(Engine(label, root / scheme, labels[label] | cache, logs))
                running.callback(engines[-1].stop)
            if wanted:
                arguments = (root / scheme, shape, blocks, scheme, format)
                writes.append(writers.submit(write_checkpoint, *arguments))
    for write in writes:
        write.result()
    for engine in engines:
        engine.start("configure")
    for engine in engines:
        engine.wait_until_ready("load")
    return engines


def load_in_turn(engines: list[Engine]) -> list[Engine]:
    """Returns the engines that go on, and leaves them compiling."""
    for engine in engines:
        engine.run_alone("load", "compile")
        if engine.label.endswith(COLD):
            engine.stop()
    remaining = [engine for engine in engines if not engine.label.endswith(COLD)]
    for engine in remaining:
        engine.start("compile")
        for file in engine.model.glob("*.safetensors"):  # The next shape's need the room.
            file.unlink()
    return remaining


def measure_in_turn(engines: list[Engine]) -> None:
    for engine in engines:
        engine.wait_until_ready("measure")
    for engine in engines:
        engine.run_alone("measure", "end")
    for engine in engines:
        engine.stop()


def main(
    shape: Annotated[
        list[Shape] | None, typer.Option(help=f"By default, {' and '.join(BLOCKS)}.")
    ] = None,
    blocks: Annotated[int | None, typer.Option(min=1, help="By default, as many as fit.")] = None,
    skip: Annotated[str | None, typer.Option(help="A regex for engines' labels.")] = None,
    logs: Annotated[Path, typer.Option(help="A folder for the engines' output.")] = Path("build"),
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The engines must not outlive it.
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as running:
        compiling: list[Engine] = []
        for name in [each.value for each in shape] if shape else BLOCKS:
            depth = blocks or BLOCKS.get(name, 2)
            waiting = prepare(name, depth, skip, logs, running)
            measure_in_turn(compiling)
            print(f"{depth} blocks of {name}", flush=True)
            compiling = load_in_turn(waiting)
        measure_in_turn(compiling)


if __name__ == "__main__":
    typer.run(main)
