"""Layers of FP8 and FP4 codes in bytes, which several formats store alike under their own names."""

from collections.abc import Collection

import torch

from needlefish._core.scheme import FP8, MXFP4, Scheme
from needlefish._files.header import FLOAT_TYPES
from needlefish._formats.common.layout import BYTES
from needlefish._formats.common.stored import StoredLayer, with_squeezed

Block = tuple[int, int]

E8M0_TYPES = ("U8", "F8_E8M0")  # Powers of two, as their exponents.
MXFP8 = Scheme(FP8, group_size=32)  # bfloat16 holds each of its scales exactly.

# These are ways to quantise x, in the words that `take_inputs` reads.
FP8_STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
FP8_TOKENS = FP8_STATIC | {"strategy": "token", "dynamic": True}
MXFP8_INPUTS = FP8_TOKENS | {"strategy": "group", "group_size": MXFP8.group_size}


def take_fp8(
    layer: StoredLayer,
    scale_suffix: str,
    block: Block | None = None,
    scale_types: Collection[str] = FLOAT_TYPES,
) -> None:
    """Without a `block`, the scales' shape tells whether each row has one."""
    if block:
        layer.scheme = Scheme(FP8, block_rows=block[0], group_size=block[1])
    else:
        by_row = layer.peek(scale_suffix).shape in ((layer.n, 1), (layer.n,)) and layer.n > 1
        layer.scheme = Scheme(FP8, per_tensor=not by_row)
    layer.scale_type = layer.float_type(scale_suffix)
    take_bytes(layer, ["F8_E4M3"], scale_suffix, scale_types)


def take_mxfp8(layer: StoredLayer, scale_suffix: str) -> None:
    layer.scheme, layer.scale_type = MXFP8, torch.bfloat16
    take_bytes(layer, ["F8_E4M3"], scale_suffix, E8M0_TYPES)


def take_mxfp4(layer: StoredLayer, scale_suffix: str) -> None:
    layer.scheme, layer.scale_type = MXFP4, torch.float8_e8m0fnu
    take_bytes(layer, ["U8", "I8"], scale_suffix, E8M0_TYPES)


def take_bytes(
    layer: StoredLayer, code_types: Collection[str], scale_suffix: str, scale_types: Collection[str]
) -> None:
    """Takes `weight` and its scales, for a layer that has its scheme."""
    codes, scales, _ = BYTES.shapes(layer, layer.outline)
    spellings = with_squeezed(scales)
    if layer.scheme.block_rows:  # ModelOpt keeps a dimension for a block's rows and its columns.
        spellings += ((scales[0], 1, scales[1], 1),)
    layer.decoder = BYTES.decode
    layer.arrays = {
        "codes": layer.take("weight", code_types, codes),
        "scales": layer.take(scale_suffix, scale_types, *spellings),
    }


def first_present(layer: StoredLayer, *suffixes: str) -> str:
    """Of a tensor's spellings, the one that the layer has, or the first if it has none."""
    return next((suffix for suffix in suffixes if suffix in layer.untaken), suffixes[0])
