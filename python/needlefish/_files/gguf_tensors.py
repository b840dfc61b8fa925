"""A GGUF file's metadata and tensors, which may be in shards. The `gguf` package parses each."""

import math
import mmap
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import torch

from needlefish._files.errors import located, show
from needlefish._files.header import FLOAT_TYPES, Header, Read
from needlefish._files.source import Folder

_SHARD = re.compile(r"(?P<stem>.+)-[0-9]{5}-of-(?P<count>[0-9]{5})\.gguf")
_ROWS_AT_ONCE = 1024  # The package's dequantisers need many times the memory of their result.


@dataclass(frozen=True, eq=False)
class GgufHeader(Header):
    """A tensor of a GGUF file, or some of its rows.

    `dtype` is a type of GGUF, such as "Q4_K", and `shape` counts values. Quantised data is loaded
    as uint8, with a row of blocks for each row of values. If `dtype` is "F32" and `stored_type` is
    not, the data is dequantised.
    """

    stored_name: str
    stored_type: str
    stored_shape: tuple[int, ...]
    path: Path
    start: int  # In the file.
    nbytes: int
    restore: Callable[[torch.Tensor], torch.Tensor] | None = None  # It is applied to what is read.

    def rows(self, start: int, stop: int) -> "GgufHeader":
        """A part of the first dimension."""
        row_bytes = self.nbytes // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        first, nbytes = self.start + start * row_bytes, shape[0] * row_bytes
        return replace(self, shape=shape, stored_shape=shape, start=first, nbytes=nbytes)

    def expert(self, number: int) -> "GgufHeader":
        part, shape = self.rows(number, number + 1), self.shape[1:]
        name = f"{self.stored_name}[{number}]"
        return replace(part, shape=shape, stored_shape=shape, stored_name=name)

    def load(self, read: Read) -> torch.Tensor:
        return self.read()

    def read(self) -> torch.Tensor:
        """The data may lie in a mapping of the file, so what a model keeps must be a copy."""
        data = self._map().view(*self.stored_shape[:-1], -1)
        if self.stored_type in FLOAT_TYPES:
            data = data.view(FLOAT_TYPES[self.stored_type])
        elif self.dtype != self.stored_type:
            data = self._dequantize(data)
        return self.restore(data) if self.restore else data

    def __str__(self) -> str:
        return f"{self.place}: {self.stored_name}"

    def _map(self) -> torch.Tensor:
        """Each tensor has a mapping of its own, so its pages are released with it."""
        skipped = self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file, located(self):
            mapping = mmap.mmap(
                file.fileno(), skipped + self.nbytes, mmap.MAP_PRIVATE, offset=self.start - skipped
            )
        return torch.frombuffer(mapping, dtype=torch.uint8, offset=skipped)

    def _dequantize(self, data: torch.Tensor) -> torch.Tensor:
        kind = gguf.GGMLQuantizationType[self.stored_type]
        values = torch.empty(self.stored_shape, dtype=torch.float32, device="cpu")
        rows = (each.view(-1, each.shape[-1]).split(_ROWS_AT_ONCE) for each in (data, values))
        try:
            for blocks, target in zip(*rows, strict=True):
                target.copy_(torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), kind)))
        except NotImplementedError as error:
            raise ValueError(f"{self}: the gguf package cannot decode {kind.name}") from error
        return values


