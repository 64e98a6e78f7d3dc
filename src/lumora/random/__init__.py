"""Random numbers as pure functions of a key, as in JAX.

A key is two uint32 words. Element `i` of a draw is made from the block cipher Threefry-2x32-20
(Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") of the counter `i`, so elements are
independent of each other and fuse into whatever reads them. Threefry needs one xor a round, where
Philox needs four, and an xor is four primitives.
"""

import math
import numbers
from typing import Any

import numpy as np

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.dtypes import DType, float32, float64, int64, uint32, uint64
from lumora.graph.index import Affine, Shape, count
from lumora.graph.node import make, user_line
from lumora.graph.primitives import check
from lumora.graph.recording import require
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axis, as_shape, broadcast_shapes, replace_axis
from lumora.ops.lifting import cast
from lumora.ops.promotion import KINDS, Operand, as_dtype, as_type, compute_type, float_type, tensor

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_WORDS = {float32: uint32, float64: uint64}


def key(seed: Operand) -> Tensor:
    """The key for an integer of up to 64 bits, which may be traced."""
    return _pair(*_halves(_integer("random.key", seed)))


def split(key: Operand, num: Any = 2) -> Tensor:
    """New keys, `num` of them or an array of that shape."""
    return _pair(*_blocks("random.split", key, as_shape("random.split", num)))


def fold_in(key: Operand, data: Operand) -> Tensor:
    """The key that `split` gives at the position `data`, which may be traced."""
    return _pair(*_threefry("random.fold_in", key, _integer("random.fold_in", data)))


def bits(key: Operand, shape: Any = (), dtype: Any = uint32) -> Tensor:
    """Unsigned integers from the whole range of their type."""
    name = "random.bits"
    return _bits(name, key, as_shape(name, shape), _dtype(name, dtype, "u", "an unsigned"))


def uniform(
    key: Operand, shape: Any = (), dtype: Any = float32, minval: Operand = 0, maxval: Operand = 1
) -> Tensor:
    """Floats from `minval` up to, but never, `maxval`."""
    name = "random.uniform"
    shape, dtype = as_shape(name, shape), _dtype(name, dtype, "f", "a floating")
    low, high = (_fitted(name, as_type(name, x, dtype), shape) for x in (minval, maxval))
    # In halves, the width of the widest range does not overflow.
    start, end = (cast(x, compute_type(dtype)) * 0.5 for x in (low, high))
    values = cast((start + _fractions(name, key, shape, dtype) * (end - start)) * 2, dtype)
    # What rounds up to the end is the half of a step that the start lacks.
    return ops.where(values < high, values, low)


def normal(key: Operand, shape: Any = (), dtype: Any = float32) -> Tensor:
    """Standard normal floats, by Box and Muller's method. They reach 6.7, or 9.4 in float64."""
    name = "random.normal"
    shape, dtype = as_shape(name, shape), _dtype(name, dtype, "f", "a floating")
    inner = compute_type(dtype)
    first, second = (
        _bits(name, key, (2, *shape), uint64) if inner == float64 else _blocks(name, key, shape)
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
    shape, dtype = as_shape(name, shape), _dtype(name, dtype, "iu", "an integer")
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
        return cast(start + _bits(name, key, shape, uint64) % span, dtype)
    upper, lower = _bits(name, key, (2, *shape), uint64)
    middle = upper * span
    carry = middle + _high_product(lower, span) < middle
    offset = _high_product(upper, span) + cast(carry, uint64)
    return cast(start + ops.where(span > 0, offset, upper), dtype)


def bernoulli(key: Operand, p: Operand = 0.5, shape: Any = None) -> Tensor:
    """Truth values that hold with probability `p`, in its shape unless one is given."""
    name = "random.bernoulli"
    p = tensor(name, p)
    shape, dtype = (
        p.shape if shape is None else as_shape(name, shape),
        compute_type(float_type(p.dtype)),
    )
    return _fractions(name, key, shape, dtype) < _fitted(name, cast(p, dtype), shape)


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
    _fitted(name, logits[..., 0], shape)
    # Each class waits an exponential time, and the first wins. Short waits are finely resolved.
    fractions = _open_fractions(_bits(name, key, (*shape, classes), _WORDS[dtype]), dtype)
    waits = -ops.log1p(-fractions)
    largest = ops.max(logits, axis=-1, keepdims=True)
    drawn = ops.argmax(logits - largest - ops.log(waits), axis=-1)
    # A bad index is the one way in which a program can fail, and its error quotes the node's line.
    index = ops.where(largest[..., 0] > -math.inf, drawn, classes)
    line = f"{name} needs a logit above -inf and no NaN at {user_line()}"
    return Tensor(make("gather", (ops.arange(classes).node, index.node), int64, shape, line=line))


def permutation(key: Operand, x: Operand, axis: int = 0, independent: bool = False) -> Tensor:
    """`x` shuffled along `axis`, with each line on its own if `independent`; or `arange(x)`."""
    name = "random.permutation"
    if isinstance(x, numbers.Integral | Affine):
        as_axis(name, axis, 1)
        return ops.argsort(_bits(name, key, as_shape(name, x), uint64))
    x = tensor(name, x)
    axis = as_axis(name, axis, x.ndim)
    if independent:
        order = ops.argsort(_bits(name, key, x.shape, uint64), axis=axis)
        return ops.take_along_axis(x, order, axis=axis)
    return ops.take(x, permutation(key, x.shape[axis]), axis=axis)


def _threefry(name: str, key: Operand, counters: Tensor) -> tuple[Tensor, Tensor]:
    key = tensor(name, key)
    advice = "make one with lm.random.key, and map over several with lm.vmap"
    fits = (key.dtype, key.shape) == (uint32, (2,))
    check(fits, f"{name}: {key.dtype}{list(key.shape)} is not a key: {advice}", DTypeError)
    schedule = [key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY]
    a, b = _halves(counters)
    a, b = a + schedule[0], b + schedule[1]
    for group in range(1, 6):
        for places in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << places) + (b >> 32 - places)) ^ a
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a, b


