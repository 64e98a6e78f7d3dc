"""Roots, exponentials, logarithms, sines, and the activations made of them."""

import math

from lumora.graph import dtypes
from lumora.graph.tensor import Tensor
from lumora.ops.lifting import elementwise, floating, has_own_gradient, primitive
from lumora.ops.logic import isinf, magnitude, where
from lumora.ops.polynomials import polynomial
from lumora.ops.promotion import cast

LOG2_E, LN_2 = math.log2(math.e), math.log(2)


def _tanh_series(terms: int) -> list[float]:
    """The coefficients of x, x**3, ... in tanh, from its equation `y' = 1 - y * y`."""
    series = [1.0]
    for n in range(1, terms):
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * n + 1))
    return series


# Below these sizes a subtraction from 1 would cancel, and the series are right to the last place.
_TANH_SMALL, _EXPM1_SMALL = 0.35, 0.5
_TANH = {dtypes.float32: _tanh_series(6), dtypes.float64: _tanh_series(13)}
_EXPM1 = {
    dtype: [1 / math.factorial(n + 1) for n in range(terms)]
    for dtype, terms in ((dtypes.float32, 8), (dtypes.float64, 15))
}


@floating
def sqrt(x: Tensor, /) -> Tensor:
    return primitive("sqrt", x)


@floating
@has_own_gradient
def rsqrt(x: Tensor, /) -> Tensor:
    return 1 / sqrt(x)


@floating
def exp2(x: Tensor, /) -> Tensor:
    return primitive("exp2", x)


@floating
@has_own_gradient
def exp(x: Tensor, /) -> Tensor:
    """Its relative error grows with `abs(x)`, as does that of rounding `x` itself."""
    return primitive("exp2", x * LOG2_E)


@floating
@has_own_gradient
def expm1(x: Tensor, /) -> Tensor:
    small = magnitude(x) < _EXPM1_SMALL
    near = where(small, x, 0)
    return where(small, near * polynomial(near, _EXPM1[x.dtype]), exp(x) - 1)


@floating
def log2(x: Tensor, /) -> Tensor:
    return primitive("log2", x)


@floating
def log(x: Tensor, /) -> Tensor:
    return primitive("log2", x) * LN_2


@floating
def log10(x: Tensor, /) -> Tensor:
    return primitive("log2", x) * math.log10(2)


@floating
@has_own_gradient
def log1p(x: Tensor, /) -> Tensor:
    # `kept` is the part of x that survives the addition, and the ratio restores the rest.
    total = 1 + x
    kept = total - 1
    plain = (kept == 0) | isinf(kept)
    return where(plain & (x > -1), x, log(total) * (x / where(plain, 1, kept)))


@elementwise(fractional=True)
@has_own_gradient
def logaddexp(x1: Tensor, x2: Tensor, /) -> Tensor:
    # In float64, because the two terms cancel wherever the exponentials add up to about 1.
    a, b = cast(x1, dtypes.float64), cast(x2, dtypes.float64)
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    gap = where(isinf(larger) & isinf(smaller), -math.inf, smaller - larger)
    return cast(larger + log1p(exp(gap)), x1.dtype)


@floating
def sin(x: Tensor, /) -> Tensor:
    return primitive("sin", x)


@floating
@has_own_gradient
def cos(x: Tensor, /) -> Tensor:
    # Halving is exact, whereas adding pi/2 would round away the phase of a large angle.
    half = sin(x * 0.5)
    return 1 - 2 * half * half


def _negative_abs(x: Tensor) -> Tensor:
    """`-abs(x)`, whose exponential cannot overflow. Its slope at 0 is that for `x > 0`."""
    return where(x < 0, x, -x)


@floating
@has_own_gradient
def tanh(x: Tensor, /) -> Tensor:
    size = magnitude(x)
    decay = exp2(size * (-2 * LOG2_E))
    far = (1 - decay) / (1 + decay)
    small = size < _TANH_SMALL
    near = where(small, x, 0)
    return where(small, near * polynomial(near * near, _TANH[x.dtype]), where(x < 0, -far, far))


@floating
@has_own_gradient
def sigmoid(x: Tensor, /) -> Tensor:
    decay = exp(_negative_abs(x))
    return where(x < 0, decay, 1) / (1 + decay)


@floating
@has_own_gradient
def silu(x: Tensor, /) -> Tensor:
    # Multiply by the exponential's square root twice: `exp(x)` underflows before the result does.
    root = exp2(_negative_abs(x) * (LOG2_E / 2))
    return where(x < 0, x * root * root, x) / (1 + root * root)


@elementwise("iuf")
@has_own_gradient
def relu(x: Tensor, /) -> Tensor:
    return where(x < 0, 0, x)


@floating
@has_own_gradient
def softplus(x: Tensor, /) -> Tensor:
    return relu(x) + log1p(exp(_negative_abs(x)))
