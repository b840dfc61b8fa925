"""Float64 answers, and how far from them each element may be. Uses none of the library's maths."""

import math
import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import needlefish as nf

ACTIVATIONS = {
    None: lambda v: v,
    "relu": F.relu,
    "relu2": lambda v: F.relu(v) ** 2,
    "silu": F.silu,
    "gelu": F.gelu,
}
# A gated activation gives gate * factor(gate) * up.
GATE_FACTORS = {
    "swiglu": torch.sigmoid,
    "geglu": lambda g: torch.special.erfc(-g / 2**0.5) / 2,
    "geglu_tanh": lambda g: ((8 / math.pi) ** 0.5 * (g + 0.044715 * g**3)).sigmoid(),
    "swiglu_clamped": lambda g: (1.702 * g).sigmoid(),
    "swiglu_limit10": torch.sigmoid,
}
SPELT_OUT = {"nvfp4": "wfp4a16-g16", "mxfp4": "wfp4a16-g32", "nf4": "wnf4a16-g64"}
STEEPEST_SLOPE = 1.13  # GELU's, which is above SiLU's.
SINGLE = 2.0**-24  # The unit roundoff of float32.

TOKEN_CODES = {"4": (-8, 7), "8": (-128, 127), "fp8": (-448, 448)}  # The lowest and the highest.
LEAST_TOKEN_SCALE = 2.0**-126
LARGEST_FOLDED_INT8 = 127  # What folding makes of a channel's largest weight.
# FP8 tensor cores may lose this much of the sum of magnitudes, for each run of so many inputs.
# It is the limit that the library promises, and not the worst case of their 14 bits.
FP8_SUM_ERROR, FP8_SUM_INPUTS = 2.0**-9, 256


def unit_roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def group_size(scheme, k):
    match = re.search(r"-(?:g|b\d+x)(\d+)", SPELT_OUT.get(scheme, scheme))
    return int(match[1]) if match else k


def sharing_rows(scheme, n):
    """How many rows share their scales."""
    match = re.search(r"-b(\d+)", scheme)
    return int(match[1]) if match else (n if "-t" in scheme else 1)


def element(scheme):
    """The bits of an integer, such as "4", or "fp8", "fp4", "nf4", "iq4" or "bfp4"."""
    return re.match(r"w(\D*\d)a", SPELT_OUT.get(scheme, scheme))[1]


def activation_element(scheme):
    """One of "16", "4", "8" and "fp8"."""
    return re.match(r"w\D*\da(fp8|\d+)", SPELT_OUT.get(scheme, scheme))[1]


def activation_group_size(scheme, k):
    return 128 if "-ag128" in scheme else k


def is_integer(scheme):
    return element(scheme).isdigit()


def code_bits(scheme):
    return int(element(scheme)[-1])


def with_signs(magnitudes):
    return torch.cat((magnitudes, -magnitudes))


def normal_float():
    """QLoRA's definition, in the float32 that it was worked out in."""
    sides = [torch.linspace(0.9677083, 0.5, count + 1)[:-1] for count in (7, 8)]
    below, above = (torch.special.ndtri(side.double()).float() for side in sides)
    return torch.cat((-below, torch.zeros(1), above.flip(0))) / above[0]


