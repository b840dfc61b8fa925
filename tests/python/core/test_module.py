"""nf.Linear and PackedWeight as PyTorch objects: moving, copying, autocast and gradients."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import needlefish as nf
from operands import random_values, random_weight
from problems import problem
from reference import ACTIVATIONS, Expected, exact_weight, expect, unit_roundoff


def layer_of(p):
    return nf.Linear(p.weight, p.bias.clone())


def test_a_layer_looks_like_nn_linear(device, dtype):
    p = problem(device, dtype, 3, 72, 256)
    layer = layer_of(p)
    assert (layer.in_features, layer.out_features, layer.weight.shape) == (256, 72, (72, 256))
    assert list(dict(layer.named_parameters())) == ["weight", "bias"]
    assert "w4a16-g128" in repr(layer)
    assert "w4a16-g128" in repr(layer.weight)
    p.expected.check(layer(p.x))
    p.expected.check(F.linear(p.x, layer.weight, bias=layer.bias))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_to_moves_between_devices_and_types_and_keeps_the_scales(device, mode):
    q = problem("cpu", torch.float16, 3, 72, 256).q
    layer = nf.Linear(nf.pack(q), torch.ones(72))
    for target, dtype in [
        (device, torch.bfloat16),
        (device, torch.float16),
        ("cpu", torch.float32),
    ]:
        with mode():
            layer.to(target, dtype)
            assert (layer.weight.device.type, layer.weight.dtype) == (target, dtype)
            assert isinstance(layer.weight, torch.nn.Parameter)
            assert layer.weight.unpack() == q
            x = random_values((3, 256), dtype, target)
            expect(x, q, layer.bias).check(layer(x))


def test_a_move_that_changes_nothing_keeps_the_weight(device):
    layer = layer_of(problem(device, torch.float16, 3, 72, 256))
    weight = layer.weight
    assert layer.to(device).half().weight is weight


@pytest.mark.parametrize(
    "action",
    [
        lambda module, state: module.state_dict(),
        lambda module, state: module.load_state_dict(state),
        lambda module, state: module.load_state_dict(state, assign=True),
        lambda module, state: module.to("cpu"),
    ],
    ids=["state_dict", "load_state_dict", "assign", "to"],
)
def test_another_thread_finds_every_parameter_at_any_moment(action):
    q = random_weight("w4a16", 16, 16, torch.float32)
    layer = nf.Linear(nf.pack(q), torch.ones(16))
    experts = nf.Experts(nf.pack([q]), nf.pack([q]), activation="relu")
    modules = torch.nn.Sequential(layer, experts)
    state, seen = modules.state_dict(), set()

    def look(*_):  # At every call and return, which is more often than a thread could.
        seen.add(tuple(map(type, (layer.weight, layer.bias, experts.gate_up, experts.down))))

    look()
    at_rest = set(seen)
    sys.setprofile(look)
    try:
        action(modules, state)
    finally:
        sys.setprofile(None)
    assert seen == at_rest


def test_the_meta_device_and_back(device):
    p = problem(device, torch.float16, 3, 72, 256)
    layer = layer_of(p)
    state = layer.state_dict()
    assert layer.to("meta")(p.x.to("meta")).shape == (3, 72)
    with pytest.raises(ValueError, match="must hold data"):
        layer.to(device)
    with pytest.raises(RuntimeError, match="assign=True"):
        layer.load_state_dict({k: v for k, v in state.items() if k != "bias"}, strict=False)
    layer.to_empty(device=device).load_state_dict(state)
    p.expected.check(layer(p.x))
    layer.to("meta").load_state_dict(state, assign=True)
    p.expected.check(layer(p.x))


def test_copies_are_independent(device):
    p, other = (problem(device, torch.float16, 3, 72, 256) for _ in range(2))
    layer = layer_of(p)
    twin, clone = copy.deepcopy(layer), layer.weight.clone()
    layer.weight.copy_(other.weight)
    assert layer.weight.unpack() == other.q
    assert clone.unpack() == p.q
    assert isinstance(twin.weight, torch.nn.Parameter)
    p.expected.check(twin(p.x))


@pytest.mark.parametrize("default", [torch.float32, torch.float64])
@pytest.mark.parametrize("scheme", ["w4a16-g32", "w8a8-zp", "nvfp4", "w16a16"])
def test_an_empty_weight_takes_a_copy_of_its_model(device, dtype, scheme, default):
    q = nf.quantize(torch.randn(8, 64).to(dtype), scheme)
    weight = nf.pack(q, device, dtype)
    torch.set_default_dtype(default)
    try:
        empties = [torch.empty_like(each, device=device) for each in (weight, weight.to("meta"))]
    finally:
        torch.set_default_dtype(torch.float32)
    assert [empty.copy_(weight).unpack() for empty in empties] == [q, q]


def test_empty_experts_keep_their_order_of_columns(device):
    index = torch.randint(3, (64,), dtype=torch.int32)
    q = random_weight("w4a16-g16", 8, 64, torch.float32, group_index=index, channel_scales="divide")
    weight = nf.pack([q, q], device)
    assert torch.empty_like(weight).copy_(weight).unpack() == [q, q]


@pytest.mark.parametrize("scheme", ["w4a16", "w16a16"])
@pytest.mark.parametrize("how", ["copy_", "load_state_dict"])
def test_backward_refuses_a_weight_that_was_overwritten(device, scheme, how):
    layer, other = (
        nf.Linear(nf.pack(nf.quantize(torch.randn(8, 16).half(), scheme), device)) for _ in range(2)
    )
    y = layer(torch.ones(16, dtype=torch.float16, device=device, requires_grad=True))
    if how == "copy_":
        layer.weight.copy_(other.weight)
    else:
        layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("part", [lambda experts: experts, lambda experts: experts[1]])
def test_backward_refuses_an_expert_that_was_overwritten(part):
    experts = nf.pack([random_weight("w4a16", 8, 16, torch.float16)] * 2)
    y = nf.linear(torch.ones(16, requires_grad=True), experts[1])
    part(experts).copy_(part(experts.clone()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_from_inference_mode_loads_in_it():
    q = random_weight("w4a16", 8, 16, torch.float16)
    with torch.inference_mode():
        layer = nf.Linear(nf.pack(random_weight("w4a16", 8, 16, torch.float16)))
        layer.load_state_dict(nf.Linear(nf.pack(q)).state_dict())
    assert layer.weight.unpack() == q


def test_detaching_in_inference_mode():
    p = problem("cpu", torch.float16, 3, 72, 256)
    weight = p.weight
    with torch.inference_mode():
        p.expected.check(nf.Linear(weight.detach(), p.bias)(p.x))
        assert weight.data.unpack() == p.q


def test_sharing_memory_between_processes():
    p = problem("cpu", torch.float16, 3, 72, 256)
    layer = layer_of(p).share_memory()
    assert layer.weight.is_shared()
    p.expected.check(layer(p.x))


def test_the_way_that_accelerate_rebuilds_a_parameter(device):
    p = problem("cpu", torch.float16, 3, 72, 256)
    weight = layer_of(p).weight
    assert type(weight)(weight, requires_grad=False).to(device).unpack() == p.q


def test_the_weight_stays_frozen():
    layer = layer_of(problem("cpu", torch.float32, 3, 72, 256)).requires_grad_()
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (False, True)


def test_autocast(device):
    p = problem(device, torch.bfloat16, 3, 72, 256)
    x, bias = p.x.float().requires_grad_(), p.bias.float()
    with torch.autocast(device, torch.bfloat16):
        outputs = [nf.linear(x, p.weight, bias), nf.linear(x.detach(), p.weight, bias)]
    for y in outputs:
        assert y.dtype == torch.bfloat16
        p.expected.check(y)
    outputs[0].sum().backward()
    assert x.grad.dtype == torch.float32


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients(device, activation):
    dtype = torch.float32 if device == "cpu" else torch.float16
    p = problem(device, dtype, 6, 72, 256, activation=activation, exact=True)
    x, bias = p.x.reshape(2, 3, 256).clone().requires_grad_(), p.bias.clone().requires_grad_()
    y = nf.linear(x, p.weight, bias, activation)
    assert torch.equal(y.flatten(0, 1), p.linear())
    grad = random_values(y.shape, dtype, device, exact=True)
    y.backward(grad)

    w = exact_weight(p.q, device)
    sums = (x.detach().double() @ w.T + p.bias.double()).requires_grad_()
    (grad_sums,) = torch.autograd.grad(ACTIVATIONS[activation](sums), sums, grad.double())
    # Slopes are at most 1.13 and curvatures 0.8. The sums, the slope's product and the result each
    # round to dtype, and so may the parts of a split sum; all else is float32.
    u = unit_roundoff(dtype)
    error = grad.double().abs() * (0.8 * u * sums.detach().abs() + 1.13 * (3 * u + 80 * 2.0**-23))
    Expected(grad_sums @ w, error @ w.abs()).check(x.grad)
    Expected(grad_sums.sum((0, 1)), error.sum((0, 1))).check(bias.grad)


@pytest.mark.parametrize("shares", [False, True])
def test_gradients_pass_straight_through_the_rounding_of_x(device, shares):
    p = problem(device, torch.float16, 3, 72, 256, "w4a8", activation="relu", exact=True)
    x = p.x.clone().requires_grad_()
    y = nf.linear(nf.quantize_activations(x, p.weight) if shares else x, p.weight, p.bias, "relu")
    p.expected.check(y)
    y.sum().backward()
    expected = (y > 0).double() @ exact_weight(p.q, device)
    Expected(expected, unit_roundoff(torch.float16) * expected.abs()).check(x.grad)


def test_autocast_with_quantised_activations(device):
    p = problem(device, torch.bfloat16, 3, 72, 256, "w8a8-azp")
    x, bias = p.x.float(), p.bias.float()
    with torch.autocast(device, torch.bfloat16):
        outputs = [nf.linear(v, p.weight, bias) for v in (x, nf.quantize_activations(x, p.weight))]
    for y in outputs:
        assert y.dtype == torch.bfloat16
        p.expected.check(y)


def test_a_bias_alone_gets_its_gradient():
    p = problem("cpu", torch.float32, 3, 72, 256)
    bias = p.bias.clone().requires_grad_()
    nf.linear(p.x[0], p.weight, bias).sum().backward()
    assert torch.equal(bias.grad, torch.ones(72))


def test_forward_mode_is_refused_rather_than_dropped():
    p = problem("cpu", torch.float32, 3, 72, 256)
    with forward_ad.dual_level():
        p.expected.check(p.linear())
        with pytest.raises(NotImplementedError, match="reverse-mode"):
            nf.linear(forward_ad.make_dual(p.x, torch.ones_like(p.x)), p.weight)
    with pytest.raises(NotImplementedError, match="reverse-mode"):
        torch.func.jvp(lambda x: nf.linear(x, p.weight), (p.x,), (p.x,))


def test_vmap_keeps_the_gradient():
    p = problem("cpu", torch.float32, 3, 72, 256, exact=True)
    weight, x = p.weight, p.x.T.clone().requires_grad_()
    y = torch.vmap(lambda row: nf.linear(row, weight, p.bias), in_dims=1)(x)
    p.expected.check(y)
    y.sum().backward()
    Expected(exact_weight(p.q).sum(0).expand(3, -1), 0.0).check(x.grad.T)
    with pytest.raises(NotImplementedError, match="batch x alone"):
        torch.vmap(lambda bias: nf.linear(p.x, weight, bias))(p.bias.expand(2, -1))
