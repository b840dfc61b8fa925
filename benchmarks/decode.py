"""Times `model.generate` at batch 1, quantised and in bfloat16, with and without `nf.optimize`.

Run it as `python benchmarks/decode.py`. Weights are random, so nothing is downloaded. The models
take turns. A rate counts the tokens after the first, and the prompt's time is given apart.

Run it twice for the first call's time with warm caches of kernels. Only the first model that is
optimised pays for what a process does once.
"""

import copy
import statistics
import time
from enum import Enum
from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

import needlefish as nf
from needlefish._bench.machine import device_name
from needlefish.cli._options import choose_device, choose_type


def llama(
    vocabulary: int, width: int, inner: int, blocks: int, heads: int, kv_heads: int, tied: bool
) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
        eos_token_id=None,
    )


SHAPES = {
    "llama-3-8b": llama(128256, 4096, 14336, 32, 32, 8, tied=False),
    "llama-3.2-1b": llama(128256, 2048, 8192, 16, 32, 8, tied=True),
    "smollm2-135m": llama(49152, 576, 1536, 30, 9, 3, tied=True),
}
Shape = Enum("Shape", {name: name for name in SHAPES}, type=str)
WAYS = {
    "plain": lambda model: model,
    "optimize": nf.optimize,
    "compile": partial(nf.optimize, compile=True),
}
Way = Enum("Way", {name: name for name in WAYS}, type=str)
FLOAT = "bfloat16"


def make_model(config: LlamaConfig, scheme: str, embeddings: str | None, device: Any) -> Any:
    """Quantising is slow, so the blocks are copies of the first."""
    torch.manual_seed(0)
    one_block = copy.deepcopy(config)
    one_block.num_hidden_layers = 1
    with device:
        model = AutoModelForCausalLM.from_config(one_block, dtype=torch.bfloat16).eval()
    if scheme != FLOAT:
        if embeddings:
            nf.quantize_embeddings_(model, embeddings)
        nf.quantize_(model, scheme).to(choose_type(None, device))
    return model


def deepen(model: Any, blocks: int) -> Any:
    layers: nn.ModuleList = model.model.layers
    for index in range(1, blocks):
        layers.append(copy.deepcopy(layers[0], {id(model.config): model.config}))
        layers[index].self_attn.layer_idx = index
    model.config.num_hidden_layers = blocks
    return model


class Clock:
    """A streamer that notes when the first new token arrives, and when the text ends."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: object = None) -> None:
        self.times.append(time.perf_counter())

    end = put


@torch.inference_mode()
def generate(model: Any, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    """The seconds to the first new token, and from there to the last."""
    clock = Clock()
    model.generate(prompt, max_new_tokens=tokens, do_sample=False, streamer=clock)
    start, _, first, *_, end = clock.times
    return first - start, end - first


@torch.inference_mode()
def differences(model: Any, prompt: torch.Tensor) -> list[float]:
    """How far the logits of the model's own step are from those of a replayed one.

    Then how far they are from its own for the whole text at once, which only rounding sets apart.
    """
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    own, replayed = (model.generate(prompt, disable_compile=d, **options) for d in (True, False))
    expected, at_once = own.logits[1], model(own.sequences[:, :-1]).logits[:, -1]
    return [float((y - expected).norm() / expected.norm()) for y in (replayed.logits[1], at_once)]


def main(
    shape: Shape = "llama-3-8b",
    scheme: Annotated[
        list[str] | None, typer.Option(help=f"By default, {FLOAT} and w4a16-g128.")
    ] = None,
    way: Annotated[list[Way] | None, typer.Option(help="By default, all.")] = None,
    embeddings: Annotated[str | None, typer.Option(help="A scheme for them and the head.")] = None,
    device: str | None = None,
    prompt: Annotated[int, typer.Option(min=1, help="Its number of tokens.")] = 16,
    tokens: Annotated[int, typer.Option(min=2)] = 128,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    target, config = choose_device(device), SHAPES[shape.value]
    report = partial(print, flush=True)
    report(f"{shape.value}, {device_name(target)}, PyTorch {torch.__version__}")
    text = torch.randint(config.vocab_size, (1, prompt), device=target)
    models, preparations, first_calls = {}, {}, {}
    for name in scheme or [FLOAT, "w4a16-g128"]:
        shallow = make_model(config, name, embeddings, target)
        for each in way or Way:
            model = deepen(copy.deepcopy(shallow), config.num_hidden_layers)
            generate(model, text, 2)  # Any model's first call starts CUDA's libraries.
            label, start = f"{name}, {each.value}", time.perf_counter()
            models[label] = WAYS[each.value](model)
            preparations[label] = time.perf_counter() - start
            first_calls[label] = sum(generate(model, text, tokens))

    turns = [[generate(model, text, tokens) for model in models.values()] for _ in range(rounds)]
    for (label, model), times in zip(models.items(), zip(*turns, strict=True), strict=True):
        reading, decoding = map(statistics.median, zip(*times, strict=True))
        replayed, rounding = differences(model, text)
        report(
            f"{label:<24} {(tokens - 1) / decoding:6.1f} tokens a second, "
            f"prompt {1e3 * reading:6.1f} ms, "
            f"optimize {preparations[label]:.1f} s, "
            f"first call {first_calls[label] - reading - decoding:+.2f} s, "
            f"logits differ by {replayed:.2%}, and by {rounding:.2%} from rounding alone"
        )


if __name__ == "__main__":
    typer.run(main)
