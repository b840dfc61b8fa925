"""What callers of the Marlin operators ask for before a call."""

import torch
from torch import Tensor

from needlefish.compat._checks import Checks
from needlefish.compat._scalar_types import BIASED_TYPES, ZERO_POINT_TYPES, ScalarType

_AMPERE = 80


class MarlinWorkspace:
    """`scratch` is upstream's array of locks, which nothing here reads or writes.

    It is on the GPU, or on the CPU if there is none.
    """

    def __init__(self, out_features: int, min_thread_n: int, max_parallel: int) -> None:
        check = Checks("MarlinWorkspace")
        check.multiple("min_thread_n", min_thread_n, 1)
        check.multiple("out_features", out_features, min_thread_n)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        length = out_features // min_thread_n * max_parallel
        self.scratch = torch.zeros(length, dtype=torch.int32, device=device)


def marlin_make_empty_g_idx(device: torch.device | str) -> Tensor:
    """Stands for any tensor argument that is absent."""
    return torch.empty(0, dtype=torch.int32, device=device)


def query_marlin_supported_quant_types(
    has_zp: bool, device_capability: int | None = None
) -> list[ScalarType]:
    """Without a capability, such as 80, no GPU is asked: the CPU has every type."""
    if device_capability is not None and device_capability < _AMPERE:
        return []
    return list(ZERO_POINT_TYPES if has_zp else BIASED_TYPES)
