"""Linear systems, inverses and determinants. A singular matrix raises, as it does in PyTorch."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

import lumora as lm
from lumora import Tensor
from lumora.graph import least
from lumora.torch.aten.table import AtenOp, arguments, translates
from lumora.torch.tensors import memory_order

_SINGULAR = "a matrix is singular, or is not positive definite"


@translates("_linalg_check_errors")
def check_status(op: AtenOp, status: Tensor, name: str, *, is_matrix: bool) -> None:
    op.require(status == 0, f"{name}: {_SINGULAR}")


def _other_effect(node: Node) -> str:
    return "" if "_linalg_check_errors" in str(node.args[1]) else f"of {node.args[1]}"


@translates("higher_order.with_effects", _other_effect)
def with_effects(op: AtenOp, token: Tensor, check: Any, *args: Any, **settings: Any) -> list[Any]:
    """The token only keeps side effects in order, and checks are reported in order anyway."""
    check_status(op, *args, **settings)
    return [token, None]


def _status(op: AtenOp, is_bad: Tensor, check_errors: bool) -> Tensor:
    """LAPACK's `info`: the position of each matrix's first bad pivot, counted from 1, or else 0."""
    if check_errors:
        op.require(~is_bad, f"{op.node.target}: {_SINGULAR}")
    return lm.argmax(lm.pad(is_bad, [(0, 0)] * (is_bad.ndim - 1) + [(1, 0)]), axis=-1)


def _identity_like(x: Tensor) -> Tensor:
    return lm.broadcast_to(lm.eye(x.shape[-1], dtype=x.dtype), x.shape)


def _on_side(left: bool, solve: Callable[[Tensor, bool], Tensor], b: Tensor) -> Tensor:
    """`X A = B` is `A.mT X.mT = B.mT`. `solve` takes a right side, and whether to transpose A."""
    return solve(b, False) if left else solve(b.mT, True).mT


def _triangular(a: Tensor, b: Tensor, upper: bool, transpose: bool, unit: bool = False) -> Tensor:
    a = a.mT if transpose else a
    return lm.linalg.solve_triangular(a, b, upper=upper != transpose, unit_diagonal=unit)


@translates("linalg_solve_triangular")
def solve_triangular(
    op: AtenOp, a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    return _on_side(left, lambda b, flip: _triangular(a, b, upper, flip, unitriangular), b)


@translates("triangular_solve")
def triangular_solve(
    op: AtenOp, b: Any, a: Any, upper: bool = True, transpose: bool = False, unit: bool = False
) -> list[Tensor]:
    x = _triangular(a, b, upper, transpose, unit)
    return [x, lm.broadcast_to(a, x.shape[:-2] + a.shape[-2:])]


@translates("linalg_cholesky_ex")
def cholesky_ex(op: AtenOp, x: Any, *, upper: bool = False, check_errors: bool = False) -> Any:
    factor = lm.linalg.cholesky(x, upper=upper)
    return [factor, _status(op, ~(lm.linalg.diagonal(factor) > 0), check_errors)]


@translates("cholesky")
def cholesky(op: AtenOp, x: Tensor, upper: bool = False) -> Tensor:
    return cholesky_ex(op, x, upper=upper, check_errors=True)[0]


@translates("cholesky_solve")
def cholesky_solve(op: AtenOp, b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    return _triangular(factor, _triangular(factor, b, upper, upper), upper, not upper)


@translates("cholesky_inverse")
def cholesky_inverse(op: AtenOp, factor: Tensor, upper: bool = False) -> Tensor:
    _status(op, lm.linalg.diagonal(factor) == 0, check_errors=True)
    return cholesky_solve(op, _identity_like(factor), factor, upper)


def _lacks_pivoting(node: Node) -> str:
    return "" if arguments(node).get("pivot", True) else "with pivot=False"


@translates("linalg_lu_factor_ex", _lacks_pivoting)
def lu_factor(op: AtenOp, x: Any, *, pivot: bool = True, check_errors: bool = False) -> Any:
    """PyTorch counts pivots from 1, as LAPACK does."""
    lu, pivots = lm.linalg.lu_factor(x)
    return [lu, pivots + 1, _status(op, lm.linalg.diagonal(lu) == 0, check_errors)]


def _row_order(pivots: Tensor, height: Any) -> Tensor:
    """The order in which a matrix's rows equal L U."""
    rows, steps = lm.arange(height), pivots.shape[-1]

    def swap(order: Tensor, k: Tensor) -> tuple[Tensor, None]:
        chosen = lm.astype(pivots[..., k, None], lm.int64) - 1
        source = lm.where(rows == k, chosen, lm.where(rows == chosen, k, rows))
        return lm.take_along_axis(order, source, axis=-1), None

    order = lm.broadcast_to(rows, (*pivots.shape[:-1], height))
    return order if steps == 0 else lm.scan(swap, order, lm.arange(steps))[0]


