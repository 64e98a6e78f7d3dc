"""What the factorisations share: checks of their operands, and a counted loop."""

from collections.abc import Callable
from typing import TypeVar

from lumora import ops
from lumora.graph import trees
from lumora.graph.dtypes import DType
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops.promotion import Operand, cast, compute_type, float_type, tensor

Tree = TypeVar("Tree")


def matrices(name: str, x: Operand, *, square: bool = False) -> Tensor:
    x = tensor(name, x)
    fits = x.ndim >= 2 and (not square or x.shape[-2] == x.shape[-1])
    wanted = "square matrices" if square else "matrices"
    check(fits, f"{name}: needs {wanted}, not the shape {x.shape}")
    return x


def as_float(name: str, x: Operand, *, square: bool = False) -> tuple[Tensor, DType]:
    """Matrices of a fixed size in float32 or float64, and the type that results should have."""
    x = matrices(name, x, square=square)
    fixed = all(isinstance(size, int) for size in x.shape[-2:])
    check(fixed, f"{name}: only the leading axes of {x.shape} may be dynamic")
    return cast(x, compute_type(float_type(x.dtype))), float_type(x.dtype)


def matrix_size(x: Tensor) -> tuple[int, int]:
    """The rows and columns of what `as_float` gave."""
    rows, columns = x.shape[-2:]
    assert isinstance(rows, int) and isinstance(columns, int)
    return rows, columns


def cast_all(results: Tree, dtype: DType) -> Tree:
    leaves, structure = trees.flatten(results)
    return trees.unflatten(structure, [cast(x, dtype) for x in leaves])


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    eye = ops.eye(rows, columns, dtype=like.dtype)
    return ops.broadcast_to(eye, (*like.shape[:-2], rows, columns))


def fori_loop(
    step: Callable[[Tree, Tensor], Tree], start: Tree, count: int, reverse: bool = False
) -> Tree:
    """The carry after `carry = step(carry, i)` for each `i` below `count`, as in JAX."""
    if count == 0:  # The step would index an empty axis.
        return start
    return scan(lambda *given: (step(*given), None), start, ops.arange(count), reverse=reverse)[0]
