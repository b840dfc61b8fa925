"""`fuse` on Transformers' models: what it joins, and that the fused model is still the same."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import needlefish as nf
from needlefish._fusion import unfused
from needlefish._fusion._layers import FusedLinear
from problems import capture
from reference import expect

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("ignore:fuse. joined nothing"),
]

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
WHISPER = {
    **dict.fromkeys(("d_model", "vocab_size", "encoder_ffn_dim", "decoder_ffn_dim"), 64),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "decoder_start_token_id"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    "num_mel_bins": 8,
    "max_source_positions": 6,
}
T5 = {"vocab_size": 64, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 1}
QKV, GATE_UP = "q_proj k_proj v_proj", "gate_proj up_proj"
# A config's settings, and the layers that are joined, each with its activation.
MODELS = {
    "llama": (DECODER | {"mlp_bias": True, "attention_bias": True}, {QKV: None, GATE_UP: "swiglu"}),
    "qwen3": (DECODER, {QKV: None, GATE_UP: "swiglu"}),
    "gemma": (DECODER, {QKV: None, GATE_UP: "geglu_tanh"}),
    "mistral": (DECODER | {"hidden_act": "relu"}, {QKV: None, GATE_UP: None}),
    "phi3": (DECODER, {"gate_up_proj": "swiglu"}),
    "gpt2": (SIZES, {}),
    "bert": (SIZES, {"query key value": None}),
    "modernbert": (
        SIZES | {"mlp_bias": True, "cls_token_id": 1, "sep_token_id": 2},
        {"Wi": "geglu"},
    ),
    "t5": (T5 | {"feed_forward_proj": "gated-gelu"}, {"k v": None, "wi_0 wi_1": "geglu_tanh"}),
    "whisper": (WHISPER, {}),
}
TOKENS = torch.tensor([[5, 9, 33, 2, 17], [8, 8, 61, 40, 3]])


def make(kind="llama", scheme="w4a16-g32", head=transformers.AutoModel, **settings):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind][0] | settings)
    model = head.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return nf.quantize_(model, scheme)


def causal(kind="llama", **settings):
    return make(kind, head=transformers.AutoModelForCausalLM, **settings)


@torch.no_grad()
def run(model):
    tokens = TOKENS.to(model.device)
    if not model.config.is_encoder_decoder:
        return model(tokens)[0]
    is_audio = model.main_input_name == "input_features"
    source = torch.linspace(-1, 1, 192).view(2, 8, 12) if is_audio else tokens.flip(1)
    return model(source, decoder_input_ids=tokens)[0]


def assert_same(found, expected):
    """To float32's rounding: an epilogue's activation is not PyTorch's, bit for bit."""
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def assert_same_state(found, expected):
    assert list(found) == list(expected)
    assert all(torch.equal(found[key], expected[key]) for key in expected)


def joined(model):
    return {" ".join(m.rows): m.activation for m in model.modules() if isinstance(m, FusedLinear)}


def count_calls(model):
    with torch.profiler.profile(acc_events=True) as profile:
        run(model)
    return sum(event.name == "needlefish::_linear_forward" for event in profile.events())


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_keeps_its_results_and_its_state_dict(kind):
    model = make(kind)
    expected, state = run(model), copy.deepcopy(model.state_dict())
    assert nf.fuse(model) is model
    assert joined(model) == MODELS[kind][1]
    assert_same(run(model), expected)
    assert_same_state(model.state_dict(), state)

    other = make(kind)
    model.load_state_dict(other.state_dict())
    assert_same(run(model), run(other))


@pytest.mark.parametrize(
    "scheme",
    ["w4a16-g32-zp", "w8a16-t", "nvfp4", "mxfp4", "w4a16-g32-2of4", "wfp8a16-b128x128", "w16a16"],
)
def test_each_kind_of_weight_survives(scheme):
    model = make(scheme=scheme)
    expected, state = run(model), copy.deepcopy(model.state_dict())
    assert joined(nf.fuse(model)) == MODELS["llama"][1]
    assert_same(run(model), expected)
    assert_same_state(model.state_dict(), state)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8-g32", "wfp8afp8"])
def test_quantised_activations_give_the_same_bits(scheme):
    model = make("mistral", scheme)
    expected = run(model)
    assert joined(nf.fuse(model)) == MODELS["mistral"][1]
    assert torch.equal(run(model), expected)


def test_a_block_takes_four_calls_and_one_copy_of_each_weight():
    model = make(intermediate_size=128, num_key_value_heads=4)
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    old = weakref.ref(model.layers[0].mlp.up_proj.weight._bytes)
    assert count_calls(model) == 7
    assert count_calls(nf.fuse(nf.fuse(model))) == 4
    gc.collect()
    assert old() is None
    assert sum(parameter.nbytes for parameter in model.parameters()) <= nbytes


