"""Presents the three tensors of a "sparse-24-bitmask" layer as the weight that they stand for."""

from dataclasses import dataclass

import torch

from needlefish._core.library import ops
from needlefish._files.errors import located
from needlefish._files.header import FLOAT_TYPES, Header, Read
from needlefish._formats.common.stored import StoredLayer

FORMAT = "sparse-24-bitmask"

_SUFFIXES = ("compressed", "bitmask", "shape")


@dataclass(frozen=True)
class BitmaskWeight(Header):
    kept: Header
    bitmask: Header
    stored_shape: Header

    def load(self, read: Read) -> torch.Tensor:
        if (shape := read(self.stored_shape).flatten().tolist()) != list(self.shape):
            raise ValueError(f"{self.stored_shape}: must be {list(self.shape)}, got {shape}")
        kept, bitmask = read(self.kept), read(self.bitmask)
        with located(self.bitmask):
            weight: torch.Tensor = ops._expand_bitmask(kept, bitmask)
        return weight


def join_bitmasks(headers: dict[str, Header]) -> dict[str, Header]:
    joined = dict(headers)
    for name, kept in headers.items():
        path, _, suffix = name.rpartition(".")
        if suffix == "bitmask" and f"{path}.compressed" not in headers:
            raise ValueError(f"{kept.place}: {path}.compressed: is missing")
        if suffix != "compressed":
            continue
        if f"{path}.weight" in headers:
            raise ValueError(f"{kept}: is a second copy of {path}.weight")
        if len(kept.shape) != 2:
            raise ValueError(f"{kept}: must be [N, K / 2], got {list(kept.shape)}")
        n, k = kept.shape[0], 2 * kept.shape[1]
        parts = {s: joined.pop(f"{path}.{s}") for s in _SUFFIXES if f"{path}.{s}" in joined}
        layer = StoredLayer(path, (n, k), parts)
        joined[f"{path}.weight"] = BitmaskWeight(
            f"{path}.weight",
            kept.file,
            kept.place,
            kept.dtype,
            (n, k),
            layer.take("compressed", [*FLOAT_TYPES, "I8", "F8_E4M3"]),
            layer.take("bitmask", ["U8"], (n, -(-k // 8))),
            layer.take("shape", ["I64", "I32"], (2, 1), (2,)),
        )
    return joined
