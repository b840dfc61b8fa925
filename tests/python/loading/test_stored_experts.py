"""Mixtures of experts load, are quantised and save, or are refused or left alone by name."""

import copy
import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import needlefish as nf
from checkpoint_files import awq_tensors, describe, gptq_tensors, random_weight
from command_line import run
from expert_files import (
    CONFIGS,
    EXPERTS,
    HIDDEN,
    INNER,
    TOKENS,
    Mixture,
    assert_same_logits,
    experts_of,
    float_model,
    fp8_layer,
    logits,
    packed_weights,
)

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:(from_pretrained|save_pretrained|quantize_)"),
]

CT = "compressed-tensors"
QWEN = "model.layers.1.mlp.experts"
MIXTRAL = "model.layers.1.block_sparse_moe.experts"


def refused(folder, *parts, **options):
    with pytest.raises(ValueError, match="(?s:.*)".join(map(re.escape, parts))):
        nf.from_pretrained(folder, **options)


def saved_again(model, folder, format=None):
    """Checks that it loads with the same bits. Returns the format and the stored tensors."""
    written = nf.save_pretrained(model, folder, format=format)
    again = nf.from_pretrained(folder)
    assert packed_weights(again) == packed_weights(model)
    assert torch.equal(logits(again), logits(model))
    return written, load_file(folder / "model.safetensors")


def dequantized(model, original):
    """`original`, with the weights of `model`."""
    reference = copy.deepcopy(original)
    for key, weight in packed_weights(model).items():
        if not isinstance(weight, list):
            reference.get_parameter(key).copy_(weight.dequantize())
            continue
        stack = torch.stack([expert.dequantize() for expert in weight])
        module = reference.get_submodule(key.rpartition(".")[0])
        if key.endswith("gate_up") and module.is_concatenated:
            stack = torch.cat([stack[:, 0::2], stack[:, 1::2]], dim=1)
        reference.get_parameter(f"{key}_proj").copy_(stack.mT if module.is_transposed else stack)
    return reference


@pytest.mark.parametrize(
    ("model_type", "format", "scheme", "act_order"),
    [
        ("mixtral", "gptq_v2", "w4a16-g32-zp", True),
        ("mixtral", "awq", "w4a16-g32-zp", False),
        ("mixtral", CT, "w8a16", False),
        ("qwen3_moe", "gptq", "w4a16-g32", True),
        ("qwen3_moe", "awq", "w4a16-g32-zp", False),
        ("qwen3_moe", CT, "w4a16-g32-zp", False),
    ],
)
def test_integer_experts(model_type, format, scheme, act_order, tmp_path):
    checkpoint = Mixture.integers(model_type, format, scheme, act_order)
    model = nf.from_pretrained(checkpoint.write(tmp_path / "in", shards=3))
    assert [each.gate_up.shape for each in experts_of(model)] == [(EXPERTS, 2 * INNER, HIDDEN)] * 2
    assert_same_logits(model, checkpoint.reference)

    _, tensors = saved_again(model, tmp_path / "out", format.removesuffix("_v2"))
    assert tensors.keys() == checkpoint.tensors.keys()
    for name, tensor in tensors.items():
        assert torch.equal(tensor, checkpoint.tensors[name]), name


