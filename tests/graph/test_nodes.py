"""Nodes are shared, checked, and know the user's line."""

import sys

import numpy as np
import pytest

import lumora as lm
from lumora.graph import interpret, primitives, rebuild, trace, walk
from lumora.graph.node import structure

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_equal_computations_are_one_node():
    first, second, other = trace(lambda x: (lm.exp(x + 1), lm.exp(x + 1), lm.exp(x + 2)), X).outputs
    assert first is second
    assert first is not other


def test_constants_are_told_apart_by_their_bits():
    assert primitives.constant(np.nan, lm.float32) is primitives.constant(np.nan, lm.float32)
    assert primitives.constant(0.0, lm.float32) is not primitives.constant(-0.0, lm.float32)


def test_views_of_the_same_elements_are_one_weight():
    assert primitives.weight(X) is primitives.weight(X[:])
    assert primitives.weight(X) is not primitives.weight(X.copy())


def test_a_node_remembers_the_users_line():
    graph, line = trace(lambda x: lm.softmax(x), X), sys._getframe().f_lineno
    assert graph.outputs[0].line == f"test_nodes.py:{line}"


def test_structure_leaves_out_lines_and_the_values_of_weights():
    ones, twos = np.ones(3, np.float32), np.full(3, 2, np.float32)
    first = structure(trace(lambda x: x * ones + 1, X))
    assert first == structure(trace(lambda x: x * twos + 1, X))
    assert first != structure(trace(lambda x: x * ones + 2, X))


def test_a_deep_graph_is_walked_rebuilt_and_run_without_recursion():
    old, new = (primitives.placeholder(lm.int64, ()) for _ in range(2))
    node, one = old, primitives.constant(1, lm.int64)
    for _ in range(3000):
        node = primitives.elementwise("add", node, one)
    (rebuilt,) = rebuild([node], {old: new})
    assert old not in walk([rebuilt])
    assert interpret([rebuilt], {new: np.array(5)}, {})[0] == 3005


FLOATS, ROW = primitives.weight(X), primitives.weight(X[0])
INTEGERS, HALVES = primitives.cast(FLOATS, lm.int32), primitives.cast(FLOATS, lm.float16)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: primitives.elementwise("add", FLOATS, ROW), "add: operands differ"),
        (lambda: primitives.elementwise("add", FLOATS, INTEGERS), "add: operands differ"),
        (lambda: primitives.elementwise("add", HALVES, HALVES), "add: cannot take float16"),
        (lambda: primitives.elementwise("sin", INTEGERS), "sin: cannot take int32"),
        (lambda: primitives.elementwise("select", FLOATS, FLOATS, FLOATS), "select's condition"),
        (lambda: primitives.reduce("sum", FLOATS, [2]), "sum: cannot reduce"),
        (lambda: primitives.permute(FLOATS, (0, 0)), "permute: "),
        (lambda: primitives.broadcast(FLOATS, (4, 3)), "broadcast: cannot stretch"),
        (lambda: primitives.slice_(ROW, (1,), (2,), (2,)), "slice: elements 1 to 3"),
        (lambda: primitives.gather(FLOATS, [ROW]), "gather's index"),
        (lambda: primitives.scatter("set", FLOATS, ROW, [INTEGERS]), "scatter: needs values"),
        (lambda: trace(lambda x: x if x.sum() > 0 else -x, X), "a traced tensor has no value"),
    ],
)
def test_a_malformed_node_is_refused_with_the_users_line(build, message):
    with pytest.raises(lm.LumoraError, match=rf"^{message}.*\(test_nodes.py:\d+\)$"):
        build()
