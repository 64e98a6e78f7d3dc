"""Sorting, ranks, searches and counts."""

from typing import Any

from torch.fx import Node

import lumora as lm
from lumora.torch.aten.table import Site, at_least_1d, translates
from lumora.torch.tensors import HALVES


@translates("sort sort.stable")
def sort(
    site: Site, x: lm.Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[lm.Tensor, lm.Tensor]:
    indices = lm.argsort(at_least_1d(x), axis=dim, descending=descending)
    values = lm.take_along_axis(at_least_1d(x), indices, axis=dim)
    return lm.reshape(values, site.shape), lm.reshape(indices, site.shape)


@translates("topk")
def top_k(
    site: Site, x: lm.Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[lm.Tensor]:
    found = lm.top_k(at_least_1d(x), k, axis=dim, largest=largest)
    return [lm.reshape(part, site.shape) for part in found]


@translates("searchsorted.Tensor searchsorted.Scalar")
def search_sorted(
    site: Site,
    rows: lm.Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> lm.Tensor:
    side = side or ("right" if right else "left")
    return lm.searchsorted(*site.promoted(rows, values), side=side, sorter=sorter)


@translates("bucketize.Tensor bucketize.Scalar")
def bucketize(
    site: Site, values: Any, boundaries: lm.Tensor, *, out_int32: bool = False, right: bool = False
) -> lm.Tensor:
    values, boundaries = site.promoted(values, boundaries)
    return lm.searchsorted(boundaries, values, side="right" if right else "left")


def _ranked(site: Site, x: lm.Tensor, dim: int, rank: Any) -> list[lm.Tensor]:
    order = lm.argsort(x, axis=dim)
    index = lm.take_along_axis(
        order, lm.broadcast_to(rank, lm.max(x, axis=dim, keepdims=True).shape), axis=dim
    )
    return [lm.reshape(y, site.shape) for y in (lm.take_along_axis(x, index, axis=dim), index)]


@translates("kthvalue")
def kth(site: Site, x: lm.Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> list[lm.Tensor]:
    return _ranked(site, at_least_1d(x), dim, k - 1)


@translates("median median.dim nanmedian nanmedian.dim")
def median(site: Site, x: lm.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two in the middle. NaN sorts last, and wins unless it is to be left out."""
    x, axis = (lm.reshape(x, (x.size,)), 0) if dim is None else (at_least_1d(x), dim)
    numbers = lm.sum(~lm.isnan(x), axis=axis, keepdims=True)
    rank = lm.maximum(numbers - 1, 0) // 2
    if "nanmedian" not in str(site.node.target):
        rank = lm.where(numbers < x.shape[axis], numbers, rank)
    found = _ranked(site, x, axis, rank)
    return found[0] if dim is None else found


@translates("histc")
def histogram(site: Site, x: lm.Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> lm.Tensor:
    x = lm.astype(lm.reshape(x, (x.size,)), lm.float64 if x.dtype == lm.float64 else lm.float32)
    if min == max and x.size != 0:
        min, max = lm.min(x), lm.max(x)
    elif site.dtype in HALVES:
        min, max = site.operand(min), site.operand(max)
    is_point = lm.astype(min == max, x.dtype)
    low, high = min - is_point, max + is_point
    inside = (x >= low) & (x <= high)
    place = lm.astype(lm.where(inside, (x - low) * bins / (high - low), 0), lm.int64)
    return lm.zeros(bins, dtype=lm.int64).at[lm.minimum(place, bins - 1)].add(inside)


def _lacks_size(node: Node) -> str:
    return "without output_size" if node.kwargs.get("output_size") is None else ""


@translates("repeat_interleave.Tensor", _lacks_size)
def repeated_positions(site: Site, counts: lm.Tensor, *, output_size: Any) -> lm.Tensor:
    message = "repeat_interleave: output_size is not the sum of the repeats"
    site.require(lm.sum(counts) == output_size, message)
    return lm.searchsorted(lm.cumulative_sum(counts), lm.arange(output_size), side="right")


@translates("nonzero_static")
def nonzero(site: Site, x: lm.Tensor, *, size: Any, fill_value: int = -1) -> lm.Tensor:
    if 0 in (x.size, x.ndim):
        return lm.full(site.shape, fill_value)
    seen = lm.cumulative_sum(lm.reshape(x != 0, (x.size,)))
    flat = rest = lm.searchsorted(seen, lm.arange(size), side="right")
    places: list[lm.Tensor] = []
    for length in reversed(x.shape):
        rest, places = rest // length, [rest % length, *places]
    return lm.where((flat < x.size)[:, None], lm.stack(places, axis=1), fill_value)
