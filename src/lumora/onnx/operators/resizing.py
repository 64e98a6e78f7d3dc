"""Resize, GridSample and RoiAlign, which interpolate between the pixels of an image."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.graph import depends_on_data
from lumora.onnx import values
from lumora.onnx.dtypes import Array, DType, is_float
from lumora.onnx.table import along_axis, normalise_axis, operator, require, to_float
from lumora.onnx.values import Ints, Size, Sizes, Value

CoordinateMode: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
RoiCoordinateMode: TypeAlias = Literal["half_pixel", "output_half_pixel"]
NearestMode: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: lm.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: lm.floor(x + 0.5),
    "floor": lm.floor,
    "ceil": lm.ceil,
}


def _source_positions(
    mode: CoordinateMode, size: Size, count: Size, factor: Any, crop: Array
) -> Tensor:
    """The input position of each of an axis's `count` outputs.

    Multiplying before dividing keeps positions that lie halfway between two pixels exact.
    """
    index = lm.arange(count).astype(lm.float64)
    old, new = (lm.asarray(n, dtype=lm.float64) for n in (size, count))

    def unscaled(x: Tensor) -> Tensor:
        return x * old / new if factor is None else x / factor

    centred = unscaled(index + 0.5) - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + (old - unscaled(new)) / 2
        case "pytorch_half_pixel":
            return lm.where(new > 1, centred, 0)
        case "align_corners":
            return index * (old - 1) / lm.maximum(new - 1, 1)
        case "asymmetric":
            return unscaled(index)
        case "tf_half_pixel_for_nn":
            return unscaled(index + 0.5)
    start, extent = crop[0] * (old - 1), (crop[1] - crop[0]) * (old - 1)
    return start + lm.where(new > 1, index * extent / (new - 1), extent / 2)


def _output_sizes(
    old: Sizes, scales: Array | None, sizes: Sizes | None, policy: str
) -> list[tuple[Size, float | None]]:
    """Each axis's new size and its scale. The scale is None if it is the ratio of the sizes."""
    factors = [] if scales is None else scales.ravel().tolist()
    require(bool(factors) != bool(sizes), "needs either scales or sizes")
    require(len(sizes or factors) == len(old), f"needs a scale or size for each of {len(old)} axes")
    if not sizes:
        require(all(0 < x < math.inf for x in factors), f"the scales {factors} are not positive")
        return [(_scaled(n, x), x) for n, x in zip(old, factors, strict=True)]
    if policy == "stretch":
        return [(size, None) for size in sizes]
    ratios = [new / size for new, size in zip(sizes, old, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(scale * size + 0.5), scale) for size in old]


def _scaled(size: Size, scale: float) -> Size:
    if scale.is_integer():
        return size * int(scale)
    # The product is rounded to float32, as the scale was: 10 * 0.7 is 7.
    if depends_on_data(size):
        return values.read_size((lm.astype(size, lm.float64) * scale).astype(lm.float32))
    return int(np.float32(size * scale))


