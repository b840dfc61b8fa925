"""Random calls of the raw GEMMs, each with its answer.

Every maker takes (device, m, n, k, exact), and rounds N and K up to what its layout holds.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from unittest import mock

import torch

from needlefish.compat import marlin
from needlefish.compat import torchao as ao
from operands import random_signs, random_sizes, random_values, random_weight, random_x
from problems import GUARD_VALUE, among_nans, between_bands, ops, run_guarded
from reference import (
    FP8_SUM_ERROR,
    SINGLE,
    Expected,
    code_bits,
    code_values,
    column_groups,
    device_for_product,
    element,
    exact_tokens,
    exact_weight,
    group_size,
    group_zero_points,
    quantize_tokens,
    rounded,
)

E4M3 = torch.float8_e4m3fn
NONE = marlin.marlin_make_empty_g_idx("cpu")
DENSE, SPARSE, FP8, QQQ, S8S4, S4S4, SM90 = GEMMS = (
    "gptq_marlin_gemm",
    "gptq_marlin_24_gemm",
    "fp8_marlin_gemm",
    "marlin_qqq_gemm",
    "rowwise_scaled_linear_cutlass_s8s4",
    "rowwise_scaled_linear_cutlass_s4s4",
    "sparse24_fp8_sm90_cutlass_gemm",
)


def function(name):
    return getattr(marlin, name, None) or getattr(ao, name)


def tensors_of(call):
    return {name: value for name, value in call.items() if isinstance(value, torch.Tensor)}


def on_device(call, device):
    return call | {name: tensor.to(device) for name, tensor in tensors_of(call).items()}


def in_tiles(q, bits):
    return marlin.marlin_weights(q, *q.shape, bits, marlin.get_weight_perm(bits))


def marlin_zeros(z, bits):
    """From integers [G, N]."""
    transposed = z.reshape(len(z), -1, 8, 8).transpose(2, 3).reshape(z.shape)
    return marlin.awq_pack(transposed, bits, *z.shape)


def marlin_values(steps, scales, a, groups):
    """What multiplies `a`, from each weight's q - z and scale. A GPU rounds as upstream does."""
    steps, scales = steps.double(), scales.double()
    if not a.is_cuda:
        return steps * scales
    values = steps.to(a.dtype).double() * scales
    return values.to(a.dtype).double() if groups > 1 else values


def expect_product(a, w, dtype, exact=False, is_fp8=False):
    """Of a times [K, N]. The only errors are those of the sums and their scales, and y's own."""
    device = device_for_product(a, w.shape[1])
    a64, w64 = a.to(device).double(), w.to(device).double()
    if exact:
        return Expected((a64 @ w64).to(dtype).double(), 0.0).to(a.device)
    share = (len(w) + 4) * SINGLE
    if a.is_cuda:  # Tensor cores truncate.
        share = share + FP8_SUM_ERROR if is_fp8 else 2 * share
    return rounded(a64 @ w64, share * (a64.abs() @ w64.abs()), dtype).to(a.device)


def integer_sums(x, w):
    """Of x times [K, N], rounded to float32, on the CPU."""
    device = device_for_product(x, w.shape[1])
    return (x.to(device).double() @ w.to(device).double()).float().cpu()


def guarded(tensor, offset=0):
    """A contiguous copy among values that would spoil any sum. The byte 127 is NaN in FP8."""
    if tensor.element_size() == 1:
        return between_bands(tensor.view(torch.int8), 127, offset).view(tensor.dtype)
    filler = math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max
    return between_bands(tensor, filler, offset)


