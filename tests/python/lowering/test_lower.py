"""lower on float layers, and on programs as wholes."""

import io
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import needlefish as nf
from edge_models import INT8, decomposed, export, lower, operators, per_token, random_layer, schemes


class Formula(nn.Module):
    """Has a weight of [6, 8], a bias of [6] and a buffer of [6, 8]."""

    def __init__(self, formula):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(6, 8)), nn.Parameter(torch.randn(6))
        self.register_buffer("state", torch.randn(6, 8))
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x)


@pytest.mark.parametrize("decompose", [False, True])
def test_float_layers_take_their_relu_and_drop_their_weights(decompose):
    model = nn.Sequential(nn.Linear(37, 17), nn.ReLU(inplace=True), nn.Linear(17, 5, bias=False))
    program = export(model, torch.randn(3, 4, 37), decompose)
    before = str(program)
    lowered = nf.lower(program)
    assert str(program) == before
    assert operators(lowered) == ["needlefish.linear"] * 2
    assert list(lowered.state_dict) == ["0.bias"]
    assert nf.not_lowered(program) == nf.not_lowered(lowered) == {}
    assert lowered.range_constraints == program.range_constraints
    for rows in (2, 50):
        x = torch.randn(rows, 4, 37, requires_grad=True)
        y, expected = lowered.module()(x), model(x)
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(*(torch.autograd.grad(v.sum(), x)[0] for v in (y, expected)))


FORMULAS = {
    "addmm": lambda m, x: torch.addmm(m.b[None], x, m.w.T),
    "matmul": lambda m, x: x @ m.w.transpose(0, 1),
    "scalar bias": lambda m, x: torch.addmm(m.b[0], x, m.w.t()),
    "computed bias": lambda m, x: functional.linear(x, m.w, x[0, :6]),
    "fused weights": lambda m, x: functional.linear(x, torch.cat([m.w, m.state])),
    "regrouped rows": lambda m, x: functional.linear(x.view(-1, 1, 8), m.w).relu(),
    "y is needed too": lambda m, x: ((y := functional.linear(x, m.w)).relu(), y),
    "the weight is needed too": lambda m, x: functional.linear(x, m.w) + m.w.sum(),
    "y changes later": lambda m, x: functional.linear(x, m.w).relu().add_(1),
    "x changes first": lambda m, x: functional.linear((2 * x).relu_(), m.w),
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_other_spellings(formula):
    model, x = Formula(FORMULAS[formula]), torch.randn(5, 8)
    lowered = lower(model, x[:3])
    assert schemes(lowered) == ["w16a16"]
    torch.testing.assert_close(lowered.module()(x), model(x))


def changes_x_midway(m, x):
    x = x.clone()
    y = functional.linear(x, m.w)
    x[:, 0].zero_()
    return y.relu()


def without_gradients(m, x):
    with torch.no_grad():
        return functional.linear(x, m.w)


def scaled_by_input(m, x):
    codes = m.state.to(torch.int8)
    return x @ decomposed.dequantize_per_channel(codes, m.w[0], None, 1, *INT8).T


MISMATCHES = {
    "x is an input": lambda m, x: functional.linear(m.w, x),
    "is made by aten.tanh": lambda m, x: functional.linear(x, m.w.tanh()),
    "changes b_state": lambda m, x: (functional.linear(x, m.state), m.state[0].add_(1))[0],
    "alpha and beta must be 1": lambda m, x: torch.addmm(m.b, x, m.w.T, alpha=2),
    "got torch.float64": lambda m, x: functional.linear(x.double(), m.w.double()),
    "must be a matrix": lambda m, x: x @ m.w[0],
    "a bias that is not [N]": lambda m, x: torch.addmm(x[:, :6], x, m.w.T),
    "in place, midway": changes_x_midway,
    "inside wrap_with_set_grad_enabled": without_gradients,
    "got them for its inputs": scaled_by_input,
}


@pytest.mark.parametrize("reason", MISMATCHES)
def test_what_does_not_match_is_left_with_its_reason(reason):
    model, x = Formula(MISMATCHES[reason]), torch.randn(3, 8)
    program = export(model, x)
    lowered = nf.lower(program)
    assert operators(lowered) == operators(program)
    (given,) = nf.not_lowered(lowered).values()
    assert reason in given
    state = model.state.clone()
    y = lowered.module()(x)
    model.state.copy_(state)
    assert torch.equal(y, model(x))


def test_a_buffer_that_a_functional_graph_updates_is_no_constant():
    program = export(Formula(MISMATCHES["changes b_state"]), torch.randn(3, 8), decompose=True)
    assert "changes b_state" in str(nf.not_lowered(program))


def test_a_weight_that_cannot_be_packed_is_left():
    model = nn.Linear(4, 3).requires_grad_(False)
    model.weight[1, 2] = torch.inf
    assert "finite, got inf at row 1" in nf.not_lowered(export(model, torch.ones(2, 4)))["linear"]
    with pytest.raises(TypeError, match="program must be an ExportedProgram, got Linear"):
        nf.lower(model)


def test_a_shared_weight_is_packed_once():
    layer = nn.Linear(8, 8, bias=False)
    lowered = lower(nn.Sequential(layer, nn.Tanh(), layer), torch.randn(3, 8))
    assert len(schemes(lowered)) == 2
    assert len(lowered.constants) + len(lowered.state_dict) == 1


def test_preserved_submodules_still_unflatten():
    model, x = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 4)), torch.randn(3, 8)
    program = torch.export.export(model, (x,), preserve_module_call_signature=("0",))
    torch.testing.assert_close(torch.export.unflatten(nf.lower(program))(x), model(x))


def test_a_transformer_block_lowers_whole_and_compiles():
    model = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    lowered = lower(model, torch.randn(3, 5, 16))
    assert schemes(lowered) == ["w16a16"] * 4
    x = torch.randn(7, 5, 16)
    compiled = torch.compile(lowered.module(), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))


def test_a_saved_program_runs_on_another_instruction_set(tmp_path):
    model = nn.Sequential(random_layer(40, 64, 4, (40, 2), before=per_token), nn.Linear(40, 9))
    x = torch.randn(20, 64)
    torch.export.save(lower(model, x[:3]), tmp_path / "program.pt2")
    torch.save((x, model(x).detach()), tmp_path / "data.pt")
    script = (
        "import needlefish, torch\n"
        "x, expected = torch.load('data.pt')\n"
        "torch.testing.assert_close(torch.export.load('program.pt2').module()(x), expected)\n"
        "assert torch.ops.needlefish._instruction_set_in_use() == 'portable'"
    )
    environment = os.environ | {"NEEDLEFISH_CPU_ISA": "portable"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_a_loaded_program_lowers():
    model, x, file = nn.Sequential(nn.Linear(8, 6), nn.ReLU()), torch.randn(5, 8), io.BytesIO()
    torch.export.save(export(model, x[:3]), file)
    file.seek(0)
    lowered = nf.lower(torch.export.load(file))
    assert operators(lowered) == ["needlefish.linear"]
    torch.testing.assert_close(lowered.module()(x), model(x))
