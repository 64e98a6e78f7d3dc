"""Interpolation, one axis at a time: a gather of each output's few samples, and a weighted sum."""

import math
import numbers
from typing import Any

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph import primitives, require
from lumora.graph.dtypes import DType, float32, float64, int32, uint8
from lumora.graph.index import Index, divide, high, low
from lumora.graph.interpreter import constant_value
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axis, as_sizes
from lumora.ops.lifting import cast
from lumora.ops.network.filters import (
    CUBIC_COEFFICIENT,
    RADII,
    clamped_index,
    filter_weights,
    is_inside,
    taps_around,
)
from lumora.ops.network.windows import check_choice, per_axis
from lumora.ops.promotion import Operand, as_type, compute_type, float_type, tensor
from lumora.ops.views import on_axis

_NEAREST = ("nearest", "nearest-exact")
# Fixed-point weights have this many fractional bits, which leaves an int32 room for sums of bytes.
_FRACTION_BITS = 22
_ANTIALIAS_CUBIC = -0.5  # PyTorch's antialiased cubic follows Pillow, not its own plain cubic.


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
    positions = cast(positions, compute_type(float_type(positions.dtype)))
    if mode == "nearest":
        result = _pick(x, ops.floor(positions + 0.5), axis)
    else:
        reach = math.ceil(RADII[mode] * stretch)
        settings = float(stretch), reach, cubic_coefficient, exclude_outside
        taps, weights = _taps_and_weights(size, positions, mode, *settings)
        result = _filter(x, axis, taps, weights, is_widened=reach > RADII[mode])
        result = cast(result, float_type(x.dtype))
    if fill is None:
        return result
    inside = on_axis(_folded(is_inside(positions, size)), axis, x.ndim)
    return ops.where(inside, result, as_type("resample", fill, result.dtype))


def resize(
    x: Operand,
    size: Any,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    scale: Any = None,
    fixed_point: bool = False,
) -> Tensor:
    """`x` with its last axes interpolated to `size`, as by PyTorch's `interpolate`.

    `scale` is the factor that places the samples, where it is not the ratio of the sizes.
    With `fixed_point`, an antialiased uint8 image stays uint8, rounded and clipped as in PyTorch.
    """
    x, sizes = tensor("resize", x), as_sizes("resize", size)
    check_choice("resize", "mode", mode, (*_NEAREST, *RADII))
    check(0 < len(sizes) <= x.ndim, f"resize: cannot give {x.shape} the last sizes {sizes}")
    plain = mode in RADII or not (align_corners or antialias)
    check(plain, f"resize: align_corners and antialias do not apply to the mode {mode!r}")
    factors = per_axis("resize", "scale", scale, len(sizes))
    fits = not fixed_point or (antialias and x.dtype == uint8)
    check(fits, "resize: fixed_point needs a uint8 input and antialias=True", DTypeError)
    dtype = float_type(x.dtype) if mode in RADII and not fixed_point else x.dtype
    # The last axis goes first: it is the one that cannot be read a vector at a time.
    for axis in range(-1, -1 - len(sizes), -1):
        old, new, factor = x.shape[axis], sizes[axis], factors[axis]
        for length in (old, new):
            require(length - 1, f"resize: cannot go from a size of {old} to {new}")
        fits = factor is None or (isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf)
        check(fits, f"resize: scale must be a fixed positive number, not {factor}", DTypeError)
        if old == new and (factor in (None, 1) or mode == "linear" or fixed_point):
            continue
        copies, remainder = divide(new, old)
        if mode in RADII:
            x = x if fixed_point else cast(x, compute_type(float_type(x.dtype)))
            x = _interpolate(x, axis, new, factor, mode, align_corners, antialias)
        elif old == 1 or (remainder == 0 and factor in (None, copies)):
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
    """`x` is a float, or uint8 for fixed point, whose weights PyTorch works out in float64."""
    dtype = float64 if x.dtype == uint8 else x.dtype
    old, counts = x.shape[axis], ops.arange(new, dtype=dtype)
    if align_corners:
        spacing = ops.where(ops.asarray(new) > 1, _spacing(old - 1, new - 1, None, dtype), 0)
        widest = (high(old) - 1) / max(low(new) - 1, 1)
    else:
        spacing = _spacing(old, new, factor, dtype)
        widest = high(old) / max(low(new), 1) if factor is None else 1 / factor
    # PyTorch's antialiased filters keep the half-sample offset even between aligned corners.
    has_offset = antialias or not align_corners
    positions = (counts + 0.5) * spacing - 0.5 if has_offset else counts * spacing
    if not antialias:
        return resample(x, positions, axis=axis, mode=mode)
    stretch, reach = ops.maximum(spacing, 1), math.ceil(RADII[mode] * max(widest, 1))
    taps, weights = _taps_and_weights(old, positions, mode, stretch, reach, _ANTIALIAS_CUBIC, True)
    if x.dtype == uint8:
        return _filter_bytes(x, axis % x.ndim, taps, weights)
    return _filter(x, axis % x.ndim, taps, weights, is_widened=reach > RADII[mode])


def _pick(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return ops.take(x, _folded(clamped_index(positions, x.shape[axis])), axis=axis)


def _taps_and_weights(
    size: Index,
    positions: Tensor,
    mode: str,
    stretch: Operand,
    reach: int,
    coefficient: float,
    exclude_outside: bool,
) -> tuple[Tensor, Tensor]:
    """The samples that each output reads, and how much each counts, both as `[taps, outputs]`."""
    taps = taps_around(positions, reach)
    weights = filter_weights(mode, (taps - positions[:, None]) / stretch, coefficient)
    if exclude_outside:
        weights = ops.where(is_inside(taps, size), weights, 0)
    if exclude_outside or reach > RADII[mode]:
        total = ops.sum(weights, axis=1, keepdims=True)
        weights = weights / ops.where(total == 0, 1, total)
    return taps.T, weights.T


def _filter(x: Tensor, axis: int, taps: Tensor, weights: Tensor, is_widened: bool) -> Tensor:
    samples = cast(_pick(x, taps, axis), compute_type(float_type(x.dtype)))
    weights = on_axis(_folded(cast(weights, samples.dtype)), axis, samples.ndim)
    if is_widened:
        # Outputs differ in how many samples they cover, and an infinity beyond must not count.
        samples = ops.where(weights == 0, 0, samples)
    return ops.sum(samples * weights, axis=axis)


def _filter_bytes(x: Tensor, axis: int, taps: Tensor, weights: Tensor) -> Tensor:
    """PyTorch rounds the weights to as many fractional bits as let the largest fit an int16."""
    units = ops.asarray([2.0**bits for bits in range(_FRACTION_BITS + 1)], dtype=float64)
    unit = ops.max(ops.where(ops.max(weights) * units + 0.5 < 2**15, units, 1))
    steps = ops.trunc(weights * unit + ops.sign(weights) / 2)
    weights = cast(steps * (2**_FRACTION_BITS / unit), int32)
    samples = cast(_pick(x, taps, axis), int32)
    total = ops.sum(samples * on_axis(_folded(weights), axis, samples.ndim), axis=axis, dtype=int32)
    # A cubic overshoots at an edge, so the result is clipped, and that after each axis.
    return cast(ops.clip((total + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS, 0, 255), uint8)


def _folded(x: Tensor) -> Tensor:
    """`x` folded to a constant if it depends only on fixed sizes, so no kernel recomputes it."""
    value = constant_value(x.node)
    return x if value is None else Tensor(primitives.weight(value.copy()))
