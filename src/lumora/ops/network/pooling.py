"""Pooling: the maximum or the mean of each window of `[batch, channels, *space]`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lumora import ops
from lumora.graph import dtypes, require
from lumora.graph.index import Index, Shape, count, divide, high
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_size, replace_axis
from lumora.ops.network import windows
from lumora.ops.network.windows import Padding, Setting, WindowSpec, spatial, window_specs
from lumora.ops.promotion import KINDS, Operand, cast, compute_type
from lumora.ops.views import on_axis


def max_pool(
    x: Operand,
    size: Setting,
    *,
    stride: Setting | None = None,
    padding: Padding = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`stride` is `size` unless given. `ceil_mode` keeps a last window that overhangs the end."""
    x = spatial("max_pool", x)
    specs = _pool_specs("max_pool", x, size, stride, padding, dilation)
    return ops.max(_windows("max_pool", specs, ceil_mode, x, _lowest(x)), axis=_window_axes(x))


def max_pool_indices(
    x: Operand,
    size: Setting,
    *,
    stride: Setting | None = None,
    padding: Padding = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The position in the flattened space of each window's first maximum, or of its last NaN."""
    name = "max_pool_indices"
    x = spatial(name, x)
    specs = _pool_specs(name, x, size, stride, padding, dilation)
    return _argmax_of_windows(x, partial(_windows, name, specs, ceil_mode))


def avg_pool(
    x: Operand,
    size: Setting,
    *,
    stride: Setting | None = None,
    padding: Padding = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """What overhangs the padding is never counted. Means of integers are rounded toward zero."""
    x = spatial("avg_pool", x)
    specs = _pool_specs("avg_pool", x, size, stride, padding, dilation)
    patches = _windows("avg_pool", specs, ceil_mode, x, 0)
    divisor: Any = 1
    for axis, spec in enumerate(specs, 2):
        if not ceil_mode and (count_include_pad or (spec.before, spec.after) == (0, 0)):
            divisor = divisor * spec.size
            continue
        starts = ops.arange(patches.shape[axis]) * spec.stride - spec.before
        before, after = (spec.before, spec.after) if count_include_pad else (0, 0)
        inside = _taps_below(x.shape[axis] + after, starts, spec)
        divisor = divisor * on_axis(inside - _taps_below(-before, starts, spec), axis, x.ndim)
    return _average(patches, _window_axes(x), divisor)


def adaptive_max_pool(x: Operand, size: Any) -> Tensor:
    """Pool to the spatial shape `size`, in which `None` keeps an axis as it is."""
    x = spatial("adaptive_max_pool", x)
    sizes = _adaptive_sizes("adaptive_max_pool", x, size)
    return ops.max(_adaptive_windows(sizes, x, _lowest(x)), axis=_window_axes(x))


def adaptive_max_pool_indices(x: Operand, size: Any) -> Tensor:
    """As `max_pool_indices`, for the windows of `adaptive_max_pool`."""
    name = "adaptive_max_pool_indices"
    x = spatial(name, x)
    return _argmax_of_windows(x, partial(_adaptive_windows, _adaptive_sizes(name, x, size)))


def adaptive_avg_pool(x: Operand, size: Any) -> Tensor:
    """Pool to the spatial shape `size`, in which `None` keeps an axis as it is."""
    x = spatial("adaptive_avg_pool", x)
    sizes = _adaptive_sizes("adaptive_avg_pool", x, size)
    divisor: Any = 1
    for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True), 2):
        width, remainder = divide(old, new)
        if remainder == 0:
            divisor = divisor * width
        else:
            starts, ends = _bins(old, new)
            divisor = divisor * on_axis(ends - starts, axis, x.ndim)
    return _average(_adaptive_windows(sizes, x, 0), _window_axes(x), divisor)


def _pool_specs(
    name: str, x: Tensor, size: Setting, stride: Setting | None, padding: Padding, dilation: Setting
) -> list[WindowSpec]:
    stride = size if stride is None else stride
    return window_specs(name, x.shape[2:], size, stride, padding, dilation)


