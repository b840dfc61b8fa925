"""`needlefish warm`. The C++ tests check each weight's list of kernels against its launches."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import expert_files
import needlefish as nf
from checkpoint_files import DOWN, UP, Checkpoint, float_model, random_weight, vectors
from command_line import run
from decoders import programs
from expert_files import Mixture
from needlefish._core.library import ops
from needlefish._core.slicing import concatenate, interleave
from needlefish.cli import _models, _warm
from reference import group_size

ARCH = ("--arch", "sm_86")
GENERATE = """
import sys, torch, needlefish as nf
model = nf.from_pretrained(sys.argv[1], "cuda", scheme=sys.argv[2])
for _ in ("apart", "fused"):
    for shape in [(1, 1), (1, 20), (7, 40), (64, 50)]:
        model.generate(torch.ones(shape, dtype=torch.int64, device="cuda"), max_new_tokens=2)
    nf.fuse(model)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEEDLEFISH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def listed(monkeypatch):
    """Runs the command as far as its list of kernels, with no way to load a weight."""

    def listed(folder, *options):
        kernels = set()
        with monkeypatch.context() as patch:
            patch.setattr(_warm, "_compile", lambda found, _: kernels.update(found) or 0)
            patch.setattr(_models, "from_pretrained", None)
            run("warm", folder, *ARCH, *options)
        return kernels

    return listed


def needed(model, dtype, fast_accum=False):
    """By the layers that a model really has."""
    calls = []
    for layer in model.modules():
        if isinstance(layer, nf.Linear):
            calls.append((layer.weight, getattr(layer, "activation", None), False))
        elif isinstance(layer, nf.Experts):
            calls += [(layer.gate_up[0], layer.activation, True), (layer.down[0], None, True)]
    kernels = set()
    for packed, activation, is_experts in calls:
        kernels |= kernels_of(packed.unpack(), dtype, activation, is_experts, fast_accum)
    assert kernels
    return kernels


def kernels_of(q, dtype=torch.bfloat16, activation=None, is_experts=False, fast_accum=False):
    n, k = q.shape
    if q.group_index is not None:  # The operator counts groups from K: give it the least for G.
        k = max(k, (q.scales.shape[1] - 1) * group_size(q.scheme, k) + 1)
    weight = (q.scheme, n, k, q.scales.dtype, q.group_index is not None)
    settings = (dtype, activation, fast_accum, 0, ARCH[1], is_experts)
    return set(zip(*ops._possible_kernels(*weight, *settings), strict=True))


def test_it_compiles_each_kernel_once(tmp_path, cache):
    float_model(dtype="bfloat16").save_pretrained(tmp_path / "model")
    arguments = ("warm", tmp_path / "model", "--scheme", "w4a16", *ARCH)
    first = run(*arguments).out
    count = len(entries := list(cache.iterdir()))
    assert all(b"\x7fELF" in entry.read_bytes() for entry in entries)
    assert f"{count} kernels for bfloat16 on sm_86 are in {cache}. Compiling the {count} " in first
    entries[0].write_bytes(b"damaged")
    assert "Compiling the 1 that" in run(*arguments).out


@pytest.mark.parametrize("scheme", [None, "w4a8-g32", "nvfp4", "wfp8afp8"])
def test_a_float_model_is_warmed_fused_and_not(tmp_path, listed, scheme):
    # Only the fused layers have rows of y that start at multiples of 16 bytes.
    sizes = {"hidden_size": 68, "head_dim": 34, "intermediate_size": 100}
    float_model(dtype="float16", **sizes).save_pretrained(tmp_path)
    model = nf.from_pretrained(tmp_path, scheme=scheme or "w4a16-g32-zp")
    apart = needed(model, torch.float16) | needed(model, torch.bfloat16)
    fused = needed(nf.fuse(model), torch.float16) | needed(model, torch.bfloat16)
    assert fused - apart
    assert listed(tmp_path, *(("--scheme", scheme) if scheme else ())) >= apart | fused


def test_options_choose_the_kernels(tmp_path, listed):
    float_model().save_pretrained(tmp_path)
    model = nf.from_pretrained(tmp_path, scheme="wfp8afp8")
    kernels = listed(tmp_path, "--scheme", "wfp8afp8", "--dtype", "float16", "--fast-accum")
    apart = needed(model, torch.float16, fast_accum=True)
    assert kernels == apart | needed(nf.fuse(model), torch.float16, fast_accum=True)


