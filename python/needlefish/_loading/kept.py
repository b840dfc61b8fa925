"""What a checkpoint holds beside its model, which a loaded model keeps until it is saved."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import nn

from needlefish._files.companions import read_companions
from needlefish._files.config import find_settings
from needlefish._files.header import Header, Read
from needlefish._files.source import CONFIG, Folder

_ATTRIBUTE = "_kept"


@dataclass
class Unused:
    """The stored tensors that the model does not load."""

    headers: dict[str, Header] = field(default_factory=dict)  # By name.
    unapplied: list[str] = field(default_factory=list)  # The names of those that lie in a layer.

    def add(self, *headers: Header, is_unapplied: bool = False) -> None:
        self.headers |= {header.name: header for header in headers}
        if is_unapplied:
            self.unapplied += [header.name for header in headers]


class Kept(TypedDict):
    """What a model keeps for saving. It is pickled with the model, so it is a plain dict."""

    tensors: dict[str, torch.Tensor]  # On the CPU, by their stored names.
    stored_types: dict[str, str]  # Each tensor's type, as its header names it.
    unapplied: list[str]
    settings: dict[str, Any]  # All of the checkpoint's quantisation settings.
    files: dict[str, bytes]  # The processor's, and those of sentence-transformers.


def keep(model: nn.Module, unused: Unused, source: Folder, read: Read) -> None:
    """Reads everything now, since the files may be gone or replaced by the time of saving."""
    settings = find_settings(source, source.read_json(CONFIG) or {})
    vars(model)[_ATTRIBUTE] = Kept(
        tensors={name: header.load(read) for name, header in unused.headers.items()},
        stored_types={name: header.dtype for name, header in unused.headers.items()},
        unapplied=unused.unapplied,
        settings=settings.merged() if settings else {},
        files=read_companions(source),
    )


def kept_by(model: nn.Module) -> Kept:
    """What the model keeps, which is nothing if `from_pretrained` did not load it."""
    nothing = Kept(tensors={}, stored_types={}, unapplied=[], settings={}, files={})
    kept: Kept = vars(model).get(_ATTRIBUTE, nothing)
    return kept
