"""Gathers and scatters."""

from typing import Any

import torch
from torch.fx import Node

import lumora as lm
from lumora.torch.aten.table import Site, along, at_least_1d, examples_of, only_results, translates

_MASKS = (torch.bool, torch.uint8)
BAG_MODES = ("sum", "mean", "amax")


def _from_front(index: lm.Tensor, size: Any) -> lm.Tensor:
    """Where PyTorch refuses a negative index, it must not count from the end."""
    return lm.where(index < 0, size, index)


def _grid(x: lm.Tensor, dim: int, index: lm.Tensor) -> tuple[lm.Tensor, ...]:
    """The index may be smaller than `x` along every axis."""
    sizes = enumerate(index.shape, 1)
    grid = [lm.reshape(lm.arange(n), (n, *[1] * (index.ndim - i))) for i, n in sizes]
    grid[dim] = _from_front(index, x.shape[dim])
    return tuple(grid)


@translates("embedding")
def embedding(site: Site, table: lm.Tensor, index: lm.Tensor, *for_gradients: Any) -> lm.Tensor:
    return table[_from_front(index, table.shape[0])]


@translates("index_select")
def index_select(site: Site, x: lm.Tensor, dim: int, index: lm.Tensor) -> lm.Tensor:
    x = at_least_1d(x)
    return lm.reshape(x[along(dim, _from_front(index, x.shape[dim]))], site.shape)


@translates("gather")
def gather(site: Site, x: lm.Tensor, dim: int, index: lm.Tensor, sparse_grad: Any = 0) -> lm.Tensor:
    if index.size == 0:
        return lm.zeros(site.shape)
    x = at_least_1d(x)
    return lm.reshape(x[_grid(x, dim, at_least_1d(index))], site.shape)


def _update(x: lm.Tensor, at: Any, values: Any, how: str, include_self: bool = True) -> lm.Tensor:
    if how == "set":
        return x.at[at].set(values)
    if x.dtype == lm.bool:
        how = {"sum": "amax", "prod": "amin"}.get(how, how)
        return _update(lm.astype(x, lm.uint8), at, lm.astype(values, lm.uint8), how, include_self)
    if not include_self:  # Any of its own values may stand in for the identity of a maximum.
        x = x.at[at].set({"sum": 0, "mean": 0, "prod": 1}.get(how, values))
    if how != "mean":
        method = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}[how]
        return getattr(x.at[at], method)(values)
    counts = lm.maximum(lm.full(x.shape, int(include_self), dtype=x.dtype).at[at].add(1), 1)
    total = x.at[at].add(values)
    return total // counts if x.dtype.kind in "iu" else total / counts


