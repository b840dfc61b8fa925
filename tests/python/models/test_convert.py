"""quantize_, on toy models and on a pretrained one."""

import copy
import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
from torch import nn

import needlefish as nf
from needlefish._models.convert import pack_output_head
from needlefish.compat import torchao
from reference import expect

SCHEME = "w4a16-g32-zp"


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, nf.Linear)]


def dequantized_twin(original, quantized):
    """`original`, with the weights that `quantized` has."""
    twin = copy.deepcopy(original)
    for name in converted(quantized):
        layer = twin.get_submodule(name)
        weight = quantized.get_submodule(name).weight.unpack().dequantize()
        layer.weight.data.copy_(weight if isinstance(layer, nn.Linear) else weight.T)
    return twin


@pytest.mark.filterwarnings("error")
def test_converting_nothing_warns():
    model = nn.Sequential(nn.Linear(32, 8))
    with pytest.warns(UserWarning, match="changed nothing.*the filter") as caught:
        nf.quantize_(model, SCHEME, lambda *_: False)
    assert caught[0].filename == __file__
    nf.quantize_(model, SCHEME)
    with pytest.warns(UserWarning, match="changed nothing.*the default filter"):
        nf.quantize_(model, SCHEME)
    with pytest.warns(UserWarning, match="converted nothing"):
        torchao.quantize_(model, torchao.int4_weight_only(32))
    pack_output_head(model)


def test_a_layer_converts_in_place_and_keeps_its_hooks(device, dtype):
    layer = nn.Linear(256, 72, device=device, dtype=dtype).eval()
    q, bias, calls = nf.quantize(layer.weight, "w4a16-g128"), layer.bias, []
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert nf.quantize_(layer, "w4a16-g128") is layer
    assert type(layer) is nf.Linear
    assert (layer.weight.unpack(), layer.weight.dtype, layer.training) == (q, dtype, False)
    assert layer.bias is bias
    x = torch.randn(3, 256, device=device, dtype=dtype)
    expect(x, q, bias).check(layer(x))
    assert calls == [1]


def test_shared_layers_and_weights_stay_shared():
    shared, tied = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
    tied.weight = shared.weight
    model = nf.quantize_(nn.Sequential(shared, tied, shared), SCHEME)
    assert model[0] is model[2]
    assert model[0].weight is model[1].weight
    model.half()
    assert model[0].weight is model[1].weight
    assert model[1].weight.dtype == torch.float16


def language_model():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(40, 32),
            "body": nn.Linear(32, 32),
            "lm_head": nn.Linear(32, 40),
            "tied": nn.Linear(32, 40),
            "declared": nn.Linear(32, 40),
        }
    )
    model.tied.weight = model.embedding.weight
    model.get_output_embeddings = lambda: model.declared
    return model


def test_output_heads_are_left_alone_by_default():
    assert converted(nf.quantize_(language_model(), SCHEME)) == ["body"]


def test_a_filter_replaces_the_default():
    model = language_model()
    embedding = model.embedding.weight.clone()
    nf.quantize_(model, SCHEME, lambda name, layer: layer.out_features == 40 and name != "declared")
    assert converted(model) == ["lm_head", "tied"]
    assert torch.equal(model.embedding.weight, embedding)
    nf.quantize_(model, "w4a16")
    assert (model.body.weight.scheme, model.tied.weight.scheme) == ("w4a16", SCHEME)


def test_layers_that_compute_something_else_are_left_with_a_warning():
    class Initialised(nn.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    model = nn.Sequential(Initialised(32, 32, bias=False), Doubled(32, 32), normed)
    with pytest.warns(UserWarning, match="left these layers alone.*'1', '2'$"):
        nf.quantize_(model, SCHEME)
    assert converted(model) == ["0"]


def test_a_failure_names_the_layer_and_changes_nothing():
    model = nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 32)))
    model[1][0].weight.data[3, 4] = torch.inf
    with pytest.raises(ValueError, match=r"layer '1\.0'.*finite.*row 3, column 4"):
        nf.quantize_(model, SCHEME)
    assert converted(model) == []


@torch.no_grad()
def test_pytorchs_transformer_which_reads_its_childrens_weights():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    original = nn.TransformerEncoder(layer, 1).eval()
    model = nf.quantize_(copy.deepcopy(original), SCHEME)
    assert converted(model) == ["layers.0.linear1", "layers.0.linear2"]
    x = torch.randn(2, 5, 32)
    torch.testing.assert_close(model(x), dequantized_twin(original, model)(x))


@torch.no_grad()
def test_gpt2_whose_layers_are_conv1d():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=1, n_embd=32, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    original = GPT2LMHeadModel(config).eval()
    model = nf.quantize_(copy.deepcopy(original), SCHEME)
    names = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert converted(model) == [f"transformer.h.0.{name}" for name in names]
    twin, tokens = dequantized_twin(original, model), torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
    assert torch.equal(model.generate(tokens, **options), twin.generate(tokens, **options))


@torch.no_grad()
def test_a_pretrained_model_agrees_with_its_dequantized_twin(device):
    from transformers import AutoModel, AutoTokenizer

    source = os.environ.get("NEEDLEFISH_TEST_MODEL", "sentence-transformers/all-MiniLM-L6-v2")
    if huggingface_hub.is_offline_mode() and not Path(source).is_dir():
        pytest.skip("needs the Hugging Face Hub, or a folder in NEEDLEFISH_TEST_MODEL")
    original = AutoModel.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    sentences = ["Needlefish hunt just under the surface.", "Four bits are enough for a weight."]
    inputs = AutoTokenizer.from_pretrained(source)(sentences, padding=True, return_tensors="pt")
    model = nf.quantize_(copy.deepcopy(original), "w4a16-g128")
    assert len(converted(model)) == sum(isinstance(m, nn.Linear) for m in original.modules())
    twin = dequantized_twin(original, model)
    truth = copy.deepcopy(twin).double()(**inputs).last_hidden_state

    def check_layer(layer, arguments, y):
        expect(arguments[0], layer.weight.unpack(), layer.bias).check(y, repr(layer))

    for name in converted(model):
        model.get_submodule(name).register_forward_hook(check_layer)

    def error(candidate):
        candidate.to(device, torch.float32 if device == "cpu" else torch.bfloat16)
        hidden = candidate(**inputs.to(device)).last_hidden_state
        return (hidden.cpu().double() - truth).norm() / truth.norm()

    # Both round at the same places, so neither should stray much further than the other.
    assert error(model) <= 2 * error(twin) < 0.1
