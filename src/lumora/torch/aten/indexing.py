"""Gathers, scatters, masked writes and embedding bags."""

from typing import Any

import torch
from torch.fx import Node

import lumora as lm
from lumora import Tensor
from lumora.graph import depends_on_data
from lumora.torch.aten.table import AtenOp, at_least_1d, on_axis, translates

_MASK_DTYPES = (torch.bool, torch.uint8)
BAG_MODES = ("sum", "mean", "amax")
# The reduction that each of `segment_reduce`'s is scattered with, and its identity.
_SEGMENT_REDUCTIONS: dict[str, Any] = {"sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1)}
_SEGMENT_REDUCTIONS |= {"max": ("amax", -lm.inf), "min": ("amin", lm.inf)}


def forbid_negative(index: Tensor, size: Any) -> Tensor:
    """Turns a negative index into one out of range, for operations where PyTorch refuses it."""
    return lm.where(index < 0, size, index)


def _element_indices(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, ...]:
    """A subscript that has `index` on one axis, and each element's own position on the others."""
    grid = lm.meshgrid(*map(lm.arange, index.shape), indexing="ij")
    grid[dim] = forbid_negative(index, x.shape[dim])
    return tuple(grid)


@translates("embedding")
def embedding(op: AtenOp, table: Tensor, index: Tensor, *for_gradients: Any) -> Tensor:
    return table[forbid_negative(index, table.shape[0])]


@translates("embedding_renorm")
def embedding_renorm(op: AtenOp, table: Any, index: Any, max_norm: float, order: float) -> Tensor:
    """Rescales each looked-up row whose norm exceeds `max_norm`. The epsilon is PyTorch's."""
    rows = op.operand(table[index])
    norms = lm.linalg.vector_norm(rows, axis=-1, ord=order, keepdims=True)
    return table.at[index].set(lm.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@translates("take")
def take(op: AtenOp, x: Tensor, index: Tensor) -> Tensor:
    return lm.zeros(op.shape) if 0 in op.shape else lm.reshape(x, (x.size,))[index]


@translates("index_select")
def index_select(op: AtenOp, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = at_least_1d(x)
    return lm.reshape(x[on_axis(dim, forbid_negative(index, x.shape[dim]))], op.shape)


@translates("gather")
def gather(op: AtenOp, x: Tensor, dim: int, index: Tensor, sparse_grad: Any = 0) -> Tensor:
    if index.size == 0:
        return lm.zeros(op.shape)
    x = at_least_1d(x)
    return lm.reshape(x[_element_indices(x, dim, at_least_1d(index))], op.shape)


def _scatter(
    x: Tensor, subscript: Any, values: Any, reduction: str, include_self: bool = True
) -> Tensor:
    """Without `include_self`, the old elements at `subscript` take no part in the reduction."""
    if reduction == "set":
        return x.at[subscript].set(values)
    if x.dtype == lm.bool:  # A sum of booleans is their `or`, and a product their `and`.
        reduction = {"sum": "amax", "prod": "amin"}.get(reduction, reduction)
        x, values = lm.astype(x, lm.uint8), lm.astype(values, lm.uint8)
    if not include_self:  # For a maximum or minimum, any of the new values acts as identity.
        x = x.at[subscript].set({"sum": 0, "mean": 0, "prod": 1}.get(reduction, values))
    if reduction != "mean":
        method = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduction]
        return getattr(x.at[subscript], method)(values)
    counts = lm.maximum(lm.full(x.shape, int(include_self), dtype=x.dtype).at[subscript].add(1), 1)
    total = x.at[subscript].add(values)
    return total // counts if x.dtype.kind in "iu" else total / counts


@translates("scatter_reduce.two")
def scatter_reduce(
    op: AtenOp, x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Tensor:
    if index.size == 0:
        return x
    x, index, source = at_least_1d(x), at_least_1d(index), lm.astype(source, op.dtype)
    source = source[tuple(slice(size) for size in index.shape)] if source.ndim else source
    subscript = _element_indices(x, dim, index)
    return lm.reshape(_scatter(x, subscript, source, reduce, include_self), op.shape)


@translates("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(op: AtenOp, x: Any, dim: int, index: Any, source: Any, reduce: str = "") -> Tensor:
    reduction = {"": "set", "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(op, x, dim, index, source, reduction)


@translates("scatter_add")
def scatter_add(op: AtenOp, x: Any, dim: int, index: Any, source: Any) -> Tensor:
    return scatter_reduce(op, x, dim, index, source, "sum")


@translates("index_reduce")
def index_reduce(
    op: AtenOp, x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Tensor:
    x = at_least_1d(x)
    at = on_axis(dim, forbid_negative(at_least_1d(index), x.shape[dim]))
    return lm.reshape(_scatter(x, at, source, reduce, include_self), op.shape)


@translates("segment_reduce")
def segment_reduce(
    op: AtenOp,
    x: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    indices: None = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    """Elements outside all segments go into a spare one."""
    x, axis, count = op.operand(x), axis % x.ndim, op.shape[axis]
    if offsets is None:
        offsets = lm.cumulative_sum(lengths, axis=-1, include_initial=True)
        if not unsafe:
            fits = lm.all(lengths >= 0) & (offsets[..., -1] == x.shape[axis])
            op.require(fits, "segment_reduce: lengths are negative, or do not add up to the size")
    positions = lm.broadcast_to(lm.arange(x.shape[axis]), x.shape[: axis + 1])
    segment = lm.searchsorted(lm.astype(offsets, lm.int64), positions, side="right") - 1
    trailing = (..., *[None] * (x.ndim - axis - 1))
    segment = lm.broadcast_to(lm.where(segment < 0, count, segment)[trailing], x.shape)
    reduction, identity = _SEGMENT_REDUCTIONS[reduce]
    shape = (*op.shape[:axis], count + 1, *op.shape[axis + 1 :])
    start = lm.full(shape, identity if initial is None else initial, dtype=x.dtype)
    totals = _scatter(start, _element_indices(start, axis, segment), x, reduction)
    totals, sizes = totals[on_axis(axis, slice(count))], lm.diff(offsets, axis=-1)[trailing]
    if reduce != "mean":
        return totals
    return totals / op.operand(sizes if initial is None else lm.maximum(sizes, 1))


def _indices(node: Node) -> list[Any]:
    """The fake tensors among the indices of an `index` or `index_put`. None stands for `:`."""
    indices: Any = node.args[1]
    return [x.meta["val"] for x in indices if x is not None]


def _masks(node: Node) -> list[Any]:
    return [x for x in _indices(node) if x.dtype in _MASK_DTYPES]


def _subscript(indices: list[Any]) -> tuple[Any, ...]:
    """PyTorch takes uint8 as a mask too."""
    given = [x if x is None or x.dtype != lm.uint8 else lm.astype(x, lm.bool) for x in indices]
    return tuple(slice(None) if index is None else index for index in given)


@translates("index.Tensor _unsafe_index.Tensor")
def index(op: AtenOp, x: Tensor, indices: list[Any]) -> Tensor:
    if _masks(op.node):
        return x[_subscript(indices)]
    if 0 in op.shape:
        return lm.zeros(op.shape)
    if not _is_grid(indices):
        return x[_subscript(indices)]
    # One axis at a time, the last first: then only a smaller array is read element by element.
    for axis in reversed(range(len(indices))):
        x = x if indices[axis] is None else x[on_axis(axis, lm.reshape(indices[axis], -1))]
    return x


def _is_grid(indices: list[Any]) -> bool:
    """Whether neighbouring indices each run along an axis of their own, as in a resized image."""
    first = next(i for i, index in enumerate(indices) if index is not None)
    own = indices[first:]
    return len(own) > 1 and all(
        index is not None and index.ndim == len(own) - i and all(n == 1 for n in index.shape[1:])
        for i, index in enumerate(own)
    )


@translates("index_put _unsafe_index_put")
def index_put(
    op: AtenOp, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    """A write through a mask alone becomes a `where`, so that no size depends on the data."""
    while values.ndim and values.shape[0] == 1:
        values = values[0]
    if not _masks(op.node) or len(_indices(op.node)) > 1:
        return _scatter(x, _subscript(indices), values, "sum" if accumulate else "set")
    axis, mask = next((i, m) for i, m in enumerate(indices) if m is not None)
    mask, trailing = lm.astype(mask, lm.bool), x.ndim - axis - mask.ndim
    if values.ndim > trailing:  # It has an axis with an entry for each true element of the mask.
        values_axis = values.ndim - trailing - 1
        if (count := values.shape[values_axis]) != 1:  # A single value is broadcast.
            fits = (lm.sum(mask) == count) | (lm.asarray(count) == 1)  # A symbolic one may be 1.
            op.require(fits, "index_put: the mask must select as many elements as there are values")
        values = _spread_over_mask(values, values_axis, mask)
    values = lm.astype(values, x.dtype)
    return lm.where(mask[(..., *[None] * trailing)], x + values if accumulate else values, x)


def _spread_over_mask(values: Tensor, axis: int, mask: Tensor) -> Tensor:
    """Places the entries of an axis, in order, at the true positions of `mask`."""
    count = values.shape[axis]
    if count == 0:
        return lm.zeros((), dtype=values.dtype)
    positions = lm.cumulative_sum(mask.reshape(-1), dtype=lm.int64).reshape(mask.shape) - 1
    if depends_on_data(count):  # It may be zero, and then a spare entry is read.
        values = lm.pad(values, [(0, int(i == axis)) for i in range(values.ndim)])
    return values[on_axis(axis, lm.maximum(lm.minimum(positions, count - 1), 0))]


@translates("masked_scatter")
def masked_scatter(op: AtenOp, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = lm.broadcast_to(mask, op.shape)
    fits = lm.sum(mask) <= source.size
    op.require(fits, "masked_scatter: the mask selects more elements than the source has")
    return lm.where(mask, _spread_over_mask(lm.reshape(source, (source.size,)), 0, mask), x)


@translates("put")
def put(op: AtenOp, x: Any, index: Any, source: Any, accumulate: bool = False) -> Tensor:
    x, index, source = (lm.reshape(y, (y.size,)) for y in (x, index, source))
    return lm.reshape(_scatter(x, index, source, "sum" if accumulate else "set"), op.shape)


def _has_sparse_gradient(node: Node) -> str:
    """Only PyTorch's own gradient reads the second and third outputs."""
    users: Any = node.users
    return "with sparse=True" if any(x.args[1] in (1, 2) for x in users) else ""


@translates("_embedding_bag _embedding_bag_forward_only", _has_sparse_gradient)
def embedding_bag(
    op: AtenOp,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Any]:
    """The pooled rows, and as the fourth output what the gradient of a maximum needs."""
    op.require(offsets[:1] == 0, "embedding_bag: offsets[0] must be 0")
    op.require(offsets[-1:] <= index.shape[0], "embedding_bag: offsets[-1] is past the last index")
    pooled, bag, rows = pool_bags(op, table, index, offsets, mode, weights, padding_idx)
    max_rows = op.node.meta["val"][3]
    if max_rows.ndim != 2:  # The mode is not "max".
        return [pooled, None, None, lm.zeros(tuple(map(op.translator.size, max_rows.shape)))]
    # For each bag and column, find the table's row that first reached the maximum, or else -1.
    count, padded = index.shape[0], lm.pad(pooled, [(0, 1), (0, 0)])
    positions = lm.where(rows == padded[bag], lm.arange(count)[:, None], count)
    first = lm.full(padded.shape, count).at[bag].min(positions)[:-1]
    return [pooled, None, None, lm.pad(index, (0, 1), constant_values=-1)[first]]


def pool_bags(
    op: AtenOp, table: Any, index: Any, offsets: Any, mode: int, weights: Any, padding_idx: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """The pooled rows, each index's bag, and each index's row. Padding goes into a spare bag."""
    (bags, width), rows = op.shape, op.operand(embedding(op, table, index))
    bag = lm.searchsorted(offsets, lm.arange(index.shape[0]), side="right") - 1
    bag = lm.where(index == padding_idx, bags, bag)
    rows = rows if weights is None else rows * weights[:, None]
    empty = lm.zeros((bags + 1, width), dtype=rows.dtype)
    return _scatter(empty, bag, rows, BAG_MODES[mode], include_self=False)[:bags], bag, rows
