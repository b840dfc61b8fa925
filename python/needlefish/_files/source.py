"""Where a checkpoint's files are: in a folder, or on the Hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import (  # type: ignore[attr-defined]
    EntryNotFoundError,
    HFValidationError,
    HTTPError,
)

from needlefish._files.errors import show

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"


class Folder:
    missing = "the file is missing"  # What errors say of one that cannot be had.

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision

    @property
    def location(self) -> dict[str, Any]:
        """The arguments with which Transformers finds the same files under `name`."""
        return {}

    def place(self, file: str) -> str:
        """How errors name `file`."""
        return str(Path(self.name, file))

    def names(self, folder: str = "") -> list[str]:
        """The files that lie directly in the checkpoint, or in one of its folders."""
        return sorted(path.name for path in Path(self.name, folder).glob("*") if path.is_file())

    def exists(self, file: str) -> bool:
        return self.local(file) is not None

    def local(self, file: str) -> Path | None:
        """The file, if it is on this machine."""
        path = Path(self.name, file)
        return path if path.is_file() else None

    def fetch(self, file: str) -> Path | None:
        """The file, if there is one."""
        return self.local(file)

    def parse_json(self, file: str, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())  # From bytes, it takes what Windows writes.
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.place(file)}: must be valid JSON: {error}") from error

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.fetch(file)
        if path is None:
            return None
        value = self.parse_json(file, path)
        if not isinstance(value, dict):
            raise ValueError(f"{self.place(file)}: must hold a JSON object, got {show(value)}")
        return value


class Repository(Folder):
    """A folder on the Hub, at one commit."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        subfolder: str,
        marker: str,
        options: Mapping[str, Any],
    ) -> None:
        """It downloads the file `marker`, which the folder must have."""
        self._subfolder, self._options = PurePosixPath(subfolder), options
        found = hub.hf_hub_download(name, self._path(marker), revision=revision, **options)
        self._snapshot = Path(found).parents[len(PurePosixPath(marker).parts) - 1]
        self._names: list[str] | None = None
        # The cache names folders by commit.
        super().__init__(name, self._snapshot.parts[-1 - len(self._subfolder.parts)])

    @property
    def location(self) -> dict[str, Any]:
        subfolder = "/".join(self._subfolder.parts)
        return {"revision": self.revision, "subfolder": subfolder, **self._options}

    def place(self, file: str) -> str:
        return super().place(self._path(file))

    def names(self, folder: str = "") -> list[str]:
        """The repository's files, or only the cached ones if the Hub cannot be reached."""
        if self._names is None:
            self._names = self._list()
        paths = map(PurePosixPath, self._names)
        return sorted(path.name for path in paths if path.parent == self._subfolder / folder)

    def exists(self, file: str) -> bool:
        path = PurePosixPath(file)
        return super().exists(file) or path.name in self.names(str(path.parent))

    def local(self, file: str) -> Path | None:
        cache = self._options.get("cache_dir")
        path = hub.try_to_load_from_cache(self.name, self._path(file), cache, self.revision)
        return Path(path) if isinstance(path, str) else None

    def fetch(self, file: str) -> Path | None:
        options = {"revision": self.revision, **self._options}
        try:
            return Path(hub.hf_hub_download(self.name, self._path(file), **options))
        except EntryNotFoundError:
            return None

    def remote_tensors(self, file: str) -> dict[str, Any]:
        """What the header of a safetensors file says of each tensor. No data is downloaded."""
        return hub.parse_safetensors_file_metadata(
            self.name, self._path(file), revision=self.revision, token=self._options.get("token")
        ).tensors

    def _path(self, file: str) -> str:
        return str(self._subfolder / file)

    def _list(self) -> list[str]:
        cause = "local_files_only is set"
        if not self._options.get("local_files_only"):
            try:
                token = self._options.get("token")
                return hub.list_repo_files(self.name, revision=self.revision, token=token)
            except (OSError, HTTPError) as error:
                cause = f"the Hub cannot be reached ({error})"
        self.missing = f"{cause}, and the file is not cached"
        cached = (path for path in self._snapshot.rglob("*") if path.is_file())
        return [self._path(path.relative_to(self._snapshot).as_posix()) for path in cached]


def open_source(
    path_or_hub_id: str | os.PathLike[str],
    revision: str | None,
    subfolder: str = "",
    marker: str = CONFIG,
    **options: Any,
) -> Folder:
    """`options` are those of `hf_hub_download`, which a folder does not need.

    A repository must have the file `marker`.
    """
    name = os.fspath(path_or_hub_id)
    if Path(name).is_dir():
        if revision is not None:
            raise ValueError(f"a folder has no revisions, got {revision!r} for {name!r}")
        return Folder(str(Path(name, subfolder)) if subfolder else name)
    rule = f"the model must be a folder or a Hub name, got {name!r}"
    if not isinstance(path_or_hub_id, str) or Path(name).exists():
        raise ValueError(rule)
    try:
        return Repository(name, revision, subfolder, marker, options)
    except HFValidationError as error:
        raise ValueError(rule) from error
    except (OSError, EntryNotFoundError) as error:
        raise ValueError(f"{rule}, whose {marker} could not be fetched: {error}") from error


def plain_name(file: object, place: str) -> str:
    """Checks a path that a checkpoint's own file gives."""
    if not isinstance(file, str) or file.startswith("/") or ".." in PurePosixPath(file).parts:
        raise ValueError(f"{place}: must name files within the checkpoint, got {show(file)}")
    return file
