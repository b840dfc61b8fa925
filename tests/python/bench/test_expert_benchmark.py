"""benchmarks/experts.py, on a few small experts."""

import importlib
from importlib import metadata
from pathlib import Path

import pytest
import torch
import typer

import needlefish as nf
from needlefish._bench import timing

BLOCK_FP8 = "wfp8afp8-b128x128-ag128"
SMALL = {"model": ["deepseek-v3"], "experts": 9, "hidden": 256, "inner": 128, "tokens": "5"}
CPU = torch.device("cpu")


@pytest.fixture
def experts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    monkeypatch.setattr(timing, "_CPU_MICROSECONDS", 0)
    monkeypatch.setattr(timing, "_MIN_CPU_CALLS", 2)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    return importlib.import_module("experts")


def run(experts, capsys, scheme, **options):
    """Returns the exit status, and each kernel's times."""
    with pytest.raises(typer.Exit) as stop:
        experts.main(scheme=[scheme], **SMALL | options)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    return stop.value.exit_code, {row[4]: row[5:] for row in rows if row[:1] == [scheme]}


def marked(cells):
    return [index for index, cell in enumerate(cells) if cell.endswith("!")]


@pytest.mark.parametrize("scheme", ["mxfp4", BLOCK_FP8])
def test_right_outputs_pass_and_another_experts_are_marked(experts, capsys, monkeypatch, scheme):
    status, rows = run(experts, capsys, scheme, device="cpu")
    assert (status, marked(rows["bf16"]), marked(rows["needlefish"])) == (0, [], [])

    multiply, forward = nf.grouped_linear, nf.Experts.forward
    monkeypatch.setattr(
        nf, "grouped_linear", lambda x, w, ends: multiply(x, w, (ends - 1).clamp(min=0))
    )
    monkeypatch.setattr(
        nf.Experts, "forward", lambda self, x, chosen, w: forward(self, x, chosen.clamp(max=7), w)
    )
    status, rows = run(experts, capsys, scheme, device="cpu")
    assert (status, marked(rows["bf16"]), marked(rows["needlefish"])) == (1, [], [0, 1, 4])


def test_a_peer_that_fails_gets_a_line_and_the_rest_are_timed(experts, capsys):
    class Failing(experts.PEERS["humming"]):
        def _pack(self, weight):
            raise AssertionError("no such\nshape")

    assert experts.time_model(experts.Model(8, 128, 128, "1"), ["mxfp4"], [Failing], CPU)
    text = capsys.readouterr().out
    assert "Humming did not take the weights in mxfp4: AssertionError: no such.\n" in text
    assert "needlefish" in text


def test_deepgemms_experts_start_at_multiples_of_128_rows(experts):
    counts = torch.tensor([2, 0, 128, 129])
    owners = torch.arange(4).repeat_interleave(counts)
    routing = experts.Routing(None, None, owners, counts, counts.cumsum(0).int(), 0.75)
    places, padded = importlib.import_module("expert_peers").padded_layout(routing)
    assert places.tolist() == [0, 1, *range(128, 385)]
    assert padded.tolist() == [0] * 2 + [-1] * 126 + [2] * 128 + [3] * 129 + [-1] * 127


@pytest.mark.gpu
def test_the_installed_peers_are_right(experts, capsys):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("DeepGEMM takes these scales only on Hopper")
    peers = experts.PEERS.values()
    installed = {kind.name for kind in peers if any(metadata.distributions(name=kind.packages[0]))}
    status, rows = run(experts, capsys, BLOCK_FP8, hidden=1024, inner=512)
    assert status == 0
    assert {name for name in rows if not marked(rows[name])} == {"bf16", "needlefish", *installed}
