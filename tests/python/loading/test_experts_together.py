"""A stack's experts are decoded as one tall weight when they can be, to the same bytes."""

import pytest
import torch

import needlefish as nf
from expert_files import Mixture
from needlefish._loading.planned import PlannedWeight

CASES = {
    "gptq": lambda: Mixture.integers("mixtral", "gptq", "w4a16-g32"),
    "awq": lambda: Mixture.integers("qwen3_moe", "awq", "w4a16-g32-zp"),
    "words": lambda: Mixture.integers("qwen3_moe", "compressed-tensors", "w8a16-g32-zp"),
    "fused and interleaved": lambda: Mixture.mxfp4("gpt_oss"),
    "fused in halves": lambda: Mixture.mxfp4("qwen3_moe"),
}


def packed_bytes(model):
    weights = model.named_parameters()
    return {key: (w._layout, w._bytes.tolist()) for key, w in weights if w.dim() == 3}


@pytest.mark.parametrize("case", CASES)
def test_together_and_one_by_one_give_the_same_bytes(case, device, tmp_path, monkeypatch):
    folder = CASES[case]().write(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(PlannedWeight, "read_tall", lambda *_: None)
        expected = packed_bytes(nf.from_pretrained(folder, device))

    def read_only_linear_layers(weight, read, original=PlannedWeight.read):
        assert weight.form is None
        return original(weight, read)

    monkeypatch.setattr(PlannedWeight, "read", read_only_linear_layers)
    assert len(expected) == 4
    assert packed_bytes(nf.from_pretrained(folder, device)) == expected


def test_a_damaged_expert_is_named(tmp_path):
    mixture = CASES["awq"]()
    name = "model.layers.1.mlp.experts.2.up_proj.scales"
    mixture.tensors[name][1, 5] = torch.inf
    with pytest.raises(
        ValueError, match=f"{name}: scales must be finite, got inf at row 5, column 1"
    ):
        nf.from_pretrained(mixture.write(tmp_path))
