"""Values as integers that sort as they do, and the two ways in which those are put in order.

An element's key is one or two int64 words, compared first to last. It ends with the element's
position, so no two keys are equal and every order is stable. Keys lie along the first axis.
"""

import math
from typing import TypeAlias

import numpy as np

from lumora.graph import dtypes
from lumora.graph.index import Index, ceil_div, high, low
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops.creation import arange, zeros
from lumora.ops.indexing import take_along_axis
from lumora.ops.lifting import cast
from lumora.ops.logic import float_bits, isnan, magnitude, where
from lumora.ops.padding import pad_axis
from lumora.ops.promotion import asarray, bitcast, carried
from lumora.ops.reductions import max as largest
from lumora.ops.shapes import broadcast_to, expand_dims, reshape, span

Keys: TypeAlias = list[Tensor]

_LOWEST = -(1 << 63)
_HALF = 1 << 32
_NARROWEST = 8  # Narrower blocks would save too little to repay their kernels.


def ranked(x: Tensor) -> Tensor:
    """Signed integers in the order of `x`. Both zeros are equal, and NaN is the largest."""
    x = cast(x, carried(x.dtype))
    if x.dtype in dtypes.FLOATS:
        size = float_bits(magnitude(x))
        return where(isnan(x), int(np.iinfo(size.dtype).max), where(x < 0, -size, size))
    if x.dtype in (dtypes.uint32, dtypes.uint64):
        signed = bitcast(x, x.dtype.name[1:])
        return signed + int(np.iinfo(signed.dtype).min)
    return x if x.dtype == dtypes.int64 else cast(x, dtypes.int32)


def _column(values: Tensor, like: Tensor) -> Tensor:
    return reshape(values, (*values.shape, *[1] * (like.ndim - 1)))


def _keys(x: Tensor, descending: bool) -> Keys:
    """The element that comes first has the largest key."""
    rank = ranked(x) if descending else ~ranked(x)
    position = _column(arange(x.shape[0]), x)
    if rank.dtype == dtypes.int32 and high(x.shape[0]) < _HALF:
        return [cast(rank, dtypes.int64) * _HALF + (_HALF - 1 - position)]
    return [cast(rank, dtypes.int64), broadcast_to(-position, x.shape)]


def _positions(keys: Keys) -> Tensor:
    return -keys[1] if len(keys) > 1 else _HALF - 1 - (keys[0] & (_HALF - 1))


def _below(a: Keys, b: Keys) -> Tensor:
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


def _sorted(keys: Keys) -> Keys:
    size = keys[0].shape[0]

    def exchange(own: Keys, mask: Tensor) -> tuple[Keys, None]:
        position = arange(size)
        partner = position ^ mask
        partner = where(partner < size, partner, position)
        other = [word[partner] for word in own]
        stays = _below(own, other) ^ _column(position < partner, own[0])
        return [where(stays, a, b) for a, b in zip(own, other, strict=True)], None

    masks = _partner_masks(high(size))
    return scan(exchange, keys, asarray(masks))[0] if masks else keys


def _best(keys: Keys, axis: int) -> Keys:
    first = largest(keys[0], axis)
    behind = keys[0] < expand_dims(first, axis)
    return [first, *(largest(where(behind, _LOWEST, word), axis) for word in keys[1:])]


def _leading(keys: Keys, k: Index) -> Keys:
    """The `k` largest keys, in order: a pass for each, if that is fewer than a sort has."""
    if k == 1:
        return [expand_dims(word, 0) for word in _best(keys, 0)]
    if high(k) > len(_partner_masks(high(keys[0].shape[0]))):
        return [span(word, 0, 0, k) for word in _sorted(keys)]

    def take_next(last: Keys, turn: Tensor) -> tuple[Keys, Keys]:
        left = _below(keys, last) | (turn < 1)
        found = _best([where(left, word, _LOWEST) for word in keys], 0)
        return found, found

    return scan(take_next, [zeros(word.shape[1:], word.dtype) for word in keys], arange(k))[1]


def _candidates(keys: Keys, k: int, width: int) -> Keys:
    """The `k` largest keys all lie in the `k` blocks that have the largest maxima."""
    size, others = keys[0].shape[0], keys[0].shape[1:]
    count = ceil_div(size, width)
    padded = [pad_axis(word, 0, 0, count * width - size, _LOWEST) for word in keys]
    blocks = [reshape(word, (count, width, *others)) for word in padded]
    chosen = expand_dims(_positions(_leading(_best(blocks, 1), k)) // width, 1)
    return [reshape(take_along_axis(word, chosen, 0), (k * width, *others)) for word in blocks]


def first_positions(x: Tensor, k: Index, descending: bool) -> Tensor:
    """Where along its first axis `x` has the `k` elements that a stable sort puts first."""
    if k == 0 or x.size == 0:
        return zeros((k, *x.shape[1:]), dtypes.int64)
    keys, size = _keys(x, descending), x.shape[0]
    if k == size:
        return _positions(_sorted(keys))
    if isinstance(k, int) and k > 1 and (width := math.isqrt(low(size) // k)) >= _NARROWEST:
        keys = _candidates(keys, k, width)
    return _positions(_leading(keys, k))
