"""Tiny models of Transformers' architectures: loaded, run, fused, saved and loaded again.

A sample always runs. `make sweep-models` runs all that can be shrunk.
"""

import pytest
import torch

import needlefish as nf
from needlefish._models.float_layers import is_called_linear
from tiny_models import ARCHITECTURES, run, tiny_model

pytestmark = [pytest.mark.usefixtures("_one_thread"), pytest.mark.filterwarnings("ignore")]

SCHEME = "wfp8a16"
SAMPLE = ["deepseek_v3", "falcon", "gpt2", "gpt_oss", "mamba", "rwkv", "t5", "wavlm"]
SAMPLE += ["deepseek_v4", "kimi_k25", "llama4_text", "nemotron_h", "nomic_bert"]


def assert_same(found, expected):
    """The weights are the same, so only float32's rounding differs."""
    assert (found - expected).norm() <= 1e-3 * expected.norm()


def float32_keys(model):
    return {key for key, each in model.named_parameters() if each.dtype == torch.float32}


@pytest.mark.parametrize(
    "kind",
    [
        *SAMPLE,
        *(pytest.param(k, marks=pytest.mark.sweep) for k in ARCHITECTURES if k not in SAMPLE),
    ],
)
def test_an_architecture_keeps_its_results(kind, tmp_path):
    floats, saved = tmp_path / "floats", tmp_path / "saved"
    try:
        reference = tiny_model(kind, floats)
    except LookupError as reason:
        if kind in SAMPLE:
            raise
        pytest.skip(f"{kind}: {reason}")
    expected = run(reference)
    assert_same(run(nf.from_pretrained(floats)), expected)
    if not any(map(is_called_linear, reference.modules())):
        return

    model = nf.from_pretrained(floats, scheme=SCHEME)
    assert type(model) is type(reference)
    assert any(isinstance(each, nf.PackedWeight) for each in model.parameters())
    assert_same(run(model), expected)
    assert_same(run(nf.fuse(model)), expected)
    assert_same(run(nf.quantize_(reference, SCHEME)), expected)

    try:
        nf.save_pretrained(model, saved)
    except ValueError as error:
        if "fuse or split layers" in str(error) and kind not in SAMPLE:
            pytest.xfail(str(error))
        raise
    assert_same(run(nf.from_pretrained(saved)), expected)

    half = type(reference).from_pretrained(floats, dtype=torch.float16)
    assert float32_keys(nf.from_pretrained(saved, dtype=torch.float16)) == float32_keys(half)