def float_activations(model):
    """The same weights, so that logits can be compared closely."""
    for key, weight in packed_weights(model).items():
        parts = weight if isinstance(weight, list) else [weight]
        scheme = re.sub("-as|-ag128", "", parts[0].scheme.replace("afp8", "a16"))
        parts = [replace(part, scheme=scheme, input_scale=None) for part in parts]
        packed = nf.pack(parts if isinstance(weight, list) else parts[0], dtype=torch.float32)
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, torch.nn.Parameter(packed, False))
    return model


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("scheme", ["wfp8afp8-b32x128-ag128", "wfp8afp8-t-as"])
def test_fp8_experts(model_type, scheme, tmp_path):
    def make_layer(n, k, beside):
        codes, scales, values = fp8_layer(n, k, (32, 128) if by_block else (n, k))
        if by_block:
            return {"weight": codes, "weight_scale_inv": scales}, values
        static = beside.get("input_scale", (torch.rand(()) + 1) / 50)
        return {"weight": codes, "weight_scale": scales[0, 0], "input_scale": static}, values

    by_block = "-b" in scheme
    settings = {"weight_block_size": [32, 128]} if by_block else {"activation_scheme": "static"}
    checkpoint = Mixture.per_expert(model_type, {"quant_method": "fp8"} | settings, make_layer)
    model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    assert {each.down.scheme for each in experts_of(model)} == {scheme}
    _, tensors = saved_again(model, tmp_path / "out", "fp8")
    assert tensors.keys() == checkpoint.tensors.keys()
    for name, tensor in tensors.items():
        assert torch.equal(tensor.float(), checkpoint.tensors[name].float()), name
    assert_same_logits(float_activations(model), checkpoint.reference)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_fused_fp8_experts(model_type, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = {"intermediate_size": 256, "moe_intermediate_size": 256, "hidden_size": 256}
    checkpoint = Mixture.of(float_model(model_type, num_hidden_layers=1, **sizes), settings)
    for key, stack in checkpoint.reference.named_parameters():
        if stack.dim() == 3:
            layers = [fp8_layer(*stack.shape[1:], (128, 128)) for _ in stack]
            codes, scales, values = map(torch.stack, zip(*layers, strict=True))
            checkpoint.tensors |= {key: codes, f"{key}_scale_inv": scales}
            stack.copy_(values)
    model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    if model_type == "gpt_oss":  # Its blocks span gate and up, so each has half-blocks.
        with pytest.raises(ValueError, match=r"experts\.0\.gate_proj: .*share their stored scales"):
            nf.save_pretrained(model, tmp_path / "out", format="fp8")
    else:
        saved_again(model, tmp_path / "out", "fp8")
    assert_same_logits(float_activations(model), checkpoint.reference)


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_moe"])
def test_mxfp4_experts(model_type, tmp_path):
    checkpoint = Mixture.mxfp4(model_type)
    model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    assert {each.gate_up.scheme for each in experts_of(model)} == {"mxfp4"}
    assert_same_logits(model, checkpoint.reference)
    prompt = {"inputs": TOKENS[:1], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**prompt), checkpoint.reference.generate(**prompt))

    format = None if model_type == "gpt_oss" else "mxfp4"
    written, tensors = saved_again(model, tmp_path / "out", format)
    assert written == "mxfp4"
    assert tensors.keys() == checkpoint.tensors.keys()
    for name, tensor in tensors.items():
        assert torch.equal(tensor, checkpoint.tensors[name]), name


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_mixture_on_a_gpu_matches_its_dequantised_weights(model_type, tmp_path):
    checkpoint = {
        "mixtral": lambda: Mixture.integers("mixtral", "gptq_v2", "w4a16-g32-zp", act_order=True),
        "qwen3_moe": lambda: Mixture.integers("qwen3_moe", CT, "w4a16-g32"),
        "gpt_oss": Mixture.mxfp4,
    }[model_type]()
    folder, reference = checkpoint.write(tmp_path), checkpoint.reference
    model = nf.from_pretrained(folder, "cuda", torch.float16)
    assert packed_weights(model) == packed_weights(nf.from_pretrained(folder, dtype=torch.float16))

    routes = {}

    def route_as_at_first(number, _, inputs):
        """Rounding may tip a router towards another expert."""
        x, *chosen = inputs
        indices, weights = routes.setdefault(number, chosen)
        return x, indices.to(x.device), weights.to(x)

    for each in (reference, model):
        for number, layer in enumerate(each.model.layers):
            layer.mlp.experts.register_forward_pre_hook(partial(route_as_at_first, number))
    exact = logits(reference)
    rounded = logits(reference.to("cuda", torch.float16)).cpu()
    # Each token may differ by as much as rounding to this type makes the worst one do.
    allowed = 3 * (rounded - exact).norm(dim=-1).max()
    assert allowed < 0.05 * exact.norm(dim=-1).min()
    for found in (logits(model), logits(nf.fuse(model))):
        assert (found.cpu() - exact).norm(dim=-1).max() <= allowed