def _windows(name: str, specs: list[WindowSpec], ceil_mode: bool, x: Tensor, fill: Any) -> Tensor:
    return windows.unfold(
        name, x, [_with_ceil_mode(spec) for spec in specs] if ceil_mode else specs, fill
    )


def _with_ceil_mode(spec: WindowSpec) -> WindowSpec:
    """For `ceil_mode`: room for one more window, as long as that starts before the padding does."""
    room = min(spec.stride - 1, spec.span - 1 - high(spec.after))
    return replace(spec, after=spec.after + max(room, 0))


def _window_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2 - x.ndim, 0))


def _lowest(x: Tensor) -> float:
    if KINDS[x.dtype] == "f":
        return -math.inf
    return False if x.dtype == dtypes.bool_ else dtypes.identity("max", x.dtype)


def _taps_below(limit: Index, starts: Tensor, spec: WindowSpec) -> Tensor:
    """How many elements of each window are at positions below `limit`."""
    return ops.clip((limit - starts + (spec.dilation - 1)) // spec.dilation, 0, spec.size)


def _average(patches: Tensor, axes: tuple[int, ...], divisor: Operand) -> Tensor:
    if KINDS[patches.dtype] == "f":
        total = ops.sum(patches, axis=axes, dtype=compute_type(patches.dtype))
        return cast(total / ops.asarray(divisor, dtype=total.dtype), patches.dtype)
    total = ops.sum(patches, axis=axes)
    divisor = ops.asarray(divisor, dtype=total.dtype)
    return cast(ops.where(total < 0, total + (divisor - 1), total) // divisor, patches.dtype)


def _argmax_of_windows(x: Tensor, windows_of: Callable[[Tensor, Any], Tensor]) -> Tensor:
    """The flat position of each window's maximum. `windows_of(x, fill)` gives the windows."""
    space, axes = x.shape[2:], _window_axes(x)
    values = windows_of(x, _lowest(x))
    positions = windows_of(ops.arange(count(space)).reshape(1, 1, *space), -1)
    is_smaller = (values < ops.max(values, axis=axes, keepdims=True)) | (positions < 0)
    # One maximum finds both: NaNs rank above zero by position, and other hits below in reverse.
    ranks = ops.where(is_smaller, -1 - count(space), -1 - positions)
    best = ops.max(ops.where(ops.isnan(values), positions, ranks), axis=axes)
    return ops.where(best < 0, -1 - best, best)


def _adaptive_sizes(name: str, x: Tensor, size: Any) -> Shape:
    given = zip(windows.per_axis(name, "size", size, x.ndim - 2), x.shape[2:], strict=True)
    sizes = tuple(old if new is None else as_size(name, new) for new, old in given)
    for length in (*sizes, *x.shape[2:]):
        require(length - 1, f"{name}: cannot pool {x.shape[2:]} to {sizes}: an axis is empty")
    return sizes


def _bins(old: Index, new: Index) -> tuple[Tensor, Tensor]:
    """Where each of `new` adaptive windows starts and ends in an axis of size `old`."""
    edges = ops.arange(new) * old
    return edges // new, (edges + (old + new - 1)) // new


def _adaptive_windows(sizes: Shape, x: Tensor, fill: Any) -> Tensor:
    for axis, new in enumerate(sizes, 2):
        old = x.shape[axis]
        width, remainder = divide(old, new)
        if remainder == 0:
            x = x.reshape(replace_axis(x.shape, axis, new, width))
        else:
            starts, ends = _bins(old, new)
            positions = starts[:, None] + ops.arange(width + 2)
            inside = on_axis(positions < ends[:, None], axis, x.ndim + 1)
            x = ops.where(inside, ops.take(x, ops.minimum(positions, old - 1), axis=axis), fill)
        x = ops.moveaxis(x, axis + 1, -1)
    return x
