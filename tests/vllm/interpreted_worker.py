"""A CPU worker for PyPI's vLLM, which is built for CUDA and so has none of its CPU kernels.

Attention and the model runner use vLLM's Triton kernels instead, in Triton's interpreter.
"""

from vllm.config import CompilationMode
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker


class InterpretedWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        Worker.__init__(self, *args, **kwargs)  # CPUWorker's binds memory with a missing kernel.


class PiecewiseWorker(InterpretedWorker):
    """Splits the traced graph as on a GPU. vLLM's passes over the pieces need CUDA operators."""

    def load_model(self, **options):
        compilation = self.vllm_config.compilation_config
        compilation.mode, compilation.splitting_ops = CompilationMode.VLLM_COMPILE, None
        compilation.backend, compilation.compile_sizes = "eager", []
        compilation.set_splitting_ops_for_v1(self.parallel_config.all2all_backend)
        super().load_model(**options)


class InterpretedAttention(TritonAttentionImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        """The kernel's launcher asks for a GPU's capability. The cache is [B, H, N, 2 * D]."""
        tokens = (slot_mapping >= 0).nonzero().flatten()
        slots, size = slot_mapping[tokens], kv_cache.shape[2]
        blocks, places = slots // size, slots % size
        kv_cache[blocks, :, places, : self.head_size] = key[tokens]
        kv_cache[blocks, :, places, self.head_size :] = value[tokens]


@register_backend(AttentionBackendEnum.CPU_ATTN)
class InterpretedBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return InterpretedAttention
