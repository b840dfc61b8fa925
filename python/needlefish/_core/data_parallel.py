"""Lets `DistributedDataParallel` take a model that has packed weights."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from needlefish._core.packed_weight import PackedWeight


def share_packed_weights(parent: Any, name: str, module: nn.Module | None) -> None:
    """Gives every rank the first one's packed weights, as the wrapper takes its module.

    The wrapper would send them joined with float parameters, so it is told to leave them alone.
    """
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or name != "module":
        return
    assert module is not None
    weights = {
        key: weight
        for key, weight in module.named_parameters()
        if isinstance(weight, PackedWeight) and key not in parent.parameters_to_ignore
    }
    if not weights:
        return
    parent.parameters_to_ignore.update(weights)
    group = parent.process_group
    forms: list[object] = [None] * dist.get_world_size(group)
    # An object goes through the current GPU, which may not yet be this rank's.
    first = next(iter(weights.values()))
    with torch.cuda.device_of(first._bytes):
        dist.all_gather_object(forms, [(w._layout, w.nbytes) for w in weights.values()], group)
    if any(form != forms[0] for form in forms):
        raise ValueError(
            "DistributedDataParallel: every rank's packed weights must have the same schemes and "
            "shapes, got different ones"
        )
    for weight in weights.values():
        dist.broadcast(weight._bytes, group=group, group_src=0)
