"""The work between two rounds of exchanges, as a graph of its own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import lumora as lm
from lumora.graph import Graph, Node, primitives, rebuild, walk


class Segment(NamedTuple):
    """`reads` are the values that its inputs stand for, and `writes` those of its outputs."""

    graph: Graph
    reads: list[Node]
    writes: list[Node]


def segments(
    due: Sequence[tuple[Node, int]], updates: Mapping[Node, Node], held: Mapping[Node, int]
) -> dict[int, Segment]:
    """Levels count down to 0. Each value is computed as late as it is `due`, and only once.

    That holds for the values that the compiler would store. The others are computed again where
    they are needed, as they would be within one program. `held` has the last level at which
    something else reads a state.
    """
    roots = [*due, *((new, 0) for new in updates.values())]
    order, levels = walk(x for x, _ in roots), defaultdict[Node, int](int)
    for node, level in roots:
        levels[node] = max(levels[node], level)
    for node in reversed(order):
        for x in node.inputs:
            levels[x] = max(levels[x], levels[node])
    levels |= {x: levels[x.inputs[0]] for x in order if x.op == "result"}
    nodes = tuple(x for x, _ in roots)
    stored = lm.stored_nodes(Graph((), nodes)) if any(levels.values()) else set(nodes)
    stored = {x for x in stored if x.inputs and x.op != "scan"}

    last_read = _last_reads(order, [*roots, *held.items()], {x: levels[x] for x in stored})
    written = defaultdict[int, dict[Node, Node]](dict)
    for state, new in updates.items():  # Where it is computed, a cache is changed in place.
        is_early = new in stored and levels[new] <= last_read.get(state, levels[new])
        written[levels[new] if is_early else 0][state] = new
    wanted = defaultdict[int, dict[Node, None]](dict)
    for node, level in due:
        if node.op != "input":
            wanted[levels[node] if node in stored else level][node] = None

    found = {}
    for level in range(max(levels.values(), default=0) + 1):
        earlier = {x for x in stored if levels[x] > level}
        if wanted[level] or written[level]:
            found[level] = _segment(list(wanted[level]), written[level], earlier)
            for x in filter(earlier.__contains__, found[level].reads):
                wanted[levels[x]][x] = None
    return found


def _last_reads(
    order: list[Node], roots: Sequence[tuple[Node, int]], stored: Mapping[Node, int]
) -> dict[Node, int]:
    last: dict[Node, int] = {}
    for node, level in roots:
        last[node] = min(last.get(node, level), level)
    for node in reversed(order):
        level = stored.get(node, last[node])
        for x in node.inputs:
            last[x] = min(last.get(x, level), level)
    return last


def _segment(writes: list[Node], updates: Mapping[Node, Node], earlier: set[Node]) -> Segment:
    roots = [*writes, *updates.values()]
    reads = [x for x in walk(roots, earlier.__contains__) if x.op == "input" or x in earlier]
    stand_ins = {x: primitives.placeholder(x.dtype, x.shape) for x in reads}
    results = rebuild(roots, stand_ins)
    changes = tuple(zip(updates, results[len(writes) :], strict=True))
    return Segment(Graph(tuple(stand_ins.values()), results[: len(writes)], changes), reads, writes)
