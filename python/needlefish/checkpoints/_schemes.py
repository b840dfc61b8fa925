"""Schemes, put together from a config's settings and taken apart for a writer's."""

from typing import NamedTuple

from needlefish._library import ops


class SchemeParts(NamedTuple):
    bits: int
    is_integer: bool
    per_tensor: bool
    block_rows: int
    activation_bits: int  # 16 if they stay float.
    has_integer_activations: bool
    activation_group_size: int
    has_activation_zero_points: bool
    prunes_activations: bool
    has_squared_relu: bool

    @staticmethod
    def of(scheme: str) -> "SchemeParts":
        return SchemeParts(*ops._scheme_parts(scheme))

    @property
    def quantizes_activations(self) -> bool:
        return self.activation_bits < 16

    @property
    def has_fp8_activations(self) -> bool:
        return self.quantizes_activations and not self.has_integer_activations


def scheme_name(element: int | str, group_size: int, zero_points: bool = False) -> str:
    group = f"-g{group_size}" if group_size else ""
    return f"w{element}a16{group}{'-zp' if zero_points else ''}"


# The ends of schemes that files hold as dense codes, with a note.
SUFFIXES = ("2of4", "a2of4", "relu2", "2of4-relu2", "a2of4-relu2")


def split_suffix(scheme: str) -> tuple[str, str]:
    """The dense scheme of the same codes, and the rest, which may be empty."""
    dense = scheme.removesuffix("-relu2").removesuffix("-a2of4").removesuffix("-2of4")
    return dense, scheme.removeprefix(dense)
