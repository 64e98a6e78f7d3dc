"""Interpolation, one axis at a time: a gather of each output's few samples, and a weighted sum."""

import math
import numbers
from typing import Any

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph import primitives
from lumora.graph.dtypes import DType, float32
from lumora.graph.index import Index, divide, high, low
from lumora.graph.interpreter import interpret
from lumora.graph.node import walk
from lumora.graph.primitives import check
from lumora.graph.recording import require
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axis, as_sizes
from lumora.ops.lifting import cast
from lumora.ops.network.filters import (
    CUBIC_COEFFICIENT,
    RADII,
    as_index,
    filter_weights,
    is_inside,
    taps_around,
)
from lumora.ops.network.windows import check_choice, each_axis, on_axis
from lumora.ops.promotion import Operand, as_type, carried, floated, tensor

_NEAREST = ("nearest", "nearest-exact")


def resample(
    x: Operand,
    positions: Operand,
    /,
    *,
    axis: int = -1,
    mode: str = "linear",
    stretch: float = 1.0,
    cubic_coefficient: float = CUBIC_COEFFICIENT,
    exclude_outside: bool = False,
    fill: Operand = None,
) -> Tensor:
    """`x` at a vector of fractional `positions` along `axis`, where sample `i` lies at `i`.

    "nearest" rounds halves up. The other modes' filter is widened by `stretch`, against aliasing.
    What it covers beyond the ends repeats them, or with `exclude_outside` is left out.
    Positions beyond the ends give `fill`, if there is one.
    """
    x, positions = tensor("resample", x), tensor("resample", positions)
    axis = as_axis("resample", axis, x.ndim)
    size = x.shape[axis]
    check_choice("resample", "mode", mode, ("nearest", *RADII))
    check(positions.ndim == 1, f"resample: needs a vector of positions, not {positions.shape}")
    fits = isinstance(stretch, numbers.Real) and 1 <= stretch < math.inf
    check(fits, f"resample: stretch must be a fixed number from 1 up, not {stretch}", DTypeError)
    require(size - 1, f"resample: axis {axis} of {x.shape} is empty")
    positions = cast(positions, carried(floated(positions.dtype)))
    if mode == "nearest":
        result = _pick(x, ops.floor(positions + 0.5), axis)
    else:
        reach = math.ceil(RADII[mode] * stretch)
        settings = float(stretch), reach, cubic_coefficient, exclude_outside
        result = cast(_filter(x, positions, axis, mode, *settings), floated(x.dtype))
    if fill is None:
        return result
    inside = on_axis(_table(is_inside(positions, size)), axis, x.ndim)
    return ops.where(inside, result, as_type("resample", fill, result.dtype))


def resize(
    x: Operand,
    size: Any,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    scale: Any = None,
) -> Tensor:
    """`x` with its last axes interpolated to `size`, as by PyTorch's `interpolate`.

    `scale` is the factor that places the samples, where it is not the ratio of the sizes.
    """
    x, sizes = tensor("resize", x), as_sizes("resize", size)
    check_choice("resize", "mode", mode, (*_NEAREST, *RADII))
    check(0 < len(sizes) <= x.ndim, f"resize: cannot give {x.shape} the last sizes {sizes}")
    plain = mode in RADII or not (align_corners or antialias)
    check(plain, f"resize: align_corners and antialias do not apply to the mode {mode!r}")
    factors = each_axis("resize", "scale", scale, len(sizes))
    dtype = floated(x.dtype) if mode in RADII else x.dtype
    # The last axis goes first: it is the one that cannot be read a vector at a time.
    for axis in range(-1, -1 - len(sizes), -1):
        old, new, factor = x.shape[axis], sizes[axis], factors[axis]
        for length in (old, new):
            require(length - 1, f"resize: cannot go from a size of {old} to {new}")
        fits = factor is None or (isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf)
        check(fits, f"resize: scale must be a fixed positive number, not {factor}", DTypeError)
        if old == new and (factor in (None, 1) or mode == "linear"):
            continue
        copies, left = divide(new, old)
        if mode in RADII:
            x = _interpolate(x, axis, new, factor, mode, align_corners, antialias)
        elif old == 1 or (left == 0 and factor in (None, copies)):
            x = ops.repeat(x, copies, axis=axis)
        else:
            centres = ops.arange(new, dtype=float32) + (0.5 if mode == "nearest-exact" else 0)
            x = _pick(x, centres * _spacing(old, new, factor, float32), axis)
    return cast(x, dtype)


def _spacing(old: Index, new: Index, factor: float | None, dtype: DType) -> Tensor:
    """The distance between outputs. It is rounded as in PyTorch, so ties fall the same way."""
    if factor is not None:
        return ops.asarray(1 / float(factor), dtype=dtype)
    return ops.asarray(old, dtype=dtype) / ops.maximum(ops.asarray(new, dtype=dtype), 1)


def _interpolate(
    x: Tensor, axis: int, new: Index, factor: Any, mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    x = cast(x, carried(floated(x.dtype)))
    old, counts = x.shape[axis], ops.arange(new, dtype=x.dtype)
    if align_corners:
        spacing = ops.where(ops.asarray(new) > 1, _spacing(old - 1, new - 1, None, x.dtype), 0)
        widest = (high(old) - 1) / max(low(new) - 1, 1)
    else:
        spacing = _spacing(old, new, factor, x.dtype)
        widest = high(old) / max(low(new), 1) if factor is None else 1 / factor
    # PyTorch's antialiased filters keep the half-sample offset even between aligned corners.
    positions = (
        counts * spacing if align_corners and not antialias else (counts + 0.5) * spacing - 0.5
    )
    if not antialias:
        return resample(x, positions, axis=axis, mode=mode)
    stretch, reach = ops.maximum(spacing, 1), math.ceil(RADII[mode] * max(widest, 1))
    return _filter(x, positions, axis % x.ndim, mode, stretch, reach, -0.5, True)


def _pick(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return ops.take(x, _table(as_index(positions, x.shape[axis])), axis=axis)


def _filter(
    x: Tensor,
    positions: Tensor,
    axis: int,
    mode: str,
    stretch: Operand,
    reach: int,
    coefficient: float,
    exclude_outside: bool,
) -> Tensor:
    taps = taps_around(positions, reach)
    weights = filter_weights(mode, (taps - positions[:, None]) / stretch, coefficient)
    if exclude_outside:
        weights = ops.where(is_inside(taps, x.shape[axis]), weights, 0)
    if exclude_outside or reach > RADII[mode]:
        total = ops.sum(weights, axis=1, keepdims=True)
        weights = weights / ops.where(total == 0, 1, total)
    samples = cast(_pick(x, taps.T, axis), carried(floated(x.dtype)))
    weights = on_axis(_table(cast(weights.T, samples.dtype)), axis, samples.ndim)
    if reach > RADII[mode]:
        # Outputs differ in how many samples they cover, and an infinity beyond must not count.
        samples = ops.where(weights == 0, 0, samples)
    return ops.sum(samples * weights, axis=axis)


def _table(x: Tensor) -> Tensor:
    """`x`, worked out now if only fixed sizes decide it, and not again for each row it serves."""
    if any(node.op in ("input", "state") for node in walk([x.node])):
        return x
    try:
        return Tensor(primitives.weight(interpret([x.node], {}, {})[0].copy()))
    except KeyError:  # It depends on a dynamic size.
        return x
