"""Samplers, which turn the random bits of threefry.py into draws from a distribution."""

import math
import numbers
from typing import Any

import numpy as np

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph import dtypes, make, require
from lumora.graph.dtypes import DType, float32, float64, int64, uint32, uint64
from lumora.graph.index import Affine, Shape
from lumora.graph.node import user_line
from lumora.graph.primitives import broadcasts_to, check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axis, as_shape, replace_axis
from lumora.ops.promotion import Operand, as_type, cast, compute_type, float_type, tensor
from lumora.random.threefry import checked_dtype, random_bits, random_words, split_words

_WORDS = {float32: uint32, float64: uint64}  # The bits from which each float is made.


def uniform(
    key: Operand, shape: Any = (), dtype: Any = float32, minval: Operand = 0, maxval: Operand = 1
) -> Tensor:
    """Floats from `minval` up to, but never, `maxval`."""
    name = "random.uniform"
    shape, dtype = as_shape(name, shape), checked_dtype(name, dtype, "f", "a floating")
    low, high = (_checked_shape(name, as_type(name, x, dtype), shape) for x in (minval, maxval))
    # The bounds are halved, so that the width of the widest range does not overflow.
    start, end = (cast(x, compute_type(dtype)) * 0.5 for x in (low, high))
    values = cast((start + _fractions(name, key, shape, dtype) * (end - start)) * 2, dtype)
    # Values that round up to `maxval` become `minval`, which rounding gives only half its share.
    return ops.where(values < high, values, low)


def normal(key: Operand, shape: Any = (), dtype: Any = float32) -> Tensor:
    """Standard normal floats, by Box and Muller's method. They reach 6.7, or 9.4 in float64."""
    name = "random.normal"
    shape, dtype = as_shape(name, shape), checked_dtype(name, dtype, "f", "a floating")
    inner = compute_type(dtype)
    first, second = (
        random_bits(name, key, (2, *shape), uint64)
        if inner == float64
        else random_words(name, key, shape)
    )
    radius = ops.sqrt(-2 * ops.log(_open_fractions(first, inner)))
    signed = ops.bitcast(second, f"int{8 * inner.itemsize}")
    angle = (cast(signed, inner) + 0.5) * (math.pi / 256**inner.itemsize)
    return cast(radius * ops.sin(angle), dtype)


def randint(
    key: Operand, shape: Any, minval: Operand, maxval: Operand, dtype: Any = int64
) -> Tensor:
    """Integers from `minval` up to, but never, `maxval`. Traced bounds that cross give `minval`."""
    name = "random.randint"
    shape, dtype = as_shape(name, shape), checked_dtype(name, dtype, "iu", "an integer")
    narrow = dtype.itemsize < 8
    if isinstance(minval, numbers.Integral) and isinstance(maxval, numbers.Integral):
        minval, maxval = int(minval), int(maxval)
        check(minval < maxval, f"{name}: there is no integer from {minval} up to {maxval}")
        narrow = maxval - minval <= 1 << 32
    first, last = _bound(name, minval, 0, dtype, shape), _bound(name, maxval, 1, dtype, shape)
    start = cast(first, uint64)
    span = cast(ops.maximum(first, last), uint64) - start + 1
    # Each draw has at least 32 bits more than the span, which bounds the bias.
    if narrow:
        return cast(start + random_bits(name, key, shape, uint64) % span, dtype)
    # Otherwise the offset is the top 64 bits of a 128-bit draw times the span.
    upper, lower = random_bits(name, key, (2, *shape), uint64)
    middle = upper * span
    carry = middle + _high_product(lower, span) < middle
    offset = _high_product(upper, span) + cast(carry, uint64)
    return cast(start + ops.where(span > 0, offset, upper), dtype)


def bernoulli(key: Operand, p: Operand = 0.5, shape: Any = None) -> Tensor:
    """Booleans that are true with probability `p`, in its shape unless one is given."""
    name = "random.bernoulli"
    p = tensor(name, p)
    shape = p.shape if shape is None else as_shape(name, shape)
    dtype = compute_type(float_type(p.dtype))
    return _fractions(name, key, shape, dtype) < _checked_shape(name, cast(p, dtype), shape)


