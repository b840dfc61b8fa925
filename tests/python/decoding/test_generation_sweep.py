"""Each causal architecture, once optimised, gives its own logits: replayed, or with a warning."""

import warnings

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import needlefish as nf
from decoders import expect_own_logits, generate, programs, prompt
from needlefish._decoding import steps
from tiny_models import tiny_model


@pytest.mark.sweep
@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_generate(kind, tmp_path, monkeypatch):
    try:
        model = tiny_model(kind, tmp_path).to(torch.float32)
        model.generation_config.eos_token_id = None
        inputs = prompt(model, 6, batch=2)
        generate(model, inputs, 2)
    except Exception as error:  # A tiny config may fail anywhere in the model's code.
        pytest.skip(f"Transformers generates with no tiny one: {error!r:.100}")
    monkeypatch.setattr(steps, "_LEAST_GROWTH", 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nf.optimize(nf.quantize_(model, "wfp8a16"))
        expect_own_logits(model, inputs, 5, do_sample=False)
    reasons = [str(each.message) for each in caught if "optimize:" in str(each.message)]
    print(kind, *reasons or ["is replayed"])
    assert reasons or programs(model)
