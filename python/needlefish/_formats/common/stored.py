"""One quantised layer as a file stores it. Readers describe it, and C++ decodes it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypedDict

import torch

from needlefish._core.library import ops
from needlefish._core.quantized_weight import QuantizedWeight, from_operands
from needlefish._core.scheme import SchemeFacts, describe_scheme
from needlefish._files.errors import located
from needlefish._files.tensors import FLOAT_TYPES, Header, Read

Shape = tuple[int, ...]

# The stored arrays of formats.h.
ROLES = (
    "codes",
    "scales",
    "zero_points",
    "group_index",
    "channel_scales",
    "input_scale",
    "input_zero_point",
)


class Layout(NamedTuple):
    """The StoredLayout of formats.h."""

    format: str  # "gptq", "gptq_v2", "awq", "words", "bytes", "qqq" or "marlin-24"
    ten_codes_a_word: bool = False
    byte_zero_points: bool = False


class Outline(NamedTuple):
    """A weight without its data."""

    scheme: str
    n: int
    k: int
    scale_type: torch.dtype
    has_group_index: bool = False
    has_channel_scales: bool = False

    def stored_shapes(self, layout: Layout) -> tuple[Shape, Shape, Shape]:
        """Of the codes, scales and zero points. Refuses what the format cannot hold."""
        sizes = tuple(ops._stored_shapes(*layout, *self))
        return sizes[0:2], sizes[2:4], sizes[4:6]

    @property
    def facts(self) -> SchemeFacts:
        return SchemeFacts.of(self.scheme)

    def packed_bytes(self, gpu: bool, experts: int = 0) -> int:
        """Of one such weight, or of a stack of so many."""
        return int(ops._planned_bytes(*self, gpu, experts))


class Unapplied(TypedDict):
    """How a checkpoint quantises activations that we leave float.

    A layer keeps it for saving, so it is a plain dict, which `weights_only` can unpickle.
    """

    settings: Mapping[str, Any]  # input_activations or output_activations of compressed-tensors.
    tensors: Mapping[str, Any]  # Static scales, by suffix: headers, and tensors once loaded.


class LayerTensors:
    """The tensors at one linear layer's path. A reader takes those that it understands."""

    def __init__(
        self,
        path: str,
        module_path: str,
        class_names: Collection[str],
        shape: tuple[int, int],
        headers: Mapping[str, Header],
    ) -> None:
        self.path = path
        self.module_path = module_path  # Transformers renames some.
        self.class_names = class_names
        self.n, self.k = shape
        self.untaken = dict(headers)  # By suffix.
        self.place = next(iter(headers.values())).place

    def peek(self, suffix: str) -> Header:
        if suffix not in self.untaken:
            raise ValueError(f"{self.place}: {self.path}.{suffix}: is missing")
        return self.untaken[suffix]

    def take(self, suffix: str, dtypes: Collection[str], *shapes: Shape) -> Header:
        """With no `shapes`, any will do."""
        header = self.peek(suffix)
        if header.dtype not in dtypes:
            raise ValueError(f"{header}: must be {' or '.join(dtypes)}, got {header.dtype}")
        if shapes and header.shape not in shapes:
            raise ValueError(
                f"{header}: the config makes its shape {list(shapes[0])}, got {list(header.shape)}"
            )
        return self.untaken.pop(suffix)

    def scale_type(self, suffix: str) -> torch.dtype:
        """Another type than these is refused when the tensor is taken, or read as float32."""
        return FLOAT_TYPES.get(self.peek(suffix).dtype, torch.float32)

    def stored_shapes(self, layout: Layout, outline: Outline) -> tuple[Shape, Shape, Shape]:
        with located(self):
            return outline.stored_shapes(layout)

    def __str__(self) -> str:
        return f"{self.place}: {self.path}"


