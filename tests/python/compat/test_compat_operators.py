"""needlefish.compat's operators: element by element, under PyTorch's checks, and misused."""

import os

import pytest
import torch

import needlefish as nf
from needlefish.compat import marlin
from needlefish.compat import torchao as ao
from raw_gemms import (
    DENSE,
    E4M3,
    FP8,
    GEMMS,
    NONE,
    QQQ,
    S4S4,
    S8S4,
    SM90,
    SPARSE,
    expect_product,
    function,
    in_tiles,
    marlin_values,
    marlin_zeros,
    on_device,
    signed_scales,
    tensors_of,
)

TYPES = marlin.scalar_types
M, N, K = 3, 192, 96  # Upstream takes no such K.

pytestmark = pytest.mark.usefixtures("_one_thread")


def codes(limit, *shape):
    return torch.randint(limit, shape, dtype=torch.int32)


def sparse_fp8(m, k):
    """Has quads with two non-zeros, one and none, and both zeros."""
    kept = torch.rand(m, k // 4, 4).argsort().flatten(1) < 2
    return (torch.randn(m, k) * (kept & (torch.rand(m, k) < 0.7))).to(E4M3)


def assert_product(y, a, w, is_fp8=False):
    expect_product(a.to(y.device), w, y.dtype, is_fp8=is_fp8).check(y)


def call_on(device, gemm, *arguments, **options):
    moved = (each.to(device) if isinstance(each, torch.Tensor) else each for each in arguments)
    return gemm(*moved, **on_device(options, device))


def good_call(name, device="cpu"):
    return on_device(good_arguments(name), device)


def good_arguments(name):
    """Keyword arguments, in the order of the schema."""
    a, w = torch.randn(M, K).half(), torch.randn(K, N).half()
    sizes = {"size_m": M, "size_n": N, "size_k": K}
    workspace = marlin.MarlinWorkspace(N, 64, 16).scratch.cpu()
    repack = {"size_k": K, "size_n": N, "num_bits": 4}
    match name:
        case "gptq_marlin_repack":
            return {"b_q_weight": codes(99, K // 8, N), "perm": torch.randperm(K).int(), **repack}
        case "awq_marlin_repack":
            return {"b_q_weight": codes(99, K, N // 8), **repack}
        case "scaled_fp8_quant":
            return {"input": a, "scale": None, "num_token_padding": 5}
        case "gptq_marlin_gemm":
            _, q, s, g_idx, perm, _ = marlin.marlin_quantize(w, TYPES.uint4b8, 32, True)
            weight = {"b_q_weight": q, "b_scales": s, "b_zeros": NONE, "g_idx": g_idx, "perm": perm}
            rest = {"workspace": workspace, "b_q_type": TYPES.uint4b8, **sizes, "is_k_full": True}
            return {"a": a, **weight, **rest}
        case "gptq_marlin_24_gemm":
            _, q, meta, s = marlin.marlin_24_quantize(w, TYPES.uint4b8, 32)
            weight = {"b_q_weight": q, "b_meta": meta, "b_scales": s}
            return {"a": a, **weight, "workspace": workspace, "b_q_type": TYPES.uint4b8, **sizes}
        case "fp8_marlin_gemm":
            weight = {"b_q_weight": in_tiles(codes(99, K, N), 8), "b_scales": w[:1]}
            return {"a": a, **weight, "workspace": workspace, "num_bits": 8, **sizes}
        case "marlin_qqq_gemm":
            _, q, s_group, s_ch = marlin.marlin_qqq_quantize(w, 4, 32)
            scales = {"s_tok": torch.rand(M, 1), "s_ch": s_ch, "s_group": s_group}
            return {"a": a.char(), "b_q_weight": q, **scales, "workspace": workspace, **sizes}
        case "rowwise_scaled_linear_cutlass_s8s4" | "rowwise_scaled_linear_cutlass_s4s4":
            x = codes(99, 2, M, K if "s8" in name else K // 2).char()
            weight = {"weight": codes(99, N, K // 2).char(), "weight_scale": torch.rand(N)}
            rest = {"bias": w[0], "out_dtype": torch.float16}
            return {"input": x, "input_scale": torch.rand(2, M), **weight, **rest}
        case "to_sparse_semi_structured_cutlass_sm9x_f8":
            return {"weight": sparse_fp8(M, K)}
        case "sparse24_sm90_sparsify":
            how = {"metadata_fmt": "cutlass", "activation": "srelu", "sp_selection_algo": "largest"}
            return {"input": a, **how, "dtype": E4M3, "scale": torch.rand(M, 1)}
    packed, meta = ao.to_sparse_semi_structured_cutlass_sm9x_f8(sparse_fp8(M, K))
    return {"a": packed, "a_mdata": meta, "b": w.to(E4M3), "a_scale": torch.rand(M, 1)}


REPACK, AWQ_REPACK, FP8_QUANT, COMPRESS, SPARSIFY = MOVERS = (
    "gptq_marlin_repack",
    "awq_marlin_repack",
    "scaled_fp8_quant",
    "to_sparse_semi_structured_cutlass_sm9x_f8",
    "sparse24_sm90_sparsify",
)


def bytes_of(results):
    tensors = [results] if isinstance(results, torch.Tensor) else results
    return [(t.dtype, t.shape, t.cpu().contiguous().view(torch.uint8).tolist()) for t in tensors]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", ["none", "integer", "float"])
@pytest.mark.parametrize(("groups", "is_shard"), [(1, False), (6, False), (7, True)])
def test_dense_gemm(bits, zeros, groups, is_shard, device, dtype):
    a = torch.randn(K, M).to(device, dtype).T
    q, s = codes(2**bits, K, N), signed_scales((groups, N)).to(dtype if a.is_cuda else torch.half)
    g_idx = codes(groups - 2, K).sort().values + 1 if is_shard else torch.arange(K) * groups // K
    perm = torch.randperm(K).int() if is_shard else torch.arange(K)
    group_size = 16 if groups > 1 else -1
    z, b_zeros = torch.full((groups, N), 2 ** (bits - 1)), NONE
    if zeros == "integer":
        z = codes(2**bits, groups, N)
        b_zeros = marlin_zeros(z, bits)
    elif zeros == "float":
        z = (torch.rand(groups, N) * 2**bits).to(s.dtype)
        b_zeros = marlin.marlin_permute_scales(z, K, N, group_size)
    quant_type = marlin.query_marlin_supported_quant_types(zeros != "none")[bits // 8]
    weight = (in_tiles(q, bits), marlin.marlin_permute_scales(s, K, N, group_size), b_zeros)
    order = (g_idx, perm) if is_shard else (NONE, NONE)
    flags = (not is_shard, zeros != "none", False, zeros == "float")
    y = call_on(device, function(DENSE), a, *weight, *order, NONE, quant_type, M, N, K, *flags)
    assert y.dtype == dtype
    assert_product(y, a[:, perm], marlin_values(q - z[g_idx].double(), s[g_idx], a, groups))


@pytest.mark.parametrize("quant_type", marlin.GPTQ_MARLIN_24_SUPPORTED_QUANT_TYPES, ids=str)
@pytest.mark.parametrize("group_size", [K, K // 2, 4])
def test_sparse_gemm(quant_type, group_size, device):
    bits, bias = quant_type.size_bits, quant_type.bias
    a = torch.randn(M, K).to(device, torch.bfloat16)
    s = signed_scales((K // group_size, N)).to(a.dtype if a.is_cuda else torch.half)
    q = codes(2**bits, K, N).where(sparse_fp8(N, K).float().T != 0, bias)
    packed, scales, meta = ao.pack_to_marlin_24(q, s, bits, group_size)
    y = call_on(device, function(SPARSE), a, packed, meta, scales, NONE, quant_type, M, N, K)
    assert_product(y, a, marlin_values(q - bias, s.repeat_interleave(group_size, 0), a, len(s)))
    unpacked = ao.unpack_from_marlin_24(packed, scales, meta, (K, N), group_size, bits)
    assert bytes_of(unpacked) == bytes_of((q, s))


@pytest.mark.parametrize("bits", [4, 8])
def test_sparse_packing_drops_no_weight(bits):
    q = torch.full((K, N), 2 ** (bits - 1), dtype=torch.int32)
    q[9:12, 5] = 1
    with pytest.raises(ValueError, match="two non-zeros in each four, got more at row 8, column 5"):
        ao.pack_to_marlin_24(q, torch.ones(1, N).half(), bits, -1)


def test_the_sparse_quantiser_takes_a_channel_of_zeros():
    w = torch.randn(K, N).half().index_fill(1, torch.tensor([5]), 0)
    w_ref, q, meta, s = marlin.marlin_24_quantize(w, TYPES.uint4b8, -1)
    assert not w_ref[:, 5].any()
    assert marlin.from_marlin_24(q, meta, s, TYPES.uint4b8).dequantize(w.dtype).T.equal(w_ref)


def test_fp8_gemm_has_a_scale_for_each_channel(device):
    a, w, s = torch.randn(M, K).half(), torch.randn(K, N).to(E4M3), signed_scales((1, N)).half()
    q = marlin.gptq_marlin_repack(marlin.pack_fp8_to_int32(w), NONE, K, N, 8)
    scales = marlin.marlin_permute_scales(s, K, N, -1)
    y = call_on(device, function(FP8), a, q, scales, NONE, 8, M, N, K)
    assert_product(y, a, w.double() * s)
    assert marlin.from_fp8_marlin(q, scales).dequantize().T.equal(w.float() * s)


@pytest.mark.parametrize("group_size", [-1, 32])
def test_qqq_gemm_rounds_as_upstream(group_size, device):
    w_ref, q, s_group, s_ch = marlin.marlin_qqq_quantize(torch.randn(K, N).half(), 4, group_size)
    weight = marlin.from_marlin_qqq(q, s_ch, s_group)
    if group_size == -1:
        assert weight.dequantize(torch.float16).T.equal(w_ref)
        w8, channels = 16 * (weight.codes - 8.0), weight.scales[:, 0] / 16
    else:
        w8 = ((weight.codes - 8.0) * weight.scales.double().repeat_interleave(32, 1)).round()
        channels = weight.channel_scales
        assert (w8 - (w_ref.float() / channels).round().T).abs().max() <= 1
    a, s_tok = (codes(256, M, K) - 128).char(), signed_scales((M, 1)) / 64
    y = call_on(device, function(QQQ), a, q, s_tok, s_ch, s_group, NONE, M, N, K).cpu()
    assert y.equal(((a.double() @ w8.double().T).float() * channels * s_tok).half())


@pytest.mark.parametrize("size", [1e-3, 1e-4, 1e-5, 1e-6, 1e-7])
def test_qqq_quantises_small_weights_to_what_its_gemm_takes(size, device):
    w = (size * torch.randn(K, N)).half()
    w_ref, q, s_group, s_ch = marlin.marlin_qqq_quantize(w.to(device), 4, 32)
    a, s_tok = torch.eye(K, dtype=torch.int8), torch.ones(K, 1)
    y = call_on(device, function(QQQ), a, q, s_tok, s_ch, s_group, NONE, K, N, K)
    # Half a step of 4 bits, two steps of 8, and the rounding of a subnormal scale.
    allowed = w.float().abs().amax(dim=0) * (1 / 15 + 2 / 127) + 8 * 2.0**-24
    for found in (y, w_ref):
        assert ((found.cpu().float() - w).abs() <= allowed).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_rowwise_gemm_is_exact(bits, device, dtype):
    x = getattr(ao, f"_int{bits}_symm_cutlass_quant")(torch.randn(2, M, 34)).tensor_impl
    w, bias = (
        ao._int4_symm_cutlass_quant(torch.randn(17, 34)).tensor_impl,
        torch.randn(17).to(dtype),
    )
    gemm = function(f"rowwise_scaled_linear_cutlass_s{bits}s4")
    sums = x.get_plain()[0].float() @ w.get_plain()[0].float().T
    out_dtype = None if dtype == x.scale.dtype else dtype
    y = call_on(device, gemm, x.int_data, x.scale, w.int_data, w.scale, bias, out_dtype)
    assert y.cpu().equal((sums * x.scale[..., None] * w.scale + bias).to(dtype))
    weight = ao.from_rowwise_scaled(w.int_data, w.scale, bits)
    assert weight.scheme == f"w4a{bits}"
    assert weight.dequantize().equal(w.get_plain()[0] * w.scale[:, None])


@pytest.mark.parametrize(("m", "k"), [(1, 4), (70, 172)])
def test_sm90_gemm_with_padding_and_empty_quads(m, k, device):
    a, b = sparse_fp8(m, k), torch.randn(k, 5).to(E4M3)
    a_scale, b_scale = signed_scales((m, 1)), signed_scales((1, 5))
    stored = ao.to_sparse_semi_structured_cutlass_sm9x_f8(a)
    y = call_on(device, function(SM90), *stored, b, a_scale=a_scale, b_scale=b_scale)
    assert_product(y, a.double() * a_scale, b.double() * b_scale, is_fp8=True)
    weight = ao.from_sparse24_fp8(*stored, a_scale, k)
    assert nf.pack(weight).unpack().dequantize().equal(a.float() * a_scale)


def test_a_nan_stays_in_its_row(device):
    if device == "cuda" and (
        "NEEDLEFISH_CUDA_ARCH" in os.environ or torch.cuda.get_device_capability() != (9, 0)
    ):
        pytest.skip("needs sparse FP8 tensor cores: a NaN that is widened reads as 480")
    call = good_call(SPARSIFY) | {"activation": "identity", "input": torch.ones(M, K)}
    call["input"][1, :4] = torch.nan
    b = torch.ones(K, 2).to(E4M3)
    y = call_on(device, function(SM90), *ao.sparse24_sm90_sparsify(**on_device(call, device)), b)
    assert y.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


def test_zeros_quantise_to_zeros():
    w = torch.zeros(K, N).half()
    w_ref, q, _, _ = marlin.quantize_weights(w, TYPES.uint4b8, 32)
    assert w_ref.equal(w)
    assert (q == 8).all()
    for group_size in (-1, 32):
        w_ref, _, s_group, s_ch = marlin.marlin_qqq_quantize(w, 4, group_size)
        assert not any(t.any() for t in (w_ref, s_group, s_ch))
    assert marlin.scaled_fp8_quant(w)[0].half().equal(w)
    assert ao._float8_cutlass_quant(w, E4M3).tensor_impl.float8_data.half().equal(w)
    tiny = torch.tensor(2.0**-20).half()  # Its reciprocal is infinite.
    assert (ao.quantize_affine(w, w.shape, tiny, torch.tensor(3), torch.int8) == 3).all()


def test_pruning_ties_keep_the_higher_rows():
    assert marlin.inject_24(torch.ones(4, 1), 4, 1)[1][:, 0].tolist() == [False, False, True, True]


@pytest.mark.parametrize("name", GEMMS + MOVERS)
def test_opcheck(name, device):
    call = good_call(name, device)
    before = bytes_of(tensors_of(call).values())
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if name not in (COMPRESS, SM90):  # That check cannot compare FP8 inputs.
        checks.append("test_schema")
    operator = getattr(torch.ops.needlefish, name)
    torch.library.opcheck(operator, tuple(call.values()), test_utils=checks)
    assert bytes_of(tensors_of(call).values()) == before


@pytest.mark.parametrize("name", GEMMS + MOVERS)
def test_compiled_and_autocast_calls_give_the_same_bits(name, device):
    call, run = good_call(name, device), function(name)
    expected = bytes_of(run(**call))
    torch.compiler.reset()
    compiled = torch.compile(lambda: run(**call), fullgraph=True, backend="aot_eager")
    assert bytes_of(compiled()) == expected
    with torch.autocast(device, torch.bfloat16):
        assert bytes_of(run(**call)) == expected


@pytest.mark.parametrize("name", MOVERS)
def test_movers_take_views_on_any_device(name, device):
    call = good_call(name)
    views = {
        key: t.to(device).t().contiguous().t() if t.dim() == 2 else t.to(device)
        for key, t in tensors_of(call).items()
    }
    assert bytes_of(function(name)(**call | views)) == bytes_of(function(name)(**call))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [DENSE, SPARSE, FP8])
def test_a_gpu_takes_scales_of_the_16_bit_type_of_a(name):
    call, run = good_call(name, "cuda"), function(name)
    with pytest.raises(TypeError, match=f"^{name}: a must be"):
        run(**call | {"a": call["a"].float(), "b_scales": call["b_scales"].float()})
    for dtype in (torch.bfloat16, torch.float32):
        with pytest.raises(TypeError, match=f"^{name}: b_scales must"):
            run(**call | {"b_scales": call["b_scales"].to(dtype)})


@pytest.mark.gpu
@pytest.mark.parametrize("name", [S8S4, S4S4])
@pytest.mark.parametrize("out_dtype", [torch.float32, None], ids=str)
def test_a_gpu_gives_no_float32(name, out_dtype):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: out_dtype"):
        function(name)(**good_call(name, "cuda") | {"bias": None, "out_dtype": out_dtype})


@pytest.mark.parametrize("name", GEMMS)
def test_no_rows(name, device):
    call = good_call(name, device)
    for key in call.keys() & {"a", "s_tok", "input", "input_scale", "a_mdata", "a_scale"}:
        call[key] = call[key][:0]
    call |= {"size_m": 0} if "size_m" in call else {}
    y = function(name)(**call)
    assert (y.shape[0], y.shape[-1]) == (0, N)


def test_an_overwritten_weight_is_seen(device):
    call, other = good_call(SPARSE, device), good_call(SPARSE, device)
    marlin.gptq_marlin_24_gemm(**call)
    for name, tensor in tensors_of(call).items():
        tensor.data.copy_(other[name])
    assert marlin.gptq_marlin_24_gemm(**call).equal(marlin.gptq_marlin_24_gemm(**other))


def test_a_gradient_is_refused(device):
    call = good_call(DENSE, device)
    call["a"].requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        marlin.gptq_marlin_gemm(**call).sum().backward()


@pytest.mark.parametrize("name", GEMMS + MOVERS)
def test_each_tensor_and_size_is_checked_by_name(name, device):
    call, run = good_call(name, device), function(name)
    tensors = tensors_of(call)
    for key, tensor in tensors.items():
        if len(tensors) > 1:  # It must not reach the fake implementation, and get empty memory.
            for other in sorted({"meta", "cpu"} - {device}):
                with pytest.raises(ValueError, match=rf"^{name}: .*\b{key}\b.* (meta|cpu)"):
                    run(**call | {key: tensor.to(other)})
        if tensor.numel() and key != "workspace":
            with pytest.raises(TypeError, match=f"^{name}: {key} must be torch"):
                run(**call | {key: tensor.double()})
            with pytest.raises(ValueError, match=rf"^{name}: .*\b{key}\b"):
                run(**call | {key: torch.cat((tensor, tensor))[None]})
    for key in call.keys() & {"size_m", "size_n", "size_k"}:
        with pytest.raises(ValueError, match=f"^{name}: {key} must be {call[key]}, as in"):
            run(**call | {key: 2 * call[key]})


@pytest.mark.parametrize("shape", [(N,), (N, 1), (1, N)], ids=str)
@pytest.mark.parametrize("name", [QQQ, S8S4, S4S4])
def test_the_scales_of_channels_are_only_counted(name, shape, device):
    call, key = good_call(name, device), "s_ch" if name == QQQ else "weight_scale"
    calls = call, call | {key: call[key].reshape(shape)}
    assert torch.equal(*(function(name)(**each) for each in calls))
    if name == QQQ:
        first, second = (
            marlin.from_marlin_qqq(c["b_q_weight"], c[key], c["s_group"]) for c in calls
        )
    else:
        first, second = (ao.from_rowwise_scaled(c["weight"], c[key]) for c in calls)
    assert first == second


@pytest.mark.parametrize("name", [QQQ, S8S4, S4S4, SM90])
def test_a_k_beyond_the_sums_is_refused_by_name(name, device):
    def call_with(k):
        def zeros(*shape, dtype=torch.int8):
            return torch.zeros(shape, dtype=dtype, device=device)

        if name == SM90:
            stored = zeros(1, k // 2, dtype=E4M3), zeros(64, k // 8, dtype=torch.uint8)
            return function(name)(*stored, zeros(k, 1, dtype=E4M3))
        scales = zeros(1, dtype=torch.float32), zeros(64, dtype=torch.float32)
        if name == QQQ:
            weight, none = zeros(k // 16, 128, dtype=torch.int32), zeros(0)
            return function(name)(zeros(1, k), weight, *scales, none, none, 1, 64, k)
        x = zeros(1, k if name == S8S4 else k // 2)
        return function(name)(x, scales[0], zeros(64, k // 2), scales[1], None, torch.float16)

    assert not call_with(65536).any()
    key = {QQQ: "b_q_weight", SM90: "b"}.get(name, "weight")
    with pytest.raises(
        ValueError, match=f"^{name}: the K of {key} must be at most 65536, got 65664"
    ):
        call_with(65664)


def with_first(value):
    def change(tensor):
        changed = tensor.clone()
        changed.view(-1)[0] = value
        return changed

    return change


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        (REPACK, "perm", with_first(K), r"perm must be from 0 to 95, got 96 at \[0\]"),
        (REPACK, "num_bits", 3, "num_bits must be 4 or 8, got 3"),
        (DENSE, "perm", with_first(-1), "perm must be from 0 to 95, got -1"),
        (DENSE, "perm", torch.zeros_like, "perm must hold each index once"),
        (DENSE, "perm", NONE, "g_idx and perm must be both empty or both"),
        (DENSE, "g_idx", with_first(3), "g_idx must be from 0 to 2, got 3"),
        (DENSE, "g_idx", with_first(1), r"g_idx must be arange\(K\) // 32 if is_k_full, got 1"),
        (DENSE, "g_idx", lambda t: t.flip(0), "g_idx must be arange"),
        (DENSE, "b_q_type", TYPES.uint4, "b_q_type, without b_zeros, must be uint4b8 or uint8b128"),
        (DENSE, "b_q_type", 5, "b_q_type.* got 5"),
        (DENSE, "has_zp", True, "has_zp must say whether b_zeros has elements"),
        (DENSE, "is_zp_float", True, "is_zp_float must say whether b_zeros holds floats"),
        (DENSE, "b_scales", with_first(torch.inf), "b_scales must be finite, got inf"),
        (DENSE, "b_scales", torch.ones(5, N), "rows of b_scales must divide K if is_k_full"),
        (SPARSE, "b_scales", torch.ones(5, N), "rows of b_scales must divide K = 96"),
        (SPARSE, "b_meta", with_first(0), "b_meta must name two positions in order"),
        (FP8, "b_q_weight", with_first(0x7F), "codes of b_q_weight must be finite, got nan"),
        (FP8, "num_bits", 4, "num_bits must be 8, got 4"),
        (QQQ, "s_group", lambda t: 2 * t, "s_group must take each weight to an int8"),
        (S8S4, "out_dtype", torch.int8, "out_dtype must be"),
        (SM90, "a_mdata", torch.zeros_like, "a_mdata must name two positions in order"),
        (SM90, "b", lambda t: t[:68], "a must be zero beyond K = 68"),
        (SM90, "swizzle_axis", "k", "swizzle_axis must be 'n' or 'm', got 'k'"),
        (COMPRESS, "weight", torch.ones(2, 8).triu(3).to(E4M3), "more at row 0, column 4"),
        (SPARSIFY, "metadata_fmt", "cusparselt", "metadata_fmt must be 'cutlass'"),
        (SPARSIFY, "activation", "gelu", "activation must be 'identity' or 'srelu'"),
        (SPARSIFY, "dtype", None, "dtype must be torch.float8_e4m3fn, got None"),
        (FP8_QUANT, "scale_ub", torch.ones(1), "scale_ub must be None unless"),
    ],
)
def test_bad_values(name, key, change, message):
    call = good_call(name)
    call[key] = change(call[key]) if callable(change) else change
    with pytest.raises(ValueError, match=message):
        function(name)(**call)


@pytest.mark.parametrize(
    ("run", "arguments", "message"),
    [
        (marlin.gptq_pack, (torch.full((8, 1), 16), 4, 8, 1), "q_w must be from 0 to 15, got 16"),
        (marlin.awq_pack, (codes(16, 1, 4), 4, 1, 4), "size_n must be a positive multiple of 8"),
        (marlin.quantize_weights, (torch.ones(8, 1), TYPES.uint4, -1), "without zero points"),
        (marlin.quantize_weights, (torch.ones(8, 1), TYPES.uint4b8, 3), "divide K = 8, got 3"),
        (marlin.quantize_weights, (torch.ones(8, 1) / 0, TYPES.uint4b8, 4), "w must be finite"),
        (marlin.marlin_quantize, (torch.ones(K, N), TYPES.uint4b8, K, True), "with act_order"),
        (marlin.marlin_quantize, (torch.ones(K, 32), TYPES.uint4b8, K, False), "the N of w"),
        (marlin.marlin_qqq_quantize, (torch.full((K, N), -65504).half(), 4, 32), "scales of w"),
        (marlin.MarlinWorkspace, (96, 64, 16), "out_features must be a positive multiple of 64"),
        (ao._int4_symm_cutlass_quant, (torch.ones(3),), "the K of x must be"),
        (
            ao.choose_qparams_affine,
            (torch.ones(2, 8), ao.MappingType.SYMMETRIC, (1, 3), torch.int8),
            "block_size must",
        ),
    ],
)
def test_bad_arguments_of_helpers(run, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(*arguments)


@pytest.mark.parametrize("name", [SM90, SPARSIFY])
def test_upstreams_keywords_are_not_positional(name):
    with pytest.raises(TypeError, match=f"^{name}: takes at most . positional arguments"):
        function(name)(*good_call(name).values())


def test_scalar_types():
    facts = [(t.size_bits, t.bias, t.min(), t.max(), t.has_bias()) for t in TYPES]
    assert facts == [
        (4, 0, 0, 15, False),
        (8, 0, 0, 255, False),
        (4, 8, -8, 7, True),
        (8, 128, -128, 127, True),
    ]
    assert marlin.query_marlin_supported_quant_types(True, 75) == []
