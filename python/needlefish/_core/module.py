"""The module that stands in for `nn.Linear`."""

from typing import Any

import torch

from needlefish._core.activations import QuantizedActivations
from needlefish._core.checks import require_type
from needlefish._core.linear import linear
from needlefish._core.packed_module import PackedModule
from needlefish._core.packed_weight import PackedWeight, as_parameter
from needlefish._core.peft_casts import skip_casts_under_autocast


class Linear(PackedModule, torch.nn.Linear):
    """`y = x Wᵀ + b` with a packed weight. Its state dict holds the portable form.

    The layer has `weight`, `bias`, `fast_accum`, `in_features` and `out_features`. The weight is a
    frozen parameter. The layer moves, copies and pickles as any module does. It is an `nn.Linear`,
    because PEFT puts adapters only on those.
    """

    _weight_names = ("weight",)
    weight: PackedWeight
    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    fast_accum: bool = False  # Passed to `linear`.

    def __init__(
        self, weight: PackedWeight, bias: torch.Tensor | None = None, *, fast_accum: bool = False
    ) -> None:
        torch.nn.Module.__init__(self)  # nn.Linear would make a float weight.
        require_type("Linear", "weight", weight, PackedWeight)
        require_type("Linear", "fast_accum", fast_accum, bool)
        if weight.dim() != 2:
            raise ValueError(f"Linear: weight must be [N, K], got {list(weight.shape)}")
        self.weight = as_parameter(weight)
        self._register_bias("bias", bias, weight)
        self.out_features, self.in_features = weight.shape
        self.fast_accum = fast_accum

    def forward(
        self,
        input: torch.Tensor | QuantizedActivations,
        *,
        norm_weight: torch.Tensor | None = None,
        norm_eps: float = 1e-6,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The keyword arguments are those of `linear`."""
        # Module.__getattr__ would take a tenth of the call. A parametrised bias still needs it.
        parameters: dict[str, Any] = self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        return linear(
            input,
            parameters["weight"],
            bias,
            fast_accum=self.fast_accum,
            norm_weight=norm_weight,
            norm_eps=norm_eps,
            residual=residual,
        )

    def reset_parameters(self) -> None:
        """Does nothing, since a packed weight has no initial values."""

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={self.weight.scheme!r}"
        ) + (", fast_accum=True" if self.fast_accum else "")


def _notice_adapter(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """A layer learns in no other way that PEFT has wrapped it."""
    if name == "base_layer" and isinstance(child, Linear):
        skip_casts_under_autocast(parent)


torch.nn.modules.module.register_module_module_registration_hook(_notice_adapter)
torch.serialization.add_safe_globals([Linear])
