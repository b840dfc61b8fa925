"""The tokenizer of a GGUF file, which Transformers makes from its vocabulary."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import transformers

from needlefish._loading.gguf.metadata import Metadata

# Unless a file says otherwise, llama.cpp gives a start token to these kinds of vocabulary, and to
# SentencePiece's.
_WITH_START = ("llama3", "llama-v3", "llama-bpe", "tekken")
_FAITHFUL_VERSION = (5, 27)  # Earlier ones ignore how the file says that text is split.


def load_tokenizer(path: Path, metadata: Metadata) -> Any:
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _FAITHFUL_VERSION:
        warnings.warn(
            f"{metadata.all.place}: Transformers {transformers.__version__} may split text into "
            "other tokens than llama.cpp does; upgrade it",
            stacklevel=1,
        )
    # Transformers would prefer the files of any other tokenizer in the same folder, and its
    # AutoTokenizer would first spend seconds on a config.
    with tempfile.TemporaryDirectory() as alone:
        Path(alone, "model.gguf").symlink_to(path.resolve())
        tokenizer = transformers.TokenizersBackend.from_pretrained(alone, gguf_file="model.gguf")
    for name in ("bos", "eos"):
        if (number := metadata.token(name)) is not None:
            setattr(tokenizer, f"{name}_token", tokenizer.convert_ids_to_tokens(number))
    kind, splitting = (metadata.all.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    usually_starts = kind == "llama" or splitting in _WITH_START
    starts = metadata.all.flag("tokenizer.ggml.add_bos_token", default=usually_starts)
    tokenizer.add_bos_token = starts and metadata.token("bos") is not None
    return tokenizer
