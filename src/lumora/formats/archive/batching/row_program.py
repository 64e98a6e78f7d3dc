"""Rewriting a graph for a batch as the program that each of its rows runs.

The rewrite starts at the outputs, whose layouts are known, and works back. Each kind of node has a
rule that says in which layout it reads each operand, or that all rows read the whole operand. An
input must end up being read in its own layout. Where no rule applies, the rows may interact.

This is not `graph.rewrite`, which goes from the inputs forward and visits each node once: here the
readers decide a node's layout, and one node may be needed in several.
"""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from lumora.formats.archive.batching import patterns, queries
from lumora.formats.archive.batching.layouts import BatchSize, RowLayout
from lumora.formats.archive.batching.queries import DependentRowsError, RowQuery, RowRule, RowValue
from lumora.formats.archive.batching.ranges import SymbolicRange, SymbolicRanges
from lumora.graph import dtypes, primitives
from lumora.graph import index as ix
from lumora.graph.index import Index, Shape, Var
from lumora.graph.node import ELEMENTWISE, VIEWS, Graph, Node, ScanLoop, Weight, make, walk

_BodyKey = tuple[Node, queries.ScanBody | None, RowLayout | None]
_POSITION = "a value depends on the row's position, as arange over the rows and random draws do"


def row_program(
    graph: Graph, rows: Var, inputs: Sequence[RowLayout | None], outputs: Sequence[RowLayout | None]
) -> list[Node]:
    """One row's part of each output. An input node's attribute is its position among the inputs."""
    if rows.high == 1:  # The only row is the whole of every tensor.
        inputs, outputs = [None] * len(inputs), [None] * len(outputs)
    rules, answers = _RowRules(BatchSize(rows), graph, inputs), dict[RowQuery, Any]()
    return [
        _stepless(queries.solve(RowQuery(node, layout, None), rules.rule_for, answers), node)
        for node, layout in zip(graph.outputs, outputs, strict=True)
    ]


def _stepless(row: RowValue, reader: Node) -> Node:
    """The node of a value that `reader` uses as data, so it must not grow with the row's number."""
    if row.step != 0:
        raise DependentRowsError(_POSITION, reader)
    return row.node


def _runs_across(node: Node) -> DependentRowsError:
    name = "scan" if node.op == "result" else node.op
    article = "an" if name[0] in "aeiou" else "a"
    return DependentRowsError(f"{article} {name} runs across them", node)


def _like(node: Node, inputs: Sequence[Node], shape: Shape, attr: Any = None) -> Node:
    """The same operation with other inputs and another shape, and perhaps another attribute."""
    attr = node.attr if attr is None else attr
    return make(node.op, tuple(inputs), node.dtype, shape, attr, node.line)


