"""DFT, STFT and MelWeightMatrix.

A transform is a product with constant tables of sines and cosines. ONNX holds a complex number in a
last axis of size 2.
"""

import math

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import Array, DType
from lumora.onnx.operators.shapes import pad_or_crop
from lumora.onnx.table import normalise_axis, operator, require

_MEL_BREAK_HERTZ = 700  # The mel scale is proportional to `log(1 + hertz / 700)`.
_MAX_DIRECT_LENGTH = 64  # A direct transform takes quadratic time, so longer ones are split.


def _twiddles(rows: int, columns: int, length: int, dtype: DType) -> tuple[Array, Array]:
    """The real and imaginary parts of `exp(-2j * pi * row * column / length)`."""
    angles = -2 * np.pi / length * (np.outer(np.arange(rows), np.arange(columns)) % length)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def _fft(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    """The forward transform along the last axis, by the Cooley-Tukey algorithm."""
    leading, length = real.shape[:-1], values.static_size(real.shape[-1])
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _MAX_DIRECT_LENGTH or rows == 1:
        cos, sin = _twiddles(length, length, length, real.dtype)
        return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
    columns = length // rows
    matrices = [x.reshape(*leading, rows, columns).mT for x in (real, imaginary)]
    real, imaginary = _fft(*matrices)
    cos, sin = _twiddles(columns, rows, length, real.dtype)
    rotated = real * cos - imaginary * sin, real * sin + imaginary * cos
    real, imaginary = _fft(*(x.mT for x in rotated))
    return real.mT.reshape(*leading, length), imaginary.mT.reshape(*leading, length)


def _pad_or_crop_to(x: Tensor, length: int) -> Tensor:
    return pad_or_crop(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])


@operator("DFT")
def dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int, onesided: int
) -> Tensor:
    axis = normalise_axis(axis, x.ndim)
    is_signal = axis < x.ndim - 1 and x.shape[-1] in (1, 2)
    require(is_signal, f"cannot transform axis {axis} of {x.shape}")
    size = values.static_size(x.shape[axis])
    x = lm.moveaxis(x, axis, -2)
    if length is None:
        length = 2 * (size - 1) if inverse and onesided else size
    require(length > 0, f"cannot transform {length} samples")
    parts = [x[..., 0], x[..., 1] if x.shape[-1] == 2 else lm.zeros_like(x[..., 0])]
    parts = [_pad_or_crop_to(part, length) for part in parts]
    if inverse and not onesided:  # A forward transform between two conjugations.
        real, imaginary = _fft(parts[0], -parts[1])
        parts = [real / length, -imaginary / length]
    elif inverse:  # Each frequency also stands for its mirror image, unless it is its own.
        twice = 2 * np.arange(length)
        copies = np.select([twice % length == 0, twice < length], [1, 2]).astype(x.dtype)
        parts = [_fft(parts[0] * copies, -parts[1] * copies)[0] / length]
    else:
        parts = [part[..., : length // 2 + 1] if onesided else part for part in _fft(*parts)]
    return lm.moveaxis(lm.stack(parts, axis=-1), -2, axis)


@operator("STFT")
def stft(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x
    if length is None:
        length = values.static_size(x.shape[1] if window is None else window.size)
    frames = lm.sliding_window(x, length, 1, step=step)
    return dft((frames if window is None else frames * window).mT, inverse=0, onesided=onesided)


@operator("MelWeightMatrix")
def mel_weights(
    bands: int, length: int, rate: int, lowest: float, highest: float, *, output_datatype: DType
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    low, high = (math.log1p(hertz / _MEL_BREAK_HERTZ) for hertz in (lowest, highest))
    mels = low + lm.arange(bands + 2).astype(lm.float64) * (high - low) / (bands + 2)
    hertz = _MEL_BREAK_HERTZ * lm.expm1(mels)
    corners = lm.floor((length + 1) * hertz / rate)
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = lm.arange(length // 2 + 1).astype(lm.float64)[:, None]
    rising, falling = (bins - left) / (centre - left), (right - bins) / (right - centre)
    slopes = lm.where(bins < centre, rising, falling)
    return lm.where(bins == centre, 1, lm.relu(slopes)).astype(output_datatype)
