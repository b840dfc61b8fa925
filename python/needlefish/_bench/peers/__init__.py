"""Other libraries' kernels, given our weights. Each library is imported only when it is used."""

from needlefish.cli._peers._deep_gemm import DeepGemm
from needlefish.cli._peers._gemlite import GemLite
from needlefish.cli._peers._humming import Humming
from needlefish.cli._peers._onnx_runtime import OnnxRuntime
from needlefish.cli._peers._peer import Peer, Task
from needlefish.cli._peers._pytorch_codes import OneDnn, TorchFp8, TorchInt8, TorchSparse
from needlefish.cli._peers._pytorch_weight_only import TorchInt4, TorchInt8Weights

__all__ = ["LIBRARIES", "OneDnn", "OnnxRuntime", "Peer", "Task", "TorchInt4"]

LIBRARIES: dict[str, tuple[type[Peer], ...]] = {
    "pytorch": (TorchInt4, TorchInt8Weights, TorchInt8, OneDnn, TorchFp8, TorchSparse),
    "humming": (Humming,),
    "deepgemm": (DeepGemm,),
    "gemlite": (GemLite,),
    "onnxruntime": (OnnxRuntime,),
}
