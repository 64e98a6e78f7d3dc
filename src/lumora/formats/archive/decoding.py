"""Decoding a file's JSON into graphs, which is the inverse of `encoding.py`.

The JSON is untrusted, so each node is rebuilt by the constructor that checks its operands. Every
view then lies within its operand, or brings a condition that each call's sizes must meet, and every
gather and scatter checks its indices as it runs.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from lumora.formats.archive import validation
from lumora.formats.archive.validation import MAX_AXES, MAX_ELEMENTS, as_int, expect, item_at
from lumora.graph import depends_on_data, dtypes, primitives, recording
from lumora.graph import index as ix
from lumora.graph.data_sizes import MAX_DATA_SIZE, DataSize
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Index, Shape, Var
from lumora.graph.node import BINARY, UNARY, Graph, Node, ScanLoop, make, walk
from lumora.graph.recording import require
from lumora.graph.stages import sizes_in
from lumora.graph.tensor import State

# These limits keep recursion shallow, and arithmetic on symbolic sizes quick.
_MAX_SCAN_DEPTH = 16
_MAX_SIZE_TERMS = 64
_MAX_DATA_SIZES = 10_000
_MAX_SIZE_TEXT = 10_000
_MAX_COUNT_TERMS = 1024  # In a tensor's number of elements, multiplied out.
_ARITY = {**dict.fromkeys(UNARY, 1), **dict.fromkeys(BINARY, 2), "select": 3}
_SOURCE_LINE = re.compile(r"[\w .<>:/'()\[\]-]{1,200}")  # No control characters reach a terminal.


class GraphDecoder:
    """Decodes one bucket's graph. `sizes` has each dimension's symbolic size, by name."""

    def __init__(
        self, tensors: Mapping[str, Array], states: Sequence[State], sizes: Mapping[str, Index]
    ) -> None:
        self._tensors, self._states, self._sizes = tensors, states, dict(sizes)

    def decode(self, fields: Any) -> Graph:
        """The graph has the file's conditions on sizes, and any more that its nodes need."""
        for name, limit, _ in fields.get("data_sizes", ()):
            size = DataSize(int(name.removeprefix("data_size")), as_int(limit, 1, MAX_DATA_SIZE))
            expect(size.name == name and name not in self._sizes, "a data size has a bad name")
            self._sizes[name] = size.index
        recorded = recording.Recording()
        token = recording.current.set(recorded)
        try:
            for margin, message in fields["conditions"]:
                require(self._size(margin), "")
                recorded.conditions[self._size(margin)] = validation.as_text(message)
            graph = self._graph(fields, depth=0)
        finally:
            recording.current.reset(token)
        return replace(graph, conditions=tuple(recorded.conditions.items()))

    def _size(self, x: Any) -> Index:
        """A number, a dimension's name, or `[operator, *operands]`."""
        if isinstance(x, str):
            return self._sizes[x]
        if not isinstance(x, list):
            return as_int(x, -(2**63), 2**63 - 1)
        expect(len(x) <= _MAX_SIZE_TERMS + 2, "a size is too large")
        op, *operands = x[0], *map(self._size, x[1:])
        if op in ("//", "%"):
            require(operands[1] - 1, "a size is divided by less than 1")
        size: Index = (
            sum(operands[1:], operands[0]) if op == "+" else ix.NONLINEAR_OPS[op](*operands)
        )
        is_short = len(ix.parts(size)[0]) <= _MAX_SIZE_TERMS and len(ix.key(size)) <= _MAX_SIZE_TEXT
        fits_int64 = -(2**63) <= ix.low(size) <= ix.high(size) < 2**63
        # Those that depend on data are checked once their buckets are known.
        expect(is_short and (fits_int64 or depends_on_data(size)), "a size is too large")
        return size

    def _shape(self, sizes: Any) -> Shape:
        expect(len(sizes) <= MAX_AXES, f"a tensor has over {MAX_AXES} axes")
        shape = tuple(map(self._size, sizes))
        for size in shape:
            if ix.low(size) < 0:
                require(size, f"the size {size} is negative")
        elements = prod(max(validation.bound_before_data(size), 1) for size in shape)
        terms = prod(len(n.terms) + bool(n.constant) for n in shape if not isinstance(n, int))
        expect(elements <= MAX_ELEMENTS and terms <= _MAX_COUNT_TERMS, "a tensor is too large")
        return shape

    def _graph(self, fields: Any, depth: int) -> Graph:
        """`depth` is the number of scans that the graph is inside."""
        nodes: list[Node] = []
        for op, inputs, name, sizes, attr, line in fields["nodes"]:
            operands = [item_at(nodes, position) for position in inputs]
            dtype, shape = validation.as_dtype(name), self._shape(sizes)
            # A `result` node reads only a scan, and nothing else reads one.
            expect(all((x.op == "scan") == (op == "result") for x in operands), "a scan is misread")
            expect(not depth or op not in ("weight", "state"), "a scan's body holds an array")
            node = self._node(op, operands, dtype, shape, attr, depth)
            if (node.dtype, node.shape) != (dtype, shape):
                raise ValueError(f"node {len(nodes)} is not of the type that it states")
            expect(isinstance(line, str), "a line is not text")
            # A new node gets the line that it was traced at, for errors and reports to show.
            if node.line.startswith("decoding.py:") and _SOURCE_LINE.fullmatch(line):
                object.__setattr__(node, "line", line)
            nodes.append(node)
        outputs = tuple(item_at(nodes, position) for position in fields["outputs"])
        updates = tuple(
            (item_at(nodes, old), item_at(nodes, new)) for old, new in fields["updates"]
        )
        graph = Graph(tuple(x for x in nodes if x.op == "input"), outputs, updates)
        if listed := fields.get("data_sizes"):
            expect(not depth, "a scan's body has a data size")
            sizes = [(*ix.free(self._sizes[name]), item_at(nodes, i)) for name, _, i in listed]
            graph = replace(graph, data_sizes=_in_order(sizes))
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
                expect(attr.startswith("weights/"), f"{attr!r:.30} is not a weight")
                return primitives.weight(self._tensors[attr])
            case "state", []:
                return item_at(self._states, attr).value.node
            case "const", []:
                return primitives.constant(_scalar(attr, dtype), dtype)
            case "arange", []:
                return primitives.arange(shape[0], self._size(attr))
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
                steps = tuple(as_int(step, -MAX_ELEMENTS, MAX_ELEMENTS) for step in attr[1])
                expect(0 not in steps, "a slice has a step of 0")
                return primitives.slice_(x, tuple(map(self._size, attr[0])), shape, steps)
            case "pad", [x]:
                before = tuple(map(self._size, attr[0]))
                after = tuple(n - a - old for n, a, old in zip(shape, before, x.shape, strict=True))
                return primitives.pad(x, before, after, _scalar(attr[1], x.dtype))
            case "window", [x]:
                size, *spacing = (as_int(n, 1) for n in (shape[-1], *attr[1:]))
                return primitives.window(x, as_int(attr[0], 0, len(x.shape) - 1), size, *spacing)
            case "gather", [x, *indices]:
                return primitives.gather(x, _nonempty_indexed(x, indices))
            case "scatter", [x, values, *indices] if attr in ("set", "add"):
                return primitives.scatter(attr, x, values, _nonempty_indexed(x, indices))
            case "scan", _:
                return self._scan(operands, attr, depth + 1)
            case "result", [scan]:
                loop, row = scan.attr, item_at(scan.attr.body.outputs, attr)
                stacked = row.shape if attr < loop.carries else (loop.length, *row.shape)
                return make("result", (scan,), row.dtype, stacked, attr)
        arity = len(operands)
        expect(_ARITY.get(op) == arity, f"there is no operation {op!r:.30} of arity {arity}")
        return primitives.elementwise(op, *operands)

    def _scan(self, operands: list[Node], attr: Any, depth: int) -> Node:
        """`scan` has no constructor that checks a `ScanLoop` against its operands, so this does."""
        expect(depth <= _MAX_SCAN_DEPTH, f"scans nest over {_MAX_SCAN_DEPTH} deep")
        fields, carries, sequences, iterations, reverse, *flags = attr
        expect(flags in ([], [True]), "a scan has unknown settings")
        body, length, ends_early = self._graph(fields, depth), self._size(iterations), bool(flags)
        require(length, f"the size {length} is negative")
        carries = as_int(carries, 0, len(operands))
        scanned = range(carries, carries + as_int(sequences, 0, len(operands) - carries))
        wanted = [
            (x.dtype, (length, *x.shape) if i in scanned else x.shape)
            for i, x in enumerate(body.inputs)
        ]
        expect([*map(_type, operands)] == wanted, "a scan's operands do not fit its body")
        new_carries = [*map(_type, body.outputs[:carries])]
        expect(new_carries == wanted[:carries], "a carry changes its type")
        for row in body.outputs[carries:]:
            elements = prod(map(validation.bound_before_data, (length, *row.shape)))
            expect(elements <= MAX_ELEMENTS, "a scan is too large")
        if ends_early:
            is_flag = carries and wanted[0] == (dtypes.bool_, ())
            expect(is_flag, "a scan's condition is not a boolean scalar")
            # The rows of the iterations that it skips would never be written.
            expect(len(body.outputs) == carries, "a scan that ends early stacks rows")
        else:
            self._shape([iterations])  # It has the limits of a tensor's axis.
        loop = ScanLoop(body, carries, len(scanned), length, bool(reverse), ends_early)
        return make("scan", tuple(operands), dtypes.bool_, (), loop)


