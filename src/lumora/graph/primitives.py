"""Node constructors. Each checks its operands, so a graph that exists is well formed.

Nothing here broadcasts or promotes: `lumora.ops` does that before it calls these.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lumora.errors import DTypeError, LumoraError, ShapeError
from lumora.graph import dtypes
from lumora.graph.data_sizes import are_equal
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, Shape, count, divide, high
from lumora.graph.node import UNARY, AnyArray, Node, Weight, make, user_line
from lumora.graph.recording import require


def check(condition: bool, message: str, error: type[LumoraError] = ShapeError) -> None:
    """Unless `condition` is true, raise `error` with the user's file and line after `message`.

    A hot path tests first and calls `check(False, ...)`, so that it formats no message in vain.
    """
    if not condition:
        raise error(f"{message} ({user_line()})")


def _check_dtype(op: str, dtype: DType, allowed: Sequence[DType] = dtypes.ALL) -> None:
    if dtype not in allowed:
        check(False, f"{op}: cannot take {dtype}", DTypeError)


def placeholder(dtype: DType, shape: Shape) -> Node:
    """A new input, distinct from every other."""
    _check_dtype("input", dtype)
    return make("input", (), dtype, shape, object())


def weight(array: AnyArray) -> Node:
    _check_dtype("array", array.dtype)
    return make("weight", (), array.dtype, array.shape, Weight(array))


def constant(value: Any, dtype: DType) -> Node:
    """A scalar. Its attribute is its bytes, which keeps NaN equal to itself and -0 apart from 0."""
    _check_dtype("constant", dtype)
    with np.errstate(over="ignore"):
        return make("const", (), dtype, (), np.array(value, dtype).tobytes())


def arange(size: Index, start: Index = 0) -> Node:
    """The `size` integers from `start` on. Both may be dynamic."""
    return make("arange", (), dtypes.int64, (size,), start)


def elementwise(op: str, *operands: Node) -> Node:
    """One of `exp2 log2 sin sqrt add mul div mod less bitand select`."""
    # These are the same operand for a unary operation, and the two branches for a `select`.
    first, last = operands[1 if op == "select" else 0], operands[-1]
    if op == "select":
        _check_dtype("select's condition", operands[0].dtype, (dtypes.bool_,))
    elif op == "bitand":
        _check_dtype(op, last.dtype, (dtypes.bool_, *dtypes.INTEGERS))
    else:
        _check_dtype(op, last.dtype, dtypes.FLOATS if op in UNARY else dtypes.NUMBERS)
    if first.dtype != last.dtype or not operands[0].shape == first.shape == last.shape:
        check(False, f"{op}: operands differ in type or shape: {operands}")
    return make(op, operands, dtypes.bool_ if op == "less" else last.dtype, last.shape)


def reduce(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """The `sum`, `max` or `prod` over `axes`, which are removed from the shape."""
    _check_dtype(kind, x.dtype, dtypes.NUMBERS)
    found = set(axes) & set(range(len(x.shape)))
    valid = kind in ("sum", "max", "prod") and len(found) == len(axes)
    check(valid, f"{kind}: cannot reduce axes {axes} of {x.shape}")
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return make("reduce", (x,), x.dtype, shape, (kind, tuple(sorted(axes)))) if axes else x


def cast(x: Node, dtype: DType) -> Node:
    _check_dtype("cast", dtype)
    if x.dtype == dtype:
        return x
    if dtypes.float32 not in (x.dtype, dtype) and {x.dtype, dtype} & {*dtypes.HALVES}:
        x = cast(x, dtypes.float32)  # Back ends convert halves only to and from float32.
    return make("cast", (x,), dtype, x.shape)


def bitcast(x: Node, dtype: DType) -> Node:
    fits = x.dtype.itemsize == dtype.itemsize and dtypes.bool_ not in (x.dtype, dtype)
    check(fits and dtype in dtypes.ALL, f"bitcast: cannot read {x.dtype} as {dtype}", DTypeError)
    return x if x.dtype == dtype else make("bitcast", (x,), dtype, x.shape)


def call(label: tuple[Any, ...], value: Node, operands: Sequence[Node]) -> Node:
    """`value`, marked as the result of the function `label` on `operands`.

    This lets a transformation such as autodiff treat the function as a whole. It compiles to
    `value`.
    """
    return make("call", (value, *operands), value.dtype, value.shape, label)


def reshape(x: Node, shape: Shape) -> Node:
    if count(shape) != count(x.shape):
        problem = f"reshape: cannot make {x.shape} into {shape}"
        check(are_equal(count(shape), count(x.shape), problem), problem)
        x = _with_equal_sizes(reshape(x, (count(x.shape),)), (count(shape),))
    x = x.inputs[0] if x.op == "reshape" else x
    return x if shape == x.shape else make("reshape", (x,), x.dtype, shape)


def permute(x: Node, order: tuple[int, ...]) -> Node:
    identity = tuple(range(len(x.shape)))
    is_permutation = tuple(sorted(order)) == identity
    check(is_permutation, f"permute: {order} does not order the axes of {x.shape}")
    shape = tuple(x.shape[axis] for axis in order)
    return x if order == identity else make("permute", (x,), x.dtype, shape, order)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(old == 1 or are_equal(old, new) for old, new in pairs)


def _with_equal_sizes(x: Node, shape: Shape) -> Node:
    """`x` with its sizes written as those of `shape`, which `are_equal` to them."""
    return slice_(x, (0,) * len(shape), shape, (1,) * len(shape))


def broadcast(x: Node, shape: Shape) -> Node:
    """NumPy's broadcast: new leading axes, and axes of size 1 repeated."""
    if shape == x.shape:
        return x
    if not broadcasts_to(x.shape, shape):
        check(False, f"broadcast: cannot stretch {x.shape} to {shape}")
    pairs = zip(x.shape, shape[len(shape) - len(x.shape) :], strict=True)
    if (written := tuple([1 if old == 1 else new for old, new in pairs])) != x.shape:
        return broadcast(_with_equal_sizes(x, written), shape)
    return make("broadcast", (x,), x.dtype, shape)


