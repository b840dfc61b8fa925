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
def exact_products() -> Iterator[None]:
    """Multiplies in whole float32, and repeatably, whatever the caller has chosen for its own."""
    with (
        _precisions(cpu="ieee", gpu="ieee"),
        _setting(torch.backends.cudnn, "deterministic", True),
        _setting(torch.backends.cudnn, "benchmark", False),
    ):
        yield


@contextmanager
def fast_products() -> Iterator[None]:
    """Lets oneDNN, which on Zen 5 is twice as fast as MKL, and tensor cores multiply float32.

    They may round the elements to bfloat16 or TF32, so this is only for estimates.
    """
    with _precisions(cpu="bf16", gpu="tf32"):
        yield


@contextmanager
def _precisions(cpu: str, gpu: str) -> Iterator[None]:
    with (
        _setting(torch.backends.mkldnn.matmul, "fp32_precision", cpu),  # type: ignore[attr-defined]
        _setting(torch.backends.cuda.matmul, "fp32_precision", gpu),
    ):
        yield


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    own = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, own)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
