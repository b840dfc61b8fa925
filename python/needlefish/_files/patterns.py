"""Matches layers' paths with a config's regular expressions, of which there may be one a layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations

import regex

from needlefish._files.errors import show

_MATCH_SECONDS = 2
_NUMBERS_IN_KEY = 2  # A layer's and an expert's.
_NUMBER = re.compile(r"[0-9]+")
_CHOICE = re.compile(r"\((\?:)?[\w|]+\)")  # Such as (q|k|v).
# Characters, wildcards and anchors. A path that matches them must contain each of their numbers.
_PLAIN = re.compile(r"(\w|\\[.-]|(\.|\\d|\[\^\.\])[*+]?|[$^-])*")


class Patterns:
    """A path is tried only on the expressions whose numbers it contains."""

    def __init__(self, patterns: Iterable[str], place: str) -> None:
        self._place = place
        self._compiled: list[regex.Pattern[str]] = []
        self._by_numbers: dict[frozenset[str], list[int]] = defaultdict(list)
        for position, pattern in enumerate(patterns):
            with self._blamed(pattern):
                self._compiled.append(regex.compile(pattern, cache_pattern=False))
            self._by_numbers[_required_numbers(pattern)].append(position)

    def first_match(self, *paths: str) -> int | None:
        """The position of the first expression that matches at the start of one of `paths`."""
        candidates = sorted(
            (position, path)
            for path in set(paths)
            for numbers in _possible_numbers(path)
            for position in self._by_numbers.get(numbers, ())
        )
        for position, path in candidates:
            with self._blamed(self._compiled[position].pattern):
                if self._compiled[position].match(path, timeout=_MATCH_SECONDS):
                    return position
        return None

    @contextmanager
    def _blamed(self, pattern: str) -> Iterator[None]:
        try:
            yield
        except (regex.error, TimeoutError, RecursionError) as error:
            raise ValueError(
                f"{self._place}: {show(pattern)} must be a usable regular expression: {error}"
            ) from error


def _required_numbers(pattern: str) -> frozenset[str]:
    plain = _CHOICE.sub(".", pattern)
    return frozenset(_NUMBER.findall(plain)[:_NUMBERS_IN_KEY] if _PLAIN.fullmatch(plain) else ())


def _possible_numbers(path: str) -> Iterator[frozenset[str]]:
    """Every key of an expression that could match. The number in `layers.1` also matches 12."""
    parts = {
        number[start:end]
        for number in _NUMBER.findall(path)
        for start, end in combinations(range(len(number) + 1), 2)
    }
    for count in range(_NUMBERS_IN_KEY + 1):
        yield from map(frozenset, combinations(parts, count))