def test_transformers_reads_the_mxfp4_that_is_saved(tmp_path):
    original = float_model("gpt_oss")
    model = nf.quantize_(copy.deepcopy(original), "mxfp4", lambda name, _: "experts" in name)
    nf.save_pretrained(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert_same_logits(model, theirs.float())


def test_mxfp4_holds_only_experts(tmp_path):
    model = nf.quantize_(float_model("gpt_oss"), "mxfp4")
    with pytest.raises(ValueError, match=r"self_attn\.q_proj: mxfp4 holds only experts"):
        nf.save_pretrained(model, tmp_path, format="mxfp4")
    assert saved_again(model, tmp_path)[0] == CT


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("mixtral", "w4a16-g32-zp"), ("qwen3_moe", "nvfp4"), ("gpt_oss", "wfp8a16-t")],
)
def test_float_experts_are_quantised_in_place_or_as_they_load(model_type, scheme, fused, tmp_path):
    original = float_model(model_type)
    original.save_pretrained(tmp_path / "float", save_original_format=not fused)
    model = copy.deepcopy(original)
    module, calls = model.model.layers[0].mlp.experts, []
    module.register_forward_hook(lambda *_: calls.append(1))
    nf.quantize_(model, scheme)
    assert experts_of(model)[0] is module
    reference = dequantized(model, original)
    assert_same_logits(model, reference)
    assert calls == [1]
    for key, stack in original.named_parameters():
        assert (reference.get_parameter(key) - stack).norm() <= 0.12 * stack.norm()

    loaded = nf.from_pretrained(tmp_path / "float", scheme=scheme)
    assert packed_weights(loaded) == packed_weights(model)
    assert torch.equal(logits(loaded), logits(model))
    assert saved_again(loaded, tmp_path / "loaded")[0] == CT
    saved_again(model, tmp_path / "converted")
    planned = describe(tmp_path / "float", scheme=scheme).nbytes
    assert planned == sum(each.nbytes for each in loaded.parameters())


@pytest.mark.parametrize(
    ("name", "activation"),
    [("swish", "swiglu"), ("gelu", "geglu"), ("gelu_pytorch_tanh", "geglu_tanh")],
)
def test_the_activation_is_the_models(name, activation):
    original = float_model("mixtral", hidden_act=name)
    model = nf.quantize_(copy.deepcopy(original), "w8a16")
    assert experts_of(model)[0].activation == activation
    assert_same_logits(model, dequantized(model, original))


def with_another_limit(experts):
    experts.limit = 10.0


def with_another_forward(experts):
    class Doubled(type(experts)):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    experts.__class__ = type("DoubledExperts", (Doubled,), {})


def with_another_tensor(experts):
    experts.register_buffer("gain", torch.ones(1))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_another_limit, "the gate of GptOssExperts is none of"),
        (with_another_forward, "DoubledExperts has a forward of its own"),
        (with_another_tensor, "GptOssExperts holds .*gain"),
    ],
)
def test_experts_that_compute_something_else_are_left_alone(change, reason):
    original = float_model("gpt_oss")
    change(original.model.layers[1].mlp.experts)
    with pytest.warns(UserWarning, match=f"left these experts alone, because {reason}.*'{QWEN}'"):
        model = nf.quantize_(copy.deepcopy(original), "w8a16")
    assert len(experts_of(model)) == 1
    assert_same_logits(model, dequantized(model, original))