def categorical(key: Operand, logits: Operand, axis: int = -1, shape: Any = None) -> Tensor:
    """Indices along `axis`, drawn by `softmax(logits)`. The other axes broadcast to `shape`.

    Logits that hold a NaN, or are all `-inf`, raise `IndexError`.
    """
    name = "random.categorical"
    logits = tensor(name, logits)
    axis, dtype = as_axis(name, axis, logits.ndim), compute_type(float_type(logits.dtype))
    classes, others = logits.shape[axis], replace_axis(logits.shape, axis)
    require(classes - 1, f"{name}: axis {axis} of {logits.shape} is empty")
    shape = others if shape is None else as_shape(name, shape)
    logits = ops.moveaxis(cast(logits, dtype), axis, -1)
    _checked_shape(name, logits[..., 0], shape)
    # The Gumbel-max trick, with Gumbel noise as -log of an exponential draw. The small draws, which
    # are the ones that win, keep their full precision.
    fractions = _open_fractions(random_bits(name, key, (*shape, classes), _WORDS[dtype]), dtype)
    exponentials = -ops.log1p(-fractions)
    largest = ops.max(logits, axis=-1, keepdims=True)
    drawn = ops.argmax(logits - largest - ops.log(exponentials), axis=-1)
    # A bad index is the one way in which a program can fail, and its error quotes the node's line.
    index = ops.where(largest[..., 0] > -math.inf, drawn, classes)
    line = f"{name} needs a logit above -inf and no NaN at {user_line()}"
    return Tensor(make("gather", (ops.arange(classes).node, index.node), int64, shape, line=line))


def permutation(key: Operand, x: Operand, axis: int = 0, independent: bool = False) -> Tensor:
    """`x` shuffled along `axis`, with each line on its own if `independent`; or `arange(x)`."""
    name = "random.permutation"
    if isinstance(x, numbers.Integral | Affine):
        as_axis(name, axis, 1)
        return ops.argsort(random_bits(name, key, as_shape(name, x), uint64))
    x = tensor(name, x)
    axis = as_axis(name, axis, x.ndim)
    if independent:
        order = ops.argsort(random_bits(name, key, x.shape, uint64), axis=axis)
        return ops.take_along_axis(x, order, axis=axis)
    return ops.take(x, permutation(key, x.shape[axis]), axis=axis)


def _fractions(name: str, key: Operand, shape: Shape, dtype: DType) -> Tensor:
    """Evenly spaced values from 0 up to 1, each of which `dtype` represents exactly."""
    inner, digits = compute_type(dtype), -round(math.log2(ops.finfo(dtype).eps))
    steps = random_bits(name, key, shape, _WORDS[inner]) >> (8 * inner.itemsize - digits)
    return cast(steps, inner) * 2.0**-digits


def _open_fractions(words: Tensor, dtype: DType) -> Tensor:
    """Values strictly between 0 and 1, of which the small ones keep all of the words' bits."""
    fractions = (cast(words, dtype) + 0.5) * 256.0**-dtype.itemsize
    return ops.where(fractions < 1, fractions, 1 - float(np.finfo(dtype).epsneg))


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper 64 bits of a product of uint64s."""
    a_high, a_low, b_high, b_low = (cast(half, uint64) for x in (a, b) for half in split_words(x))
    cross = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (cross >> 32) + ((a_low * b_high + (cross & 0xFFFFFFFF)) >> 32)


def _bound(name: str, value: Operand, offset: int, dtype: DType, shape: Shape) -> Tensor:
    """`value - offset` in `dtype`. A traced value is clipped to the range of that type."""
    if isinstance(value, numbers.Integral):
        return as_type(name, int(value) - offset, dtype)
    value = _checked_shape(name, tensor(name, value), shape)
    check(value.dtype in dtypes.INTEGERS, f"{name}: a bound cannot be {value.dtype}", DTypeError)
    own, wanted = np.iinfo(value.dtype), np.iinfo(dtype)
    lowest, highest = max(own.min, wanted.min) + offset, min(own.max, wanted.max + offset)
    return cast(ops.clip(value, lowest, highest) - offset, dtype)


def _checked_shape(name: str, x: Tensor, shape: Shape) -> Tensor:
    """`x`, after checking that it broadcasts to `shape`."""
    fits = broadcasts_to(x.shape, shape)
    check(fits, f"{name}: parameters of shape {x.shape} do not broadcast to {shape}")
    return x