@dataclass
class RawProblem:
    name: str
    call: dict  # Keyword arguments.
    expected: Expected
    label: str

    @staticmethod
    def of(name, call, expected, label):
        device = expected.value.device
        tensors = {key: guarded(t.to(device)) for key, t in tensors_of(call).items()}
        if name == SM90:  # Column-major, as upstream has it.
            tensors["b"] = guarded(call["b"].T.to(device)).T
        elif name in (DENSE, SPARSE, FP8):
            tensors["a"] = among_nans(tensors["a"])
        return RawProblem(name, call | tensors, expected, label)

    def __str__(self):
        tensors = (
            f"{key} {list(t.shape)} {t.dtype} strides {t.stride()}"
            for key, t in tensors_of(self.call).items()
            if key in ("a", "b", "input", "b_q_weight", "weight")
        )
        return f"{self.name}, {self.label}, {', '.join(tensors)}"

    def changed(self, change, keys=None):
        """With `change(tensor)` in place of those tensors, or of all."""
        tensors = tensors_of(self.call)
        return replace(self, call=self.call | {k: change(tensors[k]) for k in keys or tensors})

    def multiply(self):
        return function(self.name)(**self.call)

    @cached_property
    def _recorded(self):
        """The y and the operands that the operator hands to the kernels."""
        with mock.patch("needlefish.compat._in_place.run") as run:
            self.multiply()
        run.assert_called_once()
        return run.call_args.args

    @property
    def kernel_key(self):
        return id(self._recorded)

    def configurations(self):
        y, product = self._recorded
        return ops._foreign_configurations(y, *product)

    def run(self, configuration):
        like, product = self._recorded
        operands = (*product, configuration) if configuration else product
        return run_guarded(lambda y: ops._foreign_linear_into(y, *operands), like, like.shape)

    compile = run  # Only a call compiles.

    def check(self, configuration=None):
        if configuration is None:
            y = self.multiply()
            self.expected.check(y, f"chosen: {self}")
            y.fill_(math.nan)  # The next call may be given this memory.
            return
        y, guards = self.run(configuration)
        self.expected.check(y.view(self.expected.value.shape), f"{configuration}: {self}")
        assert (guards == GUARD_VALUE).all(), f"{configuration}: {self}: wrote outside y"


