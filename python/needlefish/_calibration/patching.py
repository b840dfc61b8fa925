"""Changes to a model that last only for a `with` block, so that a failure leaves it whole."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from needlefish._core.packed_weight import PackedWeight


def working_tensor(tensor: Tensor, device: torch.device | None) -> Tensor:
    """A copy outside autograd, in float32 if it holds floats. With no device, it stays put."""
    if isinstance(tensor, PackedWeight):
        return tensor if device is None else tensor.to(device)
    moved = tensor.detach().to(device or tensor.device)
    return moved.to(torch.float32 if moved.is_floating_point() else moved.dtype, copy=True)


@contextmanager
def working_copies(modules: Iterable[nn.Module], device: torch.device | None) -> Iterator[None]:
    """Gives the modules working tensors in place of their own parameters and buffers."""
    originals: list[tuple[dict[str, Any], str, Tensor]] = [
        (held, name, tensor)
        for module in modules
        for held in (module._parameters, module._buffers)
        for name, tensor in held.items()
        if tensor is not None
    ]
    copies: dict[int, Tensor] = {}  # Tied tensors stay tied.
    try:
        for held, name, tensor in originals:
            if id(tensor) not in copies:
                copies[id(tensor)] = working_tensor(tensor, device)
            held[name] = copies[id(tensor)]
        yield
    finally:
        for held, name, tensor in originals:
            held[name] = tensor


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")  # A device map's hooks leave one here.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def fast_cpu_products() -> Iterator[None]:
    """Lets oneDNN multiply float32 matrices, which on Zen 5 is twice as fast as MKL.

    With AMX, or on Arm, it may round their elements to bfloat16, so this is only for estimates.
    """
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    own, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = own


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
