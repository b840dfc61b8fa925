"""Float64 answers, and how far from them each element may be. Uses none of the library's maths."""

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

ACTIVATIONS = {None: lambda v: v, "relu": F.relu, "silu": F.silu, "gelu": F.gelu}
FP4_GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32}
STEEPEST_SLOPE = 1.13  # GELU's, which is above SiLU's.


def unit_roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def group_size(scheme, k):
    if scheme in FP4_GROUP_SIZES:
        return FP4_GROUP_SIZES[scheme]
    match = re.search(r"-(?:g|b\d+x)(\d+)", scheme)
    return int(match[1]) if match else k


def sharing_rows(scheme, n):
    """How many rows share their scales."""
    match = re.search(r"-b(\d+)", scheme)
    return int(match[1]) if match else (n if "-t" in scheme else 1)


def element(scheme):
    """One of "2", "3", "4", "8", "fp8" and "fp4"."""
    return "fp4" if scheme in FP4_GROUP_SIZES else re.match(r"w(\w+)a16", scheme)[1]


def is_integer(scheme):
    return element(scheme).isdigit()


def code_bits(scheme):
    return int(element(scheme)[-1])


def code_values(scheme):
    """What each code stands for, before any zero point. FP8 has two NaNs."""
    codes = torch.arange(2 ** code_bits(scheme), dtype=torch.uint8)
    if element(scheme) == "fp4":
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        return torch.cat((magnitudes, -magnitudes))
    return (codes if is_integer(scheme) else codes.view(torch.float8_e4m3fn)).double()


def column_groups(q):
    if q.group_index is not None:
        return q.group_index.long()
    return torch.arange(q.shape[1]) // group_size(q.scheme, q.shape[1])


def group_scales(q):
    """[N, G], with the channel scales."""
    scales = q.scales.double()
    if q.channel_scales is None:
        return scales
    if q.channel_scales_divide:
        return (q.scales.float() / q.channel_scales[:, None]).double()
    return scales * q.channel_scales[:, None]


def group_zero_points(q):
    if q.zero_points is not None:
        return q.zero_points.double()
    middle = 2 ** (code_bits(q.scheme) - 1) if is_integer(q.scheme) else 0
    return torch.full(q.scales.shape, middle, dtype=torch.float64)


def exact_weight(q, device="cpu"):
    groups = column_groups(q).to(device)
    values = code_values(q.scheme).to(device)[q.codes.to(device).int()]
    values -= group_zero_points(q).to(device)[:, groups]
    return values.mul_(group_scales(q).to(device)[:, groups])


def weight_roundoff(device, dtype, q):
    """The relative error of a decoded weight."""
    single = unit_roundoff(torch.float32)
    # A channel scale is applied in a step of its own, and W defines a quotient as rounded.
    roundoff = 0 if q.channel_scales is None else 2 * single
    if torch.device(device).type == "cpu":  # A difference from a float zero point rounds too.
        return roundoff + (2 if "-fzp" in q.scheme else 1) * single
    # A GPU rounds it to x's type, from a scale that is held to 15 bits if it has another type.
    return roundoff + unit_roundoff(dtype) + (0 if q.scales.dtype == dtype else 2.0**-15)


def weight_error(device, dtype, q):
    """[N, G]: the error of a decoded weight that is not in proportion to the weight."""
    scales = group_scales(q).abs()
    error = torch.zeros_like(scales)
    if torch.device(device).type == "cpu":
        return error
    # How far below its row's largest scale a weight underflows float16.
    floor = {"fp4": 2.0**-24, "fp8": 2.0**-28}.get(element(q.scheme), 2.0**-29)
    if "-fzp" in q.scheme:
        # The nearest code is subtracted exactly. What is left is rounded to x's type, and again if
        # it is added to the low part of a scale of another type.
        zero_points, largest = group_zero_points(q), 2 ** code_bits(q.scheme) - 1
        rest = (zero_points - zero_points.round().clamp(0, largest)).abs()
        roundoff = weight_roundoff(device, dtype, q)
        roundings = 1 if q.scales.dtype == dtype else 2
        error += ((1 + roundoff) ** roundings - 1) * (1 + roundoff) * rest * scales
        floor, scales = 2.0**-28, scales * (1 + rest / largest)
    return error + floor * scales.amax(1, keepdim=True) if dtype == torch.float16 else error


@dataclass
class Expected:
    value: torch.Tensor
    bound: torch.Tensor | float

    def check(self, y, label=""):
        assert y.shape == self.value.shape, label
        wrong = ~((y.double() - self.value).abs() <= self.bound)  # A NaN is wrong too.
        if wrong.any():
            where = wrong.nonzero()
            first = tuple(where[0].tolist())
            bound = torch.as_tensor(self.bound).expand(y.shape)[first].item()
            raise AssertionError(
                f"{label}: {len(where)} of {y.numel()} wrong, between {where.amin(0).tolist()} and "
                f"{where.amax(0).tolist()}; at {first} got {y[first].item()}, "
                f"expected {self.value[first].item()} ± {bound:.3g}"
            )


def expect(x, q, bias=None, activation=None, exact=False):
    """What linear must return. With `exact`, the caller promises that nothing rounds but y."""
    # Small problems stay off cuBLAS, which is slow to load under a sanitizer.
    device = "cpu" if x.numel() * q.shape[0] < 2**25 else x.device
    x64 = x.detach().to(device).double()
    bias64 = 0.0 if bias is None else bias.detach().to(device).double()
    w64 = exact_weight(q, device)
    sums = x64 @ w64.T + bias64
    value = ACTIVATIONS[activation](sums)
    if exact and activation in (None, "relu"):
        return Expected(value.to(x.dtype).double().to(x.device), 0.0)

    error = torch.zeros_like(sums)
    if not exact:
        magnitude = x64.abs() @ w64.abs().T
        error += weight_roundoff(x.device, x.dtype, q) * magnitude
        groups = column_groups(q).to(device)
        group_sums = x64.new_zeros(*x.shape[:-1], q.scales.shape[1]).index_add_(
            -1, groups, x64.abs()
        )
        error += group_sums @ weight_error(x.device, x.dtype, q).to(device).T
        # K sums and the epilogue's two steps, in float32. Tensor cores truncate.
        step = (2 if x.is_cuda else 1) * unit_roundoff(torch.float32)
        error += (q.shape[1] + 2) * step * (magnitude + error + abs(bias64))
    if activation in ("silu", "gelu"):  # Their factor, from 0 to 1, is good to 4 units of float32.
        error = STEEPEST_SLOPE * error + 2.0**-21 * (sums.abs() + error)
    info = torch.finfo(x.dtype)
    error += unit_roundoff(x.dtype) * (value.abs() + error + info.smallest_normal)
    return Expected(value.to(x.device), error.to(x.device))
