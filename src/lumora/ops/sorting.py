"""Sorting by a bitonic network, top-k by repeated maxima, and binary search. NaN is the largest.

The first two work on keys, which run along the first axis. An element's key is one or two int64
words, compared first to last. It ends with the element's position, so no two keys are equal and
every order is stable.
"""

import math
from functools import partial
from typing import TypeAlias

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import dtypes, require
from lumora.graph.index import Index, ceil_div, high, low
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops import promotion, reductions
from lumora.ops.axes import as_axis, as_size
from lumora.ops.creation import arange, zeros
from lumora.ops.indexing import index_array, take_along_axis
from lumora.ops.logic import float_bits, isnan, magnitude, where
from lumora.ops.promotion import Operand, as_type, asarray, cast, common_type, operand, tensor
from lumora.ops.shapes import broadcast_to, expand_dims, moveaxis, reshape
from lumora.ops.views import on_axis, pad_axis, slice_axis

Keys: TypeAlias = list[Tensor]

_LOWEST = -(1 << 63)
_LOW_WORD = 1 << 32
_MIN_BLOCK = 8  # Narrower blocks would save less than their extra kernels cost.


def _order(name: str, x: Tensor, axis: int, descending: bool, k: Index | None = None) -> Tensor:
    rows = moveaxis(x, as_axis(name, axis, x.ndim), 0)
    k = rows.shape[0] if k is None else k
    for margin in (k, rows.shape[0] - k):
        require(margin, f"{name}: cannot take {k} of {rows.shape[0]} elements")
    return moveaxis(_first_positions(rows, k, descending), 0, axis)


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
    if low(size) < 1 <= high(size):  # The search below reads element 0 in any case.
        table = pad_axis(table, table.ndim - 1, 0, 1, 0)
    goal = _sortable_ints(reshape(wanted, wanted.size) if table.ndim == 1 else wanted)

    def advance(passed: Tensor, stride: Tensor) -> tuple[Tensor, None]:
        """One step of a binary search. `passed` counts the elements that precede the goal."""
        further = passed + stride
        inside = further <= size
        element = _sortable_ints(cast(take_along_axis(table, where(inside, further - 1, 0)), dtype))
        before = element < goal if side == "left" else element <= goal
        return where(inside & before, further, passed), None

    strides = [1 << bit for bit in reversed(range(high(size).bit_length()))]
    found = zeros(goal.shape, dtypes.int64)
    return reshape(scan(advance, found, asarray(strides))[0] if strides else found, wanted.shape)


def _sortable_ints(x: Tensor) -> Tensor:
    """Signed integers in the order of `x`. Both zeros are equal, and NaN is the largest."""
    x = cast(x, promotion.compute_type(x.dtype))
    if x.dtype in dtypes.FLOATS:
        size = float_bits(magnitude(x))
        return where(isnan(x), int(np.iinfo(size.dtype).max), where(x < 0, -size, size))
    if x.dtype in (dtypes.uint32, dtypes.uint64):
        signed = promotion.bitcast(x, x.dtype.name[1:])
        return signed + int(np.iinfo(signed.dtype).min)
    return x if x.dtype == dtypes.int64 else cast(x, dtypes.int32)


def _keys(x: Tensor, descending: bool) -> Keys:
    """The element that comes first has the largest key."""
    rank = _sortable_ints(x) if descending else ~_sortable_ints(x)
    position = on_axis(arange(x.shape[0]), 0, x.ndim)
    if rank.dtype == dtypes.int32 and high(x.shape[0]) < _LOW_WORD:
        return [cast(rank, dtypes.int64) * _LOW_WORD + (_LOW_WORD - 1 - position)]
    return [cast(rank, dtypes.int64), broadcast_to(-position, x.shape)]


def _positions(keys: Keys) -> Tensor:
    """The positions of the elements that `keys` were made from."""
    return -keys[1] if len(keys) > 1 else _LOW_WORD - 1 - (keys[0] & (_LOW_WORD - 1))


def _is_less(a: Keys, b: Keys) -> Tensor:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] <= b[0]) & (a[1] < b[1]))


def _partner_masks(size: int) -> list[int]:
    """Each stage of a bitonic network compares element `i` with element `i ^ mask`.

    A merge begins by mirroring, so that all comparisons point one way. Elements beyond the end
    would then never move, and any length will do.
    """
    masks = []
    for level in range(max(size - 1, 0).bit_length()):
        masks += [(2 << level) - 1, *(1 << bit for bit in reversed(range(level)))]
    return masks


def _bitonic_sort(keys: Keys) -> Keys:
    """The keys in descending order."""
    size = keys[0].shape[0]

    def exchange(own: Keys, mask: Tensor) -> tuple[Keys, None]:
        position = arange(size)
        partner = position ^ mask
        partner = where(partner < size, partner, position)
        other = [word[partner] for word in own]
        stays = _is_less(own, other) ^ on_axis(position < partner, 0, own[0].ndim)
        return [where(stays, a, b) for a, b in zip(own, other, strict=True)], None

    masks = _partner_masks(high(size))
    return scan(exchange, keys, asarray(masks))[0] if masks else keys


def _max_key(keys: Keys, axis: int) -> Keys:
    """The largest key along `axis`."""
    initial = None if low(keys[0].shape[axis]) > 0 else _LOWEST
    largest = partial(reductions.max, axis=axis, initial=initial)
    first = largest(keys[0])
    behind = keys[0] < expand_dims(first, axis)
    return [first, *(largest(where(behind, _LOWEST, word)) for word in keys[1:])]


def _top_keys(keys: Keys, k: Index) -> Keys:
    """The `k` largest keys in order: one pass for each, unless a full sort takes fewer passes."""
    if k == 1:
        return [expand_dims(word, 0) for word in _max_key(keys, 0)]
    if high(k) > len(_partner_masks(high(keys[0].shape[0]))):
        return [slice_axis(word, 0, 0, k) for word in _bitonic_sort(keys)]

    def take_next(last: Keys, iteration: Tensor) -> tuple[Keys, Keys]:
        remaining = _is_less(keys, last) | (iteration < 1)
        found = _max_key([where(remaining, word, _LOWEST) for word in keys], 0)
        return found, found

    return scan(take_next, [zeros(word.shape[1:], word.dtype) for word in keys], arange(k))[1]


def _candidates(keys: Keys, k: int, width: int) -> Keys:
    """The `k` largest keys all lie in the `k` blocks that have the largest maxima."""
    size, others = keys[0].shape[0], keys[0].shape[1:]
    count = ceil_div(size, width)
    padded = [pad_axis(word, 0, 0, count * width - size, _LOWEST) for word in keys]
    blocks = [reshape(word, (count, width, *others)) for word in padded]
    chosen = expand_dims(_positions(_top_keys(_max_key(blocks, 1), k)) // width, 1)
    return [reshape(take_along_axis(word, chosen, 0), (k * width, *others)) for word in blocks]


def _first_positions(x: Tensor, k: Index, descending: bool) -> Tensor:
    """The positions along the first axis of the `k` elements that a stable sort puts first."""
    if k == 0 or x.size == 0:
        return zeros((k, *x.shape[1:]), dtypes.int64)
    keys, size = _keys(x, descending), x.shape[0]
    if k == size:
        return _positions(_bitonic_sort(keys))
    if isinstance(k, int) and k > 1 and (width := math.isqrt(low(size) // k)) >= _MIN_BLOCK:
        keys = _candidates(keys, k, width)
    return _positions(_top_keys(keys, k))
