"""Whole Transformers models, as one graph. `benchmarks/architectures.py` compiles them all."""

import pytest
import torch
from support.architectures import ARCHITECTURES, build

COMPILED = {"Llama", "ConvNext"}  # The others run on the interpreter, which needs no C compiler.


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_agrees_with_eager(name):
    model, inputs = build(name)
    options = {"device": "cpu" if name in COMPILED else "reference"}
    compiled = torch.compile(model, backend="lumora", fullgraph=True, options=options)
    torch.testing.assert_close(compiled(**inputs)[0], model(**inputs)[0], rtol=1e-4, atol=1e-4)
