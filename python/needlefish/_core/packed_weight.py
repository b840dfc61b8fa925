"""A weight laid out for one device."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from needlefish._core import blas, operators, packing, portable
from needlefish._core.captures import is_real, newly_allocated
from needlefish._core.checks import require_type
from needlefish._core.library import ops
from needlefish._core.quantized_weight import QuantizedWeight, quantize
from needlefish._core.requantize import with_change
from needlefish._core.scheme import Scheme
from needlefish._core.transfers import host_copy

aten = torch.ops.aten

# The functions of PyTorch that accept a PackedWeight. The module that implements one adds it here.
TORCH_FUNCTIONS: dict[Callable[..., Any], Callable[..., Tensor]] = {}


class PackedWeight(Tensor):
    """A quantised [N, K] weight in its device's private layout. `pack` makes one.

    It is a tensor so that it can be a module's frozen parameter: it moves, copies, pickles and
    compiles, but takes part in no arithmetic other than `linear`. Its dtype is only a label, for
    models that read it: one PackedWeight serves every type of x.

    `.scheme` is its scheme. `.to()` between the CPU and a GPU repacks it. `F.linear` accepts it,
    and other arithmetic raises `NotImplementedError`. `torch.empty_like` gives the same layout or,
    from the meta device, the layout that `quantize` would give a weight of its dtype.

    `+=` and `-=`, with which PEFT merges an adapter, quantise the result again, and warn of it.

    `copy_` needs the same shape and layout. It cannot be traced, so it breaks a compiled graph. A
    backward pass raises if `copy_` or `load_state_dict` has overwritten the weight since the
    forward pass.
    """

    _bytes: Tensor  # uint8 [nbytes]
    _layout: str  # One of blas.TYPES, or else for C++ to parse.
    _scheme: str
    _has_squared_relu: bool  # torch.compile cannot trace the parser of schemes.
    _n: int  # shape[-2], without the cost of __torch_function__.
    _last_conversion: tuple[object, Callable[[], "PackedWeight | None"]] | None = None

    def __new__(cls, weight: "PackedWeight", requires_grad: bool = False) -> "PackedWeight":
        """Returns an alias of `weight`. Accelerate rebuilds parameters with this call."""
        require_type("PackedWeight", "weight", weight, PackedWeight)
        return weight._with_bytes(weight._bytes).requires_grad_(requires_grad)

    def __init__(self, weight: "PackedWeight", requires_grad: bool = False) -> None:
        pass

    @property
    def scheme(self) -> str:
        return self._scheme

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes on its device."""
        return self._bytes.numel()

    def element_size(self) -> float:  # type: ignore[override]
        """The mean bytes of a weight, so that its product with `numel()` is still `nbytes`."""
        return self.nbytes / self.numel()

    def unpack(self) -> QuantizedWeight:
        """Returns what was packed, bit for bit."""
        if self._layout in blas.TYPES:
            return blas.unpack(self._bytes, self._layout, self._n)
        return operators.unpack(self._bytes, self._layout)

    def requires_grad_(self, mode: bool = True) -> "PackedWeight":
        """Does nothing, so that `model.requires_grad_()` thaws only what can learn."""
        return self

    # The base class would reach for a storage, which a wrapper does not have.
    def share_memory_(self) -> "PackedWeight":
        self._bytes.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self._bytes.is_shared())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Takes the values and the dtype of a weight that is packed alike, as PEFT expects."""
        if not isinstance(value, PackedWeight) or value.device != self.device:
            raise TypeError(
                f"PackedWeight: data must be a PackedWeight on {self.device}, got "
                f"{type(value).__name__} on {value.device}; replace the weight instead"
            )
        if value._bytes is not self._bytes:
            self.copy_(value)
        if value.dtype != self.dtype:  # The base class takes the type, and keeps the old bytes.
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"PackedWeight({self._scheme!r}, shape={tuple(self.shape)}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        copy = self._with_bytes(_copy_of(self._bytes, self.device))
        return as_parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # The empty tensor carries the dtype and the device, where `map_location` can change it.
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        is_parameter = isinstance(self, torch.nn.Parameter)
        parts = [portable.encode(part) for part in unpack_parts(self)]
        checksums = [portable.checksum(part) for part in parts]
        if isinstance(self, PackedExperts):
            return _unpickle_experts, (parts, checksums, like, is_parameter)
        return _unpickle, (parts[0], checksums[0], like, is_parameter)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, str, torch.dtype]]:
        return ["_bytes"], (self._layout, self._scheme, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Tensor],
        context: tuple[str, str, torch.dtype],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> "PackedWeight":
        return _wrap(inner["_bytes"], shape, *context)

    # Defining this also keeps nn.TransformerEncoderLayer off its fused path, which reads weights.
    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in TORCH_FUNCTIONS:
            return TORCH_FUNCTIONS[func](*args, **(kwargs or {}))
        if func is torch.isfinite:
            return _is_finite(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if func.overloadpacket is aten.to:  # Arrives whole only in inference mode.
            return func.decompose(*args, **kwargs)
        if func in _HANDLERS:
            return _HANDLERS[func](*args, **kwargs)
        raise NotImplementedError(
            f"a PackedWeight can be moved, copied and given to linear, got {func}. Use "
            "unpack().dequantize() for its values, or have quantize_'s filter skip this layer"
        )

    def _converted(self, convert: Callable[[Tensor], Any]) -> "PackedWeight":
        """`convert(self)` as a parameter: the same one for all layers that share this weight."""
        last = self._last_conversion
        if last is not None and last[0] is convert and (shared := last[1]()) is not None:
            return shared
        converted = as_parameter(convert(self))
        self._last_conversion = (convert, weakref.ref(converted))
        return converted

    def _with_bytes(self, packed: Tensor, dtype: torch.dtype | None = None) -> "PackedWeight":
        return _wrap(packed, self.shape, self._layout, self._scheme, dtype or self.dtype)


class PackedExperts(PackedWeight):
    """[E, N, K], whose bytes have a row for each expert. Rows end in padding."""

    def unpack(self) -> list[QuantizedWeight]:  # type: ignore[override]
        return list(unpack_parts(self))

    def __getitem__(self, expert: SupportsIndex) -> PackedWeight:  # type: ignore[override]
        """Shares its memory."""
        if not hasattr(expert, "__index__"):
            raise TypeError(f"PackedWeight: an index must be one integer, got {expert!r}")
        count, index = self.shape[0], expert.__index__()
        if not -count <= index < count:
            raise IndexError(f"PackedWeight: there are {count} experts, got the index {index}")
        packed = self._bytes[index, : ops._packed_bytes(self._layout)]
        return _wrap(packed, self.shape[1:], self._layout, self._scheme, self.dtype)

    def __iter__(self) -> Iterator[PackedWeight]:
        return (self[expert] for expert in range(self.shape[0]))


def pack(
    weight: QuantizedWeight | Sequence[QuantizedWeight],
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
) -> PackedWeight:
    """Lays `weight` out for `device`. A list of experts, of one scheme and shape, gives [E, N, K].

    `dtype` labels the result. It defaults to the scales' type, or bfloat16 if that has 8 bits.

    A list holds up to 4096 experts. They must also agree on the type of their scales and on which
    optional fields they have, but each has its own `group_index` and static scales. `packed[e]` is
    one expert, which `linear` takes. It shares the memory, so `packed[e].copy_(...)` replaces that
    expert. `unpack()` returns the list.
    """
    is_list = isinstance(weight, list | tuple)
    parts: Any = weight if is_list else [weight]
    if not parts:
        raise ValueError("pack: there must be at least one expert, got an empty list")
    for part in parts:
        require_type("pack", "each expert" if is_list else "weight", part, QuantizedWeight)
    first: QuantizedWeight = parts[0]
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"pack: device must be cpu or cuda, got {device!r}: {error}") from error
    made = packing.pack_experts(parts, device) if is_list else packing.pack_weight(first, device)
    return _wrap_new(made, (len(parts), *first.shape) if is_list else first.shape, first, dtype)


def pack_tall(
    weight: QuantizedWeight, experts: int, device: torch.device, dtype: torch.dtype | None = None
) -> PackedWeight:
    """Gives what `pack` would for a list of experts, whose rows lie one above another."""
    shape = (experts, weight.shape[0] // experts, weight.shape[1])
    return _wrap_new(packing.pack_tall(weight, experts, device), shape, weight, dtype)


def unpack_parts(weight: PackedWeight) -> Iterator[QuantizedWeight]:
    """One expert at a time, or the weight itself."""
    if isinstance(weight, PackedExperts):
        return (expert.unpack() for expert in weight)
    return iter([weight.unpack()])


def as_parameter(weight: PackedWeight) -> PackedWeight:
    if isinstance(weight, torch.nn.Parameter):
        return weight
    return torch.nn.Parameter(weight, requires_grad=False)  # type: ignore[return-value]


def _wrap_new(
    made: packing.Packed, shape: Sequence[int], source: QuantizedWeight, dtype: torch.dtype | None
) -> PackedWeight:
    default = source.scales.dtype if source.scales.element_size() > 1 else torch.bfloat16
    return _wrap(newly_allocated(made[0]), shape, made[1], source.scheme, dtype or default)


def _wrap(
    packed: Tensor, shape: Sequence[int], layout: str, scheme: str, dtype: torch.dtype
) -> PackedWeight:
    require_type("PackedWeight", "dtype", dtype, torch.dtype)
    if not dtype.is_floating_point:
        raise TypeError(f"PackedWeight: dtype must be a floating-point type, got {dtype}")
    kind = PackedWeight if len(shape) == 2 else PackedExperts
    weight = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=packed.device)
    weight._bytes, weight._layout, weight._scheme, weight._n = packed, layout, scheme, shape[-2]
    weight._has_squared_relu = Scheme.parse(scheme).has_squared_relu
    return weight


# Pickles name these two functions: keep them importable from here.
def _unpickle(
    tensors: Mapping[str, Tensor], checksum: int, like: Tensor, is_parameter: bool
) -> PackedWeight:
    weight = pack(_decode_checked(tensors, checksum), like.device, like.dtype)
    return as_parameter(weight) if is_parameter else weight


def _unpickle_experts(
    parts: list[Mapping[str, Tensor]], checksums: list[int], like: Tensor, is_parameter: bool
) -> PackedWeight:
    experts = [_decode_checked(*pair) for pair in zip(parts, checksums, strict=True)]
    weight = pack(experts, like.device, like.dtype)
    return as_parameter(weight) if is_parameter else weight


def _decode_checked(tensors: Mapping[str, Tensor], checksum: int) -> QuantizedWeight:
    # torch.save's legacy format fills tensors only after this has run.
    if (found := portable.checksum(tensors)) != checksum:
        raise ValueError(
            f"loading a PackedWeight: its checksum must be {checksum}, got {found}; the file is "
            "damaged, or is in torch.save's legacy format"
        )
    return portable.decode(tensors)


def _detach(weight: PackedWeight) -> PackedWeight:
    # A view shares its base's version counter, which an inference tensor cannot hold.
    with torch.inference_mode(weight.is_inference()):
        return weight._with_bytes(weight._bytes)


def _copy_of(packed: Tensor, device: torch.device) -> Tensor:
    """A CPU reads a weight up to a fifth faster from huge pages, which `pack` asks for too."""
    if is_real(packed) and packed.is_cpu and device.type == "cpu":
        return newly_allocated(host_copy(packed))
    return newly_allocated(packed.to(device, copy=True))


def _to_copy(
    weight: PackedWeight,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> PackedWeight:
    device = device or weight.device
    if device.type in (weight.device.type, "meta"):
        return weight._with_bytes(_copy_of(weight._bytes, device), dtype)
    return pack(weight.unpack(), device, dtype or weight.dtype)


def _empty_like(
    weight: PackedWeight,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> PackedWeight:
    device = device or weight.device
    if device.type == "meta":
        return weight._with_bytes(weight._bytes.to(device), dtype)
    # Packed bytes can hold column indices, so they are never left uninitialised.
    if not weight.is_meta:  # A copy has the layout that copy_ needs, whatever the scales' type.
        return _to_copy(weight, dtype=dtype, device=device)
    float_type = weight.dtype if weight.dtype.itemsize == 2 else torch.float32
    zeros = torch.zeros((), dtype=float_type, device="cpu").expand(weight.shape[-2:])
    scheme = Scheme.parse(weight.scheme)
    quantized = quantize(
        zeros,
        weight.scheme,
        input_scale=1 if scheme.has_input_scale else None,
        input_zero_point=0 if scheme.has_input_zero_point else None,
    )
    parts = [quantized] * weight.shape[0] if isinstance(weight, PackedExperts) else quantized
    return pack(parts, device, dtype or weight.dtype)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> PackedWeight:
    if not isinstance(target, PackedWeight) or not isinstance(source, PackedWeight):
        raise TypeError(
            "copy_: both tensors must be PackedWeights, "
            f"got {type(target).__name__} and {type(source).__name__}"
        )
    if is_fake(target._bytes):  # The traced graph would go on reading the old bytes.
        raise NotImplementedError("copy_: a PackedWeight cannot be written in traced code")
    if source.shape != target.shape:
        raise ValueError(
            f"copy_: the source must have the shape {list(target.shape)}, got {list(source.shape)}"
        )
    if source.device.type != target.device.type:
        source = _to_copy(source, device=target.device)
    if source._layout != target._layout:
        raise ValueError(
            f"copy_: the source must have the layout {target._layout!r}, got {source._layout!r}"
        )
    target._bytes.copy_(source._bytes, non_blocking)
    # This runs below autograd, which must know that bytes saved for a backward pass have changed.
    torch.autograd.graph.increment_version(target._bytes)
    return target


def _add(sign: int, target: Tensor, change: Tensor, *, alpha: float = 1) -> PackedWeight:
    if type(target) is not PackedWeight or not isinstance(change, Tensor):
        raise NotImplementedError("a tensor can be added only to one PackedWeight of [N, K]")
    if change.shape != target.shape:
        raise ValueError(
            f"what is added to a PackedWeight must have the shape {list(target.shape)}, "
            f"got {list(change.shape)}"
        )
    after = pack(with_change(target.unpack(), change.detach() * (sign * alpha)), target.device)
    warnings.warn(
        f"a packed weight was changed, as by merging an adapter, and so is quantised again to "
        f"{target.scheme}. That adds rounding error, and cannot be undone exactly",
        stacklevel=1,  # It is then shown once, whichever layers are merged.
    )
    return _copy(target, after)


def _is_finite(weight: PackedWeight) -> Tensor:
    """Packing has checked that."""
    return torch.ones((), dtype=torch.bool, device=weight.device).expand(weight.shape)


_HANDLERS: dict[object, Callable[..., PackedWeight]] = {
    aten.detach.default: _detach,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
    aten.add_.Tensor: partial(_add, 1),
    aten.sub_.Tensor: partial(_add, -1),
}

torch.serialization.add_safe_globals([_unpickle, _unpickle_experts])
