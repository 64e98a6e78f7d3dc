"""Convolutions: plain, quantised, transposed and deformable. Also Col2Im."""

import math
from itertools import product
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.onnx.operators import int8
from lumora.onnx.operators.matmul import can_sum_in_int8
from lumora.onnx.operators.quantized import requantize
from lumora.onnx.operators.shapes import pad_or_crop
from lumora.onnx.operators.windows import AutoPad, SlidingWindow, make_window, split_padding
from lumora.onnx.table import along_axis, operator, require
from lumora.onnx.values import Ints, Sizes, Value, upcast


def _window(
    x: Value, w: Value, kernel_shape: Ints | None = None, **attributes: Any
) -> SlidingWindow:
    """A convolution takes the window's size from its weight."""
    size = list(w.shape[2:])
    require(kernel_shape in (None, size), f"kernel_shape {kernel_shape} is not the weight's {size}")
    return make_window(x.shape, kernel_shape=size, **attributes)


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + along_axis(bias, 1, y.ndim)


@operator("Conv", forwards_to=make_window)
def conv(
    x: Value, w: Value, bias: Tensor | None = None, *, group: int, **attributes: Any
) -> Tensor:
    window, rank = _window(x, w, **attributes), len(x.shape)
    if can_sum_in_int8(x) and x.scale.size == 1 and can_sum_in_int8(w, *range(1, rank)):
        total = int8.conv(x.data, x.zero, w.data, w.zero, window, group)
        return _add_bias(total.astype(lm.float32) * along_axis(x.scale * w.scale, 1, rank), bias)
    settings: Any = dict(stride=window.stride, padding=window.padding, dilation=window.dilation)
    return lm.conv(upcast(x), upcast(w), bias, groups=group, **settings)


@operator("ConvInteger", forwards_to=make_window)
def integer_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int,
    **attributes: Any,
) -> Tensor:
    x_zero = lm.zeros((), x.dtype) if x_zero is None else x_zero
    w_zero = lm.zeros((), w.dtype) if w_zero is None else w_zero
    return int8.conv(x, x_zero, w, w_zero, _window(x, w, **attributes), group)


@operator("QLinearConv", forwards_to=make_window)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    **attributes: Any,
) -> Tensor:
    total = _add_bias(integer_conv(x, w, x_zero, w_zero, group=group, **attributes), bias)
    return requantize(total, along_axis(x_scale * w_scale / y_scale, 1, x.ndim), y_zero.reshape(()))


@operator("ConvTranspose", forwards_to=make_window)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: AutoPad,
    output_padding: Ints | None = None,
    output_shape: Sizes | None = None,
    **attributes: Any,
) -> Tensor:
    window = _window(x, w, **attributes)
    settings: Any = {"stride": window.stride, "dilation": window.dilation, "groups": group}
    y = lm.conv_transpose(x, w, output_padding=output_padding or 0, **settings)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [n * step for n, step in zip(x.shape[2:], window.stride, strict=True)]
    crops = window.padding
    if output_shape:
        excess = [a - b for a, b in zip(y.shape[2:], output_shape[2 - x.ndim :], strict=True)]
        # An output larger than the full result is padded at the end.
        crops = [(0, n) if type(n) is int and n < 0 else split_padding(n, auto_pad) for n in excess]
    return _add_bias(pad_or_crop(y, [(0, 0), (0, 0), *((-a, -b) for a, b in crops)]), bias)


@operator("Col2Im", forwards_to=make_window)
def col2im(x: Tensor, image: Sizes, block: Ints, **attributes: Any) -> Tensor:
    """Adds each element to the pixel from which a sliding window would have read it."""
    window = make_window((1, 1, *image), kernel_shape=block, **attributes)
    rank, area = len(image), math.prod(image)
    pixels = window.patches(lm.arange(area).reshape(1, 1, *image), fill=-1)[0, 0]
    pixels = pixels.transpose(*range(rank, 2 * rank), *range(rank)).reshape(-1)
    columns = x.reshape(x.shape[0], x.shape[1] // math.prod(block), pixels.size)
    # A spare last pixel, at index -1, collects what falls in the padding.
    total = lm.zeros((*columns.shape[:2], area + 1), x.dtype).at[:, :, pixels].add(columns)
    return total[:, :, :area].reshape(*columns.shape[:2], *image)


def _sample_linear(x: Tensor, coordinates: list[Tensor]) -> Tensor:
    """Interpolates `x` at `coordinates`, one `[batch, *points]` per axis, with zeros outside.

    They are in pixels. Scaling them to the [-1, 1] of `lm.grid_sample` would round them.
    """
    images = along_axis(lm.arange(x.shape[0]), 0, coordinates[0].ndim)
    x, total = lm.moveaxis(x, 1, -1), lm.zeros((), x.dtype)
    for corner in product((0, 1), repeat=len(coordinates)):
        weight, indices = lm.ones((), x.dtype), []
        for position, side, size in zip(coordinates, corner, x.shape[1:], strict=False):
            tap = lm.floor(position) + side
            inside = (tap >= 0) & (tap < size)
            weight = weight * lm.where(inside, 1 - lm.abs(position - tap), 0)
            indices.append(lm.where(inside, tap, 0).astype(lm.int64))
        total = total + x[(images, *indices)] * weight[..., None]
    return lm.moveaxis(total, -1, 1)


@operator("DeformConv", forwards_to=make_window)
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **attributes: Any,
) -> Tensor:
    """Samples the input at each kernel tap plus its offset, and multiplies by the weight."""
    window = _window(x, w, **attributes)
    (batch, channels, *space), out_shape = x.shape, offsets.shape[2:]
    rank, taps = len(space), list(product(*map(range, window.size)))
    offsets = offsets.reshape(batch * offset_group, len(taps), rank, *out_shape)
    coordinates = []
    for axis in range(rank):
        starts = lm.arange(out_shape[axis]) * window.stride[axis] - window.padding[axis][0]
        tap_offsets = lm.asarray([tap[axis] * window.dilation[axis] for tap in taps])
        undeformed = along_axis(starts, axis, rank) + along_axis(tap_offsets, 0, rank + 1)
        coordinates.append(undeformed.astype(x.dtype) + offsets[:, :, axis])
    planes = x.reshape(batch * offset_group, channels // offset_group, *space)
    samples = _sample_linear(planes, coordinates)
    if mask is not None:
        samples = samples * mask.reshape(batch * offset_group, 1, len(taps), *out_shape)
    columns = samples.reshape(batch, group, channels // group * len(taps), math.prod(out_shape))
    y = w.reshape(group, w.shape[0] // group, -1) @ columns
    return _add_bias(y.reshape(batch, w.shape[0], *out_shape), bias)
