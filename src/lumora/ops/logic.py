"""Selection, logical operations, comparisons, and the classes of floats."""

import math

import numpy as np

from lumora.graph import dtypes, primitives
from lumora.graph.tensor import Tensor
from lumora.ops import promotion
from lumora.ops.axes import broadcast_shapes
from lumora.ops.lifting import const_value, elementwise, has_own_gradient, primitive, scalar
from lumora.ops.promotion import KINDS, Operand, as_type, cast, common_type, operand, tensor

_BITS = {dtypes.float32: dtypes.int32, dtypes.float64: dtypes.int64}
_INFINITY_BITS = {dtypes.float32: 0xFF << 23, dtypes.float64: 0x7FF << 52}


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    operands = [operand("where", x1), operand("where", x2)]
    dtype = common_type(operands)
    condition = _as_bool("where", condition)
    a, b = (Tensor(promotion.for_compute("where", x, dtype)) for x in operands)
    broadcast_shapes("where", [condition.shape, a.shape, b.shape])
    return cast(primitive("select", condition, a, b), dtype)


def _as_bool(name: str, x: Operand) -> Tensor:
    return as_type(name, x, dtypes.bool_)


def _as_bools(name: str, x1: Operand, x2: Operand) -> tuple[Tensor, Tensor]:
    a, b = _as_bool(name, x1), _as_bool(name, x2)
    broadcast_shapes(name, [a.shape, b.shape])
    return a, b


def _not(x: Tensor) -> Tensor:
    return primitive("select", x, scalar(False, x.dtype), scalar(True, x.dtype))


def _or(a: Tensor, b: Tensor) -> Tensor:
    return primitive("select", a, scalar(True, a.dtype), b)


def logical_not(x: Operand, /) -> Tensor:
    return _not(_as_bool("logical_not", x))


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    return primitive("bitand", *_as_bools("logical_and", x1, x2))


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    return _or(*_as_bools("logical_or", x1, x2))


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    a, b = _as_bools("logical_xor", x1, x2)
    return primitive("select", a, _not(b), b)


def float_bits(x: Tensor) -> Tensor:
    """The bits of a float32 or float64, as a signed integer."""
    return Tensor(primitives.bitcast(x.node, _BITS[x.dtype]))


def _magnitude_bits(x: Tensor) -> Tensor:
    bits = float_bits(x)
    return primitive("bitand", bits, scalar(np.iinfo(bits.dtype).max, bits.dtype))


@has_own_gradient
def magnitude(x: Tensor) -> Tensor:
    """A float32 or float64 with its sign bit cleared."""
    return Tensor(primitives.bitcast(_magnitude_bits(x).node, x.dtype))


def _full(value: bool, like: Tensor) -> Tensor:
    return Tensor(primitives.broadcast(primitives.constant(value, dtypes.bool_), like.shape))


@elementwise()
def isnan(x: Tensor, /) -> Tensor:
    return _magnitude_bits(x) > _INFINITY_BITS[x.dtype] if x.dtype in _BITS else _full(False, x)


@elementwise()
def isinf(x: Tensor, /) -> Tensor:
    return magnitude(x) > float(np.finfo(x.dtype).max) if x.dtype in _BITS else _full(False, x)


@elementwise()
def isfinite(x: Tensor, /) -> Tensor:
    return magnitude(x) < math.inf if x.dtype in _BITS else _full(True, x)


def _or_nan(condition: Tensor, *operands: Tensor) -> Tensor:
    """`condition`, or that any of `operands` is NaN."""
    for x in operands:
        if x.dtype in _BITS and (const_value(x) is None or math.isnan(const_value(x))):
            condition = _or(condition, isnan(x))
    return condition


def _less(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == dtypes.bool_:
        return primitive("bitand", _not(a), b)
    return primitive("less", a, b)


@elementwise()
def less(x1: Tensor, x2: Tensor, /) -> Tensor:
    return _less(x1, x2)


@elementwise()
def greater(x1: Tensor, x2: Tensor, /) -> Tensor:
    return _less(x2, x1)


@elementwise()
def less_equal(x1: Tensor, x2: Tensor, /) -> Tensor:
    return _not(_or_nan(_less(x2, x1), x1, x2))


@elementwise()
def greater_equal(x1: Tensor, x2: Tensor, /) -> Tensor:
    return less_equal(x2, x1)


@elementwise()
def not_equal(x1: Tensor, x2: Tensor, /) -> Tensor:
    return _or_nan(_or(_less(x1, x2), _less(x2, x1)), x1, x2)


@elementwise()
def equal(x1: Tensor, x2: Tensor, /) -> Tensor:
    return _not(not_equal(x1, x2))


@elementwise()
@has_own_gradient
def maximum(x1: Tensor, x2: Tensor, /) -> Tensor:
    return primitive("select", _or_nan(_less(x1, x2), x2), x2, x1)


@elementwise()
@has_own_gradient
def minimum(x1: Tensor, x2: Tensor, /) -> Tensor:
    return primitive("select", _or_nan(_less(x2, x1), x2), x2, x1)


@elementwise()
@has_own_gradient
def _at_least(x: Tensor, bound: Tensor, /) -> Tensor:
    return maximum(x, bound)


@elementwise()
@has_own_gradient
def _at_most(x: Tensor, bound: Tensor, /) -> Tensor:
    return minimum(x, bound)


def clip(x: Operand, /, min: Operand = None, max: Operand = None) -> Tensor:
    """`x` limited to the bounds. It keeps its type, unless they are floats and it is not."""
    x = tensor("clip", x)
    for bound, limit in ((min, _at_least), (max, _at_most)):
        if bound is not None:
            limited = limit(x, bound)
            widens = KINDS[x.dtype] != "f" and KINDS[limited.dtype] == "f"
            x = limited if widens else cast(limited, x.dtype)
    return x
