"""Writes a checkpoint so that it appears whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors.torch import save_file

from needlefish.checkpoints import _config
from needlefish.checkpoints._source import CONFIG, Folder
from needlefish.checkpoints._tensors import INDEX_SUFFIX, WEIGHTS, read_index

_SCRATCH_PREFIX = ".needlefish-"
# The names that Transformers and AutoGPTQ give to weights, as patterns.
_WEIGHTS = (WEIGHTS, "pytorch_model.bin", "gptq_model-*bit-*g.safetensors")
_SHARDS = ("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin")


def is_empty(folder: Path) -> bool:
    """But for scratch folders, which a process that died may have left."""
    return all(path.name.startswith(_SCRATCH_PREFIX) for path in folder.iterdir())


def check_target(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and is_empty(folder)):
        return
    if not overwrite:
        raise FileExistsError(
            f"save_pretrained: the folder must be new or empty unless overwrite=True, got {folder}"
        )
    if not (folder / CONFIG).is_file():
        raise FileExistsError(
            f"save_pretrained: overwrite replaces only a checkpoint, got {folder} with no {CONFIG}"
        )


def weight_files(folder: Path) -> set[str]:
    """The checkpoint's own, with their indices. An adapter beside them is not."""
    source = Folder(str(folder))
    present = {path.name for path in folder.iterdir() if not path.is_dir()}
    whole = {path.name for pattern in _WEIGHTS for path in folder.glob(pattern)} | {*_WEIGHTS}
    with suppress(ValueError):  # A damaged checkpoint can be replaced too.
        if settings := _config.find_settings(source, source.read_json(CONFIG) or {}):
            whole.add(f"{settings.get('model_file_base_name') or 'model'}.safetensors")
    indices = {name + INDEX_SUFFIX for name in whole} & present
    shards = {path.name for pattern in _SHARDS for path in folder.glob(pattern)}
    for index in indices:
        with suppress(ValueError):
            shards.update(read_index(source, index).values())
    return (whole | indices | shards) & present


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder to fill, whose files then appear in `folder`."""
    # A folder that exists is never replaced: it may be a mount point, or a working directory.
    home = folder if folder.exists() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=home) as scratch:
        new = Path(scratch, "new")  # Unlike the scratch folder, it has the usual permissions.
        new.mkdir()
        yield new
        for path in [*new.iterdir(), new]:
            _flush(path)
        if folder.exists():
            check_target(folder, overwrite)  # Something may have been put there meanwhile.
            _move_in(folder, new)
        else:
            new.rename(folder)
    _flush(home)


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


def _move_in(folder: Path, new: Path) -> None:
    """The config leaves first and arrives last, so that no mixture of two checkpoints can load."""
    arriving = sorted((path.name for path in new.iterdir()), key=lambda name: name == CONFIG)
    replaced = {*arriving, *weight_files(folder), *_config.FILES}
    leaving = sorted(replaced, key=lambda name: name != CONFIG)
    old = Path(f"{new.parent}-old")  # Outside the scratch folder, which is removed come what may.
    moves = [(folder / name, old / name) for name in leaving if os.path.lexists(folder / name)]
    moves += [(new / name, folder / name) for name in arriving]
    begun = []
    try:
        old.mkdir()
        for source, target in moves:
            begun.append((source, target))  # First, since Ctrl-C can come right after the rename.
            source.rename(target)
        _flush(folder)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        with suppress(FileNotFoundError):
            old.rmdir()
        raise
    old.rename(new.with_name("old"))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
