"""Measures the time and memory of calibration on a few blocks, and estimates those of them all.

Run it as `python benchmarks/calibration_time.py`. Weights and tokens are random, so nothing is
downloaded. The model stays in host memory, as in `needlefish quantize --calibrate`. The estimate
multiplies the whole time, the head's share included, so it errs high. It leaves out sampling.
"""

import time
from enum import Enum
from typing import Annotated, Any

import torch
import typer
from loading import SHAPES
from transformers import AutoModelForCausalLM

import needlefish as nf
from needlefish._bench.machine import device_name
from needlefish.cli._calibrate import DEFAULT_TOKENS, WINDOW, WINDOWS_IN_BATCH
from needlefish.cli._options import DEFAULT_SCHEME, choose_device

Shape = Enum("Shape", {name: name for name in SHAPES}, type=str)


def random_model(shape: str, blocks: int) -> Any:
    with torch.device("meta"):
        config = SHAPES[shape](num_hidden_layers=blocks)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    noise = torch.randn(2**22 + 1, dtype=torch.bfloat16) / 64
    for parameter in model.parameters():
        for part in parameter.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (parameter.dim() == 1))
    return model


def main(
    shape: Shape = Shape["llama-3-8b"],
    blocks: Annotated[int, typer.Option(min=2)] = 2,
    scheme: str = DEFAULT_SCHEME,
    tokens: Annotated[int, typer.Option(min=WINDOW)] = DEFAULT_TOKENS,
    device: str | None = None,
) -> None:
    chosen = choose_device(device)
    model = random_model(shape.value, blocks)
    text = torch.randint(model.config.vocab_size, (tokens // WINDOW, WINDOW))
    torch.zeros(1, device=chosen)  # Starting CUDA is no part of it.
    print(device_name(chosen), flush=True)

    start = time.perf_counter()
    nf.quantize_(model, scheme, calibration=text.split(WINDOWS_IN_BATCH), calibration_device=chosen)
    seconds, all_blocks = time.perf_counter() - start, SHAPES[shape.value]().num_hidden_layers
    print(
        f"{blocks} blocks of {shape.value} in {scheme}, on {text.numel()} tokens: {seconds:.1f} s"
    )
    print(
        f"{all_blocks} blocks would take {seconds / blocks * all_blocks / 60:.1f} minutes at most"
    )
    if chosen.type == "cuda":
        print(f"The GPU's memory peaked at {torch.cuda.max_memory_reserved(chosen) / 1e9:.1f} GB")


if __name__ == "__main__":
    typer.run(main)
