"""A checkpoint's safetensors files: which there are, their headers, and their data."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import SafetensorsParsingError
from safetensors import SafetensorError, safe_open

from needlefish._files.errors import show
from needlefish._files.header import Header, Read
from needlefish._files.source import Folder, Repository, plain_name

WEIGHTS = "model.safetensors"
DIFFUSERS_STEM = "diffusion_pytorch_model"
INDEX_SUFFIX = ".index.json"

_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})\.safetensors")


def read_headers(source: Folder, base_name: str | None, download: bool) -> dict[str, Header]:
    """Every tensor, by name. `base_name` is that of the weights' file, if a config gives one."""
    files = _find_weights(source, base_name)
    file = files[0]
    index = read_index(source, file) if file.endswith(INDEX_SUFFIX) else {}
    headers: dict[str, Header] = {}
    for shard in sorted(set(index.values())) or files:
        path = source.fetch(shard) if download else source.local(shard)
        if path is None and (not source.exists(shard) or download):
            name = next((name for name in index if index[name] == shard), "the weights")
            raise ValueError(f"{source.place(shard)}: {source.missing}, and with it {name}")
        place = source.place(shard)
        entries = _local_entries(path, place) if path else _remote_entries(source, shard)
        for name, dtype, shape in entries:
            if name in headers:
                raise ValueError(f"{headers[name]}: must be stored once, got another in {shard}")
            headers[name] = Header(name, shard, place, dtype, tuple(shape))
    for name, shard in index.items():
        if name not in headers:
            raise ValueError(f"{source.place(shard)}: {name}: is missing, though {file} lists it")
    if not headers:
        raise ValueError(f"{source.place(file)}: must hold tensors, got none")
    return headers


@contextmanager
def tensor_reader(source: Folder) -> Iterator[Read]:
    with ExitStack() as stack:
        files: dict[str, Any] = {}

        def read(header: Header) -> torch.Tensor:
            try:
                if header.file not in files:
                    files[header.file] = stack.enter_context(_open(source.fetch(header.file)))
                tensor: torch.Tensor = files[header.file].get_tensor(header.name)
            except SafetensorError as error:
                raise ValueError(f"{header}: cannot be read: {error}") from error
            return tensor

        yield read


def _open(path: Path | None) -> Any:
    # A mapped file would stay resident as it was read, and under any tensor that is kept.
    return safe_open(str(path), "pt", backend="pread")


def _find_weights(source: Folder, base_name: str | None) -> list[str]:
    """One file of weights, an index, or shards that have none."""
    usual = [WEIGHTS]
    if base_name is not None:
        usual.insert(0, plain_name(f"{base_name}.safetensors", "model_file_base_name"))
    for is_there in (source.local, source.exists):  # The first needs no network.
        for file in (name + suffix for name in usual for suffix in ("", INDEX_SUFFIX)):
            if is_there(file):
                return [file]
    # AutoGPTQ names its file after its settings.
    names = source.names()
    found = [name for name in names if name.endswith(f".safetensors{INDEX_SUFFIX}")]
    found = found or [name for name in names if name.endswith(".safetensors")]
    if shards := _whole_set_of_shards(source, found):
        return shards
    if len(found) == 1:
        return found
    if found:
        raise ValueError(
            f"{source.name}: without {WEIGHTS} or an index there must be one safetensors file, "
            f"or one set of shards, got {show(found)}"
        )
    pickles = [name for name in names if name.endswith((".bin", ".pt", ".pth"))]
    raise ValueError(
        f"{source.place(WEIGHTS)}: {source.missing}"
        + (f", and a pickle such as {pickles[0]} is never opened" if pickles else "")
    )


def _whole_set_of_shards(source: Folder, names: list[str]) -> list[str]:
    """The names like model-00001-of-00002.safetensors, if all such are of one set."""
    shards = [match for name in names if (match := _SHARD.fullmatch(name))]
    if len({(each["stem"], each["count"]) for each in shards}) != 1:
        return []
    stem, first, count = shards[0].groups()
    numbers = {int(each["number"]) for each in shards}
    start = 0 if 0 in numbers else 1
    for number in range(start, start + int(count)):
        if number not in numbers:
            absent = f"{stem}-{number:0{len(first)}}-of-{count}.safetensors"
            raise ValueError(f"{source.place(absent)}: {source.missing}")
    return [each.string for each in shards]


def read_index(source: Folder, file: str) -> dict[str, str]:
    index = (source.read_json(file) or {}).get("weight_map")
    if not index or not isinstance(index, dict):
        raise ValueError(
            f"{source.place(file)}: weight_map must map tensors to files, got {show(index)}"
        )
    return {name: plain_name(shard, source.place(file)) for name, shard in index.items()}


def _local_entries(path: Path, place: str) -> list[tuple[str, str, list[int]]]:
    try:
        with _open(path) as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [(name, s.get_dtype(), s.get_shape()) for name, s in slices.items()]
    except SafetensorError as error:
        if name := _first_truncated(path):
            raise ValueError(f"{place}: {name}: the file is truncated within it") from error
        raise ValueError(f"{place}: is truncated, or is no safetensors file: {error}") from error


def _first_truncated(path: Path) -> str | None:
    """The library says only that the sizes disagree."""
    with path.open("rb") as file, suppress(ValueError, TypeError, LookupError, AttributeError):
        length = int.from_bytes(file.read(8), "little")
        data_bytes = path.stat().st_size - 8 - length
        if data_bytes >= 0:
            entries = json.loads(file.read(length))
            entries.pop("__metadata__", None)
            ends = [(entry["data_offsets"][1], str(name)) for name, entry in entries.items()]
            return min(end for end in ends if end[0] > data_bytes)[1]
    return None


def _remote_entries(source: Folder, file: str) -> list[tuple[str, str, list[int]]]:
    assert isinstance(source, Repository)  # A folder has every file that exists.
    try:
        found = source.remote_tensors(file)
    except SafetensorsParsingError as error:
        raise ValueError(f"{source.place(file)}: is no safetensors file: {error}") from error
    return [(name, info.dtype, info.shape) for name, info in found.items()]
