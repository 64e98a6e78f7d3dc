"""The QR factorisation, by Householder's reflections."""

from typing import NamedTuple

from lumora import ops
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.linalg.matrices import as_float, cast_all, fori_loop, identity, matrices, matrix_size
from lumora.linalg.scaling import l2_norm, max_abs
from lumora.ops.promotion import Operand, as_type, cast


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def qr(x: Operand, /, *, mode: str = "reduced") -> QRResult:
    """With the mode "complete", Q is square. Signs are chosen as in LAPACK."""
    x, dtype = as_float("qr", x)
    check(mode in ("reduced", "complete"), f"qr: mode is reduced or complete, not {mode!r}")
    height, width = matrix_size(x)
    packed, taus = geqrf(x)
    kept = min(height, width) if mode == "reduced" else height
    q = ormqr(packed, taus, identity(x, height, kept))
    return cast_all(QRResult(q, ops.triu(packed[..., :kept, :])), dtype)


def geqrf(x: Operand, /) -> tuple[Tensor, Tensor]:
    """LAPACK's packed QR: R above the Householder vectors without their leading 1, and the taus."""
    x, dtype = as_float("geqrf", x)
    height, width = matrix_size(x)
    steps = min(height, width)
    rows, columns = ops.arange(height)[:, None], ops.arange(width)

    def clear_column(carry: tuple[Tensor, Tensor], k: Tensor) -> tuple[Tensor, Tensor]:
        a, taus = carry
        column, head = ops.where(rows < k, 0, a[..., k, None]), a[..., k, k, None, None]
        is_clear = max_abs(ops.where(rows > k, column, 0), -2) == 0
        beta = ops.where(is_clear, head, -ops.copysign(l2_norm(column, -2), head))
        vector = ops.where(rows == k, 1, column / ops.where(is_clear, 1, head - beta))
        tau = ops.where(is_clear, 0, 1 - head / ops.where(is_clear, 1, beta))
        packed = ops.where((columns == k) & (rows >= k), ops.where(rows == k, beta, vector), a)
        a = ops.where(columns > k, _reflect(a, vector, tau), packed)
        return a, ops.where(columns == k, tau, taus)

    taus = ops.zeros((*x.shape[:-2], 1, width), dtype=x.dtype)
    packed, taus = fori_loop(clear_column, (x, taus), steps)
    return cast(packed, dtype), cast(taus[..., 0, :steps], dtype)


def ormqr(packed: Operand, taus: Operand, x: Operand, /, *, transpose: bool = False) -> Tensor:
    """`Q @ x`, or `Q.mT @ x`, for the square Q that `geqrf` has packed."""
    x, dtype = as_float("ormqr", x)
    vectors, scales = cast(matrices("ormqr", packed), x.dtype), as_type("ormqr", taus, x.dtype)
    count = scales.shape[-1] if scales.ndim else None
    fits = vectors.shape[:-1] == x.shape[:-1] and scales.shape[:-1] == x.shape[:-2]
    fits = fits and isinstance(count, int) and count <= min(matrix_size(vectors))
    check(fits, f"ormqr: {vectors.shape} and the taus {scales.shape} do not fit {x.shape}")
    assert isinstance(count, int)
    rows = ops.arange(x.shape[-2])[:, None]

    def step(y: Tensor, k: Tensor) -> Tensor:
        vector = ops.where(rows > k, vectors[..., k, None], rows == k)
        return _reflect(y, vector, scales[..., k, None, None])

    return cast(fori_loop(step, x, count, reverse=not transpose), dtype)


def _reflect(x: Tensor, vector: Tensor, tau: Tensor) -> Tensor:
    return x - vector * tau * (vector.mT @ x)
