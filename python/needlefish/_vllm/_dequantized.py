"""Quantised layers whose weight vLLM's model multiplies for itself, as floats."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from needlefish._vllm._checkpoint import Checkpoint, Source
from needlefish._vllm._inbox import Inbox, not_loaded

# Sparse attention, as in DeepSeek-V3.2, makes one float matrix of these. Each rank has all of it.
DEQUANTIZED_LAYERS = (".indexer.wk", ".indexer.weights_proj")


class DequantizedLinearMethod(UnquantizedLinearMethod):
    """Decodes the stored weight into an ordinary parameter."""

    def __init__(self, checkpoint: Checkpoint, source: Source) -> None:
        super().__init__()
        self._source = source
        self._inbox = Inbox(checkpoint.format)
        self._is_loaded = False

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        weight, load = layer.weight, partial(self._load, layer, layer.weight.shape)
        self._inbox.add_placeholders(layer, "", [self._source], load)
        weight.weight_loader = partial(load, "weight")
        layer.weight = weight

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self._is_loaded:
            raise not_loaded(layer.prefix)
        super().process_weights_after_loading(layer)

    def _load(
        self, layer: Any, shape: tuple[int, int], suffix: str, param: Tensor, loaded_weight: Tensor
    ) -> None:
        weight = self._inbox.receive(None, self._source, suffix, loaded_weight, *shape)
        if weight is not None:
            # In place, because it is a view of the model's matrix.
            layer.weight.data.copy_(weight.dequantize())
            self._is_loaded = True
