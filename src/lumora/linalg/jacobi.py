"""Eigenvalues and singular values, by Jacobi's rotations.

Iteration `t` rotates each row `i` with row `(t - i) % n`, so `n` iterations meet every pair.
The number of sweeps is fixed, and is enough for the slowest cases that were measured: graded and
repeated spectra.
"""

from collections.abc import Callable
from typing import NamedTuple

from lumora import ops
from lumora.graph.dtypes import DType, float64
from lumora.graph.tensor import Tensor
from lumora.linalg.elements import diagonal
from lumora.linalg.householder import qr
from lumora.linalg.matrices import as_float, cast_all, fori_loop, identity, matrix_size
from lumora.linalg.scaling import l2_norm, max_abs, safe_scale
from lumora.ops.promotion import Operand, as_type, cast


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def eigh(x: Operand, /) -> EighResult:
    """Ascending eigenvalues, and eigenvectors as columns. Only the lower triangle is read."""
    x, dtype = as_float("eigh", x, square=True)
    values, (vectors,) = _diagonalise(x, [identity(x, *matrix_size(x))])
    order = ops.argsort(values, axis=-1)
    values = ops.take_along_axis(values, order, axis=-1)
    return cast_all(EighResult(values, _in_order(vectors, order).mT), dtype)


def eigvalsh(x: Operand, /) -> Tensor:
    x, dtype = as_float("eigvalsh", x, square=True)
    return cast(ops.sort(_diagonalise(x, [])[0], axis=-1), dtype)


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """`x = U diag(S) Vh`, with descending singular values."""
    x, dtype = as_float("svd", x)
    height, width = matrix_size(x)
    if height < width:
        u, values, vh = svd(x.mT, full_matrices=full_matrices)
        return cast_all(SVDResult(vh.mT, values, u.mT), dtype)
    q, r = qr(x, mode="complete" if full_matrices else "reduced")
    values, (rows, rotation) = _orthogonalise(r[..., :width, :], [identity(x, width, width)])
    order = ops.argsort(values, axis=-1, descending=True)
    u = ops.concat([q[..., :width] @ _in_order(rotation, order).mT, q[..., width:]], axis=-1)
    # Unlike a division by their lengths, this also gives the rows of zeros a direction.
    v, lengths = qr(_in_order(rows, order).mT)
    vh = ops.where(diagonal(lengths)[..., None] < 0, -v.mT, v.mT)
    return cast_all(SVDResult(u, ops.take_along_axis(values, order, axis=-1), vh), dtype)


def svdvals(x: Operand, /) -> Tensor:
    x, dtype = as_float("svdvals", x)
    height, width = matrix_size(x)
    values, _ = _orthogonalise(qr(x.mT if height < width else x).R, [])
    return cast(ops.sort(values, axis=-1, descending=True), dtype)


def matrix_rank(x: Operand, /, *, rtol: Operand = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest."""
    x, dtype = as_float("matrix_rank", x)
    return ops.sum(_significant("matrix_rank", svdvals(x), rtol, x, dtype), axis=-1)


def pinv(x: Operand, /, *, rtol: Operand = None) -> Tensor:
    """Singular values up to `rtol` times the largest count as zero."""
    x, dtype = as_float("pinv", x)
    u, values, vh = svd(x, full_matrices=False)
    kept = _significant("pinv", values, rtol, x, dtype)
    inverses = ops.where(kept, 1 / ops.where(kept, values, 1), 0)
    return cast((vh.mT * inverses[..., None, :]) @ u.mT, dtype)


def _significant(name: str, values: Tensor, rtol: Operand, x: Tensor, dtype: DType) -> Tensor:
    rtol = max(matrix_size(x)) * ops.finfo(dtype).eps if rtol is None else rtol
    return values > values[..., :1] * as_type(name, rtol, values.dtype)[..., None]


def _in_order(rows: Tensor, order: Tensor) -> Tensor:
    return ops.take_along_axis(rows, order[..., None], axis=-2)


def _diagonalise(x: Tensor, accumulators: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The eigenvalues, and `accumulators` with the same row rotations applied."""
    x = ops.tril(x) + ops.tril(x, k=-1).mT
    scale, index = safe_scale(x, (-2, -1)), ops.arange(x.shape[-1])

    def step(carry: list[Tensor], partners: Tensor) -> list[Tensor]:
        a = carry[0]
        # Between equal eigenvalues, even a tiny element needs a large rotation, which would mix
        # the others. So it is skipped until they are as small.
        largest = max_abs(ops.tril(a, k=-1), (-2, -1))[..., 0]
        threshold, shared = largest * ops.minimum(ops.sqrt(largest), 0.1), a[..., index, partners]
        rotate = _rotation(diagonal(a), ops.where(ops.abs(shared) < threshold, 0, shared), partners)
        return [rotate(rotate(a).mT), *map(rotate, carry[1:])]

    a, *accumulators = _sweeps(step, [x / scale, *accumulators])
    return diagonal(a * scale), accumulators


def _orthogonalise(x: Tensor, accumulators: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One-sided Jacobi: the singular values, and `[x, *accumulators]` rotated."""
    scale = safe_scale(x, (-2, -1))

    def step(carry: list[Tensor], partners: Tensor) -> list[Tensor]:
        a = carry[0]
        rotate = _rotation(ops.vecdot(a, a), ops.vecdot(a, a[..., partners, :]), partners)
        return list(map(rotate, carry))

    rotated = _sweeps(step, [x / scale, *accumulators])
    return (l2_norm(rotated[0], -1) * scale)[..., 0], rotated


def _sweeps(
    step: Callable[[list[Tensor], Tensor], list[Tensor]], start: list[Tensor]
) -> list[Tensor]:
    """Run `step(carry, partners)` for all sweeps, where row `i` pairs with row `partners[i]`."""
    size, _ = matrix_size(start[0])
    sweeps = 2 + size.bit_length() * (4 if start[0].dtype == float64 else 3)
    index = ops.arange(size)
    return fori_loop(lambda carry, t: step(carry, (t - index) % size), start, sweeps * size)


def _rotation(own: Tensor, shared: Tensor, partners: Tensor) -> Callable[[Tensor], Tensor]:
    """The row rotation that diagonalises `[[own[i], shared[i]], [shared[i], own[partner]]]`."""
    index, other = ops.arange(own.shape[-1]), own[..., partners]
    # Both rows of a pair must see the same angle, or the result is no rotation.
    shared = shared[..., ops.minimum(index, partners)]
    gap = (own - other) / 2
    noise = ops.finfo(own.dtype).eps / 2 * ops.sqrt(ops.abs(own)) * ops.sqrt(ops.abs(other))
    is_skipped = (index == partners) | (ops.abs(shared) <= noise)
    divisor = ops.where(is_skipped, 1, ops.abs(gap) + ops.hypot(gap, shared))
    is_larger = ops.where(gap == 0, index < partners, gap > 0)
    tangent = ops.where(is_skipped, 0, ops.where(is_larger, shared, -shared) / divisor)[..., None]
    secant = ops.sqrt(1 + tangent * tangent)
    sine, half_tangent = tangent / secant, tangent / (1 + secant)
    # As a correction to x, because a cosine rounded to 1 would keep lengthening the rows.
    return lambda x: x + sine * (x[..., partners, :] - half_tangent * x)
