"""`quantize_embeddings_`, and saving and loading what it makes."""

import copy
import pickle

import pytest
import safetensors
import torch
import transformers

import needlefish as nf
from decoders import TOLERANCES, decoder, expect_own_logits, prompt
from needlefish._core.packed_weight import as_parameter
from needlefish._models.embeddings import become_packed

pytestmark = [pytest.mark.usefixtures("_one_thread"), pytest.mark.filterwarnings("error:optimize")]

SCHEME = "w8a16-g32"


def weights(model):
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


@torch.no_grad()
def logits(model):
    tokens = torch.arange(64, device=model.device).view(2, 32)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **more).logits.float()


def t5():
    sizes = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 1}
    sizes["vocab_size"] = 64
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("tied", [False, True])
def test_it_computes_with_the_rounded_weights(kind, tied, device):
    model = decoder(kind, device, tie_word_embeddings=tied)
    rounded = copy.deepcopy(model)
    for weight in set(weights(rounded)):
        weight.data.copy_(nf.quantize(weight, "w4a16-g32").dequantize())
    assert nf.quantize_embeddings_(model, "w4a16-g32") is model
    embedding, head = weights(model)
    assert (embedding.scheme, head.scheme, embedding is head) == ("w4a16-g32", "w4a16-g32", tied)
    expected = logits(rounded)
    assert (logits(model) - expected).norm() < TOLERANCES[model.dtype] * expected.norm()
    expect_own_logits(nf.optimize(model), prompt(model))


def test_an_encoder_and_a_decoder_share_one_weight():
    model = t5()
    expected = logits(model)
    nf.quantize_embeddings_(model, SCHEME)
    assert len({id(each) for each in model.parameters() if isinstance(each, nf.PackedWeight)}) == 1
    assert model.encoder.embed_tokens.weight is model.lm_head.weight
    assert (logits(model) - expected).norm() < 0.02 * expected.norm()


def test_a_tie_survives_copying_moving_and_loading(device):
    model = nf.quantize_embeddings_(decoder("gemma3_text", tie_word_embeddings=True), SCHEME)
    loaded = nf.quantize_embeddings_(decoder("gemma3_text", tie_word_embeddings=True), SCHEME)
    loaded.load_state_dict(model.state_dict())
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded]
    expected = logits(model.to(device, torch.bfloat16))
    for other in copies:
        embedding, head = weights(other.to(device, torch.bfloat16))
        assert embedding is head
        assert torch.equal(logits(other), expected)


def test_it_compiles_whole():
    model = nf.quantize_embeddings_(decoder(tie_word_embeddings=True), SCHEME)
    expected = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(model), expected)


def test_a_quantised_head_is_left():
    model = nf.quantize_(decoder(), "w4a16", lambda name, _: name == "lm_head")
    nf.quantize_embeddings_(model, SCHEME)
    assert [each.scheme for each in weights(model)] == [SCHEME, "w4a16"]


def test_a_refusal_changes_nothing():
    model = decoder()
    with pytest.raises(ValueError, match="dense integers, nf4, iq4 or bfp4"):
        nf.quantize_embeddings_(model, "wfp8a16")
    model.model.embed_tokens.max_norm = 1.0
    with pytest.raises(ValueError, match="embed_tokens must be a plain embedding"):
        nf.quantize_embeddings_(model, SCHEME)
    assert not any(isinstance(each, nf.PackedWeight) for each in weights(model))
    with pytest.raises(ValueError, match="before optimize"):
        nf.quantize_embeddings_(nf.optimize(decoder()), SCHEME)
    with pytest.raises(ValueError, match="get_input_embeddings"):
        nf.quantize_embeddings_(torch.nn.Linear(2, 2), SCHEME)


def stored_names(folder):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        return {name.rpartition(".")[0] for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scheme", [SCHEME, "w8a16", "w4a16-g32-zp", "w8a8"])
def test_saving_and_loading(kind, tied, scheme, device, tmp_path):
    model = decoder(kind, device, torch.bfloat16, tie_word_embeddings=tied)
    nf.optimize(nf.quantize_embeddings_(model, scheme))
    for folder in (tmp_path / "first", tmp_path / "second"):
        nf.save_pretrained(model, folder)
        assert ("lm_head" not in stored_names(folder)) == tied
        loaded = nf.optimize(nf.from_pretrained(folder, device))
        embedding, head = weights(loaded)
        assert (embedding is head) == loaded.config.tie_word_embeddings == tied
        assert [w.unpack() for w in weights(loaded)] == [w.unpack() for w in weights(model)]
        assert type(loaded.model.embed_tokens) is type(model.model.embed_tokens)
        assert torch.equal(logits(loaded), logits(model))
        model = loaded


def test_saving_an_encoder_and_a_decoder(tmp_path):
    model = nf.quantize_embeddings_(t5(), SCHEME)
    nf.save_pretrained(model, tmp_path)
    loaded = nf.from_pretrained(tmp_path)
    assert loaded.encoder.embed_tokens.weight is loaded.lm_head.weight
    assert torch.equal(logits(loaded), logits(model))


def test_transformers_says_why_it_cannot_load_one(tmp_path):
    nf.save_pretrained(nf.quantize_embeddings_(decoder(), SCHEME), tmp_path)
    with pytest.raises(ValueError, match="would look for a float embedding"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_only_compressed_tensors_holds_an_embedding(tmp_path):
    model = nf.quantize_embeddings_(decoder(), SCHEME)
    with pytest.raises(ValueError, match="only compressed-tensors holds a quantised embedding"):
        nf.save_pretrained(model, tmp_path, format="gptq")


def test_a_stored_embedding_that_cannot_be_looked_up_is_dequantised(tmp_path):
    model = decoder(tie_word_embeddings=True)
    weight = nf.quantize(model.lm_head.weight, "wfp8a16")
    packed = as_parameter(nf.pack(weight, dtype=torch.float32))
    for layer in (model.model.embed_tokens, model.lm_head):
        become_packed(layer, packed)
    nf.save_pretrained(model, tmp_path)
    with pytest.warns(UserWarning, match="cannot look up rows.*dequantised"):
        embedding, head = weights(nf.from_pretrained(tmp_path))
    assert embedding is head
    assert torch.equal(embedding, weight.dequantize())
