"""If, Loop and Scan.

A loop becomes an `lm.scan` if all its iterations have the same shapes, and is otherwise unrolled.
The functions that try a scan return None when it is not possible.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.errors import BoundsError, DTypeError, ShapeError
from lumora.graph import Node, ending_early, greatest, high, low
from lumora.onnx import budget, trace_state, values
from lumora.onnx.dtypes import UnsupportedError
from lumora.onnx.folding import NeedsValuesError, has_data_sizes, inputs_of
from lumora.onnx.parsing import ParsedGraph
from lumora.onnx.predication import index_error, predicate_branch, predicate_loop_body
from lumora.onnx.table import operator, require
from lumora.onnx.tracing import GraphClosure
from lumora.onnx.values import Ints, Size, Value, as_number, as_tensor

# Takes the carries and a row of each sequence. Gives the new carries, then the rows to stack.
Iteration: TypeAlias = Callable[[list[Tensor], list[Tensor]], list[Value]]

MAX_UNROLLED = 1024  # Iterations of one loop. Each adds a copy of the body to the program.
# Exporters write a `while` loop with a huge trip count, such as the largest int32 or int64.
_WHILE_TRIP_COUNT, _NO_TRIP_COUNT = 2**31 - 1, 2**63 - 1
_BRANCHES_DIFFER = "its branches give results of different shapes or types"
_TRUE = np.array(True)
_scan_body_inputs: WeakSet[Node] = WeakSet()  # The carries and rows of the scans being traced.


class _MayEndEarlyError(Exception):
    """A loop that was traced as a `for` loop has a condition that is not always true."""


@operator("If")
def branch(
    condition: Value, *, then_branch: GraphClosure, else_branch: GraphClosure
) -> tuple[Value, ...]:
    """If data decides, both branches are computed. Otherwise only the chosen one is traced."""
    if isinstance(condition, Tensor) and not _is_input_flag(condition):
        try:
            return tuple(_both_branches(condition.reshape(()), then_branch, else_branch))
        except (ShapeError, DTypeError):
            if has_data_sizes(condition):  # No trace could tell which branch is taken.
                raise
        budget.current().spend(iterations=1)  # In nested branches, each retry doubles the work.
    return tuple(then_branch() if as_number(condition) else else_branch())


def _is_input_flag(condition: Tensor) -> bool:
    """Whether it depends only on boolean scalar inputs of the model. Those are specialised."""
    return not has_data_sizes(condition) and all(
        x.dtype == lm.bool and x.shape in ((), (1,)) and x not in _scan_body_inputs
        for x in inputs_of(condition)
    )


def _both_branches(
    condition: Tensor, then_branch: GraphClosure, else_branch: GraphClosure
) -> list[Tensor]:
    def trace(body: GraphClosure, taken: Tensor) -> list[Tensor]:
        return predicate_branch([as_tensor(x) for x in body()], body.captured, taken)

    # A constant index that is out of range raises now, but must fail only if its branch is taken.
    try:
        if_true = trace(then_branch, condition)
    except BoundsError:
        if_false = trace(else_branch, ~condition)
        return _select_each(condition, [index_error(x, condition) for x in if_false], if_false)
    try:
        if_false = trace(else_branch, ~condition)
    except BoundsError:
        if_false = [index_error(x, ~condition) for x in if_true]
    pairs = [_resized_alike(condition, *pair) for pair in zip(if_true, if_false, strict=True)]
    return _select_each(condition, [a for a, _ in pairs], [b for _, b in pairs])


def _resized_alike(condition: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both results, padded or cropped to the shape of the one that `condition` chooses."""
    if a.shape == b.shape or a.ndim != b.ndim:
        return a, b
    require(inputs_of(condition) or has_data_sizes(condition), _BRANCHES_DIFFER)
    shape = [
        m if m == n else values.read_size(lm.where(condition, m, n), high(greatest(m, n)))
        for m, n in zip(a.shape, b.shape, strict=True)
    ]

    def resized(x: Tensor) -> Tensor:
        widths = [(0, greatest(new - old, 0)) for old, new in zip(x.shape, shape, strict=True)]
        return lm.broadcast_to(lm.pad(x, widths)[tuple(map(slice, shape))], shape)

    return resized(a), resized(b)


def _select_each(condition: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
    pairs = list(zip(if_true, if_false, strict=True))
    require(all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs), _BRANCHES_DIFFER)
    return [lm.where(condition, a, b) for a, b in pairs]


