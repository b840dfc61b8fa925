"""A tiny language model and a text for it, which the commands that take a model share."""

import shutil

import pytest
import torch

from checkpoint_files import float_model
from command_models import TOKENS, WORDS, make_tokenizer
from needlefish.cli import _models


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return float_model(
        dtype="float32", max_position_embeddings=32, initializer_range=0.3, eos_token_id=None
    )


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copied")


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(WORDS[token] for token in TOKENS))
    return path


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(_models, "from_pretrained", lambda *_, **__: pytest.fail("it was loaded"))
