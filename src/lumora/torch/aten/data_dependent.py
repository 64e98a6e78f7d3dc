"""Operations whose results have a size that depends on the data, and arithmetic on those."""

import operator
from typing import Any

import torch
from torch.fx import Node

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, arguments, at_least_1d, on_axis, translates


@translates("nonzero")
def nonzero(op: AtenOp, x: Tensor) -> Tensor:
    return lm.stack(lm.nonzero(at_least_1d(x)), axis=1)[:, : x.ndim]


@translates("masked_select")
def masked_select(op: AtenOp, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = lm.broadcast_arrays(at_least_1d(x), lm.astype(mask, lm.bool))
    return x.reshape(x.size)[mask.reshape(mask.size)]


@translates("repeat_interleave.Tensor")
def repeat_interleave(op: AtenOp, counts: Tensor, *, output_size: Any = None) -> Tensor:
    """Repeats each position by its count. With `output_size`, no size depends on the data."""
    if output_size is None:
        return lm.repeat(lm.arange(counts.size), counts)
    op.require(counts >= 0, "repeat_interleave: repeats can not be negative")
    op.require(lm.sum(counts) == output_size, "repeat_interleave: output_size is not their sum")
    found = lm.searchsorted(lm.cumulative_sum(counts), lm.arange(output_size), side="right")
    return lm.minimum(found, counts.size - 1)


@translates("bincount")
def bincount(op: AtenOp, x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    op.require(x >= 0, "bincount only supports 1-d non-negative integral inputs")
    x = lm.maximum(lm.astype(x, lm.int64), 0)
    size = lm.read_size(lm.max(x + 1, initial=minlength))
    return lm.zeros(size, op.dtype).at[x].add(1 if weights is None else op.operand(weights))


def _requested_results(op: AtenOp, *results: Tensor) -> list[Tensor]:
    """PyTorch gives an empty tensor for each result that was not asked for."""
    pairs = zip(results, op.node.meta["val"], strict=False)
    return [lm.zeros(0) if _is_empty_placeholder(example) else x for x, example in pairs]


def _is_empty_placeholder(example: Any) -> bool:
    return example.ndim == 1 and type(example.shape[0]) is int and example.shape[0] == 0


@translates("_unique _unique2")
def unique(op: AtenOp, x: Tensor, *wanted: Any, **more: Any) -> list[Tensor]:
    """The values are always sorted, as PyTorch's are on the CPU."""
    found = lm.unique_all(x)
    return _requested_results(op, found.values, found.inverse_indices, found.counts)


@translates("unique_dim")
def unique_slices(op: AtenOp, x: Tensor, dim: int, *wanted: Any, **more: Any) -> list[Tensor]:
    found = lm.unique_all(x, axis=dim)
    return _requested_results(op, found.values, found.inverse_indices, found.counts)


def _has_wrong_example(node: Node) -> str:
    is_wrong = arguments(node).get("dim") == -1 and node.meta["val"][0].ndim > 1
    reason = "with dim=-1 (PyTorch traces the wrong shape for it, so use a non-negative dim)"
    return reason if is_wrong else ""


@translates("unique_consecutive", _has_wrong_example)
def unique_consecutive(
    op: AtenOp,
    x: Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Tensor]:
    rows = x.reshape(x.size) if dim is None else lm.moveaxis(x, dim, 0)
    size, positions = rows.shape[0], lm.arange(rows.shape[0])
    differs = lm.any(rows != rows[lm.maximum(positions - 1, 0)], tuple(range(1, rows.ndim)))
    is_first = differs | (positions == 0)
    (starts,) = lm.nonzero(is_first)
    counts = lm.pad(starts - size, (0, 1))[1:] + size - starts
    runs = lm.cumulative_sum(is_first, dtype=lm.int64) - 1
    if dim is None:
        return _requested_results(op, rows[starts], runs.reshape(x.shape), counts)
    return _requested_results(op, x[on_axis(dim, starts)], runs, counts)


@translates("sym_size.int sym_numel")
def size_of(op: AtenOp, x: Tensor, dim: int | None = None) -> Tensor:
    """A data-dependent size, as a weakly typed scalar. Other sizes need no rule."""
    return Tensor(lm.astype(x.size if dim is None else x.shape[dim], lm.int64).node, weak=True)


def _is_used(node: Node) -> str:
    is_only_asserted = all(x.target is operator.ge and x.args[1] == 0 for x in node.users)
    return "" if is_only_asserted else "whose value is used"


@translates("sym_storage_offset", _is_used)
def storage_offset(op: AtenOp, x: Tensor) -> int:
    """PyTorch reads a slice's offset only to assert that it is not negative."""
    return 0


@translates("python.sym_max python.sym_min")
def extreme(op: AtenOp, a: Any, b: Any) -> Tensor:
    return (lm.maximum if op.node.target is torch.sym_max else lm.minimum)(a, b)


@translates("python.sym_sum")
def total(op: AtenOp, terms: list[Any]) -> Any:
    return sum(terms)


@translates("python.sym_ite")
def if_then_else(op: AtenOp, condition: Any, a: Any, b: Any) -> Tensor:
    return Tensor(lm.where(condition, a, b).node, weak=True)


@translates("python.sym_float")
def to_float(op: AtenOp, x: Any) -> Tensor:
    return Tensor(lm.astype(x, lm.float64).node, weak=True)
