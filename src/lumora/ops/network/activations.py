"""Activations. A branch that `where` leaves out gets a harmless input, to keep gradients finite."""

import math
from typing import Any

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.index import Index
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_shape
from lumora.ops.elementary import LOG2_E
from lumora.ops.indexing import index_array
from lumora.ops.lifting import as_call, floating
from lumora.ops.polynomials import polynomial
from lumora.ops.promotion import Operand, as_dtype, cast

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# The normal distribution's tail beyond x is exp(-x * x / 2) times this polynomial in
# 1 / (3.75 + x), which has no constant term: a minimax fit, within 8e-7 from 0 to 14.5.
_TAIL_SHIFT = 3.75
_TAIL = (0.398627202, 1.51839326, 4.56510908, 26.3808221, -38.0654108, 507.571067, -682.38463)
# Beyond this, both forms of gelu are x or zero even in float64.
_GELU_LIMIT = 40
# The tanh form's tail leaves float32 about here, where an error in its exponent counts the most.
# Squares are taken relative to this point, which makes them exact near it.
_TANH_UNDERFLOW = 10.15625


@floating
def gelu(x: Tensor, /, *, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function, or times its `approximate` tanh form."""
    is_text = isinstance(approximate, str)  # PyTorch's "none" would count as true.
    check(not is_text, f"gelu: approximate is True or False, not {approximate!r}", DTypeError)
    return as_call(("gelu", approximate), _gelu(x, approximate), x)


def _gelu(x: Tensor, approximate: bool) -> Tensor:
    size = ops.where(x < 0, -x, x)
    size = ops.where(size < _GELU_LIMIT, size, _GELU_LIMIT)
    if approximate:
        rate = -2 * math.sqrt(2 / math.pi) * LOG2_E
        cubic = 0.044715 * rate
        shifted_square = (size - _TANH_UNDERFLOW) * (size + _TANH_UNDERFLOW)
        slope = shifted_square * cubic + (rate + _TANH_UNDERFLOW**2 * cubic)
        decay = ops.exp2(size * slope)
        return ops.relu(x) - size * decay / (1 + decay)
    if x.dtype == dtypes.float64:
        return ops.relu(x) - size * ops.erfc(size * math.sqrt(0.5)) / 2
    # One branch serves both tails, at half the cost of erfc.
    inverse = 1 / (size + _TAIL_SHIFT)
    tail = inverse * polynomial(inverse, _TAIL)
    return ops.relu(x) - size * tail * ops.exp2(size * size * (-LOG2_E / 2))


@floating
def elu(x: Tensor, /, alpha: float = 1.0) -> Tensor:
    return ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x)))


@floating
def selu(x: Tensor, /) -> Tensor:
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


@floating
def leaky_relu(x: Tensor, /, slope: Operand = 0.01) -> Tensor:
    """`slope` may be a tensor that broadcasts, which makes this PReLU."""
    return ops.where(x > 0, x, x * slope)


@floating
def hard_sigmoid(x: Tensor, /) -> Tensor:
    """Rises from 0 at -3 to 1 at 3."""
    return ops.where(x > 3, 1, ops.relu(x + 3) * (1 / 6))


@floating
def hard_swish(x: Tensor, /) -> Tensor:
    return ops.where(x < -3, 0, x) * hard_sigmoid(x)


@floating
def mish(x: Tensor, /) -> Tensor:
    """`x * tanh(softplus(x))`, from a single exponential."""
    # Use the exponential's square root, since `exp(x)` underflows before the result does.
    # Outside the bounds of the clip, the result is 0 or x even in float64.
    clipped = ops.clip(x, -800, 20)
    root = ops.exp2(clipped * (LOG2_E / 2))
    exponential = root * root
    rest = root * (exponential + 2) / (exponential * (exponential + 2) + 2)
    return ops.where(x > 20, x, clipped * root * rest)


@floating
def log_sigmoid(x: Tensor, /) -> Tensor:
    return -ops.softplus(-x)


def one_hot(indices: Operand, classes: Index, *, dtype: Any = dtypes.float32) -> Tensor:
    """A new last axis that is 1 at each index. An index outside the classes gives all zeros."""
    indices, (classes,) = index_array("one_hot", indices), as_shape("one_hot", [classes])
    hits = cast(indices, dtypes.int64)[..., None] == ops.arange(classes)
    return cast(hits, as_dtype("one_hot", dtype))
