"""A GGUF file's tokens, and those among them that have a role."""

from needlefish._loading.gguf.metadata import Metadata

# A file names one end token. llama.cpp also stops at these, with which chat models end a turn.
_TURN_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>"),
}
_TOOL_TURN_ENDS = {"<|return|>", "<|call|>"}  # With these, "<|end|>" only ends a part of a turn.
_SENTENCEPIECE_TOKENS = {"unknown": 0, "bos": 1, "eos": 2}  # Old files do not state them.


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        stored = metadata.all.texts("tokenizer.ggml.tokens")
        self.texts = [text or f"[EMPTY_{number}]" for number, text in enumerate(stored)]
        self.numbers = {text: number for number, text in enumerate(self.texts)}

    def token(self, role: str) -> int | None:
        """The number of a token such as "bos", if the embedding has it."""
        settings = self._metadata.all
        number = settings.get(f"tokenizer.ggml.{role}_token_id")
        if number is None and settings.get("tokenizer.ggml.model") == "llama":
            number = _SENTENCEPIECE_TOKENS.get(role)
        count = self._metadata.tensor("token_embd.weight").shape[0]
        return number if type(number) is int and 0 <= number < count else None

    def of_types(self, *wanted: int) -> set[str]:
        types = self._metadata.all.get("tokenizer.ggml.token_type")
        pairs = zip(self.texts, types if isinstance(types, list) else (), strict=False)
        return {text for text, kind in pairs if kind in wanted}

    def turn_ends(self) -> set[str]:
        """They are known by their text, since some converters gave them the wrong type."""
        has_tools = self.numbers.keys() >= _TOOL_TURN_ENDS
        return self.numbers.keys() & (_TOOL_TURN_ENDS if has_tools else _TURN_ENDS)

    def ends(self) -> list[int]:
        """The tokens at which generation stops."""
        named = [self.token(role) for role in ("eos", "eot", "eom")]
        spelled = [self.numbers[text] for text in sorted(self.turn_ends())]
        return [end for end in dict.fromkeys(named + spelled) if end is not None]
