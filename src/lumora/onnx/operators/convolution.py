"""Convolutions, of floats and of 8-bit codes."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.onnx.operators import integer
from lumora.onnx.operators.products import is_quantized
from lumora.onnx.operators.quantized import requantized
from lumora.onnx.operators.shapes import resized
from lumora.onnx.operators.windows import AutoPad, Window, describe, halves
from lumora.onnx.table import along, operator, require
from lumora.onnx.values import Ints, Sizes, Value, widened


def _window(
    x: Value,
    w: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Window:
    size = list(w.shape[2:])
    require(kernel_shape in (None, size), f"kernel_shape {kernel_shape} is not the weight's {size}")
    return describe(x.shape, size, strides, dilations, pads, auto_pad)


def _convolution(name: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Enter a translator that passes its other attributes on to `_window`."""
    return operator(name, passes_on=_window)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + along(bias, 1, y.ndim)


@_convolution("Conv")
def conv(x: Value, w: Value, bias: Tensor | None = None, *, group: int, **sliding: Any) -> Tensor:
    window, rank = _window(x, w, **sliding), len(x.shape)
    if is_quantized(x) and x.scale.size == 1 and is_quantized(w, *range(1, rank)):
        total = integer.conv(x.codes, x.zero, w.codes, w.zero, window, group)
        return _biased(total.astype(lm.float32) * along(x.scale * w.scale, 1, rank), bias)
    settings: Any = {
        "stride": window.stride,
        "padding": window.padding,
        "dilation": window.dilation,
    }
    return lm.conv(widened(x), widened(w), bias, groups=group, **settings)


@_convolution("ConvInteger")
def integer_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int,
    **sliding: Any,
) -> Tensor:
    x_zero = lm.zeros((), x.dtype) if x_zero is None else x_zero
    w_zero = lm.zeros((), w.dtype) if w_zero is None else w_zero
    return integer.conv(x, x_zero, w, w_zero, _window(x, w, **sliding), group)


@_convolution("QLinearConv")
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
    **sliding: Any,
) -> Tensor:
    total = _biased(integer_conv(x, w, x_zero, w_zero, group=group, **sliding), bias)
    return requantized(total, along(x_scale * w_scale / y_scale, 1, x.ndim), y_zero.reshape(()))


@_convolution("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: AutoPad,
    output_padding: Ints | None = None,
    output_shape: Sizes | None = None,
    **sliding: Any,
) -> Tensor:
    window = _window(x, w, **sliding)
    settings: Any = {"stride": window.stride, "dilation": window.dilation, "groups": group}
    y = lm.conv_transpose(x, w, output_padding=output_padding or 0, **settings)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [n * step for n, step in zip(x.shape[2:], window.stride, strict=True)]
    cuts = window.padding
    if output_shape:
        excess = [a - b for a, b in zip(y.shape[2:], output_shape[2 - x.ndim :], strict=True)]
        # What is wanted beyond the full result is added at the end.
        cuts = [(0, n) if isinstance(n, int) and n < 0 else halves(n, auto_pad) for n in excess]
    return _biased(resized(y, [(0, 0), (0, 0), *((-a, -b) for a, b in cuts)]), bias)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image: Sizes,
    block: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    """Each element is added to the place from which a window would have taken it."""
    window, rank = describe((1, 1, *image), block, strides, dilations, pads), len(image)
    area = math.prod(image)
    places = window.patches(lm.arange(area).reshape(1, 1, *image), -1)[0, 0]
    places = places.transpose(*range(rank, 2 * rank), *range(rank)).reshape(-1)
    columns = x.reshape(x.shape[0], x.shape[1] // math.prod(block), places.size)
    # The spare last element takes what falls in the padding.
    total = lm.zeros((*columns.shape[:2], area + 1), x.dtype).at[:, :, places].add(columns)
    return total[:, :, :area].reshape(*columns.shape[:2], *image)


def _interpolated(x: Tensor, coordinates: list[Tensor]) -> Tensor:
    """Linear samples at coordinates `[batch, *points]` in pixels, with zeros outside."""
    images = along(lm.arange(x.shape[0]), 0, coordinates[0].ndim)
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


@_convolution("DeformConv")
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **sliding: Any,
) -> Tensor:
    window = _window(x, w, **sliding)
    (batch, channels, *space), places = x.shape, offsets.shape[2:]
    rank, taps = len(space), list(product(*map(range, window.size)))
    offsets = offsets.reshape(batch * offset_group, len(taps), rank, *places)
    coordinates = []
    for axis in range(rank):
        starts = lm.arange(places[axis]) * window.stride[axis] - window.padding[axis][0]
        within = lm.asarray([tap[axis] * window.dilation[axis] for tap in taps])
        regular = along(starts, axis, rank) + along(within, 0, rank + 1)
        coordinates.append(regular.astype(x.dtype) + offsets[:, :, axis])
    planes = x.reshape(batch * offset_group, channels // offset_group, *space)
    samples = _interpolated(planes, coordinates)
    if mask is not None:
        samples = samples * mask.reshape(batch * offset_group, 1, len(taps), *places)
    columns = samples.reshape(batch, group, channels // group * len(taps), math.prod(places))
    y = w.reshape(group, w.shape[0] // group, -1) @ columns
    return _biased(y.reshape(batch, w.shape[0], *places), bias)