class _RowRules:
    """A rule for each kind of node. In each, `shape` is that of one row's part of the node."""

    def __init__(self, batch: BatchSize, graph: Graph, layouts: Sequence[RowLayout | None]) -> None:
        self._batch, self._ranges = batch, SymbolicRanges()
        self._inputs = {x: (i, layouts[i]) for i, x in enumerate(graph.inputs)}
        self._bodies: dict[_BodyKey, queries.ScanBody] = {}

    def rule_for(self, query: RowQuery, reader: Node) -> RowRule:
        node, layout, body = query
        if (shape := self._batch.row_shape(node.shape, layout)) is None:
            raise _runs_across(reader)
        if 0 in shape:
            return RowValue(primitives.broadcast(primitives.constant(0, node.dtype), shape))
        if simpler := patterns.simplified(node):
            return (yield query.operand(simpler, layout))
        if node.op in ELEMENTWISE:
            return (yield from self._elementwise(query, shape))
        if node.op in (*VIEWS, "reduce"):
            source_layout, attr = self._source_layout(node, layout)
            row = yield query.operand(node.inputs[0], source_layout)
            # Other views only move elements, so an index stays an index.
            source = _stepless(row, node) if node.op in ("pad", "reduce") else row.node
            return row._replace(node=_like(node, [source], shape, attr))
        match node.op:
            case "input" if body:
                return (yield from self._body_input(query, body, shape))
            case "input" if self._inputs[node][1] == layout:
                return RowValue(_like(node, [], shape, self._inputs[node][0]))
            case "arange":
                return self._arange(node, layout, shape)
            case "const" | "weight" | "state" if layout is None:
                return RowValue(node)
            case "weight" if layout:
                return self._weight(node, layout, shape, reader)
            case "gather":
                return (yield from self._gather(query, shape))
            case "scatter":
                return (yield from self._scatter(query, shape))
            case "result":
                return (yield from self._scan_result(query, shape))
        raise _runs_across(reader)

    # Views and reductions.

    def _source_layout(self, node: Node, layout: RowLayout | None) -> tuple[RowLayout | None, Any]:
        """The layout in which a view or a reduction reads, and its attribute for one row."""
        if node.op in ("slice", "pad"):
            return layout, (self._row_offsets(node, layout), node.attr[1])
        if layout is None:
            return None, node.attr
        source, axis = node.inputs[0].shape, layout.axis
        match node.op:
            case "reshape":
                if found := self._batch.before_reshape(layout, node.shape, source):
                    return found, None
                raise _runs_across(node)
            case "broadcast":
                axis -= len(node.shape) - len(source)
                if axis < 0 or source[axis] == 1:
                    return None, None
            case "permute":
                axis = node.attr[axis]
            case "reduce":
                axis = [i for i in range(len(source)) if i not in node.attr[1]][axis]
            case "window" if axis in (node.attr[0], len(source)):
                raise _runs_across(node)
        return layout._replace(axis=axis), node.attr

    def _row_offsets(self, node: Node, layout: RowLayout | None) -> Shape:
        """A slice's starts or a pad's leading widths, for one row. Only whole blocks may move."""
        offsets = list(node.attr[0])
        if layout:
            axis = layout.axis
            offset = self._batch.whole_blocks(offsets[axis], layout)
            size = self._batch.whole_blocks(node.inputs[0].shape[axis], layout)
            if offset is None or size is None or (node.op == "slice" and node.attr[1][axis] != 1):
                raise _runs_across(node)
            offsets[axis] = offset
        if self._batch.appears_in(*offsets):
            raise DependentRowsError(f"a {node.op} depends on the number of rows", node)
        return tuple(offsets)

    # Indices that grow with the row's number, as in `x[arange(rows), i]`.

    def _arange(self, node: Node, layout: RowLayout | None, shape: Shape) -> RowValue:
        if self._batch.appears_in(node.attr):
            raise DependentRowsError("the number of rows is used as a value", node)
        if layout is None:
            return RowValue(node)
        spans_blocks = shape[0] != layout.inner
        if spans_blocks and node.attr != 0:
            raise DependentRowsError(_POSITION, node)
        return self._without_overflow(RowValue(_like(node, [], shape), layout.inner, spans_blocks))

    def _weight(self, node: Node, layout: RowLayout, shape: Shape, reader: Node) -> RowValue:
        """In a bucket of one size, tracing may have folded a fill or an `arange` into a weight."""
        run = layout.inner * ix.count(shape[layout.axis + 1 :])
        rows = node.attr.array.reshape(-1, self._batch.max, run)
        first, step = rows[:, :1], 0
        if node.dtype in (dtypes.int32, dtypes.int64):
            step = int(rows[0, 1, 0]) - int(rows[0, 0, 0])
            offsets = np.arange(self._batch.max, dtype=object)[:, None] * step
            is_regular = (rows == first + offsets).all()
        else:
            is_regular = rows.tobytes() == np.broadcast_to(first, rows.shape).tobytes()
        if not is_regular:
            raise DependentRowsError(_POSITION, reader)
        return RowValue(_like(node, [], shape, Weight(first.reshape(shape))), step)

    def _without_overflow(self, index: RowValue) -> RowValue:
        """`index`, provided that its value fits its data type even in the last row."""
        low, high = self._ranges.of(index.node)
        # Where an index spans blocks, a block of the batch is that many times as long.
        growth = (high + 1 if index.spans_blocks else index.step) * (self._batch.max - 1)
        values = SymbolicRange(low + min(ix.low(growth), 0), high + max(ix.high(growth), 0))
        if not values.fits(index.node.dtype):
            raise DependentRowsError(_POSITION, index.node)
        return index

    def _stays_in_own_row(self, index: RowValue) -> bool:
        """Whether row `r` points into row `r` of an axis whose `inner` is the index's step."""
        if ix.low(index.step) < 1:
            return False
        return index.spans_blocks or self._ranges.of(index.node).is_within(0, index.step - 1)

    def _elementwise(self, query: RowQuery, shape: Shape) -> RowRule:
        node, layout, _ = query
        if (tested := patterns.index_tested_for_sign(node)) is not None:
            row = yield query.operand(tested, layout)
            if ix.low(row.step) >= 0 and ix.low(self._ranges.of(row.node).low) >= 0:
                return row
        if layout and (limit := self._block_limit(node, layout)) is not None:
            position = yield query.operand(node.inputs[0], layout)
            if position.step == layout.inner and self._stays_in_own_row(position):
                return RowValue(_like(node, [position.node, patterns.filled(limit, shape)], shape))
        rows = []
        for operand in node.inputs:
            rows.append((yield query.operand(operand, layout)))
        result = _like(node, [row.node for row in rows], shape)
        if all(row.step == 0 for row in rows):
            return RowValue(result)
        return self._without_overflow(self._index_arithmetic(node, result, rows))

    def _block_limit(self, node: Node, layout: RowLayout) -> Index | None:
        """One row's limit, if `node` is `arange < limit` and only tells whole blocks apart.

        Concatenating batches end to end makes such a test.
        """
        limit = patterns.position_limit(node)
        return None if limit is None else self._batch.whole_blocks(limit, layout)

    def _index_arithmetic(self, node: Node, result: Node, rows: list[RowValue]) -> RowValue:
        """An index with a step may be cast, added to, or multiplied by a constant."""
        if node.op == "cast" and node.dtype in dtypes.INTEGERS:
            return rows[0]._replace(node=result)
        is_linear = not any(row.spans_blocks for row in rows)
        if is_linear and node.op == "add":
            return RowValue(result, rows[0].step + rows[1].step)
        if is_linear and node.op == "mul":
            for index, factor in (rows, rows[::-1]):
                low, high = self._ranges.of(factor.node)
                if factor.step == 0 and low == high:
                    return RowValue(result, index.step * low)
        raise DependentRowsError(_POSITION, node)

    # Gathers and scatters.

    def _gather(self, query: RowQuery, shape: Shape) -> RowRule:
        """The rows are along the table's trailing axes, or along those of the indices.

        In the second case the table is shared, unless one index picks each row's own part of it.
        """
        node, index_layout, _ = query
        table, *indices = node.inputs
        if patterns.is_assertion(node):
            yield from self._check_assertion(query)
            return RowValue(primitives.broadcast(primitives.constant(True, node.dtype), shape))
        index_rank, table_layout = len(indices[0].shape), None
        if index_layout and index_layout.axis >= index_rank:
            table_layout, index_layout = index_layout.shifted(len(indices) - index_rank), None
        row_indices = []
        for axis, index in enumerate(indices):
            row = yield query.operand(index, index_layout)
            row_indices.append(row.node)
            if row.step != 0:
                if table_layout or not self._stays_in_own_row(row):
                    raise _runs_across(node)
                table_layout = RowLayout(axis, row.step)
                if self._batch.whole_blocks(table.shape[axis], table_layout) is None:
                    raise DependentRowsError(_POSITION, node)
        row_table = _stepless((yield query.operand(table, table_layout)), node)
        return RowValue(_like(node, [row_table, *row_indices], shape))

    def _check_assertion(self, query: RowQuery) -> Generator[RowQuery, RowValue, None]:
        """An assertion may read all rows, if it fails just when some row would fail it alone."""
        for claim in patterns.claims(query.node):
            refusals = []
            for layout in (*self._batch.likely_layouts(claim.shape), None):
                try:
                    _stepless((yield query.operand(claim, layout)), claim)
                    break
                except DependentRowsError as error:
                    refusals.append(error)
            else:
                raise refusals[0]

    def _scatter(self, query: RowQuery, shape: Shape) -> RowRule:
        """The rows are along axes that are not indexed, or each row writes only to itself."""
        node, layout, _ = query
        base, values, *indices = node.inputs
        index_layout, values_layout, row_axis = None, None, None
        if layout and layout.axis >= len(indices):
            values_layout = layout.shifted(len(indices[0].shape) - len(indices))
        elif layout:
            row_axis = layout.axis
            index_layout = values_layout = yield from self._writer_layout(query, layout)
        operands = [_stepless((yield query.operand(base, layout)), node)]
        operands.append(_stepless((yield query.operand(values, values_layout)), node))
        for axis, index in enumerate(indices):
            row = yield query.operand(index, index_layout)
            operands.append(row.node if axis == row_axis else _stepless(row, node))
        return RowValue(_like(node, operands, shape))

    def _writer_layout(
        self, query: RowQuery, layout: RowLayout
    ) -> Generator[RowQuery, RowValue, RowLayout]:
        """The layout of a scatter's indices in which each row writes only to itself."""
        index = query.node.inputs[2 + layout.axis]
        for candidate in self._batch.likely_layouts(index.shape, layout.inner):
            try:
                row = yield query.operand(index, candidate)
            except DependentRowsError:
                continue
            if row.step == layout.inner and self._stays_in_own_row(row):
                return candidate
        raise _runs_across(query.node)

    # Scans.

    def _body_input(self, query: RowQuery, body: queries.ScanBody, shape: Shape) -> RowRule:
        """A new placeholder. `_row_scan` later connects it to an operand of the scan."""
        loop, position = body.scan.attr, body.positions[query.node]
        if position < loop.carries and body.over_rows:
            raise _runs_across(body.scan)
        placeholder = _like(query.node, [], shape, object())
        body.origins[placeholder] = position, query.layout
        if position < loop.carries + loop.sequences:
            return RowValue(placeholder)
        # What the body captures is the same in every iteration, so an index stays an index.
        captured = yield body.operand(position, query.layout)
        self._ranges.alias(placeholder, captured.node)
        return captured._replace(node=placeholder)

    def _scan_result(self, query: RowQuery, shape: Shape) -> RowRule:
        """A final carry, or the stacked outputs of all iterations."""
        node, layout, outer = query
        scan, over_rows = node.inputs[0], None
        loop, length = scan.attr, scan.attr.length
        is_carry = node.attr < loop.carries
        if layout and not is_carry:
            if layout.axis == 0:
                layout, over_rows, length = None, layout, shape[0]
            else:
                layout = layout.shifted(-1)
        if self._batch.appears_in(length):
            raise _runs_across(scan)
        key = scan, outer, over_rows
        if key not in self._bodies:
            self._bodies[key] = queries.ScanBody(*key)
        source = (loop.body.inputs if is_carry else loop.body.outputs)[node.attr]
        wanted = _stepless((yield RowQuery(source, layout, self._bodies[key])), scan)
        row_scan = (yield from _row_scan(self._bodies[key], length, wanted, is_carry)).node
        row_loop = row_scan.attr
        position = row_loop.body.inputs.index(wanted) if is_carry else row_loop.carries
        return RowValue(_like(node, [row_scan], shape, position))


