"""The plain form of a quantised weight, where quantisers, files and devices meet."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from needlefish._core.checks import host_tensor, require_type
from needlefish._core.column_cuts import cut_groups
from needlefish._core.library import ops
from needlefish._core.scheme import Scheme, parse_scheme
from needlefish._core.stored_codes import StoredCodes

UNQUANTIZED = "w16a16"

_ROWS_AT_ONCE = 256
ROW_NAMES = ("codes", "scales", "zero_points", "channel_scales")  # The tensors that have N rows.
_STATIC_NAMES = ("input_scale", "input_zero_point")
TENSOR_NAMES = ("codes", "scales", "zero_points", "group_index", "channel_scales", *_STATIC_NAMES)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A weight in host memory.

    `W[n,k] = (value(codes[n,k]) - zero_points[n,G(k)]) * scales[n,G(k)] * channel_scales[n]`

    With "-min", `zero_points` are minimums: `W[n,k] = codes[n,k] * scales[..] + zero_points[..]`.
    With "-k4" or "-k8", scales and minimums are float32 products: in each 256 columns, they are
    a float16 times integers from 0 to 15, or from -128 to 127. Their zeros unpack as +0.

    The constructor takes tensors that were quantised elsewhere, and checks them. Codes and integer
    zero points must be below 2^bits. Every float must be finite, FP8 codes included, and a GPU
    needs scales below 2¹²⁰. `input_scale` must be at least 2⁻¹²⁶. `==` compares bits.

    G is `ceil(K / group size)`. With a `group_index`, G is free, and groups may be uneven or empty.
    With "-t" and "-b", each row holds its own copy of the scales. With "-2of4", a pruned weight
    holds the code of zero. Both of FP8's zeros then count as zero, and both unpack as +0.

    Attributes:
        scheme: Such as "w4a16-g128".
        codes: uint8 [N, K], one code a byte: an unsigned integer, an FP8, or a table's index.
            For "w16a16", the float weight itself, with scales of its type that are all 1.
        scales: [N, G]. float8_e4m3fn for "nvfp4", float8_e8m0fnu for "mxfp4", and otherwise
            float32, float16 or bfloat16.
        zero_points: [N, G]. uint8 for "-zp", and the scales' type for "-fzp" and "-min". For
            integer codes, None means the middle one, but "-min" needs them.
        group_index: int32 [K], the group G(k) of each column. None means k // group size.
        channel_scales: float32 [N]. None means 1.
        channel_scales_divide: Whether they divide the scales instead, in float32.
        input_scale: One float32, with "-as": the scale of every token of x.
        input_zero_point: One int32, with "-as-azp": the code of x that stands for zero.
    """

    scheme: str
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    group_index: Tensor | None = None
    _: KW_ONLY
    channel_scales: Tensor | None = None
    channel_scales_divide: bool = False
    input_scale: Tensor | None = None
    input_zero_point: Tensor | None = None

    def __post_init__(self) -> None:
        scheme = parse_scheme("QuantizedWeight", self.scheme)
        require_type("QuantizedWeight", "channel_scales_divide", self.channel_scales_divide, bool)
        given: object = self.codes
        if isinstance(given, StoredCodes):
            # A loader's codes stay as they are stored, unless their 2:4 pattern must be checked.
            del vars(self)["codes"]
            vars(self)["_stored"] = given
            if scheme.prunes_weights or scheme.weight != Scheme.parse(given.storage.scheme).weight:
                self._decode_codes()
        for name in TENSOR_NAMES[1:] if self._stored_codes else TENSOR_NAMES:
            tensor = getattr(self, name)
            if tensor is not None or name in ("codes", "scales"):
                tensor = host_tensor("QuantizedWeight", name, tensor).contiguous()
                if tensor.numel() == 1:  # It is contiguous with any stride, but a view needs 1.
                    tensor = tensor.clone(memory_format=torch.contiguous_format)
                object.__setattr__(
                    self, name, tensor.flatten() if name in _STATIC_NAMES else tensor
                )
        if self.zero_points is None and scheme.zero_points in ("integer", "float"):
            filled = torch.full_like(self.scales, scheme.weight.zero_code, dtype=torch.uint8)
            if scheme.zero_points == "float":
                filled = filled.to(self.scales.dtype)
            object.__setattr__(self, "zero_points", filled)
        if self._stored_codes:
            ops._validate_all_but_codes(*self._operands_but_codes())
        else:
            ops._validate(*self._operands())

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> Tensor:
            if name == "codes" and self._stored_codes:
                return self._decode_codes()
            raise AttributeError(f"'QuantizedWeight' object has no attribute {name!r}")

    @property
    def shape(self) -> torch.Size:
        """[N, K]."""
        return held(self, "codes").shape  # type: ignore[no-any-return]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns W as [N, K] in host memory, each exact product rounded once to `dtype`.

        float64 is exact, unless float zero points or channel scales give a product over 53 bits.
        """
        require_type("dequantize", "dtype", dtype, torch.dtype)
        if dtype == torch.float64:
            return self._dequantize_to_float64()
        weight: Tensor = ops._dequantize(*self._operands(), dtype)
        return weight

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "QuantizedWeight":
        """`q[rows]` or `q[rows, columns]`, with the same values.

        A cut inside a group adds a group_index or, if the scheme allows none, makes groups smaller.
        A cut inside a superblock of 256 columns drops "-k4" or "-k8", so it packs to more bytes.

        A cut with a group_index keeps every group's scales. "-ag128" cannot be cut inside a group,
        and "-2of4" and "-a2of4" can be cut only at multiples of 4. Rows may have a step.

        With float activations, the outputs of shards of K sum to the whole. Quantised activations
        get their scales from each shard.
        """
        return _sliced(self, index)

    def __eq__(self, other: object) -> bool:
        """Whether the schemes are the same, and the tensors too, bit for bit."""
        if not isinstance(other, QuantizedWeight):
            return NotImplemented
        return (
            Scheme.parse(self.scheme) == Scheme.parse(other.scheme)
            and self.channel_scales_divide == other.channel_scales_divide
            and all(same_bits(getattr(self, name), getattr(other, name)) for name in TENSOR_NAMES)
        )

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.scheme!r}, shape={tuple(self.shape)})"

    # The pickle module cannot load a tensor of 8-bit floats, so those travel as bytes.
    def __getstate__(self) -> dict[str, Any]:
        narrow = self.scales.element_size() == 1
        state = {name: getattr(self, name) for name in _OPERAND_NAMES}
        return {**state, "scales": self.scales.view(torch.uint8) if narrow else self.scales}

    def __setstate__(self, state: dict[str, Any]) -> None:
        scale_type = parse_scheme("QuantizedWeight", state["scheme"]).scale_type
        scales = state["scales"].view(scale_type) if scale_type else state["scales"]
        vars(self).update(state, scales=scales)

    def _dequantize_to_float64(self) -> Tensor:
        """The library has no such type, but the codes' values are exact in float32."""
        scheme = Scheme.parse(self.scheme)
        groups = self.group_index
        if groups is None:
            groups = plain_group_index(scheme, self.shape[1])
        # An integer zero point stays: it marks the pruned weights, and subtracting it is exact.
        float_zeros = self.zero_points if scheme.has_float_zero_points else None
        unscaled = replace(
            self,
            scales=torch.ones_like(self.scales),
            zero_points=self.zero_points if float_zeros is None else torch.zeros_like(float_zeros),
            channel_scales=None,
            channel_scales_divide=False,
        )
        weight = unscaled.dequantize().double()
        if float_zeros is not None and scheme.zero_points == "minimum":
            return weight.mul_(self.scales[:, groups]).add_(float_zeros[:, groups])
        if float_zeros is not None:
            weight -= float_zeros[:, groups]
        scales = self.scales.float()
        if self.channel_scales is not None:
            channels = self.channel_scales[:, None]
            scales = scales / channels if self.channel_scales_divide else scales.double() * channels
        return weight.mul_(scales[:, groups])

    def _operands(self) -> tuple[str | Tensor | bool | None, ...]:
        return tuple(getattr(self, name) for name in _OPERAND_NAMES)

    def _operands_but_codes(self) -> tuple[str | Tensor | bool | None, ...]:
        no_codes = torch.empty((0, self.shape[1]), dtype=torch.uint8, device="cpu")
        return tuple(no_codes if n == "codes" else getattr(self, n) for n in _OPERAND_NAMES)

    @property
    def _stored_codes(self) -> StoredCodes | None:
        """The codes as a checkpoint stores them. Reading `codes` decodes and replaces them."""
        return vars(self).get("_stored")

    def _decode_codes(self) -> Tensor:
        codes: Tensor = vars(self).setdefault("codes", vars(self)["_stored"].decode())
        del vars(self)["_stored"]
        return codes