def test_not_fused_says_why():
    model = make("whisper")
    assert "has not been given" in nf.not_fused(model)["decoder.layers.0.fc1"]
    reasons = nf.not_fused(nf.fuse(model))
    attention = "decoder.layers.0.encoder_attn"
    assert "sure to get its input" in reasons[f"{attention}.q_proj"]
    assert "k_proj and v_proj must agree on having a bias" in reasons[f"{attention}.k_proj"]
    assert list(nf.not_fused(nf.fuse(make()))) == [
        "layers.0.self_attn.o_proj",
        "layers.0.mlp.down_proj",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma", "phi3", "modernbert"])
def test_a_gpu_gates_in_the_epilogue(kind):
    model = nf.fuse(make(kind)).to("cuda", torch.bfloat16)
    (layer,) = (m for m in model.modules() if isinstance(m, FusedLinear) and m.activation)
    x = torch.randn(5, 64, dtype=torch.bfloat16, device="cuda")
    with torch.no_grad():
        graph, y = capture(lambda: layer(x))
        graph.replay()
        expect(x, layer.weight.unpack(), layer.bias, layer.activation).check(y)
        assert torch.equal(y, nf.linear(x, layer.weight, layer.bias, layer.activation))


def test_it_moves(device, dtype):
    model = make()
    fused = nf.fuse(copy.deepcopy(model)).to(device, dtype)
    assert {(p.device.type, p.dtype) for p in fused.parameters()} == {(device, dtype)}
    exact, rounded = run(model), run(model.to(device, dtype)).cpu()
    # It may differ by as much as rounding to this type does.
    allowed = 3 * (rounded - exact).norm() + 1e-5 * exact.norm()
    assert (run(fused).cpu() - exact).norm() <= allowed
    assert_same_state(fused.cpu().state_dict(), model.cpu().state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_independent(duplicate):
    model = nf.fuse(make())
    twin, expected = duplicate(model), run(model)
    model.load_state_dict(make().state_dict())
    assert torch.equal(run(twin), expected)
    assert count_calls(twin) == 4


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_it_compiles_whole_with_a_static_cache(kind):
    model = causal(kind)
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(TOKENS, **options)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    nf.fuse(model).forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    assert torch.equal(model.generate(TOKENS, **options), expected)
    assert counter.frame_count == 2  # The prompt, and every later token.
    assert counter.graphs[-1].code.count("ops.needlefish.") == 4


def test_it_exports():
    model = nf.fuse(make())
    program = torch.export.export(model.layers[0].mlp, (x := torch.randn(3, 64),))
    assert torch.equal(program.module()(x), model.layers[0].mlp(x))


def test_gradients_pass_through():
    model = make()
    fused = nf.fuse(copy.deepcopy(model))
    direction = torch.randn(*TOKENS.shape, 64)
    for each in (model, fused):
        each(TOKENS)[0].backward(direction)
    assert_same(fused.embed_tokens.weight.grad, model.embed_tokens.weight.grad)
    bias = fused.layers[0].mlp.fused_gate_proj_up_proj.bias
    assert_same(bias.grad[1::2], model.layers[0].mlp.up_proj.bias.grad)


def test_loading_keeps_addresses_and_may_change_the_scheme():
    with torch.inference_mode():
        model = nf.fuse(make())
    addresses = [p._bytes.data_ptr() for p in model.parameters() if isinstance(p, nf.PackedWeight)]
    with torch.inference_mode():
        model.load_state_dict(make().state_dict())
    assert addresses == [
        p._bytes.data_ptr() for p in model.parameters() if isinstance(p, nf.PackedWeight)
    ]
    other = make(scheme="w8a16")
    model.to("meta").load_state_dict(other.state_dict(), assign=True)
    assert_same_state(model.state_dict(), other.state_dict())


def test_loading_a_part_leaves_the_others():
    model = make()
    fused = nf.fuse(copy.deepcopy(model))
    state = {k: v for k, v in make().state_dict().items() if "k_proj" in k or "up_proj.bias" in k}
    state["layers.0.mlp.gate_proj.extra"] = torch.zeros(1)
    reports = [each.load_state_dict(state, strict=False) for each in (model, fused)]
    assert [sorted(keys) for keys in reports[0]] == [sorted(keys) for keys in reports[1]]
    assert_same_state(fused.state_dict(), model.state_dict())


def test_loading_refuses_parts_that_do_not_fit():
    model = nf.fuse(make())
    mixed = {k: v for k, v in make(scheme="w8a16").state_dict().items() if "v_proj" in k}
    with pytest.raises(RuntimeError, match=r"self_attn.\{q_proj,k_proj,v_proj\}.*the scheme"):
        model.load_state_dict(mixed, strict=False)
    # The sum of the rows is right, so only each part's own shape tells.
    state = model.state_dict()
    swapped = {key.replace("q_proj", "k_proj"): state[key] for key in state if "q_proj" in key}
    swapped |= {key.replace("k_proj", "q_proj"): state[key] for key in state if "k_proj" in key}
    with pytest.raises(RuntimeError, match=r"q_proj.weight: the shape must be \[64, 64\]"):
        model.load_state_dict(swapped, strict=False)
    with pytest.raises(RuntimeError, match=r"up_proj.weight: .* the portable form"):
        model.load_state_dict({"layers.0.mlp.up_proj.weight": torch.ones(96, 64)}, strict=False)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_it_saves_the_same_checkpoint(kind, tmp_path):
    model = causal(kind)
    nf.save_pretrained(model, tmp_path / "apart")
    nf.save_pretrained(nf.fuse(model), tmp_path / "fused")
    apart, fused = ({f.name: f.read_bytes() for f in path.iterdir()} for path in tmp_path.iterdir())
    assert apart == fused


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_unfused_shows_the_original_layers(kind):
    def outline(model):
        modules = [(name, type(module)) for name, module in model.named_modules()]
        return modules, [name for name, _ in model.named_parameters()]

    model = make(kind)
    expected, original, state = run(model), outline(model), copy.deepcopy(model.state_dict())
    fused, parameters = outline(nf.fuse(model)), list(map(id, model.parameters()))
    with pytest.raises(KeyboardInterrupt), unfused(model):  # noqa: PT012
        assert outline(model) == original
        assert torch.equal(run(model), expected)
        assert_same_state(model.state_dict(), state)
        raise KeyboardInterrupt
    assert outline(model) == fused
    assert list(map(id, model.parameters())) == parameters
    assert count_calls(model) == 4
