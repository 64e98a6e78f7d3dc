"""Operators that read shapes, or move elements in a fixed way."""

import math
from itertools import accumulate, pairwise
from typing import Literal

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.folding import bounds
from lumora.onnx.table import axis_of, operator, part, require
from lumora.onnx.values import Dequantized, Ints, Size, Sizes, Value


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return values.from_sizes(x.shape[start:end])


@operator("Size")
def size_of(x: Value) -> Value:
    return values.from_sizes(math.prod(x.shape))


@operator("Reshape", moves=True)
def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    if allowzero:
        return lm.reshape(x, shape)
    require(0 not in shape[x.ndim :], f"{shape} copies a size that {x.shape} does not have")
    return lm.reshape(x, [x.shape[i] if size == 0 else size for i, size in enumerate(shape)])


@operator("Flatten", moves=True)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.ndim, f"there is no axis {axis} in {x.ndim} dimensions")
    return lm.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", moves=True)
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None:
        ranges = [bounds(size) for size in x.shape]
        require(all(low > 1 or high <= 1 for low, high in ranges), f"{x.shape} may hold a 1")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return lm.squeeze(x, axes)


@operator("Unsqueeze", moves=True)
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return lm.expand_dims(x, axes)


@operator("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    order = range(len(x.shape))[::-1] if perm is None else perm
    if isinstance(x, Dequantized):
        parts = [lm.permute_dims(each, order) for each in (x.codes, x.zero, x.scale)]
        return Dequantized(parts[0], parts[1], parts[2], x.dtype)
    return values.typed(lm.permute_dims(values.bits(x), order), x.dtype)


@operator("Expand", moves=True)
def expand(x: Tensor, shape: Sizes) -> Tensor:
    extra = x.ndim - len(shape)
    pairs = zip([1] * -extra + [*x.shape], [1] * extra + shape, strict=True)
    return lm.broadcast_to(x, [own if wanted == 1 else wanted for own, wanted in pairs])


@operator("Tile", moves=True)
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = lm.expand_dims(x, range(0, 2 * x.ndim, 2))
    copies = lm.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return lm.reshape(copies, [count * size for count, size in pairs])


@operator("Concat", moves=True)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return lm.concat(parts, axis=axis)


def pieces(x: Tensor, axis: int, lengths: Sizes) -> list[Tensor]:
    size = x.shape[axis_of(axis, x.ndim)]
    fits = sum(lengths) == size and all(bounds(length)[0] >= 0 for length in lengths)
    require(fits, f"cannot split a size of {size} into {lengths}")
    return [part(x, axis, slice(*ends)) for ends in pairwise(accumulate(lengths, initial=0))]


@operator("Split", moves=True)
def split(
    x: Tensor, split: Sizes | None = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if not split:
        size, count = x.shape[axis_of(axis, x.ndim)], num_outputs or outputs
        require(num_outputs or size % count == 0, f"cannot split {size} into {count} equal parts")
        each = (size + count - 1) // count
        ends = [*(_least(each * i, size) for i in range(count)), size]
        split = [end - start for start, end in pairwise(ends)]
    require(len(split) == outputs, f"{len(split)} parts do not fit {outputs} outputs")
    return tuple(pieces(x, axis, split))


def _least(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    require(high <= 0 or low >= 0, f"either of {a} and {b} may be the smaller")
    return a if high <= 0 else b


@operator("Slice", moves=True)
def cut(
    x: Tensor, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    given = starts, ends, axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(*given, strict=True):
        size = x.shape[axis_of(axis, x.ndim)]
        # Going backwards from before the first element, ONNX takes that one, and Python none.
        start = 0 if step < 0 and bounds(start + size)[1] < 0 else start
        x = part(x, axis, slice(start, end, step))
    return x


def resized(
    x: Tensor, widths: list[tuple[Size, Size]], mode: str = "constant", fill: Value = 0
) -> Tensor:
    """`x` padded on each axis, or cut where a width is negative."""
    added = [tuple(width - _least(width, 0) for width in pair) for pair in widths]
    if mode != "constant":  # What is cut off is not mirrored or repeated.
        return lm.pad(_cropped(x, widths), added, mode=mode)
    return _cropped(lm.pad(x, added, constant_values=fill), widths) if added else x


def _cropped(x: Tensor, widths: list[tuple[Size, Size]]) -> Tensor:
    for axis, pair in enumerate(widths):
        before, after = (-_least(width, 0) for width in pair)
        require(bounds(x.shape[axis] - before - after)[0] >= 0, f"{pair} cuts off too much")
        x = part(x, axis, slice(before, x.shape[axis] - after))
    return x


@operator("Pad", moves=True)
def pad(
    x: Tensor,
    pads: Sizes,
    fill: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    axes = [axis_of(axis, x.ndim) for axis in (range(x.ndim) if axes is None else axes)]
    require(len(pads) == 2 * len(axes), f"the pads {pads} do not fit {len(axes)} axes")
    given = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    fill = lm.zeros((), x.dtype) if fill is None or fill.size == 0 else fill.reshape(())
    return resized(x, [given.get(axis, (0, 0)) for axis in range(x.ndim)], mode, fill)


@operator("DepthToSpace", moves=True)
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"]) -> Tensor:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        x = x.reshape(batch, *block, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * blocksize, width * blocksize)


@operator("SpaceToDepth", moves=True)
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, height, width)
