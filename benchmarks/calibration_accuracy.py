"""Compares calibration with rounding to nearest, and with other tools on the same tokens.

Run it as `python benchmarks/calibration_accuracy.py TEXT`. The model samples its own calibration
text, as in `needlefish quantize --calibrate`, and is then measured on TEXT, as in `needlefish
check`. A calibrated model is saved and loaded again, unless no format holds its scheme.
"""

import tempfile
from enum import Enum
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from calibration_peers import by_auto_round, by_llm_compressor

import needlefish as nf
from needlefish.cli import _quality
from needlefish.cli._calibrate import DEFAULT_TOKENS, WINDOWS_IN_BATCH, Calibration
from needlefish.cli._models import Checkpoint
from needlefish.cli._options import choose_device

CPU = torch.device("cpu")
SCHEMES = ["w4a16-g32-zp", "nvfp4", "w4a16-g64", "w4a8-g128", "w3a16-g32-zp", "w8a16-2of4"]


def rounded_to_nearest(name: str, scheme: str, *_: object) -> Any:
    return nf.from_pretrained(name, CPU, torch.float32, scheme=scheme)


def calibrated(name: str, scheme: str, tokens: torch.Tensor, device: torch.device) -> Any:
    model, batches = nf.from_pretrained(name, CPU), tokens.split(WINDOWS_IN_BATCH)
    nf.quantize_(model, scheme, calibration=batches, calibration_device=device)
    with tempfile.TemporaryDirectory() as folder:
        try:
            nf.save_pretrained(model, folder)
        except ValueError as refusal:
            print(f"{scheme} is measured before saving: {refusal}")
            return model.float()
        return nf.from_pretrained(folder, CPU, torch.float32)


METHODS = {
    "nearest": rounded_to_nearest,
    "calibrated": calibrated,
    "llm-compressor": by_llm_compressor,
    "auto-round": by_auto_round,
}
Method = Enum("Method", {name: name for name in METHODS}, type=str)


def main(
    text: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    scheme: list[str] = SCHEMES,
    method: list[Method] = [Method["nearest"], Method["calibrated"]],  # noqa: B006
    samples: Annotated[
        Path | None, typer.Option(help="A file that keeps the sampled tokens for later runs.")
    ] = None,
    max_tokens: int = 8192,
    context: int = 1024,
    device: Annotated[str | None, typer.Option(help="Where to calibrate.")] = None,
) -> None:
    checkpoint, chosen = Checkpoint("benchmark", model, CPU, None), choose_device(device)
    content = _quality.read_text(text)
    windows = _quality.make_windows(checkpoint.tokenizer(), content, context, max_tokens)
    if samples and samples.exists():
        tokens = torch.load(samples)
    else:
        tokens = Calibration(checkpoint, None, DEFAULT_TOKENS, chosen).windows
        if samples:
            torch.save(tokens, samples)
    models = {"float": nf.from_pretrained(model, CPU, torch.float32)}
    for each, way in product(scheme, method):
        models[f"{each}, {way.value}"] = METHODS[way.value](model, each, tokens, chosen).cpu()
    qualities = _quality.evaluate(list(models.values()), windows)
    for name, quality in zip(models, qualities, strict=True):
        print(
            f"{name}: perplexity {quality.perplexity:.2f}, KL divergence {quality.divergence:.4f}"
        )


if __name__ == "__main__":
    typer.run(main)
