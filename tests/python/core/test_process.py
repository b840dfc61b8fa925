"""What the library does to its process, and machines that have no GPU."""

import ctypes
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import needlefish as nf
from operands import random_weight
from problems import problem

DTYPE = torch.bfloat16


@pytest.mark.parametrize(
    "call", [lambda p: p.linear(), lambda p: replace(p.q)], ids=["linear", "new"]
)
def test_calls_leak_no_memory(call):
    class HeapInfo(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t * 3))

    heap_info = ctypes.CDLL(None).mallinfo2
    heap_info.restype = HeapInfo
    p = problem("cpu", DTYPE, 1, 8, 16, activation="relu")
    call(p)
    before = heap_info().used[0]
    for _ in range(10_000):
        call(p)
    assert heap_info().used[0] - before < 10_000 * 8


def test_importing_starts_no_cuda_and_nothing_heavy():
    code = """
import sys, torch
before = set(sys.modules)
import needlefish
assert not torch.cuda.is_initialized()
heavy = {"transformers", "typer", "rich", "matplotlib", "torch._dynamo"} - before
assert heavy.isdisjoint(sys.modules), heavy.intersection(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_packing_for_a_missing_gpu_says_so():
    with pytest.raises(RuntimeError, match=r"(?i)driver|GPU|CUDA"):
        nf.pack(random_weight("w4a16", 8, 16, DTYPE), "cuda")
