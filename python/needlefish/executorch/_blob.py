"""Writes the bytes that the delegate's C++ half reads. src/edge/program.h specifies them."""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_MAGIC = b"NFSH"
_VERSION = 1
_NO_TENSOR = 0xFFFFFFFF
_TYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
)


@dataclass(frozen=True)
class Constant:
    key: str  # Of its bytes, in the file's named data.
    dtype: torch.dtype
    shape: Sequence[int]

    def encode(self) -> bytes:
        return _text(self.key) + _words(_TYPES.index(self.dtype), len(self.shape), *self.shape)


@dataclass(frozen=True)
class Layer:
    layout: str
    activation: str
    operands: Sequence[int | None]  # The numbers of its tensors, from x to the residual.
    follows_pt2e: bool
    dtype: torch.dtype
    norm_eps: float
    y_scale: float
    y_zero_point: int
    returns_codes: bool

    def encode(self) -> bytes:
        return (
            _text(self.layout)
            + _text(self.activation)
            + _words(*(_NO_TENSOR if number is None else number for number in self.operands))
            + _words(self.follows_pt2e, _TYPES.index(self.dtype))
            + struct.pack(
                "<ffiI", self.norm_eps, self.y_scale, self.y_zero_point, self.returns_codes
            )
        )


def encode(
    inputs: int, constants: Sequence[Constant], layers: Sequence[Layer], outputs: Sequence[int]
) -> bytes:
    body = b"".join(
        [
            _words(inputs, len(constants)),
            *(constant.encode() for constant in constants),
            _words(len(layers)),
            *(layer.encode() for layer in layers),
            _words(len(outputs), *outputs),
        ]
    )
    return _MAGIC + _words(_VERSION, zlib.crc32(body)) + body


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def _text(text: str) -> bytes:
    return _words(len(text)) + text.encode("ascii")
