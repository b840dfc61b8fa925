"""Folders that `needlefish quantize` writes, as the tools around Transformers then use them."""

import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import needlefish as nf
from checkpoint_files import quantized_layers
from needlefish.cli import main
from tiny_models import make_lossless

pytestmark = pytest.mark.usefixtures("_one_thread")

LOSSLESS = "wfp8a16"  # For the weights that `make_lossless` gives.
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
WORDS = ["<unk>", "<image>", *(f"w{number}" for number in range(30))]


def quantize(source, *options):
    out = source.with_name("out")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["quantize", str(source), str(out), "--scheme", LOSSLESS, *options])
    return str(out)


def as_stored():
    return {"quantization_config": nf.QuantizationConfig()}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<unk>", extra_special_tokens={"image_token": "<image>"}
    )


def test_a_speech_model_runs_in_a_pipeline(tmp_path):
    source, end = tmp_path / "float", len(WORDS) - 1
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{side}coder_{name}": size for side in ("en", "de") for name, size in sides.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], end),
        vocab_size=len(WORDS),
        d_model=32,
        decoder_start_token_id=2,
        begin_suppress_tokens=None,
        suppress_tokens=[end],
        max_target_positions=32,
    )
    make_lossless(transformers.WhisperForConditionalGeneration(config)).save_pretrained(source)
    transformers.WhisperFeatureExtractor().save_pretrained(source)
    vocabulary = {word: i for i, word in enumerate([*WORDS[:end], "<|endoftext|>"])}
    transformers.WhisperTokenizer(vocabulary, []).save_pretrained(source)

    task, sound = "automatic-speech-recognition", np.sin(np.arange(8000, dtype=np.float32))
    ours = transformers.pipeline(task, quantize(source), model_kwargs=as_stored(), device="cpu")
    theirs = transformers.pipeline(task, str(source), device="cpu")
    assert len(quantized_layers(ours.model)) == 16
    options = {"max_new_tokens": 6, "num_beams": 1}
    assert ours(sound, **options) == theirs(sound, **options) != {"text": ""}


def test_a_multimodal_model_runs_in_a_pipeline_with_a_float_tower(tmp_path):
    from PIL import Image

    source = tmp_path / "float"
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8),
        text_config=transformers.LlamaConfig(**SIZES, vocab_size=len(WORDS), eos_token_id=None),
        image_token_index=1,
        vision_feature_layer=-1,
    )
    make_lossless(transformers.LlavaForConditionalGeneration(config)).save_pretrained(source)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}"
    transformers.LlavaProcessor(images, tokenizer(), 8, chat_template=template).save_pretrained(
        source
    )

    content = [{"type": "image", "image": Image.new("RGB", (20, 20), "red")}]
    chat = [{"role": "user", "content": [*content, {"type": "text", "text": "w1 w2"}]}]
    task, options = "image-text-to-text", {"max_new_tokens": 6, "return_full_text": False}
    out = quantize(source, "--ignore", "o_proj", "--layer-scheme", "mlp.down_proj=wfp8a16-g32")
    ours = transformers.pipeline(task, out, model_kwargs=as_stored(), device="cpu")
    theirs = transformers.pipeline(task, str(source), device="cpu")
    found, expected = (each(text=chat, **options)[0]["generated_text"] for each in (ours, theirs))
    assert found == expected != ""
    layers = quantized_layers(ours.model)
    assert all("language_model" in path and "o_proj" not in path for path in layers)
    assert sorted(weight.scheme for weight in layers.values()) == [*[LOSSLESS] * 5, "wfp8a16-g32"]

    quantize(source, "--overwrite", "--quantize-towers")
    assert len(quantized_layers(nf.from_pretrained(out))) == 7 + 6 + 2


def test_a_sentence_transformer_encodes_and_saves(tmp_path):
    pytest.importorskip("compressed_tensors")
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    config = transformers.BertConfig(**SIZES, vocab_size=len(WORDS))
    make_lossless(transformers.BertModel(config)).save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")
    steps = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(32, "max")]
    steps += [modules.Dense(32, 8), modules.Normalize()]
    original = library.SentenceTransformer(modules=steps, prompts={"query": "w9 "}, device="cpu")
    original.save(str(tmp_path / "float"), create_model_card=False)

    def check(folder):
        model = library.SentenceTransformer(str(folder), model_kwargs=as_stored(), device="cpu")
        assert len(quantized_layers(model)) == 7
        found, expected = (each.encode_query(["w1 w2", "w3"]) for each in (model, original))
        torch.testing.assert_close(found, expected)
        without_us = library.SentenceTransformer(str(folder), device="cpu")
        torch.testing.assert_close(without_us.encode_query(["w1 w2", "w3"]), expected)
        return model

    check(quantize(tmp_path / "float")).save(str(tmp_path / "again"), create_model_card=False)
    check(tmp_path / "again")


def test_a_cross_encoder_ranks_with_or_without_us(tmp_path):
    pytest.importorskip("compressed_tensors")
    load, source = pytest.importorskip("sentence_transformers").CrossEncoder, tmp_path / "float"
    config = transformers.BertConfig(**SIZES, vocab_size=len(WORDS), num_labels=1)
    make_lossless(transformers.BertForSequenceClassification(config)).save_pretrained(source)
    tokenizer().save_pretrained(source)
    out, pairs = quantize(source), [("w1 w2", "w3"), ("w4", "w5")]
    expected = load(str(source), device="cpu").predict(pairs)
    for options in (as_stored(), {}):
        found = load(out, model_kwargs=options, device="cpu").predict(pairs)
        torch.testing.assert_close(found, expected)


def test_a_pipeline_of_diffusers_is_told_from_its_models(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(ValueError, match="give one of its subfolders"):
        nf.from_pretrained(tmp_path)


@pytest.mark.parametrize("steps", [[{"path": "../other"}], {"path": ""}])
def test_steps_must_lie_within_the_checkpoint(steps, tmp_path):
    transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=8)).save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    with pytest.raises(ValueError, match=r"modules\.json: must"):
        nf.from_pretrained(tmp_path)
