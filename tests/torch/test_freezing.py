"""`options={"freezing": True}` and `mode`, against eager PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lumora as lm
from lumora.torch import backend, reports, segment


def frozen(model):
    return torch.compile(model, backend=backend, fullgraph=True, options={"freezing": True})


def input_count(compiled, x):
    (report,) = reports(compiled, x)
    return len(report.graph.inputs)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        return x * self.weight + self.shift


def test_each_instance_of_a_class_gets_its_own_weights():
    x, models = torch.randn(4), [Scaled() for _ in range(10)]  # More than Dynamo would recompile.
    compiled = [*map(frozen, models)]
    for _ in range(2):
        for model, function in zip(models, compiled, strict=True):
            assert_close(function(x), model(x))
    assert {input_count(function, x) for function in compiled} == {1}
    weight = weakref.ref(models[5].weight.untyped_storage())
    del models[5], compiled[5]
    gc.collect()
    assert weight() is None


def test_a_weight_that_changes_becomes_an_input():
    x, model = torch.randn(4), Scaled()
    compiled = frozen(model)
    compiled(x)
    for _ in range(2):
        model.shift = model.shift + 1
        assert_close(compiled(x), model(x))
    assert input_count(compiled, x) == 2
    model.load_state_dict(Scaled().state_dict())
    assert_close(compiled(x), model(x))


def test_a_buffer_that_the_graph_updates_is_not_frozen():
    class Counting(Scaled):
        def forward(self, x):
            return x * self.weight + self.shift.add_(1)

    x, model = torch.randn(4), Counting()
    eager, compiled = copy.deepcopy(model), frozen(model)
    with torch.inference_mode():
        for _ in range(3):
            assert_close(compiled(x), eager(x))
        assert input_count(compiled, x) == 2


@torch.enable_grad()
def test_training_is_not_frozen():
    x, model = torch.randn(4), Scaled()
    compiled = frozen(model)
    compiled(x).sum().backward()
    assert_close(model.weight.grad, x)
    model.weight.data.add_(1)
    assert_close(compiled(x), model(x))


@pytest.mark.parametrize(
    ("mode", "searches"),
    [("max-autotune", True), ("max-autotune-no-cudagraphs", True), ("reduce-overhead", False)],
)
def test_modes(mode, searches, monkeypatch):
    budgets, compile_function = [], lm.compile

    def spy(function, search=None, **options):
        budgets.append(search)
        return compile_function(function, search=0, **options)

    monkeypatch.setattr(segment.lm, "compile", spy)
    x = torch.randn(4)
    assert_close(torch.compile(torch.neg, backend=backend, mode=mode)(x), -x)
    assert [bool(seconds) for seconds in budgets] == [searches]
