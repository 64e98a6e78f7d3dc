"""Gaussian elimination, one column per iteration. Masks keep the shapes of all iterations equal."""

from typing import NamedTuple

from lumora import ops
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.linalg.elements import diagonal
from lumora.linalg.matrices import as_float, cast_all, fori_loop, identity, matrices, matrix_size
from lumora.ops.axes import as_int, broadcast_shapes
from lumora.ops.promotion import Operand, cast, common_type, tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class _LU(NamedTuple):
    """The rows `order` of a matrix equal L U. `parity` is the sign of that permutation.

    `lu` holds U, and below it L without its unit diagonal.
    """

    lu: Tensor
    order: Tensor
    parity: Tensor


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """Only the triangle that is asked for is read. What is not positive definite gives NaN."""
    x, dtype = as_float("cholesky", x, square=True)
    size, _ = matrix_size(x)
    index = ops.arange(size)

    def step(a: Tensor, k: Tensor) -> Tensor:
        pivot = a[..., k, k, None, None]
        column = a[..., k, None] / ops.sqrt(pivot)
        return ops.where(index < k, a, ops.where(index > k, a - column * column.mT, column))

    lower = cast(ops.tril(fori_loop(step, x.mT if upper else x, size)), dtype)
    return lower.mT if upper else lower


def slogdet(x: Operand, /) -> SlogdetResult:
    x, dtype = as_float("slogdet", x, square=True)
    return cast_all(_slogdet(_lu_factor(x)), dtype)


def det(x: Operand, /) -> Tensor:
    x, dtype = as_float("det", x, square=True)
    factors = _lu_factor(x)
    product = factors.parity * ops.prod(diagonal(factors.lu), axis=-1)
    # A product can leave the range of floats on the way to a result within it.
    sign, logarithm = _slogdet(factors)
    is_in_range = ops.isfinite(product) & (product != 0)
    return cast(ops.where(is_in_range, product, sign * ops.exp(logarithm)), dtype)


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """`x2` is one vector, or matrices. A singular `x1` gives infinities or NaN."""
    a, b = tensor("solve", x1), tensor("solve", x2)
    a, dtype = as_float("solve", cast(a, common_type([a, b])), square=True)
    columns = b[:, None] if b.ndim == 1 else b
    fits = columns.shape[-2:-1] == a.shape[-1:]
    check(fits, f"solve: the right side {b.shape} does not fit the matrices {a.shape}")
    batch = broadcast_shapes("solve's leading axes", [a.shape[:-2], columns.shape[:-2]])
    shape = (*batch, *columns.shape[-2:])
    factors = _lu_factor(a)
    order = ops.broadcast_to(factors.order, shape)
    result = ops.take_along_axis(ops.broadcast_to(cast(columns, a.dtype), shape), order, axis=-2)
    for upper in (False, True):
        result = _substitute(factors.lu, result, upper)
    return cast(result[..., 0] if b.ndim == 1 else result, dtype)


def inv(x: Operand, /) -> Tensor:
    """A singular matrix gives infinities or NaN."""
    x, dtype = as_float("inv", x, square=True)
    return cast(solve(x, identity(x, *matrix_size(x))), dtype)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    x, n = matrices("matrix_power", x, square=True), as_int("matrix_power", n)
    if n == 0:
        return ops.broadcast_to(ops.eye(x.shape[-1], dtype=x.dtype), x.shape)
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        result = result @ base if bit == "1" else result
    return result


def _lu_factor(x: Tensor) -> _LU:
    """The LU factorisation with partial pivoting."""
    size, _ = matrix_size(x)
    columns = ops.arange(size)
    rows = columns[:, None]

    def step(factors: _LU, k: Tensor) -> _LU:
        candidates = ops.where(rows < k, -1, ops.abs(factors.lu[..., k, None]))
        chosen = ops.argmax(candidates, axis=-2, keepdims=True)
        swap = ops.where(rows == k, chosen, ops.where(rows == chosen, k, rows))
        a, order = (ops.take_along_axis(y, swap, axis=-2) for y in factors[:2])
        pivot = a[..., k, k, None, None]
        multiples = a[..., k, None] / ops.where(pivot == 0, 1, pivot)
        reduced = ops.where(columns > k, a - multiples * a[..., k, None, :], multiples)
        parity = ops.where(chosen[..., 0, 0] == k, factors.parity, -factors.parity)
        return _LU(ops.where((rows > k) & (columns >= k), reduced, a), order, parity)

    order = ops.broadcast_to(rows, (*x.shape[:-1], 1))
    return fori_loop(step, _LU(x, order, ops.ones(x.shape[:-2], dtype=x.dtype)), size)


def _slogdet(factors: _LU) -> SlogdetResult:
    pivots = diagonal(factors.lu)
    sign = factors.parity * ops.prod(ops.sign(pivots), axis=-1)
    return SlogdetResult(sign + 0.0, ops.sum(ops.log(ops.abs(pivots)), axis=-1))


def _substitute(lu: Tensor, right: Tensor, upper: bool) -> Tensor:
    """Solve `L x = right` by forward substitution, or `U x = right` by back substitution."""
    size, _ = matrix_size(lu)
    rows = ops.arange(size)[:, None]

    def step(b: Tensor, k: Tensor) -> Tensor:
        solved = b[..., k, None, :] / lu[..., k, k, None, None] if upper else b[..., k, None, :]
        pending = rows < k if upper else rows > k
        return ops.where(pending, b - lu[..., k, None] * solved, ops.where(rows == k, solved, b))

    return fori_loop(step, right, size, reverse=upper)
