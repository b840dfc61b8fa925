"""Gives a GGUF file's tensors Transformers' names, and undoes what llama.cpp's converter did."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from needlefish._files.gguf_tensors import GgufHeader
from needlefish._files.header import FLOAT_TYPES, Header, LoadedHeader
from needlefish._formats.gguf import COLUMNS, form_of
from needlefish._loading.gguf.config import Config
from needlefish._loading.gguf.metadata import Metadata

_NAME = re.compile(
    r"(?:blk\.(?P<block>[0-9]{1,9})\.)?(?P<module>.*?)(?P<suffix>\.weight|\.bias|)", re.S
)
_OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
# These are paths within a block. "{}" stands for an expert's number.
_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{f"ffn_{each}_exps": f"mlp.experts.{{}}.{each}_proj" for each in ("gate", "up", "down")},
    **{f"ffn_{each}_shexp": f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")},
}
_GEMMA_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_QWEN3_5_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
# By Transformers' model_type. An entry that has a suffix names a whole tensor.
_OWN_NAMES = {
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    },
    "gemma2": _GEMMA_NAMES,
    "gemma3_text": _GEMMA_NAMES,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gpt_oss": {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"},
    "qwen3_5_text": _QWEN3_5_NAMES,
    "qwen3_5_moe_text": _QWEN3_5_NAMES,
}
# The norms of these architectures multiply by 1 + weight, and GGUF stores that sum.
_SHIFTED_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")


def rename_tensors(metadata: Metadata, config: Config) -> dict[str, Header]:
    """The tensors that a checkpoint of Transformers would have, with each expert on its own."""
    names = _NAMES | _OWN_NAMES.get(config["model_type"], {})
    drafts = range(config["num_hidden_layers"], metadata.count("block_count"))
    headers: dict[str, Header] = {}
    for whole in metadata.tensors.values():
        match = _NAME.fullmatch(whole.name)
        block, module, suffix = match.groups() if match else (None, "", "")
        if block and int(block) in drafts:
            continue
        if whole.dtype not in FLOAT_TYPES and not (form_of(whole.dtype) and suffix == ".weight"):
            whole = replace(whole, dtype="F32")
        prefix, paths = (f"model.layers.{int(block)}.", names) if block else ("", _OUTER_NAMES)
        for expert, matrix in _matrices(whole, module):
            for part, header in _unfused(matrix, module, int(block or 0), config):
                name = paths.get(part + suffix) or (part in paths and paths[part] + suffix)
                if not name:
                    raise ValueError(f"{whole}: is no tensor of {metadata.architecture}")
                header = replace(header, name=prefix + name.format(expert))
                for each in _restored(header, part, metadata.architecture, config):
                    if (first := headers.setdefault(each.name, each)) is not each:
                        raise ValueError(f"{each}: is a second copy of {first}")
    return headers


def _matrices(header: GgufHeader, module: str) -> Iterable[tuple[int, GgufHeader]]:
    """Each expert's number and its share. Any other tensor stays whole."""
    if not module.endswith("_exps"):
        return [(0, header)]
    if len(header.shape) < 2:
        raise ValueError(f"{header}: must have a row or a matrix for each expert, got a vector")
    return enumerate(map(header.expert, range(header.shape[0])))


