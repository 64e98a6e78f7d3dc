"""Constant folding: evaluates traced values that are needed while tracing, such as shapes.

A value that involves symbolic sizes is evaluated on NumPy arrays of Python objects, one primitive
at a time, so no operator needs a second implementation for shape arithmetic. An element of such an
array is a number, a symbolic size, or None if it cannot be known until the call.
"""

import functools
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import lumora as lm
from lumora.graph import (
    Node,
    depends_on_data,
    greatest,
    high,
    interpret,
    least,
    low,
    uses_data_sizes,
    walk,
)
from lumora.onnx import budget
from lumora.onnx.dtypes import Array

VIEW_OPS = ("reshape", "permute", "broadcast", "slice")
_MAX_PARTLY_FOLDED = 128  # Elements: enough for the pads of any tensor.


class NeedsValuesError(Exception):
    """A value that is needed now depends on `inputs` of the trace. `operator` is what needs it."""

    def __init__(self, inputs: list[Node]) -> None:
        self.inputs = inputs
        self.operator = ""


def inputs_of(x: lm.Tensor) -> list[Node]:
    """The inputs of the trace that `x` depends on."""
    return [node for node in walk([x.node]) if node.op == "input"]


def is_static(shape: Any) -> bool:
    return all(isinstance(size, int) for size in shape)


def fold(x: lm.Tensor) -> Array | None:
    """The value of `x`, as an object array if it has symbolic elements. None if it is unknown."""
    nodes = walk([x.node])
    if inputs := [node for node in nodes if node.op == "input"]:
        raise NeedsValuesError(inputs)
    scans = [node for node in nodes if node.op == "scan"]
    with suppress(KeyError):  # The interpreter raises this at a symbolic size.
        return interpret([x.node], _fold_scans(scans), {})[0]
    if scans:
        return None
    values: dict[Node, Array] = {}
    for node in nodes:
        value = _evaluate(node, values) if is_static(node.shape) else None
        if value is None:
            return None
        values[node] = numeric_if_possible(value, node.dtype)
    return None if any(item is None for item in values[x.node].flat) else values[x.node]


def fold_partly(x: lm.Tensor) -> Array:
    """The elements of a small `x` as objects, with None for each that a call must compute."""

    def is_opaque(node: Node) -> bool:
        is_small = is_static(node.shape) and high(math.prod(node.shape)) <= _MAX_PARTLY_FOLDED
        return not is_small or node.op in ("input", "state", "scan", "result")

    values: dict[Node, Array] = {}
    for node in walk([x.node], stop=is_opaque):
        value = None
        if not is_opaque(node) and all(operand in values for operand in node.inputs):
            value = _evaluate(node, values)
        if value is not None:
            values[node] = numeric_if_possible(value, node.dtype)
        elif is_static(node.shape) and node.op != "scan":
            values[node] = np.broadcast_to(np.array(None), node.shape)  # type: ignore[arg-type]
    return values[x.node].astype(object)


def has_data_sizes(x: lm.Tensor) -> bool:
    """Whether `x` is computed from any size that depends on data."""
    return uses_data_sizes(x.node)


def _fold_scans(scans: list[Node]) -> dict[Node, Any]:
    """The result of each scan. Every iteration counts against the trace's budget."""
    used, results = budget.current(), dict[Node, Any]()

    def on_iteration(loop: Any) -> None:
        used.spend(iterations=1, nodes=len(loop.body.nodes()))

    for scan in scans:
        if scan not in used.folded_scans:
            used.check_room(iterations=_min_iterations(scan.attr))
            (used.folded_scans[scan],) = interpret([scan], results, {}, on_iteration)
        results[scan] = used.folded_scans[scan]
    return results


def _min_iterations(loop: Any) -> int:
    """How many iterations a scan is certain to take, those of its inner scans included."""
    if loop.ends_early:
        return 0
    inner = sum(_min_iterations(scan.attr) for scan in loop.body.leaves("scan"))
    return low(loop.length) * (1 + inner)


def numeric_if_possible(items: Array, dtype: Any) -> Array:
    """Converts an object array to `dtype`, unless it has a symbolic or unknown element."""
    if items.dtype == object and all(isinstance(item, int | float) for item in items.flat):
        return items.astype(dtype)
    return items