TABLES = {
    "fp4": with_signs(torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])),
    "nf4": normal_float(),
    "iq4": torch.tensor([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
    "bfp4": with_signs(torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12),
}
FINE_TABLES = ("nf4", "bfp4")  # No 16-bit float holds their values.


def code_values(scheme):
    """What each code stands for, before any zero point. FP8 has two NaNs."""
    if element(scheme) in TABLES:
        return TABLES[element(scheme)].double()
    codes = torch.arange(2 ** code_bits(scheme), dtype=torch.uint8)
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
    if "-min" in q.scheme:
        return torch.zeros(q.scales.shape, dtype=torch.float64)
    if q.zero_points is not None:
        return q.zero_points.double()
    middle = 2 ** (code_bits(q.scheme) - 1) if is_integer(q.scheme) else 0
    return torch.full(q.scales.shape, middle, dtype=torch.float64)


def exact_weight(q, device="cpu"):
    groups = column_groups(q).to(device)
    values = code_values(q.scheme).to(device)[q.codes.to(device).int()]
    values -= group_zero_points(q).to(device)[:, groups]
    values *= group_scales(q).to(device)[:, groups]
    return values.add_(q.zero_points.to(device)[:, groups]) if "-min" in q.scheme else values


def term_magnitudes(w64, q, device):
    """What rounding errors are in proportion to. A minimum makes a weight the sum of two terms.

    One is the weight of a fixed code: the lowest on a CPU, and the middle one on a GPU.
    """
    if "-min" not in q.scheme:
        return w64.abs()
    code = 0 if torch.device(device).type == "cpu" else 2 ** (code_bits(q.scheme) - 1)
    fixed = (code * group_scales(q) + q.zero_points)[:, column_groups(q)].to(w64.device)
    return (w64 - fixed).abs() + fixed.abs()


def weight_roundoff(device, dtype, q):
    """The relative error of a decoded weight."""
    # A channel scale is applied in a step of its own, and W defines a quotient as rounded.
    roundoff = 0 if q.channel_scales is None else 2 * SINGLE
    if torch.device(device).type == "cpu":  # A float zero point or a minimum rounds too.
        return roundoff + (2 if "-fzp" in q.scheme or "-min" in q.scheme else 1) * SINGLE
    # These round a scale of another type, and any value that needs it, before the product.
    if "-k" in q.scheme or element(q.scheme) in ("iq4", *FINE_TABLES):
        roundings = 1 + (q.scales.dtype != dtype) + (element(q.scheme) in FINE_TABLES)
        return roundoff + (1 + unit_roundoff(dtype) + SINGLE) ** roundings - 1
    # The middle code's weight rounds alone, again with the low part of a scale, and in the sum.
    if "-min" in q.scheme:
        roundings = 2 if q.scales.dtype == dtype else 3
        return (1 + unit_roundoff(dtype) + SINGLE) ** roundings - 1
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
    if "-min" in q.scheme:
        scales = scales.maximum(q.zero_points.abs())
    if "-min" in q.scheme or "-k" in q.scheme:  # Two or three values may each underflow.
        floor = 2.0**-27
    return error + floor * scales.amax(1, keepdim=True) if dtype == torch.float16 else error


def token_groups(x, scheme):
    """[..., G, size]: the values that share each scale, with zeros after a short last group."""
    k = x.shape[-1]
    size = activation_group_size(scheme, k)
    return F.pad(x, (0, -k % size)).unflatten(-1, (math.ceil(k / size), size))


def by_column(by_group, scheme, k):
    return by_group.repeat_interleave(activation_group_size(scheme, k), -1)[..., :k]


def kept(keys):
    """Which two of each quad a sorting network leaves last. It exchanges keys that are equal."""
    quads = keys.unflatten(-1, (keys.shape[-1] // 4, 4))
    slots = [torch.full_like(quads[..., :1], i, dtype=torch.int64) for i in range(4)]
    for a, b in [(0, 1), (2, 3), (0, 2), (1, 3), (1, 2)]:
        stay = quads.gather(-1, slots[a]) < quads.gather(-1, slots[b])
        slots[a], slots[b] = slots[a].where(stay, slots[b]), slots[b].where(stay, slots[a])
    mask = torch.zeros_like(quads, dtype=torch.bool).scatter(-1, torch.cat(slots[2:], -1), True)
    return mask.flatten(-2)


def layer_input(x, scheme):
    """What is quantised: x after any squared ReLU and pruning. Both must be finite."""
    squares = "-relu2" in scheme
    if "-a2of4" in scheme:
        x = x.where(kept(x if squares else x.abs()), 0)
    return x.relu().square() if squares else x


def quantize_tokens(x, q):
    """What quantize_activations must return, bit for bit. A NaN may be any NaN."""
    lowest, highest = TOKEN_CODES[activation_element(q.scheme)]
    values = token_groups(layer_input(x.detach().cpu(), q.scheme).float(), q.scheme)
    finite = values.isfinite().all(-1, keepdim=True)
    values = values.where(finite, 0)
    low, high = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).relu()

    def divide(a, b):  # PyTorch may multiply by an inverse in place of dividing float32.
        return (torch.as_tensor(a).double() / torch.as_tensor(b).double()).float()

    zero_points = torch.zeros_like(low)
    if q.input_scale is not None:
        scales = q.input_scale.expand_as(low)
        zero_points += 0 if q.input_zero_point is None else q.input_zero_point
    elif "-azp" in q.scheme:
        scales = divide(high / 2 - low / 2, (highest - lowest) / 2).clamp(min=LEAST_TOKEN_SCALE)
        zero_points = (lowest + divide(-low, scales).round()).clamp(max=highest)
    else:
        scales = divide(torch.maximum(-low, high), highest).clamp(min=LEAST_TOKEN_SCALE)
    zero_points = zero_points.where(finite, 0)

    codes = values * divide(1, scales)
    if activation_element(q.scheme) == "fp8":
        codes = codes.clamp(lowest, highest).to(torch.float8_e4m3fn)
    else:
        codes = (codes.round() + zero_points).clamp(lowest, highest).to(torch.int8)
    return nf.QuantizedActivations(
        codes.flatten(-2)[..., : x.shape[-1]].contiguous().to(x.device),
        scales.where(finite, math.nan)[..., 0].to(x.device),
        zero_points[..., 0].int().to(x.device) if "-azp" in q.scheme else None,
        x.dtype,
    )


def check_tokens(found, expected, label=""):
    assert found.dtype == expected.dtype, label
    for name in ("scales", "zero_points", "codes"):
        a, b = getattr(found, name), getattr(expected, name)
        if name == "codes":
            assert a.dtype == b.dtype, label
            a, b = a.view(torch.int8), b.view(torch.int8)
        torch.testing.assert_close(
            a, b, rtol=0, atol=0, equal_nan=True, msg=lambda text, n=name: f"{label}: {n}: {text}"
        )


def exact_tokens(x, scheme, device):
    """The values that quantised activations stand for."""
    values = x.codes.to(device).float().double()
    if x.zero_points is not None:
        values -= x.zero_points.to(device)
    return values * by_column(x.scales.to(device).double(), scheme, values.shape[-1])


def token_rounding(x64, q):
    """The most that quantising moves each element: half a step, or what a static range clips."""
    lowest, highest = TOKEN_CODES[activation_element(q.scheme)]
    values = token_groups(x64, q.scheme)
    low, high = values.amin(-1).clamp(max=0), values.amax(-1).relu()
    clipped = torch.zeros_like(x64)
    if q.input_scale is not None:
        scale = q.input_scale.item()
        zero_point = 0 if q.input_zero_point is None else q.input_zero_point.item()
        step = torch.full_like(low, scale)
        held = x64.clamp((lowest - zero_point) * scale, (highest - zero_point) * scale)
        clipped = (x64 - held).abs()
    elif "-azp" in q.scheme:
        step = (high - low) / (highest - lowest)
    else:
        step = torch.maximum(-low, high) / highest
    step = by_column(step.clamp(min=LEAST_TOKEN_SCALE), q.scheme, x64.shape[-1])
    is_fp8 = activation_element(q.scheme) == "fp8"
    half_step = torch.maximum(2.0**-4 * x64.abs(), 2.0**-10 * step) if is_fp8 else step / 2
    # The scale, its inverse and the product with that each round.
    return torch.maximum(half_step, clipped) + 4 * SINGLE * (x64.abs() + (highest - lowest) * step)


def slot_size(q):
    """How many columns packing puts in a slot. It follows from the groups, so one row shows it."""
    rows = ("codes", "scales", "zero_points", "channel_scales")
    first = {name: getattr(q, name)[:1] for name in rows if getattr(q, name) is not None}
    return int(re.search(r":\d+x(\d+):", nf.pack(replace(q, **first))._layout)[1])


def road(q, device):
    """What multiplies quantised activations: "int8", "fp8" or "floats"."""
    scheme, has_groups = q.scheme, q.scales.shape[1] > 1
    is_fp8 = activation_element(scheme) == "fp8"
    are_integers = is_integer(scheme) and not is_fp8 and "-fzp" not in scheme
    if "-min" in scheme or "-k" in scheme:
        return "floats"  # A CPU sums integers, but its bound is then that of the two terms.
    if torch.device(device).type == "cpu":
        return "int8" if are_integers else "floats"
    is_symmetric = "-zp" not in scheme and "-fzp" not in scheme
    fills_records = slot_size(q) == 128
    if is_fp8:
        fits = element(scheme) in ("2", "3", "4", "fp8")
        return "fp8" if fits and is_symmetric and fills_records else "floats"
    is_too_fine = "-2of4" in scheme and slot_size(q) < 32
    if not are_integers or is_too_fine or (has_groups and "-azp" in scheme):
        return "floats"
    fits = code_bits(scheme) <= 4 or (fills_records and (is_symmetric or code_bits(scheme) < 8))
    return "int8" if fits else "floats"


def float_sums_error(x64, w64, q, device, dtype):
    """Of products with weights that are decoded as for an x of `dtype`, and summed in float32."""
    magnitude = x64.abs() @ term_magnitudes(w64, q, device).T
    error = weight_roundoff(device, dtype, q) * magnitude
    groups = column_groups(q).to(x64.device)
    group_sums = x64.new_zeros(*x64.shape[:-1], q.scales.shape[1]).index_add_(-1, groups, x64.abs())
    error += group_sums @ weight_error(device, dtype, q).to(x64.device).T
    # K sums, and the scales of the channel and of any token. Tensor cores truncate.
    steps = q.shape[1] + (1 if activation_element(q.scheme) == "16" else 3)
    return error + steps * (1 if device.type == "cpu" else 2) * SINGLE * (magnitude + error)


def folding_error(w64, q, fast_accum):
    """The most that folding into int8 moves each weight."""
    # Half a code, and a scale in sixteenths times a code of up to 8, or 15.
    codes = 1 if "-zp" in q.scheme else 0.75
    error = (codes / LARGEST_FOLDED_INT8 * w64.abs().amax(1, keepdim=True)).expand_as(w64)
    steps = group_scales(q).abs()[:, column_groups(q)].to(w64.device)
    return error if fast_accum else error.minimum(steps / 4)


def byte_sums_error(x64, w64, q, fast_accum, folds):
    """Of products of 8-bit codes."""
    k, groups = q.shape[1], q.scales.shape[1]
    is_fp8 = activation_element(q.scheme) == "fp8"
    scalings = 6  # A conversion, and the scales of the group, the channel and the token.
    # A CPU sums these in two parts, since 32 bits might not hold the whole.
    is_cut = k > 32768 and element(q.scheme) == "8" and "-zp" in q.scheme and "-azp" in q.scheme
    if groups == 1 and not is_fp8 and not is_cut:
        return scalings * SINGLE * (x64 @ w64.T).abs()

    magnitude = x64.abs() @ w64.abs().T
    error = torch.zeros_like(magnitude)
    if folds:
        if is_fp8:  # Half a step of E4M3, normal or subnormal.
            reach = x64.abs().sum(-1, keepdim=True) * w64.abs().amax(1)
            error += 2.0**-4 * magnitude + 2.0**-10 / 448 * reach
        else:
            error += x64.abs() @ folding_error(w64, q, fast_accum).T
    if is_fp8:
        keeps_whole_sum = fast_accum and (folds or (groups == 1 and "-ag128" not in q.scheme))
        runs = math.ceil(k / FP8_SUM_INPUTS) if keeps_whole_sum else 1
        error += runs * FP8_SUM_ERROR * (magnitude + error)
    slots = k // 16 + groups  # At most.
    return error + (slots + scalings) * SINGLE * (magnitude + error)


@dataclass
class Expected:
    value: torch.Tensor
    bound: torch.Tensor | float

    def __getitem__(self, index):
        is_tensor = isinstance(self.bound, torch.Tensor)
        return Expected(self.value[index], self.bound[index] if is_tensor else self.bound)

    def to(self, device):
        is_tensor = isinstance(self.bound, torch.Tensor)
        return Expected(self.value.to(device), self.bound.to(device) if is_tensor else self.bound)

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


def gate_and_up(activation, sums):
    gate, up = sums[..., ::2], sums[..., 1::2]
    if activation == "swiglu_limit10":
        return gate.clamp(max=10), up.clamp(-10, 10)
    return (gate.clamp(max=7), up.clamp(-7, 7) + 1) if "clamped" in activation else (gate, up)


def activated(activation, sums):
    if activation not in GATE_FACTORS:
        return ACTIVATIONS[activation](sums)
    gate, up = gate_and_up(activation, sums)
    return gate * GATE_FACTORS[activation](gate) * up


def activated_error(activation, sums, error):
    def smooth(inputs, error):  # Their factor, from 0 to 1, is good to 4 units of float32.
        return STEEPEST_SLOPE * error + 2.0**-21 * (inputs.abs() + error)

    if activation == "relu2":
        largest = F.relu(sums + error)
        return 2 * largest * error + SINGLE * largest**2
    if activation not in GATE_FACTORS:
        return smooth(sums, error) if activation in ("silu", "gelu") else error
    gate, up = gate_and_up(activation, sums)
    gate_error, up_error = smooth(gate, error[..., ::2]), error[..., 1::2]
    largest_gate = (gate * GATE_FACTORS[activation](gate)).abs() + gate_error
    # The product rounds, and so may up + 1.
    up_error = up_error + 2 * SINGLE * (up.abs() + up_error)
    return gate_error * up.abs() + largest_gate * up_error


def rounded(value, error, dtype):
    """What is within `error` of `value`, and is then rounded to `dtype`."""
    least = torch.finfo(dtype).smallest_normal
    return Expected(value, error + unit_roundoff(dtype) * (value.abs() + error + least))


def device_for_product(x, n):
    """Small problems stay off cuBLAS, which is slow to load under a sanitizer."""
    return "cpu" if x.numel() * n < 2**25 else x.device


def expect(
    x,
    q,
    bias=None,
    activation=None,
    exact=False,
    *,
    fast_accum=False,
    folds=False,
    floats=False,
    residual=None,
):
    """What linear must return. With `exact`, the caller promises that nothing rounds but y.

    Where the scheme quantises x, the product is of its codes and scales. With `floats` it is of x
    itself, and the bound allows for the quantiser's step. `folds` says whether the kernel does.
    """
    is_quantized = activation_element(q.scheme) != "16"
    is_given = isinstance(x, nf.QuantizedActivations)
    tokens = quantize_tokens(x, q) if is_quantized and not is_given else x
    like = tokens.codes if is_quantized else x
    device = device_for_product(like, q.shape[0])
    x64 = exact_tokens(tokens, q.scheme, device) if is_quantized else x.detach().to(device).double()
    bias64 = 0.0 if bias is None else bias.detach().to(device).double()
    w64 = exact_weight(q, device)
    products = x64 @ w64.T

    if exact:  # But for the unit of folded weights, which is a quotient.
        error = (4 * SINGLE if folds else 0) * products.abs()
    elif not is_quantized:
        error = float_sums_error(x64, w64, q, like.device, x.dtype)
    elif road(q, like.device) == "floats":
        error = float_sums_error(x64, w64, q, like.device, torch.float16)
    else:
        error = byte_sums_error(x64, w64, q, fast_accum, folds)
    if folds or not exact:
        error += SINGLE * ((products + bias64).abs() + error)
    if floats:
        x64 = layer_input(x.detach(), q.scheme).to(device).double()
        products = x64 @ w64.T
        error += token_rounding(x64, q) @ w64.abs().T

    sums = products + bias64
    if residual is not None:
        total = activated(activation, sums) + residual.detach().to(device).double()
        error = activated_error(activation, sums, error)
        return rounded(total, error + SINGLE * (total.abs() + error), x.dtype).to(like.device)
    if exact and not floats and activation in (None, "relu"):
        # The two ends round alike, unless folding left the sum next to a tie.
        low, high = (
            ACTIVATIONS[activation](sums + e).to(x.dtype).double() for e in (-error, error)
        )
        bound = ((high - low) / 2).to(like.device) if folds else 0.0
        return Expected(((low + high) / 2).to(like.device), bound)
    error = activated_error(activation, sums, error)
    return rounded(activated(activation, sums), error, x.dtype).to(like.device)
