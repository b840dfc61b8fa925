"""Builds the tokenizer of a GGUF file from its vocabulary.

Transformers' own conversion gives other tokens than the model was trained on. It loses leading
spaces with SentencePiece, and older releases ignore how the file says that text is split.
"""

import re
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from needlefish._files.errors import show
from needlefish._files.settings import Settings
from needlefish._loading.gguf.metadata import Metadata
from needlefish._loading.gguf.splitting import SPLITTINGS
from needlefish._loading.gguf.vocabulary import Vocabulary

_MODEL, _SPLITTING = "tokenizer.ggml.model", "tokenizer.ggml.pre"
_SCORES, _MERGES = "tokenizer.ggml.scores", "tokenizer.ggml.merges"
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "\u2581"  # SentencePiece writes a space so.
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_MARKER = re.compile(r"<.+>|\[.+\]")  # Some files give these the type of ordinary tokens.
_KEEP_FOLLOWING_SPACE = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other added tokens do not.


def make_tokenizer(metadata: Metadata) -> Any:
    settings, vocabulary = metadata.all, Vocabulary(metadata)
    numbers = vocabulary.numbers
    if not numbers or len(numbers) < len(vocabulary.texts):
        settings.refuse("tokenizer.ggml.tokens", "a list of distinct strings")
    named = {
        role: vocabulary.texts[number]
        for name, role in _ROLES.items()
        if (number := vocabulary.token(name)) is not None and number < len(numbers)
    }
    # A file may pad with an ordinary token, such as "!". A role would cut that out of every text.
    controls = vocabulary.of_types(TokenType.CONTROL, TokenType.UNKNOWN)
    roles = {role: t for role, t in named.items() if t in controls or _MARKER.fullmatch(t)}
    is_sentencepiece = settings.get(_MODEL) == "llama"
    if is_sentencepiece:
        tokenizer, usually_starts = _sentencepiece(settings, numbers, named.get("unk_token")), True
    elif settings.get(_MODEL) == "gpt2":
        tokenizer = _byte_level(settings, numbers)
        usually_starts = SPLITTINGS[settings.get(_SPLITTING)].has_start_token
    else:
        settings.refuse(_MODEL, "llama or gpt2; else take the original model's tokenizer")

    strips = is_sentencepiece and metadata.architecture == "phi3"
    tokenizer.add_tokens(_added_tokens(vocabulary, controls.union(roles.values()), strips))
    starts = settings.flag("tokenizer.ggml.add_bos_token", default=usually_starts)
    ends = settings.flag("tokenizer.ggml.add_eos_token", default=False)
    around = {"bos_token": starts, "eos_token": ends}
    marks = {role: text for role, text in named.items() if around.get(role)}
    tokenizer.post_processor = _marking_sequences(marks, numbers)
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer,
        chat_template=_chat_template(settings),
        model_max_length=metadata.count("context_length"),
        clean_up_tokenization_spaces=False,
        **roles,
    )


def _sentencepiece(settings: Settings, numbers: dict[str, int], unknown: str | None) -> Tokenizer:
    """It keeps joining the neighbours that make the best token, and of equals the leftmost."""
    scores = settings.get(_SCORES) or [0] * len(numbers)
    is_list = isinstance(scores, list) and all(isinstance(each, int | float) for each in scores)
    if not is_list or len(scores) < len(numbers):
        settings.refuse(_SCORES, f"{len(numbers)} numbers")
    # Runs of spaces have equal scores. Longer left parts go first, so a run grows from its start.
    ranked = sorted(
        (-scores[number], -cut, cut - len(text), text[:cut], text[cut:])
        for text, number in numbers.items()
        for cut in range(1, len(text))
        if text[:cut] in numbers and text[cut:] in numbers
    )
    merges = [(left, right) for *_, left, right in ranked]
    tokenizer = Tokenizer(models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True))
    has_prefix = settings.flag("tokenizer.ggml.add_space_prefix", default=True)
    prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(has_prefix)),
        ]
    )
    return tokenizer


def _byte_level(settings: Settings, numbers: dict[str, int]) -> Tokenizer:
    splitting = SPLITTINGS.get(str(settings.get(_SPLITTING)))
    if splitting is None:  # Early files do not say.
        settings.refuse(_SPLITTING, "a known way to split text; else take the original's tokenizer")
    merges = []
    for merge in settings.texts(_MERGES):
        left, _, right = merge.partition(" ")
        if not (left in numbers and right in numbers and left + right in numbers):
            raise ValueError(f"{settings.place}: {_MERGES} must join tokens, got {show(merge)}")
        merges.append((left, right))
    if not merges:
        settings.refuse(_MERGES, "a list of pairs")
    tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=splitting.takes_whole_words))
    if settings.flag("tokenizer.ggml.normalizer.nfc", default=False):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _added_tokens(vocabulary: Vocabulary, controls: set[str], strips: bool) -> list[AddedToken]:
    """The tokens that are found in a text before the rest of it is split."""
    specials = controls | vocabulary.turn_ends()
    added = specials | vocabulary.of_types(TokenType.USER_DEFINED)
    return [
        AddedToken(
            text,
            special=text in specials,
            normalized=False,
            rstrip=strips and text not in _KEEP_FOLLOWING_SPACE,
        )
        for text in sorted(added)
    ]


def _marking_sequences(marks: dict[str, str], numbers: dict[str, int]) -> Any:
    """Puts a start and an end token around each sequence, if `marks` has them."""
    first, second = (
        [piece for piece in ("bos_token", sequence, "eos_token") if piece in (sequence, *marks)]
        for sequence in ("$A", "$B")
    )
    tokens = [{"id": role, "ids": [numbers[t]], "tokens": [t]} for role, t in marks.items()]
    return processors.TemplateProcessing(first, first + second, tokens)


def _chat_template(settings: Settings) -> Any:
    """Some models have further templates by name, such as one for tools."""
    named = {n: settings.get(f"{_TEMPLATE}.{n}") for n in settings.texts(f"{_TEMPLATE}s")}
    default = settings.get(_TEMPLATE)
    return named | ({"default": default} if default else {}) if named else default
