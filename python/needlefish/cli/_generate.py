"""`needlefish generate`."""

import os
import statistics
import sys
import time
from itertools import pairwise
from typing import Annotated, Any

import torch
import typer

from needlefish._bench.machine import device_name
from needlefish._core.scheme import parse_scheme
from needlefish._decoding import optimize
from needlefish._models.embeddings import quantize_embeddings_
from needlefish.cli import _embeddings, _layer_table, _options
from needlefish.cli._errors import failing_as
from needlefish.cli._models import Checkpoint, name_layers

_FLOAT = "float"


class _TimedStreamer:
    """Passes tokens on, and notes when the prompt and each new token arrive."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._arrivals: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self._arrivals.append(time.perf_counter())
        self._streamer.put(tokens)

    def end(self) -> None:
        self._streamer.end()

    def summary(self) -> str:
        """The median leaves out the few steps that read the prompt, record or compile."""
        steps = [later - earlier for earlier, later in pairwise(self._arrivals)]
        rate = 1 / statistics.median(steps)
        return f"{len(steps)} tokens in {sum(steps):.1f} s, {rate:.1f} a second at the median step"


def generate(
    model: _options.ModelArgument,
    scheme: _options.DefaultSchemeOption = None,
    prompt: Annotated[
        str, typer.Option(help="Goes through the model's chat template, if it has one.")
    ] = "Why is the sky blue?",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 128,
    device: _options.DeviceOption = None,
    dtype: _options.TypeOption = None,
    embeddings: Annotated[
        str | None,
        typer.Option(metavar="SCHEME", help="For the embedding and the head, or 'float'."),
    ] = None,
    activations: _options.ActivationsOption = None,
    compile: Annotated[
        bool, typer.Option("--compile", help="Start later and run faster, with torch.compile.")
    ] = False,
) -> None:
    """Stream a causal language model's likeliest tokens. A float model is quantised first.

    Of the model's generation config, only the end tokens and stop strings
    apply. The text goes to standard output, and sizes and speed to standard
    error. The prompt and the new tokens must fit in the model's context.

    By default, a float model's embedding and head are held in 8 bits, unless
    that head adds over 0.005 to the KL divergence on a short built-in text.
    """
    for each in (scheme, None if embeddings == _FLOAT else embeddings):
        if each is not None:
            parse_scheme("generate", each)
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"generate: --prompt must be in the locale's encoding, {sys.getfilesystemencoding()}, "
            f"got {os.fsencode(prompt)!r}"
        ) from error
    target = _options.choose_device(device)
    float_type = _options.choose_type(dtype, target)
    console = _options.plain_console(stderr=True)

    import transformers  # Takes seconds, which other commands are spared.

    checkpoint = Checkpoint.quantized("generate", model, target, float_type, scheme, activations)
    checkpoint.require_causal()
    tokenizer = checkpoint.tokenizer()
    encoder = "tokenizer" if tokenizer.chat_template is None else "chat template"
    with failing_as(f"generate: the {encoder} in {model!r} failed on the prompt"):
        inputs = _encode(tokenizer, prompt)
    prompt_tokens = inputs["input_ids"].shape[1]
    if prompt_tokens == 0:
        raise ValueError(f"generate: the prompt must have at least one token, got {prompt!r}")
    checkpoint.require_known(inputs["input_ids"][0].tolist())
    context = checkpoint.positions
    if context is not None and prompt_tokens + max_new_tokens > context:
        raise ValueError(
            f"generate: the prompt and the new tokens must fit in the model's {context} positions, "
            f"got {prompt_tokens} and {max_new_tokens}"
        )

    network = checkpoint.load()
    if embeddings is None and checkpoint.description.method is None:
        with failing_as(f"generate: {model!r} could not generate its text"):
            divergence = _embeddings.try_quantizing(network, tokenizer, context)
        if divergence is not None and not divergence < _embeddings.MOST_DIVERGENCE:
            console.print(f"The head stays float: 8 bits add {divergence:.3f} to KL divergence")
            del network  # Its memory is needed for the next.
            network = checkpoint.load()
    elif embeddings is not None and embeddings != _FLOAT:
        quantize_embeddings_(network, embeddings)
    nbytes = sum(each.nbytes for each in network.parameters())
    console.print(
        f"With {name_layers(network) or 'no quantised layer'}, the weights take "
        f"{_layer_table.size(nbytes)} on {device_name(target)}",
        soft_wrap=True,
    )
    optimize(network, compile=compile)
    # The model's other settings, such as a repetition penalty, would choose other tokens.
    network.generation_config = transformers.GenerationConfig(
        eos_token_id=network.generation_config.eos_token_id,
        stop_strings=network.generation_config.stop_strings,
    )

    streamer = _TimedStreamer(
        transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    )
    # Without inference mode, a small model's time goes mostly to PyTorch's bookkeeping.
    with torch.inference_mode(), failing_as(f"generate: {model!r} could not generate its text"):
        network.generate(
            input_ids=inputs["input_ids"].to(target),
            attention_mask=inputs["attention_mask"].to(target),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
            tokenizer=tokenizer,
            streamer=streamer,
        )
    console.print(streamer.summary())


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_attention_mask=True)
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
