"""What the writers of all formats share."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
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
    global_scales: tuple[float, ...] = ()  # NVFP4's, of each expert if it stands for all.
    has_multiplier: bool = False  # Whether that scale multiplies, where it usually divides.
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
        global_scales = () if channels is None or scheme != NVFP4 else (channels[0].item(),)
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
            global_scales=global_scales,
            has_multiplier=bool(global_scales) and not weight.channel_scales_divide,
        )


@dataclass(frozen=True)
class SavedModel:
    """What a writer must know of the whole model, to tell how Transformers would read it."""

    model_type: str
    settings: Mapping[str, Any]  # The quantization_config, as it will be saved.
    layers: Sequence[SavedLayer]
    float_paths: Sequence[str]  # The module path of each float linear layer.
    unused_names: Collection[str]  # The tensors that are saved, though the model has none of them.
    has_conv1d: bool  # Whether any quantised layer was one.
    has_float_experts: bool
    # Whether Transformers stacks a layer of each expert as it loads, or keeps such layers apart.
    stacks_experts: bool
    keeps_experts_apart: bool

    @property
    def experts(self) -> list[SavedLayer]:
        return [layer for layer in self.layers if ANY in layer.path]

    def skipped_layers(
        self, *, reads_experts: bool = True, reads_conv1d: bool = False
    ) -> str | None:
        """The layers that Transformers would leave random, in a format that it does read."""
        if self.keeps_experts_apart and self.has_float_experts and not self.stacks_experts:
            return "look for a linear layer of each expert, and skip the fused ones"
        finds_experts = self.stacks_experts or self.keeps_experts_apart
        if self.experts and not (reads_experts and finds_experts):
            return "skip the quantised experts"
        if self.has_conv1d and not reads_conv1d:
            return "skip the quantised weights of Conv1D layers"
        return None


class Writer(ABC):
    """Writes one checkpoint's layers in one format."""

    # Whether it holds nothing but experts, with each projection of them all in one tensor.
    fuses_experts: ClassVar[bool] = False
    # Whether its config can state the `unapplied` activations of a layer.
    states_unapplied: ClassVar[bool] = False
    # Whether it can store a layer in the forms that `is_unpacked` and `has_wide_scales` ask for.
    has_several_forms: ClassVar[bool] = False

    config: dict[str, Any]  # The quantization_config.

    @abstractmethod
    def __init__(self, layers: Sequence[SavedLayer], float_paths: Sequence[str]) -> None:
        """Sets `config`, and refuses what the format cannot hold before anything is written."""

    @abstractmethod
    def tensors(self, layer: SavedLayer, weight: QuantizedWeight) -> dict[str, torch.Tensor]:
        """The layer's tensors, by suffix."""

    def transformers_misreading(self, model: SavedModel) -> str | None:
        """What Transformers would do wrong, if anything. It takes an unknown method for floats."""
        return f"skip {self.config['quant_method'].upper()}'s weights"

    def vllm_misreading(self, layers: Sequence[SavedLayer]) -> str | None:
        """What vLLM's own loader would do wrong in this format alone, if anything."""
        return None

    def suit_sentence_transformers(self) -> None:  # noqa: B027
        """Changes `config` for a model whose `forward` will be called without its hooks."""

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
