"""The 4-bit checkpoints of bitsandbytes: NF4 or FP4 codes, with a scale for each block.

The blocks run through the flattened weight. With double quantisation the scales are 8-bit codes of
a table themselves, and are expanded to float32, as bitsandbytes does for each product.
"""

import json
import math
import re
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import BNB_FP4, NF4, Element, Scheme
from needlefish._core.stored_codes import Storage, StoredCodes
from needlefish._files.errors import show
from needlefish._files.header import FLOAT_TYPES, Header, Read
from needlefish._files.settings import Settings
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.stored import Arrays, Shape, StoredLayer

_ELEMENTS = {"nf4": NF4, "fp4": BNB_FP4}
_BLOCK_SIZES = (64, 32, 128, 256, 512, 1024, 2048, 4096)  # The usual one comes first.
# The tensors of a layer lie below its weight, as in "weight.quant_state.bitsandbytes__nf4".
_BELOW_WEIGHT = re.compile(
    r"(.+)\.weight\.(?:quant_state\.)?((?:nested_)?(?:absmax|quant_map)|bitsandbytes__\w+)"
)


@dataclass(frozen=True)
class _Part(Header):
    """A stored tensor under a name that lies directly in its layer, and perhaps as bytes."""

    stored: Header

    def load(self, read: Read) -> torch.Tensor:
        tensor = self.stored.load(read)
        return tensor if self.dtype == self.stored.dtype else tensor.flatten().view(torch.uint8)

    def __str__(self) -> str:
        return str(self.stored)


class BitsAndBytes(Format):
    name = "bitsandbytes"
    implied_by = ("load_in_4bit",)
    parts: ClassVar = {
        "weight": Part("codes"),
        "absmax": Part("scales"),
        "quant_map": Part("table"),
        "nested_absmax": Part("outer_scales"),
        "nested_quant_map": Part("scale_table"),
        **{f"bitsandbytes__{kind}": Part("state") for kind in _ELEMENTS},
    }
    is_served = False

    def __init__(self, settings: Settings) -> None:
        """Each layer states its own type, so the other settings do not matter."""
        if settings.flag("load_in_8bit", "_load_in_8bit", default=False):
            settings.refuse(("load_in_8bit", "_load_in_8bit"), "false, since only 4 bits are read")

    def join(self, headers: dict[str, Header]) -> dict[str, Header]:
        joined = dict(headers)
        for name, header in headers.items():
            if not (match := _BELOW_WEIGHT.fullmatch(name)):
                continue
            part, weight = f"{match[1]}.{match[2]}", joined.get(f"{match[1]}.weight")
            del joined[name]
            joined[part] = _Part(
                part, header.file, header.place, header.dtype, header.shape, header
            )
            if weight and weight.dtype in FLOAT_TYPES:  # FSDP needs codes that pose as floats.
                shape = (math.prod(weight.shape) * FLOAT_TYPES[weight.dtype].itemsize,)
                joined[weight.name] = _Part(
                    weight.name, weight.file, weight.place, "U8", shape, weight
                )
        return joined

    def take(self, layer: StoredLayer) -> None:
        count = layer.n * layer.k
        kind = next((k for k in _ELEMENTS if f"bitsandbytes__{k}" in layer.untaken), "nf4")
        nbytes = math.ceil(count / 2)
        layer.arrays["codes"] = layer.take("weight", ["U8"], (nbytes, 1), (nbytes,))
        layer.arrays["state"] = layer.take(f"bitsandbytes__{kind}", ["U8"])
        layer.arrays["table"] = layer.take("quant_map", ["F32"], (16,))
        is_nested = layer.peek("absmax").dtype == "U8"
        blocks: dict[Shape, int] = {
            (math.ceil(count / size),): size for size in reversed(_BLOCK_SIZES)
        }
        scales = layer.take("absmax", ["U8", "F32"], *reversed(blocks))
        layer.arrays["scales"] = scales
        if is_nested:
            layer.arrays["outer_scales"] = layer.take("nested_absmax", ["F32"])
            layer.arrays["scale_table"] = layer.take("nested_quant_map", ["F32"], (256,))
        # Where a block runs on into the next row, smaller groups repeat its scale.
        layer.scheme = Scheme(_ELEMENTS[kind], group_size=math.gcd(blocks[scales.shape], layer.k))
        layer.decoder = _decode


def _decode(layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
    scheme, shape = layer.scheme, (layer.n, layer.k)
    state = _read_state(layer.arrays["state"], arrays["state"])
    if state.get("shape") != list(shape):
        state.refuse("shape", f"{list(shape)}, as the config makes it")
    state.word(
        "quant_type", allowed=[k for k in _ELEMENTS if _ELEMENTS[k] == scheme.weight], default=None
    )
    if not torch.equal(arrays["table"], _table(scheme.weight)):
        found = show(arrays["table"].tolist())
        raise ValueError(f"{layer.arrays['table']}: must be the usual table, got {found}")
    scales = arrays["scales"]
    if "outer_scales" in arrays:
        outer = _spread(state, "nested_blocksize", arrays["outer_scales"].flatten(), len(scales), 1)
        offset = state.get("nested_offset")
        if not isinstance(offset, int | float):
            state.refuse("nested_offset", "a number")
        scales = arrays["scale_table"].index_select(0, scales.int()) * outer + offset
    scales = _spread(state, "blocksize", scales, layer.n * layer.k, scheme.group_size)

    pairs = arrays["codes"].flatten()
    codes: Any
    if layer.k % 2:  # Every other row starts in the middle of a byte.
        codes = torch.stack([pairs >> 4, pairs & 0xF], 1).flatten()[: math.prod(shape)].view(shape)
    else:
        storage = Storage("high_first", False, str(scheme), layer.k)
        codes = StoredCodes.of_layer(storage, pairs, layer.n)
    return QuantizedWeight(str(scheme), codes, scales.view(layer.n, -1))


def _read_state(header: Header, text: torch.Tensor) -> Settings:
    try:
        values = json.loads(text.numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{header}: must be valid JSON: {error}") from error
    return Settings(values, str(header))


def _spread(
    state: Settings, key: str, scales: torch.Tensor, count: int, group_size: int
) -> torch.Tensor:
    """Gives each group of `count` values the scale of its block, whose size is at `key`."""
    size = state.bits(key, allowed=sorted(_BLOCK_SIZES))
    if len(scales) != math.ceil(count / size) or size % group_size:
        state.refuse(key, f"a size that cuts {count} values into the {len(scales)} stored blocks")
    return scales[:, None].expand(-1, size // group_size).flatten()[: count // group_size]


@cache
def _table(element: Element) -> torch.Tensor:
    codes = torch.arange(16, dtype=torch.uint8, device="cpu")[None]
    one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    return QuantizedWeight(str(Scheme(element)), codes, one).dequantize()[0]
