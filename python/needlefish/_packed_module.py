"""What modules with packed weights share: they move whole, and are saved in the portable form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from needlefish import _own_save, _portable
from needlefish._checks import errors_of, require_type
from needlefish._packed_weight import PackedWeight, as_parameter, pack, unpack_parts
from needlefish._scheme_facts import SchemeFacts

_Self = TypeVar("_Self", bound="PackedModule")


class PackedModule(torch.nn.Module):
    _weight_names: ClassVar[tuple[str, ...]]

    def _register_bias(self, name: str, bias: Tensor | None, weight: PackedWeight) -> None:
        if bias is not None:
            operation = type(self).__name__
            require_type(operation, name, bias, Tensor)
            if bias.shape != weight.shape[:-1]:
                axes = "[N]" if weight.dim() == 2 else "[E, N]"
                raise ValueError(
                    f"{operation}: {name} must be {axes} = {list(weight.shape[:-1])}, "
                    f"got {list(bias.shape)}"
                )
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias, bias.requires_grad)
        self.register_parameter(name, bias)

    def _apply(self: _Self, fn: Callable[[Tensor], Any], recurse: bool = True) -> _Self:
        # The base class would swap a weight's contents, which fails once it has been compiled.
        for name in self._weight_names:
            setattr(self, name, getattr(self, name)._converted(fn))
        with self._weights_hidden():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        _own_save.refuse_if_saving()
        for name in self._weight_names:
            weight = getattr(self, name)
            stems = _stems(prefix + name, weight)
            for stem, part in zip(stems, unpack_parts(weight), strict=True):
                destination.update(_portable.to_state(stem, part, weight.device))
        with self._weights_hidden():
            super()._save_to_state_dict(destination, prefix, keep_vars)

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
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name in self._weight_names:
            key = prefix + name
            stems = _stems(key, getattr(self, name))
            parts = {stem: _portable.take_from_state(state_dict, stem) for stem in stems}
            if state_dict.pop(key, None) is not None:
                error_msgs.append(
                    f"{key}: a quantised layer loads the portable form, got a plain weight. "
                    "Load float weights before calling quantize_"
                )
            elif any(parts.values()):
                try:
                    self._load_weight(name, parts, assign)
                except (ValueError, TypeError) as error:
                    error_msgs.append(str(error))
            else:
                missing_keys.extend(each for s in stems for each in _portable.required_keys(s))
        with self._weights_hidden():
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )

    def _load_weight(self, name: str, parts: dict[str, dict[str, Tensor]], assign: bool) -> None:
        current = getattr(self, name)
        weights = []
        for stem, tensors in parts.items():
            with errors_of(stem):
                weights.append(_portable.decode(tensors))
                _require_fit(weights[-1].scheme, weights[-1].shape, current)
        with errors_of(stem):
            device = tensors["format"].device if assign else current.device
            if device.type == "meta":
                raise ValueError(
                    "a layer on the meta device needs assign=True, or to_empty() first"
                )
            loaded = pack(weights[0] if current.dim() == 2 else weights, device, current.dtype)
        if assign or loaded._layout != current._layout:
            setattr(self, name, as_parameter(loaded))
        else:
            current.copy_(loaded)  # Captured graphs keep reading this address.

    @contextmanager
    def _weights_hidden(self) -> Iterator[None]:
        """Lets a method of the base class deal with every other parameter."""
        weights = {name: self._parameters[name] for name in self._weight_names}
        self._parameters.update(dict.fromkeys(weights))
        try:
            yield
        finally:
            self._parameters.update(weights)


def _stems(key: str, weight: PackedWeight) -> list[str]:
    return [key] if weight.dim() == 2 else [f"{key}.{e}" for e in range(weight.shape[0])]


def _require_fit(scheme: str, shape: torch.Size, current: PackedWeight) -> None:
    if shape != current.shape[-2:]:
        raise ValueError(f"the shape must be {list(current.shape[-2:])}, got {list(shape)}")
    if SchemeFacts.of(scheme).has_squared_relu != SchemeFacts.of(current.scheme).has_squared_relu:
        raise ValueError(
            f"the squared ReLU would be lost or applied twice: convert the model as it was "
            f"saved, got {scheme} for a layer of {current.scheme}"
        )
