"""Compiling a packed weight's kernels in the background, which needs no GPU."""

import pytest
import torch

import needlefish as nf
from needlefish._core import compiling
from needlefish._core.library import ops

TARGET = "sm_90"


def layout_of(scheme, n=128, k=256):
    return ops._pack(*nf.quantize(torch.randn(n, k), scheme)._operands(), "cuda")[1]


@pytest.mark.parametrize(("activation", "is_experts"), [(None, False), ("swiglu", True)])
def test_each_kernel_that_warm_lists_is_compiled_once(activation, is_experts, monkeypatch):
    compiled = []
    monkeypatch.setattr(ops, "_compile_into_cache", lambda *kernel: not compiled.append(kernel))
    compiler = compiling.BackgroundCompiler(TARGET)
    for n in (128, 128, 256):
        compiler.add(layout_of("w4a16-g128", n), torch.bfloat16, activation, is_experts, 0)
    weight = ("w4a16-g128", 128, 256, torch.bfloat16, False)
    listed = ops._possible_kernels(
        *weight, torch.bfloat16, activation, False, 0, TARGET, is_experts
    )
    expected = sorted(set(zip(*listed, strict=True)))
    assert compiler.wait() == len(expected) > 0
    assert sorted(compiled) == expected
    assert compiler.wait() == 0


def test_a_limit_on_the_rows_leaves_the_list_to_the_chooser(monkeypatch):
    compiled = []
    monkeypatch.setattr(ops, "_compile_into_cache", lambda *kernel: not compiled.append(kernel))
    monkeypatch.setattr(ops, "_chosen_kernels", lambda *call: (["entry"], [call[-1]], [TARGET]))
    compiler = compiling.BackgroundCompiler(TARGET)
    compiler.add(layout_of("w8a8"), torch.float16, None, False, 0, most_rows=100)
    assert compiler.wait() == 1
    assert compiled == [("entry", 100, TARGET)]


def test_waiting_raises_what_compiling_did(monkeypatch):
    def fail(*kernel):
        raise RuntimeError("the cache cannot be written")

    monkeypatch.setattr(ops, "_compile_into_cache", fail)
    compiler = compiling.BackgroundCompiler(TARGET)
    compiler.add(layout_of("w8a8"), torch.float16, None, False, 0)
    with pytest.raises(RuntimeError, match="cannot be written"):
        compiler.wait()