@dataclass
class StoredLayer:
    format: str  # As users know it.
    layout: Layout
    outline: Outline  # As the config has it. Only the data settles zero points and act-order.
    arrays: dict[str, Header]  # By role.
    shape: Header | None = None  # Holds N and K.
    zeros: list[Header] = field(default_factory=list)  # Harmless only if they are all zero.
    unapplied: dict[str, Unapplied] = field(default_factory=dict)  # For "input" and "output".
    notes: list[str] = field(default_factory=list)  # How it will not run as it was calibrated.
    suffix: str = ""  # What the scheme has beyond the outline's dense one, such as "-2of4".
    is_guess: bool = False  # Whether codes that turn out not to be 2:4 just stay dense.
    scales_divide: bool = False  # Whether the file holds their reciprocals.
    zero_point_offsets: tuple[int, ...] = ()  # What the writer took from their words, in turn.
    version_may_be_wrong: bool = False  # Whether GPTQ's other version would give the same model.

    @property
    def loaded_outline(self) -> Outline:
        return self.outline._replace(scheme=self.outline.scheme + self.suffix)

    def guess_sparse(self) -> None:
        """For a config that says 2:4 of the whole model, and may be wrong of this layer."""
        with suppress(ValueError):
            self.outline._replace(scheme=f"{self.outline.scheme}-2of4").packed_bytes(gpu=False)
            self.suffix, self.is_guess = "-2of4", True


class Reader(Protocol):
    """One quantisation method, with a checkpoint's settings."""

    method: str

    def read_layer(self, layer: LayerTensors) -> StoredLayer | None:
        """None if the layer turns out to have a float weight."""


def with_squeezed(shape: Shape) -> tuple[Shape, ...]:
    """The spellings of a matrix of scales, some of which drop its dimensions of 1."""
    if shape == (1, 1):
        return (1,), (), shape
    return (shape, shape[:1]) if shape[1] == 1 else (shape,)


def decode(layer: StoredLayer, read: Read) -> tuple[QuantizedWeight, str | None]:
    """Returns the weight, and how it disagrees with the config if it does."""
    _check_extras(layer, read)
    if layer.layout.format == "marlin-24":
        scheme, n, k, *_ = layer.loaded_outline
        arrays = [read(layer.arrays[role]) for role in ("codes", "meta", "scales")]
        with located(layer.arrays["codes"]):
            return from_operands(ops._decode_marlin_24(scheme, n, k, *arrays)), None
    weight, note = _decode_dense(layer, read)
    if not layer.suffix:
        return weight, note
    try:
        return replace(weight, scheme=weight.scheme + layer.suffix), note
    except ValueError as error:
        if layer.is_guess:
            return weight, "the config says 2:4, but the weight is not, so it stays dense"
        cause = str(error).partition(": ")[2]
        raise ValueError(f"{layer.arrays['codes']}: {cause}") from error


def _decode_dense(layer: StoredLayer, read: Read) -> tuple[QuantizedWeight, str | None]:
    outline = layer.outline
    arrays = {role: read(header) for role, header in layer.arrays.items()}
    arrays["codes"] = arrays["codes"].flatten(1)  # The method "mxfp4" has them in blocks.
    if arrays["scales"].dtype == torch.uint8:
        arrays["scales"] = arrays["scales"].view(torch.float8_e8m0fnu)
    arrays["scales"] = arrays["scales"].to(outline.scale_type)
    if layer.scales_divide:
        arrays["scales"] = arrays["scales"].reciprocal()
    if offsets := layer.zero_point_offsets:
        words = arrays["zero_points"].unflatten(1, (-1, len(offsets)))
        arrays["zero_points"] = (words + torch.tensor(offsets, device="cpu")).int().flatten(1)
    if "input_scale" in arrays:
        arrays["input_scale"] = arrays["input_scale"].float()
    if "group_index" in arrays and _says_nothing(arrays["group_index"], layer):
        del arrays["group_index"]

    scheme = outline.scheme
    if layer.layout.format in ("gptq", "gptq_v2"):  # Their decoder takes no activations.
        scheme = scheme.replace("afp8", "a16")
    if "zero_points" in arrays and outline.facts.zero_points == "none":
        scheme += "-zp"
    try:
        fields = ops._decode(*layer.layout, scheme, outline.n, outline.k, *map(arrays.get, ROLES))
    except ValueError as error:
        cause = str(error).removeprefix("decode: ")
        role = next((role for role in reversed(ROLES) if role in cause and role in arrays), "codes")
        raise ValueError(f"{layer.arrays[role]}: {cause}") from error
    weight = from_operands(fields)
    if outline.facts.has_fp8_activations and "a16" in scheme:
        weight = replace(weight, scheme=scheme.replace("a16", "afp8"))
    return _settle_zero_points(weight, layer)