def test_a_checkpoint_of_such_experts_is_refused_or_stays_float(tmp_path):
    quantized = Mixture.integers("mixtral", "gptq", "w4a16", hidden_act="relu")
    refused(quantized.write(tmp_path / "gptq"), "experts.0.w1", "the gate of MixtralExperts")
    quantized.reference.save_pretrained(tmp_path / "float")
    with pytest.warns(UserWarning, match=r"experts \(and 1 more\) stays float: the gate of"):
        model = nf.from_pretrained(tmp_path / "float", scheme="w8a16")
    assert not experts_of(model)
    saved_again(model, tmp_path / "out")


def test_routers_that_are_linear_layers_stay_float(tmp_path):
    sizes = {"num_experts": EXPERTS, "moe_intermediate_size": 32}
    original = float_model("qwen2_moe", shared_expert_intermediate_size=32, **sizes)
    original.save_pretrained(tmp_path)
    loaded = nf.from_pretrained(tmp_path, scheme="w8a16")
    for model in (loaded, nf.quantize_(copy.deepcopy(original), "w8a16")):
        block = model.model.layers[0].mlp
        assert type(block.shared_expert_gate) is torch.nn.Linear
        assert isinstance(block.shared_expert.gate_proj, nf.Linear)
        assert isinstance(block.experts, nf.Experts)
        assert_same_logits(model, dequantized(model, original))


def test_a_quantised_router_is_dequantised(tmp_path):
    checkpoint = Mixture.integers("mixtral", CT, "w8a16")
    router = random_weight("w8a16", EXPERTS, HIDDEN)
    checkpoint.put("model.layers.1.block_sparse_moe.gate", CT, router)
    checkpoint.reference.model.layers[1].mlp.gate.weight.copy_(router.dequantize())
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp\.gate\.weight: a router runs as floats"):
        model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    assert_same_logits(model, checkpoint.reference)
    _, tensors = saved_again(model, tmp_path / "out")
    assert "model.layers.1.block_sparse_moe.gate.weight" in tensors


@pytest.mark.parametrize("format", [CT, "gptq"])
def test_layers_of_experts_may_differ_in_scheme_or_stay_float(format, tmp_path):
    model = float_model("mixtral", num_hidden_layers=3)
    nf.quantize_(model, "w8a16-g32", lambda name, _: name == QWEN)
    nf.quantize_(model, "w4a16-g32", lambda name, _: ".0." in name)
    _, tensors = saved_again(model, tmp_path, format)
    assert "model.layers.2.block_sparse_moe.experts.3.w2.weight" in tensors
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    left = settings["ignore"] if format == CT else settings["dynamic"]
    patterns = [each.partition(":")[2] for each in left if each.startswith(("re:", "-:"))]
    for layer, is_float in [(1, False), (2, True)]:
        path = f"model.layers.{layer}.block_sparse_moe.experts.3.w2"
        assert any(re.match(pattern, path) for pattern in patterns) == is_float


def test_one_expert_may_have_plain_zero_points_or_order(tmp_path):
    for format, encode in [("awq", awq_tensors), ("gptq_v2", lambda q: gptq_tensors(q, 2))]:
        checkpoint = Mixture.integers("qwen3_moe", format, "w4a16-g32-zp", format != "awq")
        plain = random_weight("w4a16-g32", HIDDEN, INNER)
        checkpoint.put_tensors(f"{QWEN}.0.down_proj", encode(plain))
        checkpoint.reference.get_parameter(f"{QWEN}.down_proj")[0] = plain.dequantize()
        model = nf.from_pretrained(checkpoint.write(tmp_path / format))
        assert_same_logits(model, checkpoint.reference)
        saved_again(model, tmp_path / f"{format}-out", format.removesuffix("_v2"))


