"""The SPMD partitioner: one rank's graph along one mesh axis, with local shapes and collectives.

The rank's coordinate enters as a weight, not a constant. So the graphs of all ranks have the same
structure: they are cut at the same nodes, and compiled only once.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

import lumora as lm
from lumora.distributed import sharding_rules as rules
from lumora.distributed.comm_ops import all_gather, all_reduce, bundle, unbundle
from lumora.distributed.propagation import Propagation
from lumora.distributed.sharding import PARTIAL, REPLICATED, MeshAxis, Sharded, Sharding
from lumora.graph import Graph, Node, make, primitives, rewrite


def partition(
    graph: Graph, axis: MeshAxis, placed: Mapping[lm.State, Sharding]
) -> tuple[Graph, list[Sharding], dict[lm.State, Sharding]]:
    """This rank's graph, and the shardings of its inputs and states. Its outputs are replicated.

    A state keeps the sharding in which an earlier program `placed` it.
    """
    states, updated = graph.leaves("state"), dict(graph.updates)
    roots, output_shardings = [*graph.outputs, *updated.values()], [REPLICATED] * len(graph.outputs)
    fixed = {x: placed[x.attr] for x in states if x.attr in placed}
    if len(fixed) < len(states):
        # A new state takes the sharding in which it is read, or else that in which it is written.
        trial = Propagation(roots, fixed, axis)
        trial.backward([*output_shardings, *(fixed.get(x) for x in updated)])
        unread = {x: trial.inferred(new) for x, new in updated.items() if x not in trial.strategies}
        unread = {x: sharding for x, sharding in unread.items() if sharding is not PARTIAL}
        fixed = {x: trial.chosen(x) for x in states} | unread | fixed
    plan = Propagation(roots, fixed, axis)
    plan.backward([*output_shardings, *(fixed[x] for x in updated)])

    partitioner, count = _Partitioner(plan), len(graph.outputs)
    local = partitioner.build(graph.inputs)
    updates = tuple(zip(map(partitioner.local_leaf, updated), local.outputs[count:], strict=True))
    local = replace(graph, inputs=local.inputs, outputs=local.outputs[:count], updates=updates)
    return local, [plan.chosen(x) for x in graph.inputs], {x.attr: fixed[x] for x in states}


class _Partitioner:
    """Rewrites each node to a bundle of local nodes, one for each of its strategies."""

    def __init__(self, plan: Propagation) -> None:
        self._plan, self._axis, self._ranks = plan, plan.axis, plan.axis.ranks
        self._coordinate = _coordinate(plan.axis)

    def build(self, inputs: tuple[Node, ...]) -> Graph:
        new = rewrite(self._plan.roots, self._rewrite_node)
        roots = zip(self._plan.roots, self._plan.root_shardings, strict=True)
        outputs = tuple(self._reshard(new[x], sharding or REPLICATED) for x, sharding in roots)
        return Graph(tuple(map(self.local_leaf, inputs)), outputs)

    def local_leaf(self, node: Node) -> Node:
        shape = self._axis.local_shape(node.shape, self._plan.chosen(node))
        return make(node.op, (), node.dtype, shape, node.attr, node.line)

    def _rewrite_node(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        copies = {}
        for strategy in self._plan.strategies[node]:
            operands = list(map(self._reshard, inputs, strategy.operands))
            copies[strategy.result] = self._local_node(node, strategy, operands)
        return bundle(node, copies)

    def _reshard(self, value: Node, wanted: Sharding) -> Node:
        """The bundle's copy in the `wanted` sharding. A missing one is cut from the whole value."""
        copies = unbundle(value)
        if wanted in copies:
            return copies[wanted]
        whole = copies.get(REPLICATED) or self._replicate(value)
        if isinstance(wanted, Sharded):
            blocks = primitives.reshape(whole, wanted.blocked(whole.shape, self._ranks))
            by_rank = _move_axis(blocks, wanted.axis + 1, 0)
            own = primitives.gather(by_rank, [self._coordinate])
            return primitives.reshape(own, self._axis.local_shape(whole.shape, wanted))
        if wanted is PARTIAL and not rules.is_zeros(whole):  # The first rank's share is all of it.
            return _zero_unless(_binary("less", self._coordinate, 1), whole)
        return whole

    def _replicate(self, value: Node) -> Node:
        """The whole value, by an all-reduce or all-gather of the bundle's first copy."""
        sharding, local = next(iter(unbundle(value).items()))
        if sharding is PARTIAL:
            return all_reduce(local, self._axis.name)
        blocked, rank_axis = sharding.blocked(value.shape, self._ranks), sharding.axis + 1
        shape = (self._ranks, *blocked[:rank_axis], *blocked[rank_axis + 1 :])
        by_rank = primitives.reshape(all_gather(local, self._axis.name, self._ranks), shape)
        return primitives.reshape(_move_axis(by_rank, 0, rank_axis), value.shape)

    def _local_node(self, node: Node, strategy: rules.Strategy, operands: list[Node]) -> Node:
        sharding, attr = strategy.result, node.attr
        if self._plan.hint(node):
            return operands[0]
        if node.op in ("gather", "scatter"):
            return self._local_indexing(node, strategy, operands)
        if node.op == "reduce" and sharding is REPLICATED and strategy.operands != (REPLICATED,):
            kind, axes = attr  # A max or product: reduce locally, and then over the ranks.
            own = primitives.reduce(kind, operands[0], axes)
            return primitives.reduce(kind, all_gather(own, self._axis.name, self._ranks), [0])
        if node.op == "scan":
            attr = replace(attr, body=_Partitioner(self._plan.bodies[node]).build(attr.body.inputs))
        elif isinstance(sharding, Sharded):
            if node.op == "weight":
                return primitives.weight(self._axis.local_shard(attr.array, sharding))
            if node.op == "arange":
                return self._local_arange(node, sharding.block)
            if node.op in ("slice", "pad"):  # Their offsets shrink as their shapes do.
                attr = self._axis.local_shape(attr[0], sharding), attr[1]
        shape = self._axis.local_shape(node.shape, sharding)
        return make(node.op, tuple(operands), node.dtype, shape, attr, node.line)

    def _local_arange(self, node: Node, block: int) -> Node:
        """Element `i` is `start + i`, plus the size of the other ranks' blocks before it."""
        size = node.shape[0] // self._ranks
        cycle = _binary("div", primitives.arange(size), block)
        skipped = _binary("add", _binary("mul", cycle, self._ranks - 1), self._coordinate)
        return _binary("add", primitives.arange(size, node.attr), _binary("mul", skipped, block))

    def _local_indexing(self, node: Node, strategy: rules.Strategy, operands: list[Node]) -> Node:
        """If the table is sharded along an indexed axis, that index is made local.

        Rows that another rank holds then count as zero, as in Megatron's parallel embedding.
        """
        table, first, is_own = strategy.operands[0], primitives.first_index_position(node), None
        if isinstance(table, Sharded) and first + table.axis < len(operands):
            position, batch_axis = first + table.axis, rules.batch_axes(node)[table.axis]
            index = operands[position]
            if batch_axis is None:
                size = node.inputs[0].shape[table.axis]
                operands[position], is_own = self._local_index(index, size, table.block)
            else:
                counter = primitives.arange(index.shape[batch_axis])
                column = _pad_shape(counter, len(index.shape) - batch_axis)
                operands[position] = primitives.broadcast(column, index.shape)
        if is_own and node.op == "scatter":
            operands[1] = _zero_unless(is_own, operands[1])
        shape = self._axis.local_shape(node.shape, strategy.result)
        local = make(node.op, tuple(operands), node.dtype, shape, node.attr, node.line)
        return _zero_unless(is_own, local) if is_own and node.op == "gather" else local

    def _local_index(self, index: Node, size: Any, block: int) -> tuple[Node, Node]:
        """Each element's index on the rank that holds it, and whether that is this rank."""
        index = primitives.gather(primitives.arange(size), [index])  # Checks it, wraps negatives.
        block_number = _binary("div", index, block)
        start = _binary("mul", _binary("div", block_number, self._ranks), block)
        distance = _binary("add", block_number, _binary("mul", self._coordinate, -1))
        is_own = _binary("less", _binary("mod", distance, self._ranks), 1)
        return _binary("add", start, _binary("mod", index, block)), is_own


@cache
def _coordinate(axis: MeshAxis) -> Node:
    return primitives.weight(np.array(axis.coordinate, np.int64))


def _binary(op: str, x: Node, y: Node | int) -> Node:
    other = primitives.constant(y, x.dtype) if isinstance(y, int) else y
    return primitives.elementwise(op, x, primitives.broadcast(other, x.shape))


def _move_axis(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return primitives.permute(x, (*order[:target], source, *order[target:]))


def _pad_shape(x: Node, ndim: int) -> Node:
    """`x` with trailing axes of size 1, up to `ndim` axes in all."""
    return primitives.reshape(x, x.shape + (1,) * (ndim - len(x.shape)))


def _zero_unless(condition: Node, x: Node) -> Node:
    """The zero is -0, which is the only number that leaves every sum unchanged."""
    mask = primitives.broadcast(_pad_shape(condition, len(x.shape)), x.shape)
    zeros = primitives.broadcast(primitives.constant(-0.0, x.dtype), x.shape)
    return primitives.elementwise("select", mask, x, zeros)
