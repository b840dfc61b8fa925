"""benchmarks/tables.py, on made-up times."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from needlefish._bench.results import PeerResult, Report, Result, save
from needlefish._bench.shapes import MODELS

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "tables.py"


def report_of(scheme, bits_a_weight, quantized_input=False):
    """Of Llama-3-8B. The peer runs only at the first M."""
    x_size = 1 if quantized_input else 2
    peer = PeerResult("Peer", 20, None, error=0, correct=True, cold=True)
    results = [
        Result(
            model="8B",
            layer=name,
            m=m,
            n=n,
            k=k,
            microseconds=12.5 * m,
            dense_microseconds=40 * m,
            bytes=int(n * k * bits_a_weight / 8) + m * (k * x_size + n * 2),
            operations=2 * m * n * k,
            error=0,
            correct=True,
            dense_correct=True,
            cold=True,
            peers=[peer] if m == 1 else [],
        )
        for m in (1, 4096)
        for name, (n, k) in MODELS["llama-3-8b"].items()
    ]
    return Report(scheme, "bfloat16", False, "GPU", "bfloat16", False, "", results, quantized_input)


@pytest.fixture
def lines_of(tmp_path, capsys):
    def lines(*reports):
        save(reports, tmp_path / "report.json")
        runpy.run_path(SCRIPT)["main"]([tmp_path / "report.json"])
        return capsys.readouterr().out.splitlines()

    return lines


def test_a_scheme_stands_beside_its_peers_and_its_limit(lines_of):
    assert lines_of(report_of("w4a16-g128", 4.125)) == [
        "| 8B, M = | 1 | 4096 |",
        "|---|--:|--:|",
        "| dense bfloat16 | 160 | 655360 |",
        "| **`w4a16-g128`** | **50.0** | **204800** |",
        "| Peer | 80.0 |  |",
        "| limit | 36 | 2233 |",
    ]


def test_the_limit_follows_the_kind_of_tensor_core(lines_of):
    lines = lines_of(
        report_of("w8a8", 8, quantized_input=True),
        report_of("w4a16-g128-2of4", 3.125),
        report_of("wfp8afp8-2of4", 5),
    )
    limits = [line for line in lines if "limit" in line]
    assert limits == ["| limit | 70 | 1207 |", "| limit | 27 | 1624 |", "| limit | 44 | 851 |"]


def test_a_wrong_result_has_no_time(lines_of):
    report = report_of("w4a16-g128", 4.125)
    wrong_peer = replace(report.results[0].peers[0], correct=False)
    report.results[0] = replace(report.results[0], correct=False, peers=[wrong_peer])
    ours, peer = lines_of(report)[3:5]
    assert (ours, peer) == ("| **`w4a16-g128`** | **wrong** | **204800** |", "| Peer | wrong |  |")
