"""State dicts and pickles, which hold the portable form."""

import io
import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import needlefish as nf
from operands import DECODERS, ROADS, SCHEMES, random_weight
from problems import problem

GOLDEN = Path(__file__).parents[1] / "data" / "portable_v1.safetensors"


def model_of(q, device="cpu", bias=None):
    bias = torch.zeros(q.shape[0], dtype=torch.float16) if bias is None else bias.clone()
    return torch.nn.Sequential(nf.Linear(nf.pack(q, device), bias.to(device)))


def act_order_weight():
    index = torch.randint(6, (67,), dtype=torch.int32)
    return random_weight("w4a16-g16-zp", 5, 67, torch.float16, group_index=index, groups=7)


def test_a_state_dict_goes_through_safetensors_to_another_device(device):
    p, other = (problem(device, torch.float16, 3, 72, 257) for _ in range(2))
    stored = safetensors.torch.save(model_of(p.q, "cpu", p.bias).state_dict())
    model = model_of(other.q, device)
    address = model[0].weight._bytes.data_ptr()
    model.load_state_dict(safetensors.torch.load(stored))
    assert model[0].weight._bytes.data_ptr() == address
    p.expected.check(model(p.x))
    assert safetensors.torch.save(model.state_dict()) == stored


def test_a_state_dict_is_plain_and_bit_packed():
    state = model_of(act_order_weight()).state_dict()
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    del state["0.weight.format"]
    assert {key: (list(tensor.shape), tensor.dtype) for key, tensor in state.items()} == {
        "0.weight.codes": ([5, 34], torch.uint8),
        "0.weight.scales": ([5, 7], torch.float16),
        "0.weight.zero_points": ([5, 4], torch.uint8),
        "0.weight.group_index": ([67], torch.int32),
        "0.bias": ([5], torch.float16),
    }


@pytest.mark.parametrize("channel_scales", ["none", "multiply", "divide"])
def test_every_scheme_survives_a_state_dict(device, channel_scales):
    model = model_of(act_order_weight(), device)
    for scheme in SCHEMES:
        q = random_weight(scheme, 5, 67, torch.bfloat16, channel_scales=channel_scales)
        stored = safetensors.torch.save(model_of(q).state_dict())
        model.load_state_dict(safetensors.torch.load(stored))
        assert model[0].weight.unpack() == q


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (
            "w2a16-g16-zp",
            {
                "codes": (17, torch.uint8),
                "scales": (5, torch.float16),
                "zero_points": (2, torch.uint8),
            },
        ),
        (
            "w3a16-g16-fzp",
            {
                "codes": (26, torch.uint8),
                "scales": (5, torch.float16),
                "zero_points": (5, torch.float16),
            },
        ),
        ("mxfp4", {"codes": (34, torch.uint8), "scales": (3, torch.uint8)}),
        (
            "nvfp4",
            {
                "codes": (34, torch.uint8),
                "scales": (5, torch.uint8),
                "channel_scales": (4, torch.float32),
            },
        ),
    ],
)
def test_the_portable_form_of_other_schemes(scheme, expected):
    state = nf.Linear(nf.pack(random_weight(scheme, 4, 67, torch.float16))).state_dict()
    fields = json.loads(bytes(state.pop("weight.format").tolist()))
    assert {
        key.removeprefix("weight."): (t.shape[-1], t.dtype) for key, t in state.items()
    } == expected
    assert fields.get("channel_scales_divide", False) == (scheme == "nvfp4")


def test_lost_channel_scales_are_noticed():
    model = model_of(random_weight("nvfp4", 5, 67, None))
    state = model.state_dict()
    del state["0.weight.channel_scales"]
    with pytest.raises(RuntimeError, match=r"lists the tensors .*channel_scales"):
        model.load_state_dict(state, strict=False)


@pytest.mark.parametrize("scheme", [*ROADS, "w4a4-g32-as-azp", "wfp8afp8-t-as"])
def test_quantised_activations_survive_a_state_dict_and_a_pickle(device, scheme):
    q = random_weight(scheme, 5, 200, torch.bfloat16)
    model = model_of(random_weight(scheme, 5, 200, torch.bfloat16), device)
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(model_of(q).state_dict())))
    model[0].fast_accum = True
    twin = torch.load(saved(model[0].half()), weights_only=True)
    assert (twin.weight.unpack(), twin.fast_accum) == (q, True)
    assert pickle.loads(pickle.dumps(q)) == q


@pytest.mark.parametrize("name", ["input_scale", "input_zero_point"])
def test_a_lost_static_scale_is_noticed(name):
    model = model_of(random_weight("w8a8-as-azp", 5, 67, torch.float16))
    state = model.state_dict()
    del state[f"0.weight.{name}"]
    with pytest.raises(RuntimeError, match=rf"lists the tensors .*{name}"):
        model.load_state_dict(state, strict=False)


def test_loading_brings_its_own_scheme(device):
    q = act_order_weight()
    model = model_of(random_weight("w4a16", 5, 67, torch.bfloat16), device)
    model.load_state_dict(model_of(q).state_dict())
    weight = model[0].weight
    assert (weight.unpack(), weight.device.type, weight.dtype) == (q, device, torch.bfloat16)


