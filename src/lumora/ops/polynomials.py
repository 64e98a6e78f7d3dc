"""Polynomial evaluation, and Chebyshev approximation of smooth functions."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from lumora.graph import dtypes
from lumora.graph.tensor import Tensor

_NODES = 64  # Chebyshev nodes: far more than the degree of any fit.
# A term below this is lost in the rounding of a value near 1.
_TOLERANCES = {dtypes.float32: 3e-8, dtypes.float64: 1e-15}


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule. The constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def fitted(function: Callable[[float], float], x: Tensor, low: float, high: float) -> Tensor:
    """A polynomial in `x` that approximates `function`, which is near 1, on `[low, high]`."""
    centre = (low + high) / 2 if low else 0.0  # Powers of a centred variable cancel less.
    coefficients = _fit(function, low, high, centre, _TOLERANCES[x.dtype])
    return polynomial(x - centre if centre else x, coefficients)


def fitted_odd(function: Callable[[float], float], x: Tensor) -> Tensor:
    """An odd `function` from -1 to 1, as `x` times a polynomial in `x * x`."""
    return x * fitted(_over_x(function), x * x, 0, 1)


@cache
def _over_x(function: Callable[[float], float]) -> Callable[[float], float]:
    return lambda square: function(math.sqrt(square)) / math.sqrt(square)


@cache
def _fit(
    function: Callable[[float], float], low: float, high: float, centre: float, tolerance: float
) -> list[float]:
    """A Chebyshev series, cut where its terms stop mattering, is close to the best polynomial."""
    odd = 2 * np.arange(_NODES) + 1
    # Angles are reduced as integers, or their rounding would drown the small terms.
    cosines = np.cos(np.outer(np.arange(_NODES), odd) % (4 * _NODES) * (np.pi / (2 * _NODES)))
    values = [function(low + (high - low) * (1 + t) / 2) for t in cosines[1]]
    terms = (cosines * values).mean(axis=1) * np.where(odd > 1, 2, 1)
    length = next(n for n in range(2, _NODES) if np.abs(terms[n : n + 2]).max() < tolerance)
    series = np.polynomial.Chebyshev(terms[:length], (low - centre, high - centre))
    return [float(term) for term in series.convert(kind=np.polynomial.Polynomial).coef]
