"""Pruning, converting, saving and loading models with 2:4 weights or activations."""

import copy
import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import needlefish as nf
from checkpoint_files import (
    DOWN,
    TOKENS,
    UP,
    Checkpoint,
    describe,
    float_model,
    logits,
    quantized_layers,
    vectors,
    with_bitmasks,
)
from needlefish._files.header import Header
from needlefish._files.settings import Settings
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.compressed_tensors import bitmask
from needlefish._formats.registry import open_format
from reference import kept

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:from_pretrained"),
]

RELU2 = "wfp8afp8-a2of4-relu2"


def relu2_model():
    return float_model(model_type="arcee", architectures=["ArceeForCausalLM"], hidden_act="relu2")


def schemes_of(model):
    return {path: weight.scheme for path, weight in quantized_layers(model).items()}


@pytest.mark.parametrize("as_mask", [False, True])
def test_the_caller_s_choice_comes_through(as_mask):
    weight, scores = 1 + torch.rand(64, 16).half().T, torch.randn(16, 64).bfloat16()
    mask = kept(scores.float())
    if as_mask:
        mask[3, 8:] = False
    found = nf.quantize(weight, "w8a16-g32-2of4", keep=mask if as_mask else scores)
    assert found == replace(nf.quantize(weight * mask, "w8a16-g32"), scheme=found.scheme)
    assert torch.equal(found.dequantize() != 0, mask)
    assert nf.quantize(weight * mask, found.scheme) == found


@pytest.mark.parametrize(
    ("scheme", "keep", "message"),
    [
        ("w4a16", torch.zeros(2, 8), "needs a scheme with -2of4"),
        ("w4a16-2of4", torch.zeros(8, 2), r"shape, \[2, 8\], got \[8, 2\]"),
        ("w4a16-2of4", torch.arange(16).view(2, 8), "int64"),
        ("w4a16-2of4", torch.ones(2, 8).bool(), "got 4 at row 0, column 0"),
        ("w4a16-2of4", torch.arange(16).view(2, 8) > 12, "got 3 at row 1, column 4"),
        ("w4a16-2of4", torch.eye(8)[6:].log() * 0, "NaN, got one at row 0, column 0"),
    ],
)
def test_a_bad_choice_is_refused(scheme, keep, message):
    with pytest.raises(ValueError, match=message):
        nf.quantize(torch.ones(2, 8), scheme, keep=keep)


@pytest.mark.parametrize("score", [0.0, 1.0, 2.0])
def test_floats_are_scores_whatever_their_values(score):
    q = nf.quantize(torch.ones(2, 8), "w4a16-2of4", keep=torch.full((2, 8), score))
    assert q.dequantize().count_nonzero() == 8


def test_quantize_prunes_a_model_by_mask_or_magnitude():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), transformers.Conv1D(4, 16))
    for layer in model:
        torch.nn.init.uniform_(layer.weight, 1, 2)
    largest, mask = kept(model[0].weight.detach()), kept(torch.rand(4, 16))
    with pytest.raises(ValueError, match="must name layers to quantise, got '2'"):
        nf.quantize_(model, "w8a16-2of4", keep={"2": mask})
    nf.quantize_(model, "w8a16-2of4", keep={"1": mask.T})
    for layer, expected in zip(model, (largest, mask), strict=True):
        assert torch.equal(layer.weight.unpack().dequantize() != 0, expected)


def test_a_squared_relu_moves_into_the_layer_that_it_feeds(device):
    model = relu2_model().to(device)
    dense = nf.quantize_(copy.deepcopy(model), "wfp8afp8")
    fused = nf.quantize_(copy.deepcopy(model), "wfp8afp8-relu2")
    assert torch.equal(logits(fused), logits(dense))

    nf.quantize_(model, RELU2)
    assert {p for p, scheme in schemes_of(model).items() if scheme != "wfp8afp8"} == {
        f"model.layers.{i}.mlp.down_proj" for i in range(2)
    }
    ours, theirs = (each.model.layers[0].mlp for each in (model, dense))
    x = torch.randn(5, 64, device=device).half()
    hidden = theirs.up_proj(x)
    pruned = theirs.down_proj(theirs.act_fn(hidden) * kept(hidden))
    assert torch.equal(ours(x), pruned)
    with nf.dropped_activations(model) as shares:
        ours(x[:2]), ours(x[2:])
    dropped = ((hidden > 0) & ~kept(hidden)).sum().item()
    assert shares == {DOWN: dropped / (hidden > 0).sum().item()}


def test_a_gated_squared_relu_stays_where_it_is():
    model = nf.quantize_(float_model(hidden_act="relu2"), RELU2)
    assert (schemes_of(model)[DOWN], schemes_of(model)[UP]) == ("wfp8afp8-a2of4", "wfp8afp8")
    assert not isinstance(model.model.layers[0].mlp.act_fn, torch.nn.Identity)


def test_a_squared_relu_with_another_use_is_left_alone():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.act = transformers.activations.ReLUSquaredActivation()
            self.layer = torch.nn.Linear(8, 8)

        def forward(self, x, residual=None):
            hidden = self.act(x)
            return self.layer(hidden) + (hidden if residual is None else residual)

    with pytest.raises(ValueError, match="got none"):
        nf.quantize_(Block(), RELU2)


class SquaringMlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.act = transformers.activations.ReLUSquaredActivation()
        self.down = torch.nn.Linear(16, 16)

    def forward(self, x):
        return self.down(self.act(x))

    def project(self, x):
        return self.down(x)


class Outer(torch.nn.Module):
    """Only `mlps[0]` may have a second caller."""

    def __init__(self):
        super().__init__()
        self.private, self.mlps = SquaringMlp(), torch.nn.ModuleList([SquaringMlp()])
        self.down = torch.nn.Linear(16, 16)

    def forward(self, x):
        x = x.to(self.private.down.weight.dtype)
        return self.private(x) + self.mlps[0](x) + self.extra(x)

    def extra(self, x):
        return self.down(x)


class CallsLayer(Outer):
    def extra(self, x):
        return self.mlps[0].down(x)


class CallsActivation(Outer):
    def extra(self, x):
        return sum(mlp.act.forward(x) for mlp in self.mlps)


class CallsMethod(Outer):
    def extra(self, x):
        return self.mlps[0].project(x)


class SharesLayer(Outer):
    def __init__(self):
        super().__init__()
        self.down = self.mlps[0].down


@pytest.mark.parametrize("kind", [Outer, CallsLayer, CallsActivation, CallsMethod, SharesLayer])
def test_a_squared_relu_stays_if_another_module_would_miss_it(kind):
    model, x = kind(), torch.randn(3, 16)
    expected = nf.quantize_(copy.deepcopy(model), "wfp8afp8")(x)
    assert torch.equal(nf.quantize_(model, "wfp8afp8-relu2")(x), expected)
    assert model.private.down.weight.scheme == "wfp8afp8-relu2"
    assert model.mlps[0].down.weight.scheme.endswith("-relu2") == (kind is Outer)


def test_a_squared_relu_is_never_added_lost_or_doubled(tmp_path):
    with pytest.raises(ValueError, match='hidden_act="relu2"'):
        nf.quantize_(float_model(), RELU2)
    fused, dense = (nf.quantize_(relu2_model(), scheme) for scheme in (RELU2, "wfp8afp8"))
    for source, target in [(fused, dense), (dense, fused)]:
        with pytest.raises(RuntimeError, match="lost or applied twice"):
            target.load_state_dict(source.state_dict())
        made, taken = (model.get_submodule(DOWN) for model in (source, target))
        with pytest.raises(ValueError, match="agrees on -relu2"):
            taken(nf.quantize_activations(torch.ones(96).half(), made.weight))
    fused.config.hidden_act = "silu"
    nf.save_pretrained(fused, tmp_path)
    with pytest.raises(ValueError, match=f"{DOWN}: is saved as -relu2"):
        nf.from_pretrained(tmp_path)


@pytest.mark.parametrize("scheme", ["w4a16-g32-zp-2of4", "w8a8-2of4", "wfp8afp8-2of4", RELU2])
def test_saving_and_loading_give_the_same_sparse_model(tmp_path, device, scheme):
    model = relu2_model()
    model.save_pretrained(tmp_path / "float")
    nf.quantize_(model.to(device), scheme)
    nf.save_pretrained(model, tmp_path / "sparse")
    for folder, asked in [("sparse", None), ("float", scheme)]:
        loaded = nf.from_pretrained(tmp_path / folder, device, scheme=asked)
        assert quantized_layers(loaded) == quantized_layers(model)
        assert torch.equal(logits(loaded), logits(model))
    layers = describe(tmp_path / "sparse").layers
    assert {layer.path: layer.scheme for layer in layers if layer.scheme} == schemes_of(model)
    with pytest.raises(ValueError, match="only compressed-tensors holds"):
        nf.save_pretrained(model, tmp_path / "other", format="gptq")


@pytest.mark.parametrize("scheme", ["w4a16-g32-2of4", "wfp8afp8-relu2"])
def test_compressed_tensors_reads_the_dense_codes(tmp_path, scheme):
    pytest.importorskip("compressed_tensors", reason="needs the compressed-tensors package")
    model = nf.quantize_(relu2_model(), scheme)
    nf.save_pretrained(model, tmp_path)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    for path, weight in quantized_layers(model).items():
        assert torch.equal(theirs.get_submodule(path).weight, weight.dequantize(torch.float16))


