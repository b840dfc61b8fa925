"""Makes a recording fast: rewritten, compiled on request, and on a GPU captured in a CUDA graph."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from needlefish._decoding.cpp_step import prepare_for_cpp
from needlefish._decoding.pieces import compile_pieces
from needlefish._decoding.recording import record
from needlefish._decoding.rewrites import rewrite

_PRECOMPILED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_global_settings = threading.Lock()  # Guards the choice of attention, and the stream of captures.


class Program(NamedTuple):
    module: fx.GraphModule
    constants: list[Tensor]


def make_program(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], compiles: bool
) -> Program:
    """`function` takes one step. Its first input is the position of that step's token."""
    # cuDNN would compile a kernel for attention that the rewrites then replace.
    with _global_settings, sdpa_kernel(_PRECOMPILED):
        recording = record(function, inputs)
    rewrite(recording, compiles)
    if compiles:
        if inputs[0].is_cpu:
            prepare_for_cpp(recording)
        compile_pieces(recording.graph, inputs[0].device)
    return Program(fx.GraphModule(torch.nn.Module(), recording.graph), recording.constants)


def replayer(program: Program, inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
    """Returns a call of the program on what `inputs` then hold. The next call reuses its result."""
    run = partial(program.module.forward, *inputs, *program.constants)
    device = inputs[0].device
    return _CudaGraph(run, device) if device.type == "cuda" else run


class _CudaGraph:
    def __init__(self, run: Callable[[], Tensor], device: torch.device) -> None:
        self._run = run  # It keeps alive the tensors whose addresses the graph holds.
        self._graph = torch.cuda.CUDAGraph()
        with _global_settings, torch.cuda.device(device):
            caller, stream = torch.cuda.current_stream(), _capture_stream(device)
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                run()  # Kernels are compiled, and workspaces allocated, on their first use.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._result = run()
            caller.wait_stream(stream)

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, because BLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
