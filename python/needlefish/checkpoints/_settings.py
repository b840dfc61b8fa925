"""Checked access to a JSON object of a config."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn, TypeVar

import regex

from needlefish.checkpoints._errors import show

Default = TypeVar("Default")

_LARGEST_SIZE = 2**24
_MATCH_SECONDS = 2


class Settings:
    """Each getter takes a key's spellings. A null is absent, and unknown keys are ignored."""

    def __init__(self, values: object, place: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{place}: must be a JSON object, got {show(values)}")
        self.values: Mapping[str, Any] = values
        self.place = place

    def get(self, *keys: str) -> Any:
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def refuse(self, keys: str | tuple[str, ...], rule: str) -> NoReturn:
        keys = (keys,) if isinstance(keys, str) else keys
        key = next((key for key in keys if self.get(key) is not None), keys[0])
        raise ValueError(f"{self.place}: {key} must be {rule}, got {show(self.get(key))}")

    def section(self, key: str) -> "Settings | None":
        """None for an empty one too."""
        value = self.get(key)
        return None if value in (None, {}) else Settings(value, f"{self.place}: {key}")

    def flag(self, *keys: str, default: bool) -> bool:
        value = self.get(*keys)
        if value is not None and not isinstance(value, bool):
            self.refuse(keys, "true or false")
        return default if value is None else value

    def bits(self, *keys: str, allowed: Collection[int], default: int | None = None) -> int:
        value = self.get(*keys)
        value = default if value is None else value
        if not isinstance(value, int | float) or value not in allowed:
            self.refuse(keys, _one_of(allowed))
        return int(value)

    def group_size(self, *keys: str) -> int | None:
        """0 for one group a row, which configs write as -1."""
        value = self.get(*keys)
        if value is not None and value != -1 and not _is_size(value):
            self.refuse(keys, f"-1, or from 1 to {_LARGEST_SIZE}")
        return None if value is None else max(int(value), 0)

    def block(self, key: str) -> tuple[int, int] | None:
        value = self.get(key)
        if value is None:
            return None
        if isinstance(value, str) and regex.fullmatch(r"[0-9]{1,8}x[0-9]{1,8}", value):
            value = [int(size) for size in value.split("x")]
        if not (isinstance(value, list) and len(value) == 2 and all(map(_is_size, value))):
            self.refuse(key, f"[rows, columns], each from 1 to {_LARGEST_SIZE}")
        return int(value[0]), int(value[1])

    def word(self, *keys: str, allowed: Collection[str], default: Default) -> str | Default:
        """In lower case."""
        value = self.get(*keys)
        if value is None:
            return default
        if not isinstance(value, str) or value.lower() not in allowed:
            self.refuse(keys, _one_of(allowed))
        return value.lower()

    def texts(self, key: str) -> list[str]:
        value = self.get(key)
        if value is None:
            return []
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            self.refuse(key, "a list of strings")
        return value

    def matches(self, pattern: str, path: str) -> bool:
        """Whether a regular expression from this config matches at the start of `path`."""
        try:
            return regex.match(pattern, path, timeout=_MATCH_SECONDS) is not None
        except (regex.error, TimeoutError) as error:
            raise ValueError(
                f"{self.place}: {show(pattern)} must be a usable regular expression: {error}"
            ) from error


def _is_size(value: object) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and 1 <= value <= _LARGEST_SIZE and value % 1 == 0  # type: ignore[operator]


def _one_of(allowed: Collection[object]) -> str:
    *others, last = map(repr, allowed)
    return f"{', '.join(others)} or {last}" if others else last
