"""Histograms in one dimension and in several."""

from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, translates
from lumora.torch.tensors import HALF_DTYPES


@translates("histc")
def histc(op: AtenOp, x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    """`min == max` asks for the range of the data."""
    x = lm.astype(lm.reshape(x, (x.size,)), lm.float64 if x.dtype == lm.float64 else lm.float32)
    if min == max and x.size != 0:
        min, max = lm.min(x), lm.max(x)
        op.require(lm.isfinite(min) & lm.isfinite(max), "histc: the data's range is not finite")
    elif op.dtype in HALF_DTYPES:
        min, max = op.operand(min), op.operand(max)
    widening = lm.astype(min == max, x.dtype)  # PyTorch widens an empty range by 1 each way.
    low, high = min - widening, max + widening
    inside = (x >= low) & (x <= high)
    bin_index = lm.astype(lm.where(inside, (x - low) * bins / (high - low), 0), lm.int64)
    # An infinite range gives any index. Clipping it lets the check above report the cause.
    return lm.zeros(bins, dtype=lm.int64).at[lm.clip(bin_index, 0, bins - 1)].add(inside)


def _points(x: Tensor) -> Tensor:
    return lm.reshape(x, (-1, x.shape[-1]))


@translates("_histogramdd_bin_edges")
def bin_edges(op: AtenOp, x: Tensor, bins: list[int], *, range: Any = None, **_: Any) -> Any:
    """Equal bins over `range`, which has two numbers for each dimension, or else over the data."""
    x, edges = _points(x), []
    for axis, count in enumerate(bins):
        if range is None and x.shape[0] != 0:
            low, high = lm.min(x[:, axis]), lm.max(x[:, axis])
        else:
            low, high = map(op.operand, range[2 * axis : 2 * axis + 2] if range else (0, 1))
        is_valid = lm.isfinite(low) & lm.isfinite(high) & (low <= high)
        op.require(is_valid, "histogram: the range must be finite, with min <= max")
        low, high = lm.where(low == high, low - 0.5, low), lm.where(low == high, high + 0.5, high)
        # Like PyTorch's `linspace`, it counts from the nearer end, so that both ends are exact.
        steps, width = lm.astype(lm.arange(count + 1), x.dtype), (high - low) / count
        from_low = steps < (count + 1) // 2
        edges.append(lm.where(from_low, low + width * steps, high - width * (count - steps)))
    return edges


@translates("_histogramdd_from_bin_tensors")
def from_edges(
    op: AtenOp, x: Tensor, edges: list[Tensor], *, weight: Any = None, density: bool = False
) -> Tensor:
    """Each last bin includes its upper edge."""
    x, indices = _points(x), []
    weights = lm.ones(x.shape[0], dtype=x.dtype) if weight is None else lm.reshape(weight, -1)
    for axis, own in enumerate(edges):
        weights = lm.where((x[:, axis] >= own[0]) & (x[:, axis] <= own[-1]), weights, 0)
        indices.append(lm.searchsorted(own[1:-1], x[:, axis], side="right"))
    counts = lm.zeros(op.shape, dtype=x.dtype).at[tuple(indices)].add(weights)
    if density:
        counts = counts / lm.sum(counts)
        for widths in lm.meshgrid(*map(lm.diff, edges), indexing="ij"):
            counts = counts / widths
    return counts


@translates("_histogramdd_from_bin_cts")
def from_counts(op: AtenOp, x: Tensor, bins: list[int], *, range: Any = None, **rest: Any) -> Any:
    return from_edges(op, x, bin_edges(op, x, bins, range=range), **rest)


@translates("histogram.bin_ct histogram.bins_tensor")
def histogram(op: AtenOp, x: Tensor, bins: Any = 100, *, range: Any = None, **rest: Any) -> Any:
    x = lm.reshape(x, (x.size, 1))
    edges = [bins] if isinstance(bins, Tensor) else bin_edges(op, x, [bins], range=range)
    return [from_edges(op, x, edges, **rest), *edges]
