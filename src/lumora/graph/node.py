"""The graph's data structures: `Node`, `Graph`, and the `ScanLoop` of a scan.

Nodes are immutable and hash-consed: equal nodes are one object, so common subexpressions are shared
from the start and `is` compares them. Each remembers the user's line that made it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lumora.graph.device_array import DeviceArray
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Index, Shape, Var

UNARY = ("exp2", "log2", "sin", "sqrt")
BINARY = ("add", "mul", "div", "mod", "less", "bitand")
ELEMENTWISE = (*UNARY, *BINARY, "select", "cast", "bitcast")
VIEWS = ("reshape", "permute", "broadcast", "slice", "pad", "window")
ARGUMENTS = ("input", "weight", "state")  # The leaves whose values lie in memory.
SNAPSHOT = "snapshot"  # Marks a gather that saves the elements which a scatter then overwrites.
AnyArray = Array | DeviceArray

# Errors and reports name the nearest line outside these packages.
_LIBRARY_PACKAGES = ["distributed", "graph", "linalg", "models/layers", "nn", "ops", "random"]
_LIBRARY_PACKAGES += ["runtime", "train"]
_LIBRARY_PATHS = tuple(f"{Path(__file__).parents[1] / x}{os.sep}" for x in _LIBRARY_PACKAGES)
_attributed_line: ContextVar[str] = ContextVar("attributed_line", default="")
_dtype_name = cache(str)  # NumPy is slow to format a type's name.


@cache
def _user_file(path: str) -> str | None:
    return None if path.startswith(_LIBRARY_PATHS) else os.path.basename(path)


def user_line() -> str:
    """`file:line` of the nearest caller outside Lumora's own operations, or the `SourceLine`."""
    if line := _attributed_line.get():
        return line
    frame = sys._getframe(1)
    while (file := _user_file(frame.f_code.co_filename)) is None and frame.f_back:
        frame = frame.f_back
    return f"{file}:{frame.f_lineno}"


