"""One rank's graph, along one axis of the mesh: smaller nodes, with exchanges between them.

The rank's place is a weight and not a constant. So all ranks have graphs of the same structure,
which they cut at the same nodes and compile only once.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import lumora as lm
from lumora.distributed import rules
from lumora.distributed.exchanges import stacked, summed
from lumora.distributed.layouts import (
    PARTIAL,
    WHOLE,
    Axis,
    Cut,
    Layout,
    Shape,
    Split,
    local_shape,
    part,
)
from lumora.distributed.propagation import Propagation
from lumora.distributed.rules import Way
from lumora.graph import Graph, Node, make, primitives


class Partitioned(NamedTuple):
    graph: Graph
    inputs: list[Layout]
    states: dict[lm.State, Layout]


def partition(graph: Graph, axis: Axis, placed: Mapping[lm.State, Layout]) -> Partitioned:
    """Outputs are whole. A state keeps the layout that it was `placed` in by an earlier program."""
    states, changed = graph.leaves("state"), [state for state, _ in graph.updates]
    roots, count = [*graph.outputs, *(new for _, new in graph.updates)], len(graph.outputs)
    given = {x: placed[x.attr] for x in states if x.attr in placed}
    if len(given) < len(states):  # Each takes the layout in which it is read, or else written.
        trial = Propagation(roots, given, axis)
        trial.demand([WHOLE] * count + [given.get(x) for x in changed])
        written = {x: trial.natural(new) for x, new in graph.updates if x not in trial.ways}
        written = {x: layout for x, layout in written.items() if layout is not PARTIAL}
        given = {x: trial.settled(x) for x in states} | written | given
    plan = Propagation(roots, given, axis)
    plan.demand([WHOLE] * count + [given[x] for x in changed])
    builder = _Builder(plan, axis)
    inputs, results = builder.build(graph.inputs)
    updates = zip((builder.leaf(x) for x in changed), results[count:], strict=True)
    local = replace(graph, inputs=inputs, outputs=results[:count], updates=tuple(updates))
    return Partitioned(
        local, [*map(plan.settled, graph.inputs)], {x.attr: given[x] for x in states}
    )


@cache
def _place(axis: Axis) -> Node:
    return primitives.weight(np.array(axis.place, np.int64))


def _filled(value: object, like: Node) -> Node:
    return primitives.broadcast(primitives.constant(value, like.dtype), like.shape)


def _arithmetic(op: str, x: Node, y: Node | int) -> Node:
    other = _filled(y, x) if isinstance(y, int) else primitives.broadcast(y, x.shape)
    return primitives.elementwise(op, x, other)


def _only(is_kept: Node, x: Node) -> Node:
    """Elsewhere it is -0, the one number that leaves every sum as it is."""
    spread = primitives.reshape(is_kept, is_kept.shape + (1,) * (len(x.shape) - len(is_kept.shape)))
    return primitives.elementwise(
        "select", primitives.broadcast(spread, x.shape), x, _filled(-0.0, x)
    )


class _Builder:
    def __init__(self, plan: Propagation, axis: Axis) -> None:
        self._plan, self._axis, self._ranks = plan, axis, axis.ranks
        self._made: dict[Node, dict[Layout, Node]] = {}

    def build(self, inputs: tuple[Node, ...]) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
        plan = self._plan
        for node in plan.order:
            self._made[node] = {way.result: self._local(node, way) for way in plan.ways[node]}
        pairs = zip(plan.roots, plan.wanted, strict=True)
        return tuple(map(self.leaf, inputs)), tuple(self._get(x, to or WHOLE) for x, to in pairs)

    def leaf(self, node: Node) -> Node:
        shape = local_shape(node.shape, self._plan.settled(node), self._ranks)
        return make(node.op, (), node.dtype, shape, node.attr, node.line)

    def _get(self, node: Node, layout: Layout) -> Node:
        made = self._made[node]
        if layout not in made:
            if WHOLE not in made:
                made[WHOLE] = self._whole(*next(iter(made.items())), node.shape)
            made[layout] = self._from_whole(made[WHOLE], layout)
        return made[layout]

    def _whole(self, layout: Layout, x: Node, shape: Shape) -> Node:
        if not isinstance(layout, Split):
            return summed(x, self._axis.name)
        dealt, at = layout.dealt(shape, self._ranks), layout.axis + 1
        every = stacked(x, self._axis.name, self._ranks)
        every = primitives.reshape(every, (self._ranks, *dealt[:at], *dealt[at + 1 :]))
        order = (*range(1, at + 1), 0, *range(at + 1, len(dealt)))
        return primitives.reshape(primitives.permute(every, order), shape)

    def _from_whole(self, x: Node, layout: Layout) -> Node:
        if not isinstance(layout, Split):
            is_kept = layout is WHOLE or rules.is_zeros(x)
            return x if is_kept else _only(_arithmetic("less", _place(self._axis), 1), x)
        dealt, at = primitives.reshape(x, layout.dealt(x.shape, self._ranks)), layout.axis + 1
        order = (at, *range(at), *range(at + 1, len(dealt.shape)))
        own = primitives.gather(primitives.permute(dealt, order), [_place(self._axis)])
        return primitives.reshape(own, local_shape(x.shape, layout, self._ranks))

    def _local(self, node: Node, way: Way) -> Node:
        operands = [self._get(*pair) for pair in zip(node.inputs, way.operands, strict=True)]
        layout, attr = way.result, node.attr
        shape = local_shape(node.shape, layout, self._ranks)
        if self._plan.wish(node):
            return operands[0]
        if node.op == "scan":
            inputs, outputs = _Builder(self._plan.bodies[node], self._axis).build(attr.body.inputs)
            attr = replace(attr, body=Graph(inputs, outputs))
        elif node.op == "reduce" and layout is WHOLE and way.operands[0] is not WHOLE:
            own = primitives.reduce(attr[0], operands[0], attr[1])
            return primitives.reduce(attr[0], stacked(own, self._axis.name, self._ranks), [0])
        elif node.op in ("gather", "scatter"):
            return self._indexing(node, way, operands, shape)
        elif isinstance(layout, Split):
            if node.op == "weight":
                return primitives.weight(part(attr.array, [Cut(self._axis, layout)]))
            if node.op == "arange":
                return self._counted(node, layout)
            if node.op in ("slice", "pad"):
                attr = local_shape(attr[0], layout, self._ranks), attr[1]
        return make(node.op, tuple(operands), node.dtype, shape, attr, node.line)

    def _counted(self, node: Node, split: Split) -> Node:
        own = primitives.arange(node.shape[0] // self._ranks)
        passed = _arithmetic("mul", _arithmetic("div", own, split.block), self._ranks - 1)
        blocks = _arithmetic("add", passed, _place(self._axis))
        shifted = primitives.arange(own.shape[0], node.attr)
        return _arithmetic("add", shifted, _arithmetic("mul", blocks, split.block))

    def _indexing(self, node: Node, way: Way, operands: list[Node], shape: Shape) -> Node:
        """If the table is split along an axis that is indexed, that index is made local."""
        split, first = way.operands[0], len(operands) - len(rules.indices_of(node))
        is_own = None
        if isinstance(split, Split) and (at := first + split.axis) < len(operands):
            index, followed = operands[at], rules.followed_axes(node)[split.axis]
            if followed is None:
                size = node.inputs[0].shape[split.axis]
                operands[at], is_own = self._own_index(index, size, split.block)
            else:
                size = index.shape[followed]
                column = (size, *[1] * (len(index.shape) - followed - 1))
                counter = primitives.reshape(primitives.arange(size), column)
                operands[at] = primitives.broadcast(counter, index.shape)
        if is_own and node.op == "scatter":
            operands[1] = _only(is_own, operands[1])
        local = make(node.op, tuple(operands), node.dtype, shape, node.attr, node.line)
        return _only(is_own, local) if is_own and node.op == "gather" else local

    def _own_index(self, index: Node, size: Any, block: int) -> tuple[Node, Node]:
        """Where each element lies on its rank, and whether that is this one."""
        index = primitives.gather(primitives.arange(size), [index])  # Checked, and not negative.
        number = _arithmetic("div", index, block)
        start = _arithmetic("mul", _arithmetic("div", number, self._ranks), block)
        behind = _arithmetic("add", number, _arithmetic("mul", _place(self._axis), -1))
        is_own = _arithmetic("less", _arithmetic("mod", behind, self._ranks), 1)
        return _arithmetic("add", start, _arithmetic("mod", index, block)), is_own
