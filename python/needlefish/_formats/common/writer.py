"""What the writers of all formats share."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch

from needlefish._core.quantized_weight import QuantizedWeight, plain_group_index
from needlefish._core.scheme import NVFP4, Scheme
from needlefish._formats.common.stored import Outline, Unapplied

Value = TypeVar("Value", bound=Hashable)

ANY = "*"  # In a path, it stands for one name, such as each expert's number.

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)[0-9]+(?=\.)")


@dataclass(frozen=True)
class SavedLayer:
    """What a writer must know of every layer before it writes any."""

    path: str  # In the checkpoint.
    module_path: str
    scheme: Scheme
    outline: Outline  # Files hold dense codes, so this has `scheme.dense`.
    has_zero_point_0: bool
    unapplied: Mapping[str, Unapplied]
    divisors: tuple[float, ...] = ()  # NVFP4's global scale, of each expert if it stands for all.
    is_unpacked: bool = False  # Whether compressed-tensors gives each integer code a byte.
    has_wide_scales: bool = False  # Whether its 16-bit scales are stored in float32.
    is_embedding: bool = False
    is_tied: bool = False  # Whether a layer that is not stored shares its weight.

    @staticmethod
    def of(
        path: str, module_path: str, weight: QuantizedWeight, unapplied: Mapping[str, Unapplied]
    ) -> "SavedLayer":
        n, k = weight.shape
        index = weight.group_index
        scheme = Scheme.parse(weight.scheme)
        act_order = index is not None and not torch.equal(index, plain_group_index(scheme, k))
        channels = weight.channel_scales
        if scheme.quantizes_activations:  # The layer may have had another weight when loaded.
            unapplied = {side: kept for side, kept in unapplied.items() if side != "input"}
        return SavedLayer(
            path=path,
            module_path=module_path,
            scheme=scheme,
            outline=Outline(
                scheme.dense, n, k, weight.scales.dtype, act_order, channels is not None
            ),
            has_zero_point_0=weight.zero_points is not None and not weight.zero_points.all(),
            unapplied=unapplied,
            divisors=() if channels is None or scheme != NVFP4 else (channels[0].item(),),
        )


class Writer(ABC):
    """Writes one checkpoint's layers in one format."""

    # Whether it holds nothing but experts, with each projection of them all in one tensor.
    fuses_experts: ClassVar[bool] = False
    # Whether its config can state the `unapplied` activations of a layer.
    states_unapplied: ClassVar[bool] = False

    config: dict[str, Any]  # The quantization_config.

    @abstractmethod
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        """Sets `config`, and refuses what the format cannot hold before anything is written."""

    @abstractmethod
    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        """The layer's tensors, by suffix."""

    def bar_vllm(self, key: str) -> None:  # noqa: B027
        """Changes `config` so that only vLLM's own loader refuses it. `key` is a free name."""

    def adopt(self, settings: dict[str, Any], groups: dict[str, Any]) -> None:  # noqa: B027
        """Moves into `settings` those of the loaded checkpoint's unused groups that it can hold."""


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
