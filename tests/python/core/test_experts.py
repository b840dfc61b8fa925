"""grouped_linear and Experts."""

import copy
import io
import re
from dataclasses import replace

import pytest
import torch

import needlefish as nf
from expert_problems import grouped_problem, offsets_of, random_experts
from operands import DECODERS, ROADS, random_weight

COUNTS = [3, 0, 1, 29, 0, 9]
DENSE = [*DECODERS, *ROADS]


def check_grouped(experts, counts, dtype=torch.float32, activation=None, exact=False, spare=0):
    p = grouped_problem("cpu", dtype, experts, counts, activation, exact, spare)
    p.expected.check(p.grouped_linear())


def block(activation="swiglu", dtype=torch.float32, scheme="w4a16-g32", count=4):
    inner = 48 if activation == "relu" else 24
    return nf.Experts(
        nf.pack(random_experts(scheme, count, 48, 64)),
        nf.pack(random_experts(scheme, count, 40, inner)),
        torch.randn(count, 48, dtype=dtype),
        torch.randn(count, 40, dtype=dtype),
        activation=activation,
    )


def block_and_operands(device, *batches):
    dtype = torch.float32 if device == "cpu" else torch.float16
    operands = ([t.to(device) for t in routed(tokens, dtype)] for tokens in batches)
    return block(dtype=dtype).to(device), *operands


def routed(tokens, dtype=torch.float32, choices=3):
    x = torch.randn(tokens, 64, dtype=dtype)
    return x, torch.randint(-1, 5, (tokens, choices)), torch.rand(tokens, choices)


@pytest.mark.parametrize("scheme", [*DENSE, "w4a16-g32-2of4"])
@pytest.mark.parametrize("exact", [True, False])
def test_each_expert_multiplies_its_own_rows(scheme, exact):
    experts = random_experts(scheme, len(COUNTS), 72, 392, exact=exact)
    check_grouped(experts, COUNTS, torch.bfloat16, exact=exact, spare=2)


@pytest.mark.parametrize("scheme", ROADS)
def test_x_may_come_quantised(device, scheme):
    experts = random_experts(scheme, len(COUNTS), 72, 392, torch.bfloat16)
    p = grouped_problem(device, torch.bfloat16, experts, COUNTS, spare=2)
    y = replace(p, prequantized=True).grouped_linear()
    p.expected.check(y)
    assert torch.equal(y, p.grouped_linear())


def test_codes_compile_follow_autocast_and_pass_gradients_to_their_source(device):
    weight = nf.pack(random_experts("wfp8afp8-b128x128-ag128", n=128, k=256), device)
    x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
    offsets, first = offsets_of([1, 0, 4, 3]).to(device), weight[0]

    def call(x):
        return nf.grouped_linear(nf.quantize_activations(x, first), weight, offsets)

    y = torch.compile(call, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, nf.grouped_linear(x, weight, offsets))
    tokens = nf.quantize_activations(x, first)
    with torch.autocast(device, torch.float16):
        assert nf.grouped_linear(tokens, weight, offsets).dtype == torch.float16
    outputs = call(x.requires_grad_()), nf.grouped_linear(x, weight, offsets)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in outputs))


@pytest.mark.parametrize("counts", [[0, 0, 0], [0, 0, 700], [1, 1, 1], [5]])
def test_any_expert_may_be_empty(counts):
    check_grouped(random_experts(count=len(counts)), counts, activation="gelu", spare=1)


def test_no_rows():
    y = nf.grouped_linear(torch.empty(0, 64), nf.pack(random_experts()), offsets_of([0] * 4))
    assert y.shape == (0, 48)


def test_experts_with_more_rows_than_are_prepared_at_once():
    check_grouped(random_experts(n=8, k=4096, exact=True), [700, 2, 300, 520], exact=True)


