import shutil

import pytest
from support.tiny_llama import save_llama

import lumora as lm
from lumora.models.gguf import blocks
from lumora.models.layers import quantized
from lumora.models.layers.reuse import traced_once


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint that no test changes."""
    return save_llama(tmp_path_factory.mktemp("tiny llama"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def fine_rounding(monkeypatch):
    """Quantised products take inputs of 16 bits, so that their rounding does not hide a mistake."""
    round_to = quantized.round_activations
    for module in (quantized, blocks):
        monkeypatch.setattr(module, "round_activations", lambda x, _, *n: round_to(x, lm.int16, *n))
        # Traces are remembered, and these must not meet those of other tests.
        monkeypatch.setattr(module, "_product", traced_once(module._product.__wrapped__))
