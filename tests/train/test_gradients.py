"""The transformations themselves: trees, nesting, `vmap`, states, custom gradients and mistakes."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lumora as lm
from lumora.train import custom_gradient, grad, stop_gradient, value_and_grad, vjp

X = np.array([0.5, -1.0, 2.0])


def test_trees_argnums_and_aux():
    def loss(parameters, x, scale):
        return lm.sum(parameters["w"] * x) * scale + parameters["b"][0], {"seen": x}

    parameters = {"w": X * 2, "b": [1.0, X]}
    (value, aux), (by_parameters, by_x) = value_and_grad(loss, (0, 1), True)(parameters, X, scale=3)
    assert float(value) == 6 * (X @ X) + 1 and aux["seen"].tolist() == X.tolist()
    assert_allclose([by_parameters["w"], by_x, by_parameters["b"][1]], [3 * X, 6 * X, 0 * X])
    assert float(by_parameters["b"][0]) == 1


def test_one_tensor_in_two_places_has_two_gradients():
    both = lm.compile(lambda x: grad(lambda a, b: lm.sum(a * b * b * x), (0, 1))(x, x))
    assert_allclose(both(X), [X**3, 2 * X**3])


def test_an_inner_gradient_treats_the_outer_variable_as_a_constant():
    assert float(grad(lambda x: x * grad(lambda y: x + y)(x))(3.0)) == 1


def test_a_gradient_is_a_constant_to_the_next():
    def twice(x):
        first = grad(lambda x: x * x)(x)
        return grad(lambda x: x * first)(x)

    assert float(lm.compile(twice, device="reference")(3.0)) == 6


def test_second_derivatives_through_a_scan_and_a_softmax():
    def ours(x):
        step = lambda h, row: (lm.tanh(h * row + lm.softmax(h)), None)  # noqa: E731
        return lm.prod(lm.scan(step, x, lm.stack([x, x * x]))[0])

    def theirs(x):
        h = x
        for row in (x, x * x):
            h = torch.tanh(h * row + h.softmax(0))
        return h.prod()

    hessian = lm.vmap(lambda v: grad(lambda x: grad(ours)(x) @ v)(X))(np.eye(3))
    assert_allclose(hessian, torch.autograd.functional.hessian(theirs, torch.tensor(X)), rtol=1e-9)


def test_nested_scans_with_an_integer_carry():
    def power(x):
        def outer(carry, _):
            inner = lm.scan(lambda y, _: (y * x, None), carry[0], length=3)[0]
            return (inner, carry[1] + 1), None

        return lm.scan(outer, (lm.ones_like(x), 0), length=2)[0][0]

    assert float(grad(power)(2.0)) == 6 * 2**5


def test_it_composes_with_vmap_both_ways():
    rows = np.stack([X, -X])
    loss = lambda w, x: lm.logsumexp(w * x)  # noqa: E731
    each = torch.tensor(X * rows).softmax(1).numpy() * rows
    assert_allclose(lm.vmap(grad(loss), (None, 0))(X, rows), each)
    assert_allclose(grad(lambda w: lm.vmap(loss, (None, 0))(w, rows).sum())(X), each.sum(0))


def test_one_program_serves_every_length():
    def loss(w, x):
        return lm.mean(lm.tanh(x[1:] @ w) * x[:-1:2].sum())

    compiled = lm.compile(grad(loss), dynamic={"x": {0: lm.Dim("n", 40, ())}}, device="reference")
    for n in (2, 7, 40):
        x, w = torch.randn(n, 3).double(), torch.tensor(X, requires_grad=True)
        (wanted,) = torch.autograd.grad((torch.tanh(x[1:] @ w) * x[:-1:2].sum()).mean(), w)
        assert_allclose(compiled(X, x), wanted)


def test_gradients_have_their_arguments_types():
    x = X.astype(lm.bfloat16)
    gradient = grad(lambda x: lm.sum(lm.astype(x[np.array([0, 0])] * x[1], lm.float32)))(x)
    assert gradient.dtype == lm.bfloat16 and gradient.tolist() == [-2, 1, 0]


def test_stop_gradient():
    assert_allclose(grad(lambda x: lm.sum(x * stop_gradient({"x": x})["x"]))(X), X)


def test_a_state_changes_once_and_is_read_as_it_was():
    scale = lm.State(np.float64(2))

    def scaled(x):
        y, scale.value = x * scale.value, scale.value + 1
        return y

    _, pullback = vjp(scaled, X)
    assert_allclose(pullback(X)[0], 2 * X)
    assert (float(grad(scaled)(1.0)), float(scale.value)) == (3, 4)


@custom_gradient
def clipped(x, limit):
    return x, lambda g: (lm.clip(g, -limit, limit), None)


@custom_gradient
def pair(x):
    return (x, x * x), lambda g: g[0] * g[1]


def test_a_custom_gradient_need_not_be_linear():
    assert_allclose(grad(lambda x: clipped(x, 1.5) @ (X * 2) + x.sum())(X), [2, -0.5, 2.5])
    assert float(grad(lambda x: (lambda a, b: 3 * a + 5 * b)(*pair(x)))(1.0)) == 15
    assert clipped(X, 0.1).tolist() == X.tolist()


def test_a_custom_gradient_holds_inside_vmap_and_scan():
    limits = np.array([0.1, 0.2, 5.0])
    assert_allclose(grad(lambda x: lm.vmap(clipped)(x, limits) @ X)(X), [0.1, -0.2, 2])
    step = lambda y, _: (clipped(y * 3, 2.0), None)  # noqa: E731
    assert float(grad(lambda x: lm.scan(step, x, length=4)[0])(1.0)) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(lambda x: x * 2)(X), "one float as the result"),
        (lambda: grad(lm.sum)(np.arange(3)), "cannot differentiate by a tensor of int64"),
        (lambda: grad(lm.sum, 1)(X), "argnums 1"),
        (lambda: grad(lm.sum, has_aux=True)(X), "has_aux needs a pair"),
        (lambda: vjp(lm.exp, X)[1](X[:2]), r"shapes \[\(3,\)\], not \[\(2,\)\]"),
        (lambda: custom_gradient(lambda x: x)(X), "its result and a function"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lm.LumoraError, match=message):
        call()


def test_a_pullback_keeps_an_argument_that_is_overwritten_later():
    x = X.copy()
    _, pullback = vjp(lm.square, x)
    x[:] = 0
    assert_allclose(pullback(np.ones(3))[0], 2 * X)