def _in_order(sizes: list[Any]) -> tuple[tuple[Var, Node], ...]:
    """Each data size is an integer scalar that needs only the ones before it."""
    expect(len(sizes) <= _MAX_DATA_SIZES, f"a graph has over {_MAX_DATA_SIZES:,} data sizes")
    unknown, seen = {size for size, _ in sizes}, set[Node]()
    for size, value in sizes:
        expect(_type(value) == (dtypes.int64, ()), "a data size is not an integer")
        nodes = [x for x in walk([value], stop=seen.__contains__) if x not in seen]
        used = {var for x in nodes for n in sizes_in(x) for var in ix.free(n)}
        expect(unknown.isdisjoint(used), "a data size is used before it is known")
        seen.update(nodes)
        unknown.remove(size)
    return tuple(sizes)


def _type(node: Node) -> tuple[DType, Shape]:
    return node.dtype, node.shape


def _axes(axes: Any) -> tuple[int, ...]:
    return tuple(as_int(axis, 0, MAX_AXES) for axis in axes)


def _scalar(digits: str, dtype: DType) -> Any:
    return np.frombuffer(bytes.fromhex(digits), dtype).reshape(())[()]


def _nonempty_indexed(x: Node, indices: list[Node]) -> list[Node]:
    """Require that the axes which `indices` select from are not empty: a bad index reads 0."""
    for size in x.shape[: len(indices)]:
        if ix.low(size) < 1 and not depends_on_data(size):  # A stage checks its own.
            require(size - ix.least(ix.count(indices[0].shape), 1), "an empty axis is indexed")
    return indices
