"""Quantised layers whose weight vLLM's model multiplies for itself, as floats."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from needlefish._core.slicing import share_of_rows
from needlefish._vllm._checkpoint import Checkpoint, Source
from needlefish._vllm._inbox import Inbox, not_loaded

# Sparse attention, as in DeepSeek-V3.2, makes one float matrix of the first two. DeepSeek-V4
# multiplies each group of heads by its own rows of the third.
DEQUANTIZED_LAYERS = (".indexer.wk", ".indexer.weights_proj", ".attn.wo_a")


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
        self._inbox.finish_loading()
        super().process_weights_after_loading(layer)

    def _load(
        self, layer: Any, shape: tuple[int, int], suffix: str, param: Tensor, loaded_weight: Tensor
    ) -> None:
        """`shape` is that of this rank's rows."""
        whole = (layer.output_size, shape[1])
        weight = self._inbox.receive(None, self._source, suffix, loaded_weight, *whole)
        if weight is not None:
            ranks = layer.output_size // shape[0]
            share = share_of_rows(weight, layer.tp_rank % ranks, ranks, pieces=1)
            # In place, because it may be a view of the model's matrix.
            layer.weight.data.copy_(share.dequantize())
            if hasattr(layer, "weight_scale_inv"):  # On the CPU, DeepSeek-V4 multiplies by it.
                layer.weight_scale_inv.data = layer.weight.new_ones(1)
            self._is_loaded = True