def _try_scan(
    iteration: Iteration,
    body: GraphClosure,
    carries: Sequence[Value],
    sequences: list[Tensor],
    length: Size,
    ends_early: bool = False,
) -> list[Tensor] | None:
    """The final carries, then the stacked rows. If it `ends_early`, carry 0 is its condition."""
    body_inputs: set[Node] = set()
    starts = None if low(length) > 0 else lm.asarray(length) > 0
    if ends_early and not _is_constant_true(carries[0]):
        starts = as_tensor(carries[0]) & (True if starts is None else starts)

    def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        body_inputs.update(x.node for x in (*carry, *rows))
        _scan_body_inputs.update(body_inputs)
        draws = trace_state.current().draws
        results = [as_tensor(x) for x in iteration(carry, rows)]
        require(
            length == 0 or trace_state.current().draws == draws,
            "a loop that draws random numbers must be unrolled",
        )
        continues = carry[0] if ends_early else None
        results = predicate_loop_body(results, body.captured, body_inputs, starts, continues)
        if continues is not None:  # After the exit, an iteration must change nothing.
            require(len(results) == len(carry), "the number of rows depends on the data")
            results = _select_each(continues, results, carry)
        return results[: len(carry)], results[len(carry) :]

    try:
        with budget.current().iteration(body.graph.size):
            final, stacks = lm.scan(step, [as_tensor(x) for x in carries], sequences, length)
    except NeedsValuesError as need:
        if body_inputs.isdisjoint(need.inputs):
            raise
        return None  # The body needs a carry's value, which unrolling may provide.
    except budget.TooLargeError:
        raise
    except (BoundsError, ShapeError, DTypeError, UnsupportedError):
        return None  # If the model is at fault, unrolling raises the same error.
    return ending_early(final) if ends_early else [*final, *stacks]


def _stack_rows(rows: Sequence[Sequence[Value]]) -> list[Tensor]:
    """Turns a list of outputs for each iteration into one stacked tensor for each output."""
    return [lm.stack([as_tensor(x) for x in column]) for column in zip(*rows, strict=True)]


def _check_unrolled(iterations: int) -> None:
    if iterations > MAX_UNROLLED:
        raise UnsupportedError(
            f"this loop has no end, or must be unrolled because its shapes change, which is not "
            f"supported beyond {MAX_UNROLLED:,} iterations: keep its shapes fixed, or run the "
            "loop outside the model"
        )


def _is_constant_true(condition: Value) -> bool:
    return isinstance(condition, np.ndarray) and bool(as_number(condition))


@operator("Loop")
def loop(
    trip_count: Size | None = None, condition: Value = None, *carries: Value, body: GraphClosure
) -> tuple[Value, ...]:
    """The body maps `(iteration, condition, *carries)` to `(condition, *carries, *rows)`."""
    # `arange` turns a negative count into 0.
    length = _NO_TRIP_COUNT if trip_count is None else lm.arange(trip_count).shape[0]
    results = _loop_as_scan(length, condition, carries, body)
    return tuple(results or _unroll_loop(values.static_size(length), condition, [*carries], body))


def _loop_as_scan(
    length: Size, condition: Value, carries: Sequence[Value], body: GraphClosure
) -> list[Tensor] | None:
    if condition is None:  # The body's condition is then ignored.
        return None if length == _NO_TRIP_COUNT else _for_loop(length, carries, body)
    if not values.is_constant(condition) and not _is_input_flag(as_tensor(condition)):
        return _while_loop(length, as_tensor(condition).reshape(()), carries, body)
    if length == 0 or not as_number(condition):
        return _for_loop(0, carries, body)
    if high(length) < _WHILE_TRIP_COUNT:
        with suppress(_MayEndEarlyError):
            return _for_loop(length, carries, body, has_condition=True)
    return _while_loop(length, _TRUE, carries, body)


def _for_loop(
    length: Size, carries: Sequence[Value], body: GraphClosure, has_condition: bool = False
) -> list[Tensor] | None:
    def iteration(carry: list[Tensor], rows: list[Tensor]) -> list[Value]:
        continues, *results = body(rows[0], _TRUE, *carry)
        if has_condition and not _is_constant_true(continues):
            raise _MayEndEarlyError
        # With no iterations only the rows' types matter, so the carries' shapes may differ.
        return [*carry, *results[len(carry) :]] if length == 0 else results

    return _try_scan(iteration, body, carries, [lm.arange(length)], length)


def _while_loop(
    length: Size, condition: Value, carries: Sequence[Value], body: GraphClosure
) -> list[Tensor] | None:
    """The iteration number is a carry, since an `arange` of a huge `length` would need memory."""

    def iteration(carry: list[Tensor], rows: list[Tensor]) -> list[Value]:
        is_running, number, *body_carries = carry
        try:
            continues, *results = body(number, _TRUE, *body_carries)
        except BoundsError:  # A constant index is out of range, which matters only if it runs.
            continues, results = index_error(is_running, when=is_running), body_carries
        has_end = high(length) < _WHILE_TRIP_COUNT or not _is_constant_true(continues)
        require(has_end, "the loop never ends")
        return [as_tensor(continues).reshape(()), number + 1, *results]

    initial = [condition, np.array(0, np.int64), *carries]
    results = _try_scan(iteration, body, initial, [], length, ends_early=True)
    return None if results is None else results[2:]


