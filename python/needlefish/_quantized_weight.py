"""The plain form of a quantised weight, where quantisers, files and devices meet."""

from dataclasses import dataclass, replace

import torch

from needlefish._checks import host_tensor, require_type
from needlefish._library import ops

Operands = tuple[str, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """`W[n,k] = (codes[n,k] - zero_points[n,G(k)]) * scales[n,G(k)]`, in host memory.

    Attributes:
        scheme: Such as "w4a16-g128".
        codes: uint8 [N, K], one code a byte.
        scales: float32, float16 or bfloat16 [N, G].
        zero_points: uint8 [N, G], for a "-zp" scheme. None means the middle code.
        group_index: int32 [K], the group G(k) of each column. None means k // group size.
    """

    scheme: str
    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None = None
    group_index: torch.Tensor | None = None

    def __post_init__(self) -> None:
        _, default_zero_point = describe_scheme("QuantizedWeight", self.scheme)
        for name in ("codes", "scales", "zero_points", "group_index"):
            tensor = getattr(self, name)
            if tensor is not None or name in ("codes", "scales"):
                tensor = host_tensor("QuantizedWeight", name, tensor).contiguous()
                object.__setattr__(self, name, tensor)
        if self.zero_points is None and default_zero_point is not None:
            filled = torch.full_like(self.scales, default_zero_point, dtype=torch.uint8)
            object.__setattr__(self, "zero_points", filled)
        ops._validate(*self._operands())

    @property
    def shape(self) -> torch.Size:
        """[N, K]."""
        return self.codes.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns W as [N, K] in host memory, each exact product rounded once to `dtype`."""
        require_type("dequantize", "dtype", dtype, torch.dtype)
        if dtype == torch.float64:  # The library has no such type, and needs none to be exact.
            steps = replace(self, scales=torch.ones_like(self.scales)).dequantize()
            return steps.double().mul_(self.scales[:, self._column_groups()])
        weight: torch.Tensor = ops._dequantize(*self._operands(), dtype)
        return weight

    def __eq__(self, other: object) -> bool:
        """Whether the schemes are the same, and the tensors too, bit for bit."""
        if not isinstance(other, QuantizedWeight):
            return NotImplemented
        pairs = zip(self._operands()[1:], other._operands()[1:], strict=True)
        return self.scheme == other.scheme and all(_same_bits(a, b) for a, b in pairs)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.scheme!r}, shape={tuple(self.shape)})"

    def _column_groups(self) -> torch.Tensor:
        if self.group_index is not None:
            return self.group_index
        group_size, _ = describe_scheme("QuantizedWeight", self.scheme)
        return torch.arange(self.shape[1], device="cpu") // (group_size or self.shape[1])

    def _operands(self) -> Operands:
        return self.scheme, self.codes, self.scales, self.zero_points, self.group_index


def quantize(weight: torch.Tensor, scheme: str) -> QuantizedWeight:
    """Rounds a float [N, K] weight, on any device, to the nearest codes of `scheme`."""
    describe_scheme("quantize", scheme)  # Refuses a bad one before the weight is copied.
    return QuantizedWeight(*ops._quantize(host_tensor("quantize", "weight", weight), scheme))


def describe_scheme(operation: str, scheme: str) -> tuple[int, int | None]:
    """Returns the group size or 0, and the default zero point if the scheme stores zero points."""
    require_type(operation, "scheme", scheme, str)
    group_size, default_zero_point = ops._describe_scheme(scheme.encode(errors="replace"))
    return group_size, default_zero_point


def _same_bits(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)
    )


torch.serialization.add_safe_globals([QuantizedWeight])
