"""Turns a graph of linear layers into the delegate's blob and constants."""

import hashlib
from typing import Any, final

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from needlefish._core.library import ops
from needlefish._lowering._nodes import arguments, example, operator_name
from needlefish._lowering._rewrite import rewrite
from needlefish.executorch import _blob
from needlefish.executorch._layers import EDGE_LINEAR, LAYERS, operands, require_runnable

DEVICE, WEIGHTS_FILE = "device", "weights_file"  # The keys of compile specs.
_ALIGNMENT = 64  # A mapped weight then starts on a cache line.


def require_device(operation: str, device: str) -> None:
    if device not in ("cpu", "vulkan"):
        raise ValueError(f"{operation}: device must be 'cpu' or 'vulkan', got {device!r}")


@final
class NeedlefishBackend(BackendDetails):
    """`to_backend("NeedlefishBackend", edge_program, [])` delegates a whole program.

    That must be nothing but layers that `needlefish.lower` takes, or `ValueError` names the rest.
    With `[CompileSpec("device", b"vulkan")]`, it runs through Vulkan.
    """

    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        """`preprocess` changes nothing, so the weights need no copy."""
        return edge_program

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        options = {
            s.key: s.value.decode() for s in compile_specs if s.key in (DEVICE, WEIGHTS_FILE)
        }
        require_device("delegate", options.get(DEVICE, "cpu"))
        program, reasons = rewrite(edge_program)
        results = _results(program)
        layers = _layers(program, results, reasons)

        placeholders = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        used = {operand for layer in layers for operand in operands(layer)}
        stored = [node for node in placeholders if node in used and node not in inputs]
        numbers = {node: number for number, node in enumerate([*inputs, *stored, *layers])}

        held = {**program.state_dict, **program.constants}
        tensors = {node: held[specs[node].target] for node in stored}
        layouts = {layer: arguments(layer)["layout"] for layer in layers}
        if options.get(DEVICE) == "vulkan":
            tensors, layouts = _for_vulkan(tensors, layouts)

        store = NamedDataStore()
        blob = _blob.encode(
            len(inputs),
            [_store(store, tensors[node], options.get(WEIGHTS_FILE)) for node in stored],
            [_describe(layer, layouts[layer], numbers) for layer in layers],
            [numbers[node] for node in results],
        )
        return PreprocessResult(blob, data_store_output=store.get_named_data_store_output())


def _results(program: ExportedProgram) -> list[Node]:
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise ValueError(f"delegate: it changes no tensor in place, got {spec.target}")
    returned: Any = program.graph.output_node().args[0]
    for value in returned:
        if not isinstance(value, Node) or value.op == "placeholder" or returned.count(value) > 1:
            raise ValueError(f"delegate: each output must be a different layer's y, got {value}")
    return list(returned)


def _layers(program: ExportedProgram, results: list[Node], reasons: dict[str, str]) -> list[Node]:
    """The nodes that the results depend on, in order."""
    needed = set(results)
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    layers = [node for node in program.graph.nodes if node in needed and node.op != "placeholder"]
    if others := [node for node in layers if operator_name(node) not in LAYERS]:
        listed = "; ".join(
            f"{node.name} ({reasons.get(node.name) or operator_name(node) or node.target})"
            for node in others
        )
        raise ValueError(
            f"delegate: the program must be linear layers alone, got {listed}. "
            "NeedlefishPartitioner leaves such nodes to ExecuTorch"
        )
    for layer in layers:
        require_runnable(layer)
        for operand in layer.all_input_nodes:
            _require_row_major(layer, operand)
    return layers


def _require_row_major(layer: Node, operand: Node) -> None:
    tensor = example(operand)
    if tensor.dim() == 4 and tensor.dim_order() == (0, 2, 3, 1) and not tensor.is_contiguous():
        raise ValueError(
            f"delegate: the x of {layer.name} must be contiguous, got channels_last; "
            "call contiguous() on it"
        )


def _for_vulkan(
    tensors: dict[Node, torch.Tensor], layouts: dict[Node, str]
) -> tuple[dict[Node, torch.Tensor], dict[Node, str]]:
    """The graph's weights are packed for the CPU, because PyTorch can run only those."""
    new_tensors, new_layouts = dict(tensors), {}
    for layer, layout in layouts.items():
        weight = arguments(layer)["packed"]
        if weight not in tensors:
            raise ValueError(f"delegate: on vulkan a weight must be constant, got {weight.name}")
        try:
            new_tensors[weight], new_layouts[layer] = ops._repack_for_vulkan(
                tensors[weight], layout
            )
        except ValueError as error:
            raise ValueError(f"delegate: {layer.name} cannot run on vulkan: {error}") from None
    return new_tensors, new_layouts


def _store(store: NamedDataStore, tensor: torch.Tensor, file: str | None) -> _blob.Constant:
    """Equal tensors get the same key, and so are stored once."""
    data = tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    key = hashlib.sha256(data).hexdigest()
    store.add_named_data(key, data, alignment=_ALIGNMENT, external_tag=file)
    return _blob.Constant(key, tensor.dtype, tensor.shape)


def _describe(layer: Node, layout: str, numbers: dict[Node, int]) -> _blob.Layer:
    given = arguments(layer)
    return _blob.Layer(
        layout=layout,
        activation=given["activation"] or "none",
        operands=[None if node is None else numbers[node] for node in operands(layer)],
        follows_pt2e=operator_name(layer) == EDGE_LINEAR,
        dtype=given.get("dtype") or example(layer).dtype,
        norm_eps=given.get("norm_eps", 0),
        y_scale=given.get("y_scale") or 0,
        y_zero_point=given.get("y_zero_point", 0),
        returns_codes=given.get("returns_codes", False),
    )
