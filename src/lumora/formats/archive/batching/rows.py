"""From a graph for a batch to the program that each of its rows runs, or to why there is none.

The walk starts at the outputs, whose layouts are known. A node's index map says in which layout it
reads each operand, or that all rows read the whole of it. An input must be read in its own layout.
"""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from lumora.formats.archive.batching import patterns
from lumora.formats.archive.batching.bounds import Bounds, Interval, range_of
from lumora.formats.archive.batching.layouts import Batch, Layout
from lumora.formats.archive.batching.requests import (
    Answers,
    Body,
    Request,
    Row,
    RowsMeetError,
    Rule,
    crossing,
    solve,
)
from lumora.graph import dtypes, primitives
from lumora.graph import index as ix
from lumora.graph.index import Index, Shape, Var
from lumora.graph.node import ELEMENTWISE, VIEWS, Graph, Loop, Node, Weight, make, walk

_POSITION = "a value depends on the row's position, as arange over the rows and random draws do"


def row_program(
    graph: Graph, rows: Var, inputs: Sequence[Layout | None], outputs: Sequence[Layout | None]
) -> list[Node]:
    """One row's part of each output. An input node's attribute is its position among the inputs."""
    if rows.high == 1:  # The only row is the whole of every tensor.
        inputs, outputs = [None] * len(inputs), [None] * len(outputs)
    rewriter = _Rewriter(Batch(rows), graph, inputs)
    requests = [Request(*pair, None) for pair in zip(graph.outputs, outputs, strict=True)]
    done: Answers = {}
    return [_plain(solve(x, rewriter.rewrite, done), x.node) for x in requests]


def _plain(row: Row, reader: Node) -> Node:
    if row.step != 0:
        raise RowsMeetError(_POSITION, reader)
    return row.node


def _like(node: Node, inputs: Sequence[Node], shape: Shape, attr: Any = None) -> Node:
    attr = node.attr if attr is None else attr
    return make(node.op, tuple(inputs), node.dtype, shape, attr, node.line)


