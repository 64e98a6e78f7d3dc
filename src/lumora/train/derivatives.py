"""The partial derivatives of elementwise functions, in terms of the output `y` and the operands.

Most of these functions are composed from primitives. Differentiating those would give the
derivative of a polynomial that only approximates the function, or zero where they work on bits.
"""

import math
from collections.abc import Callable
from typing import Any

import lumora as lm

_LN_2, _HALF_ROOT_PI = math.log(2), math.sqrt(math.pi) / 2
# The approximate GELU is x * sigmoid(_GELU_SCALE * (x + _GELU_CUBIC * x**3)).
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_GELU_LIMIT = 40  # Beyond this the derivative is 0 or 1, and the powers of x could overflow.


def _sigmoid(x: lm.Tensor) -> lm.Tensor:
    """Not `y * (1 - y)`, which is zero as soon as `y` rounds to 1."""
    decay = lm.exp(-lm.abs(x))
    return decay / ((1 + decay) * (1 + decay))


def _gelu(y: lm.Tensor, x: lm.Tensor, approximate: bool) -> lm.Tensor:
    x = lm.clip(x, -_GELU_LIMIT, _GELU_LIMIT)
    if approximate:
        inner = x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * x * x)
        rate = _GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * x * x
        return lm.sigmoid(inner) + x * rate * _sigmoid(inner)
    return lm.erfc(x * -math.sqrt(0.5)) / 2 + x * lm.exp(x * x * -0.5) / math.sqrt(2 * math.pi)


def _extremum(first_wins: lm.Tensor, second_wins: lm.Tensor, y: lm.Tensor) -> tuple[Any, Any]:
    """For a maximum or minimum. Equal operands get half each."""
    share = lm.astype(lm.where(first_wins, 1, lm.where(second_wins, 0, 0.5)), y.dtype)
    return share, 1 - share


def _power(y: lm.Tensor, a: lm.Tensor, b: lm.Tensor) -> tuple[Any, Any]:
    by_base = lm.where(b == 0, 0, b * a ** lm.where(b == 0, 1, b - 1))
    return by_base, y * lm.log(lm.where((a == 0) & (b >= 0), 1, a))


def _atan2(y: lm.Tensor, rise: lm.Tensor, run: lm.Tensor) -> tuple[Any, Any]:
    length = lm.hypot(rise, run)
    length = lm.where(length == 0, 1, length)
    return run / length / length, -rise / length / length


def _asin(x: lm.Tensor) -> lm.Tensor:
    return lm.rsqrt((1 - x) * (1 + x))


# Each returns a derivative for each operand: a float tensor, 1, None for zero, or a boolean tensor
# that selects where the cotangent passes.
DERIVATIVES: dict[str, Callable[..., Any]] = {
    "exp2": lambda y, x: y * _LN_2,
    "log2": lambda y, x: 1 / (x * _LN_2),
    "sin": lambda y, x: lm.cos(x),
    "sqrt": lambda y, x: 0.5 / y,
    "add": lambda y, a, b: (1, 1),
    "mul": lambda y, a, b: (b, a),
    "mod": lambda y, a, b: (1, -(a // b)),
    "select": lambda y, condition, a, b: (None, condition, ~condition),
    "cast": lambda y, x: 1,
    "bitcast": lambda y, x: None,
    # The rest are the labels of composed functions.
    "acos": lambda y, x: -_asin(x),
    "acosh": lambda y, x: lm.rsqrt(x - 1) * lm.rsqrt(x + 1),
    "asin": lambda y, x: _asin(x),
    "asinh": lambda y, x: 1 / lm.hypot(x, 1),
    "at_least": lambda y, x, bound: (~(x < bound), x < bound),
    "at_most": lambda y, x, bound: (~(x > bound), x > bound),
    "atan": lambda y, x: 1 / (1 + x * x),
    "atan2": _atan2,
    "atanh": lambda y, x: 1 / ((1 - x) * (1 + x)),
    "copysign": lambda y, a, b: (lm.sign(a) * lm.sign(y), None),
    "cos": lambda y, x: -lm.sin(x),
    "cosh": lambda y, x: lm.sinh(x),
    "erf": lambda y, x: lm.exp(-(x * x)) / _HALF_ROOT_PI,
    "erfc": lambda y, x: lm.exp(-(x * x)) / -_HALF_ROOT_PI,
    "erfinv": lambda y, x: lm.exp(y * y) * _HALF_ROOT_PI,
    "exp": lambda y, x: y,
    "expm1": lambda y, x: lm.exp(x),
    "float_power": _power,
    "floor": lambda y, x: None,
    "floor_divide": lambda y, a, b: (None, None),
    "fmod": lambda y, a, b: (1, -lm.round((a - y) / b)),
    "gelu": _gelu,
    "hypot": lambda y, a, b: (a / lm.where(y == 0, 1, y), b / lm.where(y == 0, 1, y)),
    "length": lambda y, square: 0.5 / lm.where(y == 0, lm.inf, y),
    "lgamma": lambda y, x: lm.digamma(x),
    "log1p": lambda y, x: 1 / (1 + x),
    "logaddexp": lambda y, a, b: (lm.sigmoid(a - b), lm.sigmoid(b - a)),
    "magnitude": lambda y, x: lm.sign(x),
    "maximum": lambda y, a, b: _extremum(a > b, a < b, y),
    "minimum": lambda y, a, b: _extremum(a < b, a > b, y),
    "relu": lambda y, x: y > 0,
    "round": lambda y, x: None,
    "rsqrt": lambda y, x: y * y * y * -0.5,
    "sigmoid": lambda y, x: _sigmoid(x),
    "silu": lambda y, x: lm.sigmoid(x) + x * _sigmoid(x),
    "sinh": lambda y, x: lm.cosh(x),
    "softplus": lambda y, x: lm.sigmoid(x),
    "tan": lambda y, x: 1 + y * y,
    "tanh": lambda y, x: _sigmoid(x * 2) * 4,
}
