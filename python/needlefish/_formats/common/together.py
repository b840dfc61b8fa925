"""Decodes one projection of many experts as a single tall weight, which is many times quicker."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.slicing import difference, in_common_form, interleave
from needlefish._core.transfers import host_bytes
from needlefish._files.header import LoadedHeader, Read
from needlefish._formats.common.stored import StoredLayer

_WORD_ROWS = 32  # So many rows fill whole words, in any width but 3 bits with ten to a word.


def decode_together(layers: Sequence[StoredLayer], read: Read) -> QuantizedWeight | None:
    """Returns the rows of all the layers, in order, or None if they must be decoded one by one.

    That is so if they differ in anything but their rows, as in a scale for the whole tensor. It is
    also so if any is damaged or surprising, since the message must then name it.
    """
    first = layers[0]
    if not _can_stack(first) or any(_form(layer) != _form(first) for layer in layers[1:]):
        return None
    tall = copy.copy(first)
    tall.n, tall.arrays = first.n * len(layers), {}
    tall.zeros = [header for layer in layers for header in layer.zeros]
    # What must be the same in all comes first, so that nothing large is read in vain.
    for role in sorted(first.arrays, key=lambda role: role in first.row_axes):
        header, parts = first.arrays[role], [layer.arrays[role].load(read) for layer in layers]
        if role in first.row_axes:
            tensor = _concatenate(parts, first.row_axes[role])
        elif not _are_equal(parts):
            return None
        elif role != "shape":
            tensor = parts[0]
        elif parts[0].tolist() == [first.n, first.k]:
            tensor = torch.tensor([tall.n, tall.k], device="cpu")
        else:
            return None
        place = (header.name, header.file, header.place, header.dtype)
        tall.arrays[role] = LoadedHeader(*place, tuple(tensor.shape), tensor)
    try:
        weight = tall.decode(read)
    except ValueError:
        return None
    return None if tall.surprise else weight


def decode_gate_and_up(
    gates: Sequence[StoredLayer], ups: Sequence[StoredLayer], read: Read
) -> QuantizedWeight | None:
    """Works as `decode_together` does, and interleaves each expert's gate with its up."""
    if (gate := decode_together(gates, read)) is None or (up := decode_together(ups, read)) is None:
        return None
    parts = in_common_form([gate, up])
    return None if difference(parts) else interleave(*parts)


def _can_stack(layer: StoredLayer) -> bool:
    scheme = layer.scheme
    return (
        layer.is_quantized
        and {"codes", "scales"} & layer.arrays.keys() <= layer.row_axes.keys()
        and not scheme.per_tensor
        and scheme.bits != 3
        and layer.n % _WORD_ROWS == 0
        and layer.n % (scheme.block_rows or 1) == 0
        and all(len(layer.arrays[role].shape) > axis for role, axis in layer.row_axes.items())
    )


def _form(layer: StoredLayer) -> object:
    arrays = {role: (header.dtype, header.shape) for role, header in layer.arrays.items()}
    return layer.format, layer.outline, layer.other_schemes, layer.row_axes, arrays


def _are_equal(parts: list[Tensor]) -> bool:
    stacked = torch.stack(parts).view(len(parts), -1).view(torch.uint8)
    return torch.equal(stacked, stacked[:1].expand_as(stacked))


def _concatenate(parts: list[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] *= len(parts)
    memory = host_bytes(parts[0].nbytes * len(parts))
    return torch.cat(parts, axis, out=memory.view(parts[0].dtype).view(shape))
