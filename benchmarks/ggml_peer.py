"""Times a Q4_K and a Q6_K layer with 8-bit activations on the CPU, against ggml's own kernels.

Run it as `python benchmarks/ggml_peer.py FOLDER`, with the folder that holds `libggml-cpu.so`.
`pip install gguf llama-cpp-python` builds one for this processor, in `llama_cpp/lib`. Both sides
read the same blocks, and quantise x within the time. ggml runs them both as stored and, if it can,
repacked, and the speed-up is over the faster. The sides take turns, and each goes round more copies
of its weight than the caches hold.
"""

import ctypes
import itertools
import statistics
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import gguf
import torch
import typer

import needlefish as nf
from needlefish._bench import timing
from needlefish._core.library import ops
from needlefish._core.quantized_weight import from_operands
from needlefish._core.stored_codes import Storage, StoredCodes

Type = gguf.GGMLQuantizationType
Call = Callable[[], torch.Tensor]

SCHEMES = {Type.Q4_K: "w4a8-g32-min-k8", Type.Q6_K: "w6a8-g16-k8"}
PEER_ERROR = 0.02  # Of the norm of y. Each side rounds x in its own way.
DISTINCT_ROWS = 256
CONTEXT_BYTES = 32 << 20  # For the headers of tensors and graphs.
GRAPH_NODES = 8


class ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """The library's CPU back end, on as many threads as PyTorch has."""

    def __init__(self, folder: Path) -> None:
        self.library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, c_int(torch.get_num_threads()))

    def call(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        function = self.library[f"ggml_{name}"]
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    def buffer_types(self, kind: Type) -> dict[str, c_void_p]:
        """Those that can multiply a weight of this type, by name. The extra ones repack it."""
        device = self.call("backend_get_device", self.backend)
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self.call("backend_reg_get_proc_address", self.call("backend_cpu_reg"), name)
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)(device)
        types = [self.call("backend_cpu_buffer_type")]
        types += map(c_void_p, itertools.takewhile(bool, extras))
        usable = {}
        for each in types:
            context = self.context()
            weight = self.matrix(context, kind, gguf.QK_K, gguf.QK_K)
            self.call("backend_alloc_ctx_tensors_from_buft", context, each)
            y = self.call("mul_mat", context, weight, self.matrix(context, Type.F32, 1, gguf.QK_K))
            if self.call("backend_dev_supports_op", device, y, returns=c_bool):
                usable[self.call("backend_buft_name", each, returns=c_char_p).decode()] = each
        return usable

    def context(self) -> c_void_p:
        return self.call("init", ContextOptions(CONTEXT_BYTES, None, True))

    def matrix(self, context: c_void_p, kind: Type, rows: int, columns: int) -> c_void_p:
        return self.call("new_tensor_2d", context, c_int(kind), c_int64(columns), c_int64(rows))

    def fill(self, tensor: c_void_p, values: torch.Tensor) -> None:
        data, size = c_void_p(values.data_ptr()), c_size_t(values.nbytes)
        self.call("backend_tensor_set", tensor, data, c_size_t(0), size)

    def quantize(self, weight: torch.Tensor, kind: Type) -> torch.Tensor:
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        blocks = torch.empty(shape, dtype=torch.uint8)
        arrays = c_void_p(weight.data_ptr()), c_void_p(blocks.data_ptr())
        self.call("quantize_chunk", c_int(kind), *arrays, *map(c_int64, (0, *weight.shape)), None)
        return blocks

    def cold_weights(self, blocks: torch.Tensor, kind: Type, memory: c_void_p) -> list[c_void_p]:
        context, shape = self.context(), gguf.quant_shape_from_byte_shape(blocks.shape, kind)
        copies = [
            self.matrix(context, kind, *shape) for _ in range(timing.copies_for(blocks.nbytes))
        ]
        self.call("backend_alloc_ctx_tensors_from_buft", context, memory)
        for weight in copies:
            self.fill(weight, blocks)
        return copies

    def products(self, weights: list[c_void_p], x: torch.Tensor, n: int) -> list[Call]:
        context = self.context()
        inputs = self.matrix(context, Type.F32, *x.shape)
        outputs = [self.call("mul_mat", context, weight, inputs) for weight in weights]
        self.call("backend_alloc_ctx_tensors", context, self.backend)
        self.fill(inputs, x)

        def product(output: c_void_p) -> Call:
            graph = self.call("new_graph_custom", context, c_size_t(GRAPH_NODES), c_bool(False))
            self.call("build_forward_expand", graph, output)
            memory = (c_float * (len(x) * n)).from_address(self.call("get_data", output).value)
            y = torch.frombuffer(memory, dtype=torch.float32).view(-1, n)
            compute = self.library.ggml_backend_graph_compute

            def run() -> torch.Tensor:
                if compute(self.backend, graph) != 0:
                    raise RuntimeError("ggml could not compute its graph")
                return y

            return run

        return [product(output) for output in outputs]


def pack_blocks(blocks: torch.Tensor, kind: Type, k: int) -> nf.PackedWeight:
    n, data = len(blocks), blocks.flatten()
    scheme, _, *arrays = ops._decode_gguf_scales(kind.name, n, k, data)
    codes = StoredCodes.of_layer(Storage(kind.name, False, scheme, k), data, n).decode()
    return nf.pack(from_operands((SCHEMES[kind], codes, *arrays)))


def compare(ggml: Ggml, kind: Type, n: int, k: int, batches: list[int], rounds: int) -> None:
    # ggml's quantiser is slow, and values do not change the time, so rows repeat.
    blocks = ggml.quantize(torch.randn(DISTINCT_ROWS, k), kind)[torch.arange(n) % DISTINCT_ROWS]
    layers = [nf.Linear(weight) for weight in timing.cold_copies(pack_blocks(blocks, kind, k))]
    peers = {
        name: ggml.cold_weights(blocks, kind, memory)
        for name, memory in ggml.buffer_types(kind).items()
    }
    for m in batches:
        x = torch.randn(m, k)
        calls: dict[str, list[Call]] = {"ours": [partial(layer, x) for layer in layers]}
        calls |= {name: ggml.products(weights, x, n) for name, weights in peers.items()}
        y = layers[0](x)
        for name, copies in calls.items():
            if not all((call() - y).norm() <= PEER_ERROR * y.norm() for call in copies):
                raise RuntimeError(f"{kind.name} at M = {m} disagrees with {name}")
        sides = [itertools.cycle(copies) for copies in calls.values()]
        turns = [[timing.burst(side).microseconds for side in sides] for _ in range(rounds)]
        medians = map(statistics.median, zip(*turns, strict=True))
        times = "   ".join(
            f"{name} {time:6.0f} µs" for name, time in zip(calls, medians, strict=True)
        )
        low, middle, high = statistics.quantiles(min(theirs) / ours for ours, *theirs in turns)
        print(
            f"{kind.name} M = {m:<4} {times}   "
            f"speed-up {middle:.2f} (quartiles {low:.2f}, {high:.2f})",
            flush=True,
        )


def main(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    m: Annotated[list[int] | None, typer.Option()] = None,
    n: int = 14336,
    k: int = 4096,
    rounds: Annotated[int, typer.Option(min=2)] = 9,
) -> None:
    ggml = Ggml(folder)
    print(f"N = {n}, K = {k}, {torch.get_num_threads()} threads, {ops._instruction_set_in_use()}")
    with torch.inference_mode():
        for kind in SCHEMES:
            compare(ggml, kind, n, k, m or [1, 8, 64, 512], rounds)


if __name__ == "__main__":
    typer.run(main)
