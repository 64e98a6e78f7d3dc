"""The forms that the rewrite rules and the plan look for."""

import numpy as np
import pytest
from support.cases import sample

import lumora as lm
from lumora.graph import trace

X = sample((4, 4))


def spelled(node):
    if node.op in ("broadcast", "reshape", "call"):
        return spelled(node.inputs[0])
    if node.op == "const":
        return f"{np.frombuffer(node.attr, node.dtype)[0]:.3g}"
    if node.op == "input":
        return "x"
    name = node.attr[0] if node.op == "reduce" else node.op
    return f"{name}({', '.join(map(spelled, node.inputs))})"


SHIFTED = "add(x, mul(max(x), -1))"
WEIGHTS = f"exp2(mul({SHIFTED}, 1.44))"


@pytest.mark.parametrize(
    ("function", "form"),
    [
        (lambda x: x - x, "add(x, mul(x, -1))"),
        (lm.min, "mul(max(mul(x, -1)), -1)"),
        (lm.abs, "bitcast(bitand(bitcast(x), 2.15e+09))"),
        (lm.softmax, f"div({WEIGHTS}, sum({WEIGHTS}))"),
        (lm.log_softmax, f"add({SHIFTED}, mul(mul(log2(sum({WEIGHTS})), 0.693), -1))"),
        (lambda x: x @ x, "sum(mul(x, x))"),
        (lambda x: x.astype(lm.int32) <= 3, "select(less(3, cast(x)), 0, 1)"),
        (lambda x: x.astype(lm.int32) << 2 >> 3, "div(mul(cast(x), 4), 8)"),
    ],
)
def test_form(function, form):
    assert spelled(trace(function, X).outputs[0]) == form


def test_tanh_costs_one_exponential_and_one_division():
    ops = [node.op for node in trace(lm.tanh, X).nodes()]
    assert (ops.count("exp2"), ops.count("div")) == (1, 1)


def test_halves_are_cast_before_they_are_broadcast():
    (total,) = trace(lm.matmul, X, X.astype(lm.bfloat16)).outputs
    assert [(x.op, x.dtype) for x in total.inputs[0].inputs] == [("broadcast", lm.float32)] * 2


@pytest.mark.parametrize("subscript", [np.s_[[1, 2]], np.s_[:, [1, 2]], np.s_[1:3], np.s_[..., 0]])
def test_an_update_scatters_into_the_array_itself(subscript):
    graph = trace(lambda x: x.at[subscript].set(1), X.astype(lm.bfloat16))
    assert (graph.outputs[0].op, graph.outputs[0].inputs[0]) == ("scatter", graph.inputs[0])