def test_scales_of_activations_that_stay_float_are_kept(tmp_path):
    checkpoint = Mixture.integers("qwen3_moe", CT, "w4a16-g32")
    inputs = {"num_bits": 6, "strategy": "tensor"}
    checkpoint.settings["config_groups"]["group_0"]["input_activations"] = inputs
    paths = [name.removesuffix(".weight_packed") for name in checkpoint.tensors if "packed" in name]
    scales = {f"{path}.input_scale": torch.rand(1) for path in paths}
    checkpoint.tensors |= scales
    with pytest.warns(UserWarning, match="no scheme quantises activations as the checkpoint"):
        _, tensors = saved_again(
            nf.from_pretrained(checkpoint.write(tmp_path / "in")), tmp_path / "out"
        )
    assert all(torch.equal(tensors[name], scale) for name, scale in scales.items())


def test_faults_in_one_expert(tmp_path):
    whole = Mixture.integers("mixtral", "gptq", "w4a16-g32", act_order=True)
    up = f"{MIXTRAL}.2.w3"
    layer = gptq_tensors(random_weight("w4a16-g32", INNER, HIDDEN, act_order=True), 1)

    def refuses(path, tensors, *parts, **settings):
        checkpoint = replace(whole, config=copy.deepcopy(whole.config), tensors=dict(whole.tensors))
        checkpoint.put_tensors(path, tensors)
        checkpoint.settings.update(settings)
        refused(checkpoint.write(tmp_path), "model.safetensors: ", *parts)

    refuses(up, {}, f"{up}: is missing")
    refuses(up, {"qweight": layer["qweight"]}, f"{up}.scales: is missing")
    refuses(up, layer | {"scales": layer["scales"][:1]}, f"{up}.scales: the config makes its shape")
    refuses(up, layer | {"lora": torch.ones(1)}, f"{up}.lora: is no part")
    refuses(f"{up}.lora_A", {"weight": torch.ones(1)}, f"is no part of the experts {MIXTRAL}")
    refuses(up, layer | {"bias": torch.ones(INNER)}, f"{up}.bias: the config has no use")
    refuses(up, layer, f"{up}.qweight: an expert's gate and up", "group_index")
    refuses(up, {"weight": torch.ones(INNER, HIDDEN)}, f"{up}: is float")
    refuses(f"{MIXTRAL}.{EXPERTS}.w3", layer, f"the config makes {EXPERTS} experts")
    refuses(up.removeprefix("model."), layer, "is a second copy")
    refuses(MIXTRAL + ".gate_up_proj", layer, "is a second copy")
    wider = gptq_tensors(random_weight("w8a16-g32", INNER, HIDDEN, act_order=True), 1)
    refuses(up, wider, f"{up}.qweight: ", "quantised alike", dynamic={up: {"bits": 8}})
    whole.config["quantization_config"] = None
    assert any("experts are quantised, but no config" in each for each in problems(whole, tmp_path))


def problems(checkpoint, folder):
    return describe(checkpoint.write(folder)).problems


def test_faults_in_fused_experts(tmp_path):
    whole = Mixture.mxfp4()
    blocks, scales, bias = (f"{QWEN}.down_proj_{end}" for end in ("blocks", "scales", "bias"))
    for changes, cause in [
        ({blocks: None, scales: None}, f"{QWEN}.down_proj: is missing"),
        ({scales: None}, f"{QWEN}.down_proj.scales: is missing"),
        ({bias: None}, f"{bias}: is missing"),
        ({scales: whole.tensors[scales][1:]}, f"{scales}: the config makes {EXPERTS} experts"),
        ({blocks: whole.tensors[blocks][:, 1:]}, f"{blocks}[0]: the config makes its shape"),
        ({scales: torch.full_like(whole.tensors[scales], 255)}, f"{scales}[0]: "),
    ]:
        tensors = {name: t for name, t in (whole.tensors | changes).items() if t is not None}
        refused(replace(whole, tensors=tensors).write(tmp_path), cause)


