"""Whole Transformers models, as one graph. `benchmarks/architectures.py` compiles them all."""

import pytest
import torch
from support.architectures import ARCHITECTURES, build

from lumora.torch import segment

COMPILED = {"Llama", "ConvNext"}  # The others run on the interpreter, which needs no C compiler.
TWO_KINDS_OF_LAYER = {"Gemma2"}  # In the others, a second layer would only take time to trace.
# Eager PyTorch is itself within about 4 ulps of the largest output, against float64.
MAX_ULPS = 16


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_agrees_with_eager(name, monkeypatch):
    launched, launch = [], segment._launch
    monkeypatch.setattr(segment, "_launch", lambda *a: launched.append(launch(*a)) or launched[-1])
    model, inputs = build(name, max_layers=2 if name in TWO_KINDS_OF_LAYER else 1)
    options = {"device": "cpu" if name in COMPILED else "reference"}
    found = torch.compile(model, backend="lumora", fullgraph=True, options=options)(**inputs)[0]

    # There was one launch, and the result is the very memory that it wrote.
    ((results, _),) = launched
    assert found.data_ptr() in [torch.from_dlpack(x).data_ptr() for x in results]

    expected = model(**inputs)[0]
    largest = expected.abs().max().item()
    assert largest > 0.1
    tolerance = MAX_ULPS * torch.finfo(expected.dtype).eps * largest
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