def round_up(size, step):
    return -(-size // step) * step


def tiled_shape(n, k, size, k_step=16):
    """With groups of `size`, there are at least two."""
    return round_up(n, 64), round_up(max(k, 2 * size), math.lcm(size, k_step))


def signed_scales(shape, exact=False):
    return (random_sizes(shape, exact, powers_of_two=True) * random_signs(shape)).float()


def random_bytes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def marlin_operands(device, m, n, k, exact, scheme, dtype, order=None):
    """`order` is "full" for act-order, and "shard" or "unsorted" for uneven and absent groups."""
    size = group_size(scheme, 1)
    n, k = tiled_shape(n, k, size, 32 if "-2of4" in scheme else 16)
    index, groups = None, None
    if order == "full":
        index = torch.randperm(k, dtype=torch.int32) // group_size(scheme, k)
    elif order is not None:
        groups = k // size + 3
        index = torch.randint(groups, (k,), dtype=torch.int32)
        index[index == 1] = 0
    q = random_weight(scheme, n, k, dtype, exact, index, groups)
    return random_values((m, k), dtype, device, exact), q


def marlin_problem(x, q, exact, order=None):
    (m, k), (n, groups), bits = x.shape, q.scales.shape, code_bits(q.scheme)
    size = -1 if groups == 1 else group_size(q.scheme, k)
    columns, has_zp = column_groups(q), q.zero_points is not None
    steps = code_values(q.scheme)[q.codes.int()] - group_zero_points(q)[:, columns]
    w = marlin_values(steps, q.scales[:, columns], x, groups).T

    def permuted(by_group):
        return marlin.marlin_permute_scales(by_group.T, k, n, size)

    call = {"a": x, "workspace": NONE, "size_m": m, "size_n": n, "size_k": k}
    quant_type = marlin.query_marlin_supported_quant_types(has_zp)[bits // 8]
    if "-2of4" in q.scheme:
        stored = ao.pack_to_marlin_24(q.codes.T, q.scales.T, bits, size)
        name, keys = SPARSE, ("b_q_weight", "b_scales", "b_meta")
        call |= dict(zip(keys, stored, strict=True), b_q_type=quant_type)
    elif element(q.scheme) == "fp8":
        name = FP8
        call |= {"b_q_weight": in_tiles(q.codes.T, 8), "b_scales": permuted(q.scales)}
        call |= {"num_bits": 8}
    else:
        name, are_floats = DENSE, "-fzp" in q.scheme
        perm = torch.randperm(k) if order == "unsorted" else columns.argsort(stable=True)
        zeros = NONE
        if has_zp:
            zeros = permuted(q.zero_points) if are_floats else marlin_zeros(q.zero_points.T, bits)
        call |= {
            "b_q_weight": in_tiles(q.codes.T[perm], bits),
            "b_scales": permuted(q.scales),
            "b_zeros": zeros,
            "g_idx": columns[perm].int() if order else NONE,
            "perm": perm.int() if order else NONE,
            "b_q_type": quant_type,
            "is_k_full": order in (None, "full"),
            "has_zp": has_zp,
            "is_zp_float": are_floats,
        }
    label = f"{q.scheme}, order {order}, exact {exact}"
    return RawProblem.of(name, call, expect_product(x, w, x.dtype, exact), label)


def marlin_16(device, m, n, k, exact, scheme, dtype, order=None):
    """Dense, 2:4 or FP8 Marlin, as the scheme says."""
    x, q = marlin_operands(device, m, n, k, exact, scheme, dtype, order)
    return marlin_problem(x, q, exact, order)


def qqq(device, m, n, k, exact, size=1):
    """Any word is eight codes. With `exact`, scaled codes often lie halfway between two int8s."""
    n, k = tiled_shape(n, k, size)
    a, words = random_bytes(m, k).to(device), random_bytes(k // 16, 8 * n).view(torch.int32)
    s_tok, s_ch = signed_scales((m, 1), exact) / 256, signed_scales((1, n), exact) / 256
    s_group = torch.empty(0).half()
    if size > 1:  # Up to the largest that takes -8 to an int8.
        s_group = (31.6 * torch.rand(k // size, n) - 15.8).half()
        s_group = (2 * s_group).trunc() / 2 if exact else s_group
    q = marlin.from_marlin_qqq(words, s_ch, s_group)
    if size > 1:
        w8 = ((q.codes - 8.0) * q.scales.float()[:, column_groups(q)]).round()
        channels = q.channel_scales
    else:
        w8, channels = 16 * (q.codes - 8.0), q.scales[:, 0] / 16
    y = (integer_sums(a, w8.T) * channels * s_tok).half()
    call = {"a": a, "b_q_weight": words, "s_tok": s_tok, "s_ch": s_ch, "s_group": s_group}
    call |= {"workspace": NONE, "size_m": m, "size_n": n, "size_k": k}
    return RawProblem.of(QQQ, call, Expected(y.double(), 0.0).to(device), f"groups of {size}")


def int4_values(packed):
    return torch.stack((packed << 4 >> 4, packed >> 4), dim=-1).flatten(-2)


def rowwise(device, m, n, k, exact, bits, dtype, scale_type=torch.float32, has_bias=True):
    k = round_up(k, 2)
    x, weight = random_bytes(m, k * bits // 8).to(device), random_bytes(n, k // 2)
    x_scale, w_scale = ((signed_scales((size,), exact) / 32).to(scale_type) for size in (m, n))
    bias = random_values((n,), dtype, "cpu", exact) if has_bias else None
    sums = integer_sums(x if bits == 8 else int4_values(x), int4_values(weight).T)
    y = (sums * x_scale[:, None] * w_scale + (bias if has_bias else 0)).to(dtype)
    call = {"input": x, "input_scale": x_scale, "weight": weight, "weight_scale": w_scale}
    call |= {"bias": bias, "out_dtype": dtype}
    name, label = S8S4 if bits == 8 else S4S4, f"{scale_type} scales, {dtype} y"
    return RawProblem.of(name, call, Expected(y.double(), 0.0).to(device), label)


def sm90(device, m, n, k, exact, a_is_weight=True, scales=("a_scale", "b_scale")):
    """Some quads of `a` are empty, or have one non-zero."""
    (rows, columns), k = (n, m) if a_is_weight else (m, n), round_up(k, 4)
    q = random_weight("wfp8afp8-2of4", rows, k, torch.float32, exact)
    b = quantize_tokens(random_x(q.scheme, columns, k, torch.bfloat16, "cpu", exact), q)
    if "a_scale" not in scales:
        q = replace(q, scales=torch.ones_like(q.scales))
    if "b_scale" not in scales:
        b = replace(b, scales=torch.ones_like(b.scales))
    packed, meta = ao.to_sparse_semi_structured_cutlass_sm9x_f8(q.codes.view(E4M3))
    given = {"a_scale": q.scales, "b_scale": b.scales.T}
    call = {"a": packed, "a_mdata": meta, "b": b.codes.T} | {key: given[key] for key in scales}
    a64, b64 = exact_weight(q).to(device), exact_tokens(b, q.scheme, "cpu").T
    expected = expect_product(a64, b64, torch.bfloat16, exact, is_fp8=True)
    return RawProblem.of(SM90, call, expected, f"scales {scales}, exact {exact}")