def test_experts_that_the_config_does_not_describe_are_not_saved(tmp_path):
    model = nf.quantize_(float_model("mixtral"), "w8a16")
    experts_of(model)[1].activation = "geglu"
    with pytest.raises(ValueError, match=f"{QWEN}: the config makes .*swiglu.* got .*geglu"):
        nf.save_pretrained(model, tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_fused_model_saves_under_its_original_names(model_type, tmp_path):
    model = nf.quantize_(float_model(model_type), "w4a16-g32")
    nf.save_pretrained(model, tmp_path / "apart")
    assert "model.layers.0.self_attn.q_proj" not in nf.not_fused(nf.fuse(model))
    nf.save_pretrained(model, tmp_path / "fused")
    for file in (tmp_path / "apart").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes(), file.name


def test_transformers_reads_the_experts_that_are_saved(tmp_path):
    original = float_model("qwen3_moe", dtype="bfloat16")
    model = nf.quantize_(copy.deepcopy(original), "w4a16-g32")
    nf.save_pretrained(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for key, stack in dequantized(model, original).named_parameters():
        if stack.dim() == 3:
            assert torch.equal(theirs.get_parameter(key), stack), key


def test_biases_follow_a_gate_that_is_stored_above_up(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": HIDDEN, "intermediate_size": INNER, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 1, "num_local_experts": EXPERTS, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model("openai_privacy_filter", **sizes)
    original = transformers.AutoModelForTokenClassification.from_config(config)
    for parameter in original.eval().requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    original.save_pretrained(tmp_path / "float")
    loaded = nf.from_pretrained(tmp_path / "float", scheme="w8a16")
    assert experts_of(loaded)[0].activation == "swiglu_clamped"
    assert_same_logits(loaded, dequantized(loaded, original))
    saved_again(loaded, tmp_path / "out")


def test_stacks_that_older_checkpoints_store_transposed(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": HIDDEN, "moe_intermediate_size": INNER}
    text = sizes | {"num_hidden_layers": 1, "num_experts": EXPERTS, "num_experts_per_tok": 2}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": HIDDEN, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    checkpoint = Mixture.of(model, None)
    checkpoint.config["architectures"] = [type(model).__name__]
    checkpoint.tensors |= {k: t.mT for k, t in checkpoint.tensors.items() if ".experts." in k}
    loaded = nf.from_pretrained(checkpoint.write(tmp_path / "float"), scheme="w8a16")
    assert experts_of(loaded)
    assert packed_weights(loaded) == packed_weights(nf.quantize_(model, "w8a16"))
    saved_again(loaded, tmp_path / "out")


def test_a_loaded_mixture_compiles_whole(tmp_path):
    model = nf.from_pretrained(Mixture.mxfp4().write(tmp_path), dtype=torch.bfloat16)
    block, x = model.model.layers[0].mlp, torch.randn(1, 5, HIDDEN).bfloat16()
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0], block(x)[0])


def test_a_failure_in_the_experts_changes_no_layer():
    model = float_model("qwen3_moe")
    model.get_parameter(f"{QWEN}.down_proj")[2, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"layer '{QWEN}'"):
        nf.quantize_(model, "w4a16")
    assert not packed_weights(model)


def test_experts_that_accelerate_has_hooked():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model = float_model("mixtral")
    expected = logits(nf.quantize_(copy.deepcopy(model), "w8a16"))
    add_hook_to_module(model.get_submodule(QWEN), AlignDevicesHook("cpu"))
    assert torch.equal(logits(nf.quantize_(model, "w8a16")), expected)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_commands(model_type, tmp_path):
    float_model(model_type).save_pretrained(tmp_path / "float")
    assert re.search(r"down_proj +2 +float +4 of 64 x 96", run("check", tmp_path / "float").out)
    arguments = (tmp_path / "float", tmp_path / "out", "--scheme", "w4a16-g32", "--format", "gptq")
    assert "2 layers of experts" in run("quantize", *arguments).out
    assert "will run on cuda:0" in run("check", tmp_path / "out", "--device", "cuda").out
    table = run("check", tmp_path / "out", "--device", "cpu").out
    assert re.search(
        r"\{0-1\}\.\w+\.experts\.gate_up_proj +2 +gptq +w4a16-g32 +4 of 192 x 64", table
    )
