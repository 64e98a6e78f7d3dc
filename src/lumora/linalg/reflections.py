"""The QR factorisation, by Householder's reflections."""

from typing import NamedTuple

from lumora import ops
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.linalg.matrices import extent, factorable, identity, length, loop, peak, rounded
from lumora.ops.promotion import Operand


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def qr(x: Operand, /, *, mode: str = "reduced") -> QRResult:
    """With the mode "complete", Q is square. Signs are chosen as in LAPACK."""
    x, dtype = factorable("qr", x)
    check(mode in ("reduced", "complete"), f"qr: mode is reduced or complete, not {mode!r}")
    height, width = extent(x)
    turns = min(height, width)
    rows, columns = ops.arange(height)[:, None], ops.arange(width)

    def clear_column(carry: tuple[Tensor, Tensor], k: Tensor) -> tuple[Tensor, Tensor]:
        """Below R lie the mirrors' normals, whose first element, a one, is left out."""
        a, gains = carry
        column, head = ops.where(rows < k, 0, a[..., k, None]), a[..., k, k, None, None]
        is_clear = peak(ops.where(rows > k, column, 0), -2) == 0
        image = ops.where(is_clear, head, -ops.copysign(length(column, -2), head))
        normal = ops.where(rows == k, 1, column / ops.where(is_clear, 1, head - image))
        gain = ops.where(is_clear, 0, 1 - head / ops.where(is_clear, 1, image))
        packed = ops.where((columns == k) & (rows >= k), ops.where(rows == k, image, normal), a)
        a = ops.where(columns > k, _reflect(a, normal, gain), packed)
        return a, ops.where(columns == k, gain, gains)

    gains = ops.zeros((*x.shape[:-2], 1, width), dtype=x.dtype)
    packed, gains = loop(clear_column, (x, gains), turns)

    def build_q(q: Tensor, k: Tensor) -> Tensor:
        normal = ops.where(rows > k, packed[..., k, None], rows == k)
        return _reflect(q, normal, gains[..., k, None])

    kept = turns if mode == "reduced" else height
    q = loop(build_q, identity(x, height, kept), turns, reverse=True)
    return rounded(QRResult(q, ops.triu(packed[..., :kept, :])), dtype)


def _reflect(x: Tensor, normal: Tensor, gain: Tensor) -> Tensor:
    return x - normal * gain * (normal.mT @ x)
