"""Pools, and their inverse."""

import math
from functools import partial
from typing import Any, Literal

import lumora as lm
from lumora import Tensor
from lumora.onnx.dtypes import UnsupportedError
from lumora.onnx.operators.windows import AutoPad, Window, describe
from lumora.onnx.table import along, operator
from lumora.onnx.values import Ints, Sizes


def _settings(window: Window, auto_pad: AutoPad, ceil_mode: int) -> dict[str, Any]:
    # Automatic padding gives the same number of windows with or without `ceil_mode`.
    return window._asdict() | {"ceil_mode": bool(ceil_mode) and auto_pad == "NOTSET"}


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad,
    ceil_mode: int,
    storage_order: Literal[0, 1],
    outputs: int,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> tuple[Tensor, ...]:
    window = describe(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    settings = _settings(window, auto_pad, ceil_mode)
    if outputs == 1:
        return (lm.max_pool(x, **settings),)
    indices, space = lm.max_pool_indices(x, **settings), x.shape[2:]
    if storage_order:  # The first spatial axis runs fastest.
        indices = lm.arange(math.prod(space)).reshape(space[::-1]).T.reshape(-1)[indices]
    planes = lm.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(space))
    return lm.max_pool(x, **settings), planes * math.prod(space) + indices


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad,
    ceil_mode: int,
    count_include_pad: int,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window = describe(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    settings = _settings(window, auto_pad, ceil_mode)
    if settings["ceil_mode"] and count_include_pad and max(window.dilation) > 1:
        # ONNX's reference counts what overhangs the padding, and ONNX Runtime does not.
        raise UnsupportedError("dilations are not supported with ceil_mode and count_include_pad")
    return lm.avg_pool(x, **settings, count_include_pad=bool(count_include_pad))


@operator("LpPool")
def norm_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad,
    p: int,
    ceil_mode: int = 0,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window = describe(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    counts = lm.max_pool(x, **_settings(window, auto_pad, ceil_mode)).shape[2:]
    # A last window may overhang the padding, so pad for as many as a pool has.
    roomy = zip(window.padding, window.stride, strict=True)
    window = window._replace(padding=[(before, after + step) for (before, after), step in roomy])
    patches = window.patches(lm.abs(x) ** p)[(slice(None), slice(None), *map(slice, counts))]
    return lm.sum(patches, axis=tuple(range(x.ndim, patches.ndim))) ** (1 / p)


def _global_pool(function: Any, x: Tensor) -> Tensor:
    return function(x, axis=tuple(range(2, x.ndim)), keepdims=True)


operator("GlobalAveragePool")(partial(_global_pool, lm.mean))
operator("GlobalMaxPool")(partial(_global_pool, lm.max))


@operator("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: int) -> Tensor:
    return _global_pool(lm.sum, lm.abs(x) ** p) ** (1 / p)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: Sizes | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window = describe(x.shape, kernel_shape, strides, None, pads)
    each = zip(x.shape[2:], window.stride, window.size, window.padding, strict=True)
    space = [(length - 1) * stride + size - sum(pair) for length, stride, size, pair in each]
    shape = shape or [*x.shape[:2], *space]
    flat = lm.zeros(math.prod(shape), x.dtype).at[along(indices, 0, 1)].set(along(x, 0, 1))
    return flat.reshape(shape)
