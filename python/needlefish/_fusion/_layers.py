"""The layer that holds several layers' rows, and what stays at each of their paths."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from needlefish._core import portable
from needlefish._core.linear import linear
from needlefish._core.module import Linear
from needlefish._core.packed_weight import as_parameter, pack
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.slicing import concatenate, interleave
from needlefish._fusion._read_only import ReadOnlyCopy
from needlefish._models import own_save

_EVEN, _ODD = slice(0, None, 2), slice(1, None, 2)


class FusedLinear(Linear):
    """Gives the gated product if it has an activation, and otherwise each part's output by name.

    It adds nothing to a state dict: its parts do.
    """

    def __init__(
        self,
        layers: Mapping[str, Linear],
        weights: Sequence[QuantizedWeight],
        activation: str | None,
    ) -> None:
        first, *_ = layers.values()
        weight = pack(_join_weights(weights, activation), first.weight.device, first.weight.dtype)
        bias = None
        if first.bias is not None:
            biases = [layer.get_parameter("bias").detach() for layer in layers.values()]
            bias = nn.Parameter(_join_biases(biases, activation), first.bias.requires_grad)
        super().__init__(weight, bias, fast_accum=first.fast_accum)
        self.activation = activation
        self.rows = _rows({name: layer.out_features for name, layer in layers.items()}, activation)
        self.train(first.training)

    def forward(self, input: Tensor) -> Tensor | dict[str, Tensor]:  # type: ignore[override]
        if self.activation is None:
            sizes = [rows.stop - rows.start for (rows,) in self.rows.values()]
            # Not views, to autograd: it would take a write to one for a write to all.
            parts = torch.unsafe_split_with_sizes(super().forward(input), sizes, -1)
            # A forward may rely on a layer's strides. One token's outputs need no copy.
            return {name: y.contiguous() for name, y in zip(self.rows, parts, strict=True)}
        return linear(input, self.weight, self.bias, self.activation, fast_accum=self.fast_accum)

    def extra_repr(self) -> str:
        gating = f", activation={self.activation!r}" if self.activation else ""
        return super().extra_repr() + gating

    def columns_of(self, name: str, values: Tensor) -> Tensor:
        """A copy of one part's share of [..., N]."""
        return torch.cat([values[..., rows] for rows in self.rows[name]], dim=-1)

    def weight_of(self, name: str) -> QuantizedWeight:
        whole = self.weight.unpack()
        return concatenate([whole[rows] for rows in self.rows[name]])

    def join_state(
        self, state: dict[str, Any], prefixes: Mapping[str, str], missing: list[str]
    ) -> dict[str, Tensor]:
        """Takes the parts' entries out of `state`, and returns them as one `Linear`'s."""
        weights, biases, device = {}, {}, self.weight.device
        for name, prefix in prefixes.items():
            if tensors := portable.take_from_state(state, f"{prefix}weight"):
                weights[name], device = portable.decode(tensors), tensors["format"].device
                self._require_shape(name, "weight", weights[name].shape, self.in_features)
            else:
                missing += portable.required_keys(f"{prefix}weight")
            if self.bias is not None and f"{prefix}bias" in state:
                biases[name] = state.pop(f"{prefix}bias")
                self._require_shape(name, "bias", biases[name].shape)
            elif self.bias is not None:
                missing.append(f"{prefix}bias")

        joined: dict[str, Tensor] = {}
        if weights:
            parts = [weights.get(name) or self.weight_of(name) for name in self.rows]
            joined |= portable.to_state("weight", _join_weights(parts, self.activation), device)
        if biases and self.bias is not None:
            like = next(iter(biases.values()))
            for name in self.rows.keys() - biases.keys():
                biases[name] = self.columns_of(name, self.bias.detach()).to(like)
            joined["bias"] = _join_biases([biases[name] for name in self.rows], self.activation)
        return joined

    def _size_of(self, name: str) -> int:
        return sum(len(range(self.out_features)[rows]) for rows in self.rows[name])

    def _require_shape(self, name: str, field: str, shape: Sequence[int], *columns: int) -> None:
        if list(shape) != (expected := [self._size_of(name), *columns]):
            raise ValueError(f"{name}.{field}: the shape must be {expected}, got {list(shape)}")

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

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
        # The parent has called join_state, which reports missing keys by their parts' names.
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, [], unexpected_keys, error_msgs
        )


