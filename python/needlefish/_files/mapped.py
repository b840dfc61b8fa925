"""Reads tensors in place, from mappings of their files. Only the pages that are used are read."""

import json
import math
import mmap
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from needlefish._files.header import FLOAT_TYPES, Header, Read
from needlefish._files.source import Folder

TYPES = FLOAT_TYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
}
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses to map a file that is larger than memory.


def mapping_reader(source: Folder, copying: Read) -> Read:
    """Returns a reader for tensors that are dropped before another layer is read.

    A file's pages stay resident while any tensor of it lives, and would change with the file. So
    what a model keeps must come from `copying`, which also reads any other kind of file or tensor.
    """
    mappings: WeakValueDictionary[str, mmap.mmap] = WeakValueDictionary()
    path_of = cache(lambda file: Path(str(source.fetch(file))))

    @cache
    def starts_in(file: str) -> dict[str, int]:
        """The library has checked this header, but does not tell where tensors lie."""
        with path_of(file).open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            entries = json.loads(opened.read(length))
        entries.pop("__metadata__", None)
        return {name: 8 + length + entry["data_offsets"][0] for name, entry in entries.items()}

    def read(header: Header) -> torch.Tensor:
        dtype, count = TYPES.get(header.dtype), math.prod(header.shape)
        if dtype is None or count == 0 or not header.file.endswith(".safetensors"):
            return copying(header)
        start = starts_in(header.file)[header.name]
        if (mapping := mappings.get(header.file)) is None:
            with path_of(header.file).open("rb") as opened:
                flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
                mapping = mappings[header.file] = mmap.mmap(opened.fileno(), 0, flags)
        if start % dtype.itemsize or start + count * dtype.itemsize > len(mapping):
            return copying(header)
        return torch.frombuffer(mapping, dtype=dtype, count=count, offset=start).view(header.shape)

    return read
