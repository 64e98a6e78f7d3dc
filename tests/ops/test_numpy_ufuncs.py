"""NumPy's operators defer to a tensor's, and its other ufuncs name Lumora's function."""

import operator

import numpy as np
import pytest

import lumora as lm
from lumora.errors import DTypeError

X = np.int32([[1, 2], [3, 1]])
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("left", [np.int32([5, 2]), np.array(2, np.int32), np.int32(2)], ids=repr)
@pytest.mark.parametrize("name", ARITHMETIC + BITWISE + COMPARISONS)
def test_an_operator_with_numpy_on_the_left_gives_a_tensor(name, left):
    apply = getattr(operator, name)
    result = apply(left, lm.asarray(X))
    assert isinstance(result, lm.Tensor)
    expected = apply(left, X)
    np.testing.assert_array_equal(result, expected.astype("f4") if name == "truediv" else expected)


def test_matrix_products_and_masked_arrays_defer_too():
    for apply, left in ((operator.matmul, X.T), (operator.sub, np.ma.array(X.T))):
        result = apply(left, lm.asarray(X))
        assert isinstance(result, lm.Tensor)
        assert result.tolist() == apply(left, X).tolist()


@pytest.mark.parametrize("name", ["add", *COMPARISONS])
def test_a_numpy_scalar_on_the_left_is_a_constant(name):
    graph = lm.graph.trace(lambda x: getattr(operator, name)(np.int32(2), x), X)
    assert not graph.leaves("weight")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (np.tanh, r"np\.tanh cannot take a Lumora tensor: use lm\.tanh,"),
        (np.arctan, r"use lm\.atan,"),
        (lambda x: np.maximum(X, x), r"use lm\.maximum,"),
        (lambda x: np.add(x, X), r"use lm\.add,"),
        (np.cbrt, "use Lumora's functions"),
        (np.add.reduce, r"np\.add\.reduce cannot"),
        (lambda x: operator.iadd(X.copy(), x), r"use y = lm\.add\(\.\.\.\)"),
    ],
)
def test_other_uses_of_a_ufunc_name_the_remedy(call, message):
    with pytest.raises(DTypeError, match=rf"{message}.*\(test_numpy_ufuncs\.py:\d+\)"):
        call(lm.asarray(X))
    with pytest.raises(DTypeError, match=message):
        lm.graph.trace(call, X)
