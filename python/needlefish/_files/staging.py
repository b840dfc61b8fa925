"""Writes a checkpoint so that it appears whole or not at all."""

import errno
import fcntl
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors.torch import save_file

from needlefish._files.companions import PROCESSOR_FILES, SENTENCE_FILES
from needlefish._files.config import SETTINGS_FILES, find_settings
from needlefish._files.source import CONFIG, GENERATION_CONFIG, Folder
from needlefish._files.tensors import DIFFUSERS_STEM, INDEX_SUFFIX, WEIGHTS, read_index

_SCRATCH_PREFIX = ".needlefish-"
_RANDOM_NAME = "[a-z0-9_]" * 8  # The tempfile module makes such names.
# A scratch folder holds the new files, a list of them once they start to move, and a lock.
_NEW = "new"
_ARRIVING = "arriving.json"
_LOCK = "lock"
_CONFIG_FILES = (*SETTINGS_FILES, "quantization_config.json", GENERATION_CONFIG)
# A tokenizer may be read from these, and be saved without them.
VOCABULARY_FILES = (
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tiktoken.model"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates"),
)
# The names that Transformers, AutoGPTQ and diffusers give to weights, as patterns.
_WEIGHTS = (
    WEIGHTS,
    "pytorch_model.bin",
    "gptq_model-*bit-*g.safetensors",
    f"{DIFFUSERS_STEM}.safetensors",
)
_SHARDS = (
    "model-*-of-*.safetensors",
    "pytorch_model-*-of-*.bin",
    f"{DIFFUSERS_STEM}-*-of-*.safetensors",
)


def is_empty(folder: Path) -> bool:
    """Whether it holds nothing but scratch folders, which a process that died may have left."""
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


def check_is_folder(folder: Path) -> None:
    """The rule of a model's own `save_pretrained`, which writes into any folder."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"save_pretrained: the folder must not be a file, got {folder}")


def weight_files(folder: Path) -> set[str]:
    """The checkpoint's own, with their indices. An adapter beside them is not."""
    source = Folder(str(folder))
    present = {path.name for path in folder.iterdir() if not path.is_dir()}
    whole = {path.name for pattern in _WEIGHTS for path in folder.glob(pattern)} | {*_WEIGHTS}
    with suppress(ValueError):  # A damaged checkpoint can be replaced too.
        if settings := find_settings(source, source.read_json(CONFIG) or {}):
            whole.add(f"{settings.get('model_file_base_name') or 'model'}.safetensors")
    indices = {name + INDEX_SUFFIX for name in whole} & present
    shards = {path.name for pattern in _SHARDS for path in folder.glob(pattern)}
    for index in indices:
        with suppress(ValueError):
            shards.update(read_index(source, index).values())
    return (whole | indices | shards) & present


def recover(folder: Path) -> None:
    """Undoes and removes what saves to `folder` left when they were killed."""
    folder = folder.resolve()
    for home, prefix in ((folder, _SCRATCH_PREFIX), (folder.parent, _prefix_beside(folder))):
        for scratch in home.glob(prefix + _RANDOM_NAME) if home.is_dir() else ():
            if not _is_own(scratch):
                continue
            with suppress(BlockingIOError), _locked(scratch):  # Its save may still be running.
                if not (folder / CONFIG).exists():
                    _move_back(folder, scratch)
                was_finished = not (scratch / _NEW / CONFIG).exists()
                if was_finished or not any(_old_files(scratch).glob("*")):
                    _remove(scratch)


def restore_if_torn(folder: Path) -> None:
    """Lets a folder load again that a killed save left without its config."""
    pattern = f"{_SCRATCH_PREFIX}{_RANDOM_NAME}-old"
    with suppress(OSError):
        if not (folder / CONFIG).exists() and any(folder.glob(pattern)):
            recover(folder)
    if os.access(folder, os.R_OK) and not (folder / CONFIG).exists():
        for old in folder.glob(pattern):
            raise ValueError(
                f"{folder / CONFIG}: the file is missing, since a save is running or was killed. "
                f"The old files are in {old}. Loading or saving as their owner moves them back"
            )