@pytest.mark.parametrize("scheme", ["w4a16-g128-zp", "w4a8-g128"])
def test_each_expert_has_its_own_act_order(scheme):
    regular = torch.randperm(512, dtype=torch.int32) // 128
    uneven = torch.randint(4, (512,), dtype=torch.int32)
    experts = [
        random_weight(scheme, 40, 512, torch.float16, group_index=index, groups=4)
        for index in (regular, uneven, torch.zeros_like(regular))
    ]
    check_grouped(experts, [2, 20, 1])
    assert nf.pack(experts).unpack() == experts
    for_gpu, layout = nf._core.packing.pack_experts_on_host(experts, "cuda")
    rows = for_gpu[:, : torch.ops.needlefish._packed_bytes(layout)]
    assert [nf._core.operators.unpack(row, layout) for row in rows] == experts


def test_the_number_of_threads_changes_no_bit(request):
    weight = nf.pack(random_experts(count=len(COUNTS), n=520, k=512))
    x = torch.randn(sum(COUNTS), 512)
    y = nf.grouped_linear(x, weight, offsets_of(COUNTS))
    request.getfixturevalue("_one_thread")
    assert torch.equal(y, nf.grouped_linear(x, weight, offsets_of(COUNTS)))


def test_an_expert_is_a_view_that_linear_takes():
    experts = random_experts()
    weight, x = nf.pack(experts), torch.randn(3, 64)
    assert weight.shape == (4, 48, 64)
    assert torch.equal(nf.linear(x, weight[-1]), nf.linear(x, nf.pack(experts[3])))
    weight[0].copy_(weight[2])
    assert weight.unpack() == [experts[2], *experts[1:]]


def test_experts_are_indexed_like_a_list():
    experts = random_experts()
    weight = nf.pack(experts)
    assert [each.unpack() for each in weight] == experts
    for index in (True, torch.tensor(2), -4):
        assert weight[index].unpack() == experts[index]
    for index in (4, -5, 10**30):
        with pytest.raises(IndexError, match=f"4 experts, got the index {index}"):
            weight[index]
    with pytest.raises(TypeError, match="one integer, got slice"):
        weight[:2]


@pytest.mark.parametrize("ends", [[3, 2, 4, 5], [-1, 2, 4, 5], [1, 2, 3, 6], [0, 0, 0, 2**31 - 1]])
def test_offsets_must_rise_and_stay_within_x(ends):
    with pytest.raises(ValueError, match=r"offsets must not decrease.* 5 rows"):
        nf.grouped_linear(torch.ones(5, 64), nf.pack(random_experts()), torch.tensor(ends).int())


