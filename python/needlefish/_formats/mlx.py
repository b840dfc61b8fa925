"""MLX's affine checkpoints: integers in a stream of bits, with scales and biases by group."""

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import INTEGERS, Scheme
from needlefish._core.stored_codes import Storage, StoredCodes
from needlefish._files.header import FLOAT_TYPES, Header, Read
from needlefish._files.settings import Settings
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.stored import Arrays, Shape, StoredLayer

_GROUP_SIZES = (32, 64, 128)
# MLX stacks each projection of a layer's experts.
_STACKED = re.compile(r"(.+)\.switch_mlp\.(gate_proj|up_proj|down_proj)\.(\w+)")
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
# MLX adds 1 to these models' norms, or scales their weights, and nothing in the file says so.
_ALTERED = ("qwen3_5", "qwen3_next", "step3p", "minicpmv4_6", "falcon_h1")
_ROTATE_NEIGHBOURS = ("glm4", "youtu")  # Transformers' other models ignore "rope_traditional".


@dataclass(frozen=True)
class _Expert(Header):
    """One expert's share of a stacked tensor, under the name of a layer of its own."""

    stack: Header
    number: int

    def load(self, read: Read) -> torch.Tensor:
        return self.stack.load(read)[self.number]

    def __str__(self) -> str:
        return f"{self.stack}[{self.number}]"


class Mlx(Format):
    name = "mlx"
    parts: ClassVar = {
        "weight": Part("codes", row_axis=0, counts_rows=True),
        "scales": Part("scales", row_axis=0),
        "biases": Part("zero_points", row_axis=0),
    }
    is_served = False

    def __init__(self, settings: Settings) -> None:
        settings.word("mode", allowed=("affine",), default=None)
        model_type = str(settings.get("model_type"))
        if model_type.startswith(_ALTERED):
            settings.refuse("model_type", "one whose values MLX stores as Transformers does")
        if settings.get("rope_traditional") and not model_type.startswith(_ROTATE_NEIGHBOURS):
            settings.refuse("rope_traditional", "false, since Transformers would ignore it")
        self._settings = settings

    def join(self, headers: dict[str, Header]) -> dict[str, Header]:
        joined = dict(headers)
        for name, stack in headers.items():
            if not (match := _STACKED.fullmatch(name)) or not stack.shape:
                continue
            path, projection, suffix = match.groups()
            if path.endswith(".block_sparse_moe"):
                projection = _MIXTRAL_NAMES[projection]
            del joined[name]
            for number in range(stack.shape[0]):
                own = f"{path}.experts.{number}.{projection}.{suffix}"
                stored = (stack.file, stack.place, stack.dtype, stack.shape[1:])
                joined[own] = _Expert(own, *stored, stack, number)
        return joined

    def take(self, layer: StoredLayer) -> None:
        """As in MLX, a layer's shapes tell its bits and its groups, unless the config names it."""
        n, k = layer.n, layer.k
        widths: dict[Shape, int] = {
            (n, k * bits // 32): bits for bits in INTEGERS if k * bits % 32 == 0
        }
        sizes: dict[Shape, int] = {(n, k // size): size for size in _GROUP_SIZES if k % size == 0}
        if not sizes:
            raise ValueError(f"{layer}: MLX needs K to be a multiple of 32, got {k}")
        stored = layer.peek("weight")
        path = (
            stored.stack.name.removesuffix(".weight") if isinstance(stored, _Expert) else layer.path
        )
        own = self._settings.get(path)
        rule = self._settings.section(path) if isinstance(own, dict) else None
        usual = self._settings.overridden_by(rule)
        usual.word("mode", allowed=("affine",), default=None)
        bits = usual.bits("bits", allowed=INTEGERS)
        size = usual.bits("group_size", allowed=_GROUP_SIZES)
        codes = layer.take("weight", ["U32"], (n, k * bits // 32), *(() if rule else widths))
        scales = layer.take("scales", FLOAT_TYPES, (n, k // size), *(() if rule else sizes))
        if scales.shape not in sizes:
            raise ValueError(f"{scales}: groups of {size} must divide K, got {k}")
        biases = layer.take("biases", [scales.dtype], scales.shape)
        layer.arrays |= {"codes": codes, "scales": scales, "zero_points": biases}
        layer.scheme = Scheme(
            INTEGERS[widths[codes.shape]], "float", sizes[scales.shape], "minimum"
        )
        layer.scale_type, layer.decoder = FLOAT_TYPES[scales.dtype], _decode


def _decode(layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
    """The codes are in the order of compressed-tensors' words, and any bits are valid ones."""
    storage = Storage("words", False, str(replace(layer.scheme, zero_points="none")), layer.k)
    codes: Any = StoredCodes.of_layer(storage, arrays["codes"].view(torch.int32), layer.n)
    return QuantizedWeight(str(layer.scheme), codes, arrays["scales"], arrays["zero_points"])
