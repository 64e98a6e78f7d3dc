import io
import shutil
import sys
from typing import NamedTuple

import pytest
from support.tiny_llama import save_llama

from lumora.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint that no test changes."""
    return save_llama(tmp_path_factory.mktemp("tiny llama"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def lumora(capsys, monkeypatch):
    """Runs the command in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run
