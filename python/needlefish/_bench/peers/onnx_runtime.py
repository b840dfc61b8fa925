"""ONNX Runtime's MatMulNBits, on the CPU."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from needlefish._bench.peers.peer import Peer, Product, Task
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight

_FLOAT_ARITHMETIC, _INT8_ARITHMETIC = 1, 4  # Its accuracy levels.


class OnnxRuntime(Peer):
    name = "ONNX Runtime"
    packages = ("onnxruntime", "onnx")
    devices = ("cpu",)
    most_copies = 128  # Each is a session, with threads of its own.

    @staticmethod
    def runs(task: Task) -> bool:
        scheme = task.scheme
        is_int4 = scheme.is_integer and scheme.bits == 4 and scheme.zero_points != "float"
        takes_x = task.is_plain and not (scheme.has_fp8_activations or scheme.has_input_scale)
        return is_int4 and takes_x and scheme.group_size in (16, 32, 64, 128, 256)

    @staticmethod
    def quantizes(task: Task) -> bool:
        return True

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        self._require_type(torch.float32)
        self._require_multiples(1, self.task.scheme.group_size)
        codes = _nibbles(weight.codes).view(*weight.scales.shape, -1)
        zero_points = [] if weight.zero_points is None else [_nibbles(weight.zero_points)]
        return codes, weight.scales.float(), *zero_points

    def copy(self) -> Sequence[Any]:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        # Its threads may spin within a call, but not on through another side's turn.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        return [onnxruntime.InferenceSession(self._model, settings, ["CPUExecutionProvider"])]

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        inputs = {"x": x.numpy()}
        return lambda session: torch.from_numpy(session.run(None, inputs)[0])

    @cached_property
    def _model(self) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        constants = [
            numpy_helper.from_array(tensor.numpy(), name)
            for tensor, name in zip(self.tensors, ("codes", "scales", "zero_points"), strict=False)
        ]
        quantizes = self.task.scheme.quantizes_activations
        node = helper.make_node(
            "MatMulNBits",
            ["x", *(constant.name for constant in constants)],
            ["y"],
            domain="com.microsoft",
            N=self.n,
            K=self.k,
            bits=4,
            block_size=self.task.scheme.group_size,
            accuracy_level=_INT8_ARITHMETIC if quantizes else _FLOAT_ARITHMETIC,
        )
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", self.k])
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["m", self.n])
        graph = helper.make_graph([node], "linear", [x], [y], constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        serialized: bytes = model.SerializeToString()
        return serialized


def _nibbles(codes: Tensor) -> Tensor:
    """Two to a byte, the first in the low half. Each row is padded to whole bytes."""
    codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, ::2] | codes[:, 1::2] << 4
