"""The laws in use: chosen by cost, cached, with dynamic sizes and gradients, on every route."""

import io
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from support import fusion
from support.law_programs import (
    CASES,
    distance,
    in_float64,
    inputs,
    interpreted,
    normal,
    preferring_laws,
    retention,
    rewritten,
    state_space,
)

import lumora as lm
import lumora.onnx
import lumora.torch
from lumora.compiler.laws import apply
from lumora.compiler.pipeline import Pipeline
from lumora.graph import trace


def laws_chosen(function, *shapes):
    arrays = [np.zeros(shape, np.float32) for shape in shapes]
    return [x.law for x in fusion.fused(trace(function, *arrays)).rewritten.applied]


def linear_attention(q, k, v):
    return (lm if isinstance(q, lm.Tensor) else torch).tril(q @ k.T) @ v


def test_the_estimate_takes_a_law_only_where_it_pays():
    assert laws_chosen(linear_attention, *[(4096, 64)] * 3) == ["running-sum"]
    assert laws_chosen(linear_attention, *[(64, 64)] * 3) == []
    assert laws_chosen(lambda a, v: a @ a @ v, (500, 500), (500,)) == ["regroup"]
    assert laws_chosen(lambda a, v: v @ a @ a, (500, 500), (500,)) == []
    assert laws_chosen(lm.conv, (1, 128, 58, 58), (128, 128, 3, 3)) == ["bilinear-scheme"]
    assert laws_chosen(lm.conv, (1, 3, 58, 58), (16, 3, 3, 3)) == []


def test_the_factors_of_an_adapter_stay_apart():
    w, a, b = normal(512, 512), normal(512, 8), normal(8, 512)
    assert laws_chosen(lambda x: x @ w + x @ a @ b * 2, (4096, 512)) == []


@pytest.mark.parametrize("name", ["two layers", "tril", "a diagonal", "3x3"])
def test_without_its_law_a_program_is_as_written(name, monkeypatch):
    law, function, shapes = CASES[name]
    monkeypatch.setattr(apply, "LAWS", [x for x in apply.LAWS if x.name != law])
    arrays, compiled = inputs(shapes), lm.compile(partial(function, lm))
    with preferring_laws():
        assert distance(compiled(*arrays), in_float64(function, arrays)) < 5e-6
    assert law not in compiled.report(*arrays).rules


def test_the_report_names_the_law_and_the_operations_saved():
    a, v = inputs([(400, 400), (400,)])
    report = lm.compile(lambda a, v: a @ a @ v).report(a, v)
    (used,) = report.laws
    assert used.operations_before == 2 * (400**3 + 400**2)
    assert used.operations_after < 2 * 400**3 / 100
    assert f"{used.line}: regroup (cheapest order) saves 127 M of 128 M operations" in str(report)
    assert "saves 127 M" in report.html()


def test_a_warm_start_applies_the_same_laws_to_other_weights(monkeypatch):
    x, lower = normal(1500, 16), np.tril(np.ones((1500, 1500), np.float32))

    def check(mask):
        compiled = lm.compile(lambda x: (x @ x.mT * mask) @ x)
        assert distance(compiled(x), (x.astype(float) @ x.T * mask) @ x) < 5e-6
        return [x.law for x in compiled.report(x).laws]

    assert check(lower) == ["running-sum"]
    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "compile", None)
        assert check(lower.copy()) == ["running-sum"]
    lower[700, 3] = 5
    assert check(lower) == []


@pytest.mark.parametrize("function", [retention, state_space])
def test_a_dynamic_length(function):
    count = 3 if function is retention else 4
    length = lm.Dim("length", max=1200)
    with preferring_laws():
        compiled = lm.compile(lambda xs: function(lm, *xs), dynamic={"xs": [{1: length}] * count})
        for n in (1100, 1056, 1025, 1200):
            arrays = inputs([(2, n, 3), (2, n, 3), (2, n, 2), (2, n, 1)][:count])
            assert distance(compiled(arrays), in_float64(function, arrays)) < 2e-5
            assert "running-sum" in compiled.report(arrays).rules