@translates("scatter_reduce.two")
def scatter_reduce(
    site: Site, x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> lm.Tensor:
    if index.size == 0:
        return x
    x, index, source = at_least_1d(x), at_least_1d(index), lm.astype(source, site.dtype)
    source = source[tuple(slice(size) for size in index.shape)] if source.ndim else source
    return lm.reshape(_update(x, _grid(x, dim, index), source, reduce, include_self), site.shape)


@translates("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(site: Site, x: Any, dim: int, index: Any, source: Any, reduce: str = "") -> lm.Tensor:
    how = {"": "set", "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(site, x, dim, index, source, how)


@translates("scatter_add")
def scatter_add(site: Site, x: Any, dim: int, index: Any, source: Any) -> lm.Tensor:
    return scatter_reduce(site, x, dim, index, source, "sum")


@translates("index_reduce")
def index_reduce(
    site: Site, x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> lm.Tensor:
    x = at_least_1d(x)
    at = along(dim, _from_front(at_least_1d(index), x.shape[dim]))
    return lm.reshape(_update(x, at, source, reduce, include_self), site.shape)


def _masks(node: Node) -> list[Any]:
    return [x for x in examples_of(node)[1] if x is not None and x.dtype in _MASKS]


def _subscript(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _selects_by_mask(node: Node) -> str:
    return "with a mask, which gives a size that depends on data," if _masks(node) else ""


@translates("index.Tensor _unsafe_index.Tensor", _selects_by_mask)
def index(site: Site, x: lm.Tensor, indices: list[Any]) -> lm.Tensor:
    return lm.zeros(site.shape) if 0 in site.shape else x[_subscript(indices)]


def _mixes_masks(node: Node) -> str:
    given = [x for x in examples_of(node)[1] if x is not None]
    return "with a mask beside another index" if _masks(node) and len(given) > 1 else ""


@translates("index_put _unsafe_index_put", _mixes_masks)
def index_put(
    site: Site, x: lm.Tensor, indices: list[Any], values: lm.Tensor, accumulate: bool = False
) -> lm.Tensor:
    while values.ndim and values.shape[0] == 1:
        values = values[0]
    if not _masks(site.node):
        return _update(x, _subscript(indices), values, "sum" if accumulate else "set")
    axis, mask = next((i, m) for i, m in enumerate(indices) if m is not None)
    mask, after = lm.astype(mask, lm.bool), x.ndim - axis - mask.ndim
    if values.ndim > after:  # One axis counts the chosen elements.
        values = _dealt(site, values, values.ndim - after - 1, mask)
    values = lm.astype(values, x.dtype)
    return lm.where(mask[(..., *[None] * after)], x + values if accumulate else values, x)


def _dealt(site: Site, values: lm.Tensor, axis: int, mask: lm.Tensor) -> lm.Tensor:
    """The entries of an axis, in turn, at the places where `mask` holds."""
    count = values.shape[axis]
    if count == 0:
        return lm.zeros((), dtype=values.dtype)
    turns = lm.reshape(lm.cumulative_sum(lm.reshape(mask, (-1,)), dtype=lm.int64), mask.shape) - 1
    if count != 1 or "masked_scatter" in str(site.node.target):
        site.require(lm.sum(mask) <= count, "a mask chooses more elements than were given")
    return values[along(axis, lm.clip(turns, 0, count - 1))]


@translates("masked_scatter")
def masked_scatter(site: Site, x: lm.Tensor, mask: lm.Tensor, source: lm.Tensor) -> lm.Tensor:
    mask = lm.broadcast_to(mask, site.shape)
    return lm.where(mask, _dealt(site, lm.reshape(source, (source.size,)), 0, mask), x)


@translates("put")
def put(site: Site, x: Any, index: Any, source: Any, accumulate: bool = False) -> lm.Tensor:
    x, index, source = (lm.reshape(y, (y.size,)) for y in (x, index, source))
    return lm.reshape(_update(x, index, source, "sum" if accumulate else "set"), site.shape)


@translates("_embedding_bag _embedding_bag_forward_only", only_results(0, 3))
def embedding_bag(
    site: Site,
    table: lm.Tensor,
    index: lm.Tensor,
    offsets: lm.Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: lm.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Any]:
    """What belongs to no bag goes into one more, which is then dropped."""
    (bags, width), rows = site.shape, site.operand(embedding(site, table, index))
    bag = lm.searchsorted(offsets, lm.arange(index.shape[0]), side="right") - 1
    bag = lm.where(index == padding_idx, bags, bag)
    rows = rows if weights is None else rows * weights[:, None]
    empty, how = lm.zeros((bags + 1, width), dtype=rows.dtype), BAG_MODES[mode]
    pooled = _update(empty, bag, rows, how, include_self=False)
    return [pooled[:bags], None, None, _largest_rows(site, index, bag, rows, pooled)]


def _largest_rows(site: Site, index: Any, bag: Any, rows: Any, pooled: Any) -> lm.Tensor | None:
    """For the gradient of a maximum: the row of the table that first reached it, or else -1."""
    examples = site.node.meta["val"]
    if "_embedding_bag." not in str(site.node.target):
        return None
    if examples[3].ndim != 2:
        return lm.zeros(tuple(map(site.translation.size, examples[3].shape)))
    count = index.shape[0]
    turns = lm.where(rows == pooled[bag], lm.arange(count)[:, None], count)
    first = lm.full(pooled.shape, count).at[bag].min(turns)[:-1]
    return lm.pad(index, (0, 1), constant_values=-1)[first]
