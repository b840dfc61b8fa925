"""How each family of byte-level vocabularies cuts text into words, before it merges their bytes.

A GGUF file holds only the family's name, in `tokenizer.ggml.pre`.
"""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces that those before it left.
    takes_whole_words: bool = False  # A word that is a token is then not built up by merges.
    has_start_token: bool = False  # Unless the file says otherwise.


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _like_gpt_4(number: str, letters: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+{after_signs}"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", number, signs, _SPACES])


def _like_gpt_4o(number: str, ending: str = "") -> str:
    """A capital after a small letter starts another word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u3040-\u30ff\u4e00-\u9fa5]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_FAMILIES = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"): Splitting(
        (_like_gpt_4(_THREE_DIGITS),), takes_whole_words=True, has_start_token=True
    ),
    ("tekken", "pixtral"): Splitting(
        (_like_gpt_4o(_DIGIT),), takes_whole_words=True, has_start_token=True
    ),
    ("dbrx", "smaug-bpe"): Splitting((_like_gpt_4(_THREE_DIGITS),)),
    ("qwen2", "deepseek-r1-qwen", "megrez", "kormo"): Splitting((_like_gpt_4(_DIGIT),)),
    ("qwen35",): Splitting((_like_gpt_4(_DIGIT, letters=r"\p{L}\p{M}"),)),
    ("seed-coder",): Splitting((_like_gpt_4(_DIGIT, after_signs=""),)),
    ("gpt-4o", "llama4"): Splitting((_like_gpt_4o(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    ("gpt-2", "phi-2", "olmo", "mpt", "mellum", "trillion"): Splitting((_GPT_2,)),
    ("smollm", "starcoder", "refact", "command-r", "exaone"): Splitting((_DIGIT, _GPT_2)),
    ("deepseek-coder",): Splitting(_DEEPSEEK_CODER),
    ("deepseek-v3",): Splitting(_DEEPSEEK_V3),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names}
