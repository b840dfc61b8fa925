"""needlefish.compat against what upstream's own code gave."""

import json

import pytest
import torch
from safetensors import safe_open

from checkpoint_files import vectors
from needlefish.compat import marlin
from needlefish.compat import torchao as ao
from raw_gemms import E4M3, NONE, on_device
from reference import FP8_SUM_ERROR, unit_roundoff

pytestmark = pytest.mark.usefixtures("_one_thread")


class Case:
    """One case's parameters and tensors, and those that its file's cases share."""

    def __init__(self, name, parameters, tensors, device):
        prefix = f"{name}."
        own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
        vars(self).update(tensors | own | parameters, name=name, none=NONE.to(device))
        if "type" in parameters:
            self.type = getattr(marlin.scalar_types, self.type)
        self.dtype = getattr(torch, parameters.get("dtype", "float16"))

    def expect(self, **results):
        for name, result in results.items():
            wanted = getattr(self, name)
            # The files hold codes as bytes.
            assert result.dtype == wanted.dtype or name in ("q", "q_unpacked"), (self.name, name)
            assert torch.equal(result.cpu().double(), wanted.cpu().double()), (self.name, name)

    def expect_product(self, y, a, w):
        """`out` has each weight rounded to a's type, and y is rounded to that type too."""
        assert (y.dtype, y.shape) == (a.dtype, self.out.shape)
        magnitudes = a.double().abs() @ w.to(a.device).double().abs()
        roundoff = unit_roundoff(y.dtype)
        bound = (roundoff + len(w) * 2.0**-24) * magnitudes + roundoff * self.out.abs()
        assert ((y.double() - self.out).abs() <= bound).all(), self.name


def cases(device, file, prefix=""):
    with safe_open(vectors() / f"{file}.safetensors", "pt") as opened:
        tensors = on_device(opened.get_tensors(), device)
        described = json.loads(opened.metadata()["cases"])
    found = [Case(name, each, tensors, device) for name, each in described.items()]
    found = [case for case in found if case.name.startswith(prefix)]
    assert found
    return found


def dense_gemm(case, a, zeros=NONE, g_idx=NONE, perm=NONE, is_k_full=True):
    weight = (t.to(a.device) for t in (case.marlin_q, case.marlin_s, zeros, g_idx, perm, NONE))
    sizes = (len(a), case.out.shape[1], a.shape[1])
    return marlin.gptq_marlin_gemm(a, *weight, case.type, *sizes, is_k_full, len(zeros) > 0)


def test_gptq_quantizers_and_packers(monkeypatch, device):
    for case in cases(device, "marlin_gptq"):
        if case.name.endswith("shard"):
            continue
        monkeypatch.setattr(torch, "randperm", lambda *_, case=case, **__: case.rand_perm)
        w, (k, n), bits = case.w.to(case.dtype), case.w.shape, case.bits
        arguments = (w, case.type, case.group_size, case.act_order)
        w_ref, q, s, g_idx, rand_perm = marlin.gptq_quantize_weights(*arguments)
        case.expect(w_ref=w_ref, s=s, g_idx=g_idx, rand_perm=rand_perm)
        table = marlin.get_weight_perm(bits)
        case.expect(**{f"weight_perm_{bits}": table}, gptq_packed=marlin.gptq_pack(q, bits, k, n))
        case.expect(marlin_s=marlin.marlin_permute_scales(s, k, n, case.group_size))
        rows = case.sort_indices if case.act_order else slice(None)
        case.expect(marlin_q=marlin.marlin_weights(q[rows], k, n, bits, table))
        repacked = marlin.gptq_marlin_repack(case.gptq_packed, case.sort_indices, k, n, bits)
        case.expect(marlin_q=repacked)

        # The order within a group is free, so the codes are checked by way of our own indices.
        w_ref, marlin_q, marlin_s, g_idx, indices, _ = marlin.marlin_quantize(*arguments)
        case.expect(w_ref=w_ref, marlin_s=marlin_s, g_idx_sorted=g_idx)
        case.expect(g_idx_sorted=case.g_idx[indices])
        assert marlin_q.equal(marlin.gptq_marlin_repack(case.gptq_packed, indices, k, n, bits))


def test_gptq_gemm(device):
    for case in cases(device, "marlin_gptq"):
        a = case.a.to(case.dtype)[:, : getattr(case, "size_k", None)]
        order = {"g_idx": case.g_idx_sorted, "perm": case.sort_indices}
        weight = marlin.from_gptq_marlin(case.marlin_q, case.marlin_s, case.type, **order)
        w = weight.dequantize(case.dtype).T
        is_k_full = getattr(case, "is_k_full", True)
        if is_k_full:
            case.expect(w_ref=w)
        case.expect_product(dense_gemm(case, a, **order, is_k_full=is_k_full), a, w)