def _unroll_loop(
    length: int, condition: Value, carries: list[Value], body: GraphClosure
) -> list[Value]:
    """Traces one iteration after another. It tells the budget how many more are certain to come."""
    graph, carry_count, has_condition = body.graph, len(carries), condition is not None
    varying_inputs = [*graph.inputs[:1], *graph.inputs[2:]]
    is_condition_invariant = graph.dependencies(graph.outputs[0]).isdisjoint(varying_inputs)
    is_nested = graph.has_subgraphs or budget.current().repeats > 1
    min_length = 1 if has_condition else length
    rows: list[list[Value]] = []
    while len(rows) < length and (not has_condition or as_number(condition)):
        if has_condition and is_condition_invariant and rows:  # It was true, and will stay so.
            min_length = length
        elif has_condition and not is_condition_invariant and is_nested and not rows:
            min_length = _predict_length(length, carries, body)
        remaining = max(min_length - len(rows), 1)
        _check_unrolled(len(rows) + remaining)
        with budget.current().iteration(graph.size, remaining):
            condition, *results = body(np.array(len(rows), np.int64), _TRUE, *carries)
        carries = results[:carry_count]
        if has_condition and isinstance(condition, Tensor):
            # Otherwise folding each condition would evaluate all the earlier iterations again.
            carries = [values.precompute(x) if isinstance(x, Tensor) else x for x in carries]
        rows.append(results[carry_count:])
    return [*carries, *_stack_rows(rows)]


def _predict_length(length: int, carries: list[Value], body: GraphClosure) -> int:
    """How many iterations a loop that starts is certain to take, judging by its counters.

    This runs only the nodes that decide the condition, so that a nest of loops that is too large
    can be refused before it is unrolled.
    """
    counters = body.pruned(_condition_dependencies(body.graph, len(carries)))
    if counters.graph.has_subgraphs:
        return 1
    # One iteration past a limit is enough to refuse the loop.
    allowed = min(MAX_UNROLLED, budget.MAX_ITERATIONS // budget.current().repeats)
    length = min(length, allowed + 1)
    for count in range(1, length):
        continues, *results = counters(np.array(count - 1, np.int64), _TRUE, *carries)
        if not _is_constant_true(continues):
            return count
        carries = results[: len(carries)]
    return length


def _condition_dependencies(body: ParsedGraph, carry_count: int) -> set[str]:
    """The names in a loop's body that its condition depends on, now or in a later iteration."""
    updates = dict(zip(body.inputs[2:], body.outputs[1 : 1 + carry_count], strict=False))
    needed = body.dependencies(body.outputs[0])
    while carried := needed & updates.keys():
        needed.update(*(body.dependencies(updates.pop(name)) for name in carried))
    return needed - {""}


@operator("Scan")
def scan(
    *inputs: Value,
    body: GraphClosure,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Value, ...]:
    """The inputs are the carries, then the sequences. The outputs are the carries, then stacks."""
    count = len(inputs) - num_scan_inputs
    require(0 <= count < len(inputs), f"cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    carries = list(inputs[:count])
    sequences = [
        _flip_if(reverse, lm.moveaxis(as_tensor(x), axis, 0))
        for x, axis, reverse in _zip_layouts(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    require(len({x.shape[0] for x in sequences}) == 1, "its sequences differ in length")
    length = sequences[0].shape[0]
    results = _try_scan(lambda carry, rows: body(*carry, *rows), body, carries, sequences, length)
    if results is None:
        results = _unroll_scan(carries, sequences, body)
    layouts = _zip_layouts(results[count:], scan_output_axes, scan_output_directions)
    stacks = [lm.moveaxis(_flip_if(reverse, x), 0, axis) for x, axis, reverse in layouts]
    return (*results[:count], *stacks)


def _unroll_scan(carries: list[Value], sequences: list[Tensor], body: GraphClosure) -> list[Value]:
    count, length, rows = len(carries), len(sequences[0]), list[list[Value]]()
    _check_unrolled(length)
    for row in zip(*sequences, strict=True):
        with budget.current().iteration(body.graph.size, remaining=length - len(rows)):
            results = body(*carries, *row)
        carries = results[:count]
        rows.append(results[count:])
    return [*carries, *_stack_rows(rows)]


def _zip_layouts(items: Sequence[Value], axes: Ints | None, directions: Ints | None) -> list[Any]:
    """Each item with its scan axis and its direction, which both default to 0."""
    zeros = [0] * len(items)
    return list(zip(items, axes or zeros, directions or zeros, strict=True))


def _flip_if(reverse: int, x: Tensor) -> Tensor:
    return lm.flip(x, axis=0) if reverse else x
