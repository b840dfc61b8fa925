"""torch.compile, torch.export and the operators' contracts."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import needlefish as nf
from operands import random_values, random_weight
from problems import ops, problem

DTYPE = torch.bfloat16


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class TwoLayers(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first, self.second = (
            nf.Linear(nf.pack(random_weight("w4a16-g128", n, k, DTYPE), device), bias)
            for n, k, bias in [(384, 256, random_values((384,), DTYPE, device)), (72, 384, None)]
        )

    def forward(self, x):
        return F.linear(self.first(x), self.second.weight)


def test_one_graph_serves_every_m(device):
    model = TwoLayers(device)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for m in [5, 2, 33, 257]:
        x = random_values((m, 256), DTYPE, device)
        torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(compiled(x), model(x))
    assert counter.frame_count == 1


def test_everything_dynamic_with_the_weight_as_an_argument(device):
    compiled = torch.compile(nf.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(3, 72, 256), (40, 72, 256), (3, 80, 384)]:
        p = problem(device, DTYPE, *shape, activation="relu")
        assert torch.equal(compiled(p.x, p.weight, p.bias, "relu"), p.linear())


def test_a_compiled_model_still_moves_and_loads(device):
    model, other = TwoLayers("cpu"), TwoLayers(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(random_values((3, 256), DTYPE, "cpu"))
    model.half().to(device, DTYPE).load_state_dict(other.state_dict())
    x = random_values((3, 256), DTYPE, device)
    assert torch.equal(compiled(x), other(x))


@pytest.mark.parametrize("experts", [False, True])
def test_compiled_code_never_reads_a_weight_that_it_has_overwritten(experts):
    old, new = (random_weight("w4a16", 8, 16, torch.float16) for _ in range(2))
    weight, source = (nf.pack([q] if experts else q) for q in (old, new))
    x, offsets = torch.randn(2, 16), torch.tensor([2], dtype=torch.int32)

    def product(weight):
        return nf.grouped_linear(x, weight, offsets) if experts else nf.linear(x, weight)

    def swap(weight, source):
        before = product(weight)
        weight.copy_(source)
        return before, product(weight)

    with pytest.raises(RuntimeError, match="cannot be written in traced code"):
        torch.compile(swap, backend="aot_eager", fullgraph=True)(weight, source)


def test_compiled_gradients_and_autocast(device):
    model = TwoLayers(device)
    x = random_values((3, 256), torch.float32, device).requires_grad_()
    results = []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, DTYPE):
            y = run(x)
        results.append((y, *torch.autograd.grad(y.sum(), x)))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    model = TwoLayers(device)
    example = random_values((3, 256), DTYPE, device)
    program = torch.export.export(
        model, (example,), dynamic_shapes=({0: torch.export.Dim("m")},), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = random_values((33, 256), DTYPE, device).requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x)
    for version in (program, program.run_decompositions(), torch.export.load(file)):
        y = version.module()(x)
        assert torch.equal(y, model(x))
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], gradient)


def test_opcheck(device):
    p = problem(device, DTYPE, 3, 72, 256)
    x, bias, packed, layout = p.x.clone(), p.bias.clone(), p.weight._bytes, p.weight._layout
    torch.library.opcheck(ops._linear_forward.default, (x, packed, layout, 72, None, None, False))
    torch.library.opcheck(ops._dense_weight.default, (packed, layout, 72, 256, DTYPE))
    x, bias = x.requires_grad_(), bias.requires_grad_()
    torch.library.opcheck(ops.linear.default, (x, packed, layout, 72, bias, "relu", False))


class SharedInput(torch.nn.Module):
    """Two layers on one pass of the quantiser, and a third that makes its own."""

    def __init__(self, device, scheme):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            nf.Linear(nf.pack(random_weight(scheme, 72, 256, DTYPE), device)) for _ in range(3)
        )

    def forward(self, x):
        first, second, third = self.layers
        shared = nf.quantize_activations(x, first.weight)
        return torch.cat((first(shared), second(shared), third(x)), -1)


each_kind_of_token = pytest.mark.parametrize("scheme", ["w8a8-azp", "wfp8afp8-b128x128-ag128"])


@each_kind_of_token
def test_quantised_activations_in_one_graph_for_every_m(device, scheme):
    model = SharedInput(device, scheme)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    example = random_values((3, 256), DTYPE, device)
    program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("m")},))
    for m in [5, 2, 40]:
        x = random_values((m, 256), DTYPE, device).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        y, expected = compiled(x), model(x)
        assert torch.equal(y, expected)
        assert torch.equal(*(torch.autograd.grad(v.sum(), x)[0] for v in (y, expected)))
        assert torch.equal(program.module()(x), expected)
    assert counter.frame_count == 1


@each_kind_of_token
def test_opcheck_with_quantised_activations(device, scheme):
    p = problem(device, DTYPE, 3, 72, 256, scheme)
    x, bias, weight = p.x.clone(), p.bias.clone(), (p.weight._bytes, p.weight._layout)
    # The check of schemas compares operands with allclose, which has no FP8.
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += [] if "afp8" in scheme else ["test_schema"]
    torch.library.opcheck(ops.quantize_activations.default, (x, *weight))
    codes, *tokens = ops.quantize_activations(x, *weight)
    arguments = (codes, *weight, 72, bias, "relu", False, *tokens, DTYPE)
    torch.library.opcheck(ops._linear_codes_forward.default, (*arguments, None), test_utils=checks)
    bias.requires_grad_()
    torch.library.opcheck(
        ops.linear_codes.default, (*arguments, x.requires_grad_()), test_utils=checks
    )


def test_operators_that_are_never_traced_keep_to_their_schemas():
    p = problem("cpu", DTYPE, 3, 8, 64, "w4a16-g32-zp")
    fields, packed, layout = p.q._operands(), p.weight._bytes, p.weight._layout
    for operator, arguments in [
        (ops._validate, fields),
        (ops._quantize, (p.x, "w4a16-zp")),
        (ops._dequantize, (*fields, DTYPE)),
        (ops._pack, (*fields, "cpu")),
        (ops._unpack, (packed, layout)),
        (ops._pack_bits, ("w4a16", p.q.codes)),
        (ops._unpack_bits, ("w4a16", p.q.codes, 128)),
        (ops._linear_into, (p.x.new_zeros(3, 8), p.x, packed, layout, None, None, None)),
    ]:
        torch.library.opcheck(operator.default, arguments, test_utils="test_schema")
