"""Host memory for weights on their way to a device. Page faults would take most of the time."""

import math

import torch
from torch import Tensor

from needlefish._core.checks import MOST_PINNED_BYTES
from needlefish._core.library import ops

STAGING_BYTES = 2**25  # What can be split goes to a GPU in parts of this size.


def host_bytes(*shape: int) -> Tensor:
    """New, uninitialised memory, in huge pages if the system gives them."""
    memory = torch.empty(shape, dtype=torch.uint8, device="cpu")
    ops._use_huge_pages(memory)
    return memory


def host_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy in host memory."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    ops._use_huge_pages(copy)
    return copy.copy_(tensor)


def staging_bytes(*shape: int) -> Tensor:
    """Uninitialised memory to copy to a GPU from. PyTorch keeps pinned memory for the next call."""
    if math.prod(shape) > MOST_PINNED_BYTES:
        return host_bytes(*shape)
    return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)


def copy_to(tensor: Tensor, device: torch.device | str | int, dtype: torch.dtype | None) -> Tensor:
    """Copies a host tensor. For a GPU all threads read it, where the driver would use one."""
    if torch.device(device).type != "cuda" or tensor.nbytes <= STAGING_BYTES:
        return tensor.to(device=device, dtype=dtype, copy=True)
    copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)
    step = STAGING_BYTES // copy.element_size()
    for source, target in zip(tensor.flatten().split(step), copy.view(-1).split(step), strict=True):
        target.copy_(staging_bytes(target.nbytes).view(copy.dtype).copy_(source))
    return copy
