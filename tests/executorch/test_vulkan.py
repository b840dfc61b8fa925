"""Programs that are exported for Vulkan. tests/cpp/vulkan holds the shaders to float64."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao import quantization as ao

import needlefish as nf
from edge_models import Layer, assert_within_one_step, per_token, random_layer
from needlefish.cli import _doctor
from pte_files import MOST_ROWS, Runner, contents, delegate, export
from test_applications import run
from test_delegate import OURS, Function, choose_per_tensor, static_chain, stored_model

STORED = Path(__file__).parents[1] / "python" / "data" / "delegate_vulkan_v1.pte"


def on_vulkan(model, x):
    return delegate(export(model, x), device="vulkan")


def as_8da4w(model):
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))


@pytest.mark.parametrize(
    ("function", "convert"),
    [
        (nn.GELU("tanh"), lambda model: None),
        (nn.SiLU(), as_8da4w),
        (nn.SiLU(), lambda model: nf.fuse(nf.quantize_(model, "w4a8-g32-azp"))),
    ],
    ids=["floats", "torchao", "fused"],
)
def test_a_gated_block_is_one_submission(function, convert):
    model = Block(function)
    convert(model)
    file = on_vulkan(model, torch.randn(3, 2, 64))
    assert contents(file) == ([OURS], set())
    forward = Runner(file.buffer)
    for rows in (2, MOST_ROWS, 1):
        x = torch.randn(rows, 2, 64)
        # A value that lies next to a tie may get the other code, and so change its row.
        is_close = torch.isclose(forward(x), model(x), rtol=1e-5, atol=1e-5).all(-1)
        assert (~is_close).sum() <= rows // 20


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.function = nn.RMSNorm(64), function
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        normalized = self.norm(x)
        return x + self.down(self.function(self.gate(normalized)) * self.up(normalized))


def test_only_another_operator_ends_a_chain():
    def forward(m, x):
        shared = m.a(x)  # Its activation stays outside, because the sum needs it as it is.
        first = m.b(functional.gelu(m.c(x)))
        other_x = functional.silu(m.d(x)) * m.a(x.flip(1))
        return m.b(functional.silu(shared) * first) * shared + other_x

    model = Function(forward, **{name: nn.Linear(64, 64) for name in "abcd"})
    x = torch.randn(3, 64)
    file = on_vulkan(model, x)
    backends, left = contents(file)
    assert (backends, "aten::gelu" in left) == ([OURS, OURS], False)
    torch.testing.assert_close(Runner(file.buffer)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_pytorchs_rule_for_each_token_gives_the_cpus_codes(dtype):
    """The weight is the identity, so y shows each code. Only an exact tie may differ."""
    model = Layer(torch.eye(256, dtype=torch.int8) * 64, torch.ones(256) / 64, before=per_token)
    x = torch.randn(MOST_ROWS, 256) + torch.randn(MOST_ROWS, 1) * 2
    x = (x * torch.logspace(-4, 3, MOST_ROWS)[:, None]).to(dtype)
    x[0], x[1, 5], x[2, 5] = 0, torch.inf, torch.nan
    program = export(model, x)
    y, expected = (
        Runner(delegate(program, device="vulkan").buffer)(x),
        nf.lower(program).module()(x),
    )
    scales, _ = torch.ops.quantized_decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
    decided = (x.double() / scales) % 1 != 0.5
    torch.testing.assert_close(y[decided], expected[decided], rtol=0, atol=0, equal_nan=True)


def test_int8_passes_between_layers_and_cannot_hold_nan(capfd):
    model, x = static_chain(), torch.randn(5, 64)
    file = on_vulkan(model, x)
    assert contents(file) == ([OURS], set())
    forward = Runner(file.buffer)
    with pytest.raises(RuntimeError):
        forward(x * torch.nan)
    assert "an int8 y cannot hold NaN" in capfd.readouterr().err
    assert_within_one_step(forward(x), model(x), 0.05)


def test_scales_that_the_program_computes_reach_the_device():
    import executorch.kernels.quantized  # noqa: F401  (It has choose_qparams for the runtime.)

    model, x = random_layer(37, 64, 8, (37,), before=choose_per_tensor), torch.randn(5, 64)
    y = Runner(on_vulkan(model, x).buffer)(x)
    torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)


def test_a_scheme_that_vulkan_lacks_is_refused_at_export():
    model = nf.quantize_(nn.Sequential(nn.Linear(64, 8)), "nf4")
    with pytest.raises(ValueError, match=r"cannot run on vulkan: .* got nf4"):
        on_vulkan(model, torch.randn(3, 64))


def test_the_stored_file_still_runs_from_python_and_from_cpp():
    model, x = stored_model()
    torch.testing.assert_close(Runner(STORED.read_bytes())(x), model(x))
    total = float(run("run_file", STORED, "mapped", 5, 0).stdout.split()[0])
    assert total == pytest.approx(model(torch.ones(5, 64)).sum().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("NEEDLEFISH_VULKAN_DEVICE", "99", b"NEEDLEFISH_VULKAN_DEVICE must be from 0 to"),
        ("VK_ICD_FILENAMES", os.devnull, b"no driver is installed"),
    ],
)
def test_an_application_is_told_that_there_is_no_device(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    result = run("run_file", STORED, "mapped", 5, 0)
    assert (result.returncode, result.stdout, message in result.stderr) == (1, b"", True)


def test_doctor_runs_the_self_check(monkeypatch, capsys):
    monkeypatch.setattr(_doctor, "_SCHEMES", ())
    _doctor.doctor()
    assert "w4a8-g32-azp in float32, M = 37: tiled" in capsys.readouterr().out


if (
    __name__ == "__main__"
):  # A new version of the layout gets a new file. Old ones are never written.
    with Path(sys.argv[1]).open("xb") as out:
        on_vulkan(*stored_model()).write_to_file(out)