class _Rewriter:
    def __init__(self, batch: Batch, graph: Graph, layouts: Sequence[Layout | None]) -> None:
        self._batch, self._bounds = batch, Bounds()
        self._inputs = {x: (i, layouts[i]) for i, x in enumerate(graph.inputs)}
        self._bodies: dict[tuple[Node, Body | None, Layout | None], Body] = {}

    def rewrite(self, request: Request, reader: Node) -> Rule:
        node = request.node
        if (shape := self._batch.row_shape(node.shape, request.layout)) is None:
            raise crossing(reader)
        if 0 in shape:
            return Row(primitives.broadcast(primitives.constant(0, node.dtype), shape))
        if simpler := patterns.simplified(node):
            return (yield request._replace(node=simpler))
        if node.op in ELEMENTWISE:
            return (yield from self._elementwise(request, shape))
        if node.op in (*VIEWS, "reduce"):
            layout, attr = self._operand_layout(node, request.layout)
            row = yield request.read(node.inputs[0], layout)
            operand = _plain(row, node) if node.op in ("pad", "reduce") else row.node
            return row._replace(node=_like(node, [operand], shape, attr))
        match node.op:
            case "input" if request.body:
                return (yield from self._body_input(request, request.body, shape))
            case "input":
                position, layout = self._inputs[node]
                if layout != request.layout:
                    raise crossing(reader)
                return Row(_like(node, [], shape, position))
            case "arange":
                return self._arange(node, request.layout, shape)
            case "const" | "weight" | "state" if request.layout is None:
                return Row(node)
            case "weight" if request.layout:
                return self._weight(node, request.layout, shape, reader)
            case "gather":
                return (yield from self._gather(request, shape))
            case "scatter":
                return (yield from self._scatter(request, shape))
            case "result":
                return (yield from self._scan_result(request, shape))
        raise crossing(reader)

    def _operand_layout(self, node: Node, layout: Layout | None) -> tuple[Layout | None, Any]:
        """How a view or a reduction reads its operand, and its attribute for one row."""
        if node.op in ("slice", "pad"):
            return layout, (self._offsets(node, layout), node.attr[1])
        if layout is None:
            return None, node.attr
        source, axis = node.inputs[0].shape, layout.axis
        match node.op:
            case "reshape":
                if found := self._batch.before_reshape(layout, node.shape, source):
                    return found, None
                raise crossing(node)
            case "broadcast":
                axis -= len(node.shape) - len(source)
                if axis < 0 or source[axis] == 1:
                    return None, None
            case "permute":
                axis = node.attr[axis]
            case "reduce":
                axis = [i for i in range(len(source)) if i not in node.attr[1]][axis]
            case "window" if axis in (node.attr[0], len(source)):
                raise crossing(node)
        return layout._replace(axis=axis), node.attr

    def _offsets(self, node: Node, layout: Layout | None) -> Shape:
        """Where a slice starts, or what a pad puts first. Both may only move whole blocks."""
        offsets = list(node.attr[0])
        if layout:
            axis = layout.axis
            offset = self._batch.whole_blocks(offsets[axis], layout)
            size = self._batch.whole_blocks(node.inputs[0].shape[axis], layout)
            if offset is None or size is None or (node.op == "slice" and node.attr[1][axis] != 1):
                raise crossing(node)
            offsets[axis] = offset
        if self._batch.is_in(*offsets):
            raise RowsMeetError(f"a {node.op} depends on the number of rows", node)
        return tuple(offsets)

    def _arange(self, node: Node, layout: Layout | None, shape: Shape) -> Row:
        if self._batch.is_in(node.attr):
            raise RowsMeetError("the number of rows is used as a value", node)
        if layout is None:
            return Row(node)
        spans_blocks = shape[0] != layout.inner
        if spans_blocks and node.attr != 0:
            raise RowsMeetError(_POSITION, node)
        return self._index(Row(_like(node, [], shape), layout.inner, spans_blocks))

    def _weight(self, node: Node, layout: Layout, shape: Shape, reader: Node) -> Row:
        """In a bucket of one size, a fill or a range may have been worked out while tracing."""
        run = layout.inner * ix.count(shape[layout.axis + 1 :])
        parts = node.attr.array.reshape(-1, self._batch.most, run)
        first, step = parts[:, :1], 0
        if node.dtype in (dtypes.int32, dtypes.int64):
            step = int(parts[0, 1, 0]) - int(parts[0, 0, 0])
            offsets = np.arange(self._batch.most, dtype=object)[:, None] * step
            is_regular = (parts == first + offsets).all()
        else:
            is_regular = parts.tobytes() == np.broadcast_to(first, parts.shape).tobytes()
        if not is_regular:
            raise RowsMeetError(_POSITION, reader)
        return Row(_like(node, [], shape, Weight(first.reshape(shape))), step)

    def _index(self, row: Row) -> Row:
        """`row`, if no row's value wraps round."""
        low, high = self._bounds(row.node)
        # Where an index spans blocks, a block of the batch is that many times as long.
        reach = (high + 1 if row.spans_blocks else row.step) * (self._batch.most - 1)
        values = Interval(low + min(ix.low(reach), 0), high + max(ix.high(reach), 0))
        if not values.is_within(*range_of(row.node.dtype)):
            raise RowsMeetError(_POSITION, row.node)
        return row

    def _elementwise(self, request: Request, shape: Shape) -> Rule:
        node, layout = request.node, request.layout
        if (tested := patterns.index_tested_for_sign(node)) is not None:
            row = yield request.read(tested, layout)
            if ix.low(row.step) >= 0 and ix.low(self._bounds(row.node).low) >= 0:
                return row
        if layout and (limit := self._block_limit(node, layout)) is not None:
            position = yield request.read(node.inputs[0], layout)
            if position.step == layout.inner and self._finds_own_row(position):
                return Row(_like(node, [position.node, patterns.filled(limit, shape)], shape))
        rows = []
        for operand in node.inputs:
            rows.append((yield request.read(operand, layout)))
        result = _like(node, [row.node for row in rows], shape)
        if all(row.step == 0 for row in rows):
            return Row(result)
        if node.op == "cast" and node.dtype in dtypes.INTEGERS:
            return self._index(rows[0]._replace(node=result))
        if any(row.spans_blocks for row in rows):
            raise RowsMeetError(_POSITION, node)
        if node.op == "add":
            return self._index(Row(result, rows[0].step + rows[1].step))
        for index, factor in (rows, rows[::-1]) if node.op == "mul" else ():
            low, high = self._bounds(factor.node)
            if factor.step == 0 and low == high:
                return self._index(Row(result, index.step * low))
        raise RowsMeetError(_POSITION, node)

    def _block_limit(self, node: Node, layout: Layout) -> Index | None:
        """Joining batches end to end tests `position < limit`, which only tells blocks apart."""
        limit = patterns.size_in(node.inputs[1]) if node.op == "less" else None
        if limit is None or not patterns.is_range(node.inputs[0]):
            return None
        return self._batch.whole_blocks(limit, layout)

    def _finds_own_row(self, index: Row) -> bool:
        """Whether row `r` points into row `r` of an axis whose `inner` is the index's step."""
        if ix.low(index.step) < 1:
            return False
        return index.spans_blocks or self._bounds(index.node).is_within(0, index.step - 1)

    def _gather(self, request: Request, shape: Shape) -> Rule:
        node, layout = request.node, request.layout
        table, *indices = node.inputs
        if patterns.is_assertion(node):
            yield from self._assertion(request)
            return Row(primitives.broadcast(primitives.constant(True, node.dtype), shape))
        rank, table_layout = len(indices[0].shape), None
        if layout and layout.axis >= rank:
            table_layout = layout._replace(axis=layout.axis - rank + len(indices))
            layout = None
        picked = []
        for axis, index in enumerate(indices):
            row = yield request.read(index, layout)
            picked.append(row.node)
            if row.step != 0:
                size = table.shape[axis]
                if table_layout or not self._finds_own_row(row):
                    raise crossing(node)
                table_layout = Layout(axis, row.step)
                if self._batch.whole_blocks(size, table_layout) is None:
                    raise RowsMeetError(_POSITION, node)
        values = _plain((yield request.read(table, table_layout)), node)
        return Row(_like(node, [values, *picked], shape))

    def _assertion(self, request: Request) -> Generator[Request, Row, None]:
        """It may look at all rows, if it fails whenever one of them would fail it alone."""
        for claim in patterns.claims(request.node):
            failure = None
            for layout in (*self._batch.likely_layouts(claim.shape), None):
                try:
                    _plain((yield request.read(claim, layout)), claim)
                    break
                except RowsMeetError as error:
                    failure = failure or error
            else:
                assert failure
                raise failure

    def _scatter(self, request: Request, shape: Shape) -> Rule:
        node, layout = request.node, request.layout
        base, values, *indices = node.inputs
        index_layout, values_layout, own_axis = None, None, None
        if layout and layout.axis >= len(indices):
            values_layout = layout._replace(axis=layout.axis - len(indices) + len(indices[0].shape))
        elif layout:
            own_axis = layout.axis
            index_layout = values_layout = yield from self._writer_layout(request, layout)
        operands = [_plain((yield request.read(base, layout)), node)]
        operands.append(_plain((yield request.read(values, values_layout)), node))
        for axis, index in enumerate(indices):
            row = yield request.read(index, index_layout)
            operands.append(row.node if axis == own_axis else _plain(row, node))
        return Row(_like(node, operands, shape))

    def _writer_layout(self, request: Request, layout: Layout) -> Generator[Request, Row, Layout]:
        """The layout of a scatter's indices in which each row writes to itself alone."""
        index = request.node.inputs[2 + layout.axis]
        for candidate in self._batch.likely_layouts(index.shape, layout.inner):
            try:
                row = yield request.read(index, candidate)
            except RowsMeetError:
                continue
            if row.step == layout.inner and self._finds_own_row(row):
                return candidate
        raise crossing(request.node)

    def _body_input(self, request: Request, body: Body, shape: Shape) -> Rule:
        loop, position = body.scan.attr, body.positions[request.node]
        if position < loop.carries and body.over_rows:
            raise crossing(body.scan)
        stand_in = _like(request.node, [], shape, object())
        body.origins[stand_in] = position, request.layout
        if position < loop.carries + loop.sequences:
            return Row(stand_in)
        # What the body captures is the same in every iteration, so an index stays an index.
        captured = yield body.operand(position, request.layout)
        self._bounds.equate(stand_in, captured.node)
        return captured._replace(node=stand_in)

    def _scan_result(self, request: Request, shape: Shape) -> Rule:
        """A scan for one row, with just the carries that this result needs."""
        node, layout = request.node, request.layout
        scan, over_rows = node.inputs[0], None
        loop, length = scan.attr, scan.attr.length
        is_carry = node.attr < loop.carries
        if layout and not is_carry:
            if layout.axis == 0:
                layout, over_rows, length = None, layout, shape[0]
            else:
                layout = layout._replace(axis=layout.axis - 1)
        if self._batch.is_in(length):
            raise crossing(scan)
        key = scan, request.body, over_rows
        if key not in self._bodies:
            self._bodies[key] = Body(*key)
        body = self._bodies[key]

        source = (loop.body.inputs if is_carry else loop.body.outputs)[node.attr]
        wanted = _plain((yield Request(source, layout, body)), scan)
        # What the scan is given for each input of its body, and what follows each carry.
        carries, sequences, captured = dict[Node, Node](), dict[Node, Node](), dict[Node, Node]()
        following: list[Node] = []
        pending, seen = [wanted], set[Node]()
        if loop.ends_early:  # All rows must share the condition, which stays the first carry.
            pending.append((yield Request(loop.body.inputs[0], None, body)).node)
        while pending:
            reached = [x for x in walk([pending.pop()], seen.__contains__) if x not in seen]
            seen.update(reached)
            for stand_in in filter(body.origins.__contains__, reached):
                position, own = body.origins[stand_in]
                given = yield body.operand(position, own)
                if position < loop.carries:
                    carries[stand_in] = _plain(given, scan)
                    new = yield Request(loop.body.outputs[position], own, body)
                    following.append(_plain(new, scan))
                    pending.append(new.node)
                elif position < loop.carries + loop.sequences:
                    sequences[stand_in] = _plain(given, scan)
                else:
                    captured[stand_in] = given.node

        operands, results = carries | sequences | captured, following + [wanted] * (not is_carry)
        graph = Graph(tuple(operands), tuple(results))
        row_loop = Loop(graph, len(carries), len(sequences), length, loop.reverse, loop.ends_early)
        row_scan = _like(scan, [*operands.values()], (), row_loop)
        position = [*carries].index(wanted) if is_carry else len(carries)
        return Row(_like(node, [row_scan], shape, position))
