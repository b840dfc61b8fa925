"""Presents a GGUF file as a checkpoint of Transformers, with its config and its tensors' names.

Transformers' own reading of the metadata is not used. It leaves out settings that change a model's
results, such as Llama 3's scaling of RoPE, and it sees only the first shard.
"""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from needlefish._files.errors import first_of
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.source import CONFIG, Folder, open_source
from needlefish._formats.gguf import Gguf

GGUF_SUFFIX = ".gguf"


class GgufSource(Folder):
    """A folder that has no files, though it has a config and tensors."""

    def __init__(self, folder: Folder, file: str) -> None:
        try:
            from needlefish._files.gguf_tensors import read_gguf
        except ModuleNotFoundError as error:
            raise ValueError(
                f"{folder.place(file)}: reading it needs the gguf package: pip install gguf"
            ) from error
        from needlefish._loading.gguf.config import make_config
        from needlefish._loading.gguf.metadata import Metadata
        from needlefish._loading.gguf.tensors import rename_tensors

        first, values, tensors = read_gguf(folder, file)
        super().__init__(folder.place(first))
        metadata = self._metadata = Metadata(values, self.name, tensors)
        self._config = make_config(metadata)
        self.headers: dict[str, Header] = rename_tensors(metadata, self._config)
        self.has_tokenizer = "tokenizer.ggml.tokens" in values

        kinds = {header.stored_type for header in tensors}
        if kinds - FLOAT_TYPES.keys():
            self._config |= {"dtype": "float32", "quantization_config": {"quant_method": Gguf.name}}
        else:  # The norms of a 16-bit file are float32.
            half = min(kinds - {"F32"}, default="F32")
            self._config["dtype"] = str(FLOAT_TYPES[half]).removeprefix("torch.")
        self.notes = [
            f"{first_of(names)}: no scheme holds {kind}, so it is dequantised to floats"
            for kind in sorted(
                kinds - {h.dtype for h in self.headers.values()} - FLOAT_TYPES.keys()
            )
            if (names := [str(header) for header in tensors if header.stored_type == kind])
        ]
        if unread := metadata.unread():
            self.notes.append(f"{self.name}: {', '.join(unread)}: is not known, and is not applied")

    def tokenizer(self) -> Any:
        from needlefish._loading.gguf.tokenizer import make_tokenizer

        return make_tokenizer(self._metadata)

    def place(self, file: str) -> str:
        return self.name

    def names(self, folder: str = "") -> list[str]:
        return []

    def local(self, file: str) -> Path | None:
        return None

    def read_json(self, file: str) -> dict[str, Any] | None:
        return dict(self._config) if file == CONFIG else None


def open_checkpoint(
    path_or_hub_id: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str = "",
    gguf_file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Folder:
    """Works as `open_source`, and also takes a GGUF file: by `gguf_file`, or by its whole path."""
    path = Path(path_or_hub_id)
    if gguf_file is None and path.suffix.lower() == GGUF_SUFFIX and not path.is_dir():
        owner, *rest = PurePosixPath(path).parts
        if isinstance(path_or_hub_id, str) and len(rest) > 1 and not Path(owner).exists():
            path_or_hub_id, gguf_file = f"{owner}/{rest[0]}", "/".join(rest[1:])
        elif path.is_file():
            path_or_hub_id, gguf_file = path.parent, path.name
        else:
            raise ValueError(f"{path}: {Folder.missing}")
    if gguf_file is None:
        return open_source(path_or_hub_id, revision, subfolder, **options)
    file = os.fspath(gguf_file)
    return GgufSource(open_source(path_or_hub_id, revision, subfolder, file, **options), file)
