"""Interpolation: a gather of each output's few samples, and a weighted sum.

`resample` and `resize` work one axis at a time. `grid_sample` reads at arbitrary points.
"""

import math
import numbers
from typing import Any

from lumora import ops
from lumora.errors import DTypeError
from lumora.graph import dtypes, primitives, require
from lumora.graph.dtypes import DType, float32, float64, int32, uint8
from lumora.graph.index import Index, divide, high, low
from lumora.graph.interpreter import constant_value
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axis, as_sizes
from lumora.ops.lifting import floating
from lumora.ops.network.windows import check_choice, per_axis, spatial
from lumora.ops.promotion import Operand, as_type, cast, compute_type, float_type, tensor
from lumora.ops.views import on_axis

_NEAREST = ("nearest", "nearest-exact")
# Fixed-point weights have this many fractional bits, which leaves an int32 room for sums of bytes.
_FRACTION_BITS = 22
_ANTIALIAS_CUBIC = -0.5  # PyTorch's antialiased cubic follows Pillow, not its own plain cubic.

# How far from a position each filter reaches, in samples.
_RADII = {"linear": 1, "cubic": 2}
_CUBIC_COEFFICIENT = -0.75


def resample(
    x: Operand,
    positions: Operand,
    /,
    *,
    axis: int = -1,
    mode: str = "linear",
    stretch: float = 1.0,
    cubic_coefficient: float = _CUBIC_COEFFICIENT,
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
    check_choice("resample", "mode", mode, ("nearest", *_RADII))
    check(positions.ndim == 1, f"resample: needs a vector of positions, not {positions.shape}")
    fits = isinstance(stretch, numbers.Real) and 1 <= stretch < math.inf
    check(fits, f"resample: stretch must be a fixed number from 1 up, not {stretch}", DTypeError)
    require(size - 1, f"resample: axis {axis} of {x.shape} is empty")
    positions = cast(positions, compute_type(float_type(positions.dtype)))
    if mode == "nearest":
        result = _pick(x, ops.floor(positions + 0.5), axis)
    else:
        reach = math.ceil(_RADII[mode] * stretch)
        settings = float(stretch), reach, cubic_coefficient, exclude_outside
        taps, weights = _taps_and_weights(size, positions, mode, *settings)
        result = _filter(x, axis, taps, weights, is_widened=reach > _RADII[mode])
        result = cast(result, float_type(x.dtype))
    if fill is None:
        return result
    inside = on_axis(_folded(_is_inside(positions, size)), axis, x.ndim)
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
    check_choice("resize", "mode", mode, (*_NEAREST, *_RADII))
    check(0 < len(sizes) <= x.ndim, f"resize: cannot give {x.shape} the last sizes {sizes}")
    plain = mode in _RADII or not (align_corners or antialias)
    check(plain, f"resize: align_corners and antialias do not apply to the mode {mode!r}")
    factors = per_axis("resize", "scale", scale, len(sizes))
    fits = not fixed_point or (antialias and x.dtype == uint8)
    check(fits, "resize: fixed_point needs a uint8 input and antialias=True", DTypeError)
    dtype = float_type(x.dtype) if mode in _RADII and not fixed_point else x.dtype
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
        if mode in _RADII:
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
    stretch, reach = ops.maximum(spacing, 1), math.ceil(_RADII[mode] * max(widest, 1))
    taps, weights = _taps_and_weights(old, positions, mode, stretch, reach, _ANTIALIAS_CUBIC, True)
    if x.dtype == uint8:
        return _filter_bytes(x, axis % x.ndim, taps, weights)
    return _filter(x, axis % x.ndim, taps, weights, is_widened=reach > _RADII[mode])


def _pick(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return ops.take(x, _folded(_clamped_index(positions, x.shape[axis])), axis=axis)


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
    taps = _taps_around(positions, reach)
    weights = _filter_weights(mode, (taps - positions[:, None]) / stretch, coefficient)
    if exclude_outside:
        weights = ops.where(_is_inside(taps, size), weights, 0)
    if exclude_outside or reach > _RADII[mode]:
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


@floating
def grid_sample(
    x: Tensor,
    grid: Operand,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`x` at the points `grid[batch, *outputs]`: coordinates from -1 to 1, last axis first."""
    name = "grid_sample"
    x, grid = spatial(name, x), as_type(name, grid, x.dtype)
    check_choice(name, "mode", mode, ("nearest", *_RADII))
    check_choice(name, "padding", padding, ("zeros", "border", "reflection"))
    batch, _, *space = x.shape
    fits = grid.ndim > 1 and (grid.shape[0], grid.shape[-1]) == (batch, len(space))
    check(fits, f"{name}: {x.shape} needs a grid [{batch}, ..., {len(space)}], not {grid.shape}")

    # Each spatial axis has its own axis of taps, after those of the points.
    points = grid.ndim - 1
    rank = points + len(space)
    indices, inside = [on_axis(ops.arange(batch), 0, rank)], ops.asarray(True)
    weights = ops.ones((), x.dtype)
    for axis, size in enumerate(space):
        require(size - 1, f"{name}: the space of {x.shape} is empty")
        unit = (grid[..., -1 - axis] + 1) / 2
        positions = unit * (size - 1) if align_corners else unit * size - 0.5
        positions = positions.reshape(*positions.shape, *[1] * axis)
        if mode != "cubic":
            positions = _apply_padding(positions, size, padding, align_corners)
        if mode == "nearest":
            taps = ops.round(positions)[..., None]
        else:
            taps = _taps_around(positions, _RADII[mode])
            weights = weights * on_axis(_filter_weights(mode, taps - positions[..., None]), 0, rank)
        if mode == "cubic":
            taps = _apply_padding(taps, size, padding, align_corners)
        indices.append(on_axis(_clamped_index(taps, size), 0, rank))
        inside = inside & on_axis(_is_inside(taps, size), 0, rank)

    samples = ops.where(inside[..., None], ops.moveaxis(x, 1, -1)[tuple(indices)], 0)
    total = ops.sum(samples * weights[..., None], axis=tuple(range(points, rank)))
    return ops.moveaxis(total, -1, 1)


def _apply_padding(positions: Tensor, size: Index, padding: str, align_corners: bool) -> Tensor:
    """`positions` clamped or reflected into the axis, as `padding` asks."""
    if padding == "zeros":
        return positions
    if padding == "reflection":
        # The mirrors are the centres of the end samples, or else their outer edges.
        first, span = (0, size - 1) if align_corners else (-0.5, size)
        length = ops.maximum(ops.asarray(span, dtype=positions.dtype), 1)
        folded = ops.abs(positions - first) % (2 * length)
        positions = ops.where(folded > length, 2 * length - folded, folded) + first
    return ops.clip(positions, 0, size - 1)


def _taps_around(positions: Tensor, reach: int) -> Tensor:
    """The whole numbers within `reach` of each position, along a new last axis."""
    return ops.floor(positions)[..., None] + ops.arange(1 - reach, 1 + reach, dtype=positions.dtype)


def _filter_weights(mode: str, offsets: Tensor, coefficient: float = _CUBIC_COEFFICIENT) -> Tensor:
    """A triangle, or Keys's cubic, whose slope at a distance of one is `coefficient`."""
    distance = ops.abs(offsets)
    if mode == "linear":
        return ops.relu(1 - distance)
    near = (distance - 1) * (((coefficient + 2) * distance - 1) * distance - 1)
    far = coefficient * (distance - 1) * ops.square(ops.relu(2 - distance))
    return ops.where(distance < 1, near, far)


def _is_inside(positions: Tensor, size: Index) -> Tensor:
    return (positions >= 0) & (positions <= size - 1)


def _clamped_index(taps: Tensor, size: Index) -> Tensor:
    """The nearest index within `size`. A NaN reads the first sample."""
    return cast(ops.where(taps > 0, ops.where(taps < size, taps, size - 1), 0), dtypes.int64)
