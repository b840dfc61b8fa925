import gc

import pytest
import torch

import needlefish as nf

pytest.register_assert_rewrite(
    "checkpoint_files", "edge_models", "expert_problems", "problems", "raw_gemms", "reference"
)

gc.set_threshold(200_000)  # Each full collection must visit all that PyTorch and Transformers hold.

CPU_TYPES = [torch.float32, torch.float16, torch.bfloat16]
GPU_TYPES = [torch.float16, torch.bfloat16]


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on each, and with `dtype` too, in each type it supports."""
    if "device" not in metafunc.fixturenames:
        return
    if "dtype" in metafunc.fixturenames:
        cases = [pytest.param("cpu", t, id=f"cpu-{t}") for t in CPU_TYPES]
        cases += [pytest.param("cuda", t, id=f"cuda-{t}", marks=pytest.mark.gpu) for t in GPU_TYPES]
        metafunc.parametrize(("device", "dtype"), cases)
    else:
        metafunc.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def _one_thread():
    """For thousands of tiny operations, each of which would wait for a thread on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def _batch_invariant():
    nf.set_batch_invariant(True)
    yield
    nf.set_batch_invariant(False)
