"""Times `from_pretrained` against reading the same files to the device with safetensors.

Run it as `python benchmarks/loading.py`. It writes a checkpoint of random weights to a temporary
folder, so nothing is downloaded and the files are in the page cache. The two take turns.
"""

import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

import needlefish as nf
from needlefish._bench.machine import device_name
from needlefish.cli._options import choose_device

SHAPES = {
    "llama-3-8b": partial(
        LlamaConfig,
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
    ),
    "qwen3-30b-a3b": partial(
        Qwen3MoeConfig,
        vocab_size=151936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    ),
    "tiny": partial(
        LlamaConfig, vocab_size=512, hidden_size=256, intermediate_size=512, num_attention_heads=2
    ),
}
Shape = Enum("Shape", {name: name for name in SHAPES}, type=str)
Format = Enum("Format", {name: name for name in ("compressed-tensors", "gptq", "awq")}, type=str)


def write_checkpoint(folder: Path, shape: str, blocks: int, scheme: str, format: str) -> None:
    """Quantises one block, and stores it `blocks` times, each in a file of its own."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            SHAPES[shape](num_hidden_layers=1, max_position_embeddings=8192), dtype=torch.bfloat16
        )
    noise = torch.randn(2**20, dtype=torch.bfloat16) / 64
    for parameter in model.to_empty(device="cpu").parameters():
        for part in parameter.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    nf.save_pretrained(nf.quantize_(model, scheme), folder, format=format)

    stored = list(folder.glob("model*"))
    tensors = {n: t for f in stored if f.suffix != ".json" for n, t in load_file(f).items()}
    block = {name: tensors.pop(name) for name in list(tensors) if ".layers.0." in name}
    shards = [tensors]
    shards += [{n.replace(".0.", f".{i}.", 1): t for n, t in block.items()} for i in range(blocks)]
    for number, shard in enumerate(shards, 1):
        save_file(shard, folder / f"blocks-{number:05}-of-{len(shards):05}.safetensors")
    for file in stored:
        file.unlink()
    config = json.loads((folder / "config.json").read_text())
    config.pop("layer_types", None)
    settings = config["quantization_config"]
    for key in settings.keys() & {"ignore", "ignored_layers"}:  # These name the float routers.
        names = (n.replace(".0.", f".{i}.", 1) for n in settings[key] for i in range(blocks))
        settings[key] = list(dict.fromkeys(names))
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": blocks}))


def read_files(folder: Path, device: torch.device) -> list[Any]:
    backend = "mmap" if device.type == "cuda" else "pread"  # A mapping alone would read nothing.
    return [load_file(f, str(device), backend=backend) for f in folder.glob("*.safetensors")]


def seconds(load: Callable[[], object], device: torch.device) -> float:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    start = time.perf_counter()
    loaded = load()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elapsed = time.perf_counter() - start
    del loaded
    return elapsed


def main(
    shape: Shape = Shape["llama-3-8b"],
    blocks: Annotated[int, typer.Option(min=1)] = 32,
    scheme: str = "w4a16-g128",
    format: Format = Format["compressed-tensors"],
    turns: Annotated[int, typer.Option(min=1)] = 3,
    device: str | None = None,
) -> None:
    chosen = choose_device(device)
    torch.zeros(1, device=chosen)  # Starting CUDA is no part of either.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_checkpoint(folder, shape.value, blocks, scheme, format.value)
        size = sum(file.stat().st_size for file in folder.iterdir())
        print(f"{blocks} blocks of {shape.value} in {scheme}, {format.value}: {size / 1e9:.2f} GB")
        print(f"{device_name(chosen)}, {torch.get_num_threads()} threads")
        ratios = []
        for _ in range(turns):
            read = seconds(partial(read_files, folder, chosen), chosen)
            load = seconds(partial(nf.from_pretrained, folder, chosen), chosen)
            ratios.append(load / read)
            print(f"reading {read:.2f} s, from_pretrained {load:.2f} s", flush=True)
    print(f"from_pretrained takes {statistics.median(ratios):.2f} times as long as reading")


if __name__ == "__main__":
    typer.run(main)
