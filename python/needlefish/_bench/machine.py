"""Facts about devices, and about the kernels that run on them."""

import platform
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from needlefish._core.library import ops
from needlefish._core.packed_weight import PackedWeight


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    threads = torch.get_num_threads()
    name = model[1] if model else platform.machine()
    return f"{name}, {threads} thread{'s' if threads > 1 else ''}"


def configuration(weight: PackedWeight, m: int, fast_accum: bool = False) -> str:
    """Names the kernel that multiplies M rows by `weight`."""
    name: str = (
        ops._chosen_configuration(weight._layout, m, weight.device.index, fast_accum)
        if weight.is_cuda
        else ops._instruction_set_in_use()
    )
    return name


def precompile(
    calls: Iterable[tuple[PackedWeight, int]], dtype: torch.dtype, fast_accum: bool
) -> None:
    """Fills the kernel cache on all cores, for GPU calls given as (weight, M)."""
    weights = {configuration(weight, m, fast_accum): weight for weight, m in calls}

    def compile_one(name: str) -> None:
        ops._precompile(weights[name]._layout, dtype, name, weights[name].device.index, fast_accum)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(compile_one, weights))
