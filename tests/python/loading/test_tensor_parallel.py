"""`tp_plan="auto"`, in two processes over gloo. They start once, and load every case."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import needlefish as nf
from checkpoint_files import Checkpoint
from expert_files import EXPERTS, HIDDEN, INNER, TOKENS, Mixture, float_model, logits
from gguf_files import GgufFile

pytestmark = pytest.mark.usefixtures("_one_thread")

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "dtype": "float32"}
BIASES = {"attention_bias": True, "mlp_bias": True}
BLOCK_FP8 = "wfp8afp8-b128x128-ag128"
IN_A_GROUP = f"2 ranks cannot share K = 384: {BLOCK_FP8} must be cut between groups of 128"
BLOCK = "model.layers.1"


def saved(model_type, **changes):
    return lambda folder: float_model(model_type, **changes).save_pretrained(folder)


def written(make, *arguments, **changes):
    return lambda folder: make(*arguments, **changes).write(folder)


def write_gguf(folder):
    """It has a layer of each type. Its vocabulary grows to that of the other models."""
    file = GgufFile.read("types")
    blocks, kind = file.tensors["token_embd.weight"]
    file.tensors["token_embd.weight"] = (blocks.repeat(2, axis=0), kind)
    folder.mkdir()
    file.write(folder / "model.gguf")


# An intermediate size of 96 splits at 48, which is inside a group of 32 or 64.
LOADED = {
    "act-order": (written(Checkpoint.make, "gptq", "w4a16-g32-zp", True, **HEADS), {}),
    "inside a group": (written(Checkpoint.make, "awq", "w4a16-g32-zp", **HEADS), {}),
    "biases": (saved("llama", **BIASES), {"scheme": "w4a16-g64"}),
    "2:4 and a tied head": (saved("llama", tie_word_embeddings=True), {"scheme": "w4a16-2of4"}),
    "float": (saved("llama", vocab_size=65, **BIASES), {}),
    "gate above up": (saved("glm", pad_token_id=0), {"scheme": "w8a16-g32"}),
    "gathered": (saved("phi3", pad_token_id=0), {"scheme": "nvfp4"}),
    "mixtral": (written(Mixture.integers, "mixtral", "awq", "w4a16-g32-zp"), {}),
    "qwen3_moe": (written(Mixture.integers, "qwen3_moe", "gptq", "w4a16-g32", True), {}),
    "gpt_oss": (written(Mixture.mxfp4), {}),
    "experts quantised on the way": (saved("gpt_oss"), {"scheme": "w4a16-g64-zp"}),
    "gguf": (write_gguf, {"gguf_file": "model.gguf"}),
    "float experts": (saved("mixtral"), {}),
}
REFUSED = {
    "one key head": (saved("llama", num_key_value_heads=1), "num_key_value_heads must be a mul"),
    "odd layer": (saved("llama", intermediate_size=97), "gate_proj: N must be a multiple of the 2"),
    "block FP8": (saved("llama", intermediate_size=384), f"down_proj.weight: {IN_A_GROUP}"),
    "block FP8 experts": (saved("mixtral", intermediate_size=384), IN_A_GROUP),
    "no plan": (saved("gpt2"), "needs a model that has a plan, got GPT2LMHeadModel"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def ranks(root):
    """What each rank found, by case."""
    torch.manual_seed(0)
    for name, (write, _) in (LOADED | REFUSED).items():
        write(root / name)
    options = {name: each for name, (_, each) in LOADED.items()}
    options |= {name: {"scheme": BLOCK_FP8} if "FP8" in name else {} for name in REFUSED}
    (root / "cases.json").write_text(json.dumps(options))

    # As torchrun's agent does, this process keeps the store, so no port has to be guessed.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, Path(__file__).parents[1] / "support/sharded_rank.py", root]
    processes = [subprocess.Popen(command, env=os.environ | shared | {"RANK": r}) for r in "01"]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(root / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", LOADED)
def test_two_ranks_match_one(case, root, ranks):
    model = nf.from_pretrained(root / case, **LOADED[case][1])
    tokens = model.generate(TOKENS[:1], max_new_tokens=3, do_sample=False)
    first, second = (rank[case] for rank in ranks)
    assert first.get("error") is None
    for name in ("logits", "fused logits"):
        torch.testing.assert_close(first[name], logits(model), rtol=1e-4, atol=1e-4)
    assert torch.equal(first["logits"], second["logits"])
    assert torch.equal(first["logits"], first["logits with gradients on"])
    assert torch.equal(first["tokens"], tokens)
    assert "has no gradients" in first["backward"]

    packed = [key for key, each in model.named_parameters() if isinstance(each, nf.PackedWeight)]
    for rank in (first, second):
        assert rank["packed elements"] == sum(math.prod(rank["shapes"][key]) for key in packed)
        assert "got one rank's share of 2" in rank["save"]
        assert re.search(r"must be whole|needlefish\.save_pretrained", rank["own save"])


def test_each_rank_holds_half(ranks):
    for rank in ranks:
        for case in ("act-order", "float"):
            shapes = rank[case]["shapes"]
            assert shapes[f"{BLOCK}.self_attn.q_proj.weight"] == (HIDDEN // 2, HIDDEN)
            assert shapes[f"{BLOCK}.mlp.down_proj.weight"] == (HIDDEN, INNER // 2)
        assert rank["act-order"]["shapes"]["lm_head.weight"] == (32, HIDDEN)
        assert rank["float"]["shapes"]["lm_head.weight"] == (65, HIDDEN)
        for case in ("mixtral", "qwen3_moe", "gpt_oss"):
            shapes = rank[case]["shapes"]
            assert shapes[f"{BLOCK}.mlp.experts.gate_up"] == (EXPERTS, INNER, HIDDEN)
            assert shapes[f"{BLOCK}.mlp.experts.down"] == (EXPERTS, HIDDEN, INNER // 2)
        assert any("float experts stay whole" in each for each in rank["float experts"]["warnings"])


@pytest.mark.parametrize("case", REFUSED)
def test_models_that_do_not_split(case, ranks):
    first, second = (rank[case]["error"] for rank in ranks)
    assert first == second
    assert REFUSED[case][1] in first


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tp_plan": {"lm_head": "colwise"}}, "tp_plan must be 'auto' or None"),
        ({"tp_plan": "auto", "device_map": "auto"}, "tp_plan needs one device a rank"),
        ({"tp_plan": "auto"}, "tp_plan needs torchrun, or .*RANK is not set"),
    ],
)
def test_bad_arguments(options, cause, tmp_path, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match=cause):
        nf.from_pretrained(Checkpoint.make().write(tmp_path), **options)
