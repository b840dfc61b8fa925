"""What only a GPU has: graphs, streams, overlapping launches and its own memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import needlefish as nf
from operands import random_values, random_weight
from problems import Problem, capture, problem
from reference import Expected

pytestmark = pytest.mark.gpu

BATCHES = [1, 16, 300]
MIB = 2**20


def first_call_inside_a_capture():
    p = problem("cuda", torch.bfloat16, 5, 72, 232, exact=True)
    x, weight = p.x.T.contiguous().T, p.weight  # The helper kernel is new too.
    graph, y = capture(lambda: nf.linear(x, weight, p.bias))
    graph.replay()
    p.expected.check(y)


def run_alone(function, **variables):
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]
    code = f"import sys; sys.path[:0] = {folders!r}; import test_gpu; "
    code += f"test_gpu.{function.__name__}()"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, check=True, timeout=120
    )


def test_a_process_makes_its_first_call_inside_a_capture(tmp_path):
    run_alone(first_call_inside_a_capture, NEEDLEFISH_CACHE_DIR=str(tmp_path))
    assert any(tmp_path.iterdir())


def calls_inside_a_green_context():
    problems = [problem("cuda", torch.bfloat16, m, 1408, 1024, exact=True) for m in BATCHES]
    for p in problems:
        p.check()  # Loads the kernel in the primary context.
    green = torch.cuda.green_contexts.GreenContext.create(32, 0)
    green.set_context()
    for p in problems:
        x = torch.zeros_like(p.x)
        torch.cuda._sleep(20_000_000)
        p.expected.check(nf.linear(x.copy_(p.x), p.weight, p.bias))
    green.pop_context()


def test_work_is_queued_in_the_current_context():
    run_alone(calls_inside_a_green_context)


@pytest.mark.parametrize("m", BATCHES)
def test_replay_after_freed_memory_was_overwritten(m):
    p = problem("cuda", torch.bfloat16, m, 1408, 1024, exact=True)
    x, weight = p.x.new_zeros(m * 1024 + 1)[1:].view(m, 1024), p.weight  # Unaligned: needs scratch.
    graph, y = capture(lambda: nf.linear(x, weight, p.bias))
    for _ in range(2):
        litter = [torch.full((2**size,), torch.nan, device="cuda") for size in range(7, 24)]
        nf.linear(torch.full_like(p.x, torch.nan).T.contiguous().T, weight)
        del litter
        x.copy_(p.x)
        y.fill_(torch.nan)
        graph.replay()
        p.expected.check(y)
        torch.cuda.empty_cache()


def test_a_graph_sees_weights_that_were_loaded_or_copied_in_place():
    old, loaded, copied = (
        problem("cuda", torch.bfloat16, 16, 72, 256, exact=True) for _ in range(3)
    )
    layer = nf.Linear(old.weight, old.bias.clone())
    graph, y = capture(lambda: layer(old.x))

    layer.load_state_dict(nf.Linear(nf.pack(loaded.q), loaded.bias.cpu()).state_dict())
    graph.replay()
    Problem(old.x, loaded.q, loaded.bias, exact=True).expected.check(y)

    layer.weight.copy_(nf.pack(copied.q))
    graph.replay()
    Problem(old.x, copied.q, loaded.bias, exact=True).expected.check(y)


def test_no_rows_launch_nothing():
    p = problem("cuda", torch.bfloat16, 0, 72, 232)
    weight = p.weight
    with pytest.warns(UserWarning, match="Graph is empty"):
        capture(lambda: nf.linear(p.x, weight, p.bias))


@pytest.mark.parametrize("m", BATCHES)
def test_operands_written_by_the_previous_kernel(m):
    """In a graph nothing comes between launches, so a kernel that reads too early sees old data."""
    versions = [problem("cuda", torch.bfloat16, m, 4096, 2048, exact=True) for _ in range(2)]
    sources = [(p.weight._bytes, p.x, p.bias) for p in versions]
    weight, x, bias = versions[0].weight.clone(), versions[0].x.clone(), versions[0].bias.clone()

    def alternate():
        outputs = []
        for step in range(12):
            writes = list(zip((weight._bytes, x, bias), sources[step % 2], strict=True))
            for target, source in writes[step % 3 :] + writes[: step % 3]:  # Each is last in turn.
                torch.mul(source, 1, out=target)  # A kernel, where copy_ would be a memcpy.
            outputs.append(nf.linear(x, weight, bias))
        return outputs

    eager = alternate()
    graph, replayed = capture(alternate)
    graph.replay()
    for step, y in enumerate(eager + replayed):
        versions[step % 2].expected.check(y, f"step {step}")


@pytest.mark.parametrize("m", BATCHES)
def test_a_chain_of_layers_that_reuses_its_memory(m):
    """Each call reads the last one's output, and writes where the last one was reading."""
    weight = nf.pack(nf.quantize(torch.randn(2048, 2048) / 2048**0.5, "w4a16-g128"), "cuda")
    x = random_values((m, 2048), torch.bfloat16, "cuda")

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


