"""Gaussian elimination, a column a turn. Masks keep the shapes the same in every turn."""

from typing import NamedTuple

from lumora import ops
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.linalg.elements import diagonal
from lumora.linalg.matrices import extent, factorable, identity, loop, matrices, rounded
from lumora.ops.axes import as_int, broadcast_shapes
from lumora.ops.lifting import cast
from lumora.ops.promotion import Operand, common_type, tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class _Factors(NamedTuple):
    """The rows `order` of a matrix are L U. `both` holds L, without its ones, below U."""

    both: Tensor
    order: Tensor
    parity: Tensor


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """Only the triangle that is asked for is read. What is not positive definite gives NaN."""
    x, dtype = factorable("cholesky", x, square=True)
    size, _ = extent(x)
    index = ops.arange(size)

    def step(a: Tensor, k: Tensor) -> Tensor:
        pivot = a[..., k, k, None, None]
        column = a[..., k, None] / ops.sqrt(pivot)
        return ops.where(index < k, a, ops.where(index > k, a - column * column.mT, column))

    lower = cast(ops.tril(loop(step, x.mT if upper else x, size)), dtype)
    return lower.mT if upper else lower


def slogdet(x: Operand, /) -> SlogdetResult:
    x, dtype = factorable("slogdet", x, square=True)
    return rounded(_signed_logarithm(_factor(x)), dtype)


def det(x: Operand, /) -> Tensor:
    x, dtype = factorable("det", x, square=True)
    factors = _factor(x)
    product = factors.parity * ops.prod(diagonal(factors.both), axis=-1)
    # A product can leave the range of floats on the way to a result within it.
    sign, logarithm = _signed_logarithm(factors)
    survived = ops.isfinite(product) & (product != 0)
    return cast(ops.where(survived, product, sign * ops.exp(logarithm)), dtype)


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """`x2` is one vector, or matrices. A singular `x1` gives infinities or NaN."""
    a, b = tensor("solve", x1), tensor("solve", x2)
    a, dtype = factorable("solve", cast(a, common_type([a, b])[0]), square=True)
    columns = b[:, None] if b.ndim == 1 else b
    fits = columns.shape[-2:-1] == a.shape[-1:]
    check(fits, f"solve: the right side {b.shape} does not fit the matrices {a.shape}")
    batch = broadcast_shapes("solve's leading axes", [a.shape[:-2], columns.shape[:-2]])
    shape = (*batch, *columns.shape[-2:])
    factors = _factor(a)
    order = ops.broadcast_to(factors.order, shape)
    result = ops.take_along_axis(ops.broadcast_to(cast(columns, a.dtype), shape), order, axis=-2)
    for upper in (False, True):
        result = _substitute(factors.both, result, upper)
    return cast(result[..., 0] if b.ndim == 1 else result, dtype)


def inv(x: Operand, /) -> Tensor:
    """A singular matrix gives infinities or NaN."""
    x, dtype = factorable("inv", x, square=True)
    return cast(solve(x, identity(x, *extent(x))), dtype)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    x, n = matrices("matrix_power", x, square=True), as_int("matrix_power", n)
    if n == 0:
        return ops.broadcast_to(ops.eye(x.shape[-1], dtype=x.dtype), x.shape)
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        result = result @ base if bit == "1" else result
    return result


def _factor(x: Tensor) -> _Factors:
    size, _ = extent(x)
    columns = ops.arange(size)
    rows = columns[:, None]

    def step(factors: _Factors, k: Tensor) -> _Factors:
        candidates = ops.where(rows < k, -1, ops.abs(factors.both[..., k, None]))
        chosen = ops.argmax(candidates, axis=-2, keepdims=True)
        swap = ops.where(rows == k, chosen, ops.where(rows == chosen, k, rows))
        a, order = (ops.take_along_axis(y, swap, axis=-2) for y in factors[:2])
        pivot = a[..., k, k, None, None]
        multiples = a[..., k, None] / ops.where(pivot == 0, 1, pivot)
        reduced = ops.where(columns > k, a - multiples * a[..., k, None, :], multiples)
        parity = ops.where(chosen[..., 0, 0] == k, factors.parity, -factors.parity)
        return _Factors(ops.where((rows > k) & (columns >= k), reduced, a), order, parity)

    order = ops.broadcast_to(rows, (*x.shape[:-1], 1))
    return loop(step, _Factors(x, order, ops.ones(x.shape[:-2], dtype=x.dtype)), size)


def _signed_logarithm(factors: _Factors) -> SlogdetResult:
    pivots = diagonal(factors.both)
    sign = factors.parity * ops.prod(ops.sign(pivots), axis=-1)
    return SlogdetResult(sign + 0.0, ops.sum(ops.log(ops.abs(pivots)), axis=-1))


def _substitute(both: Tensor, right: Tensor, upper: bool) -> Tensor:
    size, _ = extent(both)
    rows = ops.arange(size)[:, None]

    def step(b: Tensor, k: Tensor) -> Tensor:
        solved = b[..., k, None, :] / both[..., k, k, None, None] if upper else b[..., k, None, :]
        pending = rows < k if upper else rows > k
        return ops.where(pending, b - both[..., k, None] * solved, ops.where(rows == k, solved, b))

    return loop(step, right, size, reverse=upper)
