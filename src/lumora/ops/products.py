"""Products of matrices and vectors: each is a broadcast product and a sum."""

from collections.abc import Sequence
from functools import partial, reduce

from lumora.errors import DTypeError
from lumora.graph import Node, dtypes, primitives
from lumora.graph.dtypes import DType
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axis, broadcast_shapes
from lumora.ops.promotion import Operand, common_type, compute_type, tensor


def _factors(name: str, x1: Operand, x2: Operand) -> tuple[Node, Node, DType]:
    """Both operands in the type in which they are summed, and the type of the result."""
    a, b = tensor(name, x1), tensor(name, x2)
    dtype = common_type([a, b])
    if dtype == dtypes.bool_:
        check(False, f"{name}: cannot take {dtype}", DTypeError)
    if not a.shape or not b.shape:
        check(False, f"{name}: cannot contract {a.shape} with {b.shape}: a scalar has no axis")
    wide = compute_type(dtype)
    return primitives.cast(a.node, wide), primitives.cast(b.node, wide), dtype


def _check_lengths(name: str, a: Node, i: int, b: Node, j: int) -> None:
    if a.shape[i] != b.shape[j]:
        lengths = f"{a.shape[i]} != {b.shape[j]}"
        check(False, f"{name}: cannot contract {a.shape} with {b.shape}: {lengths}")


def sum_of_products(name: str, factors: Sequence[Node], axes: Sequence[int]) -> Node:
    """The product of `factors`, which are broadcast together, summed over `axes`."""
    shape = broadcast_shapes(name, [x.shape for x in factors])
    broadcast = [primitives.broadcast(x, shape) for x in factors]
    product = reduce(partial(primitives.elementwise, "mul"), broadcast)
    return primitives.reduce("sum", product, [axis % len(shape) for axis in axes])


def _contract(name: str, a: Node, b: Node, axis: int, dtype: DType) -> Tensor:
    return Tensor(primitives.cast(sum_of_products(name, [a, b], [axis]), dtype))


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    a, b, dtype = _factors("matmul", x1, x2)
    if len(b.shape) == 1:
        _check_lengths("matmul", a, -1, b, -1)
        return _contract("matmul", a, b, -1, dtype)
    _check_lengths("matmul", a, -1, b, -2)
    if len(a.shape) > 1:
        broadcast_shapes("matmul's leading axes", [a.shape[:-2], b.shape[:-2]])
        b = primitives.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return _contract("matmul", primitives.reshape(a, (*a.shape, 1)), b, -2, dtype)


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    a, b, dtype = _factors("vecdot", x1, x2)
    i, j = (as_axis("vecdot", axis, len(x.shape)) for x in (a, b))
    _check_lengths("vecdot", a, i, b, j)
    a = primitives.permute(a, (*range(i), *range(i + 1, len(a.shape)), i))
    b = primitives.permute(b, (*range(j), *range(j + 1, len(b.shape)), j))
    return _contract("vecdot", a, b, -1, dtype)


def matrix_transpose(x: Operand, /) -> Tensor:
    x = tensor("matrix_transpose", x)
    if x.ndim < 2:
        check(False, f"matrix_transpose: needs a matrix, not the shape {x.shape}")
    return Tensor(primitives.permute(x.node, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)))
