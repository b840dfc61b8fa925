"""GPTQModel's `dynamic` rules, which give some layers other settings, in any of its methods."""

from collections.abc import Callable
from typing import Generic, TypeVar

from needlefish._files.patterns import Patterns
from needlefish._files.settings import Settings
from needlefish._formats.common.stored import StoredLayer

Rule = TypeVar("Rule")


class DynamicRules(Generic[Rule]):
    """`parse` reads the settings of the whole checkpoint, and then those under each rule."""

    def __init__(self, settings: Settings, parse: Callable[[Settings], Rule]) -> None:
        self._base = parse(settings)
        # The first rule to match wins. Transformers sorts them in config.json, but not elsewhere.
        dynamic = settings.section("dynamic") and settings.last_section("dynamic")
        dynamic = dynamic or Settings({}, settings.place)
        self._rules = {  # By position. The others leave their layers float.
            position: parse(settings.overridden_by(dynamic.section(key)))
            for position, key in enumerate(dynamic.values)
            if not key.startswith("-:")
        }
        patterns = [key[2:] if key.startswith(("-:", "+:")) else key for key in dynamic.values]
        self._patterns = Patterns(patterns, settings.place)

    @property
    def all(self) -> list[Rule]:
        return [self._base, *self._rules.values()]

    def rule_for(self, layer: StoredLayer) -> Rule:
        position = self._patterns.first_match(layer.path, layer.module_path)
        if position is None:
            return self._base
        if position not in self._rules:
            raise ValueError(f"{layer}: is quantised, though a dynamic rule leaves it out")
        return self._rules[position]
