"""torchao's configs. Each rounds a weight as upstream does, and gives it a native scheme."""

from dataclasses import dataclass

import torch
from torch import Tensor

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import INTEGERS, Scheme
from needlefish.compat._affine import MappingType, choose_qparams_affine, quantize_affine
from needlefish.compat._checks import Checks
from needlefish.compat._quads import QUAD, two_largest_magnitudes
from needlefish.compat._rounding import E4M3, over
from needlefish.compat._row_quantizers import _float8_cutlass_quant

_LEAST_INT4_SCALE = 1e-6


class Config:
    """What `quantize_` and `sparsify_` ask of a config."""

    @property
    def _fast_accum(self) -> bool:
        return False

    def _takes(self, n: int, k: int) -> bool:
        """Whether upstream converts a layer of this shape."""
        return True

    def _quantize(self, weight: Tensor) -> QuantizedWeight:
        raise NotImplementedError


@dataclass(frozen=True)
class MarlinSparseLayout:
    """Makes `int4_weight_only` prune to 2:4 by magnitude, and round symmetrically."""


@dataclass(frozen=True)
class PerRow:
    """One scale for each row of the weight, and for each token."""


@dataclass(frozen=True)
class Float8MMConfig:
    """`use_fast_accum` is `needlefish.linear`'s `fast_accum`. The others change nothing."""

    emulate: bool = False
    use_fast_accum: bool = False
    pad_inner_dim: bool = False


@dataclass(frozen=True)
class Int4WeightOnly(Config):
    group_size: int
    layout: MarlinSparseLayout | None

    def _takes(self, n: int, k: int) -> bool:
        return k % self.group_size == 0

    def _quantize(self, weight: Tensor) -> QuantizedWeight:
        return (_dense_int4 if self.layout is None else _sparse_int4)(weight, self.group_size)


def int4_weight_only(
    group_size: int = 128, layout: MarlinSparseLayout | None = None
) -> Int4WeightOnly:
    """For `w4a16-g<size>-fzp`, or with the layout, `w4a16-g<size>-2of4`."""
    check = Checks("int4_weight_only")
    check.instance("group_size", group_size, int)
    if layout is not None:
        check.instance("layout", layout, MarlinSparseLayout)
    check.multiple("group_size", group_size, 1 if layout is None else QUAD)
    return Int4WeightOnly(group_size, layout)


@dataclass(frozen=True)
class Float8DynamicActivationFloat8WeightConfig(Config):
    """For `wfp8afp8`. Upstream's default granularity, per tensor, is refused."""

    activation_dtype: torch.dtype = E4M3
    weight_dtype: torch.dtype = E4M3
    granularity: PerRow | tuple[PerRow, PerRow] | list[PerRow] | None = None
    mm_config: Float8MMConfig | None = None

    def __post_init__(self) -> None:
        check = _check_fp8_types(self)
        is_per_row = self.granularity in (PerRow(), (PerRow(), PerRow()), [PerRow(), PerRow()])
        check.require(is_per_row, "granularity", "be PerRow()", self.granularity)
        if self.mm_config is not None:
            check.instance("mm_config", self.mm_config, Float8MMConfig)

    @property
    def _fast_accum(self) -> bool:
        return self.mm_config is not None and self.mm_config.use_fast_accum

    def _takes(self, n: int, k: int) -> bool:
        return n % 16 == 0 and k % 16 == 0

    def _quantize(self, weight: Tensor) -> QuantizedWeight:
        return _fp8_rows("wfp8afp8", weight)


@dataclass(frozen=True)
class SRELUFloat8SemiSparseDynamicActivationFloat8WeightConfig(Config):
    """For `wfp8afp8-a2of4-relu2`: the layer itself applies relu(x)², and prunes that to 2:4."""

    activation_dtype: torch.dtype = E4M3
    weight_dtype: torch.dtype = E4M3

    def __post_init__(self) -> None:
        _check_fp8_types(self)

    def _quantize(self, weight: Tensor) -> QuantizedWeight:
        return _fp8_rows("wfp8afp8-a2of4-relu2", weight)


def _check_fp8_types(config: Config) -> Checks:
    check = Checks(type(config).__name__)
    for name in ("activation_dtype", "weight_dtype"):
        check.one_of(name, getattr(config, name), (E4M3,))
    return check


def _fp8_rows(scheme: str, weight: Tensor) -> QuantizedWeight:
    rows = _float8_cutlass_quant(weight, E4M3).tensor_impl
    return QuantizedWeight(scheme, rows.float8_data.view(torch.uint8), rows.scale)


def _sparse_int4(weight: Tensor, group_size: int) -> QuantizedWeight:
    pruned, block = weight * two_largest_magnitudes(weight), (1, group_size)
    scales, zeros = choose_qparams_affine(
        pruned, MappingType.SYMMETRIC, block, torch.uint8, 0, 15, _LEAST_INT4_SCALE
    )
    codes = quantize_affine(pruned, block, scales, zeros, torch.uint8, 0, 15)
    scheme = Scheme(INTEGERS[4], group_size=group_size, sparsity="weights")
    return QuantizedWeight(str(scheme), codes, scales.reshape(len(weight), -1))


def _dense_int4(weight: Tensor, group_size: int) -> QuantizedWeight:
    """Upstream's weight is `(code - 8) * scale + middle`."""
    groups = weight.unflatten(1, (-1, group_size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = over(high - low, 15).clamp(min=_LEAST_INT4_SCALE)
    middles = low + 8 * scales
    codes = ((groups - (middles - 8 * scales)) / scales).round().clamp(0, 15)
    zero_points = 8 - middles.float() / scales.float()
    # The zero point of a nearly constant group is too large for float16.
    dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
    return QuantizedWeight(
        str(Scheme(INTEGERS[4], group_size=group_size, zero_points="float")),
        codes.to(torch.uint8).flatten(1),
        scales[..., 0].to(dtype),
        zero_points[..., 0].to(dtype),
    )