def slice_(x: Node, starts: Shape, shape: Shape, steps: tuple[int, ...]) -> Node:
    """Element `i` of an axis is element `start + i * step` of `x`."""
    for start, size, step, old in zip(starts, shape, steps, x.shape, strict=True):
        if size != 0 and (start, size, step) != (0, old, 1):
            require(size, f"slice: the length {size} is negative")
            end = start + (size - 1) * step
            first, last = (start, end) if step > 0 else (end, start)
            for margin in (first, old - 1 - last):
                require(margin, f"slice: elements {first} to {last} lie outside a size of {old}")
    whole = shape == x.shape and set(starts) <= {0} and set(steps) <= {1}
    return x if whole else make("slice", (x,), x.dtype, shape, (starts, steps))


def pad(x: Node, before: Shape, after: Shape, fill: Any = 0) -> Node:
    for width in (*before, *after):
        require(width, f"pad: the width {width} is negative")
    shape = tuple(a + size + b for a, size, b in zip(before, x.shape, after, strict=True))
    attr = (before, constant(fill, x.dtype).attr)
    return x if shape == x.shape else make("pad", (x,), x.dtype, shape, attr)


def window(x: Node, axis: int, size: int, step: int = 1, dilation: int = 1) -> Node:
    """Sliding windows: `axis` counts them, and a new last axis runs through each."""
    check(min(size, step, dilation) > 0, "window: size, step and dilation must be positive")
    slack = x.shape[axis] - (size - 1) * dilation - 1
    require(slack, f"window: {size} elements do not fit in a size of {x.shape[axis]}")
    shape = (*x.shape[:axis], divide(slack, step)[0] + 1, *x.shape[axis + 1 :], size)
    return make("window", (x,), x.dtype, shape, (axis, step, dilation))


def _indexed_shape(op: str, x: Node, indices: Sequence[Node]) -> Shape:
    """The shape of `x[indices]`, after checking the indices."""
    for index, size in zip(indices, x.shape, strict=False):
        _check_dtype(f"{op}'s index", index.dtype, dtypes.INTEGERS)
        check(index.shape == indices[0].shape, f"{op}: the indices differ in shape")
        check(high(size) > 0 or count(index.shape) == 0, f"{op}: cannot index an empty axis")
    check(0 < len(indices) <= len(x.shape), f"{op}: {len(indices)} indices for {x.shape}")
    return indices[0].shape + x.shape[len(indices) :]


def gather(x: Node, indices: Sequence[Node]) -> Node:
    """NumPy's `x[i, j, ...]`, with indices of one shape for the leading axes."""
    return make("gather", (x, *indices), x.dtype, _indexed_shape("gather", x, indices))


def scatter(mode: str, x: Node, values: Node, indices: Sequence[Node]) -> Node:
    """A copy of `x` with `x[i, j, ...] = values` or `+= values`, as `mode` is `set` or `add`.

    Repeated indices apply in order.
    """
    shape = _indexed_shape("scatter", x, indices)
    _check_dtype("scatter", x.dtype, dtypes.ALL if mode == "set" else dtypes.NUMBERS)
    fits = (values.dtype, values.shape) == (x.dtype, shape)
    check(fits, f"scatter: needs values of {x.dtype}{shape}, not {values.dtype}{values.shape}")
    return make("scatter", (x, values, *indices), x.dtype, x.shape, mode)


def first_index_position(node: Node) -> int:
    """Where the indices start among the operands of a gather or a scatter."""
    return 1 if node.op == "gather" else 2


def scan_result(scan: Node, number: int) -> Node:
    """Output `number` of a scan: a final carry, or the rows of all iterations stacked."""
    loop, output = scan.attr, scan.attr.body.outputs[number]
    shape = output.shape if number < loop.carries else (loop.length, *output.shape)
    return make("result", (scan,), output.dtype, shape, number, scan.line)
