"""Stored data stays readable. These files are never written again: a new form gets new ones."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import needlefish as nf

DATA = Path(__file__).parent / "data"
STATE, PICKLE = DATA / "portable_v1_schemes.safetensors", DATA / "pickle_v1.pt"
N, K = 4, 20


def pattern(columns, step, limit, rows=N):
    """By formula, so that no random generator can change it."""
    return (torch.arange(1, rows * columns + 1) * step % limit).view(rows, columns).byte()


def scales(groups, dtype):
    return (pattern(groups, 5, 13) / 8 + 0.25).to(dtype)


def weights():
    """K leaves a short last group, and spare bits at the end of a 3-bit row."""
    half, channels = scales(3, torch.float16), torch.tensor([3.0, 0.7, 5.0, 1.1])
    nibbles, zero_points = pattern(K, 7, 16), pattern(3, 3, 16)
    is_kept = (torch.arange(K) + torch.arange(N)[:, None]) % 4 < 2
    sparse = torch.where(is_kept, nibbles, zero_points[:, torch.arange(K) // 8])
    static = {"input_scale": torch.tensor([0.03]), "input_zero_point": torch.tensor([-5]).int()}
    e4m3 = (pattern(2, 5, 16) + 0x30).view(torch.float8_e4m3fn)
    e8m0 = (pattern(1, 3, 8) + 124).view(torch.float8_e8m0fnu)
    make = nf.QuantizedWeight
    return {
        "w2": make("w2a16-g8-zp", pattern(K, 3, 4), half, pattern(3, 1, 4)),
        "w3": make("w3a16-g8-zp", pattern(K, 5, 8), half, pattern(3, 3, 8)),
        "fzp": make("w4a16-g8-fzp", nibbles, half, half * 3),
        "multiply": make("w4a8-g8", nibbles, half, channel_scales=channels),
        "nvfp4": make("nvfp4", nibbles, e4m3, channel_scales=channels, channel_scales_divide=True),
        "mxfp4": make("mxfp4", nibbles, e8m0),
        "fp8": make("wfp8afp8", pattern(K, 11, 127), scales(1, torch.float32)),
        "static": make("w8a8-as-azp", pattern(K, 37, 256), scales(1, torch.bfloat16), **static),
        "floats": make("w16a16", scales(K, torch.bfloat16), torch.ones(N, 1).bfloat16()),
        "sparse": make("w4a16-g8-zp-2of4", sparse, half, zero_points),
    }


def stacks():
    return [
        [
            nf.QuantizedWeight("w4a16", pattern(k, step, 16), scales(1, torch.half))
            for step in (3, 5)
        ]
        for k in (K, N // 2)
    ]


def bias():
    return torch.arange(N) / 4


def model():
    layers = {name: nf.Linear(nf.pack(q)) for name, q in weights().items()}
    return nn.ModuleDict(layers | {"experts": nf.Experts(*map(nf.pack, stacks()))})


def pickled_values():
    return {
        "weight": weights()["nvfp4"],
        "layer": nf.Linear(nf.pack(weights()["w3"]), bias(), fast_accum=True),
        "experts": nf.Experts(*map(nf.pack, stacks()), activation="geglu"),
        "tokens": nf.QuantizedActivations(pattern(K, 7, 127).char(), scales(1, torch.float32)),
    }


def test_the_state_dict_loads(device):
    def blank(*shape):
        q = nf.quantize(torch.zeros(shape[-2:]), "w8a16")
        return nf.pack(q if len(shape) == 2 else [q] * shape[0], device)

    loaded = nn.ModuleDict({name: nf.Linear(blank(N, K)) for name in weights()})
    loaded["experts"] = nf.Experts(blank(2, N, K), blank(2, N, N // 2))
    loaded.load_state_dict(safetensors.torch.load_file(STATE))
    assert {name: loaded[name].weight.unpack() for name in weights()} == weights()
    assert [loaded.experts.gate_up.unpack(), loaded.experts.down.unpack()] == stacks()


def test_the_state_dict_is_still_written_so():
    stored = safetensors.torch.load_file(STATE)
    torch.testing.assert_close(dict(model().state_dict()), stored, rtol=0, atol=0)
    assert {"experts.gate_up.1.codes", "experts.down.0.format"} <= stored.keys()
    assert json.loads(bytes(stored["nvfp4.weight.format"].tolist())) == {
        "version": 1,
        "scheme": "nvfp4",
        "shape": [N, K],
        "tensors": ["codes", "scales", "channel_scales"],
        "channel_scales_divide": True,
    }


@pytest.mark.parametrize("field", ["codes", "zero_points"])
@pytest.mark.parametrize(("name", "bits"), [("w2", 2), ("w3", 3), ("sparse", 4)])
def test_a_row_is_one_stream_of_bits(name, bits, field):
    stored = safetensors.torch.load_file(STATE)[f"{name}.weight.{field}"]
    for row, codes in zip(stored.tolist(), getattr(weights()[name], field).tolist(), strict=True):
        assert int.from_bytes(row, "little") == sum(c << bits * i for i, c in enumerate(codes))


def test_the_pickle_loads():
    found, expected = torch.load(PICKLE, weights_only=True), pickled_values()
    assert found["weight"] == expected["weight"]
    assert (found["layer"].weight.unpack(), found["layer"].fast_accum) == (weights()["w3"], True)
    assert [found["experts"].gate_up.unpack(), found["experts"].down.unpack()] == stacks()
    x, choices = scales(K, torch.float32), pattern(2, 1, 2).long()
    weight = nf.pack(weights()["multiply"])
    outputs = [
        (
            each["layer"](x),
            each["experts"](x, choices, scales(2, torch.float32)),
            nf.linear(each["tokens"], weight),
        )
        for each in (found, expected)
    ]
    torch.testing.assert_close(*outputs, rtol=0, atol=0)
