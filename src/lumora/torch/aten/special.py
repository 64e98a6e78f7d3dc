"""Special functions that only PyTorch has. They are computed in float64, and then rounded."""

from collections.abc import Callable, Sequence
from functools import partial
from math import factorial, prod, sqrt
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, translates

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_ZETA_TERMS = 12  # After these, the Euler-Maclaurin formula is accurate in float64.
# Above these arguments, each truncated asymptotic series is accurate in float64.
_BESSEL_ASYMPTOTIC, _ERFCX_ASYMPTOTIC = 25, 25
_BESSEL_TERMS, _BESSEL_ASYMPTOTIC_TERMS, _ERFCX_TERMS = 42, 20, 8  # Enough for float64 at 25.
_NDTRI_TAIL = 1e-3  # Below this, `2 * p - 1` loses digits of `p`.


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule. The constant term comes first."""
    total = lm.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _positive_zeta(s: Any, q: Tensor) -> Tensor:
    far = q + _ZETA_TERMS
    tail, rising = far / (s - 1) + 0.5, s / far
    for k, number in _BERNOULLI.items():
        tail = tail + rising * (number / factorial(k))
        rising = rising * (s + k - 1) * (s + k) / (far * far)
    head = lm.sum((q[..., None] + lm.arange(_ZETA_TERMS)) ** -s[..., None], axis=-1)
    return head + lm.where(far**-s == 0, 0, tail * far**-s)


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """The Hurwitz zeta function. For `q < 0`, the negative terms are a difference of two sums."""
    fraction = q - lm.floor(q)
    negatives = _positive_zeta(s, 1 - fraction) - _positive_zeta(s, 1 - q)
    negatives = lm.where(s % 2 == 0, negatives, lm.where(s % 2 == 1, -negatives, lm.nan))
    value = _positive_zeta(s, lm.where(q > 0, q, fraction)) + lm.where(q > 0, 0, negatives)
    is_pole = (s == 1) | ((q <= 0) & (q == lm.floor(q)))
    return lm.where(s < 1, lm.nan, lm.where(is_pole, lm.inf, value))


def scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    """`exp(-abs(x))` times the modified Bessel function of the first kind, of order 0 or 1."""
    size = lm.abs(x)
    terms = [1 / (factorial(k) * factorial(k + order)) for k in range(_BESSEL_TERMS)]
    near = _polynomial(x * x / 4, terms) * lm.exp(-size) * (size / 2 if order else 1)
    factors = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, _BESSEL_ASYMPTOTIC_TERMS)]
    far_terms = [prod(factors[:k]) for k in range(_BESSEL_ASYMPTOTIC_TERMS)]
    far = _polynomial(1 / size, far_terms) * lm.rsqrt(2 * lm.pi * size)
    value = lm.where(size < _BESSEL_ASYMPTOTIC, near, far)
    return lm.copysign(value, x) if order else value


def _bessel_i(order: int, x: Tensor) -> Tensor:
    return scaled_bessel_i(order, x) * lm.exp(lm.abs(x))


def _erfcx(x: Tensor) -> Tensor:
    terms = [float(prod(range(1, 2 * k, 2))) for k in range(_ERFCX_TERMS)]
    far = _polynomial(-0.5 / (x * x), terms) / (x * sqrt(lm.pi))
    return lm.where(x < _ERFCX_ASYMPTOTIC, lm.exp(x * x) * lm.erfc(x), far)


def _ndtri(p: Tensor) -> Tensor:
    """In the lower tail, Newton's method solves `log(erfc(y)) = log(2 * p)`."""
    depth = -lm.log(2 * p)
    y = lm.sqrt(depth - lm.log(lm.pi * depth) / 2)
    for _ in range(3):
        scaled = _erfcx(y)
        y = y + (lm.log(scaled) - y * y + depth) * scaled * (sqrt(lm.pi) / 2)
    return sqrt(2) * lm.where((p > 0) & (p < _NDTRI_TAIL), -y, lm.erfinv(2 * p - 1))


def _in_float64(function: Callable[..., Tensor], op: AtenOp, *operands: Any) -> Tensor:
    return function(*(lm.astype(op.operand(x), lm.float64) for x in operands))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "prims.zeta": _zeta,
    "prims.erfcx": _erfcx,
    "prims.ndtri": _ndtri,
    "prims.spherical_bessel_j0": lambda x: lm.where(
        x == 0, 1, lm.where(lm.isinf(x), 0, lm.sin(x) / x)
    ),
}
for _order in (0, 1):
    _FUNCTIONS[f"prims.bessel_i{_order}e"] = partial(scaled_bessel_i, _order)
    _names = f"prims.bessel_i{_order} special_modified_bessel_i{_order}"
    _FUNCTIONS[_names] = partial(_bessel_i, _order)
for _names, _function in _FUNCTIONS.items():
    translates(_names)(partial(_in_float64, _function))


@translates("polygamma")
def polygamma(op: AtenOp, order: int, x: Tensor) -> Tensor:
    if order == 0:
        return lm.digamma(op.operand(x))
    zeta = _zeta(lm.asarray(order + 1, dtype=lm.float64), lm.astype(op.operand(x), lm.float64))
    return zeta * prod(map(float, range(1, order + 1)), start=(-1.0) ** (order + 1))


@translates("prims.frexp")
def frexp(op: AtenOp, x: Tensor) -> list[Tensor]:
    """The fields are read from a float64's bits, after a subnormal number is scaled up."""
    x = lm.astype(x, lm.float64)
    is_tiny = lm.abs(x) < 2.0**-1000
    bits = lm.bitcast(lm.where(is_tiny, x * 2.0**64, x), lm.int64)
    field = (bits >> 52) & 0x7FF
    mantissa = lm.bitcast(bits - ((field - 1022) << 52), lm.float64)
    exponent, is_ordinary = field - lm.where(is_tiny, 1022 + 64, 1022), lm.isfinite(x) & (x != 0)
    return [lm.where(is_ordinary, mantissa, x), lm.where(is_ordinary, exponent, 0)]
