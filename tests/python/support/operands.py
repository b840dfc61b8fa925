"""The schemes that tests cover, and random weights and inputs for them."""

import math
from dataclasses import replace

import torch

import needlefish as nf
from reference import (
    LARGEST_FOLDED_INT8,
    TOKEN_CODES,
    activation_element,
    activation_group_size,
    by_column,
    code_bits,
    code_values,
    column_groups,
    element,
    group_size,
    group_zero_points,
    is_integer,
    sharing_rows,
)

FP4_SCALE_TYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
# One scheme for each way of decoding. The hard cases run on these, and so share their GPU kernels.
DECODERS = ["w4a16-g128", "w4a16-g64-fzp", "w8a16-g128-zp", "wfp8a16-b128x128", "nvfp4", "mxfp4"]
# Every element, with every kind of scale and zero point.
SCHEMES = [
    f"w{bits}a16{scales}{zero_points}"
    for bits in ["2", "3", "4", "5", "6", "8", "fp8"]
    for scales in ["", "-t", "-g24", "-g32", "-b16x128"]
    for zero_points in (["", "-zp", "-fzp"] if bits.isdigit() else [""])
] + list(FP4_SCALE_TYPES)
# What GGUF, bitsandbytes and MLX files hold. Those with -k need K to be a multiple of 256.
FILE_SCHEMES = [
    "nf4",
    "wbfp4a16-g64",
    "wiq4a16-g32",
    "wiq4a16-g32-k8",
    "w3a16-g64-min",
    "w4a16-g32-min",
    "w5a16-g32-min",
    "w8a16-g128-min",
    "w2a16-g16-min-k4",
    "w3a16-g16-k8",
    "w4a16-g32-min-k8",
    "w5a16-g32-min-k8",
    "w6a16-g16-k8",
]
# With quantised activations: one for each decoder, each kind of x, and each way of scaling sums.
ROADS = [
    "w4a8",
    "w4a8-g128",
    "w4a4-g32-zp",
    "w8a8-azp",
    "w8a8-t-as",
    "w4a8-g32-azp",  # A GPU widens its x.
    "wfp8afp8",
    "wfp8afp8-b128x128-ag128",
    "w4afp8-g128",
]
EXACT_STATIC_UNIT = 0.5  # Of the integers in an exact x, under a static scale.


def random_signs(shape):
    return torch.randint(2, shape) * 2 - 1


def random_sizes(shape, exact, powers_of_two):
    if not exact:
        return 0.25 + torch.rand(shape)
    return 2 ** torch.randint(3, shape) if powers_of_two else torch.randint(1, 4, shape)


def random_codes(scheme, shape, exact):
    if element(scheme) != "fp8":
        return torch.randint(2 ** code_bits(scheme), shape, dtype=torch.uint8)
    values = code_values(scheme)
    usable = (values.abs() < 32) & (values % 0.125 == 0) if exact else values.isfinite()
    if exact and activation_element(scheme) == "fp8":  # Sums must fit those tensor cores' 14 bits.
        usable = (values.abs() <= 8) & (values % 1 == 0)
    codes = usable.nonzero()[:, 0].to(torch.uint8)
    return codes[torch.randint(len(codes), shape, dtype=torch.int32)]


def random_zero_points(scheme, shape, scale_type, exact):
    if "-fzp" not in scheme:
        return random_codes(scheme, shape, exact) if "-zp" in scheme else None
    count = 2 ** code_bits(scheme)
    if exact:  # Eight bits leave bfloat16 no room for halves.
        halves = torch.randint(2, shape) / 2 if count < 256 else 0
        return (torch.randint(count, shape) + halves).to(scale_type)
    return (count * (1.5 * torch.rand(shape) - 0.25)).to(scale_type)  # Some lie outside the codes.


