"""A copy of an exported program, whose graph and constants can be edited."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    TensorArgument,
)
from torch.fx import GraphModule, Node

from needlefish._lowering._nodes import (
    MismatchError,
    arguments,
    example,
    operator_name,
    source,
    written_by,
)

_STORED_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
# These are worked out once, if their operands are constant.
_FOLDED = (
    *(f"aten.{name}" for name in ("t", "numpy_T", "permute", "transpose", "view", "reshape")),
    *(f"aten.{name}" for name in ("squeeze", "unsqueeze", "slice", "select", "cat", "alias")),
    *(f"aten.{name}" for name in ("to", "_to_copy", "clone", "contiguous", "detach")),
    "aten.lift_fresh_copy",
)
_TYPE_CHECK = "aten._assert_tensor_metadata"  # Export puts one before each cast.
_INNER_TENSOR = "export.access_subclass_inner_tensor"  # Such as the codes of torchao's weights.


class Program:
    def __init__(self, original: ExportedProgram) -> None:
        self._original = original
        # The graph alone is copied: the weights are shared, and so are the symbols of its shapes.
        self.graph = torch.fx.Graph()
        copies: dict[Node, Node] = {}
        for node in original.graph.nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
            copies[node].name = node.name  # The signature goes by names, even of built-ins.
        self.module = GraphModule(original.graph_module, self.graph)
        self.module.meta.update(original.graph_module.meta)

        signature = original.graph_signature
        self._inputs = {spec.arg.name: spec for spec in signature.input_specs}
        self._tensors: dict[Any, Any] = {**original.state_dict, **original.constants}
        self._outputs = copy.deepcopy(signature.output_specs)
        self._added: dict[str, Tensor] = {}

        # A functional graph returns what it changes, and any other changes it in place.
        targets = {spec.target for spec in signature.output_specs} - {None}
        self._changing = {name for name, spec in self._inputs.items() if spec.target in targets}
        for node in self.graph.nodes:
            self._changing |= {written.name for written in written_by(self.module, node)}
        # `preserve_module_call_signature` names the nodes at a submodule's edges.
        self.named = {
            argument.name
            for entry in original.module_call_graph
            if entry.signature
            for argument in (*entry.signature.inputs, *entry.signature.outputs)
        }

    def require_unchanged(self, node: Node, role: str) -> None:
        if node.name in self._changing:
            raise MismatchError(f"{role} must be constant, but the program changes {node.name}")

    def constant(self, node: Any, role: str) -> Any:
        """The value of an argument that is the same on every call."""
        if not isinstance(node, Node):
            return node
        value = self._evaluate(node, role)
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
                raise MismatchError(f"{role} must be a plain tensor, got {type(value).__name__}")
            return value.detach()
        return value

    def _evaluate(self, node: Node, role: str) -> Any:
        self.require_unchanged(node, role)
        name = operator_name(node)
        if name == _INNER_TENSOR:
            return getattr(self._evaluate(source(node), role), str(node.args[1]))
        if name in _FOLDED or name.startswith("quantized_decomposed."):
            operands = torch.fx.map_arg((node.args, node.kwargs), lambda n: self.constant(n, role))
            assert callable(node.target)
            return node.target(*operands[0], **operands[1])
        spec = self._inputs.get(node.name)
        if spec is None or spec.kind not in _STORED_KINDS:
            cause = "an input" if spec else f"made by {name or node.target}"
            raise MismatchError(f"{role} must be constant, but {node.name} is {cause}")
        return self._tensors[spec.target]

    def add_constant(self, tensor: Tensor) -> Node:
        """Not as a buffer, which casting the module would round."""
        first_input = next(
            node
            for node in self.graph.nodes
            if node.op != "placeholder" or self._inputs[node.name].kind == InputKind.USER_INPUT
        )
        number = len(self._added)
        while f"needlefish_{number}" in self._tensors:
            number += 1
        target = f"needlefish_{number}"
        with self.graph.inserting_before(first_input):
            node = self.graph.placeholder(f"c_{target}")
        node.target = node.name
        node.meta["val"] = self._fake_mode().from_tensor(tensor, static_shapes=True)
        self._inputs[node.name] = InputSpec(
            InputKind.CONSTANT_TENSOR, TensorArgument(node.name), target
        )
        self._tensors[target] = self._added[target] = tensor
        return node

    def add_call(self, operator: Any, operands: tuple[Any, ...], like: Node) -> Node:
        """Just before `like`, whose place in the source it takes."""
        if self._original.dialect == "EDGE":
            operator = _edge_operator(operator)
        with self.graph.inserting_before(like):
            node = self.graph.call_function(operator, operands)
        node.meta = {key: value for key, value in like.meta.items() if key != "tensor_meta"}
        with self._fake_mode():
            node.meta["val"] = operator(*torch.fx.map_arg(operands, example))
        return node

    def replace(self, old: Node, new: Node) -> None:
        """Also removes whatever only `old` needed. `new` takes over its name."""
        old.replace_all_uses_with(new)
        new.name, old.name = old.name, new.name
        pending = [old]
        while pending:
            node = pending.pop()
            checks = [user for user in node.users if operator_name(user) == _TYPE_CHECK]
            if node._erased or node.op == "placeholder" or len(node.users) > len(checks):
                continue
            if node is old or self._is_removable(node):
                pending += node.all_input_nodes
                for each in (*checks, node):
                    self.graph.erase_node(each)

    def finish(self) -> ExportedProgram:
        self._drop_unused_constants()
        original = self._original
        inputs = [self._inputs[node.name] for node in self.graph.find_nodes(op="placeholder")]
        kept = {spec.target for spec in inputs}
        dropped = {spec.target for spec in self._inputs.values()} - kept
        self.module.recompile()
        return ExportedProgram(
            root=self.module,
            graph=self.graph,
            graph_signature=ExportGraphSignature(copy.deepcopy(inputs), self._outputs),
            state_dict={k: v for k, v in original.state_dict.items() if k not in dropped},
            range_constraints=dict(original.range_constraints),
            module_call_graph=[copy.copy(entry) for entry in original.module_call_graph],
            example_inputs=original.example_inputs,
            constants={
                k: v for k, v in (original.constants | self._added).items() if k not in dropped
            },
            verifiers=original.verifiers,
        )

    def _is_removable(self, node: Node) -> bool:
        if node.name in self.named:
            return False
        if operator_name(node) == "aten.relu_":  # A layer takes it in only as its sole user.
            return len(arguments(node)["self"].users) == 1
        return not node.is_impure()

    def _drop_unused_constants(self) -> None:
        """Quantisers leave the float weights behind, so those that were never used go too."""
        for node in self.graph.find_nodes(op="placeholder"):
            is_stored = self._inputs[node.name].kind in _STORED_KINDS
            is_unused = all(operator_name(user) == _TYPE_CHECK for user in node.users)
            if is_stored and is_unused and node.name not in self._changing | self.named:
                for each in (*node.users, node):
                    self.graph.erase_node(each)

    def _fake_mode(self) -> Any:
        values = (node.meta.get("val") for node in self._original.graph.nodes)
        return next(value.fake_mode for value in values if hasattr(value, "fake_mode"))


def _edge_operator(operator: Any) -> Any:
    """Only ExecuTorch makes programs in its dialect, so it is installed."""
    from executorch.exir.dialects._ops import ops

    if operator is torch.ops.aten.view.default:
        return ops.edge.aten.view_copy.default
    return getattr(ops.edge.needlefish, operator.overloadpacket.__name__).default
