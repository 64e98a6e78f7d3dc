"""Graph nodes: immutable, shared when equal, and aware of the user's line that made them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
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
ARGUMENTS = ("input", "weight", "state")
SNAPSHOT = "snapshot"  # Marks a gather that saves the elements which a scatter then overwrites.
AnyArray = Array | DeviceArray

_MACHINERY = ("graph", "linalg", "ops", "random", "runtime")
_INTERNAL = tuple(f"{Path(__file__).parents[1]}{os.sep}{x}{os.sep}" for x in _MACHINERY)
_name = cache(str)  # NumPy works a type's name out anew each time.


@cache
def _user_file(path: str) -> str | None:
    return None if path.startswith(_INTERNAL) else os.path.basename(path)


def user_line() -> str:
    """`file:line` of the nearest caller outside the graph's own machinery."""
    frame = sys._getframe(1)
    while (file := _user_file(frame.f_code.co_filename)) is None and frame.f_back:
        frame = frame.f_back
    return f"{file}:{frame.f_lineno}"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. `attr` holds its settings: axes, a constant, a weight, a scan's body."""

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


_nodes: WeakValueDictionary[Any, Node] = WeakValueDictionary()


def make(
    op: str, inputs: tuple[Node, ...], dtype: DType, shape: Shape, attr: Any = None, line: str = ""
) -> Node:
    """The one node with these fields."""
    key = (op, tuple(map(id, inputs)), dtype, shape, attr)
    node = _nodes.get(key)
    if node is None:
        node = _nodes[key] = Node(op, inputs, dtype, shape, attr, line or user_line())
    return node


class Weight:
    """An array that the program holds. Two views of the same elements are one weight."""

    def __init__(self, held: AnyArray) -> None:
        self.held = held
        self._key: Any = held
        if not isinstance(held, DeviceArray):
            self._key = (held.__array_interface__["data"][0], held.shape, held.strides, held.dtype)

    @cached_property
    def array(self) -> Array:
        """The values on the host. A device's result is copied there when it is first wanted."""
        return np.asanyarray(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced function. `updates` pairs each changed state with its new value.

    Every `conditions` entry must be at least zero for the sizes of a call; its text says why.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: tuple[tuple[Node, Node], ...] = ()
    conditions: tuple[tuple[Index, str], ...] = ()

    @property
    def results(self) -> tuple[Node, ...]:
        return self.outputs + tuple(node for pair in self.updates for node in pair)

    @cached_property
    def _order(self) -> list[Node]:
        return walk(self.inputs + self.results)

    def nodes(self, deep: bool = False) -> list[Node]:
        """Every node, each after its inputs. With `deep`, those in scans' bodies follow."""
        bodies = [node.attr.body for node in self._order if deep and node.op == "scan"]
        return self._order + [node for body in bodies for node in body.nodes(deep)]

    def leaves(self, op: str) -> list[Node]:
        return [node for node in self.nodes() if node.op == op]

    def __str__(self) -> str:
        numbers = {node: f"%{i}" for i, node in enumerate(self.nodes())}
        rows = [f"{numbers[n]} = {describe(n, numbers)}  # {n.line}" for n in numbers]
        return "\n".join([*rows, "return " + ", ".join(numbers[n] for n in self.results)])


@dataclass(frozen=True, eq=False)
class Loop:
    """A scan's body. Its inputs are the carries, one row of each sequence, then what it captures.

    Its outputs are the new carries, then the rows to stack.

    If it `ends_early`, its first carry is a boolean scalar, the condition, and it stacks nothing.
    Once the condition is false, the body must leave every carry as it is, and must not fail. So the
    remaining iterations can be skipped, and whatever runs them all the same is still right.
    """

    body: Graph
    carries: int
    sequences: int
    length: Index
    reverse: bool
    ends_early: bool = False


def describe(node: Node, names: Mapping[Node, str]) -> str:
    """A node's structure as text, without its line or any weight's values."""
    attr = "" if node.op in ARGUMENTS or node.attr is None else f" {node.attr}"
    if node.op == "scan":
        loop = node.attr
        attr = f" {loop.carries, loop.sequences, loop.length, loop.reverse} {structure(loop.body)}"
        attr += " ends early" * loop.ends_early
    operands = ", ".join(names[x] for x in node.inputs)
    return f"{node.op}({operands}){attr} {_name(node.dtype)}{list(node.shape)}"


def structure(graph: Graph, sizes: Iterable[Var] = ()) -> str:
    """Text that is equal for graphs that compile to the same plan."""
    names = {node: str(i) for i, node in enumerate(graph.nodes())}
    rows = [describe(node, names) for node in names]
    results = [names[node] for node in graph.results]
    return str((rows, results, len(graph.outputs), [size.key for size in sizes]))


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes under `roots`, inputs first, without recursion and without entering `stop`s."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered or (stop and stop(node)):
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [(x, False) for x in reversed(node.inputs) if x not in done]
    return list(done)
