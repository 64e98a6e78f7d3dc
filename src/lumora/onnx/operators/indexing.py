"""Gathers and scatters."""

from typing import Literal, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import is_float
from lumora.onnx.table import along_axis, index_axis, normalise_axis, operator, require
from lumora.onnx.values import Value, upcast

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


@operator("Gather", any_dtype=True)
def gather(x: Tensor, indices: Value, *, axis: int) -> Tensor:
    if values.is_constant(indices) and not indices.shape:
        return index_axis(x, axis, values.as_size(indices))  # A constant index is only a view.
    return lm.take(x, values.as_tensor(indices), axis=axis)


def _positions(x: Tensor, count: int, rank: int) -> list[Tensor]:
    """An `arange` for each of the first `count` axes of `x`, shaped to broadcast at this rank."""
    return [along_axis(lm.arange(x.shape[axis]), axis, rank) for axis in range(count)]


def _element_indices(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """A subscript with `indices` on one axis, and each element's own position on the others."""
    require(x.ndim == indices.ndim, f"the ranks of {x.shape} and indices {indices.shape} differ")
    grid = _positions(indices, x.ndim, x.ndim)
    grid[normalise_axis(axis, x.ndim)] = indices
    return tuple(grid)


def _nd_indices(indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, ...]:
    """A subscript from a tensor whose last axis holds coordinates."""
    columns = [indices[..., i] for i in range(int(indices.shape[-1]))]  # type: ignore[arg-type]
    return (*_positions(indices, batch_dims, indices.ndim - 1), *columns)


@operator("GatherElements", any_dtype=True)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x[_element_indices(x, indices, axis)]


@operator("GatherND", any_dtype=True)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x[_nd_indices(indices, batch_dims)]


def _scatter(x: Tensor, index: tuple[Tensor, ...], updates: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return x.at[index].set(updates)
    if x.dtype == lm.bool:  # A sum of booleans is their `or`, and a product their `and`.
        method = {"add": "max", "mul": "min"}.get(reduction, reduction)
        return getattr(x.astype(lm.uint8).at[index], method)(updates.astype(lm.uint8))
    x, updates = upcast(x), upcast(updates)
    if reduction != "mean":
        return getattr(x.at[index], "multiply" if reduction == "mul" else reduction)(updates)
    sum_dtype = x.dtype if is_float(x.dtype) or x.dtype == lm.uint64 else lm.int64
    total = x.astype(sum_dtype).at[index].add(updates.astype(sum_dtype))
    count = lm.ones(x.shape, sum_dtype).at[index].add(1)
    return total / count if is_float(sum_dtype) else total // count


@operator("ScatterElements", "Scatter", any_dtype=True)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(x, _element_indices(x, indices, axis), updates, reduction)


@operator("ScatterND", any_dtype=True)
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(x, _nd_indices(indices), updates, reduction)


@operator("TensorScatter", any_dtype=True)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Tensor:
    """Writes new entries into a KV cache, at a start position for each item of the batch."""
    rank = normalise_axis(axis, cache.ndim) + 1
    *leading, positions = _positions(update, rank, rank)
    positions = positions if starts is None else positions + along_axis(starts, 0, rank)
    positions = positions % cache.shape[axis] if mode == "circular" else positions
    return cache.at[(*leading, positions)].set(update)


@operator("ReverseSequence", any_dtype=True)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    time = along_axis(lm.arange(x.shape[time_axis]), time_axis, x.ndim)
    length = along_axis(lengths, batch_axis, x.ndim)
    source = lm.where(time < length, length - 1 - time, time)
    # A negative length becomes an index that is out of range, as one that is too long does.
    source = lm.where(length < 0, x.shape[time_axis], source)
    return lm.take_along_axis(x, lm.broadcast_to(source, x.shape), axis=time_axis)