class SourceLine:
    """Within `with SourceLine("model.py:41", "gradient"):`, new nodes and errors name that line.

    It is for code that builds nodes on behalf of a line that is not on the stack. An empty `line`
    means the caller's. A `role` follows it in brackets.
    """

    def __init__(self, line: str = "", role: str = "") -> None:
        line, suffix = line or user_line(), f" ({role})" if role else ""
        self.line = line.removesuffix(suffix) + suffix

    def __enter__(self) -> None:
        self._token = _attributed_line.set(self.line)

    def __exit__(self, *_: object) -> None:
        _attributed_line.reset(self._token)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. What `attr` holds depends on `op`:

    input            a unique object        weight, state   a `Weight`, a `State`
    const            the value's bytes      arange          the start
    reduce           (kind, axes)           permute         the new order of the axes
    slice            (starts, steps)        pad             (widths before, the fill's bytes)
    window           (axis, step, dilation) scatter         "set" or "add"
    scan             a `ScanLoop`           result          which of a scan's results it is
    call             a label, such as `("tanh",)`
    """

    op: str
    inputs: tuple[Node, ...]
    dtype: DType
    shape: Shape
    attr: Any
    line: str

    def __repr__(self) -> str:
        return f"{self.op} {self.dtype}{list(self.shape)} ({self.line})"

    def with_inputs(self, inputs: Iterable[Node]) -> Node:
        """The same operation on other inputs of the same types."""
        return make(self.op, tuple(inputs), self.dtype, self.shape, self.attr, self.line)


_interned: WeakValueDictionary[Any, Node] = WeakValueDictionary()


def make(
    op: str, inputs: tuple[Node, ...], dtype: DType, shape: Shape, attr: Any = None, line: str = ""
) -> Node:
    """The node with these fields, created if it does not exist. Nothing is checked.

    The constructors in `primitives` check their operands, and then call this.
    """
    key = (op, tuple(map(id, inputs)), dtype, shape, attr)
    node = _interned.get(key)
    if node is None:
        node = _interned[key] = Node(op, inputs, dtype, shape, attr, line or user_line())
    return node


def indices_of(node: Node) -> tuple[Node, ...]:
    """The index operands of a gather or a scatter. Other nodes have none."""
    if node.op == "gather":
        return node.inputs[1:]
    return node.inputs[2:] if node.op == "scatter" else ()


class Weight:
    """An array that a function closes over. Two views of the same memory are equal weights."""

    def __init__(self, data: AnyArray) -> None:
        self.data = data
        self._key: Any = data
        if not isinstance(data, DeviceArray):
            self._key = (data.__array_interface__["data"][0], data.shape, data.strides, data.dtype)

    @cached_property
    def array(self) -> Array:
        """The values on the host. An array on a device is copied there on first use."""
        return np.asanyarray(self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced function. `updates` pairs each assigned state with its new value.

    `conditions` pairs each size expression that must be at least zero at a call with the error
    message for when it is not.

    `checks` are computed only so that a bad index in one can fail the call. The compiler adds them.

    `data_sizes` pairs each size that depends on data with the int64 scalar that gives its value,
    each after those that it needs. The compiler never sees any: see `stages.py`.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: tuple[tuple[Node, Node], ...] = ()
    conditions: tuple[tuple[Index, str], ...] = ()
    checks: tuple[Node, ...] = ()
    data_sizes: tuple[tuple[Var, Node], ...] = ()

    @property
    def results(self) -> tuple[Node, ...]:
        """All that a call needs: outputs, each updated state and its new value, checks, sizes."""
        updates = tuple(node for pair in self.updates for node in pair)
        return self.outputs + updates + self.checks + tuple(node for _, node in self.data_sizes)

    @cached_property
    def _order(self) -> list[Node]:
        return walk(self.inputs + self.results)

    def nodes(self, deep: bool = False) -> list[Node]:
        """Every node in topological order. With `deep`, those in the bodies of scans follow."""
        bodies = [node.attr.body for node in self._order if deep and node.op == "scan"]
        return self._order + [node for body in bodies for node in body.nodes(deep)]

    def leaves(self, op: str) -> list[Node]:
        """The nodes whose operation is `op`."""
        return [node for node in self.nodes() if node.op == op]

    def __str__(self) -> str:
        numbers = {node: f"%{i}" for i, node in enumerate(self.nodes())}
        rows = [f"{numbers[n]} = {_describe(n, numbers)}  # {n.line}" for n in numbers]
        rows += [f"{size} = {numbers[node]}" for size, node in self.data_sizes]
        returned = self.results[: len(self.results) - len(self.data_sizes)]
        return "\n".join([*rows, "return " + ", ".join(numbers[n] for n in returned)])


@dataclass(frozen=True, eq=False)
class ScanLoop:
    """A scan's body. Its inputs are the carries, one row of each sequence, then what it captures.

    Its outputs are the new carries, then the rows to stack.

    If it `ends_early`, its first carry is a boolean scalar, the condition, and it stacks nothing.
    Once the condition is false, the body must leave every carry as it is, and must not fail. So the
    remaining iterations can be skipped, and a back end that runs them anyway is still correct.
    """

    body: Graph
    carries: int  # How many carries there are.
    sequences: int  # How many arrays are read a row at a time.
    length: Index  # The number of iterations.
    reverse: bool
    ends_early: bool = False


def _describe(node: Node, names: Mapping[Node, str]) -> str:
    """A node's structure as text, without its line or any weight's values."""
    attr = "" if node.op in ARGUMENTS or node.attr is None else f" {node.attr}"
    if node.op == "scan":
        loop = node.attr
        attr = f" {loop.carries, loop.sequences, loop.length, loop.reverse} {structure(loop.body)}"
        attr += " ends early" if loop.ends_early else ""
    operands = ", ".join(names[x] for x in node.inputs)
    return f"{node.op}({operands}){attr} {_dtype_name(node.dtype)}{list(node.shape)}"


def structure(graph: Graph, sizes: Iterable[Var] = ()) -> str:
    """A cache key: graphs with equal keys compile to the same plan, whatever their weights."""
    names = {node: str(i) for i, node in enumerate(graph.nodes())}
    rows = [_describe(node, names) for node in names]
    results = [names[node] for node in graph.results]
    return str((rows, results, len(graph.outputs), [size.key for size in sizes]))


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that `roots` depend on, and `roots` themselves, in topological order.

    A node for which `stop` is true is listed, but its inputs are not visited. There is no
    recursion, so a graph may be of any depth.
    """
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done or (stop and stop(node)):
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [(x, False) for x in reversed(node.inputs) if x not in done]
    return list(done)