def _row_scan(body: queries.ScanBody, length: Index, wanted: Node, is_carry: bool) -> RowRule:
    """A scan for one row that computes `wanted`, with only the carries that this needs.

    Each carry that is reached has a next value, which may in turn reach more carries.
    """
    scan, loop = body.scan, body.scan.attr
    # These map each placeholder of the new body to its operand.
    carries, sequences, captured = dict[Node, Node](), dict[Node, Node](), dict[Node, Node]()
    outputs: list[Node] = []
    pending, seen = [wanted], set[Node]()
    if loop.ends_early:  # All rows must share the condition, which stays the first carry.
        pending.append((yield RowQuery(loop.body.inputs[0], None, body)).node)
    while pending:
        reached = [x for x in walk([pending.pop()], stop=seen.__contains__) if x not in seen]
        seen.update(reached)
        for placeholder in filter(body.origins.__contains__, reached):
            position, layout = body.origins[placeholder]
            operand = yield body.operand(position, layout)
            if position < loop.carries:
                carries[placeholder] = _stepless(operand, scan)
                next_value = yield RowQuery(loop.body.outputs[position], layout, body)
                outputs.append(_stepless(next_value, scan))
                pending.append(next_value.node)
            elif position < loop.carries + loop.sequences:
                sequences[placeholder] = _stepless(operand, scan)
            else:
                captured[placeholder] = operand.node
    operands = carries | sequences | captured
    graph = Graph(tuple(operands), tuple(outputs if is_carry else [*outputs, wanted]))
    row_loop = ScanLoop(graph, len(carries), len(sequences), length, loop.reverse, loop.ends_early)
    return RowValue(_like(scan, list(operands.values()), (), row_loop))