def test_awq(device):
    for case in cases(device, "marlin_awq"):
        (k, n), bits = case.w.shape, case.bits
        _, q, s, zp = marlin.quantize_weights(case.w, case.type, case.group_size, zero_points=True)
        case.expect(s=s, zp=zp, awq_packed=marlin.awq_pack(q, bits, k, n))
        case.expect(marlin_q=marlin.awq_marlin_repack(case.awq_packed, k, n, bits))
        if case.type.has_bias():
            continue
        w_ref, q, s, zp = marlin.awq_marlin_quantize(case.w, case.type, case.group_size)
        case.expect(w_ref=w_ref, marlin_q=q, marlin_s=s, marlin_zp=zp)
        case.expect(w_ref=marlin.from_gptq_marlin(q, s, case.type, zp).dequantize(case.dtype).T)
        case.expect_product(dense_gemm(case, case.a, zp), case.a, w_ref)


def test_marlin_24(device):
    for case in cases(device, "marlin_24"):
        w_ref, q, meta, s = marlin.marlin_24_quantize(case.w, case.type, case.group_size)
        case.expect(w_ref=w_ref, marlin_q=q, meta=meta, marlin_s=s)
        case.expect(w_ref=marlin.from_marlin_24(q, meta, s, case.type).dequantize(case.dtype).T)
        sizes = (*case.out.shape, len(w_ref))
        y = marlin.gptq_marlin_24_gemm(case.a, q, meta, s, case.none, case.type, *sizes)
        case.expect_product(y, case.a, w_ref)


def test_fp8(device):
    for case in cases(device, "marlin_fp8"):
        k, n = case.w.shape
        fp8, scale = marlin.scaled_fp8_quant(case.w)
        case.expect(fp8=fp8, scale=scale, gptq_packed=marlin.pack_fp8_to_int32(fp8))
        case.expect(fp8=marlin.scaled_fp8_quant(case.w, case.scale)[0])
        q = marlin.gptq_marlin_repack(case.gptq_packed, case.none, k, n, 8)
        s = marlin.marlin_permute_scales(scale.repeat(1, n).to(case.dtype), k, n, -1)
        case.expect(marlin_q=q, marlin_s=s)
        y = marlin.fp8_marlin_gemm(case.a, q, s, case.none, 8, len(case.a), n, k)
        case.expect_product(y, case.a, fp8.float() * scale)
        for name, bound in (("x_token", None), ("x_ub", case.scale_ub)):
            codes, scales = marlin.scaled_fp8_quant(case.x, None, None, bound, True)
            case.expect(**{f"{name}_fp8": codes, f"{name}_scale": scales})


def test_qqq(device):
    for case in cases(device, "marlin_qqq"):
        w_ref, q, s_group, s_channel = marlin.marlin_qqq_quantize(case.w, 4, case.group_size)
        case.expect(w_ref=w_ref, B=q, s_group=s_group, s_channel=s_channel)
        sizes = (*case.out.shape, len(w_ref))
        y = marlin.marlin_qqq_gemm(case.q_a, q, case.s_a, s_channel, s_group, case.none, *sizes)
        # Upstream's kernel and its quantiser round about one grouped weight in 100 differently.
        assert ((y - case.out).abs() <= 0.004 * case.out.abs().max()).all()


def test_affine(device):
    for case in cases(device, "affine"):
        if case.name == "int4_dense":
            continue
        target, limits = getattr(torch, case.target_dtype), (case.quant_min, case.quant_max)
        types = [
            name and getattr(torch, name) for name in (case.scale_dtype, case.zero_point_dtype)
        ]
        mapping = ao.MappingType[case.mapping_type]
        scale, zero = ao.choose_qparams_affine(
            case.x, mapping, case.block_size, target, *limits, case.eps, *types
        )
        q = ao.quantize_affine(case.x, case.block_size, scale, zero, target, *limits)
        assert q.dtype == target
        case.expect(scale=scale, zero_point=zero, q=q)


def test_sparse_marlin_round_trip(device):
    (case,) = cases(device, "sparse_marlin_layout", "roundtrip")
    case.expect(mask=ao.inject_24(case.w, *case.w.shape)[1])
    q, s, meta = ao.pack_to_marlin_24(case.q.int(), case.scales, 4, 128)
    case.expect(marlin_q=q, marlin_s=s, meta=meta)
    q, scales = ao.unpack_from_marlin_24(q, s, meta, case.q.shape, 128, 4)
    case.expect(q=q, scales=scales)


