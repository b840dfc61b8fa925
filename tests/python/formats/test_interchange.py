"""With the compressed-tensors package, and with a real model on the Hub."""

import copy

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import needlefish as nf
from checkpoint_files import UP, describe, float_model, logits, quantized_layers
from needlefish._formats.registry import writers

pytestmark = pytest.mark.usefixtures("_one_thread")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def package():
    return pytest.importorskip("compressed_tensors", reason="needs the compressed-tensors package")


@pytest.fixture(scope="module")
def hub_name():
    try:
        huggingface_hub.hf_hub_download(REAL_MODEL, "config.json")
    except OSError:
        pytest.skip(f"needs {REAL_MODEL} from the Hugging Face Hub")
    return REAL_MODEL


@pytest.fixture(scope="module")
def real_model(hub_name):
    """Its first two blocks and first few tokens, which is quicker and no less real."""
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_name)
    del model.model.layers[2:]
    model.config.num_hidden_layers = 2
    model.resize_token_embeddings(64)
    return model


def check_against_the_package(model, folder):
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    logits(theirs)  # The package decompresses on the first call.
    layers = quantized_layers(model)
    assert layers
    for name, parameter in model.named_parameters():
        weight = layers.get(name.removesuffix(".weight"))
        # The package rounds to float32 first, which can make a tie of an NVFP4 product.
        expected = parameter if weight is None else weight.dequantize().to(model.dtype)
        assert torch.equal(theirs.get_parameter(name), expected), name
    check_activations(model, theirs)


@torch.no_grad()
def check_activations(ours, theirs, path="model.layers.1.mlp.gate_proj"):
    """The package rounds x as we do, but for dividing by 127.5 or 7.5 where we use 127 or 7."""
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    weight, layer = ours.get_submodule(path).weight, theirs.get_submodule(path)
    settings = layer.quantization_scheme.input_activations
    if "a16" in weight.scheme or weight.scheme in ("nvfp4", "mxfp4"):
        assert (settings is None) != hasattr(ours.get_submodule(path), "_unapplied")
        return
    x = torch.randn(1, 5, weight.shape[1]) * torch.logspace(-1, 1, 5)[:, None] + 0.1
    tokens = nf.quantize_activations(x, weight)
    rounded = tokens.codes.float() - (0 if tokens.zero_points is None else tokens.zero_points)
    rounded *= tokens.scales.repeat_interleave(x.shape[2] // tokens.scales.shape[2], dim=2)
    expected = forward_quantize(layer, x, "input", settings).float()
    if settings.dynamic and settings.symmetric and settings.type == "int":
        ratios = (rounded - x).norm(dim=2) / (expected - x).norm(dim=2)
        assert ((ratios - 1).abs() < 0.3).all()
    else:
        torch.testing.assert_close(rounded, expected)


@pytest.mark.parametrize(
    "scheme",
    [
        *["w4a16-g32", "w4a16-g32-zp", "w2a16-g16", "w3a16-g32-zp", "w8a16-zp", "w8a16-t-zp"],
        *["w5a16-g32-zp", "w6a16", "wfp8a16", "wfp8a16-t", "wfp8a16-b64x64", "nvfp4", "mxfp4"],
        *["w4a8", "w4a4-g32", "w8a8-azp", "w4afp8-g32", "wfp8afp8"],
    ],
)
def test_the_package_reads_what_we_wrote(package, scheme, tmp_path):
    model = float_model(dtype="bfloat16", tie_word_embeddings=True)
    nf.quantize_(model, "w8a16-g32", lambda path, _: path == UP)
    nf.quantize_(model, scheme, lambda path, _: path != "lm_head" and "o_proj" not in path)
    nf.save_pretrained(model, tmp_path)
    check_against_the_package(model, tmp_path)


def test_the_package_reads_our_block_fp8(package, tmp_path):
    model = float_model(dtype="bfloat16", hidden_size=256, intermediate_size=128)
    assert nf.save_pretrained(nf.quantize_(model, "wfp8afp8-b128x128-ag128"), tmp_path) != "fp8"
    check_against_the_package(model, tmp_path)


def compress_with_the_package(model, preset, folder):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset.removeprefix("STATIC_"), ["Linear"])
    if preset.startswith("STATIC_"):
        scheme.input_activations = quantization.QuantizationArgs(symmetric=False)
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = 64  # To divide 576.
    settings = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, settings)
    for layer in model.modules():
        if not hasattr(layer, "weight_scale"):
            continue
        groups = layer.weight.data.reshape(layer.weight_scale.numel(), -1)
        low, high = (extreme.view_as(layer.weight_scale) for extreme in groups.aminmax(dim=1))
        options = {}
        if hasattr(layer, "weight_global_scale"):
            options["global_scale"] = generate_gparam(low.min(), high.max())
            layer.weight_global_scale.data.copy_(options["global_scale"])
        scale, zero_point = calculate_qparams(low, high, scheme.weights, **options)
        layer.weight_scale.data.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zero_point)
        for name in ["input_scale", "input_global_scale"]:
            if hasattr(layer, name):
                getattr(layer, name).data.fill_(0.25)
        if preset.startswith("STATIC_"):
            layer.input_zero_point.data.fill_(-100)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.filterwarnings("ignore:.*they stay float")
