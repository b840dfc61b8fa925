"""A config's expressions match as plain regular expressions do, in time linear in the layers."""

import random
import re
from unittest.mock import patch

import pytest
import regex

from needlefish._files.patterns import Patterns

PIECES = ["1", "2", "12", "a", r"\.", ".", ".*", r"\d", r"\d+", "[^.]+", "$", "(1|a)", "(?:2)"]
PIECES += ["1?", "2*", "1{2}", "[12]", "|", "(1|2)?", "(?!1)", r"\x31"]


def test_the_first_match_is_that_of_trying_each_in_turn():
    chance = random.Random(0)
    for _ in range(300):
        texts = ["".join(chance.choices(PIECES, k=chance.randint(2, 6))) for _ in range(6)]
        patterns = Patterns(texts, "config")
        for _ in range(20):
            path = "".join(chance.choices("112a..", k=chance.randint(1, 7)))
            matches = (position for position, text in enumerate(texts) if re.match(text, path))
            assert patterns.first_match(path) == next(matches, None), (texts, path)


@pytest.mark.parametrize(
    "template", [r"layers\.{}\.experts\.[^.]+\.up$", r".*layers\.{}\..*", "^layers.{}.(q|experts)"]
)
def test_each_path_is_tried_on_a_few_of_the_rules(template):
    compile_pattern, tried = regex.compile, []

    class Counted:
        def __init__(self, pattern, **options):
            self.pattern, self._compiled = pattern, compile_pattern(pattern, **options)

        def match(self, path, **options):
            tried.append(path)
            return self._compiled.match(path, **options)

    layers = range(600)
    with patch("regex.compile", Counted):
        patterns = Patterns(map(template.format, layers), "config")
    assert [patterns.first_match(f"layers.{i}.experts.7.up") for i in layers] == list(layers)
    assert len(layers) <= len(tried) <= 7 * len(layers)  # The parts of 3 digits, and the 7.
