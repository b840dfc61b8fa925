"""A format that is one class and one row loads, saves and is described, for experts too."""

from typing import ClassVar

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import needlefish as nf
from checkpoint_files import describe
from expert_files import float_model, logits
from needlefish._core.scheme import INTEGERS, Scheme
from needlefish._files.header import FLOAT_TYPES
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.writer import Writer
from needlefish._formats.registry import FORMATS

SCHEME = Scheme(INTEGERS[8])


class ColumnsWriter(Writer):
    def __init__(self, layers, float_paths):
        for layer in layers:
            if layer.scheme != SCHEME:
                raise ValueError(f"{layer.path}: columns holds {SCHEME}, got {layer.scheme}")
        self.config = {"quant_method": "columns", "columns_version": 1}

    def tensors(self, layer, weight):
        return {"columns": weight.codes.T.contiguous(), "steps": weight.scales.flatten().clone()}


class Columns(Format):
    """Its 8-bit codes are stored as [K, N], which no layout in C++ decodes."""

    name = "columns"
    layout_keys = ("columns_version",)
    parts: ClassVar = {"columns": Part("codes", 1, True), "steps": Part("scales", 0, True)}
    writer = ColumnsWriter

    def __init__(self, settings):
        settings.bits("columns_version", allowed=(1,))

    def take(self, layer):
        layer.scheme, layer.scale_type = SCHEME, layer.float_type("steps")
        layer.arrays["codes"] = layer.take("columns", ["U8"], (layer.k, layer.n))
        layer.arrays["scales"] = layer.take("steps", FLOAT_TYPES, (layer.n,))
        layer.decoder = decode


def decode(layer, arrays):
    return nf.QuantizedWeight(str(layer.scheme), arrays["codes"].T, arrays["scales"][:, None])


@pytest.fixture
def model():
    FORMATS.append(Columns)
    yield nf.quantize_(float_model("mixtral"), str(SCHEME))
    FORMATS.remove(Columns)


def test_its_linear_layers_and_experts_are_saved_described_and_loaded(model, tmp_path):
    assert nf.save_pretrained(model, tmp_path, format="columns") == "columns"
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["model.layers.0.block_sparse_moe.experts.3.w2.columns"].shape == (96, 64)
    layers = [layer for layer in describe(tmp_path).layers if layer.scheme]
    assert {(layer.format, layer.experts) for layer in layers} == {("columns", 0), ("columns", 4)}
    assert torch.equal(logits(nf.from_pretrained(tmp_path)), logits(model))


def test_transformers_is_kept_from_loading_it_as_a_float_model(model, tmp_path):
    nf.save_pretrained(model, tmp_path, format="columns")
    with pytest.raises(ValueError, match="would skip COLUMNS's weights"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_its_settings_stay_behind_when_it_is_saved_in_another_format(model, tmp_path):
    nf.save_pretrained(model, tmp_path / "columns", format="columns")
    nf.save_pretrained(nf.from_pretrained(tmp_path / "columns"), tmp_path / "gptq", format="gptq")
    assert "columns_version" not in (tmp_path / "gptq/config.json").read_text()
    assert torch.equal(logits(nf.from_pretrained(tmp_path / "gptq")), logits(model))


def test_a_bad_value_is_blamed_on_its_tensor(model, tmp_path):
    nf.save_pretrained(model, tmp_path, format="columns")
    stored = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    stored["model.layers.0.self_attn.o_proj.steps"][5] = torch.inf
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"o_proj\.steps: scales must be finite, got inf at row 5"):
        nf.from_pretrained(tmp_path)
