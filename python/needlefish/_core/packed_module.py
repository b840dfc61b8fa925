"""What modules with packed weights share: they move whole, and are saved in the portable form."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from needlefish._core import captures, portable
from needlefish._core.checks import errors_of, require_type
from needlefish._core.data_parallel import share_packed_weights
from needlefish._core.packed_weight import PackedWeight, as_parameter, pack, unpack_parts
from needlefish._core.scheme import Scheme

# Each of these is called before a module gives its state dict, and may raise to prevent that.
state_dict_checks: list[Callable[[], None]] = []

_Self = TypeVar("_Self", bound="PackedModule")


def _refuse_whole_training(parent: object, name: str, module: torch.nn.Module | None) -> None:
    """PEFT would copy such a module to train it, and its weights would silently stay frozen."""
    if module is None or (type(parent).__name__, name) != (
        "ModulesToSaveWrapper",
        "original_module",
    ):
        return
    if any(isinstance(each, PackedWeight) for each in module.parameters()):
        raise ValueError(
            f"modules_to_save: a module must be float to be trained, got a quantised "
            f"{type(module).__name__}; leave it out with ignore or a filter"
        )


torch.nn.modules.module.register_module_module_registration_hook(share_packed_weights)
torch.nn.modules.module.register_module_module_registration_hook(_refuse_whole_training)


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
        # A stand-in takes all else, since another thread may be calling this module.
        others = torch.nn.Module()
        vars(others).update(_buffers=self._buffers, _modules=self._modules)
        others._parameters.update(
            (name, each)
            for name, each in self._parameters.items()
            if name not in self._weight_names
        )
        others._apply(fn, recurse)
        self._parameters.update(others._parameters)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for check in state_dict_checks:
            check()
        for name in self._weight_names:
            weight = getattr(self, name)
            stems = _stems(prefix + name, weight)
            for stem, part in zip(stems, unpack_parts(weight), strict=True):
                destination.update(portable.to_state(stem, part, weight.device))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._weight_names:
            del destination[prefix + name]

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
        loaded: dict[str, PackedWeight] = {}
        for name in self._weight_names:
            key, current = prefix + name, getattr(self, name)
            stems = _stems(key, current)
            parts = {stem: portable.take_from_state(state_dict, stem) for stem in stems}
            if state_dict.pop(key, None) is not None:
                error_msgs.append(
                    f"{key}: a quantised layer loads the portable form, got a plain weight. "
                    "Load float weights before calling quantize_"
                )
            elif any(parts.values()):
                try:
                    loaded[name] = _pack_like(current, parts, assign)
                except (ValueError, TypeError) as error:
                    error_msgs.append(str(error))
            else:
                missing_keys.extend(each for s in stems for each in portable.required_keys(s))

        replaced = [n for n in loaded if assign or loaded[n]._layout != getattr(self, n)._layout]
        biases = [name for name in self._parameters if assign and prefix + name in state_dict]
        for name in replaced + biases:
            self._refuse_if_captured(prefix, name, None if assign else loaded[name])
        for name, weight in loaded.items():
            if name in replaced:
                setattr(self, name, as_parameter(weight))
            else:
                getattr(self, name).copy_(weight)  # Captured graphs keep reading this address.

        missing: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        weight_keys = [prefix + name for name in self._weight_names]
        missing_keys.extend(key for key in missing if key not in weight_keys)

    def _refuse_if_captured(self, prefix: str, name: str, relaid: PackedWeight | None) -> None:
        """Raises at once, so that this module and all after it keep their state.

        `relaid` is the new weight if its layout is why the parameter `name` would be replaced.
        """
        weights = (getattr(self, each) for each in self._weight_names)
        if not any(captures.may_be_replayed(each._bytes, each._layout) for each in weights):
            return
        cause = "assign=True"
        if relaid is not None:
            cause = f"the layout {relaid._layout!r} in place of {getattr(self, name)._layout!r}"
        raise RuntimeError(
            f"load_state_dict: {prefix}{name} must be overwritten in place for a captured CUDA "
            f"graph to see it, got {cause}. Delete every CUDA graph first, or load into a copy"
        )


def _pack_like(
    current: PackedWeight, parts: dict[str, dict[str, Tensor]], assign: bool
) -> PackedWeight:
    weights = []
    for stem, tensors in parts.items():
        with errors_of(stem):
            weights.append(portable.decode(tensors))
            _require_fit(weights[-1].scheme, weights[-1].shape, current)
    with errors_of(stem):
        device = tensors["format"].device if assign else current.device
        if device.type == "meta":
            raise ValueError("a layer on the meta device needs assign=True, or to_empty() first")
        return pack(weights[0] if current.dim() == 2 else weights, device, current.dtype)


def _stems(key: str, weight: PackedWeight) -> list[str]:
    return [key] if weight.dim() == 2 else [f"{key}.{e}" for e in range(weight.shape[0])]


def _require_fit(scheme: str, shape: torch.Size, current: PackedWeight) -> None:
    if shape != current.shape[-2:]:
        raise ValueError(f"the shape must be {list(current.shape[-2:])}, got {list(shape)}")
    if Scheme.parse(scheme).has_squared_relu != current._has_squared_relu:
        raise ValueError(
            f"the squared ReLU would be lost or applied twice: convert the model as it was "
            f"saved, got {scheme} for a layer of {current.scheme}"
        )
