"""Tokenizers of GGUF files. They are to give the tokens that `llama-tokenize` gives."""

import pytest
import transformers
from tokenizers import pre_tokenizers

import needlefish as nf
from gguf_files import WRITTEN, GgufFile, Type

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
TEXT = "we'LL cutCamel 12345 e\u0301!\n\n  x"


def write(path, tokens, base="llama", **settings):
    """`tokens` gives the type of each. The model gets an embedding that is large enough."""
    file = GgufFile.read(base)
    file.metadata = {k: v for k, v in file.metadata.items() if not k.startswith("tokenizer.")}
    settings = {"tokens": list(tokens), "token_type": list(tokens.values())} | settings
    for key, value in settings.items():
        if value is not None:
            file.metadata[f"tokenizer.{'' if key.startswith('chat') else 'ggml.'}{key}"] = value
    rows = file.values("token_embd.weight")[:1].expand(len(tokens), -1).contiguous().numpy()
    file.tensors["token_embd.weight"] = file.tensors["output.weight"] = (rows, Type.F32)
    return file.write(path / "model.gguf")


def sentencepiece(path, **settings):
    scores = {"ab": -2.0, "bc": -1.0, "▁a": -3.0, "▁ab": -4.0, "▁▁": -1e9, "▁▁▁": -1e9}
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|end|>": NORMAL}
    tokens |= {"<b>": USER_DEFINED} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    tokens |= dict.fromkeys([*"▁abc", *scores], NORMAL)
    usual = {"model": "llama", "scores": [scores.get(token, 0.0) for token in tokens]}
    return write(path, tokens, **usual | settings)


def byte_level(path, **settings):
    tokens = {"<start>": CONTROL, "<end>": CONTROL, "<a b>": USER_DEFINED}
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens |= dict.fromkeys([*letters, "ab", "bc", "Ġa", "abc"], NORMAL)
    usual = {"model": "gpt2", "pre": "qwen2", "merges": ["b c", "a b", "Ġ a"]}
    return write(path, tokens, **usual | {"bos_token_id": 0, "eos_token_id": 1} | settings)


def split(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer(text)["input_ids"]))


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("", "<s>"),
        ("ab abc", "<s> ▁ab ▁a bc"),
        (" ab", "<s> ▁ ▁ab"),
        ("c     c", "<s> ▁ c ▁▁▁ ▁▁ c"),
        ("\né", "<s> ▁ <0x0A> <0xC3> <0xA9>"),
    ],
)
def test_sentencepiece_joins_by_score_and_keeps_every_space(text, tokens, tmp_path):
    tokenizer = nf.gguf_tokenizer(sentencepiece(tmp_path))
    assert split(tokenizer, text) == tokens
    assert tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, "<s> ▁a <|end|> ▁ ▁a <b> ▁ c"),
        ({"add_space_prefix": False}, "<s> a <|end|> ▁a <b> c"),
        ({"add_bos_token": False, "add_eos_token": True}, "▁a <|end|> ▁ ▁a <b> ▁ c </s>"),
        ({"base": "phi3"}, "<s> ▁a <|end|> ▁a <b> ▁ c"),
    ],
)
def test_added_tokens_are_found_first(settings, tokens, tmp_path):
    tokenizer = nf.gguf_tokenizer(sentencepiece(tmp_path, **settings))
    assert split(tokenizer, "a<|end|> a<b>c") == tokens
    assert tokenizer.decode([1, 3, 4, 2], skip_special_tokens=True) == "<b>"


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("qwen2", "a bc Ġ ab <a b> <end>"), ("llama-bpe", "<start> abc Ġ ab <a b> <end>")],
)
def test_bytes_are_merged_in_the_files_order(family, tokens, tmp_path):
    tokenizer, text = nf.gguf_tokenizer(byte_level(tmp_path, pre=family)), "abc ab<a b><end>"
    assert split(tokenizer, text) == tokens
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == "abc ab<a b>"


