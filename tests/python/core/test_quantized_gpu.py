"""Quantised activations where only a GPU can go wrong: graphs, overlapping launches, huge sizes."""

import pytest
import torch

import needlefish as nf
from operands import random_values
from problems import Problem, capture, problem
from reference import Expected

pytestmark = pytest.mark.gpu

# A kernel for each M, and between them every kind of value that the quantiser hands on.
CASES = [(1, "w4a8-g128"), (16, "w8a8-azp"), (40, "w8a8-t-as"), (300, "wfp8afp8-b128x128-ag128")]

each_case = pytest.mark.parametrize(("m", "scheme"), CASES)


@each_case
def test_replay_after_freed_memory_was_overwritten(m, scheme):
    p = problem("cuda", torch.bfloat16, m, 1408, 1024, scheme, exact=True)
    x, weight = torch.zeros_like(p.x), p.weight

    def both_ways():
        return [nf.linear(v, weight, p.bias) for v in (x, nf.quantize_activations(x, weight))]

    graph, outputs = capture(both_ways)
    for _ in range(2):
        litter = [torch.full((2**size,), torch.nan, device="cuda") for size in range(7, 24)]
        nf.linear(torch.full_like(p.x, torch.nan), weight)
        del litter
        x.copy_(p.x)
        for y in outputs:
            y.fill_(torch.nan)
        graph.replay()
        for y in outputs:
            p.expected.check(y)
        torch.cuda.empty_cache()


def test_a_graph_sees_a_static_scale_that_was_loaded_in_place():
    old, new = (problem("cuda", torch.bfloat16, 16, 72, 256, "w8a8-t-as") for _ in range(2))
    layer = nf.Linear(old.weight)
    graph, y = capture(lambda: layer(old.x))
    layer.load_state_dict(nf.Linear(nf.pack(new.q)).state_dict())
    graph.replay()
    Problem(old.x, new.q).expected.check(y)


def test_no_rows_launch_nothing():
    p = problem("cuda", torch.bfloat16, 0, 72, 232, "w4a8")
    weight = p.weight
    with pytest.warns(UserWarning, match="Graph is empty"):
        capture(lambda: [nf.linear(x, weight) for x in (p.x, nf.quantize_activations(p.x, weight))])


@pytest.mark.parametrize("prequantized", [False, True])
@each_case
def test_operands_written_by_the_previous_kernel(m, scheme, prequantized):
    """In a graph nothing comes between launches, so a kernel that reads too early sees old data."""
    versions = [
        problem("cuda", torch.bfloat16, m, 1408, 1024, scheme, prequantized=prequantized)
        for _ in range(3)
    ]

    def tensors_of(p):
        x = p.operand
        parts = [x.codes.view(torch.int8), x.scales, x.zero_points] if prequantized else [x]
        return [p.weight._bytes, p.bias, *(part for part in parts if part is not None)]

    *sources, targets = map(tensors_of, versions)

    def alternate():
        outputs = []
        for step in range(4 * len(targets)):
            writes, turn = list(zip(targets, sources[step % 2], strict=True)), step % len(targets)
            for target, source in writes[turn:] + writes[:turn]:  # Each is last in turn.
                torch.mul(source, 1, out=target)  # A kernel, where copy_ would be a memcpy.
            outputs.append(versions[-1].linear())
        return outputs

    alternate()
    graph, outputs = capture(alternate)
    graph.replay()
    for step, y in enumerate(outputs):
        versions[step % 2].expected.check(y, f"step {step}")


@each_case
def test_a_chain_of_layers_that_reuses_its_memory(m, scheme):
    """Each call's quantiser writes where the last call's product was reading."""
    dense = torch.randn(2048, 2048) / 2048**0.5
    q = nf.quantize(dense, scheme, input_scale=0.03 if "-as" in scheme else None)
    weight, x = nf.pack(q, "cuda"), random_values((m, 2048), torch.bfloat16, "cuda")

    def chain(between_calls=lambda: None):
        y = x
        for _ in range(8):
            y = nf.linear(y, weight)
            between_calls()
        return y

    expected = chain(torch.cuda.synchronize)
    graph, y = capture(chain)
    for _ in range(10):
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.parametrize(
    ("n", "k", "scheme"), [(64, 4097, "wfp8afp8-b128x128-ag128"), (4096, 256, "w8a8-azp")]
)
def test_more_than_two_to_the_31_elements(n, k, scheme):
    if torch.cuda.mem_get_info()[1] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    period = 509  # A prime, so that an offset that wraps round lands on a different row.
    repeats = 2**31 // (period * max(n, k)) + 2
    p = problem("cuda", torch.bfloat16, period, n, k, scheme, exact=True)
    y = nf.linear(p.x.repeat(repeats, 1), p.weight, p.bias).view(repeats, period, n)
    for first in range(0, repeats, 64):
        part = y[first : first + 64]
        Expected(p.expected.value.expand(part.shape), 0.0).check(part, f"from repeat {first}")
    del y, part
    torch.cuda.empty_cache()
