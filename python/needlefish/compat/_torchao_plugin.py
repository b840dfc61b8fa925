"""A config for today's torchao. This is the only module that imports it."""

from dataclasses import dataclass

from torch import nn
from torchao.core.config import AOBaseConfig  # type: ignore[import-untyped]
from torchao.quantization.transform_module import (  # type: ignore[import-untyped]
    register_quantize_module_handler,
)

from needlefish._core.checks import require_type
from needlefish._core.module import Linear
from needlefish._core.scheme import parse_scheme
from needlefish._models.convert import quantize_


@dataclass
class NeedlefishConfig(AOBaseConfig):  # type: ignore[misc]
    """Has torchao's own `quantize_` convert layers as `needlefish.quantize_` would."""

    scheme: str = "w4a16-g128"
    fast_accum: bool = False

    def __post_init__(self) -> None:
        parse_scheme("NeedlefishConfig", self.scheme)
        require_type("NeedlefishConfig", "fast_accum", self.fast_accum, bool)


def _convert_layer(
    module: nn.Module, config: NeedlefishConfig, *, parameter_name: str = "weight"
) -> nn.Module:
    if isinstance(module, Linear):  # torchao takes it for a float layer.
        return module
    if not isinstance(module, nn.Linear) or parameter_name != "weight":
        raise NotImplementedError(
            "NeedlefishConfig: only the weight of an nn.Linear can be quantised, got "
            f"{type(module).__name__}.{parameter_name}"
        )
    # The layer stays the same object, so this also works when it is the root.
    return quantize_(
        module, config.scheme, lambda _, layer: layer is module, fast_accum=config.fast_accum
    )


register_quantize_module_handler(NeedlefishConfig)(_convert_layer)
