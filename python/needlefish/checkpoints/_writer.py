"""What the writers of all formats share."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from needlefish._library import ops
from needlefish._quantized_weight import QuantizedWeight, describe_scheme
from needlefish.checkpoints._stored import Activations, Outline, plain_group_index

Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True)
class SavedLayer:
    """What a writer must know of every layer before it writes any."""

    path: str  # In the checkpoint.
    module_path: str
    outline: Outline
    bits: int
    is_integer: bool
    group_size: int
    per_tensor: bool
    block_rows: int
    symmetric: bool
    has_zero_point_0: bool
    activations: Activations | None

    @staticmethod
    def of(
        path: str, module_path: str, weight: QuantizedWeight, activations: Activations | None
    ) -> "SavedLayer":
        n, k = weight.shape
        index = weight.group_index
        act_order = index is not None and not torch.equal(
            index, plain_group_index(weight.scheme, k)
        )
        has_global_scale = weight.channel_scales is not None
        bits, is_integer, per_tensor, block_rows = ops._scheme_parts(weight.scheme)
        return SavedLayer(
            path=path,
            module_path=module_path,
            outline=Outline(weight.scheme, n, k, weight.scales.dtype, act_order, has_global_scale),
            bits=bits,
            is_integer=is_integer,
            group_size=describe_scheme("save", weight.scheme).group_size,
            per_tensor=per_tensor,
            block_rows=block_rows,
            symmetric=weight.zero_points is None,
            has_zero_point_0=weight.zero_points is not None and not weight.zero_points.all(),
            activations=activations,
        )


class Writer(Protocol):
    """Made from the quantised layers and the float ones' paths, refusing what it cannot hold."""

    holds_activations: bool
    config: dict[str, Any]

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        """By suffix."""


def commonest(values: Iterable[Value]) -> Value:
    return Counter(values).most_common(1)[0][0]
