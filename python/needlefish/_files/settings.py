"""Checked access to a JSON object of a config."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from needlefish._core.checks import either
from needlefish._files.errors import show

Default = TypeVar("Default")

_LARGEST_SIZE = 2**24


class _Entry(NamedTuple):
    place: str
    key: str
    value: Any


class Settings:
    """Each getter takes a key's spellings. A null is absent, and unknown keys are ignored.

    `copies` are the same settings in other places. They supply what is absent here, and a key that
    is read must have one value in all its spellings and places.
    """

    def __init__(
        self,
        values: object,
        place: str,
        copies: Sequence["Settings"] = (),
        defaults: "Settings | None" = None,
    ) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{place}: must be a JSON object, got {show(values)}")
        self.values: Mapping[str, Any] = values
        self.place = place
        self._copies = copies
        self._defaults = defaults

    def overridden_by(self, other: "Settings | None") -> "Settings":
        return self if other is None else Settings(other.values, other.place, defaults=self)

    def with_section(self, key: str) -> "Settings":
        """Also finds the settings that any copy nests under `key`."""
        holders = [each for each in (self, *self._copies) if each.values.get(key)]
        nested = [Settings(each.values[key], f"{each.place}: {key}") for each in holders]
        return Settings(self.values, self.place, [*self._copies, *nested])

    def merged(self) -> dict[str, Any]:
        """The values here and those that only a copy has. Sections are the last copy's."""
        values: dict[str, Any] = {}
        for each in (self, *self._copies):
            for key, value in each.values.items():
                if values.get(key) is None or (value and isinstance(value, dict)):
                    values[key] = value
        return {key: value for key, value in values.items() if value is not None}

    def get(self, *keys: str) -> Any:
        return self._find(*keys).value

    def refuse(self, keys: str | tuple[str, ...], rule: str) -> NoReturn:
        place, key, value = self._find(keys) if isinstance(keys, str) else self._find(*keys)
        raise ValueError(f"{place}: {key} must be {rule}, got {show(value)}")

    def section(self, key: str) -> "Settings | None":
        """The nested object at `key`, or None if it is absent or empty."""
        place, _, value = self._find(key)
        return None if value in (None, {}) else Settings(value, f"{place}: {key}")

    def last_section(self, key: str) -> "Settings | None":
        """The section in the last copy that has it, whether or not the others agree."""
        holders = [each for each in (self, *self._copies) if each.values.get(key)]
        return Settings(holders[-1].values[key], f"{holders[-1].place}: {key}") if holders else None

    def flag(self, *keys: str, default: bool) -> bool:
        value = self.get(*keys)
        if value is not None and not isinstance(value, bool):
            self.refuse(keys, "true or false")
        return default if value is None else value

    def bits(self, *keys: str, allowed: Collection[int], default: int | None = None) -> int:
        value = self.get(*keys)
        value = default if value is None else value
        if not isinstance(value, int | float) or value not in allowed:
            self.refuse(keys, either(allowed))
        return int(value)

    def group_size(self, *keys: str) -> int | None:
        """The size of a group. It is 0 for one group a row, which configs write as -1."""
        value = self.get(*keys)
        if value is not None and value != -1 and not _is_size(value):
            self.refuse(keys, f"-1, or from 1 to {_LARGEST_SIZE}")
        return None if value is None else max(int(value), 0)

    def block(self, key: str) -> tuple[int, int] | None:
        value = self.get(key)
        if value is None:
            return None
        if isinstance(value, str) and re.fullmatch(r"[0-9]{1,8}x[0-9]{1,8}", value):
            value = [int(size) for size in value.split("x")]
        if not (isinstance(value, list) and len(value) == 2 and all(map(_is_size, value))):
            self.refuse(key, f"[rows, columns], each from 1 to {_LARGEST_SIZE}")
        return int(value[0]), int(value[1])

    def word(self, *keys: str, allowed: Collection[str], default: Default) -> str | Default:
        """The value in lower case, which must be one of `allowed`."""
        value = self.get(*keys)
        if value is None:
            return default
        if not isinstance(value, str) or value.lower() not in allowed:
            self.refuse(keys, either(allowed))
        return value.lower()

    def texts(self, key: str) -> list[str]:
        value = self.get(key)
        if value is None:
            return []
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            self.refuse(key, "a list of strings")
        return value

    def _find(self, *keys: str) -> _Entry:
        entries = [
            _Entry(settings.place, key, settings.values[key])
            for settings in (self, *self._copies)
            for key in keys
            if settings.values.get(key) is not None
        ]
        if not entries and self._defaults:
            return self._defaults._find(*keys)
        first, *others = entries or [_Entry(self.place, keys[0], None)]
        for other in others:
            if _caseless(other.value) != _caseless(first.value):
                raise ValueError(
                    f"{first.place}: {first.key} must agree with {other.place}: {other.key}, "
                    f"got {show(first.value)} and {show(other.value)}"
                )
        return first


def _caseless(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _is_size(value: object) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and 1 <= value <= _LARGEST_SIZE and value % 1 == 0  # type: ignore[operator]
