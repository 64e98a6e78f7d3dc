"""What the factorisations share: their operands, their loops, and safe lengths."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from lumora import ops
from lumora.graph import primitives, trees
from lumora.graph.dtypes import DType
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops.axes import as_axes
from lumora.ops.lifting import cast, marked
from lumora.ops.promotion import Operand, carried, floated, tensor

Tree = TypeVar("Tree")


def matrices(name: str, x: Operand, *, square: bool = False) -> Tensor:
    x = tensor(name, x)
    fits = x.ndim >= 2 and (not square or x.shape[-2] == x.shape[-1])
    check(fits, f"{name}: needs {'square ' * square}matrices, not the shape {x.shape}")
    return x


def factorable(name: str, x: Operand, *, square: bool = False) -> tuple[Tensor, DType]:
    """`x` in float32 or float64, and the type of the results."""
    x = matrices(name, x, square=square)
    fixed = all(isinstance(size, int) for size in x.shape[-2:])
    check(fixed, f"{name}: only the leading axes of {x.shape} may be dynamic")
    return cast(x, carried(floated(x.dtype))), floated(x.dtype)


def extent(x: Tensor) -> tuple[int, int]:
    """The rows and columns of what `factorable` gave."""
    rows, columns = x.shape[-2:]
    assert isinstance(rows, int) and isinstance(columns, int)
    return rows, columns


def rounded(results: Tree, dtype: DType) -> Tree:
    leaves, structure = trees.flatten(results)
    return trees.unflatten(structure, [cast(x, dtype) for x in leaves])


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    eye = ops.eye(rows, columns, dtype=like.dtype)
    return ops.broadcast_to(eye, (*like.shape[:-2], rows, columns))


def loop(
    step: Callable[[Tree, Tensor], Tree], start: Tree, turns: int, reverse: bool = False
) -> Tree:
    """`start` after `step(carry, turn)` for each turn."""
    if turns == 0:  # The step would index an empty axis.
        return start
    return scan(lambda *given: (step(*given), None), start, ops.arange(turns), reverse=reverse)[0]


def peak(x: Tensor, axis: Any) -> Tensor:
    """The largest magnitude, in kept axes. It is zero for no elements."""
    axes = as_axes("peak", axis, x.ndim)
    largest = ops.relu(Tensor(primitives.reduce("max", ops.abs(x).node, axes)))
    return ops.expand_dims(largest, axis=axes)


def unit(x: Tensor, axis: Any) -> Tensor:
    """A divisor that brings `x` near one, so that its squares neither overflow nor vanish."""
    largest = peak(x, axis)
    return ops.where((largest > 0) & (largest < math.inf), largest, 1)


def length(x: Tensor, axis: Any) -> Tensor:
    """The Euclidean norm, in kept axes."""
    scale = unit(x, axis)
    square = ops.sum(ops.square(x / scale), axis=axis, keepdims=True)
    return marked(("length",), ops.sqrt(square), square) * scale
