"""Fourier transforms, as products with tables. A last axis of 2 holds a complex number."""

import math

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import Array, DType, UnsupportedError
from lumora.onnx.operators.shapes import resized
from lumora.onnx.table import axis_of, operator, require

_DIRECT = 64  # A longer transform is split into two shorter ones, if its length has factors.


def _roots(rows: int, columns: int, length: int, dtype: DType) -> tuple[Array, Array]:
    angles = -2 * np.pi / length * (np.outer(np.arange(rows), np.arange(columns)) % length)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def _transform(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    """The forward transform along the last axis, by Cooley and Tukey's splitting."""
    leading, (length,) = real.shape[:-1], values.ints(values.from_sizes(real.shape[-1:]))
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _DIRECT or rows == 1:
        cos, sin = _roots(length, length, length, real.dtype)
        return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
    columns = length // rows
    real, imaginary = _transform(
        *(x.reshape(*leading, rows, columns).mT for x in (real, imaginary))
    )
    cos, sin = _roots(columns, rows, length, real.dtype)
    turned = real * cos - imaginary * sin, real * sin + imaginary * cos
    real, imaginary = _transform(*(x.mT for x in turned))
    return real.mT.reshape(*leading, length), imaginary.mT.reshape(*leading, length)


def _fitted(x: Tensor, length: int) -> Tensor:
    return resized(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])


@operator("DFT")
def dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int, onesided: int
) -> Tensor:
    axis = axis_of(axis, x.ndim)
    require(axis < x.ndim - 1 and x.shape[-1] in (1, 2), f"axis {axis} of {x.shape} is no signal")
    x, (size,) = lm.moveaxis(x, axis, -2), values.ints(values.from_sizes([x.shape[axis]]))
    if inverse and not onesided:
        raise UnsupportedError("inverse=1 is not supported without onesided=1")
    length = (2 * (size - 1) if inverse else size) if length is None else length
    require(length > 0, f"cannot transform {length} samples")
    parts = [x[..., 0], x[..., 1] if x.shape[-1] == 2 else lm.zeros_like(x[..., 0])]
    parts = [_fitted(each, length) for each in parts]
    if inverse:  # Each frequency also stands for its mirror image, unless it is its own.
        twice = 2 * np.arange(length)
        copies = np.select([twice % length == 0, twice < length], [1, 2]).astype(x.dtype)
        parts = [_transform(parts[0] * copies, -parts[1] * copies)[0] / length]
    else:
        parts = [each[..., : length // 2 + 1] if onesided else each for each in _transform(*parts)]
    return lm.moveaxis(lm.stack(parts, axis=-1), -2, axis)


@operator("STFT")
def stft(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x
    if length is None:
        length = values.number(values.from_sizes(x.shape[1] if window is None else window.size))
    frames = lm.sliding_window(x, length, 1, step=step)
    return dft((frames if window is None else frames * window).mT, inverse=0, onesided=onesided)


@operator("MelWeightMatrix")
def mel_weights(
    bands: int, length: int, rate: int, lowest: float, highest: float, *, output_datatype: DType
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    low, high = (math.log1p(hertz / 700) for hertz in (lowest, highest))
    hertz = 700 * lm.expm1(
        low + lm.arange(bands + 2).astype(lm.float64) * (high - low) / (bands + 2)
    )
    corners = lm.floor((length + 1) * hertz / rate)
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = lm.arange(length // 2 + 1).astype(lm.float64)[:, None]
    slopes = lm.where(
        bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre)
    )
    return lm.where(bins == centre, 1, lm.relu(slopes)).astype(output_datatype)
