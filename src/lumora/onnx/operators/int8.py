"""Matmul and convolution of 8-bit integers, in the form that compiles to dot-product instructions.

That form is a sum over the last axis, whose length is a multiple of 32. So operands are shifted to
the types that the instruction takes, and the zero points `p` and `q` are taken out of the product:

    sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * (sum(b) - length * q)
"""

import math
import platform

import lumora as lm
from lumora import Tensor
from lumora.onnx import folding, values
from lumora.onnx.dtypes import DType
from lumora.onnx.operators.windows import SlidingWindow
from lumora.onnx.table import require

DOT_LENGTH = 32  # The compiler matches dot instructions to sums of a multiple of this length.
# In one instruction, ARM multiplies signed weights by signed bytes, and x86 by unsigned ones. Both
# types give the same results on any device.
_ACTIVATION_DTYPE = lm.int8 if platform.machine().lower() in ("aarch64", "arm64") else lm.uint8


def _shifted(x: Tensor, zero: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """`x` in an 8-bit `dtype`, and the int32 zero point with which it has the same values."""
    zero = zero.astype(lm.int32)
    if x.dtype == dtype:
        return x, zero
    if dtype == lm.int8:
        return lm.bitcast(x + 128, dtype), zero - 128
    return lm.bitcast(x, dtype) + 128, zero + 128


def _is_constant_zero(x: Tensor) -> bool:
    return not folding.inputs_of(x) and not values.as_array(x).any()


def _dot(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """`sum((a - a_zero) * (b - b_zero), -1)`. The zero points do not vary along that axis."""
    length = a.shape[-1]
    require(length == b.shape[-1], f"cannot contract sizes of {length} and {b.shape[-1]}")
    (a, a_zero), (b, b_zero) = _shifted(a, a_zero, _ACTIVATION_DTYPE), _shifted(b, b_zero, lm.int8)
    a_zero, b_zero = (zero[..., 0] if zero.ndim else zero for zero in (a_zero, b_zero))
    if isinstance(length, int) and length > DOT_LENGTH // 2:  # Padding at most doubles it.
        a, b = (lm.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % DOT_LENGTH)]) for x in (a, b))
    if not folding.inputs_of(b):  # A constant is shifted, transposed and padded only once.
        weight = values.precompute(b.reshape([size for size in b.shape if size != 1]))
        b, b_zero = weight.reshape(b.shape), values.precompute(b_zero)
    a, b = a.astype(lm.int32), b.astype(lm.int32)
    total = lm.vecdot(a, b)
    if not _is_constant_zero(b_zero):
        total = total - b_zero * lm.sum(a, axis=-1, dtype=lm.int32)
    if not _is_constant_zero(a_zero):
        centred = lm.sum(b, axis=-1, dtype=lm.int32) - b_zero * length
        total = total - a_zero * values.precompute(centred)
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
    x: Tensor, x_zero: Tensor, w: Tensor, w_zero: Tensor, window: SlidingWindow, groups: int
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
