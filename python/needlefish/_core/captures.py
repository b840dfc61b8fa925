"""Knows which packed weights a CUDA graph reads.

A graph holds a weight's address, and kernels for its layout. It sees bytes that are copied there,
but never another weight that takes this one's place in a module.
"""

import gc

import torch
from torch import Tensor

from needlefish._core import blas
from needlefish._core.library import ops

_addresses: set[int] = set()  # Our operators have read these storages during a capture.


def may_be_replayed(packed: Tensor, layout: str) -> bool:
    """Whether a graph that still exists may read these bytes."""
    # PyTorch's BLAS multiplies plain rows, and does not tell us when it is captured.
    is_unobserved = packed.is_cuda and layout in blas.TYPES
    if not (is_unobserved or (is_real(packed) and _address(packed) in _captured())):
        return False
    if _any_graph_exists():
        gc.collect()  # Only a cycle of references may be keeping it.
        if _any_graph_exists():
            return True
    _captured().clear()
    return False


def newly_allocated(packed: Tensor) -> Tensor:
    """Returns `packed`, and forgets any captured weight that had its address before."""
    if is_real(packed) and (captured := _captured()):
        captured.discard(_address(packed))
    return packed


def _captured() -> set[int]:
    if torch.cuda.is_initialized():
        _addresses.update(ops._take_captured_addresses())
    return _addresses


def is_real(packed: Tensor) -> bool:
    """Tracing makes subclasses, which have no address."""
    return type(packed) is Tensor and not (packed.is_meta or torch.compiler.is_compiling())


def _address(packed: Tensor) -> int:
    return packed.untyped_storage().data_ptr()


def _any_graph_exists() -> bool:
    graph_class, objects = torch.cuda.CUDAGraph, gc.get_objects()
    # gc.freeze() hides objects from this list. If it hid a graph, it hid the graph's class too.
    is_list_whole = any(each is graph_class for each in objects)
    return not is_list_whole or any(issubclass(type(each), graph_class) for each in objects)