def _unfused(
    header: GgufHeader, module: str, block: int, config: Config
) -> Iterator[tuple[str, GgufHeader]]:
    """Splits the layers that the converter may join by rows, and gives each its name in GGUF."""
    is_linear = config.get("layer_types", [])[block : block + 1] == ["linear_attention"]
    rows = header.shape[0]
    if module == "ffn_gate_up_exps":
        starts = {"ffn_gate_exps": 0, "ffn_up_exps": rows // 2}
    elif module == "ssm_beta_alpha":
        starts = {"ssm_beta": 0, "ssm_alpha": rows // 2}
    elif module == "attn_qkv_gate" and is_linear:
        gates = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        starts = {"attn_qkv": 0, "attn_gate": rows - gates}
    elif module == "attn_qkv" and config["model_type"] != "phi3" and not is_linear:
        keys = config["num_key_value_heads"] * config["head_dim"]
        starts = {"attn_q": 0, "attn_k": rows - 2 * keys, "attn_v": rows - keys}
    else:
        yield module, header
        return
    if len(header.shape) < 2 and header.stored_type not in FLOAT_TYPES:
        raise ValueError(f"{header}: a vector must be float, got {header.stored_type}")
    for part, (start, stop) in zip(starts, pairwise([*starts.values(), rows]), strict=True):
        if start >= stop:
            raise ValueError(f"{header}: the config makes it more than {rows} rows")
        yield part, header.rows(start, stop)


def _restored(
    header: GgufHeader, module: str, architecture: str, config: Config
) -> Iterator[Header]:
    if architecture == "llama" and module in ("attn_q", "attn_k"):
        # llama.cpp rotates neighbouring rows of a head, and Transformers its two halves.
        heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        yield _with_rows(
            header, _transposed_order(header, 0, (heads, config["head_dim"] // 2, 2, 1))
        )
    elif module.endswith("_norm") and module != "ssm_norm" and architecture in _SHIFTED_NORMS:
        yield _with_values(header, lambda weight: weight - 1)
    elif module == "ffn_gate_inp_shexp" and len(header.shape) == 1:
        yield replace(_with_values(header, lambda weight: weight[None]), shape=(1, *header.shape))
    elif ".linear_attn." in header.name and module != "ssm_norm":
        yield from _restored_linear_attention(header, module, config)
    else:
        yield header


def _restored_linear_attention(header: GgufHeader, module: str, config: Config) -> Iterator[Header]:
    """Transformers puts a key head's value heads together. llama.cpp takes one of each in turn."""
    key_heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    heads = (1, config["linear_num_value_heads"] // key_heads, key_heads)
    if module == "ssm_out":
        columns = _transposed_order(header, -1, (*heads, size))
        if 1 in heads[1:]:
            yield header
        elif header.dtype in FLOAT_TYPES:
            yield _with_values(header, lambda weight: weight[..., columns])
        else:
            name = f"{header.name.removesuffix('.weight')}.{COLUMNS}"
            yield header
            yield LoadedHeader(name, header.file, header.place, "I64", (len(columns),), columns)
        return
    has_keys = module in ("attn_qkv", "ssm_conv1d")  # Their queries and keys come first, in order.
    kept = 2 * key_heads * config["linear_key_head_dim"] if has_keys else 0
    size = size if has_keys or module == "attn_gate" else 1
    rows = _transposed_order(header, 0, (*heads, size), kept)
    if module == "ssm_a":
        yield _with_values(header, lambda decay: (-decay[rows]).log())
    elif module == "ssm_conv1d":
        restored = _with_values(header, lambda weight: weight[rows].unsqueeze(1))
        yield replace(restored, shape=(len(rows), 1, *header.shape[1:]))
    else:
        yield _with_rows(header, rows)


def _transposed_order(
    header: GgufHeader, axis: int, shape: tuple[int, int, int, int], kept: int = 0
) -> Tensor:
    """The order that swaps the middle two of `shape`, into which `axis` divides after `kept`."""
    length = kept + shape[0] * shape[1] * shape[2] * shape[3]
    if header.shape[axis] != length:
        raise ValueError(
            f"{header}: the config makes {length} {'columns' if axis else 'rows'}, got the shape "
            f"{list(header.shape)}"
        )
    places = torch.arange(length, device="cpu")
    return torch.cat([places[:kept], places[kept:].view(shape).transpose(1, 2).flatten()])


def _with_rows(header: GgufHeader, rows: Tensor) -> GgufHeader:
    """Each row has blocks of its own, so quantised rows move as float ones do."""
    return replace(header, restore=lambda data: data.index_select(0, rows))


def _with_values(header: GgufHeader, change: Callable[[Tensor], Tensor]) -> GgufHeader:
    return replace(header, dtype="F32", restore=lambda data: change(data.float()))
