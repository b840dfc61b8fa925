"""The module that stands in for `nn.Linear`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from needlefish import _portable
from needlefish._activations import QuantizedActivations
from needlefish._checks import require_type
from needlefish._packed_weight import PackedWeight, as_parameter, linear, pack


class Linear(torch.nn.Module):
    """`y = x Wᵀ + b` with a packed weight. Its state dict holds the portable form."""

    weight: PackedWeight
    bias: torch.nn.Parameter | None
    fast_accum: bool = False  # Passed to `linear`.

    def __init__(
        self, weight: PackedWeight, bias: torch.Tensor | None = None, *, fast_accum: bool = False
    ) -> None:
        super().__init__()
        require_type("Linear", "weight", weight, PackedWeight)
        require_type("Linear", "fast_accum", fast_accum, bool)
        if bias is not None:
            require_type("Linear", "bias", bias, torch.Tensor)
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"Linear: bias must be [N] = [{weight.shape[0]}], got {list(bias.shape)}"
                )
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias, bias.requires_grad)
        self.weight = as_parameter(weight)
        self.register_parameter("bias", bias)
        self.out_features, self.in_features = weight.shape
        self.fast_accum = fast_accum

    def forward(self, input: torch.Tensor | QuantizedActivations) -> torch.Tensor:
        # Module.__getattr__ would take a tenth of the call. A parametrised bias still needs it.
        parameters: dict[str, Any] = self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        return linear(input, parameters["weight"], bias, fast_accum=self.fast_accum)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={self.weight.scheme!r}"
        ) + (", fast_accum=True" if self.fast_accum else "")

    def _apply(self, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> "Linear":
        # The base class would swap the weight's contents, which fails once it has been compiled.
        self.weight = self.weight._converted(fn)
        with self._weight_hidden():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        tensors = _portable.encode(self.weight.unpack())
        # Only this small one goes to the weight's device, to tell `assign=True` where that was.
        tensors["format"] = tensors["format"].to(self.weight.device)
        for name, tensor in tensors.items():
            destination[f"{prefix}weight.{name}"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}weight"]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {name: f"{prefix}weight.{name}" for name in _portable.NAMES}
        tensors = {name: state_dict.pop(key) for name, key in keys.items() if key in state_dict}
        if f"{prefix}weight" in state_dict:
            del state_dict[f"{prefix}weight"]
            error_msgs.append(
                f"{prefix}weight: a quantised layer loads the portable form, got a plain weight. "
                "Load float weights before calling quantize_"
            )
        elif tensors:
            try:
                self._load_weight(tensors, local_metadata.get("assign_to_params_buffers", False))
            except (ValueError, TypeError) as error:
                error_msgs.append(f"{prefix}weight: {error}")
        else:
            missing_keys.extend(keys[name] for name in _portable.REQUIRED_NAMES)
        with self._weight_hidden():
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )

    def _load_weight(self, tensors: dict[str, torch.Tensor], assign: bool) -> None:
        quantized = _portable.decode(tensors)
        current = self.weight
        if quantized.shape != current.shape:
            raise ValueError(
                f"the shape must be {list(current.shape)}, got {list(quantized.shape)}"
            )
        if quantized.scheme.endswith("-relu2") != current.scheme.endswith("-relu2"):
            raise ValueError(
                f"the squared ReLU would be lost or applied twice: convert the model as it was "
                f"saved, got {quantized.scheme} for a layer of {current.scheme}"
            )
        device = tensors["format"].device if assign else current.device
        if device.type == "meta":
            raise ValueError("a layer on the meta device needs assign=True, or to_empty() first")
        loaded = pack(quantized, device, current.dtype)
        if assign or loaded._layout != current._layout:
            self.weight = as_parameter(loaded)
        else:
            current.copy_(loaded)  # Captured graphs keep reading this address.

    @contextmanager
    def _weight_hidden(self) -> Iterator[None]:
        """Lets a method of the base class deal with every parameter but the weight."""
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            yield
        finally:
            self._parameters["weight"] = weight


torch.serialization.add_safe_globals([Linear])
