"""The reference interpreter, which defines each operation in NumPy.

It runs eager operations and `device="reference"`, and tests compare every back end with it. It is
the only code that may reach BLAS.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import BoundsError
from lumora.graph import dtypes
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Sizes, concrete
from lumora.graph.node import ELEMENTWISE, Node, ScanLoop, walk

IterationHook = Callable[[ScanLoop], None] | None

ARITHMETIC: dict[str, Callable[..., Array]] = {
    "exp2": np.exp2,
    "log2": np.log2,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "add": np.add,
    "mul": np.multiply,
    "div": lambda a, b: a // b if a.dtype in dtypes.INTEGERS else a / b,
    "mod": np.remainder,
    "less": np.less,
    "bitand": np.bitwise_and,
    "select": np.where,
    # No graph node has these two, but the compiler's scalar expressions do.
    "neg": np.negative,
    "abs": np.abs,
}
_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "prod": np.multiply}


def apply(op: str, operands: Sequence[Array], dtype: DType) -> Array:
    """An elementwise operation on arrays that broadcast."""
    if op == "cast":
        return operands[0].astype(dtype)
    return operands[0].view(dtype) if op == "bitcast" else np.asarray(ARITHMETIC[op](*operands))


def reduce(kind: str, x: Array, axes: tuple[int, ...]) -> Array:
    start = dtypes.identity(kind, x.dtype)
    return np.asarray(_REDUCERS[kind].reduce(x, axes, x.dtype, initial=start))


def contract(factors: Sequence[Array], axes: tuple[int, ...]) -> Array:
    """The sum over `axes` of the product of two arrays of equal rank, without materialising it."""
    shape = np.broadcast_shapes(*(x.shape for x in factors))
    kept = [axis for axis, size in enumerate(shape) if axis not in axes and size != 1]
    operands: list[Any] = []
    for x in factors:
        operands += [x.squeeze(), [axis for axis, size in enumerate(x.shape) if size != 1]]
    total = np.einsum(*operands, kept, optimize=factors[0].dtype in dtypes.FLOATS)
    # NumPy first sums an axis that only one factor has, which can overflow where no term does.
    is_regrouped = any(x.shape[axis] != shape[axis] for x in factors for axis in axes)
    if is_regrouped and not np.isfinite(total).all():
        return reduce("sum", factors[0] * factors[1], axes)
    sizes = [size for axis, size in enumerate(shape) if axis not in axes]
    return np.asarray(total, factors[0].dtype).reshape(sizes)


def _checked_index(index: Array, size: int, line: str) -> Array:
    bad = (index < -size) | (index >= size)
    if bad.any():
        raise BoundsError(f"index {index[bad].flat[0]} is outside an axis of size {size} ({line})")
    return index.astype(np.int64)


class _LazyProduct(NamedTuple):
    """A broadcast product, kept as its factors in case only its sum is needed."""

    left: Array
    right: Array
    shape: tuple[int, ...]


def _force(value: Any) -> Any:
    if isinstance(value, _LazyProduct):
        return np.broadcast_to(value.left * value.right, value.shape)
    return value


def _unbroadcast(x: Array) -> Array:
    """`x` with each broadcast axis cut back to size 1."""
    return x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]


def interpret(
    roots: Sequence[Node],
    given: Mapping[Node, Array],
    sizes: Sizes,
    on_iteration: IterationHook = None,
) -> list[Array]:
    """The values of `roots`, from the values of the `given` nodes and of the dynamic `sizes`.

    The results may be read-only views of the given arrays. `on_iteration` is called before each
    iteration of a scan, and may raise to set a limit.
    """
    nodes = [node for node in walk(roots, stop=given.__contains__) if node not in given]
    uses_left = Counter([x for node in nodes for x in node.inputs] + [*roots])
    values: dict[Node, Any] = dict(given)
    with np.errstate(all="ignore"):
        for node in nodes:
            if node.op == "scan":
                operands = [_force(values[x]) for x in node.inputs]
                values[node] = _scan(node.attr, operands, sizes, on_iteration)
            else:
                values[node] = _evaluate(node, [values[x] for x in node.inputs], sizes)
            for x in node.inputs:
                uses_left[x] -= 1
                if not uses_left[x]:
                    del values[x]
        return [_force(values[root]) for root in roots]


def constant_value(node: Node) -> Array | None:
    """The value of `node`, or None if it depends on an input, a state or a dynamic size."""
    if any(x.op in ("input", "state") for x in walk([node])):
        return None
    try:
        return interpret([node], {}, {})[0]
    except KeyError:  # A dynamic size has no value.
        return None


def _evaluate(node: Node, operands: list[Any], sizes: Sizes) -> Any:
    shape, attr = concrete(node.shape, sizes), node.attr
    if node.op == "reduce" and attr[0] == "sum" and isinstance(operands[0], _LazyProduct):
        a, b, full_shape = operands[0]
        # The first factor takes on the axes along which both repeat.
        sizes_of_a = zip(a.shape, b.shape, full_shape, strict=True)
        a = np.broadcast_to(a, [full if other == 1 else own for own, other, full in sizes_of_a])
        return contract([a, b], attr[1])
    operands = [_force(x) for x in operands]
    if node.op in ELEMENTWISE:
        operands = [_unbroadcast(x) for x in operands]
        if node.op == "mul" and all(x.shape != shape for x in operands):
            return _LazyProduct(operands[0], operands[1], shape)
        return np.broadcast_to(apply(node.op, operands, node.dtype), shape)
    match node.op:
        case "const":
            return np.frombuffer(attr, node.dtype).reshape(())
        case "weight" | "state":
            return attr.array
        case "arange":
            return np.arange(shape[0]) + concrete((attr,), sizes)[0]
        case "reduce":
            return reduce(attr[0], operands[0], attr[1])
        case "gather" | "scatter":
            return _gather_or_scatter(node, operands)
        case "result":
            return operands[0][attr]
        case "call":
            return operands[0]
    return _view(node, operands[0], shape, sizes)


def _view(node: Node, x: Array, shape: tuple[int, ...], sizes: Sizes) -> Array:
    match node.op:
        case "reshape":
            return x.reshape(shape)
        case "permute":
            return x.transpose(node.attr)
        case "broadcast":
            return np.broadcast_to(x, shape)
        case "slice":
            starts, steps = concrete(node.attr[0], sizes), node.attr[1]
            tails = x[tuple(map(slice, starts, [None] * x.ndim, steps))]
            return tails[tuple(map(slice, shape))]
        case "pad":
            padded = np.full(shape, dtypes.from_bytes(node.attr[1], x.dtype), x.dtype)
            before = concrete(node.attr[0], sizes)
            padded[tuple(slice(a, a + n) for a, n in zip(before, x.shape, strict=True))] = x
            return padded
    # What remains is a window. `as_strided` cannot take bfloat16, so it is given the raw bits.
    axis, step, dilation = node.attr
    strides = [*x.strides, x.strides[axis] * dilation]
    strides[axis] *= step
    raw = np.lib.stride_tricks.as_strided(x.view(f"u{x.itemsize}"), shape, strides)
    return raw.view(x.dtype)


def _gather_or_scatter(node: Node, operands: list[Array]) -> Array:
    x, indices = operands[0], operands[1 if node.op == "gather" else 2 :]
    where = tuple(_checked_index(i, n, node.line) for i, n in zip(indices, x.shape, strict=False))
    if node.op == "gather":
        return np.asarray(x[where])
    # Flat indices fix the order of repeats, which NumPy may otherwise take from the strides.
    x, where = x.copy(), tuple(index.ravel() for index in where)
    values = operands[1].reshape(where[0].size, *x.shape[len(where) :])
    if node.attr == "add":
        np.add.at(x, where, values)
    else:
        x[where] = values
    return x


def _scan(loop: ScanLoop, operands: list[Any], sizes: Sizes, hook: IterationHook) -> list[Array]:
    """The final carries, then the stacked rows."""
    carries, rest = operands[: loop.carries], operands[loop.carries :]
    sequences, captured = rest[: loop.sequences], rest[loop.sequences :]
    (length,) = concrete((loop.length,), sizes)
    rows = loop.body.outputs[loop.carries :]
    stacks = [np.empty((length, *concrete(row.shape, sizes)), row.dtype) for row in rows]
    for iteration in reversed(range(length)) if loop.reverse else range(length):
        if loop.ends_early and not carries[0]:
            break
        if hook:
            hook(loop)
        arguments = [*carries, *(x[iteration, ...] for x in sequences), *captured]
        given = dict(zip(loop.body.inputs, arguments, strict=True))
        results = interpret(loop.body.outputs, given, sizes, hook)
        carries = results[: loop.carries]
        for stack, row in zip(stacks, results[loop.carries :], strict=True):
            stack[iteration] = row
    return carries + stacks
