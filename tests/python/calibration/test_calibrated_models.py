"""`quantize_` with `calibration`, on tiny models."""

import copy

import pytest
import torch
import transformers
from torch import nn

import needlefish as nf
from needlefish._calibration import measuring
from needlefish._calibration.batches import read_batches
from needlefish._calibration.layers import Layer
from needlefish._calibration.progress import Progress
from needlefish._models.float_layers import default_filter, is_conv1d, select_layers

pytestmark = pytest.mark.usefixtures("_one_thread")

SIZES = {
    **{"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "initializer_range": 0.08, "bos_token_id": 0, "eos_token_id": 0},
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
EXTRAS = {
    "gpt2": {},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": GROUPED | {"num_local_experts": 4, "intermediate_size_mlp": 96},
}
TOKENS = torch.randint(1, 64, (12, 48), generator=torch.Generator().manual_seed(0))
BATCHES, HELD_OUT = TOKENS[:8].split(4), TOKENS[8:]


def tiny(kind="llama", **changes):
    """Its norms have outliers, as those of trained models do."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | EXTRAS.get(kind, GROUPED) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight")):
            parameter.data[::16] = 6
        elif name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


@torch.no_grad()
def divergence(model, reference):
    ours, theirs = (
        m(HELD_OUT.to(m.device)).logits.float().cpu().log_softmax(-1) for m in (model, reference)
    )
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def calibrated(model, scheme, batches=BATCHES, **options):
    return nf.quantize_(copy.deepcopy(model), scheme, calibration=batches, **options)


def gain(model, scheme, **options):
    """The divergence after calibration, as a share of that after rounding to nearest."""
    nearest = nf.quantize_(copy.deepcopy(model), scheme)
    return divergence(calibrated(model, scheme, **options), model) / divergence(nearest, model)


def same_state(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def layers_of(model):
    chosen = select_layers(model, default_filter(model))
    return {name: Layer(name, layer, is_conv1d(layer)) for name, layer in chosen.items()}


@torch.no_grad()
def plan(model):
    return measuring._plan(model, layers_of(model), read_batches(model, BATCHES)[0], None)


@pytest.mark.parametrize(
    "scheme",
    ["w4a16-g32-zp", "nvfp4", "w8a8", "w8a4-azp", "w8a16-2of4", "w5a16-g32-min", "wiq4a8-g32"],
)
def test_it_beats_rounding_to_nearest(scheme):
    assert gain(tiny(), scheme) < 0.6


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "phi3", "mixtral", "gpt_oss", "llama4_text"])
def test_other_architectures_gain_too(kind):
    assert gain(tiny(kind), "w4a16-g32") < 0.7


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_16_bit_model_gains_and_gets_the_same_bits_again(kind, device):
    model = tiny(kind).to(device, torch.bfloat16)
    assert gain(model, "w3a16-g32-zp") < 0.7
    assert same_state(calibrated(model, "w3a16-g32-zp"), calibrated(model, "w3a16-g32-zp"))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16-g32-zp", "w8a16-2of4", "nvfp4", "w8a4-azp"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_a_model_on_the_host_is_calibrated_on_a_gpu(kind, scheme):
    model = tiny(kind)
    on_gpu = calibrated(model, scheme, calibration_device="cuda")
    assert divergence(on_gpu, model) < 1.5 * divergence(calibrated(model, scheme), model)
    assert all(each.is_cpu for each in on_gpu.parameters())


def test_the_callers_choice_of_precision_changes_no_bit_and_is_kept(device):
    model = tiny().to(device)
    expected = calibrated(model, "w8a16-g32")
    torch.set_float32_matmul_precision("medium")
    try:
        found = calibrated(model, "w8a16-g32")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert same_state(found, expected)


@pytest.mark.parametrize("runs_apart", [True, False])
def test_blocks_get_rotary_angles_that_were_not_rounded(runs_apart, monkeypatch):
    """With AMX, or on a GPU, a fast product would move late positions by whole steps."""
    if not runs_apart:
        monkeypatch.setattr(measuring, "find_blocks", lambda _: {})
    model = tiny()

    def spoil_if_rounded(module, inputs, tables):
        if torch.backends.mkldnn.matmul.fp32_precision == "bf16":
            return tuple(each.roll(1, -1) for each in tables)

    expected = calibrated(model, "w4a16-g32")
    model.model.rotary_emb.register_forward_hook(spoil_if_rounded)
    assert same_state(calibrated(model, "w4a16-g32"), expected)


@pytest.mark.parametrize(
    ("kind", "producers"),
    [
        ("llama", ["input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"]),
        ("gemma2", ["input_layernorm", "v_proj", "pre_feedforward_layernorm", "up_proj"]),
        ("phi3", ["input_layernorm", "post_attention_layernorm", "gate_up_proj"]),
        ("gpt2", ["ln_1", "c_attn", "ln_2"]),  # A GELU does not pass a scale on.
        ("mixtral", ["input_layernorm", "v_proj"]),  # The router reads the second norm.
        ("olmo2", ["v_proj", "up_proj"]),  # Its norms come after the layers.
    ],
)
def test_scales_are_folded_only_where_that_is_exact(kind, producers):
    model = tiny(kind)
    chain, folds = plan(model)
    assert len(chain.blocks) == 2
    assert [fold.producer.rpartition(".")[2] for fold in folds] == 2 * producers
    assert divergence(calibrated(model, "w8a16-g16"), model) < 3e-4


def test_a_block_that_only_looks_like_the_first_stops_folding():
    model = tiny()
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, y: y.tanh())
    chain, folds = plan(model)
    assert (len(chain.blocks), folds) == (2, [])


def test_a_reader_that_matters_only_to_longer_texts_stops_the_fold_of_its_norm():
    """It stands for the indexer of sparse attention, of which some layers stay float."""

    def run_indexer(attention, _, kwargs):
        attention.indexer(kwargs["hidden_states"])

    model = tiny()
    for block in model.model.layers:
        block.self_attn.indexer = nn.LayerNorm(64)
        block.self_attn.register_forward_pre_hook(run_indexer, with_kwargs=True)
    producers = {fold.producer.rpartition(".")[2] for fold in plan(model)[1]}
    assert producers == {"v_proj", "post_attention_layernorm", "up_proj"}


def test_a_branch_that_did_not_run_stops_folding_in_its_block():
    model = tiny()
    model.model.layers[1].mlp.for_images = nn.Linear(64, 64)
    assert {fold.producer.split(".")[2] for fold in plan(model)[1]} == {"0"}


@pytest.mark.parametrize("scheme", ["w8a8-as", "w8a8-as-azp", "wfp8afp8-t-as"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_static_scales_are_found_and_saved(kind, scheme, tmp_path):
    model = tiny(kind)
    result = calibrated(model, scheme)
    assert divergence(result, model) < 0.02
    nf.save_pretrained(result, tmp_path)
    assert divergence(nf.from_pretrained(tmp_path), result) < 1e-6


@pytest.mark.parametrize(
    ("scheme", "steps", "zero_point"),
    [("w8a8-as", 127 / 3, None), ("w8a8-as-azp", 255 / 4, -64), ("wfp8afp8-as", 448 / 3, None)],
)
def test_a_static_scale_just_covers_the_inputs(scheme, steps, zero_point, device):
    batches = [torch.rand(4, 32), torch.linspace(-1, 3, 32)[None]]
    layer = calibrated(nn.Linear(32, 8), scheme, batches, calibration_device=device)
    weight = layer.weight.unpack()
    assert 1 <= float(weight.input_scale) * steps < 1.01
    assert zero_point is None or int(weight.input_zero_point) == pytest.approx(zero_point, abs=1)


def test_transformers_reads_the_checkpoint(tmp_path):
    pytest.importorskip("compressed_tensors")
    result = calibrated(tiny(), "w4a16-g32-zp")
    nf.save_pretrained(result, tmp_path)
    assert divergence(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), result) < 1e-4


def test_experts_that_few_tokens_reach_are_no_worse_for_it():
    model = tiny("mixtral", num_local_experts=8)
    result = calibrated(model, "w4a16-g32", [TOKENS[:1, :3]])
    nearest = nf.quantize_(copy.deepcopy(model), "w4a16-g32")
    assert divergence(result, model) < 1.1 * divergence(nearest, model)


def test_a_block_that_is_too_large_is_measured_in_parts(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_BYTES_OF_MOMENTS", 200_000)
    assert gain(tiny("mixtral"), "w4a16-g32") < 0.7


def test_blocks_that_are_run_apart_measure_what_the_whole_model_does(monkeypatch):
    model = tiny()
    layers, calls = layers_of(model), read_batches(model, BATCHES)
    apart = list(measuring.measure(model, layers, calls, None, Progress()))
    monkeypatch.setattr(measuring, "find_blocks", lambda _: {})
    (whole,) = measuring.measure(model, layers, calls, None, Progress())
    assert [len(each.moments) for each in apart] == [0, 7, 7]
    for place, moments in (apart[1].moments | apart[2].moments).items():
        torch.testing.assert_close(moments.columns(), whole.moments[place].columns())
        torch.testing.assert_close(moments.rows(), whole.moments[place].rows())


def test_padding_counts_for_nothing():
    model, mask = tiny(), (torch.arange(48) < 30).long().expand(8, -1)
    first, second = (
        calibrated(
            model,
            "w4a16-g32",
            [{"input_ids": TOKENS[:8].where(mask == 1, pad), "attention_mask": mask}],
        )
        for pad in (0, 5)
    )
    assert same_state(first, second)


def test_the_head_and_single_layers_can_be_chosen():
    chosen = ("lm_head", "model.layers.1.mlp.down_proj")
    result = calibrated(tiny(), "w4a16-g32", filter=lambda name, _: name in chosen)
    assert {n for n, layer in result.named_modules() if isinstance(layer, nf.Linear)} == {*chosen}


def test_a_given_mask_is_kept():
    name, mask = "model.layers.0.mlp.up_proj", torch.tensor([True, False] * 32).expand(96, -1)
    layer = calibrated(tiny(), "w8a16-2of4", keep={name: mask}).get_submodule(name)
    assert not layer.weight.unpack().dequantize()[~mask].any()


class Tangle(nn.Module):
    """Its blocks are no chain. Two layers share a weight, and one never runs."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32), nn.ReLU(True), nn.Linear(32, 32)) for _ in range(3)
        )
        self.blocks[2][0].weight = self.blocks[1][0].weight
        self.spare, self.dropout = nn.Linear(32, 32), nn.Dropout()

    def forward(self, x, gain):
        for block in self.blocks:
            x += gain * block(self.dropout(x))
        return x


def test_any_module_can_be_calibrated_in_any_mode():
    model, x = Tangle(), torch.randn(600, 4) @ torch.randn(4, 32)
    with torch.inference_mode(), pytest.warns(UserWarning, match="no batch reached.*'spare'"):
        result = calibrated(model, "w3a16", iter([(x[:500], 2.0)]))
    assert result.training
    assert result.blocks[2][0].weight is result.blocks[1][0].weight
    nearest = nf.quantize_(copy.deepcopy(model), "w3a16")
    with torch.no_grad():
        exact, ours, theirs = (m.eval()(x[500:].clone(), 2.0) for m in (model, result, nearest))
    assert (ours - exact).norm() < 0.5 * (theirs - exact).norm()


def test_it_says_when_a_device_must_hold_the_whole_model():
    options = {"filter": lambda name, _: name != "spare", "calibration_device": "cpu"}
    with pytest.warns(UserWarning, match="all of it must fit on cpu"):
        calibrated(Tangle(), "w8a16", [(torch.randn(8, 32), 1.0)], **options)


@pytest.mark.parametrize("x", [torch.zeros(8, 32), torch.ones(8, 32), torch.full((1, 32), 1e15)])
def test_singular_inputs_do_no_harm(x):
    layer = nn.Linear(32, 16)
    weight = calibrated(layer, "w8a16", [x]).weight.unpack().dequantize()
    assert (weight - layer.weight).norm() < 0.02 * layer.weight.norm()


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model = tiny().bfloat16().train()
    before, steps = copy.deepcopy(model), iter([None, None])
    precision = torch.backends.mkldnn.matmul.fp32_precision
    monkeypatch.setattr(measuring._Replay, "step_back", lambda *_: 1 / bool(next(steps, 0) is None))
    with pytest.raises(ZeroDivisionError):
        nf.quantize_(model, "w4a16-g32", calibration=BATCHES)
    assert same_state(model, before)
    assert torch.backends.mkldnn.matmul.fp32_precision == precision
    assert all(
        m.training and "forward" not in vars(m) and not m._forward_hooks for m in model.modules()
    )


@pytest.mark.parametrize(
    ("scheme", "options", "error", "message"),
    [
        ("w4a16", {"calibration": torch.ones(2, 30)}, TypeError, r"such as tokens.split\(1\)"),
        ("w4a16", {"calibration": []}, ValueError, "must have a batch, got none"),
        ("w4a16", {"calibration": ["text"]}, TypeError, "got a str with none"),
        ("w4a16", {"calibration": [torch.full((2, 30), torch.nan)]}, ValueError, "finite outputs"),
        ("w4a16", {"calibration_device": "cpu"}, ValueError, "needs calibration"),
        ("w16a16", {"calibration": [torch.ones(2, 30)]}, ValueError, "a scheme that quantises"),
        ("w4a16-g16-k8", {"calibration": [torch.ones(2, 30)]}, ValueError, "scales of -k8"),
        ("w8a16-2of4", {"calibration": [torch.ones(2, 30)]}, ValueError, "multiple of 4"),
        ("w8a8-as", {"calibration": [torch.zeros(2, 30)]}, ValueError, "got none but zeros"),
    ],
)
def test_bad_arguments_are_refused(scheme, options, error, message):
    with pytest.raises(error, match=message):
        nf.quantize_(nn.Linear(30, 8), scheme, **options)
