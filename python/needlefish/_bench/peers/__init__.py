"""Other libraries' kernels, given our weights. Each library is imported only when it is used."""

from needlefish._bench.peers.bitsandbytes import Bitsandbytes
from needlefish._bench.peers.deep_gemm import DeepGemm
from needlefish._bench.peers.gemlite import GemLite
from needlefish._bench.peers.humming import Humming
from needlefish._bench.peers.onnx_runtime import OnnxRuntime
from needlefish._bench.peers.peer import Peer, Task
from needlefish._bench.peers.pytorch_codes import OneDnn, TorchFp8, TorchInt8, TorchSparse
from needlefish._bench.peers.pytorch_weight_only import TorchInt4, TorchInt8Weights

__all__ = ["LIBRARIES", "OneDnn", "OnnxRuntime", "Peer", "Task", "TorchInt4"]

LIBRARIES: dict[str, tuple[type[Peer], ...]] = {
    "pytorch": (TorchInt4, TorchInt8Weights, TorchInt8, OneDnn, TorchFp8, TorchSparse),
    "humming": (Humming,),
    "deepgemm": (DeepGemm,),
    "gemlite": (GemLite,),
    "bitsandbytes": (Bitsandbytes,),
    "onnxruntime": (OnnxRuntime,),
}
