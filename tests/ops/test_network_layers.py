"""Activations and norms, against float64."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support.cases import HALVES, Case, assert_matches, check_compiled, check_eagerly, sample

import lumora as lm
from lumora.graph import interpret, trace


def gelu(x):
    return x * torch.erfc(-x / math.sqrt(2)) / 2


def tanh_gelu(x):
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


# PyTorch's own gelu subtracts from 1, and so loses the negative tail.
ACTIVATIONS = {
    "gelu": (lm.gelu, gelu),
    "approximate gelu": (partial(lm.gelu, approximate=True), tanh_gelu),
    "elu": (partial(lm.elu, alpha=0.7), partial(F.elu, alpha=0.7)),
    "selu": (lm.selu, F.selu),
    "leaky_relu": (lm.leaky_relu, F.leaky_relu),
    "hard_sigmoid": (lm.hard_sigmoid, F.hardsigmoid),
    "hard_swish": (lm.hard_swish, F.hardswish),
    "mish": (lm.mish, F.mish),
    "log_sigmoid": (lm.log_sigmoid, F.logsigmoid),
}
SIZES = np.concatenate([[0], np.geomspace(1e-37, 3e38, 2000), np.linspace(0, 15, 20000)])
SIZES = np.concatenate([SIZES, np.linspace(15, 110, 5000)])
WHOLE_RANGE = np.concatenate([SIZES, -SIZES]).astype(np.float32)
TOLERANCE = 1e-5 / np.finfo(np.float32).eps


def activation(name, x=WHOLE_RANGE, ulps=TOLERANCE):
    function, reference = ACTIVATIONS[name]
    expected = reference(torch.from_numpy(x.astype(np.float64))).numpy().astype(x.dtype)
    return Case(name, function, (x,), expected, ulps)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    check_eagerly(activation(name))
    check_eagerly(activation(name, np.linspace(-8, 8, 99), 128))
    for dtype in HALVES:
        check_eagerly(activation(name, np.linspace(-4, 4, 99).astype(dtype), 1))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_reach_their_limits(name):
    function, reference = ACTIVATIONS[name]
    with np.errstate(over="ignore"):
        limits = reference(torch.tensor([-1e90, 1e90, np.nan], dtype=torch.float64)).float()
    assert_matches(function([-np.inf, np.inf, np.nan]), limits, 2)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_no_unselected_branch_overflows(name):
    x = np.array([-1e30, -200, -20, -0.0, 0, 20, 200, 1e30], np.float32)
    graph = trace(ACTIVATIONS[name][0], x)
    values = interpret(graph.nodes(), {graph.inputs[0]: x}, {})
    assert all(np.isfinite(value).all() for value in values)


def test_one_hot():
    indices = np.array([[0, 2], [3, -1]], np.int8)
    assert_matches(lm.one_hot(indices, 3), np.eye(4, 3, dtype=np.float32)[indices])
    assert_matches(lm.one_hot(1, 300, dtype=lm.bool), np.arange(300) == 1)


def norms():
    x = sample((2, 6, 3, 5)) + 2
    rows, channels = [sample((3, 5), seed=n) for n in (1, 2)], [sample(6, seed=n) for n in (1, 2)]
    statistics = sample(6) + 2, sample(6) ** 2
    for function, reference, arrays in [
        (lm.layer_norm, lambda x: F.layer_norm(x, (5,)), [x]),
        (
            partial(lm.layer_norm, axis=(2, 3), eps=0.1),
            lambda x, *affine: F.layer_norm(x, (3, 5), *affine, 0.1),
            [x, *rows],
        ),
        (
            partial(lm.rms_norm, axis=1),
            lambda x, weight: F.rms_norm(x.movedim(1, -1), (6,), weight, 1e-6).movedim(-1, 1),
            [x, channels[0]],
        ),
        (
            lambda x, *affine: lm.group_norm(x, 3, *affine),
            lambda x, *affine: F.group_norm(x, 3, *affine),
            [x, *channels],
        ),
        (lm.batch_norm, F.batch_norm, [x, *statistics, *channels]),
    ]:
        expected = reference(*(torch.from_numpy(array).double() for array in arrays))
        yield Case(str(function), function, tuple(arrays), expected.float().numpy(), 64, 1)


def test_norms():
    for case in norms():
        check_eagerly(case)


def test_a_norm_of_halves_does_not_overflow():
    x = np.array([60000, -60000], np.float16)
    assert_matches(lm.layer_norm(x, np.ones(2, np.float32)), np.array([1, -1], np.float16))


def test_compiled():
    check_compiled([activation("gelu"), activation("mish")], "cpu")


X = sample((2, 6, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lm.layer_norm(X, sample(6)), r"shape \(6,\) does not fit axes \(2,\)"),
        (lambda: lm.rms_norm(X, axis=3), "no axis 3"),
        (lambda: lm.group_norm(X, 4), "into 4 groups"),
        (lambda: lm.batch_norm(X, sample(4), sample(4)), "does not fit"),
        (lambda: lm.gelu(X, approximate="none"), "True or False"),
        (lambda: lm.one_hot(X, 3), "needs integers"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(lm.LumoraError, match=message):
        call()