@contextmanager
def staged(folder: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    """Yields an empty folder to fill, whose files then appear in `folder` if `check` allows."""
    # A folder that exists is never replaced: it may be a mount point, or a working directory.
    home = folder if folder.exists() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    prefix = _SCRATCH_PREFIX if home == folder else _prefix_beside(folder)
    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=home))
    with _locked(scratch):
        try:
            new = scratch / _NEW  # Unlike the scratch folder, it has the usual permissions.
            new.mkdir()
            yield new
            for path in [*new.rglob("*"), new]:
                _flush(path)
            if folder.exists():
                check(folder)  # Something may have been put there meanwhile.
                _move_in(folder, scratch)
            else:
                new.rename(folder)
        except BaseException:
            _move_back(folder, scratch)  # If this fails, the old files stay for `recover`.
            _remove(scratch)
            raise
        _remove(scratch)
    _flush(home)


def write_shards(
    folder: Path, groups: Iterable[dict[str, torch.Tensor]], max_shard_bytes: int, stem: str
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
    files = [f"{stem}-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    for number, file in enumerate(files if count > 1 else [f"{stem}.safetensors"]):
        (folder / f"{number}.part").rename(folder / file)
        shutil.copymode(folder / CONFIG, folder / file)  # The library makes them private.
    if count > 1:
        weight_map = {name: file for file, held in zip(files, names, strict=True) for name in held}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors{INDEX_SUFFIX}").write_text(
            json.dumps(index, indent=2) + "\n"
        )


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


def _prefix_beside(folder: Path) -> str:
    """Tells this folder's scratch folders from those of its neighbours."""
    return f"{_SCRATCH_PREFIX}{zlib.crc32(os.fsencode(folder.name)):08x}-"


def _old_files(scratch: Path) -> Path:
    return Path(f"{scratch}-old")


def _is_own(scratch: Path) -> bool:
    """Whether a save made it, and we may change it. A download may hold such links."""
    parts = (scratch, _old_files(scratch), scratch / _NEW, scratch / _LOCK)
    is_plain = scratch.is_dir() and not any(path.is_symlink() for path in parts)
    return is_plain and os.access(scratch, os.W_OK)


@contextmanager
def _locked(scratch: Path) -> Iterator[None]:
    """Raises `BlockingIOError` if a save holds the lock, which ends with its process."""
    with (scratch / _LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # It has no locks.
                raise
        yield


def _move_in(folder: Path, scratch: Path) -> None:
    """The config leaves first and arrives last, so that no mixture of two checkpoints can load."""
    new, old = scratch / _NEW, _old_files(scratch)
    arriving = sorted((path.name for path in new.iterdir()), key=lambda name: name == CONFIG)
    replaced = {*arriving, *weight_files(folder), *_CONFIG_FILES}
    # Each set is replaced whole, or not at all.
    for files in (_TOKENIZER_FILES, PROCESSOR_FILES, SENTENCE_FILES):
        if replaced & {*files}:
            replaced.update(files)
    old.mkdir()
    for name in sorted(replaced, key=lambda name: name != CONFIG):
        if os.path.lexists(folder / name):
            (folder / name).rename(old / name)
    (scratch / _ARRIVING).write_text(json.dumps(arriving))
    _flush(scratch / _ARRIVING)
    for name in arriving:
        (new / name).rename(folder / name)
    _flush(folder)


def _move_back(folder: Path, scratch: Path) -> None:
    """Undoes as much of `_move_in` as was done. It can itself be stopped and run again."""
    new, old, journal = scratch / _NEW, _old_files(scratch), scratch / _ARRIVING
    with suppress(FileNotFoundError, json.JSONDecodeError):  # Then nothing has arrived.
        arriving = json.loads(journal.read_text())
        for path in sorted(folder.iterdir(), key=lambda path: path.name != CONFIG):
            if path.name in arriving and not os.path.lexists(new / path.name):
                path.rename(new / path.name)
    journal.unlink(missing_ok=True)
    for path in sorted(old.glob("*"), key=lambda path: path.name == CONFIG):
        path.rename(folder / path.name)


def _remove(scratch: Path) -> None:
    with suppress(FileNotFoundError):
        _old_files(scratch).rename(scratch / "old")  # No part of it may be left to move back.
    shutil.rmtree(scratch, ignore_errors=True)  # A network file system keeps the open lock.


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