@pytest.mark.filterwarnings("ignore:.*the config says")
@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_it_covers_what_only_the_values_settle(tmp_path, listed, format):
    is_gptq = format == "gptq"
    checkpoint = Checkpoint.make(format, "w4a16-g32" if is_gptq else "w4a16-g32-zp", is_gptq)
    checkpoint.put(UP, format, random_weight("w4a16-g32-zp" if is_gptq else "w4a16-g32", 96, 64))
    if is_gptq:
        uneven = torch.tensor([0] * 16 + [1] * 16 + [2] * 64, dtype=torch.int32)
        checkpoint.put(DOWN, format, replace(checkpoint.weights[DOWN], group_index=uneven))
    model = nf.from_pretrained(checkpoint.write(tmp_path))
    assert len({m.weight.scheme for m in model.modules() if isinstance(m, nf.Linear)}) == 2
    assert listed(tmp_path, "--dtype", "float16") >= needed(model, torch.float16)


@pytest.mark.parametrize("kind", ["gptq", "mxfp4", "float"])
def test_it_covers_experts(tmp_path, listed, kind):
    scheme = "w4a8-g32" if kind == "float" else None
    if kind == "float":
        expert_files.float_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    elif kind == "gptq":
        Mixture.integers("mixtral", kind, "w4a16-g32", True, num_hidden_layers=1).write(tmp_path)
    else:
        Mixture.mxfp4().write(tmp_path)
    model = nf.from_pretrained(tmp_path, dtype=torch.bfloat16, scheme=scheme)
    assert expert_files.experts_of(model)
    kernels = listed(tmp_path, "--dtype", "bfloat16", *(("--scheme", scheme) if scheme else ()))
    assert kernels >= needed(model, torch.bfloat16)


def shares(size, ranks):
    return [slice(size // ranks * rank, size // ranks * (rank + 1)) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("scheme", "inner", "ranks"),
    [
        ("w4a16-g128", 768, 4),
        ("w4a16-g128", 768, 8),  # Some shares lie in one group, and some in two.
        ("w4a16-g128-2of4", 768, 8),
        ("w4a8-g32", 200, 8),  # Odd outputs.
        ("wfp8afp8", 200, 4),
    ],
)
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_it_covers_the_shards_of_each_rank(tmp_path, listed, model_type, scheme, inner, ranks):
    sizes = {"num_hidden_layers": 1, "intermediate_size": inner}
    expert_files.float_model(model_type, **sizes).save_pretrained(tmp_path)
    mlp = nf.from_pretrained(tmp_path, dtype=torch.bfloat16, scheme=scheme).model.layers[0].mlp
    if is_experts := model_type == "mixtral":
        gate_up, down = (stack[0].unpack() for stack in (mlp.experts.gate_up, mlp.experts.down))
        calls = [(gate_up, "swiglu")]
    else:
        gate, up, down = (m.weight.unpack() for m in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        calls = [(up, None), (interleave(gate, up), "swiglu"), (concatenate([gate, up]), None)]
    shards = [(q[rows], gating) for q, gating in calls for rows in shares(q.shape[0], ranks)]
    shards += [(down[:, columns], None) for columns in shares(inner, ranks)]
    kernels = set().union(*(kernels_of(q, torch.bfloat16, a, is_experts) for q, a in shards))
    options = (tmp_path, "--scheme", scheme, "--dtype", "bfloat16")
    assert kernels - listed(*options)
    assert kernels <= listed(*options, "--tensor-parallel", ranks)


def test_it_passes_over_cuts_that_cannot_be_made(tmp_path, listed):
    float_model(intermediate_size=384).save_pretrained(tmp_path)
    options = (tmp_path, "--scheme", "wfp8afp8-b128x128-ag128")
    for ranks in (2, 7):
        assert listed(*options, "--tensor-parallel", ranks) >= listed(*options)


@pytest.mark.parametrize("scheme", ["wfp8afp8-t-as", "w8a8-as-azp"])
def test_it_covers_latent_attention_as_vllm_runs_it(tmp_path, listed, scheme):
    latent = {"model_type": "deepseek_v3", "num_key_value_heads": 2, "q_lora_rank": 64}
    model = float_model(num_hidden_layers=1, **latent)
    nf.quantize_(model, "w8a8")
    static = {"input_scale": 0.1} | ({"input_zero_point": 3} if "-azp" in scheme else {})
    for each in model.modules():
        if isinstance(each, nf.Linear):
            weight = nf.quantize(each.weight.unpack().dequantize(), scheme, **static)
            each.weight = torch.nn.Parameter(nf.pack(weight), False)
    nf.save_pretrained(model, tmp_path)
    model = nf.from_pretrained(tmp_path, dtype=torch.bfloat16)
    layer = model.model.layers[0].self_attn.kv_b_proj
    dynamic = {"scheme": scheme.replace("-as", ""), **dict.fromkeys(static)}
    kernels = kernels_of(replace(layer.weight.unpack(), **dynamic))
    assert kernels - needed(model, torch.bfloat16)
    assert kernels <= listed(tmp_path, "--dtype", "bfloat16")


def test_it_covers_the_golden_checkpoints(listed):
    folders = [path.parent for path in vectors().glob("checkpoints/*/config.json")]
    assert folders
    for folder in folders:
        model = nf.from_pretrained(folder, dtype=torch.bfloat16)
        kernels = needed(model, torch.bfloat16) | needed(nf.fuse(model), torch.bfloat16)
        assert listed(folder) >= kernels, folder.name


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("llama", "w4a16-g32-zp"), ("llama", "w4a8-g32"), ("qwen3_moe", "w4a16-g32")],
)
def test_generating_compiles_nothing_afterwards(tmp_path, cache, model_type, scheme):
    make = float_model if model_type == "llama" else partial(expert_files.float_model, model_type)
    make(dtype="bfloat16").save_pretrained(folder := tmp_path / "model")
    run("warm", folder, "--scheme", scheme)
    entries = set(cache.iterdir())
    # In a process of its own, since this one keeps the kernels that other tests loaded.
    subprocess.run([sys.executable, "-c", GENERATE, folder, scheme], check=True)
    assert set(cache.iterdir()) == entries


