"""Writes a folder so that it appears whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from needlefish.checkpoints import _config
from needlefish.checkpoints._source import CONFIG
from needlefish.checkpoints._tensors import INDEX_SUFFIX, WEIGHTS

# A loader could take any of these for part of the new checkpoint.
_REPLACED = ("*.safetensors", f"*{INDEX_SUFFIX}", "pytorch_model*.bin", *_config.FILES)


def check_target(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(
            f"save_pretrained: the folder must be new or empty unless overwrite=True, got {folder}"
        )
    if not (folder / CONFIG).is_file():
        raise FileExistsError(
            f"save_pretrained: overwrite replaces only a checkpoint, got {folder} with no {CONFIG}"
        )


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder to fill, which then takes the place of `folder`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".needlefish-", dir=folder.parent) as scratch:
        new = Path(scratch, "new")  # Unlike the scratch folder, it has the usual permissions.
        new.mkdir()
        yield new
        for path in [*new.iterdir(), new]:
            _flush(path)
        if overwrite and folder.exists():
            _replace(folder, new, old=Path(f"{scratch}-old"))
        else:
            new.rename(folder)  # Fails if anything has been put there since the check.
    _flush(folder.parent)


def write_shards(
    folder: Path, groups: Iterable[dict[str, torch.Tensor]], max_shard_bytes: int
) -> None:
    """Holds one shard in memory. Each group of tensors stays in one file."""
    names: list[list[str]] = []
    total_bytes = 0
    for shard in _shards(groups, max_shard_bytes):
        save_file(shard, folder / f"{len(names)}.part", metadata={"format": "pt"})
        names.append(list(shard))
        total_bytes += _nbytes(shard)
        shard.clear()

    count = len(names)
    files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    for number, file in enumerate(files if count > 1 else [WEIGHTS]):
        (folder / f"{number}.part").rename(folder / file)
        shutil.copymode(folder / CONFIG, folder / file)  # The library makes them private.
    if count > 1:
        weight_map = {name: file for file, held in zip(files, names, strict=True) for name in held}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / f"{WEIGHTS}{INDEX_SUFFIX}").write_text(json.dumps(index, indent=2) + "\n")


def _shards(
    groups: Iterable[dict[str, torch.Tensor]], max_shard_bytes: int
) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    shard_bytes = 0
    for group in groups:
        if shard and shard_bytes + _nbytes(group) > max_shard_bytes:
            yield shard
            shard, shard_bytes = {}, 0
        shard |= group
        shard_bytes += _nbytes(group)
    yield shard


def _nbytes(tensors: dict[str, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _replace(folder: Path, new: Path, old: Path) -> None:
    def left_behind(parent: str, names: list[str]) -> set[str]:
        if Path(parent) != folder:
            return set()
        written = {path.name for path in new.iterdir()}
        return written | shutil.ignore_patterns(*_REPLACED)(parent, names)

    shutil.copytree(folder, new, symlinks=True, ignore=left_behind, dirs_exist_ok=True)
    try:
        folder.rename(old)
        new.rename(folder)
    finally:
        if not folder.exists():
            old.rename(folder)
    shutil.rmtree(old)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
