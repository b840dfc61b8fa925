"""`load_state_dict` under a CUDA graph: the graph sees the new state, or loading raises."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F

import needlefish as nf
from needlefish._core import captures
from problems import capture

KINDS = ["layer", "experts", "fused"]


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(128, 64), torch.nn.Linear(128, 64)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Mixture(torch.nn.Module):
    def __init__(self, scheme, scale_type):
        super().__init__()

        def stack(n, dtype):
            weights = (0.1 * torch.randn(2, n, 128)).to(dtype)
            return nf.pack([nf.quantize(each, scheme) for each in weights])

        # Only the second weight can differ in layout, so a refusal must spare the first.
        self.experts = nf.Experts(stack(256, torch.bfloat16), stack(128, scale_type))
        self.register_buffer("index", torch.tensor([[0], [1], [1]]), persistent=False)

    def forward(self, x):
        return self.experts(x, self.index, torch.ones_like(x[:, :1]))


def make(kind, device, scheme="w4a16-g32", scale_type=torch.bfloat16):
    if kind == "experts":
        model = Mixture(scheme, scale_type)
    elif kind == "fused":
        model = nf.fuse(nf.quantize_(Gated().to(scale_type), scheme))
        assert not nf.not_fused(model)
    else:
        model = nf.quantize_(torch.nn.Sequential(torch.nn.Linear(128, 64)).to(scale_type), scheme)
    return model.to(device, torch.bfloat16).requires_grad_(False)


class HostGraph:
    """For the CPU: it keeps the weights that it was given, and reports them as operators do."""

    def __init__(self, model, x):
        self.model = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        self.x, self.y = x, model(x)
        weights = (each for each in model.parameters() if isinstance(each, nf.PackedWeight))
        captures._addresses.update(each._bytes.data_ptr() for each in weights)

    def replay(self):
        self.y.copy_(self.model(self.x))


@pytest.fixture
def record(device, monkeypatch):
    """Captures a model's call, and returns the graph and its output."""
    monkeypatch.setattr(captures, "_addresses", set())
    if device == "cuda":
        return lambda model, x: capture(lambda: model(x))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", HostGraph)
    return lambda model, x: (graph := HostGraph(model, x), graph.y)


@pytest.fixture
def x(device):
    return torch.randn(3, 128).to(device, torch.bfloat16)


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_sees_a_state_of_the_same_layout(device, record, x, kind):
    model, other = make(kind, device), make(kind, device)
    graph, y = record(model, x)
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("change", "assign", "cause"),
    [
        ({"scale_type": torch.float16}, False, "the layout .*:float16:.* in place of .*:bfloat16:"),
        ({"scheme": "w8a16"}, False, "the layout .*w8a16"),
        ({}, True, "assign=True"),
    ],
)
def test_a_state_that_a_graph_would_miss_is_refused_whole(
    device, record, x, kind, change, assign, cause
):
    model, other = make(kind, device), make(kind, device, **change)
    before = model(x)
    graph, y = record(model, x)
    with pytest.raises(RuntimeError, match=f"captured CUDA graph to see it, got {cause}"):
        model.load_state_dict(other.state_dict(), assign=assign)
    graph.replay()
    assert torch.equal(y, before)
    assert torch.equal(model(x), before)


def test_a_bias_alone_cannot_be_assigned(device, record, x):
    model = make("layer", device)
    _graph = record(model, x)
    with pytest.raises(RuntimeError, match=r"0\.bias must be overwritten in place"):
        model.load_state_dict({"0.bias": model[0].bias + 1}, strict=False, assign=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_no_graph_reads_takes_any_state(device, record, x, kind):
    captured, model, other = make(kind, device), make(kind, device), make(kind, device, "w8a16")
    _graph = record(captured, x)
    for each in (model, copy.deepcopy(captured)):
        each.load_state_dict(other.state_dict())
        assert torch.equal(each(x), other(x))


def test_a_model_takes_any_state_once_its_graph_is_gone(device, record, x):
    model, other = make("layer", device), make("layer", device, "w8a16")
    cycle = [record(model, x)]
    cycle.append(cycle)
    del cycle
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(x), other(x))


def test_a_frozen_graph_still_counts(device, record, x):
    model, state = make("layer", device), make("layer", device, "w8a16").state_dict()
    _graph = record(model, x)
    gc.freeze()
    try:
        with pytest.raises(RuntimeError, match="captured CUDA graph"):
            model.load_state_dict(state)
    finally:
        gc.unfreeze()


@pytest.mark.gpu
def test_a_new_weight_is_not_taken_for_the_one_that_had_its_address():
    x = torch.ones(3, 128, dtype=torch.bfloat16, device="cuda")
    layer = make("layer", "cuda")[0]
    _graph = capture(lambda: layer(x))
    address, q = layer.weight._bytes.data_ptr(), layer.weight.unpack()
    layer.weight = None
    gc.collect()
    layers = [nf.Linear(nf.pack(q, "cuda"))]
    while layers[-1].weight._bytes.data_ptr() != address:
        assert len(layers) < 10_000, "the allocator never gave the address out again"
        layers.append(nf.Linear(nf.pack(q, "cuda")))
    layers[-1].load_state_dict(layers[0].state_dict(), assign=True)
    assert layers[-1].weight.unpack() == q


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16-g32", "w8a8", "w16a16"])
def test_a_compiled_model_is_seen_to_be_captured(scheme):
    model, state = make("layer", "cuda", scheme), make("layer", "cpu", "w8a16").state_dict()
    x = torch.ones(3, 128, dtype=torch.bfloat16, device="cuda")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(x)
    _graph = capture(lambda: compiled(x))
    with pytest.raises(RuntimeError, match="captured CUDA graph"):
        model.load_state_dict(state)
