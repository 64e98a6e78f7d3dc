"""The table of bilinear schemes: ways to slide a short filter with fewer multiplications.

A scheme is three small matrices around a pointwise product:

    outputs = A @ ((G @ filter) * (B @ inputs))

Each of these is Toom and Cook's, as in Winograd's convolution. It multiplies two polynomials at a
few points, and at infinity, and interpolates. So its points determine its matrices.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from lumora.graph.dtypes import Array

_FEW = (0.0, 1.0, -1.0)
# These give half the error of the usual 1 and 2, and keep `A` and `B` exact in float32.
_MANY = (0.0, 0.625, -0.625, 1.5, -1.5)


class Scheme(NamedTuple):
    outputs: int
    taps: int
    points: tuple[float, ...]
    error: float  # For each axis, how many times that of the plain sum. A test measures it.

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1


SCHEMES = (
    Scheme(2, 3, _FEW, error=1.5),
    Scheme(4, 3, _MANY, error=3.0),
    Scheme(3, 2, _FEW, error=1.6),
    Scheme(5, 2, _MANY, error=3.0),
    Scheme(3, 4, _MANY, error=3.0),
    Scheme(2, 5, _MANY, error=3.0),
)


class Matrices(NamedTuple):
    for_inputs: Array  # B
    for_filter: Array  # G
    for_outputs: Array  # A


@cache
def matrices(scheme: Scheme) -> Matrices:
    points = np.array(scheme.points)
    others = [np.delete(points, i) for i in range(len(points))]

    def values_at_points(length: int) -> Array:
        """Evaluates a polynomial. At infinity that gives its last coefficient."""
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    # Lagrange's polynomials. Their divisors go to the filter, which is often transformed only once.
    lagrange = [*(np.append(polyfromroots(x), 0) for x in others), polyfromroots(points)]
    divisors = [*(np.prod(point - x) for point, x in zip(points, others, strict=True)), 1]
    for_filter = values_at_points(scheme.taps) / np.array(divisors)[:, None]
    return Matrices(np.array(lagrange), for_filter, values_at_points(scheme.outputs).T)
