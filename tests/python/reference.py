"""Float64 answers, and how far from them each element may be. Uses none of the library's maths."""

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

ACTIVATIONS = {None: lambda v: v, "relu": F.relu, "silu": F.silu, "gelu": F.gelu}
STEEPEST_SLOPE = 1.13  # GELU's, which is above SiLU's.


def unit_roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def group_size(scheme, k):
    match = re.search(r"-g(\d+)", scheme)
    return int(match[1]) if match else k


def column_groups(q):
    if q.group_index is not None:
        return q.group_index.long()
    return torch.arange(q.shape[1]) // group_size(q.scheme, q.shape[1])


def exact_weight(q, device="cpu"):
    groups = column_groups(q).to(device)
    zero_points = 8 if q.zero_points is None else q.zero_points.to(device)[:, groups].double()
    return (q.codes.to(device).double() - zero_points) * q.scales.to(device).double()[:, groups]


def weight_roundoff(device, dtype, scale_type):
    """The relative error of a decoded weight."""
    if torch.device(device).type == "cpu":
        return unit_roundoff(torch.float32)
    # A GPU rounds it to x's type, from a scale that is held to 15 bits if it has another type.
    return unit_roundoff(dtype) + (0 if scale_type == dtype else 2.0**-15)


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
        error += weight_roundoff(x.device, x.dtype, q.scales.dtype) * magnitude
        if (
            x.is_cuda and x.dtype == torch.float16
        ):  # Far below its row's scale, a weight underflows.
            largest_scales = q.scales.to(device).double().abs().amax(1)
            error += 2.0**-29 * x64.abs().sum(-1, keepdim=True) * largest_scales
        # K sums and the epilogue's two steps, in float32. Tensor cores truncate.
        step = (2 if x.is_cuda else 1) * unit_roundoff(torch.float32)
        error += (q.shape[1] + 2) * step * (magnitude + error + abs(bias64))
    if activation in ("silu", "gelu"):  # Their factor, from 0 to 1, is good to 4 units of float32.
        error = STEEPEST_SLOPE * error + 2.0**-21 * (sums.abs() + error)
    info = torch.finfo(x.dtype)
    error += unit_roundoff(x.dtype) * (value.abs() + error + info.smallest_normal)
    return Expected(value.to(x.device), error.to(x.device))