def test_the_gradient_of_a_decay_is_a_running_sum_too():
    def loss(xp, q, k, v, base):
        d = xp.arange(300, dtype=q.dtype)[:, None] - xp.arange(300, dtype=q.dtype)
        return xp.sum(xp.sin((q @ k.mT * xp.where(d >= 0, base ** abs(d), 0)) @ v / 9))

    arrays = [*inputs([(2, 300, 3)] * 3), np.float32([0.9, 0.99])[:, None, None]]
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    loss(torch, *tensors).backward()
    gradients = lm.train.grad(partial(loss, lm), (0, 1, 2, 3))
    graph, applied, *_ = rewritten(lambda _, *xs: gradients(*xs), arrays)
    for found, tensor in zip(interpreted(graph, arrays), tensors, strict=True):
        assert distance(found, tensor.grad.numpy()) < 2e-5
    assert [x.law for x in applied].count("running-sum") == 5


def test_both_passes_through_torch_compile():
    def both_passes(function, dtype):
        tensors = [
            torch.tensor(x, dtype=dtype, requires_grad=True) for x in inputs([(2048, 16)] * 3)
        ]
        function(*tensors).sin().sum().backward()
        return [x.grad.numpy() for x in tensors]

    compiled = torch.compile(lambda *xs: linear_attention(*xs) / 200, backend="lumora")
    expected = both_passes(lambda *xs: linear_attention(*xs) / 200, torch.float64)
    for found, wanted in zip(both_passes(compiled, torch.float32), expected, strict=True):
        assert distance(found, wanted) < 1e-5
    reports = lumora.torch.reports(both_passes, compiled, torch.float32)
    assert [[x.law for x in report.laws].count("running-sum") for report in reports] == [1, 3]


def test_a_repeated_call_from_pytorch_can_fail_its_checks():
    compiled = torch.compile(lambda a, b, v: a @ b @ v, backend="lumora")
    arrays = inputs([(400, 400), (400, 400), (400,)])
    for scales in [(1, 1, 1), (1, 1, 1), (1e-30, 1e20, 1e20), (1, 1, 1)]:
        a, b, v = (x * np.float32(scale) for x, scale in zip(arrays, scales, strict=True))
        assert distance(compiled(*map(torch.tensor, (a, b, v))), a.astype(float) @ b @ v) < 1e-5


def test_from_onnx(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return linear_attention(x, x, x)

    x, file = normal(2048, 16), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Model(), (torch.tensor(x),), file, input_names=["x"], dynamo=False)
    (tmp_path / "model.onnx").write_bytes(file.getvalue())
    model = lumora.onnx.load(tmp_path / "model.onnx")
    assert distance(model({"x": x})[0], np.tril(x.astype(float) @ x.T) @ x) < 1e-6
    assert "running-sum" in model.report({"x": x}).rules


@pytest.mark.parametrize("is_causal", [False, True])
def test_both_passes_of_attention_take_seven_products(is_causal):
    def attention(xp, q, k, v):
        later = xp.arange(700)[:, None] < xp.arange(700) if is_causal else xp.asarray(False)
        return xp.softmax(xp.where(later, -xp.inf, q @ k.mT / 4), -1) @ v

    def both_passes(function, dtype):
        tensors = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in arrays[:3]]
        result = function(*tensors)
        kept = result.detach().clone()
        result.mul_(2)  # The caller may overwrite it.
        return [
            kept,
            *torch.autograd.grad(result, tensors, torch.tensor(arrays[3] / 2, dtype=dtype)),
        ]

    def native(q, k, v, g):
        result, pull_back = lm.train.vjp(partial(attention, lm), q, k, v)
        return result, *pull_back(g)

    arrays, native = inputs([(4, 700, 48)] * 4), lm.compile(native)
    torch.compiler.reset()  # All partials share one frame, whose sizes another test may vary.
    compiled = torch.compile(partial(attention, torch), backend="lumora")
    expected = both_passes(partial(attention, torch), torch.float64)
    for results in (native(*arrays), both_passes(compiled, torch.float32)):
        for found, wanted in zip(results, expected, strict=True):
            assert distance(found, wanted.numpy()) < 5e-6
    routes = [native.report(*arrays)], lumora.torch.reports(both_passes, compiled, torch.float32)
    for reports in routes:
        flops = sum(kernel.flops for report in reports for kernel in report.kernels)
        assert flops / (2 * 4 * 700 * 700 * 48) < 7.6