@translates("lu_unpack")
def lu_unpack(
    op: AtenOp, lu: Tensor, pivots: Tensor, has_data: bool = True, has_pivots: bool = True
) -> list[Tensor]:
    height, steps = lu.shape[-2], least(*lu.shape[-2:])
    p = lower = upper = lm.zeros(0)
    if has_pivots:
        p = lm.arange(height)[:, None] == _row_order(pivots, height)[..., None, :]
    if has_data:
        lower = lm.tril(lu[..., :steps], k=-1) + lm.eye(height, steps, dtype=lu.dtype)
        upper = lm.triu(lu[..., :steps, :])
    return [p, lower, upper]


@translates("linalg_lu", _lacks_pivoting)
def lu(op: AtenOp, x: Tensor, *, pivot: bool = True) -> list[Tensor]:
    return lu_unpack(op, *lu_factor(op, x)[:2])


@translates("linalg_lu_solve")
def lu_solve(
    op: AtenOp, lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    order = _row_order(pivots, lu.shape[-1])

    def permuted(b: Tensor, order: Tensor) -> Tensor:
        b, order = lm.broadcast_arrays(b, order[..., None])
        return lm.take_along_axis(b, order, axis=-2)

    def solve(b: Tensor, transpose: bool) -> Tensor:
        if transpose == adjoint:
            y = _triangular(lu, permuted(b, order), upper=False, transpose=False, unit=True)
            return _triangular(lu, y, upper=True, transpose=False)
        y = _triangular(lu, b, upper=True, transpose=True)
        x = _triangular(lu, y, upper=False, transpose=True, unit=True)
        return permuted(x, lm.argsort(order, axis=-1))

    return _on_side(left, solve, b)


@translates("_linalg_solve_ex")
def solve(op: AtenOp, a: Any, b: Any, *, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, status = lu_factor(op, a, check_errors=check_errors)
    is_vectors = len(op.shape) < a.ndim
    x = lu_solve(op, lu, pivots, b[..., None] if is_vectors else b, left=left)
    return [lm.reshape(x, op.shape), lu, pivots, status]


@translates("linalg_inv_ex")
def inverse(op: AtenOp, x: Tensor, *, check_errors: bool = False) -> list[Tensor]:
    result, _, _, status = solve(op, x, _identity_like(x), check_errors=check_errors)
    return [result, status]


def _factors_for_gradient(op: AtenOp, x: Tensor) -> list[Tensor]:
    """PyTorch factors the transpose of a row-major matrix, and the gradient expects that."""
    is_row_major = memory_order(op.examples[0]) == tuple(range(x.ndim))
    return lu_factor(op, x.mT if is_row_major else x)[:2]


@translates("_linalg_det")
def determinant(op: AtenOp, x: Tensor) -> list[Tensor]:
    return [lm.linalg.det(x), *_factors_for_gradient(op, x)]


@translates("_linalg_slogdet")
def log_determinant(op: AtenOp, x: Tensor) -> list[Tensor]:
    return [*lm.linalg.slogdet(x), *_factors_for_gradient(op, x)]