@pytest.mark.parametrize(("m", "k"), [(63, 4096), (64, 4096), (70, 4100), (64, 49152), (64, 49160)])
def test_act_order_on_both_sides_of_each_limit_on_gathering_in_shared_memory(m, k):
    index = (torch.randperm(k) // 128).int()
    p = problem("cuda", torch.bfloat16, m, 24, k, exact=True, group_index=index)
    p.x = p.x.clone(memory_format=torch.contiguous_format)
    p.check()


def test_work_is_queued_on_the_current_stream():
    p = problem("cuda", torch.bfloat16, 16, 72, 256, exact=True)
    p.check()  # Compiles, which would otherwise outlast the delay.
    x = torch.zeros_like(p.x)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        x.copy_(p.x)
        y = nf.linear(x, p.weight, p.bias)
    stream.synchronize()
    p.expected.check(y)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    p = problem("cuda:1", torch.bfloat16, 16, 72, 256, exact=True)
    p.expected.check(nf.linear(p.x, nf.pack(p.q, "cuda:0").to("cuda:1"), p.bias))
    assert torch.cuda.current_device() == 0


def extra_bytes(x, weight):
    """The most that a call holds beside its output, and the output's size."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    y = nf.linear(x, weight)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - y.nbytes, y.nbytes


@pytest.mark.parametrize("m", [1, 64, 2048])
def test_scratch_is_small_and_an_aligned_x_is_not_copied(m):
    weight = nf.pack(random_weight("w4a16-g128", 4096, 8192, torch.bfloat16), "cuda")
    wide = random_values((m, 2 * 8192), torch.bfloat16, "cuda")
    aligned, unaligned = wide[:, 8:8200], wide[:, 1:8193]
    scratch, output = extra_bytes(unaligned, weight)
    assert extra_bytes(aligned, weight)[0] <= scratch - aligned.nbytes
    assert scratch <= 3 * (unaligned.nbytes + output) + 16 * MIB


# With an odd size, x goes through the helper kernel, or y through the unaligned stores.
@pytest.mark.parametrize(("n", "k"), [(64, 4096), (64, 4097), (4096, 256), (4097, 256)])
def test_more_than_two_to_the_31_elements(n, k):
    if torch.cuda.mem_get_info()[1] < 24 * 1024 * MIB:
        pytest.skip("needs 24 GiB of GPU memory")
    period = 509  # A prime, so that an offset that wraps round lands on a different row.
    repeats = 2**31 // (period * max(n, k)) + 2
    p = problem("cuda", torch.bfloat16, period, n, k, exact=True)
    y = nf.linear(p.x.repeat(repeats, 1), p.weight, p.bias).view(repeats, period, n)
    for first in range(0, repeats, 64):
        part = y[first : first + 64]
        Expected(p.expected.value.expand(part.shape), 0.0).check(part, f"from repeat {first}")
    del y, part
    torch.cuda.empty_cache()
