"""The files that a model needs beside its config, its weights and its tokenizer."""

from pathlib import PurePosixPath

from needlefish._files.errors import show
from needlefish._files.source import Folder, plain_name

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_SPELLINGS = "normalizer.json"  # Whisper's tokenizer reads it, but does not save it.
# sentence-transformers lists its steps here. Each after the first, such as pooling, has a folder.
SENTENCE_STEPS = "modules.json"
SENTENCE_FILES = (SENTENCE_STEPS, "config_sentence_transformers.json", "sentence_bert_config.json")


def read_companions(source: Folder) -> dict[str, bytes]:
    """The content of each that the checkpoint has, by its path there."""
    names = [*PROCESSOR_FILES, _SPELLINGS, *_sentence_files(source)]
    return {name: path.read_bytes() for name in names if (path := source.fetch(name))}


def _sentence_files(source: Folder) -> list[str]:
    if (path := source.fetch(SENTENCE_STEPS)) is None:
        return []
    steps, place = source.parse_json(SENTENCE_STEPS, path), source.place(SENTENCE_STEPS)
    if not (isinstance(steps, list) and all(isinstance(step, dict) for step in steps)):
        raise ValueError(f"{place}: must be a list of objects, got {show(steps)}")
    folders = [PurePosixPath(plain_name(step.get("path", ""), place)) for step in steps]
    inner = (
        folder / name for folder in folders if folder.parts for name in source.names(str(folder))
    )
    return [*SENTENCE_FILES, *map(str, inner)]
