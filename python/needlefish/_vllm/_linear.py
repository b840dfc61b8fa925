"""vLLM's linear layers and output head: replicated, parallel or fused."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase

from needlefish._core import blas, operators
from needlefish._core.invariance import is_batch_invariant
from needlefish._core.packed_weight import pack
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight, with_scheme
from needlefish._core.scheme import Scheme
from needlefish._core.slicing import concatenate, difference, interleave, share_of_columns
from needlefish._files.errors import located
from needlefish._vllm._checkpoint import Checkpoint, Source, latent_scheme
from needlefish._vllm._dequantized import DEQUANTIZED_LAYERS, DequantizedLinearMethod
from needlefish._vllm._divisors import InputDivisors
from needlefish._vllm._gating import take_gate
from needlefish._vllm._inbox import Inbox, intercept_loaders, logger, refuse_scales
from needlefish._vllm._packed import PackedStore

ShardId = str | int | tuple[int, ...] | None

# Not every model declares these.
_USUAL_FUSIONS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}


def linear_method(
    checkpoint: Checkpoint, layer: Any, name: str, fusions: Mapping[str, list[str]]
) -> LinearMethodBase | None:
    """Returns None for a float layer, which vLLM runs itself."""
    leaf = name.rpartition(".")[2]
    found = [checkpoint.find(name)]
    if found == [None]:
        parts = {**_USUAL_FUSIONS, **fusions}.get(leaf, [])
        found = [checkpoint.find(name.removesuffix(leaf) + part) for part in parts]
    sources = [source for source in found if source]
    if not sources and isinstance(layer, LinearBase):
        refuse_scales(layer, name, [""])
    if all(source.is_float for source in sources):
        return None
    if name.endswith(DEQUANTIZED_LAYERS):
        return DequantizedLinearMethod(checkpoint, sources[0])
    # A part that is not stored is a copy of another, as when keys serve as values.
    return NeedlefishLinearMethod(checkpoint, [source or sources[-1] for source in found])


class NeedlefishLinearMethod(LinearMethodBase):
    requires_device_loading = False

    def __init__(self, checkpoint: Checkpoint, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._inbox = Inbox(checkpoint.format)
        self._pieces: dict[int, QuantizedWeight] = {}  # Until all have come, by first output.
        self.activation: str | None = None  # The gate of an MLP, if the epilogue has taken it.

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
    ) -> None:
        self._outputs = sum(output_partition_sizes)
        self._shares = input_size // input_size_per_partition  # 1 unless K is split.
        self._load_as_vllm = weight_loader
        self.store = PackedStore(layer.prefix)
        self._divisors = None
        if self._sources[0].divisors:
            self._divisors = InputDivisors(layer, self.store, input_size_per_partition)
        self._may_gate = get_current_vllm_config().lora_config is None  # Adapters come before it.
        self._inbox.add_placeholders(layer, "", self._sources, partial(self._load, layer))
        if layer.prefix.endswith(".in_proj"):  # Mamba2 may bring its own choice of a rank's rows.
            choose_rows = partial(setattr, self, "_load_as_vllm")
            intercept_loaders(layer, partial(self._load, layer), choose_rows)

    def dequantize_weight(self, layer: Any) -> NoReturn:
        raise ValueError(
            f"{layer.prefix}: vLLM's model runs this layer as floats, so it must be stored so"
        )

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A quantised head is no longer the embedding, whatever the config says."""
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        self._inbox.finish_loading()
        self.store.finish_loading()
        if self._divisors:
            self._divisors.require_loaded(layer)
        if hasattr(layer, "weight"):  # MLA would convert x to its type, unless that is bytes.
            layer.weight.data = layer.weight.data.to(torch.uint8)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._divisors:
            x = (x / self._divisors.values).to(x.dtype)
        outputs, first = [], 0
        for packed, layout, n in self._operands:
            part = None if bias is None else bias[first : first + n]
            if layout in blas.TYPES:
                outputs.append(blas.linear(x, packed, layout, n, part, None))
            else:
                options = (part, self.activation, False)
                outputs.append(operators.linear_forward(x, packed, layout, n, *options))
            first += n
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def _load(
        self, layer: Any, suffix: str, param: Tensor, loaded_weight: Tensor, shard: ShardId = None
    ) -> None:
        source = self._source_of(layer, shard)
        weight = self._inbox.receive(shard, source, suffix, loaded_weight, None, layer.input_size)
        if weight is None:
            return
        with located(source):
            is_blas = weight.scheme == UNQUANTIZED and self.store.device.type == "cuda"
            if is_blas and is_batch_invariant():
                raise ValueError(
                    f"VLLM_BATCH_INVARIANT on a GPU needs every part of {layer.prefix} to be "
                    "quantised, got this float one"
                )
            if getattr(layer, "is_mla_kv_b_proj", False):
                weight = _without_static_scale(weight)
            weight = share_of_columns(weight, layer.tp_rank % self._shares, self._shares)
            for first, rows in _runs(self._rows_taken(layer, weight.shape[0], shard)):
                self._pieces[first] = weight[rows]
            if sum(piece.shape[0] for piece in self._pieces.values()) == self._outputs:
                self._pack(layer)

    def _source_of(self, layer: Any, shard: ShardId) -> Source:
        if shard is None or len(self._sources) == 1:
            return self._sources[0]
        index = layer.shard_ids.index(shard[0] if isinstance(shard, tuple) else shard)
        # Where shards outnumber sources, the first source holds several.
        return self._sources[max(index - max(len(layer.shard_ids) - len(self._sources), 0), 0)]

    def _rows_taken(self, layer: Any, n: int, shard: ShardId) -> list[int]:
        """For each of this rank's outputs, which of a source's n rows it is, or -1.

        The layer's own loader tells us, by loading the rows' numbers. So we need not know how it
        repeats key and value heads, or pads a vocabulary.
        """
        taken = torch.full((self._outputs,), -1, device="cpu")
        vars(taken)["output_dim"] = 0
        shards = () if shard is None else (shard,)
        misfit = ValueError(f"must have the rows that the config gives {layer.prefix}, got {n}")
        try:
            self._load_as_vllm(taken, torch.arange(n, device="cpu"), *shards)
        except (AssertionError, RuntimeError) as error:
            raise misfit from error
        if n > (taken >= 0).sum() * layer.tp_size:
            raise misfit
        return taken.tolist()

    def _pack(self, layer: Any) -> None:
        """Neighbours share a call if they can."""
        groups: list[list[QuantizedWeight]] = []
        for first in sorted(self._pieces):
            piece = self._pieces.pop(first)
            if groups and not (reason := difference([groups[-1][0], piece])):
                groups[-1].append(piece)
                continue
            if groups:
                logger.warning_once(
                    "needlefish: some fused layers take several calls. To share one, parts %s",
                    reason,
                )
            groups.append([piece])
        weights = [concatenate(group) for group in groups]
        is_one_call = len(weights) == 1 and weights[0].scheme != UNQUANTIZED
        if self._may_gate and is_one_call and not self.store.weights:
            self.activation = take_gate(layer)
        if self.activation and is_one_call:
            half = self._outputs // 2
            weights = [interleave(weights[0][:half], weights[0][half:])]
        self.store.fill([pack(each, self.store.device) for each in weights], self.activation)
        # Plain tensors, since vLLM's compiler splits and caches the graph that they enter.
        self._operands = [(w._bytes, w._layout, w._n) for w in self.store.weights]


def _runs(rows: Sequence[int]) -> list[tuple[int, slice]]:
    """Each run of consecutive rows, after the position of its first. -1 is no row."""
    runs: list[tuple[int, slice]] = []
    for position, row in enumerate(rows):
        if position and row > 0 and row == rows[position - 1] + 1:
            first, run = runs[-1]
            runs[-1] = first, slice(run.start, row + 1)
        elif row >= 0:
            runs.append((position, slice(row, row + 1)))
    return runs


def _without_static_scale(weight: QuantizedWeight) -> QuantizedWeight:
    scheme = latent_scheme(Scheme.parse(weight.scheme))
    return with_scheme(weight, scheme, input_scale=None, input_zero_point=None)