def _blocks(name: str, key: Operand, shape: Shape) -> tuple[Tensor, Tensor]:
    return _threefry(name, key, cast(ops.arange(count(shape)).reshape(shape), uint64))


def _bits(name: str, key: Operand, shape: Shape, dtype: DType) -> Tensor:
    a, b = _blocks(name, key, shape)
    return (cast(a, dtype) << 32) + cast(b, dtype) if dtype == uint64 else cast(a ^ b, dtype)


def _fractions(name: str, key: Operand, shape: Shape, dtype: DType) -> Tensor:
    """Evenly spaced values from 0 up to 1, each of which `dtype` holds exactly."""
    inner, digits = compute_type(dtype), -round(math.log2(ops.finfo(dtype).eps))
    steps = _bits(name, key, shape, _WORDS[inner]) >> 8 * inner.itemsize - digits
    return cast(steps, inner) * 2.0**-digits


def _open_fractions(words: Tensor, dtype: DType) -> Tensor:
    """Values strictly between 0 and 1, of which the small ones keep all of the words' bits."""
    fractions = (cast(words, dtype) + 0.5) * 256.0**-dtype.itemsize
    return ops.where(fractions < 1, fractions, 1 - float(np.finfo(dtype).epsneg))


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return cast(x >> 32, uint32), cast(x, uint32)


def _pair(a: Tensor, b: Tensor) -> Tensor:
    return ops.where(ops.arange(2) < 1, a[..., None], b[..., None])


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper 64 bits of a product of uint64s."""
    a_high, a_low, b_high, b_low = (cast(half, uint64) for x in (a, b) for half in _halves(x))
    cross = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (cross >> 32) + ((a_low * b_high + (cross & 0xFFFFFFFF)) >> 32)


def _integer(name: str, value: Operand) -> Tensor:
    if isinstance(value, int):
        check(-(2**63) <= value < 2**64, f"{name}: {value} does not fit in 64 bits", DTypeError)
        return as_type(name, value % 2**64, uint64)
    value = tensor(name, value)
    fits = value.dtype in dtypes.INTEGERS and value.ndim == 0
    check(fits, f"{name}: needs one integer, not {value.dtype}{list(value.shape)}", DTypeError)
    return cast(value, uint64)


def _bound(name: str, value: Operand, less: int, dtype: DType, shape: Shape) -> Tensor:
    """`value - less` in `dtype`. A traced value is held within the range of that type."""
    if isinstance(value, numbers.Integral):
        return as_type(name, int(value) - less, dtype)
    value = _fitted(name, tensor(name, value), shape)
    check(value.dtype in dtypes.INTEGERS, f"{name}: a bound cannot be {value.dtype}", DTypeError)
    own, wanted = np.iinfo(value.dtype), np.iinfo(dtype)
    lowest, highest = max(own.min, wanted.min) + less, min(own.max, wanted.max + less)
    return cast(ops.clip(value, lowest, highest) - less, dtype)


def _dtype(name: str, dtype: Any, kinds: str, described: str) -> DType:
    found = as_dtype(name, dtype)
    check(KINDS[found] in kinds, f"{name}: needs {described} type, not {found}", DTypeError)
    return found


def _fitted(name: str, x: Tensor, shape: Shape) -> Tensor:
    fits = broadcast_shapes(name, [x.shape, shape]) == shape
    check(fits, f"{name}: parameters of shape {x.shape} do not broadcast to {shape}")
    return x