def read_unapplied(layer: StoredLayer, read: Read) -> dict[str, Unapplied]:
    return {
        side: Unapplied(
            settings=kept["settings"],
            tensors={name: read(h) for name, h in kept["tensors"].items()},
        )
        for side, kept in layer.unapplied.items()
    }


def encode(weight: QuantizedWeight, format: str) -> dict[str, torch.Tensor]:
    """The stored arrays, by role, as matrices. Those of bytes are int8."""
    arrays = ops._encode(*weight._operands(), format)
    return {role: array for role, array in zip(ROLES, arrays, strict=True) if array.numel()}


def plain_group_index(scheme: str, k: int) -> torch.Tensor:
    group_size = describe_scheme("group_index", scheme).group_size or k
    return torch.arange(k, dtype=torch.int32, device="cpu") // group_size


def _check_extras(layer: StoredLayer, read: Read) -> None:
    shape = [layer.outline.n, layer.outline.k]
    if layer.shape is not None and (stored := read(layer.shape).tolist()) != shape:
        raise ValueError(f"{layer.shape}: the config makes it {shape}, got {stored}")
    for header in layer.zeros:
        if read(header).float().any():
            raise ValueError(f"{header}: the config has no use for it, and it is not all zeros")


def _says_nothing(group_index: torch.Tensor, layer: StoredLayer) -> bool:
    if layer.layout.format in ("words", "bytes") and (group_index == -1).all():
        return True  # The placeholder of compressed-tensors.
    return torch.equal(group_index, plain_group_index(layer.outline.scheme, layer.outline.k))


def _settle_zero_points(
    weight: QuantizedWeight, layer: StoredLayer
) -> tuple[QuantizedWeight, str | None]:
    """GPTQ and AWQ store zero points even for a symmetric weight."""
    symmetric = layer.outline.facts.zero_points == "none"
    if weight.zero_points is None or not (symmetric or layer.layout.format == "awq"):
        return weight, None
    low, high = (int(value) for value in weight.zero_points.aminmax())
    middle = describe_scheme("decode", weight.scheme).zero_code
    if low == high == middle:
        return _without_zero_points(weight), None
    if not symmetric:
        return weight, None
    claim = f"the config says symmetric, which means {middle}, but the zero points"
    # Version 1 stores one less than version 2.
    if not low == high == {"gptq": middle + 1, "gptq_v2": middle - 1}.get(layer.layout.format):
        found = f"are all {low}" if low == high else "vary"
        return weight, f"{claim} {found}; using them as stored"
    claim += f" are all {low}, as if of another GPTQ version"
    if not layer.version_may_be_wrong:
        raise ValueError(
            f"{layer.arrays['zero_points']}: {claim}. The asymmetric layers would then be misread, "
            "so correct checkpoint_format"
        )
    return _without_zero_points(weight), f"{claim}; using {middle}"


def _without_zero_points(weight: QuantizedWeight) -> QuantizedWeight:
    return replace(weight, scheme=weight.scheme.replace("-zp", ""), zero_points=None)