def test_it_refuses_what_it_cannot_warm(tmp_path, cache):
    float_model().save_pretrained(folder := tmp_path / "model")
    for options, message in [
        (("--device", "cpu"), "only a GPU's kernels"),
        (("--device", "cuda", *ARCH), "--device or --arch"),
        (("--device", "cuda:99"), "With --arch, no GPU is needed"),
        (("--arch", "sm_75"), "--arch: must be sm_80"),
        (("--arch", ""), "--arch: must be sm_80"),
        (("--dtype", "float32", *ARCH), "dtype must be one of"),
        (("--scheme", "w7a16", *ARCH), "w7a16"),
    ]:
        assert message in run("warm", folder, *options, status=1).err
    cache.write_text("A file, where the folder should be")
    assert "cannot be written" in run("warm", folder, *ARCH, "--jobs", 1, status=1).err


def test_optimize_adds_the_kernels_of_a_replayed_step(tmp_path, listed):
    float_model(dtype="bfloat16").save_pretrained(tmp_path)
    model = nf.optimize(nf.from_pretrained(tmp_path, scheme="w4a16-g32-zp"))
    model.generate(torch.tensor([[1]]), min_new_tokens=2, max_new_tokens=2)
    (program,) = programs(model)
    replayed = set()
    for node in program.module.graph.nodes:
        if "_linear_fused" in node.name and "w4a16" in node.args[2]:
            _, _, layout, n, _, activation, _, norm_weight, _, residual = node.args
            weight = (
                "w4a16-g32-zp",
                n,
                int(re.search(r":k(\d+)", layout)[1]),
                torch.bfloat16,
                False,
            )
            settings = (torch.bfloat16, activation, False, 0, ARCH[1], False)
            neighbours = (norm_weight is not None, residual is not None)
            replayed |= set(
                zip(*ops._possible_kernels(*weight, *settings, *neighbours), strict=True)
            )
    assert replayed - listed(tmp_path)
    assert replayed <= listed(tmp_path, "--optimize")