_OPERAND_NAMES = [field.name for field in fields(QuantizedWeight)]


def from_operands(operands: Sequence[Any]) -> QuantizedWeight:
    """The inverse of `_operands`, for what an operator returns."""
    return QuantizedWeight(**dict(zip(_OPERAND_NAMES, operands, strict=True)))


def held(weight: QuantizedWeight, name: str) -> Any:
    """Works as `getattr` does, but leaves stored codes undecoded."""
    return (name == "codes" and weight._stored_codes) or getattr(weight, name)


def with_fields(weight: QuantizedWeight, **changes: Any) -> QuantizedWeight:
    """Works as `dataclasses.replace` does, but leaves stored codes undecoded."""
    return replace(weight, **{"codes": held(weight, "codes"), **changes})


def with_scheme(weight: QuantizedWeight, scheme: Scheme, **changes: Any) -> QuantizedWeight:
    """Works as `with_fields` does, but spares the checks if nothing changes."""
    if not changes and str(scheme) == weight.scheme:
        return weight
    return with_fields(weight, scheme=str(scheme), **changes)


def take_rows(weight: QuantizedWeight, rows: slice | Tensor) -> QuantizedWeight:
    """`rows` may hold the numbers of any rows, in any order."""
    return with_fields(weight, **_row_fields(weight, rows))


