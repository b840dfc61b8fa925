"""Fields of 4 or 8 bits, which fill words along the last dimension from the lowest bit up."""

import torch
from torch import Tensor


def pack_fields(fields: Tensor, bits: int, word: torch.dtype = torch.int32) -> Tensor:
    """`fields` are integers of any type, from 0 to 2^bits - 1."""
    fields = fields.to(torch.uint8)
    if bits == 4:
        fields = fields[..., 0::2] | fields[..., 1::2] << 4
    return _row_major_copy(fields).view(word)


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """As uint8."""
    fields = _row_major_copy(words).view(torch.uint8)
    return torch.stack((fields & 0xF, fields >> 4), dim=-1).flatten(-2) if bits == 4 else fields


def _row_major_copy(tensor: Tensor) -> Tensor:
    # A view as another type needs alignment and a last stride of 1, which contiguous() can miss.
    return tensor.clone(memory_format=torch.contiguous_format)
