"""gpt-oss's MXFP4 experts and their biases, against Transformers' float model."""

import pytest
import torch

from expert_files import HIDDEN, Mixture

MLP = "model.layers.0.mlp"


def gpt_oss():
    mixture = Mixture.mxfp4()
    mixture.config["architectures"] = ["GptOssForCausalLM"]
    return mixture


def check(ranks, mixture):
    x = torch.randn(9, HIDDEN)
    expected = mixture.reference.get_submodule(MLP)(x[None])[0][0]
    for y in ranks("forward", MLP, x):
        torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)


def test_a_block_matches_and_reloads(ranks, tmp_path):
    """Two ranks get 64 and 32 of the 96 inner columns."""
    first, other = gpt_oss(), gpt_oss()
    methods, *_ = ranks("load", first.write(tmp_path / "first"))
    assert methods[f"{MLP}.experts.routed_experts"] == "NeedlefishGptOssMethod"
    check(ranks, first)
    ranks("load_again", other.write(tmp_path / "other"))
    check(ranks, other)


def test_expert_parallelism(two_ranks, tmp_path):
    mixture = gpt_oss()
    two_ranks("load", mixture.write(tmp_path), enable_expert_parallel=True)
    check(two_ranks, mixture)


def test_a_missing_bias_is_refused(one_rank, tmp_path):
    mixture = gpt_oss()
    del mixture.tensors[f"{MLP}.experts.down_proj_bias"]
    with pytest.raises(ValueError, match="did not pass all of its tensors"):
        one_rank("load", mixture.write(tmp_path))


def test_another_model_in_this_format_is_refused(one_rank, tmp_path):
    mixture = Mixture.mxfp4("qwen3_moe")
    mixture.config["architectures"] = ["Qwen3MoeForCausalLM"]
    assert "served only for gpt-oss" in one_rank("refusal", mixture.write(tmp_path))[0]
