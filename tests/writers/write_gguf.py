"""Has llama.cpp write the tiny files in tests/python/data/gguf.

    python tests/writers/write_gguf.py LLAMA_CPP [NAME...]

LLAMA_CPP is a folder of its source, for the converter. llama-quantize and llama-gguf-split must be
on the PATH. Each architecture has a file in Q8_0, whose weights that type holds exactly, and
logits.safetensors has what Transformers computed from the same weights as floats.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

WRITTEN = Path(__file__).parents[1] / "python/data/gguf"
TOKENS = torch.arange(24)[None] * 7 % 29 + 3
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5],
    "long_factor": [2.0, 7.0],
    "original_max_position_embeddings": 16,
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
SHARED = {"shared_expert_intermediate_size": 64}
QWEN3_5 = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
GEMMA = {"sliding_window": 4, "query_pre_attn_scalar": 8, "final_logit_softcapping": 2.0}
FUSED = ("--fuse-qkv", "--fuse-gate-up-exps")

# By name: the model's type, its settings, and options of the converter.
ARCHITECTURES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "llama3": (
        "llama",
        {
            "rope_parameters": LLAMA_3,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
        },
    ),
    "llama3_other": (
        "llama",
        {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 32}},
        FUSED[0],
    ),
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, FUSED[0]),
    "qwen2moe": ("qwen2_moe", EXPERTS | SHARED),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", QWEN3_5),
    "qwen35moe": ("qwen3_5_moe_text", QWEN3_5 | EXPERTS | SHARED, *FUSED),
    "gemma2": ("gemma2", GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 1.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA_ROPE}),
    "phi3": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),
    "gpt-oss": (
        "gpt_oss",
        LOCAL_EXPERTS
        | {
            "num_hidden_layers": 2,
            "sliding_window": 4,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
}
# The types of the layers of "types". Only o and down have too few columns for a K-quant.
TYPES = {
    "blk.0.attn_q": "q4_k",
    "blk.0.attn_k": "q3_k",
    "blk.0.attn_v": "q2_k",
    "blk.0.attn_output": "q4_0",
    "blk.0.ffn_gate": "q5_k",
    "blk.0.ffn_up": "iq4_xs",
    "blk.0.ffn_down": "q4_1",
    "blk.1.attn_q": "q8_0",
    "blk.1.attn_k": "iq3_s",
    "blk.1.attn_v": "mxfp4",
    "blk.1.attn_output": "q5_0",
    "blk.1.ffn_gate": "q5_1",
    "blk.1.ffn_up": "q6_k",
    "blk.1.ffn_down": "iq4_nl",
}


def float_model(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def convert(llama_cpp, model, target, *options):
    """The converter knows only published tokenizers, so it is given a vocabulary of our own."""

    def write_vocabulary(converter):
        words = [
            "<unk>",
            "<s>",
            "<|im_end|>",
            "\u2581",
            *"abcdefghijklmnopqrstuvwxyz",
            "\u2581a",
            "ab",
        ]
        writer = converter.gguf_writer
        writer.add_tokenizer_model("llama")
        writer.add_token_list(words)
        writer.add_token_scores([-float(number) for number in range(len(words))])
        writer.add_token_types([2, 3, 3] + [1] * (len(words) - 3))
        writer.add_unk_token_id(0)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(0)

    from conversion import get_model_class

    converter_class = get_model_class(type(model).__name__)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "tiny")  # The file records this name.
        model.save_pretrained(folder)
        Path(folder, "tokenizer.json").write_text(  # Gemma 3's converter counts its tokens.
            f'{{"model": {{"vocab": {list(range(32))}}}, "added_tokens": []}}'
        )
        arguments = ["convert", str(folder), "--outfile", str(target), *options]
        with (
            mock.patch.object(converter_class, "set_vocab", write_vocabulary),
            mock.patch.object(sys, "argv", arguments),
        ):
            runpy.run_path(f"{llama_cpp}/convert_hf_to_gguf.py", run_name="__main__")


@torch.no_grad()
def write_architecture(llama_cpp, name):
    model_type, settings, *options = ARCHITECTURES[name]
    model = float_model(model_type, settings)
    for key, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter += torch.randint(-32, 33, parameter.shape) / 128
        else:  # Each block of 32 gets the largest code, whichever way it runs.
            parameter.copy_(torch.randint(-127, 128, parameter.shape) / 512)
            if "conv1d" not in key:
                parameter[..., ::32] = parameter[..., ::32, :] = 127 / 512
    options += ["--no-mtp"] if name.startswith("qwen35") else []
    convert(llama_cpp, model, WRITTEN / f"{name}.gguf", "--outtype", "q8_0", *options)
    path = WRITTEN / "logits.safetensors"
    logits = (load_file(path) if path.exists() else {}) | {"tokens": TOKENS}
    save_file(logits | {name: model(TOKENS).logits[0, -2:].clone()}, path)


def write_types(llama_cpp):
    """One model, in two shards, with a layer of each type and a Q6_K embedding that is tied."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "initializer_range": 0.1}
    model = float_model("llama", sizes | {"tie_word_embeddings": True})
    with tempfile.TemporaryDirectory() as scratch:
        half, whole = Path(scratch, "half.gguf"), Path(scratch, "whole.gguf")
        convert(llama_cpp, model, half, "--outtype", "f16")
        options = [f for name, kind in TYPES.items() for f in ("--tensor-type", f"{name}={kind}")]
        subprocess.run(["llama-quantize", *options, half, whole, "Q4_K_M"], check=True)
        split = ["llama-gguf-split", "--split-max-tensors", "12", whole, WRITTEN / "types"]
        subprocess.run(split, check=True)


if __name__ == "__main__":
    source, *names = sys.argv[1:]
    sys.path[:0] = [source, os.fspath(Path(source, "gguf-py"))]
    WRITTEN.mkdir(exist_ok=True)
    for case in names or [*ARCHITECTURES, "types"]:
        torch.manual_seed(0)
        write_types(source) if case == "types" else write_architecture(source, case)
