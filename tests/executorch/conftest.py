import pytest
import torch

from needlefish.executorch import load


@pytest.fixture(autouse=True)
def prepare():
    torch.manual_seed(0)
    load()
