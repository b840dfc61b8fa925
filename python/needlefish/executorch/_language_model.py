"""A causal language model as a .pte file that holds all that generating text needs."""

import re
import warnings
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from executorch.backends.transforms.remove_clone_ops import RemoveCloneOpsTransform
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, nn

from needlefish._core.packed_weight import PackedWeight
from needlefish._core.quantized_weight import narrowest
from needlefish._transformers.stateful import StatefulDecoder

_MOST_TOKENS = 128  # In one call. The memory that a method plans grows with it.
_PROMPT = "NEEDLEFISH"  # It stands for the user's text in a chat template.


def export_language_model(
    model: Any, tokenizer: Any, context: int, partitioners: Sequence[Partitioner]
) -> Any:
    """Returns ExecuTorch's program, and leaves `model` of no further use.

    XNNPACK takes what it can of all that `partitioners` leave, since ExecuTorch's own transposes
    and broadcasts would take a quarter of a prompt's time.

    The method "forward" is that of `StatefulDecoder`. The others return constants.
    """
    _narrow_embedding(model)
    decoder = StatefulDecoder(model.eval(), context)
    most_tokens = min(_MOST_TOKENS, context)
    example = (torch.ones(1, 2, dtype=torch.int64), torch.zeros(1, dtype=torch.int64))
    dynamic = ({1: torch.export.Dim("tokens", max=most_tokens)}, None)
    with torch.no_grad():
        program = torch.export.export(decoder, example, dynamic_shapes=dynamic)
    ends = model.generation_config.eos_token_id
    constants = {
        # ExecuTorch's own runner of language models asks for these.
        "use_kv_cache": True,
        "enable_dynamic_shape": True,
        "get_max_seq_len": most_tokens,
        "get_max_context_len": context,
        "get_eos_ids": [ends] if isinstance(ends, int) else ends or [-1],
        **_vocabulary(tokenizer),
        **_template(tokenizer),
    }
    edge = to_edge_transform_and_lower(
        program,
        [RemoveCloneOpsTransform()],
        [*partitioners, XnnpackPartitioner()],
        constant_methods=constants,
    )
    with warnings.catch_warnings():
        # The cache starts undefined, which is harmless: a position is written before it is read.
        warnings.filterwarnings("ignore", "Mutation on a buffer in the model is detected")
        # Without this pass, each step would copy the whole cache to change one position of it.
        return edge.to_executorch(ExecutorchBackendConfig(run_reinplace_pass=True))


def _narrow_embedding(model: Any) -> None:
    """Stores the table in 16 bits if that loses nothing, and widens the rows that are read."""
    embedding = model.get_input_embeddings()
    if isinstance(embedding.weight, PackedWeight):  # ExecuTorch looks rows up in floats.
        table = embedding.weight.unpack().dequantize(embedding.weight.dtype)
        embedding.__class__ = embedding._own_class
        embedding.weight = nn.Parameter(table, requires_grad=False)
    if type(embedding) is nn.Embedding:
        dtype = embedding.weight.dtype
        embedding.weight = nn.Parameter(narrowest(embedding.weight.detach()), requires_grad=False)
        embedding.register_forward_hook(lambda module, inputs, rows: rows.to(dtype))


def _vocabulary(tokenizer: Any) -> dict[str, Tensor]:
    """The text of every token in turn, and where each ends. Special tokens have none."""
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    spell = _spell_bytes if _SPACE in pieces else _spell_sentencepiece
    texts = [b"" if i in special else spell(piece or "") for i, piece in enumerate(pieces)]
    return {
        "get_token_text": torch.frombuffer(bytearray(b"".join(texts)), dtype=torch.uint8),
        "get_token_ends": torch.tensor(list(accumulate(map(len, texts)))),
    }


# A byte-level vocabulary writes each byte that is not printable as a character from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


_SPACE = chr(0x100 + ord(" "))


def _spell_bytes(piece: str) -> bytes:
    if set(piece) <= _BYTES.keys():
        return bytes(_BYTES[character] for character in piece)
    return piece.encode()  # An added token is plain text.


def _spell_sentencepiece(piece: str) -> bytes:
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


def _template(tokenizer: Any) -> dict[str, Tensor]:
    """The tokens that go before and after a prompt."""
    sides: list[list[int]]
    if tokenizer.chat_template is None:
        first = tokenizer(_PROMPT)["input_ids"][:1]
        sides = [first if first == [tokenizer.bos_token_id] else [], []]
    else:
        chat = [{"role": "user", "content": _PROMPT}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        before, _, after = text.partition(_PROMPT)
        sides = [tokenizer.encode(side, add_special_tokens=False) for side in (before, after)]
    return {
        name: torch.tensor(tokens, dtype=torch.int64)
        for name, tokens in zip(("get_prompt_prefix", "get_prompt_suffix"), sides, strict=True)
    }
