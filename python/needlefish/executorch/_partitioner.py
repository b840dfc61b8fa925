"""Chooses the nodes that the delegate runs."""

import warnings
from collections import defaultdict

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from needlefish._lowering._layers import PRODUCTS
from needlefish._lowering._nodes import arguments, operator_name
from needlefish._lowering._rewrite import rewrite
from needlefish.executorch._backend import DEVICE, WEIGHTS_FILE, NeedlefishBackend, require_device
from needlefish.executorch._chains import find_chains, join_activations
from needlefish.executorch._layers import require_runnable
from needlefish.executorch._neighbours import join_neighbours


class NeedlefishPartitioner(Partitioner):
    """Gives each linear layer to the delegate, in `to_edge_transform_and_lower`.

    It takes `needlefish.Linear`, fused or not, and every layer that `needlefish.lower` does. In
    float32, a layer takes in an RMSNorm before it and a residual sum after it, unless PT2E
    quantises its x. A warning names any other layer, with the reason; a later partitioner, such as
    XNNPACK's, may take it. Any other operator of needlefish's raises `ValueError`, because nothing
    else could run it.

    Args:
        device: Where the layers will run: "cpu" or "vulkan". For Vulkan, a layer also takes in a
            SiLU or GELU after it, a gate is joined with its up, and layers with no other operator
            between them share one submission. A scheme that Vulkan lacks raises `ValueError`.
        weights_file: Puts the weights in a file of this name, plus ".ptd", which ExecuTorch's
            `write_tensor_data_to_file` writes. By default they are in the .pte file.
    """

    def __init__(self, device: str = "cpu", *, weights_file: str | None = None) -> None:
        super().__init__()
        require_device("NeedlefishPartitioner", device)
        self._makes_chains = device == "vulkan"
        specs = [CompileSpec(WEIGHTS_FILE, weights_file.encode())] if weights_file else []
        specs.append(CompileSpec(DEVICE, device.encode()))
        self._delegation = DelegationSpec(NeedlefishBackend.__name__, specs)
        self._has_lowered = False

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        # With no decompositions, this only opens regions of no_grad and unwraps tensor subclasses.
        program, reasons = rewrite(exported_program.run_decompositions({}))
        _find_layers(program)  # ExecuTorch's next steps would fail first, with no such reason.
        _warn_of_layers(program, reasons)
        self._has_lowered = True
        return join_neighbours(join_activations(program) if self._makes_chains else program)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if not self._has_lowered:  # The caller is `to_backend`, which lets it change no node.
            reason = "only to_edge_transform_and_lower or needlefish.lower can pack its weight"
            products = (n for n in exported_program.graph.nodes if operator_name(n) in PRODUCTS)
            _warn_of_layers(exported_program, {node.name: reason for node in products})
        tags: dict[str, DelegationSpec] = {}
        layers = _find_layers(exported_program)
        for chain in find_chains(layers) if self._makes_chains else ([each] for each in layers):
            tags[tag := f"needlefish_{len(tags)}"] = self._delegation
            for node in chain:
                node.meta["delegation_tag"] = tag
        tag_constant_data(exported_program)
        return PartitionResult(exported_program, tags)


def _find_layers(program: ExportedProgram) -> list[Node]:
    """The calls of our operators, in branches and loops too. Raises if the delegate lacks one."""
    modules = (each for each in program.graph_module.modules() if isinstance(each, GraphModule))
    nodes = (node for module in modules for node in module.graph.nodes)
    layers = [node for node in nodes if operator_name(node).startswith("needlefish.")]
    for layer in layers:
        require_runnable(layer)
    return layers


def _warn_of_layers(program: ExportedProgram, reasons: dict[str, str]) -> None:
    """A product whose weight depends on an input, as in attention, is no layer."""
    varying = set(program.graph_signature.user_inputs)
    unweighted = set()
    for node in program.graph.nodes:
        if any(operand.name in varying for operand in node.all_input_nodes):
            varying.add(node.name)
        if (names := PRODUCTS.get(operator_name(node))) and arguments(node)[
            names[1]
        ].name in varying:
            unweighted.add(node.name)
    layers = defaultdict(list)
    for name, reason in reasons.items():
        if name not in unweighted:
            layers[reason].append(name)
    if layers:
        listed = "".join(f"\n  {', '.join(names)}: {reason}" for reason, names in layers.items())
        warnings.warn(f"needlefish leaves these layers to ExecuTorch:{listed}", stacklevel=2)
