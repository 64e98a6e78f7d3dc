"""The meaning of each primitive, against NumPy."""

import tracemalloc

import numpy as np
import pytest
from support.cases import assert_matches, sample

import lumora as lm
from lumora.errors import BoundsError
from lumora.graph import interpret
from lumora.graph import primitives as p

X, Y = np.abs(sample((3, 5))), sample((3, 5), seed=1)
INTS = np.array([-7, 7, -128, 5], np.int8)
DIVISORS = np.array([2, -2, -1, 0], np.int8)
x, y, ints, divisors = map(p.weight, (X, Y, INTS, DIVISORS))
CASES = {
    **{op: (p.elementwise(op, x), getattr(np, op)(X)) for op in ("exp2", "log2", "sin", "sqrt")},
    "add": (p.elementwise("add", x, y), X + Y),
    "mul wraps": (p.elementwise("mul", ints, divisors), np.array([-14, -14, -128, 0], np.int8)),
    "div": (p.elementwise("div", x, y), X / Y),
    "div floors": (p.elementwise("div", ints, divisors), np.array([-4, -4, -128, 0], np.int8)),
    "mod": (p.elementwise("mod", ints, divisors), np.array([1, -1, 0, 0], np.int8)),
    "bitand": (p.elementwise("bitand", ints, divisors), INTS & DIVISORS),
    "select": (p.elementwise("select", p.elementwise("less", x, y), x, y), np.minimum(X, Y)),
    "sum": (p.reduce("sum", x, [1]), X.sum(1)),
    "max of nothing": (p.reduce("max", p.weight(X[:0]), [0]), np.full(5, -np.inf, "f")),
    "prod": (p.reduce("prod", ints, [0]), INTS.prod(dtype=np.int8)),
    "cast": (p.cast(y, lm.int32), np.trunc(Y).astype(np.int32)),
    "bitcast": (p.bitcast(p.permute(y, (1, 0)), lm.int32), Y.T.view(np.int32)),
    "reshape": (p.reshape(p.permute(x, (1, 0)), (15,)), X.T.ravel()),
    "slice": (p.slice_(x, (2, 1), (3, 2), (-1, 2)), X[::-1, 1::2]),
    "pad": (p.pad(x, (1, 0), (0, 2), 9), np.pad(X, ((1, 0), (0, 2)), constant_values=9)),
    "window": (p.window(x, 1, 2, 2, 2), X[:, [[0, 2], [2, 4]]]),
    "arange": (p.arange(3, -1), np.arange(-1, 2)),
    "gather": (p.gather(x, [divisors, divisors]), X[DIVISORS, DIVISORS]),
}


@pytest.mark.parametrize("name", CASES)
def test_primitive(name):
    node, expected = CASES[name]
    assert_matches(interpret([node], {}, {})[0], expected)


@pytest.mark.parametrize(("mode", "expected"), [("set", [2, 3]), ("add", [2, 4])])
def test_a_scatter_goes_in_order_whatever_the_strides(mode, expected):
    indices = p.weight(np.array([[0, 0], [1, -1]]).T)
    values = p.weight(np.array([[0, 2], [1, 3]]).T)
    base = np.zeros(2, np.int64)
    (result,) = interpret([p.scatter(mode, p.weight(base), values, [indices])], {}, {})
    assert (result.tolist(), base.tolist()) == (expected, [0, 0])


def test_a_bad_index_names_its_line():
    with pytest.raises(BoundsError, match=r"index -7 .* size 3 \(test_interpreter.py:\d+\)"):
        interpret([p.gather(x, [ints])], {}, {})


def spelled_out(a, b):
    return lm.sum(a[:, None, :] * b.T[None], axis=-1)


def batched(a, b):
    return (lm.broadcast_to(a, (2, *a.shape)) @ b)[1]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [lm.matmul, spelled_out, batched])
def test_a_broadcast_product_is_never_stored(function, compiled):
    a, b = sample((2, 256, 256))
    function = lm.compile(function, device="reference") if compiled else function
    tracemalloc.start()
    try:
        result = np.asarray(function(lm.asarray(a), lm.asarray(b)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 256**3 * 4 / 8
    assert_matches(result, a @ b, ulps=16, scale=16)
