import shutil

import pytest
import torch
from support.tiny_llama import save_llama


@pytest.fixture(autouse=True)
def pytorch_uses_one_thread():
    """On a busy machine its threads wait for each other far longer than a tiny model takes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint that no test changes."""
    return save_llama(tmp_path_factory.mktemp("tiny llama"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(tiny, tmp_path / "model")
