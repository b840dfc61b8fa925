"""Times linear on the CPU against ONNX Runtime's MatMulNBits and PyTorch's kernels.

Run it as `python benchmarks/cpu_peers.py`, after installing the `dev` extra. The two sides
take turns, and each goes round more copies of its weight than the caches hold.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import onnxruntime
import torch
import typer
from onnx import TensorProto, helper, numpy_helper

import needlefish as nf

Layer = Callable[[torch.Tensor], torch.Tensor]

COLD_BYTES = 200 * 2**20
PEER_ERROR = 0.02  # Of the norm of y. Each side rounds x in its own way.


def needlefish_layer(q: nf.QuantizedWeight) -> Layer:
    return nf.Linear(nf.pack(q))


def onnx_runtime_layer(q: nf.QuantizedWeight) -> Layer:
    (n, k), groups = q.shape, q.scales.shape[1]
    codes = (q.codes[:, ::2] | q.codes[:, 1::2] << 4).view(n, groups, -1)
    options = {"N": n, "K": k, "bits": 4, "block_size": k // groups}
    options["accuracy_level"] = 4  # Quantises x to int8.
    graph = helper.make_graph(
        [
            helper.make_node(
                "MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **options
            )
        ],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", k])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["m", n])],
        [
            numpy_helper.from_array(codes.numpy(), "w"),
            numpy_helper.from_array(q.scales.float().numpy(), "s"),
        ],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its threads may spin within a call, but not on through the other side's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def torch_int4_layer(q: nf.QuantizedWeight) -> Layer:
    group_size = q.shape[1] // q.scales.shape[1]
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(q.codes.int(), 1)
    scales = torch.stack((q.scales.T, torch.zeros_like(q.scales.T)), -1).contiguous()
    return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, codes, group_size, scales)


def torch_float_layer(q: nf.QuantizedWeight) -> Layer:
    return functools.partial(torch.nn.functional.linear, weight=q.codes.clone())


def onednn_layer(q: nf.QuantizedWeight) -> Layer:
    """It is given x's codes, made once and with one scale for all rows. Ours makes its own."""
    codes = torch.ops.onednn.qlinear_prepack((q.codes ^ 0x80).view(torch.int8), None)
    scales = q.scales[:, 0].float()
    weight = (codes, scales, torch.zeros(len(scales), dtype=torch.int64))
    output = (1.0, 0, torch.float32, "none", [], "")
    return lambda x: torch.ops.onednn.qlinear_pointwise(*uint8_codes(x), *weight, None, *output)


@functools.cache
def uint8_codes(x: torch.Tensor) -> tuple[torch.Tensor, float, int]:
    scale = x.abs().max().item() / 127
    return (x / scale + 128).round().byte(), scale, 128


# The peer of each scheme, and the type of x that suits it best.
PEERS = {
    "w4a8-g32": ("ONNX Runtime", onnx_runtime_layer, torch.float32),
    "w4a8-g128": ("ONNX Runtime", onnx_runtime_layer, torch.float32),
    "w4a16-g128": ("PyTorch int4", torch_int4_layer, torch.bfloat16),
    "w8a8": ("oneDNN int8", onednn_layer, torch.float32),
}
# These stand for w16a16, on a weight and an x of that type.
FLOAT_TYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}
PEERS |= {name: ("PyTorch", torch_float_layer, dtype) for name, dtype in FLOAT_TYPES.items()}


def median_seconds(layers: Iterator[Layer], x: torch.Tensor) -> float:
    """Of a burst of calls, after a pause in which the other side's threads go to sleep."""
    time.sleep(0.02)
    times: list[float] = []
    while sum(times) < 0.03:
        start = time.perf_counter()
        next(layers)(x)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(scheme: str, n: int, k: int, batches: list[int], rounds: int) -> None:
    peer, make_peer, dtype = PEERS[scheme]
    weight = torch.randn(n, k)
    q = (
        nf.quantize(weight.to(dtype), "w16a16")
        if scheme in FLOAT_TYPES
        else nf.quantize(weight, scheme)
    )
    copies = min(COLD_BYTES // nf.pack(q).nbytes + 1, 64)
    sides = [
        itertools.cycle([make(q) for _ in range(copies)]) for make in (needlefish_layer, make_peer)
    ]
    for m in batches:
        x = torch.randn(m, k, dtype=dtype)
        for _ in range(copies):
            y, peer_y = (next(side)(x).float() for side in sides)
        if not (y - peer_y).norm() <= PEER_ERROR * peer_y.norm():
            raise RuntimeError(f"{scheme} at M = {m} disagrees with {peer}")
        pairs = [[median_seconds(side, x) for side in sides] for _ in range(rounds)]
        ours, theirs = (statistics.median(times) * 1e6 for times in zip(*pairs, strict=True))
        low, middle, high = statistics.quantiles([b / a for a, b in pairs])
        print(
            f"{scheme:<11} M = {m:<4} {ours:7.0f} µs   {peer} {theirs:7.0f} µs   "
            f"speed-up {middle:.2f} (quartiles {low:.2f}, {high:.2f})"
        )


def main(
    scheme: Annotated[list[str] | None, typer.Option(help=", ".join(PEERS))] = None,
    m: Annotated[list[int] | None, typer.Option()] = None,
    n: int = 14336,
    k: int = 4096,
    rounds: Annotated[int, typer.Option(min=2)] = 9,
) -> None:
    if unknown := set(scheme or ()) - set(PEERS):
        raise typer.BadParameter(
            f"must be among {list(PEERS)}, got {unknown}", param_hint="--scheme"
        )
    print(
        f"N = {n}, K = {k}, {torch.get_num_threads()} threads, "
        f"{torch.ops.needlefish._instruction_set_in_use()}, "
        f"ONNX Runtime {onnxruntime.__version__}, PyTorch {torch.__version__}"
    )
    with torch.inference_mode():
        for name in scheme or PEERS:
            compare(name, n, k, m or [1, 8, 64, 512], rounds)


if __name__ == "__main__":
    typer.run(main)
