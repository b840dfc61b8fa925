"""Random layers in the tensors of published checkpoints, written from the formats' definitions.

Each function takes N and K, and returns the tensors by suffix and the values that they stand for.
"""

import torch

from checkpoint_files import layer_tensors, random_weight
from expert_files import FP4_VALUES, fp8_layer

STATIC_INPUT = {"input_scale": torch.tensor(0.03)}


def _fp4_codes(n, k):
    codes = torch.randint(16, (n, k))
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), FP4_VALUES[codes].float()


def _powers_of_two(rows, columns, least):
    exponents = torch.randint(least, least + 3, (rows, columns))
    return (exponents + 127).byte(), 2.0**exponents


def _spread(scales, block, n, k):
    return scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:n, :k]


def fp8_blocks(n, k):
    codes, scales, values = fp8_layer(n, k, (128, 128))
    return {"weight": codes, "weight_scale_inv": scales}, values


def fp8_static(n, k):
    codes, scale, values = fp8_layer(n, k, (n, k))
    return {"weight": codes, "weight_scale": scale.reshape(()), **STATIC_INPUT}, values


def fp8_rows(n, k):
    codes, scales, values = fp8_layer(n, k, (1, k))
    return {"weight": codes, "weight_scale": scales}, values


def fp8_powers(block, suffix, dtype):
    def make(n, k):
        codes = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn)
        stored, scales = _powers_of_two(-(-n // block[0]), -(-k // block[1]), -11)
        values = codes.float() * _spread(scales, block, n, k)
        return {"weight": codes, suffix: stored.view(dtype)}, values

    return make


def mxfp4(n, k):
    codes, values = _fp4_codes(n, k)
    stored, scales = _powers_of_two(n, k // 32, -7)
    return {"weight_packed": codes, "weight_scale": stored}, values * _spread(scales, (1, 32), n, k)


def deepseek_fp4(n, k):
    tensors, values = mxfp4(n, k)
    codes, scales = tensors.values()
    return {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}, values


def gpt_oss_fp4(n, k):
    tensors, values = mxfp4(n, k)
    codes, scales = tensors.values()
    return {"blocks": codes.unflatten(1, (-1, 16)), "scales": scales}, values


def nvfp4_weights(n, k):
    codes, values = _fp4_codes(n, k)
    scales = (torch.rand(n, k // 16) * 300 + 100).to(torch.float8_e4m3fn)
    whole = (torch.rand(()) + 0.5) / 12000
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": whole}
    return tensors, (values * _spread(scales.float(), (1, 16), n, k)) * whole


def nvfp4(n, k):
    tensors, values = nvfp4_weights(n, k)
    return tensors | STATIC_INPUT, values


def integers(format, scheme):
    def make(n, k):
        weight = random_weight(scheme, n, k)
        return layer_tensors(format, weight), weight.dequantize()

    return make
