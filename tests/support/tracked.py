"""A traced tensor together with its value in NumPy, and a bound on how far it may round off.

Floats are held as float64 "true" values. Each operation widens the bound by a running error
analysis, so a check needs no guessed tolerance. A bound of zero means that every order of
evaluation gives the same bits, and only such values are compared, truncated or bitcast.
"""

import operator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from support.cases import FLOATS, HALVES

import lumora as lm

# Sums and products of multiples of GRID are exact in float32 while they stay below LIMIT.
GRID, LIMIT = 2.0**-10, 2.0**13


@dataclass(eq=False)
class Tracked:
    tensor: lm.Tensor
    value: np.ndarray
    error: np.ndarray | float = 0.0

    def __post_init__(self):
        self.value = np.asarray(self.value, np.float64 if self.is_float else self.dtype)
        self.error = np.broadcast_to(np.asarray(self.error, np.float64), self.value.shape)

    @property
    def dtype(self):
        return self.tensor.dtype

    @property
    def is_float(self):
        return self.dtype in FLOATS

    @property
    def is_exact(self):
        return not self.error.any()

    def moved(self, tensor, move):
        """The result of an operation that only moves elements, as `move` does in NumPy."""
        return Tracked(tensor, move(self.value), move(self.error))

    def assert_matches(self, result, name):
        result = np.asarray(result)
        assert (result.dtype, result.shape) == (self.dtype, self.value.shape), name
        if not self.is_float:
            np.testing.assert_array_equal(result, self.value, err_msg=name)
            return
        bad = ~(np.abs(result.astype(np.float64) - self.value) <= self.error)
        assert not bad.any(), f"{name}: {result[bad]} != {self.value[bad]} +- {self.error[bad]}"


def constant(value, dtype):
    return Tracked(lm.asarray(value, dtype=dtype), value)


def rounded(tensor, value, error, ulps=2, size=None, terms=None):
    """Add the rounding of one operation. It is exact if it only adds up small exact `terms`."""
    if tensor.dtype not in FLOATS:
        return Tracked(tensor, value)
    size = np.abs(value) if size is None else size
    summed = terms is not None and tensor.dtype not in HALVES and not np.any(error)
    if summed and np.all(size < LIMIT) and not any(np.any(x % GRID) for x in terms):
        return Tracked(tensor, value)
    info = ml_dtypes.finfo(tensor.dtype)
    rounding = ulps * float(info.eps) * (size + error) + float(info.tiny)
    return Tracked(
        tensor, value, np.where(size + error < float(info.max), error + rounding, np.inf)
    )


def cast(x, dtype):
    """`None` where the result would hang on rounding, or is not defined."""
    if x.dtype == dtype:
        return x
    tensor = x.tensor.astype(dtype)
    if dtype in FLOATS and not x.is_exact:
        return rounded(tensor, x.value, x.error, ulps=1)
    if not x.is_exact:
        return None
    if x.is_float and dtype.kind in "iu":
        whole, info = np.trunc(x.value), np.iinfo(dtype)
        if np.any((whole < info.min) | (whole > info.max)):
            return None
    return Tracked(tensor, x.value.astype(dtype))


def add(a, b):
    terms = [a.value, b.value]
    size = np.abs(a.value) + np.abs(b.value)
    return rounded(a.tensor + b.tensor, a.value + b.value, a.error + b.error, 2, size, terms)


def multiply(a, b):
    value = a.value * b.value
    error = a.error * np.abs(b.value) + b.error * np.abs(a.value) + a.error * b.error
    return rounded(a.tensor * b.tensor, value, error, terms=[value])


def positive(x):
    """A float of at least 1, which is safe to divide by and to take roots and logarithms of."""
    return add(multiply(x, x), constant(1, x.dtype))


def divide(a, b):
    if not a.is_float:
        return Tracked(a.tensor // b.tensor, a.value // b.value)
    b = positive(b)
    value = a.value / b.value
    error = (a.error + np.abs(value) * b.error) / np.maximum(b.value - b.error, 1)
    return rounded(a.tensor / b.tensor, value, error)


def remainder(a, b):
    b = positive(b) if b.is_float else b
    return _exactly(operator.mod, a, b) if a.dtype not in HALVES else None


def less(a, b):
    return _exactly(operator.lt, a, b)


def bitand(a, b):
    return None if a.is_float else _exactly(operator.and_, a, b)


def _exactly(op, a, b):
    exact = a.is_exact and b.is_exact
    return Tracked(op(a.tensor, b.tensor), op(a.value, b.value)) if exact else None


def select(condition, a, b):
    tensor = lm.where(condition.tensor, a.tensor, b.tensor)
    value, error = (
        np.where(condition.value, a.value, b.value),
        np.where(condition.value, a.error, b.error),
    )
    return Tracked(tensor, value, error)


def unary(name, x):
    x = positive(x) if name in ("log2", "sqrt") else x
    function, tensor = getattr(np, name), getattr(lm, name)(x.tensor)
    value = function(x.value)
    if name == "sin":
        return rounded(tensor, value, x.error, ulps=4, size=1)
    swings = [np.abs(function(x.value + side * x.error) - value) for side in (-1, 1)]
    return rounded(tensor, value, np.maximum(*swings), ulps=4)


def total(x, axes, keepdims=False):
    tensor = lm.sum(x.tensor, axes, dtype=x.dtype, keepdims=keepdims)
    value, size, error = (
        y.sum(axes, y.dtype, keepdims=keepdims) for y in (x.value, np.abs(x.value), x.error)
    )
    terms = np.prod([x.value.shape[axis] for axis in axes])
    return rounded(tensor, value, error, 1 if x.dtype in HALVES else terms, size, [x.value])


def largest(x, axes, keepdims=False):
    if any(x.value.shape[axis] == 0 for axis in axes):
        return None
    return x.moved(
        lm.max(x.tensor, axes, keepdims=keepdims), lambda y: y.max(axes, keepdims=keepdims)
    )


def product(x, axes, keepdims=False):
    if x.is_float:  # Few factors, all near 1, so that no order of them overflows.
        near_zero = multiply(unary("sin", x), constant(0.25, x.dtype))
        x, axes = add(near_zero, constant(1, x.dtype)), axes[:1]
    tensor = lm.prod(x.tensor, axes, dtype=x.dtype, keepdims=keepdims)
    value, most = (y.prod(axes, y.dtype, keepdims=keepdims) for y in (x.value, x.value + x.error))
    terms = np.prod([x.value.shape[axis] for axis in axes])
    return rounded(tensor, value, most - value, 1 if x.dtype in HALVES else terms + 1)
