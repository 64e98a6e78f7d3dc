"""Gaussian elimination, one column per iteration. Masks keep the shapes of all iterations equal."""

from collections.abc import Callable
from functools import partial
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


class LUResult(NamedTuple):
    LU: Tensor
    pivots: Tensor


class _LU(NamedTuple):
    """An `LUResult`, with the `order` of the matrix's rows that equals L U."""

    lu: Tensor
    order: Tensor
    pivots: Tensor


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
    product = _parity(factors) * ops.prod(diagonal(factors.lu), axis=-1)
    # A product can leave the range of floats on the way to a result within it.
    sign, logarithm = _slogdet(factors)
    is_in_range = ops.isfinite(product) & (product != 0)
    return cast(ops.where(is_in_range, product, sign * ops.exp(logarithm)), dtype)


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """`x2` is one vector, or matrices. A singular `x1` gives infinities or NaN."""

    def by_lu(a: Tensor, b: Tensor) -> Tensor:
        factors = _lu_factor(a)
        b = ops.take_along_axis(b, ops.broadcast_to(factors.order, b.shape), axis=-2)
        b = _substitute(factors.lu, b, upper=False, unit_diagonal=True)
        return _substitute(factors.lu, b, upper=True, unit_diagonal=False)

    return _solve_with(by_lu, "solve", x1, x2)


def solve_triangular(
    x1: Operand, x2: Operand, /, *, upper: bool, unit_diagonal: bool = False
) -> Tensor:
    """As `solve`, but only one triangle is read. With `unit_diagonal`, the diagonal counts as 1."""
    method = partial(_substitute, upper=upper, unit_diagonal=unit_diagonal)
    return _solve_with(method, "solve_triangular", x1, x2)


def lu_factor(x: Operand, /) -> LUResult:
    """`LU` is U above L without its unit diagonal. Step `k` swaps rows `k` and `pivots[k]`."""
    x, dtype = as_float("lu_factor", x)
    factors = _lu_factor(x)
    return LUResult(cast(factors.lu, dtype), factors.pivots)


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


def _solve_with(
    method: Callable[[Tensor, Tensor], Tensor], name: str, x1: Operand, x2: Operand
) -> Tensor:
    """Gives `method` matrices of one type, of which the right side has all the leading axes."""
    a, b = tensor(name, x1), tensor(name, x2)
    a, dtype = as_float(name, cast(a, common_type([a, b])), square=True)
    columns = b[:, None] if b.ndim == 1 else b
    fits = columns.shape[-2:-1] == a.shape[-1:]
    check(fits, f"{name}: the right side {b.shape} does not fit the matrices {a.shape}")
    batch = broadcast_shapes(f"{name}'s leading axes", [a.shape[:-2], columns.shape[:-2]])
    result = method(a, ops.broadcast_to(cast(columns, a.dtype), (*batch, *columns.shape[-2:])))
    return cast(result[..., 0] if b.ndim == 1 else result, dtype)


def _lu_factor(x: Tensor) -> _LU:
    """The LU factorisation with partial pivoting."""
    height, width = matrix_size(x)
    steps = min(height, width)
    rows, columns = ops.arange(height)[:, None], ops.arange(width)

    def step(factors: _LU, k: Tensor) -> _LU:
        candidates = ops.where(rows < k, -1, ops.abs(factors.lu[..., k, None]))
        chosen = ops.argmax(candidates, axis=-2, keepdims=True)
        swap = ops.where(rows == k, chosen, ops.where(rows == chosen, k, rows))
        a, order = (ops.take_along_axis(y, swap, axis=-2) for y in factors[:2])
        pivot = a[..., k, k, None, None]
        multiples = a[..., k, None] / ops.where(pivot == 0, 1, pivot)
        reduced = ops.where(columns > k, a - multiples * a[..., k, None, :], multiples)
        pivots = ops.where(ops.arange(steps) == k, chosen[..., 0], factors.pivots)
        return _LU(ops.where((rows > k) & (columns >= k), reduced, a), order, pivots)

    order = ops.broadcast_to(rows, (*x.shape[:-1], 1))
    pivots = ops.zeros((*x.shape[:-2], steps), dtype=order.dtype)
    return fori_loop(step, _LU(x, order, pivots), steps)


def _parity(factors: _LU) -> Tensor:
    """The sign of the permutation of the rows."""
    swaps = ops.sum(factors.pivots != ops.arange(factors.pivots.shape[-1]), axis=-1)
    return cast(1 - 2 * (swaps % 2), factors.lu.dtype)


def _slogdet(factors: _LU) -> SlogdetResult:
    pivots = diagonal(factors.lu)
    sign = _parity(factors) * ops.prod(ops.sign(pivots), axis=-1)
    return SlogdetResult(sign + 0.0, ops.sum(ops.log(ops.abs(pivots)), axis=-1))


def _substitute(lu: Tensor, right: Tensor, upper: bool, unit_diagonal: bool) -> Tensor:
    """Solve `L x = right` by forward substitution, or `U x = right` by back substitution."""
    size, _ = matrix_size(lu)
    rows = ops.arange(size)[:, None]

    def step(b: Tensor, k: Tensor) -> Tensor:
        row = b[..., k, None, :]
        solved = row if unit_diagonal else row / lu[..., k, k, None, None]
        pending = rows < k if upper else rows > k
        return ops.where(pending, b - lu[..., k, None] * solved, ops.where(rows == k, solved, b))

    return fori_loop(step, right, size, reverse=upper)