def _refuse_adapter(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """PEFT takes a fused layer for a plain one, and holds what it adapts under this name."""
    if name == "base_layer" and isinstance(layer, FusedLinear):
        raise ValueError("a fused layer takes no adapter: add adapters before fuse or optimize")


nn.modules.module.register_module_module_registration_hook(_refuse_adapter)


class FusedPart(nn.Module):
    """A layer whose rows are in a FusedLinear. Called alone, it computes them all."""

    _whole: FusedLinear  # Not a child: it belongs to the parent.
    _name: str

    @staticmethod
    def replace(layer: nn.Module, whole: FusedLinear, name: str) -> None:
        """In place, so that references to the layer survive."""
        layer.__class__ = FusedPart
        layer._parameters.clear()
        vars(layer).update(_whole=whole, _name=name)

    @property
    def bias(self) -> Tensor | None:
        """A view, so that writes take effect, or a read-only copy if its rows lie in two places."""
        bias, (rows, *more) = self._whole.bias, self._whole.rows[self._name]
        if bias is None:
            return None
        if not more:
            return bias[rows]
        with torch.inference_mode(False):
            return self._whole.columns_of(self._name, bias).as_subclass(ReadOnlyCopy)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias", "fast_accum"):  # The call would never see it.
            raise AttributeError(f"{self._name} has been fused, so its {name} cannot be set")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"{self._name} has been fused, and has no weight of its own: see its state dict"
            )
        return super().__getattr__(name)

    def forward(self, input: Tensor) -> Tensor:
        return self._whole.columns_of(self._name, Linear.forward(self._whole, input))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def own_parameters(self) -> dict[str, nn.Parameter | None]:
        """What it had as a `Linear`, but with the weight in host memory."""
        weight = pack(self._whole.weight_of(self._name), "cpu", self._whole.weight.dtype)
        bias = None if self.bias is None else nn.Parameter(self.bias.detach().clone(), False)
        return {"weight": as_parameter(weight), "bias": bias}  # type: ignore[dict-item]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        own_save.refuse_if_saving()
        weight, device = self._whole.weight_of(self._name), self._whole.weight.device
        destination |= portable.to_state(f"{prefix}weight", weight, device)
        if (bias := self.bias) is not None:
            destination[f"{prefix}bias"] = bias.detach().clone()  # Files share no memory.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        """The parent has taken whatever can be loaded."""
        *_, errors = reports
        if {f"{prefix}weight", f"{prefix}weight.codes"} & state_dict.keys():
            errors.append(
                f"{prefix}weight: a fused layer loads the portable form, through its parent"
            )
        super()._load_from_state_dict(state_dict, prefix, *reports)


def _rows(sizes: Mapping[str, int], activation: str | None) -> dict[str, tuple[slice, ...]]:
    """Where each part's rows lie, in their own order."""
    if activation:
        places = [(_EVEN,), (_ODD,)] if len(sizes) == 2 else [(_EVEN, _ODD)]
        return dict(zip(sizes, places, strict=True))
    rows: dict[str, tuple[slice, ...]] = {}
    start = 0
    for name, size in sizes.items():
        rows[name] = (slice(start, start := start + size),)
    return rows


def _join_weights(parts: Sequence[QuantizedWeight], activation: str | None) -> QuantizedWeight:
    if activation is None:
        return concatenate(parts)
    half = parts[0].shape[0] // 2
    return interleave(*parts) if len(parts) == 2 else interleave(parts[0][:half], parts[0][half:])


def _join_biases(parts: list[Tensor], activation: str | None) -> Tensor:
    joined = torch.cat(parts)
    return joined.view(2, -1).T.flatten() if activation else joined
