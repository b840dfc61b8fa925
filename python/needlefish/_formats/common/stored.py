"""One linear layer as a checkpoint stores it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypedDict

import torch

from needlefish._core.library import ops
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight
from needlefish._core.refusals import refusal_behind
from needlefish._core.scheme import Scheme
from needlefish._files.header import FLOAT_TYPES, Header, Read

Shape = tuple[int, ...]
Arrays = dict[str, torch.Tensor]  # A layer's tensors, by role.


class Outline(NamedTuple):
    """A weight without its data."""

    scheme: Scheme
    n: int
    k: int
    scale_type: torch.dtype
    has_group_index: bool = False
    has_channel_scales: bool = False

    @property
    def operands(self) -> tuple[object, ...]:
        """The fields, as operators take them."""
        return str(self.scheme), *self[1:]

    def packed_bytes(self, device_type: str, experts: int = 0) -> int:
        """The size of one such weight, or of a stack of so many."""
        return int(ops._planned_bytes(*self.operands, device_type, experts))


class Unapplied(TypedDict):
    """How a checkpoint quantises activations that we leave float.

    A layer keeps it for saving, so it is a plain dict, which `weights_only` can unpickle.
    """

    settings: Mapping[str, Any]  # input_activations or output_activations of compressed-tensors.
    tensors: Mapping[str, Any]  # Static scales, by suffix: headers, and tensors once loaded.


class StoredLayer:
    """The tensors at the path of one linear layer, or of one projection of an expert.

    It starts as a float layer with every tensor untaken. A format takes those that it understands
    and says what they hold, from their headers alone. No data is read until `decode`.
    """

    def __init__(
        self,
        path: str,
        shape: tuple[int, int],
        headers: Mapping[str, Header],
        module_path: str | None = None,
        class_names: Collection[str] = ("Linear",),
    ) -> None:
        self.path = path
        self.module_path = module_path or path  # Transformers renames some layers.
        self.class_names = class_names
        self.n, self.k = shape
        self.untaken = dict(headers)  # By suffix.
        self.place = next(iter(headers.values())).place

        self.format = "float"  # The name that `needlefish check` shows.
        self.arrays: dict[str, Header] = {}  # By role. Every layer has "codes".
        self.row_axes: dict[str, int] = {}  # By role, the dimension that runs along N, if one does.
        self.decoder: Callable[[StoredLayer, Arrays], QuantizedWeight] | None = None
        self.scheme = Scheme.parse(UNQUANTIZED)
        self.other_schemes: list[Scheme] = []  # The decoder may find one of these in the data.
        self.scale_type = torch.float32
        self.has_group_index = False
        self.has_channel_scales = False
        self.zeros: list[Header] = []  # These are harmless only if they are all zero.
        self.unapplied: dict[str, Unapplied] = {}  # For "input" and "output".
        self.notes: list[str] = []  # How the layer will not run as it was calibrated.
        self.surprise: str | None = None  # How the decoded data disagreed with the config.

    @property
    def is_quantized(self) -> bool:
        return self.decoder is not None

    @property
    def outline(self) -> Outline:
        flags = (self.has_group_index, self.has_channel_scales)
        return Outline(self.scheme, self.n, self.k, self.scale_type, *flags)

    def peek(self, suffix: str) -> Header:
        if suffix not in self.untaken:
            raise ValueError(f"{self.place}: {self.path}.{suffix}: is missing")
        return self.untaken[suffix]

    def take(self, suffix: str, dtypes: Collection[str], *shapes: Shape) -> Header:
        """Checks a tensor and removes it from `untaken`. With no `shapes`, any will do."""
        header = self.peek(suffix)
        if header.dtype not in dtypes:
            raise ValueError(f"{header}: must be {' or '.join(dtypes)}, got {header.dtype}")
        if shapes and header.shape not in shapes:
            raise ValueError(
                f"{header}: the config makes its shape {list(shapes[0])}, got {list(header.shape)}"
            )
        return self.untaken.pop(suffix)

    def float_type(self, suffix: str) -> torch.dtype:
        """The type of some scales. Any other is refused by `take`, or is read as float32."""
        return FLOAT_TYPES.get(self.peek(suffix).dtype, torch.float32)

    def decode(self, read: Read) -> QuantizedWeight:
        assert self.decoder is not None
        for header in self.zeros:
            if header.load(read).float().any():
                raise ValueError(f"{header}: the config has no use for it, and it is not all zeros")
        with self._blaming_tensors():
            return self.decoder(self, {role: h.load(read) for role, h in self.arrays.items()})

    def read_unapplied(self, read: Read) -> dict[str, Unapplied]:
        return {
            side: Unapplied(
                settings=kept["settings"],
                tensors={suffix: header.load(read) for suffix, header in kept["tensors"].items()},
            )
            for side, kept in self.unapplied.items()
        }

    @contextmanager
    def _blaming_tensors(self) -> Iterator[None]:
        """Has a refusal by the library name the stored tensor that is at fault."""
        try:
            yield
        except ValueError as error:
            if (refusal := refusal_behind(error)) is None:
                raise
            header = self.arrays.get(refusal.field, self.arrays["codes"])
            raise ValueError(f"{header}: {refusal.rule}") from error

    def __str__(self) -> str:
        return f"{self.place}: {self.path}"


def with_squeezed(shape: Shape) -> tuple[Shape, ...]:
    """The spellings of a matrix of scales, some of which drop its dimensions of 1."""
    if shape == (1, 1):
        return (1,), (), shape
    return (shape, shape[:1]) if shape[1] == 1 else (shape,)
