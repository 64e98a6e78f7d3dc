"""If, Loop and Scan. A loop is a scan where it can be, and is otherwise unrolled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.errors import DTypeError, ShapeError
from lumora.onnx import folding, values
from lumora.onnx.dtypes import UnsupportedError
from lumora.onnx.folding import NeedsValues
from lumora.onnx.table import operator, require
from lumora.onnx.values import Ints, Size, Value

Body: TypeAlias = Callable[..., list[Value]]
# From the carries and a row of each sequence, to the new carries and the rows to stack.
Turn: TypeAlias = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]

MOST_UNROLLED = 1024
MOST_MASKED = 1 << 16  # Turns of a loop that runs on, changing nothing, once its condition fails.
_TRUE = np.array(True)


@operator("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    """Where data decides, both branches are computed. A flag among the inputs is specialised."""
    if isinstance(condition, Tensor) and not _is_flag(condition):
        with suppress(ShapeError, DTypeError):
            return tuple(_selected(condition, then_branch(), else_branch()))
    return tuple((then_branch if values.number(condition) else else_branch)())


def _is_flag(condition: Tensor) -> bool:
    return all(x.dtype == lm.bool and x.shape in ((), (1,)) for x in folding.inputs_of(condition))


def _selected(condition: Tensor, first: Sequence[Value], second: Sequence[Value]) -> list[Tensor]:
    pairs = [(values.tensor(a), values.tensor(b)) for a, b in zip(first, second, strict=True)]
    require(all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs), "the results differ")
    return [lm.where(condition.reshape(()), a, b) for a, b in pairs]


def _scanned(turn: Turn, carries: Sequence[Value], sequences: list[Tensor]) -> list[Value] | None:
    """The last carries and the stacks, or None if the turns are not all alike."""
    varying: set[Any] = set()

    def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        varying.update(x.node for x in (*carry, *rows))
        new, outputs = turn(carry, rows)
        return [values.tensor(x) for x in new], [values.tensor(x) for x in outputs]

    try:
        last, stacks = lm.scan(step, [values.tensor(x) for x in carries], sequences)
    except NeedsValues as need:
        if varying.isdisjoint(need.inputs):
            raise
        return None
    except (ShapeError, DTypeError, UnsupportedError):
        return None  # If the fault is the model's, unrolling meets it again.
    return [*last, *stacks]


def _stacked(rows: Sequence[Sequence[Value]]) -> list[Tensor]:
    return [lm.stack([values.tensor(x) for x in column]) for column in zip(*rows, strict=True)]


def _check_unrolled(turns: int) -> None:
    if turns > MOST_UNROLLED:
        problem = "whose shapes change, or whose end is not known in advance,"
        raise UnsupportedError(f"a loop {problem} is not supported beyond {MOST_UNROLLED} turns")


@operator("Loop")
def loop(
    limit: Size | None = None, condition: Value = None, *carries: Value, body: Body
) -> tuple[Value, ...]:
    count = len(carries)

    def plain(carry: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        going, *results = body(rows[0], _TRUE, *carry)
        always = condition is None or (values.is_known(going) and values.number(going))
        require(always, "the loop may end early")
        return results[:count], results[count:]

    def masked(carry: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        going, *results = body(rows[0], _TRUE, *carry[1:])
        require(len(results) == count, "the number of rows depends on the data")
        return [*_selected(carry[0], [values.tensor(going).reshape(()), *results], carry)], []

    if limit is not None and (condition is None or folding.bounds(limit)[1] < 2**31 - 1):
        turns = [lm.arange(limit)]
        if condition is None or values.is_known(condition) or _is_flag(condition):
            starts = condition is None or values.number(condition)
            if results := _scanned(plain, carries, turns if starts else [lm.arange(0)]):
                return tuple(results)
        if condition is not None and folding.bounds(limit)[1] <= MOST_MASKED:
            first = values.tensor(condition).reshape(())
            if results := _scanned(masked, [first, *carries], turns):
                return tuple(results[1:])
    return _unrolled_loop(limit, condition, list(carries), body)


def _unrolled_loop(
    limit: Size | None, condition: Value, carries: list[Value], body: Body
) -> tuple[Value, ...]:
    most = np.inf if limit is None else values.number(values.from_sizes(limit))
    going, count, rows = condition, len(carries), list[list[Value]]()
    while len(rows) < most and (condition is None or values.number(going)):
        _check_unrolled(len(rows) + 1)
        going, *results = body(np.array(len(rows), np.int64), _TRUE, *carries)
        carries = results[:count]
        rows.append(results[count:])
    return (*carries, *_stacked(rows))


@operator("Scan")
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Value, ...]:
    count = len(inputs) - num_scan_inputs
    require(0 <= count < len(inputs), f"cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    sequences = [values.tensor(x) for x in inputs[count:]]
    sequences = [
        _flipped(lm.moveaxis(x, axis, 0), reverse)
        for x, axis, reverse in _with(sequences, scan_input_axes, scan_input_directions)
    ]
    require(len({x.shape[0] for x in sequences}) == 1, "its sequences differ in length")

    def turn(carry: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(*carry, *rows)
        return results[:count], results[count:]

    results = _scanned(turn, inputs[:count], sequences)
    if results is None:
        _check_unrolled(len(sequences[0]))
        carries, rows = list(inputs[:count]), []
        for row in zip(*sequences, strict=True):
            carries, outputs = turn(carries, list(row))
            rows.append(outputs)
        results = [*carries, *_stacked(rows)]
    stacks = _with(results[count:], scan_output_axes, scan_output_directions)
    placed = [lm.moveaxis(_flipped(x, reverse), 0, axis) for x, axis, reverse in stacks]
    return (*results[:count], *placed)


def _with(stacks: list[Tensor], axes: Ints | None, directions: Ints | None) -> list[Any]:
    zeros = [0] * len(stacks)
    return list(zip(stacks, axes or zeros, directions or zeros, strict=True))


def _flipped(x: Tensor, reverse: int) -> Tensor:
    return lm.flip(x, axis=0) if reverse else x
