"""vLLM runs only in other processes. Tests compare what those return with the library alone."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

ON_THE_CPU = {
    # PyPI's vLLM is built for CUDA. With no visible GPU it keeps Triton, which we interpret.
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
ENVIRONMENT = {
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
    ),
    "VLLM_CACHE_ROOT": os.getenv("VLLM_CACHE_ROOT", str(Path(sys.prefix, "vllm-cache"))),
}


def pytest_configure(config):
    if config.getoption("markexpr") != "gpu":
        os.environ.update(ON_THE_CPU)
    os.environ.update(ENVIRONMENT)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and -m gpu")


class Ranks:
    """Processes that last, since each takes long to import vLLM."""

    def __init__(self, count):
        self.count = count
        spawn = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, spawn) for _ in range(count)]

    def __call__(self, function, *args, **kwargs):
        """Calls the function of in_rank.py that has this name, and returns each rank's result."""
        return self._results([pool.submit(_call, function, args, kwargs) for pool in self._pools])

    def join(self, rendezvous):
        self._results(
            [
                pool.submit(_call, "join", (rank, self.count, rendezvous), {})
                for rank, pool in enumerate(self._pools)
            ]
        )

    def close(self):
        for pool in self._pools:
            pool.shutdown()

    @staticmethod
    def _results(futures):
        return [future.result() for future in futures]


def _call(function, args, kwargs):
    import in_rank

    return getattr(in_rank, function)(*args, **kwargs)


def _joined(count, tmp_path_factory):
    ranks = Ranks(count)
    ranks.join(tmp_path_factory.mktemp("ranks") / "rendezvous")
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    yield from _joined(1, tmp_path_factory)


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    yield from _joined(2, tmp_path_factory)


@pytest.fixture(params=["one_rank", "two_ranks"])
def ranks(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def engine_process():
    """For whole engines, which make their own process groups."""
    process = Ranks(1)
    yield process
    process.close()


@pytest.fixture
def gpu_process():
    """An engine on a GPU leaves too much behind for another to follow it."""
    process = Ranks(1)
    yield process
    process.close()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
