"""What some architectures ask of loading and of `quantize_`, beyond plain linear layers."""

import copy
import json
import threading

import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from torch import nn
from torch.nn import functional

import needlefish as nf
from checkpoint_files import describe, quantized_layers
from needlefish._loading.size_limits import bounded_building
from needlefish._models.float_layers import become_linear, is_float_linear
from needlefish._models.weight_uses import find_read_layers
from tiny_models import make_lossless, run, tiny_model

pytestmark = pytest.mark.usefixtures("_one_thread")

SCHEME = "wfp8a16"  # It holds the weights of `make_lossless` exactly.
SMALL = {
    **{"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "pad_token_id": 0},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
}


def distance(found, expected):
    return (found - expected).norm() / expected.norm()


def float_layers(model):
    return {p.rpartition(".")[2] for p, each in model.named_modules() if is_float_linear(each)}


def pack_all_but_the_head(model):
    """As other quantisers do, whatever the model does with a layer."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer is not model.get_output_embeddings():
            weight = nf.pack(nf.quantize(layer.weight, SCHEME), dtype=layer.weight.dtype)
            become_linear(layer, nn.Parameter(weight, requires_grad=False), False)
    return model


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture
def loud_t5(tmp_path):
    """In float32. The outputs of its `wo` do not fit in float16."""
    config = transformers.T5Config(
        vocab_size=128, d_model=64, d_ff=128, d_kv=16, num_heads=4, num_layers=2
    )
    model = make_lossless(transformers.T5ForConditionalGeneration(config).eval())
    for name, parameter in model.named_parameters():
        if name.endswith("wo.weight"):
            parameter.data *= 2**19
    model.save_pretrained(tmp_path / "floats")
    return model


def test_a_stored_layer_that_the_model_keeps_in_float32_runs_so(loud_t5, tmp_path):
    expected = run(loud_t5)
    half = type(loud_t5).from_pretrained(tmp_path / "floats", dtype=torch.float16)
    allowed = 2 * distance(run(half), expected)
    assert distance(run(half.half()), expected) > 10 * allowed

    nf.save_pretrained(nf.quantize_(loud_t5, SCHEME), tmp_path / "saved")
    assert float_layers(nf.from_pretrained(tmp_path / "saved")) == {"lm_head"}
    with pytest.warns(UserWarning, match=r"wo\.weight.*keeps the weight in float32.*dequantised"):
        model = nf.from_pretrained(tmp_path / "saved", dtype=torch.float16)
    assert float_layers(model) == {"lm_head", "wo"}
    assert distance(run(model), expected) <= allowed


def test_quantize_leaves_a_layer_that_the_model_keeps_in_float32(loud_t5, tmp_path):
    model = type(loud_t5).from_pretrained(tmp_path / "floats", dtype=torch.float16)
    with pytest.warns(UserWarning, match=r"keeps the weight in float32: '\S+\.wo'"):
        nf.quantize_(model, SCHEME)
    assert float_layers(model) == {"lm_head", "wo"}


@pytest.mark.parametrize(
    ("kind", "left"),
    [
        ("mamba", {"dt_proj", "lm_head"}),
        ("rwkv", {"output", "value", "head"}),
        ("wavlm", {"q_proj", "k_proj", "v_proj", "out_proj"}),
    ],
)
def test_a_layer_whose_weight_the_model_computes_with_stays_float(kind, left, tmp_path):
    floats, saved = tmp_path / "floats", tmp_path / "saved"
    original = tiny_model(kind, floats)
    expected = run(original)
    packed = pack_all_but_the_head(type(original).from_pretrained(floats))
    nf.save_pretrained(packed, saved)

    with pytest.warns(UserWarning, match="computes with the weight outside the layer"):
        converted = nf.quantize_(
            type(original).from_pretrained(floats), SCHEME, lambda n, _: "head" not in n
        )
    with pytest.warns(UserWarning, match="computes with the weight outside the layer"):
        loaded = nf.from_pretrained(saved)
    for model in (copy.deepcopy(converted), loaded):
        assert float_layers(model) == left
        model.load_state_dict(packed.state_dict())
        assert distance(run(model), expected) < 1e-4

    layers = describe(saved).layers
    assert {each.path.rpartition(".")[2] for each in layers if each.scheme is None} == left


def scaled(layer):
    return 2 * layer.weight


class Reader(nn.Module):
    """Its layers are named for what it does with their weights."""

    def __init__(self):
        super().__init__()
        self.slices, self.is_rescaled = 1, True
        for name in (*SERVED, *READ):
            setattr(self, name, nn.Linear(4, 4))
        self.looped = nn.ModuleList(
            [nn.ModuleDict({"read": nn.Linear(4, 4), "called": nn.Linear(4, 4)})]
        )
        self.initialised.weight.data.zero_()

    @property
    def transposed(self):
        return self.in_property.weight.T

    def rescale(self):
        if not self.is_rescaled:
            self.behind_state.weight.div_(2)
        self.is_rescaled = not self.is_rescaled

    def forward(self, x):
        x = x.to(self.inspected.weight.dtype) * self.inspected.weight.shape[0]
        weight = self.given_to_linear.weight
        x = functional.linear(x, weight) + functional.linear(self.as_input.weight, x)
        if self.training and x is not None:
            x = x @ self.in_training.weight
        if self.slices > 1:
            x = x @ self.switched_off.weight
        elif x.sum() > 0:
            x = x @ self.sometimes.weight
        for _, block in enumerate(self.looped):
            x = block.called(x) @ block.read.weight
        self.rescale()
        return x @ self.transposed @ scaled(self.in_helper)


SERVED = ("initialised", "inspected", "given_to_linear", "in_training", "switched_off")
READ = ("as_input", "sometimes", "in_property", "behind_state", "in_helper")


def test_only_arithmetic_that_inference_can_reach_counts():
    model = Reader()
    found = find_read_layers(model)
    assert {path for path, each in model.named_modules() if each in found} == {
        *READ,
        "looped.0.read",
    }
    model.slices = 2
    assert find_read_layers(model) == found - {model.sometimes} | {model.switched_off}


def test_falcons_own_linear_class_is_quantised(tmp_path):
    model = tiny_model("falcon", tmp_path)
    assert float_layers(nf.quantize_(model, SCHEME)) == {"lm_head"}


def kimi():
    text = SMALL | {"model_type": "deepseek_v3", "q_lora_rank": 64, "kv_lora_rank": 64}
    vision = {key: SMALL[key] for key in SMALL.keys() - {"vocab_size", "pad_token_id"}}
    return transformers.Kimi_K25ForConditionalGeneration(
        transformers.Kimi_K25Config(
            text_config=text,
            vision_config=vision,
            projection_hidden_size=64,
            tie_word_embeddings=False,
        )
    )


def classifier():
    return transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**SMALL))


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (kimi, ["KimiK25ForConditionalGeneration"]),
        (kimi, None),
        (classifier, ["LLaMAForSequenceClassification"]),
    ],
)
def test_a_class_that_is_spelt_otherwise_keeps_its_head(make, names, tmp_path):
    original = make().eval()
    original.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=names)
    model = nf.from_pretrained(tmp_path)
    assert type(model) is type(original)
    torch.testing.assert_close(run(model), run(original))


def test_a_head_that_transformers_lacks_is_refused(tmp_path):
    classifier().save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["LlamaForRewardModel"], tie_word_embeddings=True)
    with pytest.raises(ValueError, match=r"LlamaForRewardModel.*trust_remote_code=True"):
        nf.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("gptj", {"n_positions": 10**9}, "values that no file holds.*embed_positions"),
        ("switch_transformers", {"num_experts": 10**8}, "modules and parameters.*Switch"),
    ],
)
def test_sizes_that_no_stored_tensor_bounds_are_refused(kind, values, message, tmp_path):
    tiny_model(kind, tmp_path)
    edit_config(tmp_path, **values)
    with pytest.raises(ValueError, match=rf"config\.json: it must make at most \d+ {message}"):
        nf.from_pretrained(tmp_path)


def test_the_bound_on_modules_spares_other_threads():
    built = []
    with bounded_building([]):
        thread = threading.Thread(target=lambda: built.extend(nn.ModuleList([nn.ReLU()] * 2**14)))
        thread.start()
        thread.join()
    assert len(built) == 2**14


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_memory_footprint_counts_packed_bytes(kind, tmp_path):
    tiny_model(kind, tmp_path)
    model = nf.from_pretrained(tmp_path, scheme="w4a16-g32")
    for each in (model, nf.fuse(model)):
        expected = sum(tensor.nbytes for tensor in (*each.parameters(), *each.buffers()))
        assert round(each.get_memory_footprint()) == expected


class OnTheHub(nn.Module, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(32, 32)


def flux():
    import diffusers

    sizes = ("in_channels", "joint_attention_dim", "pooled_projection_dim", "attention_head_dim")
    counts = ("num_layers", "num_single_layers", "num_attention_heads")
    return diffusers.FluxTransformer2DModel(
        **dict.fromkeys(sizes, 32), **dict.fromkeys(counts, 1), axes_dims_rope=(8, 12, 12)
    )


def test_a_save_that_would_load_as_random_weights_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"could not load needlefish's layers.*state_dict"):
        nf.quantize_(OnTheHub(), SCHEME).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_model_of_diffusers_saves_and_loads(dtype, tmp_path):
    def outputs(model):
        x = torch.linspace(-1, 1, 4 * 32, dtype=dtype).view(1, 4, 32)
        positions = torch.zeros(4, 3)
        return model(x, x, x[:, 0], torch.ones(1), positions, positions).sample

    model = flux().to(dtype).eval()
    model.save_pretrained(tmp_path / "transformer")
    streamed = nf.from_pretrained(tmp_path, subfolder="transformer", scheme=SCHEME)
    expected = outputs(nf.quantize_(model, SCHEME))
    assert torch.equal(outputs(streamed), expected)

    model.save_pretrained(tmp_path / "transformer", max_shard_size="20KB")
    loaded = nf.from_pretrained(tmp_path / "transformer")
    assert (type(loaded), loaded.dtype) == (type(model), dtype)
    assert quantized_layers(loaded) == quantized_layers(model) != {}
    assert torch.equal(outputs(loaded), expected)
    assert not (tmp_path / "transformer/diffusion_pytorch_model.safetensors").exists()
    with pytest.raises(ValueError, match="compressed-tensors"):  # It would give random weights.
        type(model).from_pretrained(tmp_path / "transformer")


def test_diffusers_refuses_when_only_a_part_was_converted(tmp_path):
    model = flux()
    nf.quantize_(model.transformer_blocks, SCHEME)
    with pytest.raises(ValueError, match="could not load needlefish's layers"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