def with_minimums_or_two_levels(scheme, k, scales, exact):
    """The scales and any minimums. Exact weights stay within 8 bits of their scales' unit."""
    shape, count = scales.shape, 2 ** code_bits(scheme)
    if "-k" not in scheme:
        steps = torch.randint(count, shape) if exact else count * (1.5 * torch.rand(shape) - 0.25)
        return scales, -steps * scales
    lowest, end = (0, 16) if "-k4" in scheme else (-128, 128)
    groups = shape[1] * 256 // k
    factors = (scales.sign() / (8 * count) if exact else scales / end).half().float()
    factors = factors[:, ::groups].repeat_interleave(groups, 1)
    # Adding zero turns -0 into the +0 that unpacking gives.
    scales = factors * (torch.randint(3, shape) if exact else torch.randint(lowest, end, shape)) + 0
    minimums = (-factors if exact else count / -2 * factors) * torch.randint(lowest, end, shape) + 0
    return scales, minimums if "-min" in scheme else None


def random_static(scheme, exact):
    """The input_scale and input_zero_point. They clip a few values, unless those are `exact`."""
    if "-as" not in scheme:
        return {}
    lowest, highest = TOKEN_CODES[activation_element(scheme)]
    scale = (2.5 + torch.rand(1)) / highest
    if exact:
        scale = torch.tensor([EXACT_STATIC_UNIT / (64 if highest == 448 else 1)])
    zero_point = torch.randint(lowest // 2, highest // 2, (1,), dtype=torch.int32)
    return {"input_scale": scale, "input_zero_point": zero_point if "-azp" in scheme else None}


def can_fold(q):
    """Whether some kernel might round its scaled weights to 8 bits."""
    activations = activation_element(q.scheme)
    ruled_out = ["-fzp", "-min", "-k", "-zp" if activations == "fp8" else "-azp"]
    return (
        activations != "16"
        and element(q.scheme) in ("2", "3", "4")
        and q.scales.shape[1] > 1
        and not any(option in q.scheme for option in ruled_out)
    )


def exact_when_folded(q, unit):
    """Replaces scales and codes, so that each weight is an 8-bit code times `unit`.

    One group of each channel has the largest such code for its scale, and steps of -1, 0 and 1.
    """
    n, k = q.shape
    top_code = 2 ** code_bits(q.scheme) - 1
    if activation_element(q.scheme) == "fp8":  # In sixteens, which leaves room for long sums.
        largest, sizes = 448 // 16, 2 ** torch.randint(2, q.scales.shape)
    else:
        largest = LARGEST_FOLDED_INT8
        sizes = torch.randint(1, largest // top_code + 1, q.scales.shape)
    rows, groups = torch.arange(n), column_groups(q)
    shared = rows // sharing_rows(q.scheme, n)
    columns = torch.randint(k, (n,))[shared]
    scales = (sizes * random_signs(sizes.shape))[shared]
    scales[rows, groups[columns]] = largest * scales[rows, groups[columns]].sign()

    zero_points = group_zero_points(q)[rows, groups[columns]].to(torch.int8)
    near = (zero_points[:, None] + torch.randint(-1, 2, (n, k), dtype=torch.int8)).clamp(
        0, top_code
    )
    near[rows, columns] = torch.where(zero_points == 0, 1, zero_points - 1)
    codes = torch.where(groups == groups[columns, None], near.view(torch.uint8), q.codes)
    return replace(q, codes=codes, scales=(scales * unit).to(q.scales.dtype))


def pruned_at_random(q, scheme):
    """Quads get each of the six patterns and the five that are underfull, and FP8 both its zeros.

    A channel's largest weight survives, since folding takes its unit from that.
    """
    n, k = q.shape
    patterns = torch.tensor([0, 1, 2, 4, 8, *[3, 5, 6, 9, 10, 12] * 3], dtype=torch.uint8)
    masks = patterns[torch.randint(len(patterns), (n, k // 4))]
    if can_fold(q):
        columns = q.dequantize().abs().argmax(1)
        masks[torch.arange(n), columns // 4] = (1 << columns % 4).to(torch.uint8)
    is_kept = (masks[..., None] & torch.tensor([1, 2, 4, 8], dtype=torch.uint8)).flatten(1) != 0
    zeros = group_zero_points(q).to(torch.uint8)[:, column_groups(q)]
    if not is_integer(scheme):
        zeros = 0x80 * torch.randint(2, (n, k), dtype=torch.uint8)
    return replace(q, scheme=scheme, codes=q.codes.where(is_kept, zeros))


def random_weight(
    scheme, n, k, scale_type, exact=False, group_index=None, groups=None, channel_scales=None
):
    """Weights of about 0.1. With `exact`, any 16-bit float holds each, and all share a coarse grid.

    FP4 and -k ignore `scale_type`. `channel_scales` is "none", "multiply" or "divide"; by default
    they divide in nvfp4, and are absent otherwise.
    """
    channel_scales = channel_scales or ("divide" if scheme == "nvfp4" else "none")
    scale_type = torch.float32 if "-k" in scheme else FP4_SCALE_TYPES.get(scheme, scale_type)
    shape = (n, groups or math.ceil(k / group_size(scheme, k)))
    shared = torch.arange(n) // sharing_rows(scheme, n)

    typical_code = 2 ** (code_bits(scheme) - 1) if is_integer(scheme) or not exact else 8
    typical_code = {"iq4": 128, "nf4": 1, "bfp4": 1}.get(element(scheme), typical_code)
    scales = random_sizes(shape, exact, element(scheme) in ("6", "8", "iq4") or scheme == "mxfp4")
    scales = scales / (8 * typical_code) * (1 if scheme == "mxfp4" else random_signs(shape))
    channels = None
    if channel_scales != "none":
        scales = scales * 2.0**12
        channels = random_signs((n,)) * random_sizes((n,), exact, powers_of_two=True)
        channels = channels * 2.0 ** (12 if channel_scales == "divide" else -12)
    zero_points = random_zero_points(scheme, shape, scale_type, exact)
    if "-min" in scheme or "-k" in scheme:
        scales, minimums = with_minimums_or_two_levels(scheme, k, scales, exact)
        zero_points = None if minimums is None else minimums.to(scale_type)
    q = nf.QuantizedWeight(
        scheme.replace("-2of4", "") if group_index is None else scheme,
        random_codes(scheme, (n, k), exact),
        scales[shared].to(scale_type),
        None if zero_points is None else zero_points[shared],
        group_index,
        channel_scales=channels,
        channel_scales_divide=channel_scales == "divide",
        **random_static(scheme, exact),
    )
    if exact and can_fold(q):
        q = exact_when_folded(q, 2.0**-10 * (1 if channels is None else 2.0**12))
    return pruned_at_random(q, scheme) if "-2of4" in scheme else q


def random_values(shape, dtype, device, exact=False):
    if exact:
        return torch.randint(-3, 4, shape, device=device).to(dtype)
    return torch.randn(shape, device=device).to(dtype)


def exact_tokens_for(scheme, m, k, largest):
    """Integers up to `largest`, among which a few extremes make each scale a power of two."""
    lowest, highest = TOKEN_CODES[activation_element(scheme)]
    highest = 7 if highest == 448 else highest  # FP8 holds the multiples of 64.
    x = torch.randint(-largest, largest + 1, (m, k)).float()
    rows, size = torch.arange(m), activation_group_size(scheme, k)
    for first in range(0, k, size):
        columns = first + torch.randint(min(size, k - first), (m,))
        if "-as" in scheme:
            x[rows, columns] = 256.0 * random_signs((m,))  # It is clipped.
        elif "-azp" in scheme:
            steps = highest - lowest
            below = torch.randint(largest, steps - largest + 1, (m,)).float() * (k > 1)
            x[rows, (columns + 1) % k] = -below
            x[rows, columns] = steps - below
        else:
            x[rows, columns] = highest * random_signs((m,)).float()
    return x


def random_x(scheme, m, k, dtype, device, exact=False, fast_accum=False):
    """If the scheme quantises it, neighbouring scales and zero points differ widely."""
    if activation_element(scheme) == "16":
        return random_values((m, k), dtype, device, exact)
    shape = (m, math.ceil(k / activation_group_size(scheme, k)))
    sizes = by_column(2.0 ** torch.randint(-2, 1, shape), scheme, k)
    if exact:
        x = exact_tokens_for(scheme, m, k, largest=1 if fast_accum else 3)
        x *= EXACT_STATIC_UNIT if "-as" in scheme else sizes
    else:
        x = (torch.randn(m, k) + torch.randn(m, 1) * ("-azp" in scheme)) * sizes
    return x.to(device, dtype)