def test_bad_operands_are_named():
    experts, x, offsets = random_experts(), torch.ones(4, 64), offsets_of([1] * 4)
    weight = nf.pack(experts)
    with_index = replace(experts[1], group_index=torch.zeros(64, dtype=torch.int32))
    hidden, indices, weights = routed(2)
    cases = {
        "offsets must be int32, got int64": lambda: nf.grouped_linear(x, weight, offsets.long()),
        "offsets must be [E] = [4], got [3]": lambda: nf.grouped_linear(x, weight, offsets[1:]),
        "bias must be [E, N] = [4, 48]": lambda: nf.grouped_linear(x, weight, offsets, x[0, :48]),
        "K = 64, got [4, 8]": lambda: nf.grouped_linear(x[:, :8], weight, offsets),
        "packed from a list": lambda: nf.grouped_linear(x, weight[0], offsets),
        "call grouped_linear": lambda: nf.linear(x, weight),
        "Linear: weight must be [N, K]": lambda: nf.Linear(weight),
        "at least one expert": lambda: nf.pack([]),
        "from 1 to 4096 experts": lambda: nf.pack(experts[:1] * 4097),
        "0 and 1 must agree on N": lambda: nf.pack([experts[0], experts[1][:8]]),
        "agree on having a group_index": lambda: nf.pack([experts[0], with_index]),
        "agree on the scheme": lambda: nf.pack([experts[0], *random_experts("w8a16-g32")]),
        "the shape [4, 48, 64]": lambda: weight.copy_(weight[0]),
        "down must be [E = 4, N, K = 24]": lambda: nf.Experts(weight, weight),
        "from 0 to 3, or -1 or 4": lambda: block()(hidden, indices + 6, weights),
        "top_k_index must be int64": lambda: block()(hidden, indices.int(), weights),
        "top_k_weights must be [..., k] = [2, 3]": lambda: block()(hidden, indices, weights[:1]),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_clamped", "relu"])
@pytest.mark.usefixtures("_batch_invariant")
def test_a_block_is_the_weighted_sum_of_each_tokens_experts(activation, dtype):
    experts = block(activation, dtype)
    x, indices, weights = routed(21, dtype)
    terms = torch.zeros(21, 3, 40, dtype=torch.float64)
    for e in range(4):
        hidden = nf.linear(x, experts.gate_up[e], experts.gate_up_bias[e], activation)
        outputs = nf.linear(hidden, experts.down[e], experts.down_bias[e])
        terms += (indices == e)[..., None] * outputs[:, None].double() * weights[..., None]
    error = (experts(x, indices, weights) - terms.sum(1)).abs()
    bound = 2.0**-21 * terms.abs().sum(1) + torch.finfo(dtype).eps / 2 * terms.sum(1).abs()
    assert (error <= bound).all()


def test_a_block_takes_batches_views_and_nothing():
    experts, operands = block(), routed(12)
    y = experts(*operands)
    views = [t.T.contiguous().T.unflatten(0, (3, 4)) for t in operands]
    assert torch.equal(experts(*views), y.view(3, 4, 40))
    assert experts(*routed(0)).shape == (0, 40)
    assert torch.equal(experts(*routed(2, choices=0)), torch.zeros(2, 40))


def test_a_block_copies_and_saves():
    experts, operands = block(), routed(5)
    file = io.BytesIO()
    torch.save(experts, file)
    file.seek(0)
    loaded, rebuilt = block(), block().to("meta").to_empty(device="cpu")
    for target in (loaded, rebuilt):
        target.load_state_dict(experts.state_dict())
    with torch.serialization.safe_globals([set]):
        for other in (copy.deepcopy(experts), torch.load(file), loaded, rebuilt):
            assert torch.equal(other(*operands), experts(*operands))
    assert {"gate_up.3.codes", "down.0.format", "down_bias"} <= experts.state_dict().keys()


@pytest.mark.parametrize(("count", "message"), [(3, r"gate_up\.3: .*present"), (5, r"gate_up\.4")])
def test_a_state_dict_must_have_as_many_experts(count, message):
    with pytest.raises(RuntimeError, match=message):
        block().load_state_dict(block(count=count).state_dict())


def test_a_block_compiles_for_any_number_of_tokens(device):
    experts, *batches = block_and_operands(device, 5, 9)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for operands in batches:
        assert torch.equal(compiled(*operands), experts(*operands))


def test_autocast_casts_x_and_the_biases(device):
    experts, (x, indices, weights) = block_and_operands(device, 5)
    with torch.autocast(device, torch.bfloat16):
        y = experts(x, indices, weights)
    assert torch.equal(y, experts.bfloat16()(x.bfloat16(), indices, weights))


def test_the_operators_pass_opcheck(device):
    experts, (x, indices, weights) = block_and_operands(device, 5)
    offsets = offsets_of([1, 0, 2, 2]).to(device)
    first, second = ((w._bytes, w._layout) for w in (experts.gate_up, experts.down))
    ops = torch.ops.needlefish
    torch.library.opcheck(ops.grouped_linear.default, (x, *first, offsets, None, "geglu", False))
    torch.library.opcheck(
        ops.expert_block.default,
        (x, indices, weights, *first, None, *second, None, "swiglu", False),
    )
