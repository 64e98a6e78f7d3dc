"""Sequences and optionals. They exist only while tracing, as Python lists and `None`."""

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.errors import BoundsError
from lumora.onnx import budget, values
from lumora.onnx.dtypes import Array, DType, UnsupportedError
from lumora.onnx.operators.shapes import split_into
from lumora.onnx.table import normalise_axis, operator, require
from lumora.onnx.tracing import GraphClosure
from lumora.onnx.values import Value

MAX_SPLIT_PARTS = budget.MAX_ITERATIONS  # Each part is traced separately, like an iteration.


def _check_position(items: list[Value], position: int, allow_end: bool = False) -> int:
    """A position made non-negative. An insertion may also be just after the last item."""
    if not -len(items) <= position < len(items) and not (allow_end and position == len(items)):
        raise BoundsError(f"position {position} is outside a sequence of {len(items)}")
    return position + len(items) if position < 0 else position


@operator("SequenceEmpty")
def empty(*, dtype: DType | None = None) -> list[Value]:
    """An empty list needs no element type, so `dtype` is ignored."""
    return []


@operator("SequenceConstruct")
def construct(*items: Value) -> list[Value]:
    return list(items)


@operator("SequenceLength")
def length(items: Value) -> Array:
    return np.array(len(items), np.int64)


@operator("SequenceAt")
def item_at(items: Value, position: int) -> Value:
    return items[_check_position(items, position)]


@operator("SequenceInsert")
def insert(items: Value, item: Value, position: int | None = None) -> list[Value]:
    index = len(items) if position is None else _check_position(items, position, allow_end=True)
    return [*items[:index], item, *items[index:]]


@operator("SequenceErase")
def erase(items: Value, position: int = -1) -> list[Value]:
    index = _check_position(items, position)
    return [*items[:index], *items[index + 1 :]]


@operator("ConcatFromSequence")
def concat(items: Value, *, axis: int, new_axis: int) -> Tensor:
    return (lm.stack if new_axis else lm.concat)([values.as_tensor(x) for x in items], axis=axis)


@operator("SplitToSequence", any_dtype=True)
def split(x: Tensor, lengths: Value = None, *, axis: int, keepdims: int) -> list[Tensor]:
    if lengths is not None and lengths.shape:
        return split_into(x, axis, values.as_sizes(lengths))
    part_length = 1 if lengths is None else values.as_number(lengths)
    count, rest = divmod(values.static_size(x.shape[normalise_axis(axis, x.ndim)]), part_length)
    if count > MAX_SPLIT_PARTS:
        problem = f"{count:,} pieces are more than the limit of {MAX_SPLIT_PARTS:,}"
        raise UnsupportedError(f"{problem}: keep them in one tensor, and use Scan or Gather")
    parts = split_into(x, axis, [part_length] * count + ([rest] if rest > 0 else []))
    return parts if keepdims or lengths is not None else [lm.squeeze(y, axis) for y in parts]


@operator("SequenceMap")
def sequence_map(
    items: Value, *others: Value, body: GraphClosure, outputs: int
) -> tuple[list[Value], ...]:
    """Unrolled. An input that is not a sequence is passed to every iteration."""
    columns = [x if isinstance(x, list) else [x] * len(items) for x in (items, *others)]
    results: list[list[Value]] = []
    for row in zip(*columns, strict=True):
        with budget.current().iteration(body.graph.size, remaining=len(items) - len(results)):
            results.append(body(*row))
    return tuple([row[i] for row in results] for i in range(outputs))


@operator("Optional")
def optional(x: Value = None, *, type: object = None) -> Value:
    """`None` needs no element type, so `type` is ignored."""
    return x


@operator("OptionalHasElement")
def has_element(x: Value = None) -> Array:
    return np.array(x is not None)


@operator("OptionalGetElement")
def element(x: Value) -> Value:
    require(x is not None, "the optional is empty")
    return x