def read_gguf(folder: Folder, file: str) -> tuple[str, dict[str, Any], list[GgufHeader]]:
    """Returns the name of the first shard, its metadata, and the tensors of all the shards.

    `file` may be any of them.
    """
    files = [file]
    if (match := _SHARD.fullmatch(file)) and (count := int(match["count"])):
        files = [f"{match['stem']}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)]
    shards = [_read_shard(folder, each) for each in files]
    headers: dict[str, GgufHeader] = {}
    for number, (metadata, tensors) in enumerate(shards):
        found = (metadata.get("split.no", 0), metadata.get("split.count") or 1)
        if found != (number, len(files)):
            raise ValueError(
                f"{folder.place(files[number])}: its name makes it shard {number + 1} of "
                f"{len(files)}, but it has split.no = {show(found[0])} and split.count = "
                f"{show(found[1])}. Shards need names such as model-00001-of-00002.gguf"
            )
        for header in tensors:
            if (first := headers.setdefault(header.name, header)) is not header:
                raise ValueError(f"{first}: must be stored once, got another in {header.file}")
    metadata = shards[0][0]
    if (total := metadata.get("split.tensors.count") or len(headers)) != len(headers):
        raise ValueError(
            f"{folder.place(files[0])}: its shards must hold {show(total)} tensors, got "
            f"{len(headers)}"
        )
    return files[0], metadata, list(headers.values())


def _read_shard(folder: Folder, file: str) -> tuple[dict[str, Any], list[GgufHeader]]:
    place = folder.place(file)
    if (path := folder.fetch(file)) is None:
        raise ValueError(f"{place}: {folder.missing}")
    try:
        reader = _Reader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except _Misplaced as error:
        raise ValueError(f"{place}: {error}") from None
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
        raise ValueError(f"{place}: is truncated, or is no GGUF file: {error}") from error
    headers = []
    for tensor in reader.tensors:
        name, kind = tensor.name, tensor.tensor_type.name
        shape = tuple(reversed(tensor.shape.tolist()))  # GGUF lists the innermost size first.
        stored = (name, kind, shape, path, tensor.data_offset, tensor.n_bytes)
        headers.append(GgufHeader(name, file, place, kind, shape, *stored))
    return metadata, headers


class _Misplaced(Exception):
    """The header can be read, but does not describe data that we can use."""


class _Reader(gguf.GGUFReader):
    """Reads a vocabulary a hundred times faster than its base, and says which tensor is damaged."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, Any, Any, Any]:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise _Misplaced("must be little-endian, got a big-endian file")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data  # A memoryview is far quicker to slice than an array.
        item_type, count = struct.unpack_from("<IQ", data, orig_offs)
        types = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(item_type)]
        end = orig_offs + 12
        if count > len(data) - end:
            raise ValueError(f"an array has {count} items")
        if dtype := self.gguf_scalar_to_np.get(types[1]):
            numbers = self._get(end, dtype, count)
            return 12 + numbers.nbytes, [numbers], [0], types
        if item_type != gguf.GGUFValueType.STRING:
            return super()._get_field_parts(orig_offs, raw_type)
        texts = []
        for _ in range(count):
            start = end + 8
            end = start + struct.unpack_from("<Q", data, end)[0]
            texts.append(data[start:end])
        return end - orig_offs, texts, range(count), types

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """As in llama.cpp, each tensor must follow the one before it."""
        end, previous = 0, "the header"
        for field in fields:
            dimensions, (type_number,), (offset,) = (part.tolist() for part in field.parts[3:])
            if type_number not in gguf.GGML_QUANT_SIZES:
                raise _Misplaced(f"{field.name}: the gguf package knows no type {type_number}")
            values, nbytes = gguf.GGML_QUANT_SIZES[type_number]
            if not dimensions or not all(dimensions) or dimensions[0] % values:
                raise _Misplaced(
                    f"{field.name}: must have rows that are whole blocks of {values}, got the "
                    f"shape {dimensions[::-1]}"
                )
            if offset != (expected := end + -end % int(self.alignment)):
                raise _Misplaced(
                    f"{field.name}: must start at {expected}, where the type and shape of "
                    f"{previous} make it end, got {offset}"
                )
            end, previous = offset + math.prod(dimensions) // values * nbytes, field.name
            if int(start_offs) + end > len(self.data):
                raise _Misplaced(f"{field.name}: the file is truncated within it")
        super()._build_tensors(start_offs, fields)