@pytest.mark.parametrize(
    "preset", ["W4A16_ASYM", "W8A8", "STATIC_INT8", "FP8", "NVFP4", "MXFP4A16"]
)
def test_we_read_what_the_package_wrote_and_write_it_back(package, real_model, preset, tmp_path):
    compress_with_the_package(copy.deepcopy(real_model), preset, tmp_path / "theirs")
    model = nf.from_pretrained(tmp_path / "theirs")
    check_against_the_package(model, tmp_path / "theirs")
    # Both could agree on nonsense, were the scales above wrong.
    original = real_model.get_submodule(UP).weight.float()
    assert (quantized_layers(model)[UP].dequantize() - original).norm() < 0.15 * original.norm()

    nf.save_pretrained(model, tmp_path / "ours")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ["ours", "theirs"])
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name
    check_against_the_package(model, tmp_path / "ours")


def test_a_hub_model_is_quantised_while_loading_and_still_talks(hub_name, device):
    model = nf.from_pretrained(hub_name, device, scheme="w8a16-g64")
    pipeline = transformers.pipeline("text-generation", model, tokenizer=hub_name, device=device)
    [result] = pipeline("The capital of France is", max_new_tokens=2, do_sample=False)
    assert "Paris" in result["generated_text"]


def test_describing_a_hub_model_downloads_no_weights(hub_name, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    if huggingface_hub.is_offline_mode():
        pytest.skip("needs the Hugging Face Hub")
    description = describe(hub_name, scheme="w4a16-g64")
    assert (len(description.layers), description.problems) == (30 * 7 + 1, [])
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


@pytest.mark.parametrize(
    "scheme",
    ["w5a16-g32", "w6a16", "nf4", "wiq4a16-g32", "wbfp4a16", "w4a16-g32-min", "w4a8-g32-k8"],
)
def test_each_format_holds_a_scheme_exactly_or_refuses_it(scheme, tmp_path):
    model = nf.quantize_(float_model(hidden_size=256, intermediate_size=256), scheme)
    for format in writers():
        if format == "compressed-tensors" and scheme.startswith(("w5", "w6")):
            nf.save_pretrained(model, tmp_path / format, format=format)
            assert quantized_layers(nf.from_pretrained(tmp_path / format)) == quantized_layers(
                model
            )
            continue
        with pytest.raises(ValueError, match=f"q_proj.*({scheme}|holds only experts)"):
            nf.save_pretrained(model, tmp_path / format, format=format)
        assert not (tmp_path / format).exists()
