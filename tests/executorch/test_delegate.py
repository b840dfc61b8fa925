"""A .pte file gives the very bits that the same layers give inside PyTorch."""

import struct
import sys
import warnings
import zlib
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from torch import nn
from torch.nn import functional
from torchao import quantization as ao

import needlefish as nf
from edge_models import INT8, Layer, decomposed, operators, per_tensor, per_token, random_layer
from needlefish.executorch import NeedlefishPartitioner, _runtime, load
from pte_files import MOST_ROWS, ROWS, Runner, contents, delegate, export

OURS = "NeedlefishBackend"
STORED = Path(__file__).parents[1] / "python" / "data" / "delegate_v1.pte"


class Function(nn.Module):
    """`function(self, *inputs)`, with the given submodules."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


def perceptron(dtype=torch.float32):
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 37, bias=False)).to(dtype)


def with_torchao(config):
    model = perceptron()
    ao.quantize_(model, config)
    return model


def static_chain():
    def grid(x):
        return per_tensor(x, 0.125, 3)

    return nn.Sequential(
        random_layer(96, 64, 8, (96,), before=lambda x: per_tensor(x, 0.03, -2), after=grid),
        random_layer(37, 96, 4, (), after=lambda y: per_tensor(y.relu(), 0.05, -128)),
    )


MODELS = {
    "float32": perceptron,
    "float16": lambda: perceptron(torch.float16),
    "bfloat16": lambda: perceptron(torch.bfloat16),
    "pt2e dynamic": lambda: nn.Sequential(random_layer(37, 64, 4, (37, 2), before=per_token)),
    "pt2e static": static_chain,
    "8da4w": lambda: with_torchao(
        ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    ),
    "weight only": lambda: with_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
}


def input_for(model, rows=3):
    dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
    return torch.randn(rows, 2, 64).to(next(dtypes))


def assert_same_for_any_rows(run, reference, model):
    for rows in (5, 1, MOST_ROWS):
        x = input_for(model, rows)
        torch.testing.assert_close(run(x), reference(x), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_the_delegate_is_all_that_a_program_of_layers_needs(name):
    model = MODELS[name]()
    program = export(model, input_for(model))
    file = delegate(program)
    backends, left = contents(file)
    assert (set(backends), left) == ({OURS}, set())
    assert_same_for_any_rows(Runner(file.buffer), nf.lower(program).module(), model)


@pytest.mark.parametrize("name", ["float32", "pt2e dynamic", "pt2e static", "8da4w"])
def test_a_whole_module_is_one_delegate(name):
    model = MODELS[name]()
    x = input_for(model)
    program = export(model, x)
    lowered = to_backend(OURS, to_edge(program).exported_program(), [])
    file = to_edge(torch.export.export(lowered, (x,), dynamic_shapes={"args": (ROWS,)}))
    file = file.to_executorch()
    assert contents(file) == ([OURS], set())
    assert_same_for_any_rows(Runner(file.buffer), nf.lower(program).module(), model)


@pytest.mark.parametrize("scheme", ["w4a8-g32", "w4a16-g32-zp", "wfp8afp8", "nvfp4", "w8a8-2of4"])
def test_a_quantised_and_fused_model_is_delegated(scheme):
    layers = {name: nn.Linear(64, 64) for name in ("gate", "up", "down")}
    model = nf.fuse(nf.quantize_(Gated(**layers), scheme))
    file = delegate(export(model, input_for(model)))
    assert contents(file) == ([OURS, OURS], set())
    assert_same_for_any_rows(Runner(file.buffer), model, model)


class Gated(nn.Module):
    def __init__(self, gate, up, down):
        super().__init__()
        self.gate, self.up, self.down = gate, up, down

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def choose_per_tensor(x):
    grid = decomposed.choose_qparams.tensor(x, -128, 127, 2.0**-12, torch.int8)
    codes = decomposed.quantize_per_tensor.tensor(x, *grid, *INT8)
    return decomposed.dequantize_per_tensor.tensor(codes, *grid, *INT8)


def test_scales_that_the_program_computes_are_inputs_of_the_delegate():
    import executorch.kernels.quantized  # noqa: F401  (It has choose_qparams for the runtime.)

    model = nn.Sequential(random_layer(37, 64, 8, (37,), before=choose_per_tensor))
    x = input_for(model)
    file = delegate(export(model, x))
    assert contents(file) == ([OURS], {"quantized_decomposed::choose_qparams"})
    torch.testing.assert_close(Runner(file.buffer)(x), model(x), rtol=1e-4, atol=1e-4)


def written_out(x, weight, dim=-1):
    return weight * (x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 0.01))


@pytest.mark.parametrize(
    ("function", "is_joined"),
    [
        (lambda m, x: x + m.a(m.norm(x)), True),
        (lambda m, x: m.a(written_out(x, m.norm.weight)) + m.a(x), True),
        (lambda m, x: m.a(written_out(x, m.norm.weight, dim=1)), False),
        (lambda m, x: torch.add(x, m.a(x), alpha=2), False),
        (lambda m, x: m.a(x) + x[:1], False),
    ],
)
def test_a_layer_takes_in_only_a_true_norm_and_residual(function, is_joined):
    model = Function(function, a=nn.Linear(64, 64), norm=nn.RMSNorm(64))
    nn.init.normal_(model.norm.weight)
    x = input_for(model)
    file = delegate(export(model, x))
    assert (contents(file)[1] == set()) == is_joined
    torch.testing.assert_close(Runner(file.buffer)(x), model(x))


def test_xnnpack_takes_what_is_left():
    model = nn.Sequential(nn.Linear(64, 32), nn.Sigmoid(), nn.Linear(32, 8))
    x = input_for(model)
    file = delegate(export(model, x), XnnpackPartitioner())
    assert contents(file) == ([OURS, "XnnpackBackend", OURS], set())
    torch.testing.assert_close(Runner(file.buffer)(x), model(x))


def test_a_weight_is_stored_once_and_its_bias_may_have_other_users():
    model = Function(lambda m, x: m.a(m.a(x)) + m.a.bias, a=nn.Linear(256, 256))
    x = torch.randn(3, 256)
    file = delegate(export(model, x))
    assert len(file.buffer) < 1.1 * model.a.weight.nbytes
    torch.testing.assert_close(Runner(file.buffer)(x), model(x))


def test_a_quantised_layer_runs_inside_a_branch():
    def choose(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.a(x), lambda x: m.b(x), (x,))

    model = nf.quantize_(Function(choose, a=nn.Linear(64, 8), b=nn.Linear(64, 8)), "w8a16")
    x = torch.rand(3, 64)
    run = Runner(delegate(torch.export.export(model, (x,))).buffer)
    assert torch.equal(run(x), model.a(x))
    assert torch.equal(run(-x), model.b(-x))


def test_lower_keeps_a_program_in_the_edge_dialect():
    model = perceptron()
    x = input_for(model)
    edge = to_edge(export(model, x)).exported_program()
    lowered = nf.lower(edge)
    assert (lowered.dialect, nf.not_lowered(lowered)) == ("EDGE", {})
    assert len(operators(lowered)) == 2
    torch.testing.assert_close(lowered.module()(x), model(x))


def test_a_layer_that_is_left_is_named_with_the_reason():
    model = Function(lambda m, x: m.b(m.a(x).double()), a=nn.Linear(64, 8), b=nn.Linear(8, 8))
    model.b.double()
    program = export(model, torch.randn(3, 64))
    with pytest.warns(UserWarning, match="linear_1: it must be in float32, .* got torch.float64"):
        assert contents(delegate(program))[0] == [OURS]
    with pytest.raises(ValueError, match=r"linear layers alone, got .*\(it must be in float32"):
        to_backend(OURS, to_edge(program).exported_program(), [])
    with pytest.warns(UserWarning, match="only to_edge_transform_and_lower or needlefish.lower"):
        to_edge(program).to_backend(NeedlefishPartitioner())


def test_a_product_of_activations_is_left_in_silence():
    model = Function(lambda m, x: m.a(x) @ x.transpose(1, 2), a=nn.Linear(64, 64))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "needlefish")
        assert contents(delegate(export(model, input_for(model))))[0] == [OURS]


def test_what_nothing_could_run_is_refused_at_export():
    def share(m, x):
        return m.a(nf.quantize_activations(x, m.a.weight))

    model = nf.quantize_(Function(share, a=nn.Linear(64, 8)), "w8a8")
    with pytest.raises(ValueError, match=r"got needlefish\.quantize_activations at "):
        delegate(export(model, torch.randn(3, 64)))
    with pytest.raises(ValueError, match="device must be 'cpu' or 'vulkan', got 'cuda'"):
        NeedlefishPartitioner(device="cuda")


def test_channels_last_is_refused():
    image = torch.randn(2, 64, 3, 64).contiguous(memory_format=torch.channels_last)
    with pytest.raises(ValueError, match="must be contiguous, got channels_last"):
        delegate(torch.export.export(nn.Linear(64, 8), (image,)))


def test_each_method_has_its_layers():
    first, second = nn.Linear(64, 8), nn.Linear(64, 9)
    x = torch.randn(3, 64)
    programs = {"other": export(first, x), "forward": export(second, x)}
    file = to_edge_transform_and_lower(programs, partitioner=[NeedlefishPartitioner()])
    torch.testing.assert_close(Runner(file.to_executorch().buffer)(x), second(x))


def change_blob(data, change):
    """With a checksum that suits the change. It changes the first blob."""
    start = data.index(b"NFSH")
    (checksum,) = struct.unpack_from("<I", data, start + 8)
    end = next(
        i for i in range(start + 12, len(data)) if zlib.crc32(data[start + 12 : i]) == checksum
    )
    body = change(data[start + 12 : end])
    return data[: start + 8] + struct.pack("<I", zlib.crc32(body)) + body + data[end:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.replace(b"none", b"relu", 1), "the file is damaged"),
        (lambda data: data.replace(b"NFSH\1", b"NFSH\2"), "reads version 1, got version 2"),
        (lambda data: change_blob(data, lambda b: b.replace(b":v1:", b":v9:")), "got version 9"),
        (lambda data: change_blob(data, lambda b: b.replace(b":n64:", b":n97:")), "must have"),
    ],
)
def test_a_damaged_file_gives_an_error(damage, message, capfd):
    with pytest.raises(RuntimeError, match="0x30"):  # DelegateInvalidCompatibility.
        Runner(damage(STORED.read_bytes()))
    assert message in capfd.readouterr().err


def test_an_error_in_a_layer_leaves_the_method_usable(capfd):
    model = static_chain()
    x = input_for(model)
    run = Runner(delegate(export(model, x)).buffer)
    expected = run(x)
    with pytest.raises(RuntimeError):
        run(x * torch.nan)
    assert "an int8 y cannot hold NaN" in capfd.readouterr().err
    assert torch.equal(run(x), expected)


def test_another_release_of_executorch_is_refused(monkeypatch):
    monkeypatch.setattr(_runtime, "version", lambda name: "1.99.0+cpu")
    with pytest.raises(RuntimeError, match=r"built for ExecuTorch 1\.\d+.*1\.99\.0 is installed"):
        load()


def stored_model():
    """A layer of each rule, with every field in use. No random generator decides its weights."""

    def pattern(*shape):
        return (torch.arange(torch.Size(shape).numel()).square() % 8191 % 16 - 8).view(shape)

    def layer(n, k, before, after=None):
        scales = (pattern(n, 2) + 12) / 256
        return Layer(pattern(n, k).char(), scales, None, pattern(n) / 8, before, after)

    def static(x):
        return per_tensor(x, 0.25, -100)

    codes = (pattern(64, 64) + 8).byte()
    weight = nf.pack(nf.QuantizedWeight("w4a16-g32", codes, torch.ones(64, 2) / 16))
    norm = nn.RMSNorm(64, eps=0.25)
    norm.weight.data = pattern(64) / 4
    model = nn.Sequential(
        layer(64, 64, per_token, lambda y: static(y.relu())),
        layer(64, 64, None, lambda y: per_tensor(y, 0.5, 3)),
        Function(lambda m, x: x + m.a(m.norm(x)), a=nf.Linear(weight, pattern(64) / 4), norm=norm),
    )
    return model, pattern(3, 64) / 4


def test_the_stored_file_still_runs():
    model, x = stored_model()
    torch.testing.assert_close(Runner(STORED.read_bytes())(x), model(x))


if __name__ == "__main__":  # A new version of the blob gets a new file. Old ones are never written.
    with Path(sys.argv[1]).open("xb") as out:
        delegate(export(*stored_model())).write_to_file(out)
