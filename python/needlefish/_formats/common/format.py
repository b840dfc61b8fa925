"""What a checkpoint format must say of itself. `registry` lists the subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from needlefish._files.header import Header
from needlefish._files.settings import Settings
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.common.writer import Writer


class Part(NamedTuple):
    """One of the tensors in which a format stores a layer."""

    role: str  # Such as "codes" or "scales". A tensor of the role "shape" holds N and K.
    row_axis: int | None = None  # The dimension that runs along N, if one does.
    counts_rows: bool = False  # Whether that dimension has exactly N elements.


class Format(ABC):
    """The class is a format's record, and an instance reads one checkpoint's layers."""

    name: ClassVar[str]  # The config's quant_method.
    other_names: ClassVar[tuple[str, ...]] = ()
    implied_by: ClassVar[tuple[str, ...]] = ()  # Keys that mark it if there is no quant_method.
    # These keys say which layers are quantised and how, so a save never copies them.
    layout_keys: ClassVar[tuple[str, ...]] = ()
    parts: ClassVar[Mapping[str, Part]]  # By the suffix that follows a layer's path.
    writer: ClassVar[type[Writer] | None] = None
    is_served: ClassVar[bool] = True  # Whether the vLLM plugin takes it.
    # A tensor with this suffix, at the path of an activation function, divides its outputs.
    divisor_suffix: ClassVar[str | None] = None
    # These suffixes mark scales of the attention cache, beyond those that all formats share.
    cache_scale_suffixes: ClassVar[tuple[str, ...]] = ()

    quantizes = True  # False if this checkpoint's settings leave every layer float.

    @classmethod
    def claims(cls, settings: Settings) -> bool:
        """Whether the settings are of this format, though their quant_method is not its `name`."""
        return str(settings.get("quant_method")).lower() in cls.other_names

    @abstractmethod
    def __init__(self, settings: Settings) -> None:
        """Refuses the settings that it cannot honour."""

    @abstractmethod
    def take(self, layer: StoredLayer) -> None:
        """Takes the layer's tensors into its `arrays`, and sets its `scheme` and `decoder`.

        A layer that turns out to have a float weight gets no decoder.
        """

    def read(self, layer: StoredLayer, may_stay: Callable[[Header], bool] | None = None) -> None:
        """Works as `take`, but refuses each tensor that is left, unless it `may_stay`."""
        # AutoGPTQ gives every layer a bias, of zeros where the model has none.
        spare_bias = layer.untaken.pop("bias", None)
        layer.format = self.name
        parts = [
            (h, self.parts[suffix]) for suffix, h in layer.untaken.items() if suffix in self.parts
        ]
        self.take(layer)
        layer.row_axes = {
            part.role: part.row_axis
            for header, part in parts
            if part.row_axis is not None and layer.arrays.get(part.role) is header
        }
        strays = [h for h in layer.untaken.values() if not (may_stay and may_stay(h))]
        if spare_bias:
            (layer.zeros if layer.is_quantized else strays).append(spare_bias)
        self.refuse_strays(strays)

    def refuse_strays(self, headers: Iterable[Header]) -> None:
        for header in headers:
            raise ValueError(f"{header}: is no part of this {self.name} layer")

    def join(self, headers: dict[str, Header]) -> dict[str, Header]:
        """Replaces any tensors that only together make a `weight` with one header for it."""
        return headers

    def unserved_variant(self, headers: Mapping[str, Header]) -> str | None:
        """Names the variant of the tensors at one path, if the vLLM plugin must refuse them."""
        return None

    def cache_settings(self, values: Mapping[str, Any]) -> dict[str, Any] | None:
        """The config with which vLLM loads only the attention cache's scales, if there are any.

        `values` is the whole config, whose settings for weights vLLM might refuse.
        """
        return None

    def shapes_of(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """Each [N, K] whose codes may have this shape. A draft layer has no module to tell it."""
        return [(rows, columns)]
