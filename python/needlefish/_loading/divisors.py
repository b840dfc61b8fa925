"""Activation functions whose outputs a checkpoint divides, as AWQ does where no gate can."""

import torch
from torch import nn

from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._loading.skeleton import Skeleton
from needlefish._models.float_layers import is_called_linear, weight_shape


# Pickles name this class: keep it importable from here.
class DividedActivation(nn.Module):
    scales: torch.Tensor

    def __init__(self, activation: nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("scales", scales)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.activation(x)
        return (y / self.scales).to(y.dtype)


def find_activation(skeleton: Skeleton, stored_path: str, header: Header) -> str | None:
    """The path of the module that `header` divides, if it has no tensors and feeds such a width."""
    if header.dtype not in FLOAT_TYPES:
        return None
    stored_parent, _, name = stored_path.rpartition(".")
    for path, parent in skeleton.model.named_modules():
        activation = parent._modules.get(name)
        if activation is None or activation.state_dict():
            continue
        for child, layer in parent.named_children():  # A layer beside it tells the stored path.
            is_fed = is_called_linear(layer) and header.shape == weight_shape(layer)[1:]
            if (
                is_fed
                and skeleton.key_of(f"{stored_parent}.{child}.weight") == f"{path}.{child}.weight"
            ):
                return f"{path}.{name}"
    return None


def divide_outputs(model: nn.Module, path: str, scales: torch.Tensor) -> None:
    device = next(model.get_submodule(path.rpartition(".")[0]).parameters()).device
    model.set_submodule(
        path, DividedActivation(model.get_submodule(path), scales.to(device, copy=True))
    )
