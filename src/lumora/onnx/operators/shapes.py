"""Operators that read shapes, or rearrange elements in a way that does not depend on data."""

import math
from itertools import accumulate, pairwise, zip_longest
from typing import Literal

import lumora as lm
from lumora import Tensor
from lumora.graph import are_equal, high, least, low
from lumora.graph import require as require_at_call
from lumora.onnx import values
from lumora.onnx.table import index_axis, normalise_axis, operator, require
from lumora.onnx.values import DequantizedTensor, Ints, Size, Sizes, Value


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return values.from_sizes(x.shape[start:end])


@operator("Size")
def size_of(x: Value) -> Value:
    return values.from_sizes(math.prod(x.shape))


@operator("Reshape", any_dtype=True)
def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    if allowzero:
        return lm.reshape(x, shape)
    require(0 not in shape[x.ndim :], f"{shape} copies a size that {x.shape} does not have")
    return lm.reshape(x, [x.shape[i] if size == 0 else size for i, size in enumerate(shape)])


@operator("Flatten", any_dtype=True)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.ndim, f"there is no axis {axis} in {x.ndim} dimensions")
    return lm.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", any_dtype=True)
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None:
        is_rank_fixed = all(low(size) > 1 or high(size) <= 1 for size in x.shape)
        require(is_rank_fixed, f"a size in {x.shape} may or may not be 1: name the axes to squeeze")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return lm.squeeze(x, axes)


@operator("Unsqueeze", any_dtype=True)
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return lm.expand_dims(x, axes)


@operator("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    order = range(len(x.shape))[::-1] if perm is None else perm
    if isinstance(x, DequantizedTensor):
        data, zero, scale = (lm.permute_dims(y, order) for y in (x.data, x.zero, x.scale))
        return DequantizedTensor(data, x.dtype, zero, scale)
    return values.with_dtype(lm.permute_dims(values.raw_bits(x), order), x.dtype)


@operator("Expand", any_dtype=True)
def expand(x: Tensor, shape: Sizes) -> Tensor:
    """Broadcasts both ways: a 1 in `shape` keeps the size that `x` has."""
    pairs = zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)
    return lm.broadcast_to(x, [own if wanted == 1 else wanted for own, wanted in pairs][::-1])


@operator("Tile", any_dtype=True)
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    require(len(repeats) == x.ndim, f"the repeats {repeats} do not fit the shape {x.shape}")
    return lm.tile(x, repeats)


@operator("Concat", any_dtype=True)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return lm.concat(parts, axis=axis)


def split_into(x: Tensor, axis: int, lengths: Sizes) -> list[Tensor]:
    size = x.shape[normalise_axis(axis, x.ndim)]
    problem = f"cannot split a size of {size} into {lengths}"
    require(are_equal(sum(lengths), size, problem), problem)
    for length in lengths:
        require_at_call(length, problem)
    return [index_axis(x, axis, slice(*ends)) for ends in pairwise(accumulate(lengths, initial=0))]


@operator("Split", any_dtype=True)
def split(
    x: Tensor, split: Sizes | None = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if not split:
        size, count = x.shape[normalise_axis(axis, x.ndim)], num_outputs or outputs
        require(num_outputs or size % count == 0, f"cannot split {size} into {count} equal parts")
        part_length = (size + count - 1) // count
        ends = [*(least(part_length * i, size) for i in range(count)), size]
        split = [end - start for start, end in pairwise(ends)]
    require(len(split) == outputs, f"{len(split)} parts do not fit {outputs} outputs")
    return tuple(split_into(x, axis, split))


@operator("Slice", any_dtype=True)
def slice_(
    x: Tensor, starts: Value, ends: Value, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    starts, ends = values.known_items(starts), values.known_items(ends)
    given = starts, ends, axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(*given, strict=True):
        size = x.shape[normalise_axis(axis, x.ndim)]
        start = _read_bound(start, size, 0) if isinstance(start, Tensor) else start
        end = _read_bound(end, size, -1 if step < 0 else 0) if isinstance(end, Tensor) else end
        # Going backwards from before the first element, ONNX takes that one, and Python none.
        start = 0 if step < 0 and high(start + size) < 0 else start
        x = index_axis(x, axis, slice(start, end, step))
    return x


def _read_bound(bound: Tensor, size: Size, first: int) -> Size:
    """A slice's bound that depends on the data, clamped to lie from `first` to `size`."""
    bound = bound.astype(lm.int64)
    from_front = lm.clip(lm.where(bound < 0, bound + size, bound), first, size)
    position = values.read_size(from_front - first, high(size) - first) + first
    # Here -1 means before the first element, so it must not wrap around to the last.
    return position + least(position, 0) * size


def pad_or_crop(
    x: Tensor, widths: list[tuple[Size, Size]], mode: str = "constant", fill: Value = 0
) -> Tensor:
    """Pads each axis by its `(before, after)`. A negative width crops instead."""
    added = [tuple(width - least(width, 0) for width in pair) for pair in widths]
    if mode != "constant":  # Crop first, so that cropped elements are not reflected or repeated.
        return lm.pad(_crop(x, widths), added, mode=mode)
    return _crop(lm.pad(x, added, constant_values=fill), widths) if added else x


def _crop(x: Tensor, widths: list[tuple[Size, Size]]) -> Tensor:
    for axis, pair in enumerate(widths):
        before, after = (-least(width, 0) for width in pair)
        left = x.shape[axis] - before - after
        require_at_call(left, f"the pads {pair} crop more than the size of axis {axis}")
        x = index_axis(x, axis, slice(before, x.shape[axis] - after))
    return x


@operator("Pad", any_dtype=True)
def pad(
    x: Tensor,
    pads: Sizes,
    fill: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    axes = [normalise_axis(axis, x.ndim) for axis in (range(x.ndim) if axes is None else axes)]
    require(len(pads) == 2 * len(axes), f"the pads {pads} do not fit {len(axes)} axes")
    given = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    fill = lm.zeros((), x.dtype) if fill is None or fill.size == 0 else fill.reshape(())
    return pad_or_crop(x, [given.get(axis, (0, 0)) for axis in range(x.ndim)], mode, fill)


@operator("DepthToSpace", any_dtype=True)
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"]) -> Tensor:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        x = x.reshape(batch, *block, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * blocksize, width * blocksize)


@operator("SpaceToDepth", any_dtype=True)
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, height, width)