def _evaluate(node: Node, values: dict[Node, Array]) -> Array | None:
    """Applies one primitive to the `values` of its inputs. None means that it has no rule."""
    operands = [values[x] for x in node.inputs]
    if node.op == "call":
        return operands[0]
    if node.op == "arange":
        return np.array([node.attr + i for i in range(low(node.shape[0]))], object)
    # The interpreter can move symbolic elements, but it cannot compute with them.
    computed_with = operands[1:] if node.op in (*VIEW_OPS, "gather") else operands
    if all(x.dtype != np.dtype(object) for x in computed_with):
        with suppress(KeyError):
            return np.asarray(interpret([node], {x: values[x] for x in node.inputs}, {})[0])
        return None
    if node.op == "pad" and is_static(node.attr[0]):
        shape: Any = node.shape
        padded = np.full(shape, np.frombuffer(node.attr[1], node.dtype).item(), np.object_)
        ranges = zip(node.attr[0], operands[0].shape, strict=True)
        padded[tuple(slice(start, start + size) for start, size in ranges)] = operands[0]
        return padded
    if node.op == "reduce" and node.attr[0] in _REDUCTION_RULES:
        combine = np.frompyfunc(_REDUCTION_RULES[node.attr[0]], 2, 1)
        return np.asarray(functools.reduce(combine.reduce, node.attr[1][::-1], operands[0]), object)
    if node.op == "cast":
        return _map_elements(functools.partial(_cast, node.dtype), *operands)
    if node.op == "select" and _is_min_or_max(node):
        compared = [values[x] for x in node.inputs[0].inputs]
        if any(depends_on_data(n) for x in compared for n in x.flat if hasattr(n, "free")):
            is_minimum = node.inputs[1] is node.inputs[0].inputs[0]
            return _map_elements(_integers_only(least if is_minimum else greatest), *compared)
        operands[0] = _map_elements(_integers_only(_less_ignoring_ties), *compared)
    return _map_elements(_RULES[node.op], *operands) if node.op in _RULES else None


def _map_elements(rule: Callable[..., Any], *operands: Array) -> Array:
    return np.asarray(np.frompyfunc(rule, len(operands), 1)(*operands), object)


def _integers_only(rule: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps a rule for integers and sizes, so that a float or an unknown operand gives None."""

    def apply(a: Any, b: Any) -> Any:
        return None if any(x is None or isinstance(x, float) for x in (a, b)) else rule(a, b)

    return apply


def _less(a: Any, b: Any) -> bool | None:
    if high(a - b) < 0:
        return True
    return False if low(a - b) >= 0 else None


def _is_min_or_max(select: Node) -> bool:
    """Whether it chooses between the two values that it compares, so a tie may go either way."""
    condition, *choices = select.inputs
    return condition.op == "less" and set(condition.inputs) == set(choices)


def _less_ignoring_ties(a: Any, b: Any) -> bool | None:
    return True if high(a - b) <= 0 else _less(a, b)


def _and(a: Any, b: Any) -> Any:
    if a is False or b is False:
        return False
    return a & b if isinstance(a, int) and isinstance(b, int) else None


def _select(condition: bool | None, a: Any, b: Any) -> Any:
    if condition is None:
        return a if a == b else None
    return a if condition else b


def _cast(dtype: Any, item: Any) -> Any:
    """A symbolic size passes through a cast to any integer type that holds all of its values."""
    if isinstance(item, int | float):
        return np.array(item).astype(dtype).item()
    if item is None or dtype.kind not in "iu":
        return None
    fits = np.iinfo(dtype).min <= low(item) and high(item) <= np.iinfo(dtype).max
    return item if fits else None


def _can_divide(a: Any, b: Any) -> bool:
    """A divisor must be positive, and a symbolic one cannot divide a plain integer."""
    return low(b) > 0 and (isinstance(b, int) or not isinstance(a, int))


_RULES: dict[str, Callable[..., Any]] = {
    "add": _integers_only(operator.add),
    "mul": _integers_only(operator.mul),
    "div": _integers_only(lambda a, b: a // b if _can_divide(a, b) else None),
    "mod": _integers_only(lambda a, b: a % b if _can_divide(a, b) else None),
    "less": _integers_only(_less),
    "bitand": _and,
    "select": _select,
}
_REDUCTION_RULES = {"sum": _RULES["add"], "prod": _RULES["mul"]}
