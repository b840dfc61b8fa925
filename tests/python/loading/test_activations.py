"""`activations` has a checkpoint's layers quantise their inputs, and changes no weight."""

from dataclasses import replace

import pytest

import needlefish as nf
from checkpoint_files import UP, Checkpoint, float_model, quantized_layers
from command_line import run
from gguf_files import LOGITS, TYPES, WRITTEN, GgufFile, Type, last_logits

pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("error:from_pretrained", "ignore:.*no scheme holds IQ3_S"),
]


def test_every_layer_of_a_gguf_file_takes_them_unless_it_is_ignored():
    ignored = "model.layers.1.self_attn.v_proj"
    with pytest.raises(ValueError, match="v_proj: in mxfp4, it needs ignore"):
        nf.from_pretrained(TYPES, activations="a8")
    stored = quantized_layers(nf.from_pretrained(TYPES))
    found = quantized_layers(nf.from_pretrained(TYPES, activations="a8", ignore=[ignored]))
    assert found.pop(ignored) == stored.pop(ignored)
    assert found == {p: replace(w, scheme=w.scheme.replace("a16", "a8")) for p, w in stored.items()}


def test_experts_take_them():
    model = nf.from_pretrained(WRITTEN / "mixtral.gguf", activations="a8-azp")
    experts = model.model.layers[0].mlp.experts
    assert experts.gate_up.scheme == experts.down.scheme == "w8a8-g32-azp"
    assert 0 < (last_logits(model) - LOGITS["mixtral"]).norm() < 0.05 * LOGITS["mixtral"].norm()


def test_a_tied_head_keeps_floats_in_place_of_fp8(tmp_path):
    path = GgufFile.read("llama3").convert(Type.Q4_0).write(tmp_path / "model.gguf")
    model, expected = (
        nf.from_pretrained(path, activations="afp8"),
        last_logits(nf.from_pretrained(path)),
    )
    assert model.lm_head.weight.scheme == "w4a16-g32"
    assert model.model.layers[0].mlp.up_proj.weight.scheme == "w4afp8-g32"
    assert 0 < (last_logits(model) - expected).norm() < 0.1 * expected.norm()


def test_gptq_takes_them_and_is_saved_with_them(tmp_path):
    checkpoint = Checkpoint.make()
    model = nf.from_pretrained(checkpoint.write(tmp_path / "gptq"), activations="a8")
    weight = checkpoint.weights[UP]
    assert quantized_layers(model)[UP] == replace(weight, scheme=weight.scheme.replace("a16", "a8"))
    nf.save_pretrained(model, tmp_path / "saved")
    again = nf.from_pretrained(tmp_path / "saved", activations="a8-azp")  # They have their own.
    assert quantized_layers(again) == quantized_layers(model)


def test_the_commands_take_them():
    options = (WRITTEN / "llama.gguf", "--activations", "a8", "--device", "cpu")
    assert "w8a8-g32" in run("check", *options).out
    assert (
        "8 layers in w8a8-g32"
        in run("generate", *options, "--prompt", "a", "--max-new-tokens", 1).err
    )


def test_what_cannot_take_them_is_refused(tmp_path):
    float_model().save_pretrained(tmp_path)
    for options, message in (
        ({"activations": "a8"}, "needs a quantised checkpoint"),
        ({"activations": "a8", "scheme": "w4a16"}, "a scheme has its own activations"),
        ({"activations": "int8"}, "activations must be 'a8'"),
    ):
        with pytest.raises(ValueError, match=message):
            nf.from_pretrained(tmp_path, **options)
