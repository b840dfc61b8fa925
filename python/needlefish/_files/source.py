"""Where a checkpoint's files are: in a folder, or on the Hub."""

import json
import os
from pathlib import Path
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
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


class Folder:
    missing = "the file is missing"  # What errors say of one that cannot be had.

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision

    def place(self, file: str) -> str:
        """How errors name `file`."""
        return str(Path(self.name, file))

    def names(self) -> list[str]:
        return sorted(path.name for path in Path(self.name).iterdir())

    def exists(self, file: str) -> bool:
        return self.local(file) is not None

    def local(self, file: str) -> Path | None:
        """The file, if it is on this machine."""
        path = Path(self.name, file)
        return path if path.is_file() else None

    def fetch(self, file: str) -> Path | None:
        """The file, if there is one."""
        return self.local(file)

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.fetch(file)
        if path is None:
            return None
        try:
            value = json.loads(path.read_bytes())  # From bytes, it takes what Windows writes.
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.place(file)}: must be valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise ValueError(f"{self.place(file)}: must hold a JSON object, got {show(value)}")
        return value


class Repository(Folder):
    """A folder on the Hub, at one commit."""

    def __init__(self, name: str, revision: str | None) -> None:
        config = hub.hf_hub_download(name, CONFIG, revision=revision)
        self._snapshot = Path(config).parent
        self._names: list[str] | None = None
        super().__init__(name, self._snapshot.name)  # The cache names folders by commit.

    def names(self) -> list[str]:
        """The repository's files, or only the cached ones if the Hub cannot be reached."""
        if self._names is None:
            try:
                self._names = sorted(hub.list_repo_files(self.name, revision=self.revision))
            except (OSError, HTTPError) as error:
                self._names = Folder(str(self._snapshot)).names()
                self.missing = f"the Hub cannot be reached ({error}), and the file is not cached"
        return self._names

    def exists(self, file: str) -> bool:
        return super().exists(file) or file in self.names()

    def local(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def fetch(self, file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except EntryNotFoundError:
            return None


def open_source(path_or_hub_id: str | os.PathLike[str], revision: str | None) -> Folder:
    name = os.fspath(path_or_hub_id)
    if Path(name).is_dir():
        if revision is not None:
            raise ValueError(f"a folder has no revisions, got {revision!r} for {name!r}")
        return Folder(name)
    rule = f"the model must be a folder or a Hub name, got {name!r}"
    if not isinstance(path_or_hub_id, str) or Path(name).exists():
        raise ValueError(rule)
    try:
        return Repository(name, revision)
    except HFValidationError as error:
        raise ValueError(rule) from error
    except (OSError, EntryNotFoundError) as error:
        raise ValueError(f"{rule}, whose {CONFIG} could not be fetched: {error}") from error
