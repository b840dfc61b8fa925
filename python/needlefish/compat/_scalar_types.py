"""The types of Marlin's codes."""

from enum import IntEnum


class ScalarType(IntEnum):
    """A stored code is its value plus `bias`. The type is an int, so that a schema can hold it."""

    # The low byte is the size in bits, and the next one the bias.
    uint4 = 4
    uint8 = 8
    uint4b8 = 4 | 8 << 8
    uint8b128 = 8 | 128 << 8

    @property
    def id(self) -> int:
        return self.value

    @property
    def size_bits(self) -> int:
        return self.value & 0xFF

    @property
    def bias(self) -> int:
        return self.value >> 8

    def min(self) -> int:
        return -self.bias

    def max(self) -> int:
        return (1 << self.size_bits) - 1 - self.bias

    def is_signed(self) -> bool:
        return False

    def is_integer(self) -> bool:  # type: ignore[override, unused-ignore]
        return True

    def has_bias(self) -> bool:
        return self.bias != 0

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


BIASED_TYPES = (ScalarType.uint4b8, ScalarType.uint8b128)
ZERO_POINT_TYPES = (ScalarType.uint4, ScalarType.uint8)
