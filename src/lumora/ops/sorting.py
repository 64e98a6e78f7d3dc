"""Sorting, selecting the largest, and searching what is sorted. NaN counts as the largest."""

from lumora.errors import DTypeError
from lumora.graph import dtypes, require
from lumora.graph.index import Index, high
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops.axes import as_axis, as_size
from lumora.ops.creation import zeros
from lumora.ops.indexing import take_along_axis
from lumora.ops.lifting import cast
from lumora.ops.logic import where
from lumora.ops.promotion import Operand, as_type, asarray, common_type, operand, tensor
from lumora.ops.shapes import moveaxis, reshape
from lumora.ops.sorting_network import first_positions, sortable_ints
from lumora.ops.subscripts import index_array


def _order(name: str, x: Tensor, axis: int, descending: bool, k: Index | None = None) -> Tensor:
    rows = moveaxis(x, as_axis(name, axis, x.ndim), 0)
    k = rows.shape[0] if k is None else k
    for margin in (k, rows.shape[0] - k):
        require(margin, f"{name}: cannot take {k} of {rows.shape[0]} elements")
    return moveaxis(first_positions(rows, k, descending), 0, axis)


def argsort(
    x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Equal values keep their order, whatever `stable` says."""
    return _order("argsort", tensor("argsort", x), axis, descending)


def sort(x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Equal values keep their order, whatever `stable` says."""
    x = tensor("sort", x)
    return take_along_axis(x, _order("sort", x, axis, descending), axis)


def top_k(
    x: Operand, k: Index, /, *, axis: int = -1, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest values in order, and their indices. Of equal values the first comes first."""
    x = tensor("top_k", x)
    indices = _order("top_k", x, axis, largest, as_size("top_k", k))
    return take_along_axis(x, indices, axis), indices


def searchsorted(
    x1: Operand, x2: Operand, /, *, side: str = "left", sorter: Operand = None
) -> Tensor:
    """Where each of `x2` would go in the sorted `x1`. Leading axes that both have are a batch."""
    name = "searchsorted"
    check(side in ("left", "right"), f"{name}: the side {side!r} is not left or right", DTypeError)
    table = tensor(name, x1)
    dtype = common_type([table, operand(name, x2)])
    wanted = as_type(name, operand(name, x2), dtype)
    fits = table.ndim == 1 or (table.ndim > 1 and table.shape[:-1] == wanted.shape[:-1])
    check(fits, f"{name}: cannot look for the shape {wanted.shape} in {table.shape}")
    if sorter is not None:
        sorter = index_array(name, sorter)
        check(sorter.shape == table.shape, f"{name}: {sorter.shape} cannot sort {table.shape}")
        table = take_along_axis(table, sorter)
    size = table.shape[-1]
    goal = sortable_ints(reshape(wanted, wanted.size) if table.ndim == 1 else wanted)

    def advance(passed: Tensor, stride: Tensor) -> tuple[Tensor, None]:
        """One step of a binary search. `passed` counts the elements that precede the goal."""
        further = passed + stride
        inside = further <= size
        element = sortable_ints(cast(take_along_axis(table, where(inside, further - 1, 0)), dtype))
        before = element < goal if side == "left" else element <= goal
        return where(inside & before, further, passed), None

    strides = [1 << bit for bit in reversed(range(high(size).bit_length()))]
    found = zeros(goal.shape, dtypes.int64)
    return reshape(scan(advance, found, asarray(strides))[0] if strides else found, wanted.shape)