def test_a_saved_pattern_is_verified(tmp_path):
    nf.save_pretrained(nf.quantize_(float_model(), "w8a8-2of4"), tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[f"{UP}.weight"][5, 8:11] = 1
    save_file(tensors, file)
    with pytest.raises(ValueError, match=f"{UP}.weight: .* at row 5, column 8"):
        nf.from_pretrained(tmp_path)


def test_a_config_that_says_2_of_4_gets_the_sparse_kernels_where_it_is_right(tmp_path):
    checkpoint = Checkpoint.make("compressed-tensors", "w4a16-g32")
    sparse = nf.quantize(torch.randn(96, 64).half(), "w4a16-g32-2of4")
    checkpoint.put(UP, "compressed-tensors", sparse)
    checkpoint.settings["sparsity_config"] = {"format": "dense", "sparsity_structure": "2:4"}
    with pytest.warns(UserWarning, match=r"and 12 more\): the config says 2:4"):
        checkpoint.check(nf.from_pretrained(checkpoint.write(tmp_path)))


def test_bitmasks_over_quantised_weights(tmp_path):
    model = nf.quantize_(float_model(), "w8a8-2of4")
    nf.save_pretrained(model, tmp_path / "dense")
    settings = json.loads((tmp_path / "dense/config.json").read_text())["quantization_config"]
    del settings["needlefish_scheme_suffixes"]
    (file,) = (tmp_path / "dense").glob("*.safetensors")
    loaded = nf.from_pretrained(with_bitmasks(tmp_path / "bitmask", load_file(file), settings))
    assert quantized_layers(loaded) == quantized_layers(model)


def test_bitmasks_over_float_weights(tmp_path):
    model = float_model()
    folder = with_bitmasks(tmp_path, model.state_dict(), {"quant_method": "compressed-tensors"})
    weight = model.get_submodule(UP).weight.detach()
    loaded = nf.from_pretrained(folder)
    assert torch.equal(loaded.get_submodule(UP).weight, weight * kept(weight.abs()))
    assert loaded(TOKENS).logits.isfinite().all()
    loaded = nf.from_pretrained(folder, scheme="w4a16-2of4")
    assert quantized_layers(loaded)[UP] == nf.quantize(weight, "w4a16-2of4")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t[f"{UP}.bitmask"][2, 1].fill_(0x37), "bitmask: .* got 3 at row 2, column 8"),
        (lambda t: t[f"{UP}.shape"].fill_(64), r"shape: must be \[96, 64\]"),
        (lambda t: t.pop(f"{UP}.bitmask"), "bitmask: is missing"),
        (lambda t: t.pop(f"{UP}.compressed"), "compressed: is missing"),
    ],
)
def test_bad_bitmasks(tmp_path, spoil, message):
    settings = {"quant_method": "compressed-tensors"}
    with pytest.raises(ValueError, match=f"{UP}.{message}"):
        nf.from_pretrained(with_bitmasks(tmp_path, float_model().state_dict(), settings, spoil))


def test_the_golden_layers_decode_exactly(device):
    path = vectors() / "format_ct_sparse.safetensors"
    tensors = load_file(path)
    with safe_open(path, "pt") as opened:
        cases = json.loads(opened.metadata()["cases"])
        types = {name: opened.get_slice(name).get_dtype() for name in tensors}
    headers = {k: Header(k, "", "", types[k], tuple(t.shape)) for k, t in tensors.items()}
    headers = bitmask.join_bitmasks(headers)

    def read(header):
        return header.load(lambda stored: tensors[stored.name])

    assert len(cases) == 5
    for name, case in cases.items():
        expected = read(headers.pop(f"{name}.dequant"))
        own = {
            k.removeprefix(f"{name}."): h for k, h in headers.items() if k.startswith(f"{name}.")
        }
        if name == "bitmask_bf16":
            assert torch.equal(read(own["weight"]), expected)
            continue
        group = {"targets": ["Linear"], "weights": case, "format": case["format"]}
        settings = {"config_groups": {"group_0": group}}
        if name == "bitmask_fp8":
            group |= {"weights": {"type": "float", "strategy": "channel"}, "format": None}
            settings["sparsity_config"] = case
        layer = StoredLayer(name, expected.shape, own)
        open_format(Settings(settings, name)).take(layer)
        weight = layer.decode(read)
        assert (layer.untaken, layer.surprise, weight.scheme[-5:]) == ({}, None, "-2of4"), name
        weight = nf.pack(weight, device).unpack()
        assert torch.equal(weight.dequantize(expected.dtype), expected), name


def test_a_whole_marlin_24_checkpoint(tmp_path):
    golden = load_file(vectors() / "format_ct_sparse.safetensors")
    checkpoint = Checkpoint.make(
        "compressed-tensors", "w8a16", hidden_size=128, intermediate_size=128
    )
    groups = checkpoint.settings["config_groups"]
    groups["sparse"] = groups["group_0"] | {"targets": [UP], "format": "marlin-24"}
    suffixes = ("weight_packed", "meta", "scale_packed")
    checkpoint.put_tensors(UP, {suffix: golden[f"marlin24_b8_ch.{suffix}"] for suffix in suffixes})
    weight = quantized_layers(nf.from_pretrained(checkpoint.write(tmp_path)))[UP]
    assert weight.scheme == "w8a16-2of4"
    assert torch.equal(weight.dequantize(torch.float16), golden["marlin24_b8_ch.dequant"])
    checkpoint.tensors[f"{UP}.meta"] = torch.zeros(4, 256, dtype=torch.int16)
    with pytest.raises(ValueError, match=f"{UP}.* meta must name two positions"):
        nf.from_pretrained(checkpoint.write(tmp_path))