def plain_group_index(scheme: Scheme, k: int) -> Tensor:
    """The group_index that says the same as None."""
    return torch.arange(k, dtype=torch.int32, device="cpu") // (scheme.group_size or k)


def quantize(
    weight: Tensor,
    scheme: str,
    *,
    input_scale: Tensor | float | None = None,
    input_zero_point: Tensor | int | None = None,
    keep: Tensor | None = None,
) -> QuantizedWeight:
    """Rounds a float [N, K] weight, on any device, to the nearest codes of `scheme`.

    A scheme with "-as" needs `input_scale`, and one with "-as-azp" `input_zero_point` too.
    One with "-2of4" keeps the two largest magnitudes in every four, unless `keep` chooses: it is
    [N, K], and a bool mask, or float scores of which the highest stay.

    The weight is float32, float16 or bfloat16, and must be finite. The work is done on the host. A
    GPU weight of up to 512 MiB gets there through pinned memory, which PyTorch keeps for later
    calls. Each scale comes from the largest magnitude in its group:

    - Integer scales are float16 for a float16 weight and otherwise bfloat16, and are rounded up.
      Without zero points they may be negative.
    - "wfp8" has the same types of scale. Each is the magnitude over 448, rounded up.
    - "nvfp4" takes the magnitude over 6, times a divisor for the whole weight that makes the
      largest scale 448. That divisor is kept in `channel_scales`.
    - Tables, such as "nf4", have those types too, and their last value reaches the magnitude.
    - "-min" starts at the group's lowest value. "-k4" and "-k8" round scales and minimums outward.
    - "mxfp4" takes the least power of two that is at least a seventh of the magnitude.

    A mask in `keep` may keep fewer than two in four, but not more. Scores may not be NaN.
    """
    parsed = parse_scheme("quantize", scheme)  # Refuses a bad one before the weight is copied.
    static = (
        _static_value(scheme, "input_scale", input_scale, parsed.has_input_scale, torch.float32),
        _static_value(
            scheme, "input_zero_point", input_zero_point, parsed.has_input_zero_point, torch.int32
        ),
    )
    on_host = host_tensor("quantize", "weight", weight, reuse_memory=True)
    if keep is not None:
        if not parsed.prunes_weights:
            raise ValueError(f"quantize: keep needs a scheme with -2of4, got {scheme}")
        keep = host_tensor("quantize", "keep", keep).contiguous()
        on_host = ops._prune(on_host, keep)
    return from_operands(ops._quantize(on_host, scheme)[: -len(static)] + static)


def narrowest(values: Tensor) -> Tensor:
    """Narrows float32 values to 16 bits if that is exact, as it is for a 16-bit checkpoint's."""
    if values.dtype == torch.float32 and not values.is_meta:
        for dtype in (torch.bfloat16, torch.float16):
            if all(torch.equal(part.to(dtype), part) for part in values.split(_ROWS_AT_ONCE)):
                return values.to(dtype)
    return values


def _row_fields(weight: QuantizedWeight, rows: slice | Tensor) -> dict[str, Any]:
    return {name: t[rows] for name in ROW_NAMES if (t := held(weight, name)) is not None}


def _sliced(weight: QuantizedWeight, index: object) -> QuantizedWeight:
    parts = index if isinstance(index, tuple) else (index, slice(None))
    if len(parts) != 2 or not all(isinstance(part, slice) for part in parts):
        raise TypeError(f"QuantizedWeight: an index must be one slice or two, got {index!r}")
    rows, columns = (range(size)[part] for size, part in zip(weight.shape, parts, strict=True))
    if not rows or not columns or rows.step < 1 or columns.step != 1:
        raise ValueError(
            "QuantizedWeight: slices must run forwards and not be empty, and that of columns must "
            f"have no step, got {index!r} for the shape {list(weight.shape)}"
        )
    kept = slice(rows.start, rows.stop, min(rows.step, weight.shape[0]))  # A stride could overflow.
    fields = _row_fields(weight, kept)
    fields["codes"] = fields["codes"][:, columns.start : columns.stop]
    scheme, groups, fields["group_index"] = cut_groups(
        Scheme.parse(weight.scheme), weight.group_index, weight.shape[1], columns
    )
    for name in fields.keys() & {"scales", "zero_points"}:
        fields[name] = fields[name][:, groups]
    return with_scheme(weight, scheme, **fields)


def _static_value(
    scheme: str, name: str, value: Tensor | float | None, needed: bool, dtype: torch.dtype
) -> Tensor | None:
    if value is None:
        if needed:
            raise ValueError(
                f"quantize: {scheme} needs {name}, which is static and comes from calibration, "
                "got None"
            )
        return None
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"quantize: {name} must have one element, got {list(value.shape)}")
        value = host_tensor("quantize", name, value).item()
    if not dtype.is_floating_point:
        require_type("quantize", name, value, int)
        if abs(value) > torch.iinfo(dtype).max:
            raise ValueError(f"quantize: {name} must be one of x's codes, got {value}")
    elif not isinstance(value, int):
        require_type("quantize", name, value, float)
    return torch.tensor([value], dtype=dtype, device="cpu")


def same_bits(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)
    )


torch.serialization.add_safe_globals([QuantizedWeight])