def test_sparse_marlin_with_every_pattern(device):
    (case,) = cases(device, "sparse_marlin_layout", "all_patterns")
    with pytest.raises(ValueError, match="at most two non-zeros"):
        ao.pack_to_marlin_24(case.q.int(), case.scales, 4, -1)
    # Upstream drops a quad's excess, and the weights that it keeps give the same bytes.
    q, s, meta = ao.pack_to_marlin_24(case.q_unpacked.int(), case.scales, 4, -1)
    case.expect(marlin_q=q, marlin_s=s, meta=meta)
    case.expect(q_unpacked=ao.unpack_from_marlin_24(q, s, meta, case.q.shape, -1, 4)[0])


def test_rowwise_integers(device):
    for case in cases(device, "rowwise_int"):
        w = ao._int4_symm_cutlass_quant(case.w).tensor_impl
        case.expect(w_packed=w.int_data, w_scale=w.scale, w_plain=w.get_plain()[0])
        for bits in (8, 4):
            x = getattr(ao, f"_int{bits}_symm_cutlass_quant")(case.x).tensor_impl
            case.expect(**{f"x_s{bits}": x.int_data, f"x_s{bits}_scale": x.scale})
            gemm = getattr(ao, f"rowwise_scaled_linear_cutlass_s{bits}s4")
            for suffix, bias in (("", None), ("_bias", case.bias)):
                y = gemm(x.int_data, x.scale, w.int_data, w.scale, bias, case.dtype)
                case.expect(**{f"out_s{bits}s4{suffix}": y})


def expect_compressed(case, packed, meta):
    case.expect(packed=packed, meta=meta)
    assert packed.view(torch.uint8).equal(case.packed.view(torch.uint8)), case.name


def test_sm90_compressor(device):
    for case in cases(device, "sm90_sparse", "compress"):
        expect_compressed(case, *ao.to_sparse_semi_structured_cutlass_sm9x_f8(case.dense))


def test_sm90_sparsifier(device):
    for case in cases(device, "sm90_sparse", "sparsify"):
        x, scale = (getattr(case, f"sparsify.{name}") for name in ("x", "scale"))
        packed, meta = ao.sparse24_sm90_sparsify(
            x,
            "cutlass",
            case.activation,
            case.algo,
            dtype=E4M3,
            scale=scale if case.scaled else None,
        )
        case.expect(packed=packed, meta=meta)


def test_sm90_gemm(device):
    (case,) = cases(device, "sm90_sparse", "gemm")
    rows = ao._float8_cutlass_quant(case.a, E4M3).tensor_impl
    case.expect(a_fp8=rows.float8_data, a_scale=rows.scale)
    expect_compressed(case, *ao.to_sparse_semi_structured_cutlass_sm9x_f8(case.a_fp8))
    b = case.b_t_fp8.T
    y = ao.sparse24_fp8_sm90_cutlass_gemm(
        case.packed, case.meta, b, a_scale=case.a_scale, b_scale=case.b_scale
    )
    magnitudes = (case.a_fp8.float() * case.a_scale).abs() @ (b.float() * case.b_scale).abs()
    share = len(b) * 2.0**-24 + (FP8_SUM_ERROR if y.is_cuda else 0)
    bound = unit_roundoff(torch.bfloat16) * case.out.abs() + share * magnitudes
    assert y.dtype == torch.bfloat16
    assert ((y - case.out).abs() <= bound).all()


def layer_of(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = torch.nn.Parameter(weight.clone())
    return layer


def test_dense_int4_layer(device):
    (case,) = cases(device, "affine", "int4_dense")
    layer = layer_of(case.x)
    ao.quantize_(layer, ao.int4_weight_only())
    weight = layer.weight.unpack()
    case.expect(q=weight.codes, scale=weight.scales)
    # Upstream rounds the product and the sum, and we round the zero point.
    scales, middles = (t.double().repeat_interleave(128, 1) for t in (case.scale, case.zero_point))
    rounded = ((case.q - 8.0) * scales).abs() + case.dequant.abs() + (8 * scales - middles).abs()
    error = (weight.dequantize(torch.float64).to(device) - case.dequant).abs()
    assert (error <= unit_roundoff(torch.bfloat16) * rounded).all()


def test_sparse_int4_layer(device):
    (case,) = cases(device, "sparse_marlin_layout", "linear")
    layer = layer_of(case.weight)
    ao.apply_fake_sparsity(layer)
    case.expect(kept=layer.weight != 0)
    ao.quantize_(layer, ao.int4_weight_only(layout=ao.MarlinSparseLayout()))
    stored = (case.marlin_q, case.meta, case.marlin_s, marlin.scalar_types.uint4b8)
    weight = marlin.from_marlin_24(*stored)
    assert layer.weight.unpack() == weight
    case.expect_product(layer(case.a), case.a, weight.dequantize().T)
