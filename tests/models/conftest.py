import shutil

import pytest
from support.tiny_llama import save_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint that no test changes."""
    return save_llama(tmp_path_factory.mktemp("tiny llama"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(tiny, tmp_path / "model")
