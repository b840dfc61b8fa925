"""Records the operators that a function runs, as a graph that can run them again.

A recording has the limits of a CUDA graph: shapes are fixed, and Python never sees a tensor's
values. Unlike a CUDA graph, it can be rewritten, and it runs on any device. `make_fx` would give
much the same graph, but takes seconds for a large model.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

aten = torch.ops.aten

# The rewrites look for these, so they are not broken into their parts.
_KEPT_WHOLE = {aten.scaled_dot_product_attention.default, aten.rms_norm.default}
_READS_VALUES = "its forward reads a tensor's values in Python"


class UnrepeatableError(Exception):
    """Says why running the same operators again would not do what the function does."""


class Value(NamedTuple):
    """What is known of the tensor that a node gave."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: StorageWeakRef


@dataclass
class Recording:
    graph: fx.Graph  # It takes the function's inputs, and then the constants.
    constants: list[Tensor]  # Such as weights. They are not copies.
    written: set[StorageWeakRef]  # The memory that some operator changes in place.

    def add_constant(self, tensor: Tensor) -> fx.Node:
        last = self.graph.find_nodes(op="placeholder")[-1]
        with self.graph.inserting_after(last):
            node = self.graph.placeholder(f"constant_{len(self.constants)}")
        node.meta["value"] = _describe(tensor)
        self.constants.append(tensor)
        return node

    def is_stable(self, *nodes: fx.Node) -> bool:
        """Whether these are tensors that never change, so that they may be read at any time."""
        return all("value" in n.meta and value_of(n).storage not in self.written for n in nodes)


def value_of(node: fx.Node) -> Value:
    value: Value = node.meta["value"]
    return value


def record(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Recording:
    """Call it in inference mode. A second run of `function` must give the same as the first."""
    recorder = _Recorder(inputs)
    with _RefusesReads(), recorder:
        result = function(*inputs)
    recording = recorder.finish(result)
    interpreter = fx.Interpreter(torch.nn.Module(), graph=recording.graph)
    again = interpreter.run(*inputs, *recording.constants)
    if not torch.allclose(again, result, rtol=0, atol=0, equal_nan=True):
        raise UnrepeatableError("its forward is random, or runs kernels that PyTorch does not see")
    return recording


class _RefusesReads(TorchFunctionMode):
    """These methods reach a tensor's values without calling an operator."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
            raise UnrepeatableError(_READS_VALUES)
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = Recording(fx.Graph(), [], set())
        self._nodes = WeakTensorKeyDictionary()
        self._constant_memory: set[StorageWeakRef] = set()
        self._varying_memory: set[StorageWeakRef] = set()
        for index, tensor in enumerate(inputs):
            self._last_input = self._recording.graph.placeholder(f"input_{index}")
            self._bind(tensor, self._last_input)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise each operator would pay for disabling the compiler.

    def finish(self, result: Tensor) -> Recording:
        self._recording.graph.output(self._node_of(result))
        if self._recording.written & self._constant_memory:
            raise UnrepeatableError("its forward writes to one of its own tensors")
        return self._recording

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):
            with self:
                return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func is aten.detach_.default:  # Its schema says that it writes, but no value changes.
            return args[0]
        if func is aten.lift_fresh.default:  # Each run needs its own copy of a literal.
            func = aten.clone.default
        _require_repeatable(func, args, kwargs)
        operands: Any = fx.node.map_aggregate((args, kwargs), self._node_of)
        node = self._recording.graph.call_function(func, operands[0], dict(operands[1]))
        for index, name in _written_arguments(func):
            target = args[index] if index < len(args) else kwargs.get(name)
            for tensor in target if isinstance(target, list | tuple) else [target]:
                if tensor is not None:
                    self._recording.written.add(StorageWeakRef(tensor.untyped_storage()))
        result = func(*args, **kwargs)
        self._bind(result, node)
        return result

    def _bind(self, result: object, node: fx.Node) -> None:
        if isinstance(result, list | tuple):
            for index, each in enumerate(result):
                self._bind(each, node.graph.call_function(operator.getitem, (node, index)))
        elif isinstance(result, Tensor):
            # An operator that works in place returns a tensor that has a node already.
            self._nodes.setdefault(result, node)
            node.meta["value"] = value = _describe(result)
            if value.storage not in self._constant_memory:
                self._varying_memory.add(value.storage)
        elif result is not None:
            raise UnrepeatableError(_READS_VALUES)

    def _node_of(self, operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        if (node := self._nodes.get(operand)) is not None:
            return node
        if type(operand) not in (Tensor, torch.nn.Parameter):
            raise UnrepeatableError(f"its forward computes with a {type(operand).__name__}")
        storage = StorageWeakRef(operand.untyped_storage())
        if storage in self._varying_memory:
            raise UnrepeatableError("its forward makes a view that PyTorch does not see")
        graph, constants = self._recording.graph, self._recording.constants
        with graph.inserting_after(self._last_input):
            self._last_input = graph.placeholder(f"constant_{len(constants)}")
        constants.append(operand)
        self._constant_memory.add(storage)
        self._bind(operand, self._last_input)
        return self._last_input


def _describe(tensor: Tensor) -> Value:
    storage = StorageWeakRef(tensor.untyped_storage())
    return Value(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, storage)


@cache
def _is_composite(func: Any) -> bool:
    key = torch.DispatchKey.CompositeImplicitAutograd
    return func not in _KEPT_WHOLE and torch._C._dispatch_has_kernel_for_dispatch_key(
        func.name(), key
    )


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


def _require_repeatable(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if func in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        has_varying_shape = any(each is not None and each.dtype == torch.bool for each in args[1])
    else:
        has_varying_shape = torch.Tag.dynamic_output_shape in func.tags
    if has_varying_shape:
        raise UnrepeatableError(f"its forward calls {func}, whose shapes depend on values")
    if func is aten._to_copy.default or func is aten.copy_.default:
        other = args[1].device if len(args) > 1 else kwargs.get("device") or args[0].device
        if other.type != args[0].device.type:
            raise UnrepeatableError("its forward copies a tensor between the CPU and a GPU")
    if "c10d" in func.namespace:
        raise UnrepeatableError("its forward communicates with other processes")
