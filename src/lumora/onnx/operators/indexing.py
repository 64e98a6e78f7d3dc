"""Operators that read and write at indices."""

from typing import Literal, TypeAlias

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import Array, is_float
from lumora.onnx.table import along, axis_of, operator, part, require
from lumora.onnx.values import Value, widened

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


@operator("Gather", moves=True)
def gather(x: Tensor, indices: Value, *, axis: int) -> Tensor:
    if values.is_known(indices) and not indices.shape:
        return part(x, axis, values.size(indices))  # One known position is only a view.
    return lm.take(x, values.tensor(indices), axis=axis)


def _grid(x: Tensor, count: int, rank: int) -> list[Tensor]:
    """The positions along each of the first `count` axes of `x`."""
    return [along(lm.arange(x.shape[axis]), axis, rank) for axis in range(count)]


def _element_indices(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    require(x.ndim == indices.ndim, f"the ranks of {x.shape} and indices {indices.shape} differ")
    grid = _grid(indices, x.ndim, x.ndim)
    grid[axis_of(axis, x.ndim)] = indices
    return tuple(grid)


def _tuple_indices(indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, ...]:
    columns = [indices[..., i] for i in range(int(indices.shape[-1]))]  # type: ignore[arg-type]
    return (*_grid(indices, batch_dims, indices.ndim - 1), *columns)


@operator("GatherElements", moves=True)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x[_element_indices(x, indices, axis)]


@operator("GatherND", moves=True)
def gather_tuples(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x[_tuple_indices(indices, batch_dims)]


def _scatter(x: Tensor, where: tuple[Tensor, ...], updates: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return x.at[where].set(updates)
    if x.dtype == lm.bool:
        as_bytes = {"add": "max", "mul": "min"}.get(reduction, reduction)
        return getattr(x.astype(lm.uint8).at[where], as_bytes)(updates.astype(lm.uint8))
    x, updates = widened(x), widened(updates)
    if reduction != "mean":
        return getattr(x.at[where], "multiply" if reduction == "mul" else reduction)(updates)
    wide = x.dtype if is_float(x.dtype) or x.dtype == lm.uint64 else lm.int64
    total = x.astype(wide).at[where].add(updates.astype(wide))
    count = lm.ones(x.shape, wide).at[where].add(1)
    return total / count if is_float(wide) else total // count


@operator("ScatterElements", "Scatter", moves=True)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(x, _element_indices(x, indices, axis), updates, reduction)


@operator("ScatterND", moves=True)
def scatter_tuples(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(x, _tuple_indices(indices), updates, reduction)


@operator("TensorScatter", moves=True)
def write_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Tensor:
    rank = axis_of(axis, cache.ndim) + 1
    *leading, positions = _grid(update, rank, rank)
    positions = positions if starts is None else positions + along(starts, 0, rank)
    positions = positions % cache.shape[axis] if mode == "circular" else positions
    return cache.at[(*leading, positions)].set(update)


@operator("ReverseSequence", moves=True)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    time = along(lm.arange(x.shape[time_axis]), time_axis, x.ndim)
    length = along(lengths, batch_axis, x.ndim)
    source = lm.where(time < length, length - 1 - time, time)
    return lm.take_along_axis(x, lm.broadcast_to(source, x.shape), axis=time_axis)


@operator("Compress", moves=True)
def compress(x: Tensor, condition: Array, *, axis: int | None = None) -> Tensor:
    return lm.take(x, np.flatnonzero(condition), axis=axis)
