"""After `optimize`, `generate` replays its steps, and gives what the model's own steps give."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
import transformers
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

import needlefish as nf
from decoders import TOLERANCES, calls, decoder, expect_own_logits, generate, programs, prompt
from needlefish._decoding import steps
from needlefish._decoding.pieces import mend_cpp_wrapper

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:optimize"),
]

WINDOW = {"sliding_window": 4}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen3": {"num_key_value_heads": 1},
    "gemma2": WINDOW | {"attn_implementation": "eager"},
    "gemma3_text": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "olmo2": {"num_key_value_heads": 4},
    "phi3": {},
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


@pytest.fixture
def _small_caches(monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_GROWTH", 8)
    monkeypatch.setattr(steps, "_GPU_GROWTH", 8)


def count_forwards(model, monkeypatch):
    """A hook would stop the replay."""
    counted, own = [], type(model.model).forward
    monkeypatch.setattr(
        type(model.model), "forward", lambda *a, **k: counted.append(1) or own(*a, **k)
    )
    return counted


def test_only_the_prompt_and_one_recording_run_the_model(device, dtype, monkeypatch):
    model = nf.optimize(decoder(device=device, dtype=dtype))
    forwards = count_forwards(model, monkeypatch)
    generate(model, prompt(model), 10)
    assert len(forwards) == 2
    generate(model, prompt(model, 9), 20)
    assert len(forwards) == 3
    expect_own_logits(model, prompt(model, 3))


@pytest.mark.parametrize("scheme", ["w4a16-g32", "w8a8"])
def test_a_block_has_no_norm_or_repeated_heads_of_its_own(scheme, device, dtype):
    model = nf.optimize(decoder(device=device, dtype=dtype, scheme=scheme))
    generate(model, prompt(model))
    names = calls(*programs(model))
    assert names.count("_linear_fused") == 4 * model.config.num_hidden_layers + (device == "cpu")
    assert names.count("rms_norm") == (device == "cuda")  # There the head stays a float layer.
    assert not {"pow", "clone"} & set(names)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.usefixtures("_small_caches")
def test_a_padded_batch_outgrows_its_cache(kind, device):
    model = nf.optimize(decoder(kind, device, **MODELS[kind]))
    expect_own_logits(model, prompt(model, 6, batch=3), 7)
    assert len(programs(model)) == 2


@pytest.mark.parametrize("settings", [{}, {"num_key_value_heads": 4}, {"head_dim": 20}])
def test_a_long_padded_batch(settings, device):
    """A GPU attends to it by another kernel."""
    model = nf.optimize(decoder(device=device, **settings))
    expect_own_logits(model, prompt(model, 1030, batch=2), 3)


@pytest.mark.parametrize("scheme", [None, "w4a16-g32-zp", "w16a16"])
def test_other_weights(scheme, device):
    model = nf.optimize(decoder(device=device, scheme=scheme))
    expect_own_logits(model, prompt(model))


def test_a_call_leaves_nothing_in_the_next(device):
    model = nf.optimize(decoder(device=device))
    expect_own_logits(model, prompt(model, 12, batch=2))
    for state in model._stepper._spare.states:
        with torch.inference_mode():
            state.fill_(torch.nan)
    for length, batch in [(3, 2), (7, 1), (1, 1), (4, 2)]:
        expect_own_logits(model, prompt(model, length, batch), 3)


def test_sampling_streaming_and_stopping(device):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    model = nf.optimize(decoder(device=device))
    inputs, options = prompt(model), {"do_sample": True, "repetition_penalty": 1.2}
    torch.manual_seed(1)
    text = expect_own_logits(model, inputs, 12, **options).sequences[0].tolist()
    last = max(text.index(token, 5) for token in text[5:-2])
    torch.manual_seed(1)
    streamer = Streamer()
    stopped = generate(model, inputs, 12, eos_token_id=text[last], streamer=streamer, **options)
    assert stopped.sequences[0].tolist() == text[: last + 1]
    assert torch.cat([part.flatten() for part in streamer[:-1]]).tolist() == text[: last + 1]
    assert cache_of(stopped).get_seq_length() == last


def cache_of(output):
    return next(each for each in output.values() if isinstance(each, transformers.Cache))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_callers_cache_goes_on_to_another_turn(kind, device):
    model = nf.optimize(decoder(kind, device, **MODELS[kind]))
    cache = transformers.DynamicCache(config=model.config)
    layers = list(cache.layers)
    text = model.generate(**prompt(model), max_new_tokens=5, past_key_values=cache)
    assert cache.layers == layers
    assert cache.get_seq_length() == 9
    generate(model, prompt(model))  # It overwrites the static cache.
    text = torch.cat([text, prompt(model)["input_ids"]], 1)
    inputs = {"input_ids": text, "attention_mask": torch.ones_like(text)}
    expect_own_logits(model, inputs, past_key_values=cache)


def test_other_ways_to_give_a_prompt(device):
    model = nf.optimize(decoder(device=device))
    inputs = prompt(model, 7)
    expected = expect_own_logits(model, inputs, prefill_chunk_size=3).logits[1]
    embedded = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"]).detach()}
    found = generate(model, embedded).logits[1]
    assert (found - expected).norm() <= TOLERANCES[model.dtype] * expected.norm()


def double_a_weight(model):
    with torch.no_grad():
        model.model.norm.weight *= 2


CHANGES = {
    "in place": double_a_weight,
    "data": lambda m: setattr(m.model.norm.weight, "data", 2 * m.model.norm.weight.data),
    "layer": lambda m: setattr(m.model.layers[0], "mlp", m.model.layers[1].mlp),
    "attribute": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 2.0),
    "config": lambda m: setattr(m.config, "sliding_window", 2),
    "type": lambda m: m.bfloat16(),
    "state": lambda m: m.load_state_dict(
        nf.optimize(decoder("mistral", m.device.type, scheme="w4a16")).state_dict(), assign=True
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_takes_effect(change, device):
    model = nf.optimize(decoder("mistral", device))
    inputs = prompt(model)
    generate(model, inputs)
    CHANGES[change](model)
    expect_own_logits(model, inputs)


def test_copies_and_pickles_are_optimized_too(device):
    model = nf.optimize(decoder(device=device))
    inputs = prompt(model)
    expected = generate(model, inputs).logits
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), nf.optimize(model)):
        assert type(other) is type(model)
        assert not programs(other)
        assert all(map(torch.equal, generate(other, inputs).logits, expected))
        assert programs(other)


def test_it_saves_as_before(tmp_path):
    model = nf.optimize(decoder())
    inputs = prompt(model)
    expected = generate(model, inputs, disable_compile=True)
    nf.save_pretrained(model, tmp_path)
    loaded = nf.from_pretrained(tmp_path, dtype=torch.float32)
    assert type(loaded) is transformers.LlamaForCausalLM
    assert torch.equal(generate(loaded, inputs).sequences, expected.sequences)


def test_deleting_the_model_frees_its_cache(device):
    model = nf.optimize(decoder(device=device))
    generate(model, prompt(model))
    state = weakref.ref(model._stepper._spare.states[0])
    del model
    gc.collect()
    assert state() is None


def test_threads_do_not_share_a_cache(device):
    model = nf.optimize(decoder(device=device))
    prompts = [prompt(model) for _ in range(4)]
    expected = [model.generate(**each, max_new_tokens=30) for each in prompts]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda each: model.generate(**each, max_new_tokens=30), prompts)
    assert all(map(torch.equal, found, expected))


def test_a_stop_rule_may_generate_with_another_model():
    model, other = nf.optimize(decoder()), nf.optimize(decoder())
    inputs, found = prompt(model), []
    options = {"num_beams": 2, "prefill_chunk_size": 3, "disable_compile": True}

    def rule(tokens, scores):
        found.append(generate(other, inputs, 2, **options).logits[0])
        return torch.zeros(1, dtype=torch.bool)

    expect_own_logits(model, inputs, 2, stopping_criteria=[rule])
    assert torch.equal(found[1], generate(other, inputs, 2, **options).logits[0])


@pytest.mark.parametrize(
    ("batch", "device_type", "expected"),
    [
        (1, "cpu", [256, 256, 768, 768, 10240]),
        (1, "cuda", [256, 2048, 1024, 2048, 10240]),
        (3, "cuda", [256, 512, 1024, 1024, 10240]),
        (64, "cuda", [256, 256, 768, 768, 10240]),
    ],
)
def test_the_cache_takes_little_spare_memory(batch, device_type, expected):
    texts = [(20, 150), (20, 100_000), (600, 700), (600, 5000), (9000, 100_000)]
    device = torch.device(device_type)
    assert [steps.capacity_for(*text, batch, device) for text in texts] == expected


def hooked(model):
    model.model.norm.register_forward_hook(lambda *_: None)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
# The model's settings, a change to it, and the options of `generate`.
OBSTACLES = {
    "beam search": ({}, None, {"num_beams": 2}),
    "assisted generation": ({}, None, {"prompt_lookup_num_tokens": 2}),
    "hidden states": ({}, None, {"output_hidden_states": True}),
    "no cache": ({}, None, {"use_cache": False}),
    "another cache": ({}, None, {"cache_implementation": "static"}),
    "forward hooks": ({}, hooked, {}),
    "training mode": ({}, torch.nn.Module.train, {}),
    "reads a tensor's values": (DYNAMIC_ROPE, None, {}),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_replayed_runs_and_says_why_once(reason):
    settings, change, options = OBSTACLES[reason]
    model = nf.optimize(decoder(**settings))
    if change:
        change(model)
    inputs = prompt(model)
    expected = generate(model, inputs, disable_compile=True, **options)
    with pytest.warns(UserWarning, match=f"optimize: .*{reason}"):
        found = generate(model, inputs, **options)
    assert all(map(torch.equal, found.logits, expected.logits))
    assert torch.equal(generate(model, inputs, **options).sequences, expected.sequences)


def test_hidden_states_in_one_call_do_not_slow_the_next():
    model = nf.optimize(decoder())
    model(**prompt(model), output_hidden_states=True)
    expect_own_logits(model, prompt(model))


def test_a_forward_that_counts_its_calls_is_not_replayed():
    class Counting(torch.nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x * self.count

    model = decoder()
    model.model.norm = Counting().eval()
    with pytest.warns(UserWarning, match="changes the model's attributes"):
        generate(nf.optimize(model), prompt(model))


@pytest.mark.usefixtures("_small_caches")
def test_compiled_pieces_serve_each_size_of_cache(device):
    model = nf.optimize(decoder(device=device, num_hidden_layers=3), compile=True)
    expect_own_logits(model, prompt(model, batch=2), 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        expect_own_logits(model, prompt(model, batch=2), 8)
    small, large = (
        [node.target for node in each.module.graph.nodes if "compiled_piece" in node.name]
        for each in programs(model)
    )
    assert small == large
    assert len(set(small)) == 1


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="this PyTorch needs no mending")
def test_each_part_of_the_compiled_cpp_declares_its_own_arrays():
    mend_cpp_wrapper()
    wrapper = object.__new__(CppWrapperCpu)
    vars(wrapper).update(
        codegen_int_array_var_cache={}, declared_int_array_vars=set(), int_array_id=count()
    )
    parts = [[] for _ in range(8)]
    names = [wrapper.codegen_int_array_var("{2L}", lines.append) for lines in parts]
    assert parts == [[f"const int64_t {name}[] = {{2L}};"] for name in names]


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be a Transformers model that can generate"):
        nf.optimize(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="compile must be"):
        nf.optimize(decoder(), compile="yes")
