"""Times vLLM with our plugin and with its own kernels, on checkpoints of random weights.

Run it as `python benchmarks/serving.py` on a GPU, in vLLM's environment. All engines must fit in
the GPU at once. They start together, but each loads alone and is timed alone. Times are in ms.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer
from loading import Shape, write_checkpoint

FORMATS = {
    "w4a16-g128": "compressed-tensors",
    "wfp8afp8": "compressed-tensors",
    "wfp8afp8-b128x128-ag128": "fp8",
}
METHODS = {"needlefish": ["needlefish"], "vLLM": []}
ENGINE = Path(__file__).with_name("serving_engine.py")


class Engine:
    """A process of serving_engine.py. Files in `signals` say whose turn it is."""

    def __init__(self, label: str, arguments: list[str], signals: Path, log: Path) -> None:
        self.label, self._signals, self._log = label, signals, log
        environment = os.environ | {"SERVING_SIGNALS": str(signals), "VLLM_NO_USAGE_STATS": "1"}
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, ENGINE, *arguments],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def start(self, step: str) -> None:
        (self._signals / f"{step}.go").touch()

    def wait_until_ready(self, step: str) -> None:
        """Returns early if the engine has failed."""
        while not (self._signals / f"{step}.ready").exists() and self._process.poll() is None:
            time.sleep(0.02)

    def report(self) -> str:
        path = self._signals / "results.json"
        if not path.exists():
            return f"{self.label}: could not run, as {self._log} tells"
        results = json.loads(path.read_text())
        return f"{self.label}: " + "; ".join(f"{key} {each:.2f}" for key, each in results.items())

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def take_turns(engines: list[Engine]) -> None:
    for engine in engines:
        engine.wait_until_ready("load")
    for engine in engines:
        engine.start("load")
        engine.wait_until_ready("compile")
    for engine in engines:
        engine.start("compile")
    for engine in engines:
        engine.wait_until_ready("measure")
    for engine in engines:
        engine.start("measure")
        engine.wait_until_ready("end")
        print(engine.report(), flush=True)


def main(
    shape: Shape = Shape["llama-3-8b"],
    blocks: Annotated[int, typer.Option(min=1)] = 32,
    scheme: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(FORMATS)}.")] = None,
    logs: Annotated[Path, typer.Option(help="A folder for the engines' output.")] = Path("build"),
) -> None:
    schemes = scheme or list(FORMATS)
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        root = Path(name)
        engines = []
        for each in schemes:
            write_checkpoint(root / each, shape.value, blocks, each, FORMATS[each])
            for method, arguments in METHODS.items():
                signals = Path(tempfile.mkdtemp(dir=root))
                log = logs / f"{shape.value}-{each}-{method}.log"
                engines.append(
                    Engine(f"{each}, {method}", [str(root / each), *arguments], signals, log)
                )
                running.callback(engines[-1].stop)
        print(f"{blocks} blocks of {shape.value}", flush=True)
        take_turns(engines)


if __name__ == "__main__":
    typer.run(main)
