"""The plugin behind `vllm serve MODEL --quantization needlefish`.

Readers, slicing and packing are the library's. This package has only vLLM's side of them.
"""


def register() -> None:
    """The entry point. vLLM calls it in each of its processes, whether we are wanted or not."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from needlefish._vllm._config import NAME, NeedlefishConfig

    register_quantization_config(NAME)(NeedlefishConfig)
