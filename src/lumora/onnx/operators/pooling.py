"""Pooling operators, MaxRoiPool and MaxUnpool."""

import math
from functools import partial
from typing import Any, Literal

import lumora as lm
from lumora import Tensor
from lumora.onnx.dtypes import UnsupportedError
from lumora.onnx.operators.windows import make_window
from lumora.onnx.table import operator, require
from lumora.onnx.values import Ints, Size, Sizes


@operator("MaxPool", forwards_to=make_window)
def max_pool(
    x: Tensor, *, storage_order: Literal[0, 1], outputs: int, **attributes: Any
) -> tuple[Tensor, ...]:
    settings = make_window(x.shape, **attributes)._asdict()
    if outputs == 1:
        return (lm.max_pool(x, **settings),)
    indices, space = lm.max_pool_indices(x, **settings), x.shape[2:]
    if storage_order:  # Column-major: the first spatial axis runs fastest.
        indices = lm.arange(math.prod(space)).reshape(space[::-1]).T.reshape(-1)[indices]
    # Lumora's indices count within one channel of one image, and ONNX's through all of `x`.
    planes = lm.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(space))
    return lm.max_pool(x, **settings), planes * math.prod(space) + indices


@operator("AveragePool", forwards_to=make_window)
def average_pool(x: Tensor, *, count_include_pad: int, **attributes: Any) -> Tensor:
    window = make_window(x.shape, **attributes)
    if window.ceil_mode and count_include_pad and max(window.dilation) > 1:
        # ONNX's reference counts what overhangs the padding, and ONNX Runtime does not.
        problem = "dilations are not supported with ceil_mode and count_include_pad"
        raise UnsupportedError(f"{problem}: pad the input first, and turn one of those off")
    return lm.avg_pool(x, **window._asdict(), count_include_pad=bool(count_include_pad))


@operator("LpPool", forwards_to=make_window)
def lp_pool(x: Tensor, *, p: int, **attributes: Any) -> Tensor:
    window = make_window(x.shape, **attributes)
    output_shape = lm.max_pool(x, **window._asdict()).shape
    # With `ceil_mode` the last window may overhang the padding, so pad more and drop the excess.
    pairs = zip(window.padding, window.stride, strict=True)
    window = window._replace(padding=[(before, after + step) for (before, after), step in pairs])
    patches = window.patches(lm.abs(x) ** p)[tuple(map(slice, output_shape))]
    return lm.sum(patches, axis=tuple(range(x.ndim, patches.ndim))) ** (1 / p)


def _global_pool(function: Any, x: Tensor) -> Tensor:
    return function(x, axis=tuple(range(2, x.ndim)), keepdims=True)


operator("GlobalAveragePool")(partial(_global_pool, lm.mean))
operator("GlobalMaxPool")(partial(_global_pool, lm.max))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return _global_pool(lm.sum, lm.abs(x) ** p) ** (1 / p)


def _bin_members(first: Tensor, last: Tensor, bins: int, size: Size) -> Tensor:
    """`[regions, bins, size]`: whether each pixel is in each bin. Neighbouring bins may overlap."""
    width = lm.maximum(last - first + 1, 1)[:, None, None] / bins
    index = lm.arange(bins).astype(width.dtype)[:, None]
    offsets = lm.arange(size).astype(width.dtype) - first[:, None, None]
    return (offsets >= lm.floor(index * width)) & (offsets < lm.ceil((index + 1) * width))


@operator("MaxRoiPool")
def max_roi_pool(x: Tensor, regions: Tensor, *, pooled_shape: Ints, spatial_scale: float) -> Tensor:
    """A region is its image's index and two corners. A bin with no pixel gives zero."""
    fits = x.ndim == 4 and regions.shape[1:] == (5,) and len(pooled_shape) == 2
    require(fits, f"cannot pool regions {regions.shape} of {x.shape} to {pooled_shape}")
    scaled = regions[:, 1:] * spatial_scale
    corners = lm.sign(scaled) * lm.floor(lm.abs(scaled) + 0.5)  # Halves round away from zero.
    rows = _bin_members(corners[:, 1], corners[:, 3], pooled_shape[0], x.shape[2])
    columns = _bin_members(corners[:, 0], corners[:, 2], pooled_shape[1], x.shape[3])
    y = x[regions[:, 0].astype(lm.int64)]
    for members in (columns, rows):
        y = lm.max(lm.where(members[:, None, None], y[..., None, :], -lm.inf), axis=-1).mT
    has_pixels = lm.any(rows, axis=-1)[:, :, None] & lm.any(columns, axis=-1)[:, None]
    return lm.where(has_pixels[:, None], y, 0)


@operator("MaxUnpool", forwards_to=make_window)
def max_unpool(x: Tensor, indices: Tensor, shape: Sizes | None = None, **attributes: Any) -> Tensor:
    window = make_window(x.shape, **attributes)
    axes = zip(x.shape[2:], window.stride, window.size, window.padding, strict=True)
    space = [(length - 1) * stride + size - sum(pads) for length, stride, size, pads in axes]
    shape = shape or [*x.shape[:2], *space]
    flat = lm.zeros(math.prod(shape), x.dtype).at[indices.reshape(indices.size)]
    return flat.set(x.reshape(x.size)).reshape(shape)
