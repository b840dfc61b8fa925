"""What the writers of all formats share."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import SchemeFacts
from needlefish._formats.common.schemes import split_suffix
from needlefish._formats.common.stored import Outline, Unapplied, plain_group_index

Value = TypeVar("Value", bound=Hashable)

ANY = "*"  # In a path, it stands for one name, such as each expert's number.

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)[0-9]+(?=\.)")


@dataclass(frozen=True)
class SavedLayer:
    """What a writer must know of every layer before it writes any."""

    path: str  # In the checkpoint.
    module_path: str
    outline: Outline  # Of the dense codes.
    suffix: str  # What the scheme has beyond that, such as "-2of4".
    facts: SchemeFacts
    group_size: int
    symmetric: bool
    has_zero_point_0: bool
    is_static: bool
    unapplied: Mapping[str, Unapplied]
    divisors: tuple[float, ...] = ()  # NVFP4's global scale, of each expert if it stands for all.
    is_unpacked: bool = False  # Whether compressed-tensors gives each integer code a byte.
    has_wide_scales: bool = False  # Whether its 16-bit scales are stored in float32.

    @staticmethod
    def of(
        path: str, module_path: str, weight: QuantizedWeight, unapplied: Mapping[str, Unapplied]
    ) -> "SavedLayer":
        n, k = weight.shape
        index = weight.group_index
        act_order = index is not None and not torch.equal(
            index, plain_group_index(weight.scheme, k)
        )
        channels = weight.channel_scales
        facts = SchemeFacts.of(weight.scheme)
        scheme, suffix = split_suffix(weight.scheme)
        if facts.quantizes_activations:  # The layer may have had another weight when it was loaded.
            unapplied = {side: kept for side, kept in unapplied.items() if side != "input"}
        return SavedLayer(
            path=path,
            module_path=module_path,
            outline=Outline(scheme, n, k, weight.scales.dtype, act_order, channels is not None),
            suffix=suffix,
            facts=facts,
            group_size=facts.group_size,
            symmetric=weight.zero_points is None,
            has_zero_point_0=weight.zero_points is not None and not weight.zero_points.all(),
            is_static=weight.input_scale is not None,
            unapplied=unapplied,
            divisors=() if channels is None or scheme != "nvfp4" else (channels[0].item(),),
        )


class Writer(Protocol):
    """Made from the quantised layers and the float ones' paths, refusing what it cannot hold."""

    config: dict[str, Any]

    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        """By suffix."""


def require_one_scheme(format: str, layers: Sequence[SavedLayer]) -> None:
    first = layers[0]
    for layer in layers:
        if layer.outline.scheme != first.outline.scheme:
            raise ValueError(
                f"{layer.path}: {format} holds one scheme, got {layer.outline.scheme} beside "
                f"{first.outline.scheme} in {first.path}"
            )


def as_pattern(path: str) -> str:
    """A regular expression that matches `path`, from the start of a text to its end."""
    return "[^.]+".join(map(re.escape, path.split(ANY))) + "$"


def with_any_expert(name: str) -> str:
    return _EXPERT_NUMBER.sub(ANY, name)


def commonest(values: Iterable[Value]) -> Value:
    return Counter(values).most_common(1)[0][0]
