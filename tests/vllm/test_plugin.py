"""Registration, and what is refused."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import needlefish as nf
from checkpoint_files import DOWN, UP, float_model, random_weight
from models import AS_MISTRAL, dense, mixture
from needlefish._vllm._checkpoint import Checkpoint


def test_the_entry_point_only_registers():
    code = """
import sys, torch
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins

methods, modules = list(QUANTIZATION_METHODS), set(sys.modules)
from needlefish._vllm import register
register()
added = {name.partition(".")[0] for name in set(sys.modules) - modules}
assert added - sys.stdlib_module_names == {"needlefish"}, added
assert "needlefish._vllm._checkpoint" not in sys.modules
assert not torch.cuda.is_initialized()
load_general_plugins()
assert QUANTIZATION_METHODS == [*methods, "needlefish"], QUANTIZATION_METHODS
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("awq", "AutoAWQConfig"),
        ("compressed-tensors", "CompressedTensorsConfig"),
        ("fp8-blocks", "Fp8Config"),
    ],
)
def test_only_the_flag_chooses_us(one_rank, name, theirs, tmp_path):
    folder = dense(name).write(tmp_path)
    assert one_rank("chosen_method", folder, quantization=None) == [theirs]
    assert one_rank("chosen_method", folder) == ["NeedlefishConfig"]


def test_a_float_checkpoint_is_refused(one_rank, tmp_path):
    float_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="got a float one"):
        one_rank("load", tmp_path)


def test_tiled_formats_are_refused(one_rank, tmp_path):
    checkpoint = dense("compressed-tensors")
    checkpoint.tensors[f"{UP}.scale_packed"] = checkpoint.tensors.pop(f"{UP}.weight_scale")
    with pytest.raises(ValueError, match=f"{UP}: marlin-24 is not served"):
        one_rank("load", checkpoint.write(tmp_path))
    checkpoint.config["quantization_config"] = {"quant_method": "qqq", "wbits": 4, "group_size": -1}
    with pytest.raises(ValueError, match=r"needlefish serves checkpoints of .*, got qqq"):
        one_rank("load", checkpoint.write(tmp_path))


@pytest.mark.parametrize(("name", "method"), [("bitsandbytes_nf4", "bitsandbytes"), ("mlx", "mlx")])
def test_formats_that_vllm_has_its_own_ways_with_are_refused_by_name(name, method):
    folder = Path(__file__).parents[1] / "python/data/written" / name
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    with pytest.raises(ValueError, match=f"needlefish serves checkpoints of .*, got {method}"):
        Checkpoint(folder, None, settings)


def test_a_variant_that_only_from_pretrained_reads_is_refused_by_name(tmp_path):
    checkpoint = dense("fp8-blocks")
    checkpoint.tensors[f"{UP}.qscale_weight"] = checkpoint.tensors.pop(f"{UP}.weight_scale_inv")
    with pytest.raises(ValueError, match="named 'qscale_weight' is not served"):
        Checkpoint(checkpoint.write(tmp_path), None, checkpoint.settings)


def test_divisors_that_fit_no_layer_are_refused(tmp_path):
    checkpoint = dense("awq")
    checkpoint.tensors["model.layers.0.mlp.act.scales"] = torch.ones(95)
    with pytest.raises(ValueError, match=r"act\.scales: must have a float for each input"):
        Checkpoint(checkpoint.write(tmp_path), None, checkpoint.settings)


def test_other_tensors_do_not_make_a_layer_quantised(tmp_path):
    checkpoint = dense("awq")
    del checkpoint.tensors["lm_head.weight"]
    for name in ("logit_scale", "gate.weight", "gate.e_score_correction_bias", "gate.tid2eid"):
        checkpoint.tensors[name] = torch.ones(4, 64)
    found = Checkpoint(checkpoint.write(tmp_path), None, checkpoint.settings)
    assert found.find("lm_head") is None
    assert found.find("gate").is_float
    assert not found.find(UP).is_float


def drop_scales(checkpoint):
    del checkpoint.tensors[f"{DOWN}.scales"]


def drop_part(checkpoint):
    checkpoint.put_tensors(UP, {})


def shorten_scales(checkpoint):
    checkpoint.tensors[f"{DOWN}.scales"] = checkpoint.tensors[f"{DOWN}.scales"][:2]


def spoil_group_index(checkpoint):
    checkpoint.tensors[f"{DOWN}.g_idx"][5] = 3


