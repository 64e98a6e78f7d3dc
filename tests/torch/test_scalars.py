"""Scalars beside float16 and bfloat16, and special values, against eager PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F  # noqa: N812
from torch.testing import assert_close

import lumora as lm
from lumora.torch.translation import FxTranslator

# Neither half holds this number, and both round it up.
NUMBER = 1.3036


def compiled(function, **settings):
    options = {"device": "reference"}
    return torch.compile(function, backend="lumora", fullgraph=True, options=options, **settings)


def operands(dtype):
    """Whole vectors of any width, since PyTorch's loop over a remainder may round differently."""
    x, y = (torch.randn(2, 64) * 2).to(dtype)
    x[:2] = torch.tensor([NUMBER, -NUMBER])
    return x.clone(), y.clone()


ANY_SCALAR = {
    "add": lambda x, y, s: x + s,
    "sub": lambda x, y, s: x - s,
    "rsub": lambda x, y, s: s - x,
    "mul": lambda x, y, s: x * s,
    "mul, scalar first": lambda x, y, s: torch.mul(s, x),
    "div": lambda x, y, s: x / s,
    "div, scalar first": lambda x, y, s: torch.div(s, x),
    "remainder": lambda x, y, s: x % s,
    "fmod": lambda x, y, s: torch.fmod(x, s),
    "pow": lambda x, y, s: x.abs() ** s,
    "clamp": lambda x, y, s: x.clamp(max=s),
    "where": lambda x, y, s: torch.where(x < s, x, s),
    "masked_fill": lambda x, y, s: x.masked_fill(x >= s, s),
    "lerp": lambda x, y, s: torch.lerp(x, y, s),
    "foreach": lambda x, y, s: torch._foreach_add([x], s)[0],
}
WITH_A_NUMBER = ANY_SCALAR | {
    "alpha": lambda x, y, s: torch.add(x, y, alpha=s),
    "threshold": lambda x, y, s: F.threshold(x, s, -s),
    "leaky_relu": lambda x, y, s: F.leaky_relu(x, s),
    "addcmul": lambda x, y, s: torch.addcmul(x, y, y, value=s),
    "foreach addcmul": lambda x, y, s: torch._foreach_addcmul([x], [y], [y], s)[0],
    "index_add": lambda x, y, s: x.index_add(0, torch.arange(64), y, alpha=s),
    "cube": lambda x, y, s: x**3,
    "inverse square": lambda x, y, s: x**-2,
}
WITH_A_TENSOR = ANY_SCALAR | {
    "addcdiv": lambda x, y, s: torch.addcdiv(x, y, s),
    "hypot": lambda x, y, s: torch.hypot(x, s),
    "logaddexp2": lambda x, y, s: torch.logaddexp2(x, s),
}


@pytest.mark.parametrize(
    ("cases", "scalar", "dtype"),
    [
        (WITH_A_NUMBER, NUMBER, torch.bfloat16),
        (WITH_A_TENSOR, torch.tensor(NUMBER), torch.float16),
        pytest.param(WITH_A_NUMBER, NUMBER, torch.float16, marks=pytest.mark.slow),
        pytest.param(WITH_A_TENSOR, torch.tensor(NUMBER), torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_results_and_gradients_are_eagers(cases, scalar, dtype):
    x, y = operands(dtype)

    def separately(xs, y, s):
        """Each result has its own copy of `x`, and so its own gradient."""
        return [function(x, y, s) for function, x in zip(cases.values(), xs, strict=True)]

    results = []
    for run in (separately, compiled(separately)):
        with torch.enable_grad():
            xs = [x.clone().requires_grad_() for _ in cases]
            outputs = run(xs, y, scalar)
            gradients = torch.autograd.grad(outputs, xs, [y] * len(xs), materialize_grads=True)
        results.append(dict(zip(cases, zip(outputs, gradients, strict=True), strict=True)))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_results_without_gradients_are_eagers(dtype):
    def function(x, y, s):
        return {
            "floor of a scalar divisor": (x * 100) // NUMBER,
            "floor": (x * 100) // y,
            "floor of a scalar": s // x,
            "trunc": torch.div(x * 100, y, rounding_mode="trunc"),
            "remainder of a scalar": NUMBER % x,
            "equal": x == NUMBER,
            "an integer that no half holds": x + 2049,
            "nextafter": torch.nextafter(x, s),
            "logical_and": torch.logical_and(x, s * 1e-42),
            "bucketize": torch.bucketize(s, x.sort()[0], right=True),
            "logit": torch.logit(x, 1e-6),
        }

    inputs = *operands(dtype), torch.tensor(NUMBER)
    assert_close(compiled(function)(*inputs), function(*inputs), rtol=0, atol=0)


def test_numbers_that_change_between_calls_are_rounded_too():
    def function(x, number):
        return x + number, x * number, x - x.shape[0]

    ours = compiled(function, dynamic=True)
    for length, number in ((257, NUMBER), (259, 0.7)):
        x = torch.randn(length).bfloat16()
        assert_close(ours(x, number), function(x, number), rtol=0, atol=0)


def test_sums_of_cuda_tensors_keep_their_scalars():
    """PyTorch's CUDA kernels take them in float32. Tracing needs no GPU."""

    def function(x):
        return x + NUMBER, torch.sub(x, x, alpha=NUMBER), torch.mul(NUMBER, x)

    with FakeTensorMode():
        graph = make_fx(function)(torch.empty(64, dtype=torch.float16, device="cuda")).graph
    (given, *nodes, output), (x, _) = graph.nodes, operands(torch.float16)
    translator = FxTranslator({}, {}, None)
    translator.define(given, lm.asarray(x))
    for node in nodes:
        translator.translate(node)
    for node, expected in zip(output.args[0], function(x.float()), strict=True):
        np.testing.assert_array_equal(translator.values[node], expected.half().numpy())


def test_an_exported_model_rounds_its_scalars(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return x + NUMBER, x * NUMBER, torch.lerp(x, x.flip(0), x.new_tensor(NUMBER).float())

    x, _ = operands(torch.float16)
    lm.export(Model(), tmp_path / "model.lumora", x)
    results = lm.load(tmp_path / "model.lumora", device="reference")(x.numpy())
    for found, expected in zip(results, Model()(x), strict=True):
        np.testing.assert_array_equal(found, expected.numpy())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_special_values_are_eagers(dtype):
    def function(x, y):
        return x // y, x % y, torch.fmod(x, y), x**0.5, x**-0.5

    values = torch.tensor([0, 1, 4, 16, torch.inf], dtype=dtype)
    values = torch.cat([values, -values, values.new_full((1,), torch.nan)])
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    for found, expected in zip(compiled(function)(x, y), function(x, y), strict=True):
        assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found[expected == 0].signbit(), expected[expected == 0].signbit())
