"""Times `model.generate` on a CPU against llama.cpp in Q4_0, on the same threads.

`pip install gguf llama-cpp-python` builds llama.cpp for this processor. Weights are random, so
nothing is downloaded. The sides take turns. Each reads a long prompt, and then decodes after a
short one, as llama-bench does.
"""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import gguf
import llama_cpp
import numpy as np
import torch
import typer
from decode import SHAPES, WAYS, Shape, Way, deepen, generate, make_model
from transformers import LlamaConfig

import needlefish as nf

Type = gguf.GGMLQuantizationType
# Takes a prompt and a number of new tokens, and returns the times that `generate` does.
Side = Callable[[torch.Tensor, int], tuple[float, float]]

SHORT_PROMPT = 16


def random_blocks(rows: int, columns: int, kind: Type) -> np.ndarray:
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = rows, columns // size, block_bytes
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    blocks.view(np.float16)[..., -1 if kind == Type.Q6_K else 0] = 2**-10  # Each block's scale.
    return blocks.reshape(rows, -1)


def write_gguf(config: LlamaConfig, path: Path) -> None:
    """The types are those that llama-quantize chooses for Q4_0."""
    width, inner = config.hidden_size, config.intermediate_size
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    head = Type.Q8_0 if width % gguf.QK_K else Type.Q6_K
    for name in ["token_embd"] if config.tie_word_embeddings else ["token_embd", "output"]:
        table = random_blocks(config.vocab_size, width, head)
        writer.add_tensor(f"{name}.weight", table, raw_dtype=head)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    keys = config.num_key_value_heads * config.head_dim
    rows = {"attn_q": width, "attn_k": keys, "attn_v": keys, "attn_output": width}
    shapes = {name: (count, width) for name, count in rows.items()}
    shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    layers = {name: random_blocks(*shape, Type.Q4_0) for name, shape in shapes.items()}
    for block in range(config.num_hidden_layers):
        for name, layer in layers.items():
            writer.add_tensor(f"blk.{block}.{name}.weight", layer, raw_dtype=Type.Q4_0)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{block}.{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def open_llama_cpp(config: LlamaConfig, positions: int) -> Side:
    llama_cpp._logger.set_verbose(False)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(config, path := Path(folder, "model.gguf"))
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = positions
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    context = llama_cpp.llama_init_from_model(model, options)

    def predict(tokens: list[int]) -> int:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return int(np.ctypeslib.as_array(logits, (config.vocab_size,)).argmax())

    def run(prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        start = time.perf_counter()
        token = predict(prompt[0].tolist())
        first = time.perf_counter()
        for _ in range(tokens - 1):
            token = predict([token])
        return first - start, time.perf_counter() - first

    return run


def race(label: str, sides: dict[str, Side], rate: Callable[[Side], float], rounds: int) -> None:
    """The last side is the peer. The first round only warms up."""
    turns = [[rate(side) for side in sides.values()] for _ in range(rounds + 1)][1:]
    for index, name in enumerate(sides):
        low, middle, high = statistics.quantiles(turn[index] / turn[-1] for turn in turns)
        print(
            f"{label:<9} {name:<10} {statistics.median(turn[index] for turn in turns):7.1f} tokens "
            f"a second, speed-up {middle:.2f} (quartiles {low:.2f}, {high:.2f})",
            flush=True,
        )


def main(
    shape: Shape = "llama-3.2-1b",
    scheme: str = "w4a8-g32",
    embeddings: Annotated[str, typer.Option(help="A scheme for them and the head.")] = "w8a8",
    way: Annotated[list[Way] | None, typer.Option(help="By default, all.")] = None,
    prompt: Annotated[int, typer.Option(min=SHORT_PROMPT, help="The long one's tokens.")] = 512,
    tokens: Annotated[int, typer.Option(min=2)] = 128,
    rounds: Annotated[int, typer.Option(min=2)] = 5,
) -> None:
    config = SHAPES[shape.value]
    shallow = nf.fuse(make_model(config, scheme, embeddings, torch.device("cpu")))
    sides: dict[str, Side] = {}
    for each in way or Way:
        model = deepen(copy.deepcopy(shallow), config.num_hidden_layers)
        sides[each.value] = partial(generate, WAYS[each.value](model))
    sides["llama.cpp"] = open_llama_cpp(config, prompt + tokens)
    print(
        f"{shape.value}, {torch.ops.needlefish._instruction_set_in_use()}, "
        f"{torch.get_num_threads()} threads, llama-cpp-python {llama_cpp.__version__}"
    )
    text = torch.randint(config.vocab_size, (1, prompt))
    short = text[:, :SHORT_PROMPT]
    race("Decoding", sides, lambda side: (tokens - 1) / side(short, tokens)[1], rounds)
    race("Prefill", sides, lambda side: prompt / side(text, 1)[0], rounds)


if __name__ == "__main__":
    typer.run(main)