def add_stray(checkpoint):
    checkpoint.tensors[f"{DOWN}.weight_scale"] = torch.ones(1)


def add_rows(checkpoint):
    checkpoint.put(UP, "gptq", random_weight("w4a16-g32-zp", 128, 64, True))


def remove_rows(checkpoint):
    checkpoint.put(UP, "gptq", random_weight("w4a16-g32-zp", 64, 64, True))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_scales, f"{DOWN}: must have a matrix named scales"),
        (drop_part, "layers.1.mlp.gate_up_proj: vLLM did not pass all of its tensors"),
        (shorten_scales, rf"{DOWN}.scales: the config makes its shape \[3, 64\], got \[2, 64\]"),
        (spoil_group_index, f"{DOWN}.g_idx: "),
        (add_stray, f"{DOWN}.weight_scale: is no part of this gptq layer"),
        (add_rows, f"{UP}: must have the rows that the config gives .*, got 128"),
        (remove_rows, f"{UP}: must have the rows that the config gives .*, got 64"),
    ],
)
def test_damage_is_named(one_rank, damage, message, tmp_path):
    checkpoint = dense("gptq-act-order")
    damage(checkpoint)
    with pytest.raises(ValueError, match=message):
        one_rank("load", checkpoint.write(tmp_path))


@pytest.mark.parametrize("has_experts", [False, True])
def test_every_rank_refuses_to_cut_a_block_of_fp8(two_ranks, has_experts, tmp_path):
    if has_experts:
        checkpoint = mixture("fp8-blocks", moe_intermediate_size=384)
    else:
        checkpoint = dense("fp8-blocks", intermediate_size=384)
    first, second = two_ranks("refusal", checkpoint.write(tmp_path))
    assert first == second
    assert "down_proj: 2 ranks cannot share K = 384: " in first
    if has_experts:
        assert two_ranks("refusal", tmp_path, enable_expert_parallel=True) == [None, None]


def test_a_gpu_refuses_a_float_part_under_batch_invariance(one_rank, tmp_path):
    checkpoint, invariant = dense("awq"), {"VLLM_BATCH_INVARIANT": "1"}
    checkpoint.make_float(DOWN)  # A whole layer is vLLM's.
    assert one_rank("refusal_on_a_gpu", checkpoint.write(tmp_path), invariant) == [None]
    checkpoint.make_float(UP)
    (error,) = one_rank("refusal_on_a_gpu", checkpoint.write(tmp_path), invariant)
    assert f"{UP}: VLLM_BATCH_INVARIANT on a GPU needs every part of " in error
    assert one_rank("refusal", tmp_path, invariant) == [None]
    assert one_rank("refusal_on_a_gpu", tmp_path) == [None]


def test_dummy_weights_are_refused(one_rank, tmp_path):
    with pytest.raises(ValueError, match="--load-format does not use its layers' loaders"):
        one_rank("load", dense("awq").write(tmp_path), load_format="dummy")


def test_a_layer_that_was_taken_for_float_refuses_scales(one_rank, tmp_path):
    """Its FP8 codes would otherwise be converted to floats, and used unscaled."""
    checkpoint = dense("fp8-static")
    whole = checkpoint.write(tmp_path / "whole")
    checkpoint.put_tensors(DOWN, {})
    one_rank("load", checkpoint.write(tmp_path / "partial"), **AS_MISTRAL)
    with pytest.raises(ValueError, match=f"{DOWN}: is quantised, but needlefish found no layer"):
        one_rank("load_more", whole, f"{DOWN}.weight_scale")


def test_a_reload_must_keep_layouts(one_rank, tmp_path):
    one_rank("load", dense("gptq-act-order").write(tmp_path / "first"))
    other = dense("gptq-act-order")
    other.tensors[f"{DOWN}.scales"] = other.tensors[f"{DOWN}.scales"].float()
    with pytest.raises(ValueError, match=f"{DOWN}: a reload must keep the layouts"):
        one_rank("load_again", other.write(tmp_path / "second"))


def test_a_squared_relu_is_not_applied_twice(one_rank, tmp_path):
    arcee = {"model_type": "arcee", "architectures": ["ArceeForCausalLM"], "hidden_act": "relu2"}
    model = float_model(**arcee)
    nf.quantize_(model, "wfp8afp8-a2of4-relu2")
    nf.save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match="down_proj: is saved as -relu2"):
        one_rank("load", tmp_path)
