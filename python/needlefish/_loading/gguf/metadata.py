"""Checked access to what a GGUF file says of its model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from needlefish._files.gguf_tensors import GgufHeader
from needlefish._files.settings import Settings

# These settings change no result, or repeat what the tensors' shapes say.
_IMMATERIAL = ("vocab_size", "rope.scaling.finetuned", "attention.value_length")
# llama.cpp applies these. Unless an architecture reads one, it must have a value that does nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.alpha": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "nextn_predict_layers": (0,),
}
_DESCRIPTIVE = ("GGUF.", "general.", "quantize.", "split.", "tokenizer.")


class Metadata:
    """The keys of the getters follow the architecture's name, as "block_count" follows "llama"."""

    def __init__(
        self, values: Mapping[str, Any], place: str, tensors: Sequence[GgufHeader]
    ) -> None:
        self.all = Settings(values, place)
        self.all.word("general.type", allowed=("model",), default=None)
        for key in values:
            if "hadamard" in key:
                self.all.refuse(key, "absent, since run-time rotations are not applied")
        self.architecture = str(self.all.get("general.architecture"))
        self.tensors = {header.name: header for header in tensors}  # By GGUF's names.
        self._read = {self.key(key) for key in _IMMATERIAL}

    def key(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def get(self, key: str) -> Any:
        self._read.add(self.key(key))
        return self.all.get(self.key(key))

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or value < least:
            self.all.refuse(self.key(key), f"one integer of at least {least}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = default if self.get(key) is None else self.get(key)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            self.all.refuse(self.key(key), "a positive number")
        return float(value)

    def expect(self, key: str, value: object) -> None:
        """Refuses the file if it gives this setting another value."""
        if self.get(key) not in (None, value):
            self.all.refuse(self.key(key), repr(value))

    def tensor(self, name: str) -> GgufHeader:
        if name not in self.tensors:
            raise ValueError(f"{self.all.place}: {name}: is missing")
        return self.tensors[name]

    def take_factors(self, name: str, count: int) -> list[float]:
        """Removes a vector that is a setting, and no weight of the model."""
        header = self.tensor(name)
        if (header.dtype, header.shape) != ("F32", (count,)):
            raise ValueError(
                f"{header}: must be {count} of F32, got {list(header.shape)} of {header.dtype}"
            )
        factors: list[float] = self.tensors.pop(name).read().tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise ValueError(f"{header}: must be positive and finite")
        return factors

    def refuse_unapplied(self) -> None:
        """Comes after the config has taken all that it can apply."""
        for key, values in _NEUTRAL_VALUES.items():
            if self.key(key) not in self._read and self.get(key) not in (None, *values):
                self.all.refuse(self.key(key), f"{values[-1]}, since it cannot be applied")

    def unread(self) -> list[str]:
        """The settings that nothing has asked for, and that are not known to matter."""
        return [k for k in self.all.values if not (k in self._read or k.startswith(_DESCRIPTIVE))]
