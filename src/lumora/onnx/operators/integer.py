"""Products of 8-bit codes, in the form that the compiler gives to its dot instructions.

That form is a sum over the last axis of two int8 operands, whose length is a multiple of 32. So
unsigned codes are shifted, and zero points are taken out of the product:

    sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * (sum(b) - length * q)
"""

import math

import lumora as lm
from lumora import Tensor
from lumora.onnx import folding, values
from lumora.onnx.operators.windows import Window
from lumora.onnx.table import require

_RUN = 32


def _signed(codes: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """Codes in int8, and the zero point in int32 that gives them the same meaning."""
    zero = zero.astype(lm.int32)
    if codes.dtype == lm.int8:
        return codes, zero
    return lm.bitcast(codes + 128, lm.int8), zero - 128


def _is_zero(x: Tensor) -> bool:
    return not folding.inputs_of(x) and not values.known(x).any()


def _dot(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """The sum over the last axis, along which the zero points do not vary. All four broadcast."""
    length = a.shape[-1]
    require(length == b.shape[-1], f"cannot contract sizes of {length} and {b.shape[-1]}")
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    a_zero, b_zero = (zero[..., 0] if zero.ndim else zero for zero in (a_zero, b_zero))
    if isinstance(length, int) and length > _RUN // 2:
        a, b = (lm.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % _RUN)]) for x in (a, b))
    if not folding.inputs_of(b):
        held = values.precomputed(b.reshape([size for size in b.shape if size != 1]))
        b, b_zero = held.reshape(b.shape), values.precomputed(b_zero)
    a, b = a.astype(lm.int32), b.astype(lm.int32)
    total = lm.vecdot(a, b)
    if not _is_zero(b_zero):
        total = total - b_zero * lm.sum(a, axis=-1, dtype=lm.int32)
    if not _is_zero(a_zero):
        centred = lm.sum(b, axis=-1, dtype=lm.int32) - b_zero * length
        total = total - a_zero * values.precomputed(centred)
    return total


def matmul(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32. A zero point is one number for each row or column."""
    if b.ndim == 1:
        return _dot(a, a_zero, b, b_zero)
    b, b_zero = b.mT, lm.reshape(b_zero, [*[1] * (b.ndim - b_zero.ndim), *b_zero.shape]).mT
    if a.ndim == 1:
        return _dot(a, a_zero, b, b_zero)
    a_zero = a_zero[..., None, :] if a_zero.ndim else a_zero
    return _dot(a[..., None, :], a_zero, b[..., None, :, :], b_zero[..., None, :, :])


def conv(
    x: Tensor, x_zero: Tensor, w: Tensor, w_zero: Tensor, window: Window, groups: int
) -> Tensor:
    """The convolution in int32. `w_zero` is one number, or one for each output channel."""
    outputs, channels = w.shape[:2]
    fits = groups > 0 and x.shape[1] == channels * groups and outputs % groups == 0
    require(fits, f"the weight {w.shape} in {groups} group(s) does not fit the input {x.shape}")
    x_zero, length, rank = x_zero.reshape(()), math.prod(w.shape[1:]), x.ndim - 2
    patches = window.patches(x, x_zero)
    positions = (x.shape[0], *patches.shape[2 : x.ndim])
    rows = lm.moveaxis(patches, 1, 1 + rank).reshape(*positions, groups, 1, length)
    w_zero = w_zero.reshape(() if w_zero.size == 1 else (groups, outputs // groups, 1))
    total = _dot(rows, x_zero, w.reshape(groups, outputs // groups, length), w_zero)
    return lm.moveaxis(total.reshape(*positions, outputs), -1, 1)
