"""Gradients, layers and optimisers are reported at the user's lines."""

import inspect

import numpy as np

import lumora as lm
from lumora import graph, nn, train

# Equal nodes are one object, with the first line that made it. No other test has these shapes.
W, X = np.ones((43, 47), np.float32), np.ones((59, 47), np.float32)


def loss(w, x):
    y = nn.linear(x, w)
    z = lm.sin(y)
    return z.sum()


def line(offset):
    return f"test_lines.py:{inspect.getsourcelines(loss)[1] + offset}"


def test_a_gradient_names_its_forward_line():
    nodes = graph.trace(train.grad(loss), W, X).nodes()
    assert [x.line for x in nodes if x.op == "reduce"] == [line(1), f"{line(1)} (gradient)"]
    assert {x.line for x in nodes if x.op == "sin"} == {f"{line(2)} (gradient)"}


def test_a_second_gradient_is_marked_once():
    nodes = graph.trace(train.grad(lambda w, x: train.grad(loss)(w, x).sum()), W, X).nodes()
    assert max(x.line.count("(gradient)") for x in nodes) == 1


def test_a_training_step_names_no_line_of_the_library():
    nodes = train.Trainer(loss, W, train.SGD(learning_rate=0.1), device="reference").report(X).graph
    assert all(x.line.startswith("test_lines.py:") for x in nodes.nodes() if x.inputs and x.shape)
    assert any(x.line.endswith(" (SGD update)") for x in nodes.nodes())
