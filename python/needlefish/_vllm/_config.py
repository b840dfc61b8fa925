"""What vLLM asks of a quantisation method. Whatever is slow to import waits for the flag."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.models.utils import WeightsMapper

    from needlefish._vllm._checkpoint import Checkpoint

NAME = "needlefish"


class NeedlefishConfig(QuantizationConfig):
    _checkpoint: "Checkpoint"

    def __init__(self, values: dict[str, Any] | None = None) -> None:
        """`values` is the model's `quantization_config`, which some have only in a file."""
        super().__init__()
        self._values = values or {}
        cache = self._values.get("kv_cache_scheme")  # Some of ModelOpt's configs have a word here.
        self.kv_cache_scheme = cache if isinstance(cache, dict) else None  # Attention reads it.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NeedlefishConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        from vllm.platforms import current_platform

        halves = [torch.float16, torch.bfloat16]
        return [*halves, torch.float32] if current_platform.is_cpu() else halves

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # Our reader looks for them, and lets several agree.

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        from needlefish._vllm._checkpoint import Checkpoint

        self._checkpoint = Checkpoint(model_name, revision, self._values)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        self._checkpoint.rename(hf_to_vllm_mapper.map_name)

    def get_checkpoint_weight_mapper(self) -> "WeightsMapper":
        """The base class would drop each `g_idx`, and with it act-order."""
        from vllm.model_executor.models.utils import WeightsMapper

        from needlefish._vllm._divisors import renamed_endings

        return WeightsMapper(orig_to_new_suffix=renamed_endings(self._checkpoint))

    def get_cache_scale_mapper(self) -> "WeightsMapper":
        return (self._cache_config() or QuantizationConfig).get_cache_scale_mapper()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> "QuantizeMethodBase | None":
        from vllm import envs
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from needlefish._core.invariance import set_batch_invariant
        from needlefish._vllm._experts import experts_method
        from needlefish._vllm._linear import linear_method

        if envs.VLLM_BATCH_INVARIANT:  # Here, since it is per process and only workers get here.
            set_batch_invariant(True)
        if isinstance(layer, LinearBase | ParallelLMHead):
            method = linear_method(self._checkpoint, layer, prefix, self.packed_modules_mapping)
            return method or (UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None)
        if isinstance(layer, RoutedExperts):
            return experts_method(self._checkpoint, layer, prefix)
        if isinstance(layer, Attention | MLAAttention) and (config := self._cache_config()):
            return config.get_quant_method(layer, prefix)
        return None

    def _cache_config(self) -> QuantizationConfig | None:
        """vLLM's own config, which loads the scales of the attention cache."""
        from vllm.model_executor.layers.quantization import get_quantization_config

        format = self._checkpoint.format
        values = format.cache_settings(self._values)
        return None if values is None else get_quantization_config(format.name).from_config(values)