def golden_weights():
    """What the golden file holds, by formula so that no random generator can change it."""

    def pattern(rows, columns, step):
        return (torch.arange(rows * columns) * step % 16).view(rows, columns).to(torch.uint8)

    scales = (torch.arange(15.0).view(3, 5) - 6) / 7
    return {
        "per_channel": nf.QuantizedWeight("w4a16", pattern(3, 7, 3), scales[:, :1]),
        "grouped": nf.QuantizedWeight("w4a16-g16", pattern(3, 40, 5), scales[:, :3].bfloat16()),
        "act_order": nf.QuantizedWeight(
            "w4a16-g8-zp",
            pattern(3, 33, 7),
            scales.half(),
            pattern(3, 5, 11),
            (torch.arange(33) * 3 % 4).int(),
        ),
    }


def test_version_1_stays_readable(device):
    weights = golden_weights()
    model = torch.nn.ModuleDict(
        {
            name: nf.Linear(nf.pack(nf.quantize(torch.zeros(q.shape), "w4a16"), device))
            for name, q in weights.items()
        }
    )
    state = safetensors.torch.load_file(GOLDEN)
    assert state["per_channel.weight.codes"][0].tolist() == [0x30, 0x96, 0xFC, 0x02]
    model.load_state_dict(state)
    assert {name: layer.weight.unpack() for name, layer in model.items()} == weights


def header(**changes):
    def change(tensor):
        fields = {**json.loads(bytes(tensor.tolist())), **changes}
        return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("format", header(version=2), "reads version 1 .* got 2"),
        ("format", header(scheme="w9"), 'scheme: .* got "w9"'),
        ("format", header(shape=[5, 2**70]), "format must be JSON"),
        ("format", header(shape=[5, 1e999]), "format must be JSON"),
        ("format", header(shape=[5, 70]), r"codes: .* 35 bytes, got shape \[5, 34\]"),
        ("format", header(shape=[6, 67]), "N = 6 rows, got 5"),
        ("format", lambda t: t[:-3], "format must be JSON"),
        ("format", lambda t: t.half(), "uint8 vector .* got torch.float16"),
        ("format", None, r"\['format'\] must be present"),
        ("codes", None, r"\['codes'\] must be present"),
        ("codes", lambda t: t.half(), "codes: .* uint8, got float16"),
        ("scales", lambda t: t[:4], r"N = 5, got \[4, 7\]"),
        ("scales", lambda t: t[0], r"\[N, G\], got \[7\]"),
        ("scales", lambda t: t / 0, "finite"),
        ("zero_points", None, "lists the tensors .*zero_points"),
        ("group_index", None, "lists the tensors .*group_index"),
        ("group_index", lambda t: t + 7, "from 0 to G - 1 = 6"),
    ],
)
def test_a_damaged_state_is_refused_even_when_not_strict(name, damage, message):
    state = model_of(act_order_weight()).state_dict()
    tensor = state.pop(f"0.weight.{name}")
    if damage:
        state[f"0.weight.{name}"] = damage(tensor)
    q = act_order_weight()
    model = model_of(q)
    with pytest.raises(RuntimeError, match=rf"0\.weight: .*{message}"):
        model.load_state_dict(state, strict=False)
    assert model[0].weight.unpack() == q


def test_states_of_other_models():
    q = random_weight("w4a16", 5, 68, torch.float16)
    model = model_of(q)
    with pytest.raises(RuntimeError, match=r"must be \[5, 68\], got \[5, 67\]"):
        model.load_state_dict(model_of(replace(q, codes=q.codes[:, :67])).state_dict())
    with pytest.raises(RuntimeError, match="before calling quantize_"):
        model.load_state_dict(
            torch.nn.Sequential(torch.nn.Linear(68, 5)).state_dict(), strict=False
        )
    missing, unexpected = model.load_state_dict({"0.weight.extra": torch.ones(1)}, strict=False)
    assert missing == ["0.weight.format", "0.weight.codes", "0.weight.scales", "0.bias"]
    assert unexpected == ["0.weight.extra"]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("scheme", [*DECODERS, "w8a8-t-as"])
def test_pickles(device, scheme):
    p = problem(device, torch.float16, 3, 72, 256, scheme)
    layer = nf.Linear(p.weight, p.bias.clone())
    for twin in (pickle.loads(pickle.dumps(layer)), torch.load(saved(layer), weights_only=True)):
        assert isinstance(twin.weight, torch.nn.Parameter)
        p.expected.check(twin(p.x))
    assert torch.load(saved(p.q), weights_only=True) == p.q == pickle.loads(pickle.dumps(p.q))


def test_a_pickle_holds_no_layout_and_obeys_map_location(device):
    q = act_order_weight()
    weight = nf.pack(q, device, torch.bfloat16)
    assert weight._layout.encode() not in pickle.dumps(weight)
    on_host = torch.load(saved(weight), map_location="cpu", weights_only=True)
    assert (on_host.unpack(), on_host.device.type, on_host.dtype) == (q, "cpu", torch.bfloat16)
    back = torch.load(saved(on_host), map_location=device, weights_only=True)
    assert (back.unpack(), back.device.type) == (q, device)


def test_a_pickle_whose_tensors_hold_other_bytes_is_refused():
    weight = nf.pack(act_order_weight())
    codes = bytes(nf.Linear(weight).state_dict()["weight.codes"].flatten().tolist())
    with pytest.raises(ValueError, match="checksum must be"):
        pickle.loads(pickle.dumps(weight).replace(codes, codes[::-1]))


@pytest.mark.parametrize("scheme", ["w8a8-azp", "wfp8afp8"])
def test_quantised_activations_load_with_weights_only(scheme):
    weight = nf.pack(random_weight(scheme, 5, 64, torch.float16))
    shared = nf.quantize_activations(torch.randn(3, 64), weight)
    twin = torch.load(saved(shared), weights_only=True)
    assert torch.equal(nf.linear(twin, weight), nf.linear(shared, weight))
