"""Times ggml's Vulkan Q4_0 and ONNX Runtime's WebGPU MatMulNBits beside our Vulkan w4a16-g32.

Run it in the environment of `make test-executorch`:

    cmake --build build/executorch --target vulkan_benchmark
    micromamba create -p LLAMA -c conda-forge llama.cpp
    pip install gguf onnx onnxruntime onnxruntime-ep-webgpu
    python benchmarks/vulkan_peers.py build/executorch/benchmarks/vulkan_benchmark LLAMA/lib

All three follow benchmarks/vulkan.cpp: the layers of a Llama-3-8B block, operands on the device,
copies of each weight that total over 200 MiB, each call waiting for the last, checked results and
the median of five rounds, in µs. Each peer runs with each type of x that it takes, and its best
time on a layer counts.

Ours is timed by the device. The peers do not lend their command buffers, so the host times a long
and a short batch of calls, and the cost of submitting and waiting cancels. ONNX Runtime replays a
captured graph, which keeps its host's work small.
"""

import ctypes
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_int, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Annotated

import gguf
import numpy as np
import onnx
import onnxruntime
import onnxruntime_ep_webgpu
import torch
import typer
from ggml_peer import DISTINCT_ROWS, PEER_ERROR, Ggml, Type

BLOCK = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
GROUP = 32
COLD_BYTES = 200 << 20
ROUNDS = 5
WARM_UP_SECONDS = 0.1
ANY_KERNEL = 4  # The accuracy_level at which ONNX Runtime may even round x to int8.

# Each of these is a way to run a layer, a number of rows and a time.
Timings = Iterator[tuple[str, int, float]]


def microseconds_between(short: Callable[[], None], long: Callable[[], None]) -> float:
    def microseconds(batch: Callable[[], None]) -> float:
        start = time.perf_counter()
        batch()
        return (time.perf_counter() - start) * 1e6

    long()  # This one compiles. The next raise the clocks, which an idle device lowers.
    end = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < end:
        short()
    return statistics.median(microseconds(long) - microseconds(short) for _ in range(ROUNDS))


def passes_for(m: int) -> int:
    """How often a short batch goes through the copies. A long one goes twice as often."""
    return 8 if m <= 64 else 1


class Layer:
    """A random weight. Values do not change the time, so its rows repeat."""

    def __init__(self, n: int, k: int, cold_bytes: int) -> None:
        self.n, self.k = n, k
        distinct = np.random.default_rng(0).uniform(-1, 1, (DISTINCT_ROWS, k)).astype(np.float32)
        self.distinct = gguf.quantize(distinct, Type.Q4_0)
        self.rows = np.arange(n) % DISTINCT_ROWS
        self.blocks = self.distinct[self.rows]
        self.copies = cold_bytes // self.blocks.nbytes + 2

    def x(self, m: int) -> torch.Tensor:
        return torch.rand(m, self.k, generator=torch.Generator().manual_seed(m)) * 2 - 1

    def check(self, y: torch.Tensor, name: str) -> None:
        weight = torch.from_numpy(gguf.dequantize(self.distinct, Type.Q4_0))
        expected = (self.x(len(y)) @ weight.T)[:, self.rows]
        if not (y - expected).norm() <= PEER_ERROR * expected.norm():
            raise RuntimeError(f"{name} is wrong at M = {len(y)}, N = {self.n}, K = {self.k}")


class VulkanGgml(Ggml):
    def __init__(self, folder: Path) -> None:
        self.library = ctypes.CDLL(str(folder / "libggml-vulkan.so"))
        if self.call("backend_vk_get_device_count", returns=c_int) == 0:
            raise RuntimeError("ggml found no Vulkan device")
        self.backend = self.call("backend_vk_init", c_size_t(0))

    def time(self, layer: Layer, batches: list[int]) -> Timings:
        context = self.context()
        weights = [self.matrix(context, Type.Q4_0, layer.n, layer.k) for _ in range(layer.copies)]
        self.call("backend_alloc_ctx_tensors", context, self.backend)
        for weight in weights:
            self.fill(weight, torch.from_numpy(layer.blocks))
        for m in batches:
            for kind in (Type.F16, Type.F32):
                yield f"ggml, {kind.name} x", m, self.time_products(layer, weights, m, kind)

    def time_products(self, layer: Layer, weights: list[c_void_p], m: int, kind: Type) -> float:
        context, x = self.context(), layer.x(m)
        # ggml would prepare x only once if every call had the same one.
        inputs = [self.matrix(context, kind, m, layer.k) for _ in range(2)]
        self.call("backend_alloc_ctx_tensors", context, self.backend)
        for each in inputs:
            self.fill(each, x.half() if kind == Type.F16 else x)

        # Every call writes the same y, so ggml puts a barrier between them.
        y = torch.empty(m, layer.n)
        memory = self.call("backend_alloc_buffer", self.backend, c_size_t(y.nbytes))
        address = self.call("backend_buffer_get_base", memory)
        calls = len(weights) * passes_for(m)
        graphs = []
        for count in (calls, 2 * calls):
            graphs.append(self.call("new_graph_custom", context, c_size_t(2 * count), c_bool(0)))
            for i in range(count):
                output = self.call("mul_mat", context, weights[i % len(weights)], inputs[i % 2])
                self.call("backend_tensor_alloc", memory, output, address)
                self.call("build_forward_expand", graphs[-1], output)

        extra = microseconds_between(*(partial(self.compute, graph) for graph in graphs))
        place = c_void_p(y.data_ptr()), c_size_t(0), c_size_t(y.nbytes)
        self.call("backend_tensor_get", output, *place)
        layer.check(y, "ggml")
        return extra / calls

    def compute(self, graph: c_void_p) -> None:
        if self.call("backend_graph_compute", self.backend, graph, returns=c_int) != 0:
            raise RuntimeError("ggml could not compute its graph")