def test_an_ordinary_token_that_pads_stays_ordinary(tmp_path):
    padding = nf.gguf_tokenizer(byte_level(tmp_path)).convert_tokens_to_ids("b")
    tokenizer = nf.gguf_tokenizer(byte_level(tmp_path, padding_token_id=padding))
    assert split(tokenizer, "ab") == "ab"
    assert tokenizer.decode([padding], skip_special_tokens=True) == "b"


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama-bpe", "we|'LL| cutCamel| |123|45| e|\u0301!\n\n| | x"),
        ("qwen2", "we|'LL| cutCamel| |1|2|3|4|5| e|\u0301!\n\n| | x"),
        ("qwen35", "we|'LL| cutCamel| |1|2|3|4|5| e\u0301|!\n\n| | x"),
        ("seed-coder", "we|'LL| cutCamel| |1|2|3|4|5| e|\u0301!|\n\n| | x"),
        ("tekken", "we|'LL| cut|Camel| |1|2|3|4|5| e\u0301|!\n\n| | x"),
        ("gpt-4o", "we'LL| cut|Camel| |123|45| e\u0301|!\n\n| | x"),
        ("gpt-2", "we|'|LL| cutCamel| 12345| e|\u0301!|\n\n | x"),
        ("smollm", "we|'|LL| cutCamel| |1|2|3|4|5| e|\u0301!|\n\n | x"),
        ("deepseek-v3", "we|'LL| cutCamel| |123|45| e\u0301|!\n\n| | x"),
        ("deepseek-coder", "we|'|LL| cutCamel| |1|2|3|4|5| e|\u0301|!|\n|\n| | x"),
    ],
)
def test_each_family_cuts_text_into_its_own_words(family, words, tmp_path):
    tokenizer = nf.gguf_tokenizer(byte_level(tmp_path, pre=family)).backend_tokenizer
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str(TEXT)
    assert "|".join(TEXT[start:stop] for _, (start, stop) in pieces) == words


def test_it_has_the_chat_templates_and_is_saved_whole(tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}<|end|>"
    others = {"chat_templates": ["tool_use"], "chat_template.tool_use": "c"}
    tokenizer = nf.gguf_tokenizer(sentencepiece(tmp_path, chat_template=template, **others))
    tokenizer.save_pretrained(tmp_path / "saved")
    transformers.LlamaConfig().save_pretrained(tmp_path / "saved")
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")):
        chat = each.apply_chat_template([{"role": "user", "content": " ab"}], return_dict=False)
        assert each.convert_ids_to_tokens(chat) == ["<s>", "▁", "▁ab", "<|end|>"]
        assert (split(each, " ab"), each.chat_template["tool_use"]) == ("<s> ▁ ▁ab", "c")


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (byte_level, {"pre": None}, "pre must be a known way to split text.* got None"),
        (byte_level, {"pre": "other"}, "pre must be a known way to split text.* got 'other'"),
        (byte_level, {"merges": ["a c"]}, "merges must join tokens, got 'a c'"),
        (byte_level, {"merges": None}, "merges must be a list of pairs"),
        (byte_level, {"model": "t5"}, "model must be llama or gpt2"),
        (sentencepiece, {"scores": [1.0]}, "scores must be 271 numbers"),
    ],
)
def test_a_vocabulary_that_cannot_be_followed_is_refused(make, settings, message, tmp_path):
    with pytest.raises(ValueError, match=rf"model\.gguf: tokenizer\.ggml\.{message}"):
        nf.gguf_tokenizer(make(tmp_path, **settings))


def test_it_takes_a_folder_only_with_a_files_name():
    assert nf.gguf_tokenizer(WRITTEN, "llama.gguf")("a b")["input_ids"] == [1, 30, 3, 5]
    with pytest.raises(ValueError, match="needs a GGUF file's path, or gguf_file"):
        nf.gguf_tokenizer(WRITTEN)
