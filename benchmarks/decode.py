"""Times decoding at batch 1 and prefill through Transformers, quantised and fused against bfloat16.

Run it as `python benchmarks/decode.py`. Weights are random, so nothing is downloaded. Both models
are compiled whole, with a static cache and, on a GPU, CUDA graphs. They take turns.
"""

import copy
import statistics
import time
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from typing import Annotated, Any

import torch
import typer
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import needlefish as nf
from needlefish._bench.machine import device_name
from needlefish.cli._options import choose_device

SHAPES = {
    "llama-3-8b": LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    ),
    "tiny": LlamaConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
    ),
}
Shape = Enum("Shape", {name: name for name in SHAPES}, type=str)
DTYPE = torch.bfloat16
WARM_UP_TURNS = 3  # One each to compile, to warm and to record a CUDA graph.


def make_models(config: LlamaConfig, scheme: str, device: torch.device) -> dict[str, Any]:
    """They hold the same values. Quantising and fusing are slow, so blocks are copies."""

    @cache
    def weights_of(n: int, k: int) -> tuple[torch.Tensor, nf.PackedWeight]:
        quantized = nf.quantize(torch.randn(n, k, device=device, dtype=DTYPE) / k**0.5, scheme)
        return quantized.dequantize(DTYPE).to(device), nf.pack(quantized, device, DTYPE)

    models = {}
    for name in ("bfloat16", scheme):
        torch.manual_seed(0)
        with device:
            models[name] = model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
        blocks = model.model.layers
        for path, layer in list(blocks[0].named_modules()):
            if isinstance(layer, nn.Linear):
                dense, packed = weights_of(*layer.weight.shape)
                if name == scheme:
                    blocks[0].set_submodule(path, nf.Linear(packed.clone()))
                else:
                    layer.weight.copy_(dense)
        if name == scheme:
            nf.fuse(blocks[0])
        for index in range(1, len(blocks)):
            blocks[index] = copy.deepcopy(blocks[0], {id(model.config): model.config})
            blocks[index].self_attn.layer_idx = index
    return models


class Runner:
    """One model's compiled step, and a static cache for it."""

    def __init__(self, model: Any, cache_length: int) -> None:
        config, device = model.config, model.device
        self.cache = StaticCache(config, max_cache_len=cache_length)
        # Otherwise the first compiled call would allocate it, inside a CUDA graph's memory.
        self.cache.early_initialization(
            1, config.num_key_value_heads, config.head_dim, DTYPE, device
        )

        def step(tokens: torch.Tensor) -> torch.Tensor:
            return model(tokens, past_key_values=self.cache, logits_to_keep=1).logits

        mode = "reduce-overhead" if device.type == "cuda" else None
        self._step = torch.compile(step, fullgraph=True, dynamic=False, mode=mode)

    def run(self, tokens: torch.Tensor, steps: int) -> torch.Tensor:
        """Feeds `tokens` to an empty cache, then each likeliest token. Returns the last logits."""
        self.cache.reset()
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            logits = self._step(tokens)
            tokens = logits.argmax(-1)
        return logits.float().cpu()  # Waits for the device.


def take_turns(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """The median seconds of each."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    turns = [list(map(seconds, calls)) for _ in range(WARM_UP_TURNS + rounds)]
    return [statistics.median(times) for times in zip(*turns[WARM_UP_TURNS:], strict=True)]


def difference(runners: list[Runner], tokens: torch.Tensor) -> float:
    expected, found = (runner.run(tokens, 1) for runner in runners)
    return float((found - expected).norm() / expected.norm())


@torch.no_grad()
def main(
    shape: Shape = "llama-3-8b",
    scheme: str = "w4a16-g128",
    device: str | None = None,
    layers: Annotated[
        int | None, typer.Option(min=1, help="Fewer compile sooner, but the head counts for more.")
    ] = None,
    cache_length: Annotated[int, typer.Option(min=0, help="Decoding fills it; 0 skips.")] = 512,
    prefill: Annotated[int, typer.Option(min=0, help="0 skips it.")] = 2048,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    target = choose_device(device)
    config = SHAPES[shape.value]
    config.num_hidden_layers = layers or config.num_hidden_layers
    models = make_models(config, scheme, target).values()
    prompt = torch.randint(config.vocab_size, (1, max(prefill, 1)), device=target)
    report = partial(print, flush=True)
    report(
        f"{shape.value} with {config.num_hidden_layers} blocks, {device_name(target)}, "
        f"PyTorch {torch.__version__}"
    )

    if cache_length:
        first = prompt[:, :1].clone(memory_format=torch.contiguous_format)
        runners = [Runner(model, cache_length) for model in models]
        dense, ours = take_turns([partial(r.run, first, cache_length) for r in runners], rounds)
        report(
            f"Decoding: {cache_length / ours:.1f} tokens a second in {scheme}, and "
            f"{cache_length / dense:.1f} in bfloat16. Speed-up {dense / ours:.2f}"
        )
        report(f"The logits of one token differ by {difference(runners, first):.1%}")
    if prefill:
        runners = [Runner(model, prefill) for model in models]
        dense, ours = take_turns([partial(r.run, prompt, 1) for r in runners], rounds)
        report(
            f"Prefill of {prefill}: {1e3 * ours:.2f} ms in {scheme}, and {1e3 * dense:.2f} in "
            f"bfloat16. Time {ours / dense - 1:+.1%}"
        )
        report(f"The logits after it differ by {difference(runners, prompt):.1%}")


if __name__ == "__main__":
    typer.run(main)