class WebGpu:
    def __init__(self) -> None:
        library, name = (
            onnxruntime_ep_webgpu.get_library_path(),
            onnxruntime_ep_webgpu.get_ep_name(),
        )
        onnxruntime.register_execution_provider_library("webgpu", library)
        self.device = next(each for each in onnxruntime.get_ep_devices() if each.ep_name == name)

    def time(self, layer: Layer, batches: list[int]) -> Timings:
        for dtype in (np.float16, np.float32):
            session = self.open(onnx_model(layer, np.dtype(dtype)))
            for m in batches:
                yield (
                    f"ONNX Runtime, {dtype.__name__} x",
                    m,
                    self.time_products(session, layer, m, dtype),
                )

    def open(self, model: onnx.ModelProto) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        settings = {"enableGraphCapture": "1", "validationMode": "disabled"}
        options.add_provider_for_devices([self.device], settings)
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, enable_fallback=False
        )

    def time_products(
        self, session: onnxruntime.InferenceSession, layer: Layer, m: int, dtype: type
    ) -> float:
        on_device = partial(
            session.create_ortvalue_from_shape_and_type, element_type=dtype, device_type="webgpu"
        )
        x, y, token = on_device([m, layer.k]), on_device([m, layer.n]), on_device([4])
        upload = onnxruntime.OrtValue.ortvalue_from_numpy(layer.x(m).numpy().astype(dtype))
        onnxruntime.copy_tensors([upload], [x])
        binding, options = session.io_binding(), onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(m))
        binding.bind_ortvalue_input("x", x)
        for output in session.get_outputs():  # They share y, so each call waits for the last.
            binding.bind_ortvalue_output(output.name, y)

        def run(passes: int) -> None:
            for _ in range(passes):
                session.run_with_iobinding(binding, options)
            download(token, dtype)  # This waits for the device.

        passes = passes_for(m)
        extra = microseconds_between(partial(run, passes), partial(run, 2 * passes))
        layer.check(torch.from_numpy(download(y, dtype)), "ONNX Runtime")
        session.release_captured_graph(m)
        return extra / passes / layer.copies


def download(value: onnxruntime.OrtValue, dtype: type) -> np.ndarray:
    array: np.ndarray = np.empty(value.shape(), dtype)
    onnxruntime.copy_tensors([value], [onnxruntime.OrtValue.ortvalue_from_numpy(array)])
    return array


def onnx_model(layer: Layer, dtype: np.dtype) -> onnx.ModelProto:
    """It has a node for each copy. Q4_0 pairs a code with the 16th after it, and ONNX the next."""
    blocks = layer.distinct.reshape(DISTINCT_ROWS, layer.k // GROUP, -1)
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1)
    arrays = {
        "codes": (codes[..., ::2] | codes[..., 1::2] << 4)[layer.rows],
        "scales": blocks[..., :2].view(np.float16)[layer.rows, :, 0].astype(dtype),
    }
    element, helper = onnx.helper.np_dtype_to_tensor_dtype(dtype), onnx.helper
    attributes = {"N": layer.n, "K": layer.k, "block_size": GROUP, "accuracy_level": ANY_KERNEL}
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    x = helper.make_tensor_value_info("x", element, ["m", layer.k])
    model = helper.make_model(
        helper.make_graph([], "layer", [x], []), opset_imports=opsets, ir_version=10
    )
    for copy in range(layer.copies):
        for name, array in arrays.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"{name}{copy}"))
        operands = ["x", f"codes{copy}", f"scales{copy}"], [f"y{copy}"]
        model.graph.node.append(
            helper.make_node("MatMulNBits", *operands, domain="com.microsoft", **attributes)
        )
        model.graph.output.append(
            helper.make_tensor_value_info(f"y{copy}", element, ["m", layer.n])
        )
    return model


def time_ours(program: Path, batches: list[int], shrink: int) -> dict[int, list[float]]:
    command = [program, "--shrink", str(shrink), *(w for m in batches for w in ("--m", str(m)))]
    device, _, *lines = subprocess.check_output(command, text=True).splitlines()
    print(device)
    return {int(m): list(map(float, times)) for m, _, *times, _ in map(str.split, lines)}


def print_row(m: int, name: str, times: list[float]) -> None:
    print(f"{m:<5} {name:<38}", *(f"{each:9.1f}" for each in (*times, sum(times))), flush=True)


def main(
    program: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    ggml_folder: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    m: Annotated[list[int] | None, typer.Option()] = None,
    shrink: Annotated[int, typer.Option(min=1, help="Divides N and K, for a quick trial.")] = 1,
) -> None:
    batches = m or [1, 16, 512]
    layers = [Layer(n // shrink, k // shrink, COLD_BYTES // shrink**2) for n, k in BLOCK.values()]
    ours = time_ours(program.resolve(), batches, shrink)
    print(f"{'M':<44}", *(f"{name:>9}" for name in (*BLOCK, "block")))
    theirs: dict[int, dict[str, list[float]]] = {rows: {} for rows in batches}
    for peer in (VulkanGgml(ggml_folder), WebGpu()):
        for layer in layers:
            for name, rows, microseconds in peer.time(layer, batches):
                theirs[rows].setdefault(name, []).append(microseconds)
    for rows, ways in theirs.items():
        best = [min(times) for times in zip(*ways.values(), strict=True)]
        for name, times in (*ways.items(), ("the best of those", best), ("ours", ours[rows])):
            print_row(rows, name, times)
        print(f"{rows:<5} speed-up {sum(best) / sum(ours[rows]):.2f}")


if __name__ == "__main__":
    typer.run(main)
