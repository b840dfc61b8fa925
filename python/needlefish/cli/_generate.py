"""`needlefish generate`."""

import time
from typing import Annotated, Any

import torch
import typer

from needlefish._convert import quantize_
from needlefish._module import Linear
from needlefish._quantized_weight import describe_scheme
from needlefish.cli import _options
from needlefish.cli._machine import device_name


def generate(
    model: Annotated[
        str, typer.Argument(help="A causal language model's Hugging Face name, or its folder.")
    ],
    scheme: _options.SchemeOption = "w4a16-g32-zp",
    prompt: Annotated[
        str, typer.Option(help="Goes through the model's chat template, if it has one.")
    ] = "Why is the sky blue?",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 128,
    device: _options.DeviceOption = None,
    dtype: _options.TypeOption = None,
) -> None:
    """Quantise a Hugging Face model and stream its most likely text."""
    describe_scheme("generate", scheme)  # Refuses a bad one before the download.
    target = _options.choose_device(device)
    console = _options.plain_console(stderr=True)

    import transformers  # Takes seconds, which the other commands are spared.

    if not console.is_terminal:
        transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    inputs = _encode(tokenizer, prompt)
    prompt_tokens = inputs["input_ids"].shape[1]
    if prompt_tokens == 0:
        raise ValueError(f"generate: the prompt must have at least one token, got {prompt!r}")
    context = getattr(config, "max_position_embeddings", None)
    if context is not None and prompt_tokens + max_new_tokens > context:
        raise ValueError(
            f"generate: the prompt and the new tokens must fit in the model's {context} positions, "
            f"got {prompt_tokens} and {max_new_tokens}"
        )

    network = _load_quantized(model, scheme, _options.choose_type(dtype, target)).to(target)
    layers = [module for module in network.modules() if isinstance(module, Linear)]
    if not layers:
        raise ValueError(f"generate: the model must have linear layers, got none in {model!r}")
    console.print(
        f"{len(layers)} layers in {scheme} take "
        f"{sum(layer.weight.nbytes for layer in layers) / 2**20:.1f} MiB on {device_name(target)}",
        soft_wrap=True,
    )

    start = time.perf_counter()
    tokens = network.generate(
        input_ids=inputs["input_ids"].to(target),
        attention_mask=inputs["attention_mask"].to(target),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )
    count, seconds = tokens.shape[1] - prompt_tokens, time.perf_counter() - start
    console.print(f"{count} tokens in {seconds:.1f} s, {count / seconds:.1f} a second")


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_attention_mask=True)
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )


def _load_quantized(name: str, scheme: str, dtype: torch.dtype) -> Any:
    """Returns the model on the CPU, so that a GPU never has to hold its float weights."""
    from transformers import AutoModelForCausalLM

    # Widening waits until the linear layers are small. Narrowing cannot: it would round the
    # buffers that Transformers keeps in float32, such as the rotary frequencies.
    widen = dtype == torch.float32
    network = AutoModelForCausalLM.from_pretrained(
        name, dtype="auto" if widen else dtype, trust_remote_code=False
    )
    quantize_(network, scheme)
    return network.float() if widen else network
