"""JSON as graphs. Nothing in it is believed: each node is made anew by its checking constructor.

So every view lies within its operand, or brings a condition that each call's sizes must meet, and
every gather and scatter checks its indices as it runs.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from lumora.graph import dtypes, primitives, recording
from lumora.graph import index as ix
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Index, Shape
from lumora.graph.node import BINARY, UNARY, Graph, Loop, Node, make
from lumora.graph.recording import require
from lumora.graph.tensor import State

MOST_AXES = 64
MOST_NESTED_SCANS = 16
MOST_ELEMENTS = 1 << 56  # Offsets in bytes then fit in 63 bits.
_MOST_TERMS = 64
_MOST_PRODUCTS = 1024  # Terms in a count of elements, multiplied out.
_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_OPERANDS = {**dict.fromkeys(UNARY, 1), **dict.fromkeys(BINARY, 2), "select": 3}
_LINE = re.compile(r"[\w .<>-]{1,100}:\d{1,9}")


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def integer(x: Any, low: int, high: int) -> int:
    expect(type(x) is int and low <= x <= high, f"{x!r:.30} is not from {low} to {high}")
    return int(x)


def text(x: Any) -> str:
    expect(isinstance(x, str) and len(x) <= 1000 and x.isprintable(), f"{x!r:.30} is no name")
    return str(x)


def item(items: Sequence[Any], position: Any) -> Any:
    return items[integer(position, 0, len(items) - 1)]


def dtype_of(name: Any) -> DType:
    expect(name in _DTYPES, f"there is no data type {name!r:.30}")
    return _DTYPES[name]


class Decoder:
    """`sizes` has the value of each dimension's name."""

    def __init__(
        self, tensors: Mapping[str, Array], states: Sequence[State], sizes: Mapping[str, Index]
    ) -> None:
        self._tensors, self._states, self._sizes = tensors, states, sizes

    def program(self, fields: Any) -> Graph:
        seen = recording.Recording()
        token = recording.current.set(seen)
        try:
            for margin, message in fields["conditions"]:
                require(self.size(margin), "")
                seen.conditions[self.size(margin)] = text(message)
            graph = self._graph(fields, depth=0)
        finally:
            recording.current.reset(token)
        return replace(graph, conditions=tuple(seen.conditions.items()))

    def size(self, x: Any) -> Index:
        if isinstance(x, str):
            return self._sizes[x]
        if not isinstance(x, list):
            return integer(x, -(2**63), 2**63 - 1)
        expect(len(x) <= _MOST_TERMS + 2, "a size is too large")
        op, *operands = x[0], *map(self.size, x[1:])
        if op in ("//", "%"):
            require(operands[1] - 1, "a size is divided by less than 1")
        size: Index = reduce(add, operands) if op == "+" else ix.TERMS[op](*operands)
        is_small = len(ix.parts(size)[0]) <= _MOST_TERMS and len(ix.key(size)) <= 10_000
        expect(
            is_small and -(2**63) <= ix.low(size) <= ix.high(size) < 2**63, "a size is too large"
        )
        return size

    def _shape(self, sizes: Any) -> Shape:
        expect(len(sizes) <= MOST_AXES, f"a tensor has over {MOST_AXES} axes")
        shape, elements, products = tuple(map(self.size, sizes)), 1, 1
        for size in shape:
            if ix.low(size) < 0:
                require(size, f"the size {size} is negative")
            elements *= max(ix.high(size), 1)
            products *= 1 if isinstance(size, int) else len(size.terms) + bool(size.constant)
        expect(elements <= MOST_ELEMENTS and products <= _MOST_PRODUCTS, "a tensor is too large")
        return shape

    def _graph(self, fields: Any, depth: int) -> Graph:
        nodes: list[Node] = []
        for op, inputs, name, sizes, attr, line in fields["nodes"]:
            operands = [item(nodes, position) for position in inputs]
            dtype, shape = dtype_of(name), self._shape(sizes)
            expect(all((x.op == "scan") == (op == "result") for x in operands), "a scan is misread")
            expect(not depth or op not in ("weight", "state"), "a scan's body holds an array")
            node = self._node(op, operands, dtype, shape, attr, depth)
            if (node.dtype, node.shape) != (dtype, shape):
                raise ValueError(f"node {len(nodes)} is not of the type that it states")
            expect(isinstance(line, str), "a line is not text")
            if node.line.startswith("decoding.py:") and _LINE.fullmatch(line):
                object.__setattr__(node, "line", line)  # Errors and reports name the source's.
            nodes.append(node)
        outputs = tuple(item(nodes, position) for position in fields["outputs"])
        updates = tuple((item(nodes, old), item(nodes, new)) for old, new in fields["updates"])
        graph = Graph(tuple(x for x in nodes if x.op == "input"), outputs, updates)
        expect(all(x.op != "scan" for x in graph.results), "a scan is misread")
        expect(len(dict(updates)) == len(updates), "a state is assigned twice")
        for state, new in updates:
            expect(state.op == "state" and _type(state) == _type(new), "a state changes its type")
        return graph

    def _node(
        self, op: str, operands: list[Node], dtype: DType, shape: Shape, attr: Any, depth: int
    ) -> Node:
        match op, operands:
            case "input", []:
                return primitives.placeholder(dtype, shape)
            case "weight", []:
                expect(attr.startswith("weights/"), f"{attr!r:.30} is no weight")
                return primitives.weight(self._tensors[attr])
            case "state", []:
                return item(self._states, attr)._node
            case "const", []:
                return primitives.constant(_scalar(attr, dtype), dtype)
            case "arange", []:
                return primitives.arange(shape[0], self.size(attr))
            case "reduce", [x]:
                return primitives.reduce(attr[0], x, _axes(attr[1]))
            case "cast", [x]:
                return primitives.cast(x, dtype)
            case "bitcast", [x]:
                return primitives.bitcast(x, dtype)
            case "reshape", [x]:
                return primitives.reshape(x, shape)
            case "permute", [x]:
                return primitives.permute(x, _axes(attr))
            case "broadcast", [x]:
                return primitives.broadcast(x, shape)
            case "slice", [x]:
                steps = tuple(integer(step, -MOST_ELEMENTS, MOST_ELEMENTS) for step in attr[1])
                expect(0 not in steps, "a slice has a step of 0")
                return primitives.slice_(x, tuple(map(self.size, attr[0])), shape, steps)
            case "pad", [x]:
                before = tuple(map(self.size, attr[0]))
                after = tuple(n - a - old for n, a, old in zip(shape, before, x.shape, strict=True))
                return primitives.pad(x, before, after, _scalar(attr[1], x.dtype))
            case "window", [x]:
                size, *spacing = (integer(n, 1, MOST_ELEMENTS) for n in (shape[-1], *attr[1:]))
                return primitives.window(x, integer(attr[0], 0, len(x.shape) - 1), size, *spacing)
            case "gather", [x, *indices]:
                return primitives.gather(x, _reaching(x, indices))
            case "scatter", [x, values, *indices] if attr in ("set", "add"):
                return primitives.scatter(attr, x, values, _reaching(x, indices))
            case "scan", _:
                return self._scan(operands, attr, depth + 1)
            case "result", [scan]:
                loop, row = scan.attr, item(scan.attr.body.outputs, attr)
                stacked = row.shape if attr < loop.carries else (loop.length, *row.shape)
                return make("result", (scan,), row.dtype, stacked, attr)
        expect(_OPERANDS.get(op) == len(operands), f"{op!r:.30} of {len(operands)} is no operation")
        return primitives.elementwise(op, *operands)

    def _scan(self, operands: list[Node], attr: Any, depth: int) -> Node:
        expect(depth <= MOST_NESTED_SCANS, f"scans nest over {MOST_NESTED_SCANS} deep")
        fields, carries, sequences, turns, reverse, *flags = attr
        expect(flags in ([], [True]), "a scan has unknown settings")
        body, length, ends_early = self._graph(fields, depth), self.size(turns), bool(flags)
        require(length, f"the size {length} is negative")
        carries = integer(carries, 0, len(operands))
        rows = range(carries, carries + integer(sequences, 0, len(operands) - carries))
        wanted = [
            (x.dtype, (length, *x.shape) if i in rows else x.shape)
            for i, x in enumerate(body.inputs)
        ]
        expect([*map(_type, operands)] == wanted, "a scan's operands do not fit its body")
        expect(
            [*map(_type, body.outputs[:carries])] == wanted[:carries], "a carry changes its type"
        )
        for row in body.outputs[carries:]:
            expect(ix.high(ix.count((length, *row.shape))) <= MOST_ELEMENTS, "a scan is too large")
        if ends_early:
            is_flag = carries and wanted[0] == (dtypes.bool_, ())
            expect(is_flag, "a scan's condition is not a boolean scalar")
            # The rows of the iterations that it skips would never be written.
            expect(len(body.outputs) == carries, "a scan that ends early stacks rows")
        else:
            self._shape([turns])
        loop = Loop(body, carries, len(rows), length, bool(reverse), ends_early)
        return make("scan", tuple(operands), dtypes.bool_, (), loop)


def _type(node: Node) -> tuple[DType, Shape]:
    return node.dtype, node.shape


def _axes(axes: Any) -> tuple[int, ...]:
    return tuple(integer(axis, 0, MOST_AXES) for axis in axes)


def _scalar(digits: str, dtype: DType) -> Any:
    return np.frombuffer(bytes.fromhex(digits), dtype).reshape(())[()]


def _reaching(x: Node, indices: list[Node]) -> list[Node]:
    """A bad index reads element 0, so there must be one."""
    for size in x.shape[: len(indices)]:
        if ix.low(size) < 1:
            require(size - ix.least(ix.count(indices[0].shape), 1), "an empty axis is indexed")
    return indices