@operator("Resize")
def resize(
    x: Tensor,
    roi: Value = None,
    scales: Array | None = None,
    sizes: Sizes | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    nearest_mode: NearestMode,
    coordinate_transformation_mode: CoordinateMode,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    """Resamples one axis at a time. Positions are computed once, while tracing, if they can be."""
    axes = [normalise_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    old_sizes = [x.shape[axis] for axis in axes]
    targets = _output_sizes(old_sizes, scales, sizes, keep_aspect_ratio_policy)
    coordinates = coordinate_transformation_mode
    is_crop = coordinates == "tf_crop_and_resize"
    crops = np.repeat([[0.0], [1.0]], len(axes), axis=1)
    if is_crop and roi is not None and 0 not in roi.shape:
        crops = values.as_array(roi).astype(np.float64).reshape(2, len(axes))
    dtype, outside = x.dtype, []  # Masks of the outputs that a crop takes from outside the image.
    for axis, (new, scale), crop in zip(axes, targets, crops.T, strict=True):
        old = x.shape[axis]
        is_same = old == new and scale in (None, 1) and coordinates != "tf_half_pixel_for_nn"
        if is_same and tuple(crop) == (0, 1):
            continue
        if mode == "nearest" and _is_plain_repeat(coordinates, nearest_mode, old, new, scale):
            x = lm.repeat(x, new // old, axis=axis)
            continue
        positions = values.precompute(_source_positions(coordinates, old, new, scale, crop))
        if is_crop:
            outside.append(along_axis((positions < 0) | (positions > old - 1), axis, x.ndim))
        if mode == "nearest":
            nearest = lm.clip(_ROUNDINGS[nearest_mode](positions).astype(lm.int64), 0, old - 1)
            x = lm.take(x, values.precompute(nearest), axis=axis)
        else:
            x = lm.resample(
                to_float(x),
                positions,
                axis=axis,
                mode=mode,
                stretch=max(1 / scale if scale else old / new, 1) if antialias else 1,
                cubic_coefficient=cubic_coeff_a,
                exclude_outside=bool(exclude_outside),
            )
    fill = lm.asarray(extrapolation_value)
    if not is_float(dtype):
        x = _saturating_cast(lm.round(x), dtype) if is_float(x.dtype) else x
        fill = _saturating_cast(lm.round(fill), dtype)
    for mask in outside:
        x = lm.where(mask, fill.astype(dtype), x)
    return x


def _saturating_cast(x: Tensor, dtype: DType) -> Tensor:
    """Casts floats to an integer type. Cubic interpolation overshoots, and must not wrap round."""
    if dtype == lm.bool:
        return x > 0
    info = np.iinfo(dtype)
    # A float may not represent the largest integer, so that is selected after the cast.
    is_over = x >= float(info.max)
    inside = lm.where(is_over, 0, lm.maximum(x, float(info.min))).astype(dtype)
    return lm.where(is_over, lm.asarray(info.max, dtype=dtype), inside)


def _is_plain_repeat(
    mode: CoordinateMode, nearest: NearestMode, old: Size, new: Size, scale: float | None
) -> bool:
    """Whether nearest-neighbour resizing just repeats each pixel. That needs no gather."""
    copies = new // old
    if not isinstance(copies, int) or copies * old != new or scale not in (None, copies):
        return False
    if mode == "asymmetric":
        return nearest == "floor"
    return mode in ("half_pixel", "pytorch_half_pixel") and nearest.startswith("round")


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: int,
) -> Tensor:
    settings: Any = {"mode": mode.removeprefix("bi"), "padding": padding_mode}
    result = lm.grid_sample(to_float(x), grid, align_corners=bool(align_corners), **settings)
    return result if is_float(x.dtype) else _saturating_cast(result, x.dtype)


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: RoiCoordinateMode = "output_half_pixel",
) -> Tensor:
    """Bilinear sampling and averaging are separable, so each axis is a product with a matrix.

    ONNX's maximum is over each sample's four weighted pixels, so it is separable too.
    """
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = regions * spatial_scale - (0.5 if is_centred else 0.0)
    axes = []
    for column, size, bins in ((1, x.shape[2], output_height), (0, x.shape[3], output_width)):
        start = corners[:, column, None, None]
        extent = corners[:, column + 2, None, None] - start
        extent = extent if is_centred else lm.maximum(extent, 1)
        axes.append(_bin_samples(start, extent / bins, bins, size, sampling_ratio))
    if mode == "avg":
        rows, columns = (_mean_weights(*axis)[:, None] for axis in axes)
        return rows @ x[images] @ columns.mT
    y = x[images]
    for positions, is_sample, _, size in reversed(axes):
        y = _largest_term(y, positions, is_sample, size).mT
    return y


def _bin_samples(
    start: Tensor, width: Tensor, bins: int, size: Size, ratio: int
) -> tuple[Tensor, Tensor, Tensor, Size]:
    """Positions `[regions, bins, samples]`, whether each is of a sample, their count and `size`."""
    begin = start + lm.arange(bins).astype(start.dtype)[:, None] * width
    if ratio > 0:
        count, samples = lm.full_like(width, ratio), lm.arange(ratio).astype(start.dtype)
    else:
        # The number of samples depends on the data. But they are over half a pixel apart, so at
        # most `2 * size + 6` from the `first` on can lie within a pixel of the image.
        count = lm.maximum(lm.ceil(width), 1)
        first = lm.maximum(lm.floor((-1 - begin) * count / lm.maximum(width, 1)) - 1, 0)
        samples = lm.minimum(first, count - 1) + lm.arange(2 * size + 6).astype(start.dtype)
    return begin + (samples + 0.5) * width / count, samples < count, count, size


def _pixel_weights(positions: Tensor, pixels: Tensor, size: Size) -> Tensor:
    """The weight of each of `pixels` in a sample. One far outside the image has none."""
    is_near = (positions >= -1) & (positions <= size)
    distances = lm.clip(positions, 0, size - 1)[..., None] - pixels
    return lm.where(is_near[..., None], lm.relu(1 - lm.abs(distances)), 0)


def _mean_weights(positions: Tensor, is_sample: Tensor, count: Tensor, size: Size) -> Tensor:
    """`[regions, bins, size]`: the weight of each pixel in the mean of each bin's samples."""
    weights = _pixel_weights(positions, lm.arange(size).astype(positions.dtype), size)
    return lm.sum(lm.where(is_sample[..., None], weights, 0), axis=2) / count


def _largest_term(x: Tensor, positions: Tensor, is_sample: Tensor, size: Size) -> Tensor:
    """Replaces the last axis by bins, each the largest weighted pixel next to its samples."""
    below = lm.floor(lm.clip(positions, 0, size - 1))
    pixels = below[..., None] + lm.arange(2).astype(positions.dtype)
    indices = lm.clip(pixels.astype(lm.int64), 0, size - 1)
    regions = along_axis(lm.arange(x.shape[0]), 0, indices.ndim)
    terms = x[regions, :, :, indices] * _pixel_weights(positions, pixels, size)[..., None, None]
    largest = lm.max(lm.where(is_sample[..., None, None, None], terms, -lm.inf), axis=(2, 3))
    return lm.moveaxis(largest, 1, -1)
