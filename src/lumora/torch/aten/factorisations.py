"""The QR, singular value and symmetric eigenvalue factorisations, and functions of matrices."""

from math import factorial
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, translates

_TAYLOR_TERMS = 19  # At a norm of at most 1, the next term is below float64's rounding error.
_MAX_SQUARINGS = 64  # A graph cannot stop early. Beyond a norm of 2**64, the result is NaN.


@translates("linalg_qr")
def qr(op: AtenOp, x: Tensor, mode: str = "reduced") -> list[Tensor]:
    q, r = lm.linalg.qr(x, mode="reduced" if mode == "r" else mode)
    return [lm.zeros(0) if mode == "r" else q, r]


@translates("geqrf")
def geqrf(op: AtenOp, x: Tensor) -> tuple[Tensor, Tensor]:
    return lm.linalg.geqrf(x)


@translates("ormqr")
def ormqr(
    op: AtenOp, packed: Any, taus: Any, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if left:
        return lm.linalg.ormqr(packed, taus, x, transpose=transpose)
    return lm.linalg.ormqr(packed, taus, x.mT, transpose=not transpose).mT


@translates("linalg_householder_product")
def householder_product(op: AtenOp, packed: Tensor, taus: Tensor) -> Tensor:
    identity = lm.eye(*packed.shape[-2:], dtype=packed.dtype)
    return lm.linalg.ormqr(packed, taus, lm.broadcast_to(identity, packed.shape))


@translates("_linalg_svd")
def svd(
    op: AtenOp, x: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None
) -> list[Tensor]:
    if compute_uv:
        return [*lm.linalg.svd(x, full_matrices=full_matrices)]
    return [lm.zeros(0), lm.linalg.svdvals(x), lm.zeros(0)]


@translates("_linalg_eigh")
def eigh(op: AtenOp, x: Tensor, triangle: str = "L", compute_v: bool = True) -> list[Tensor]:
    x = x.mT if triangle.upper() == "U" else x
    return [*lm.linalg.eigh(x)] if compute_v else [lm.linalg.eigvalsh(x), lm.zeros(0)]


@translates("linalg_pinv.atol_rtol_tensor")
def pinv(op: AtenOp, x: Any, *, atol: Any = None, rtol: Any = None, hermitian: Any = 0) -> Any:
    """Singular values up to `atol`, or up to `rtol` times the largest, count as zero."""
    if x.size == 0:
        return lm.zeros(op.shape)
    if hermitian:
        values, u = lm.linalg.eigh(x)
        vh = u.mT
    else:
        u, values, vh = lm.linalg.svd(x, full_matrices=False)
    atol = lm.asarray(0.0) if atol is None else atol
    if rtol is None:
        rtol = lm.where(atol > 0, 0, lm.finfo(x.dtype).eps * max(x.shape[-2:]))
    limit = lm.maximum(atol, rtol * lm.max(lm.abs(values), axis=-1))
    inverses = lm.where(lm.abs(values) > limit[..., None], 1 / values, 0)
    return (vh.mT * inverses[..., None, :]) @ u.mT


@translates("linalg_matrix_exp")
def matrix_exp(op: AtenOp, x: Tensor) -> Tensor:
    """Scaling and squaring, in float64, since each squaring doubles the relative error."""
    if x.size == 0:
        return x
    x, identity = lm.astype(x, lm.float64), lm.eye(x.shape[-1], dtype=lm.float64)
    squarings = lm.relu(lm.ceil(lm.log2(lm.linalg.matrix_norm(x, ord=1, keepdims=True))))
    x = x * lm.where(squarings > _MAX_SQUARINGS, lm.nan, lm.exp2(-squarings))
    series = lm.asarray([1 / factorial(k) for k in range(_TAYLOR_TERMS)], dtype=lm.float64)

    def add_term(total: Tensor, coefficient: Tensor) -> tuple[Tensor, None]:
        return total @ x + coefficient * identity, None

    def square(y: Tensor, step: Tensor) -> tuple[Tensor, None]:
        return lm.where(step < squarings, y @ y, y), None

    total = lm.scan(add_term, lm.zeros_like(x), series, reverse=True)[0]
    return lm.scan(square, total, lm.arange(_MAX_SQUARINGS))[0]
