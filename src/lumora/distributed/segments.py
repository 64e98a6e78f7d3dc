"""The work between two rounds of exchanges, as a graph of its own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import lumora as lm
from lumora.graph import Graph, Node, primitives, rebuild, scatters_into, walk

COMMIT = -1  # The level of the updates that wait until no rank has met a bad index.


class Undo(NamedTuple):
    """What a scatter overwrote in `state`: the `old` elements at `indices`."""

    state: Node
    old: Node
    indices: tuple[Node, ...]


class Segment(NamedTuple):
    """`reads` are the values that its inputs stand for, and `writes` those of its outputs."""

    graph: Graph
    reads: list[Node]
    writes: list[Node]
    undo: list[Undo]  # Their values are among `writes`.


def segments(
    due: Sequence[tuple[Node, int]],
    updates: Mapping[Node, Node],
    held: Mapping[Node, int],
    defers_updates: bool,
) -> dict[int, Segment]:
    """Levels count down to 0. Each value is computed as late as it is `due`, and only once.

    That holds for the values that the compiler would store. The others are computed again where
    they are needed, as they would be within one program. `held` has the last level at which
    something else reads a state. With `defers_updates`, only what can be undone is written to a
    state before the level `COMMIT`.
    """
    last = COMMIT if defers_updates else 0
    roots = [*due, *((new, last) for new in updates.values())]
    order = walk(x for x, _ in roots)
    levels = dict.fromkeys(order, last)
    for node, level in roots:
        levels[node] = max(levels[node], level)
    for node in reversed(order):
        for x in node.inputs:
            levels[x] = max(levels[x], levels[node])
    levels |= {x: levels[x.inputs[0]] for x in order if x.op == "result"}
    nodes = tuple(x for x, _ in roots)
    highest = max(levels.values(), default=last)
    stored = lm.stored_nodes(Graph((), nodes)) if highest > last else set(nodes)
    stored = {x for x in stored if x.inputs and x.op != "scan"}

    last_read = _last_reads(order, [*roots, *held.items()], {x: levels[x] for x in stored})
    written = defaultdict[int, dict[Node, Node]](dict)
    undo = defaultdict[int, list[Undo]](list)
    for state, new in updates.items():  # Where it is computed, a cache is changed in place.
        level = levels[new]
        is_early = new in stored and last < level <= last_read.get(state, level)
        if is_early and defers_updates:
            scatters = scatters_into(state, new)
            is_early = bool(scatters) and all(levels[x] == level for x in scatters)
            undo[level] += [_undo(state, x) for x in scatters if is_early]
        written[level if is_early else last][state] = new
    wanted = defaultdict[int, dict[Node, None]](dict)
    for node, level in due:
        if node.op != "input":
            wanted[levels[node] if node in stored else level][node] = None

    found = {}
    for level in range(last, highest + 1):
        earlier = {x for x in stored if levels[x] > level}
        if wanted[level] or written[level]:
            found[level] = _segment(list(wanted[level]), written[level], undo[level], earlier)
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


def _undo(state: Node, scatter: Node) -> Undo:
    base, _, *indices = scatter.inputs
    return Undo(state, primitives.gather(base, indices), tuple(indices))


def _segment(
    wanted: list[Node], updates: Mapping[Node, Node], undo: list[Undo], earlier: set[Node]
) -> Segment:
    # Outputs are computed in order. The old elements come first, so that scatters stay in place.
    saved = (node for x in undo for node in (x.old, *x.indices))
    writes = list(dict.fromkeys([*saved, *wanted]))
    roots = [*writes, *updates.values()]
    reads = [x for x in walk(roots, earlier.__contains__) if x.op == "input" or x in earlier]
    stand_ins = {x: primitives.placeholder(x.dtype, x.shape) for x in reads}
    results = rebuild(roots, stand_ins)
    changes = tuple(zip(updates, results[len(writes) :], strict=True))
    graph = Graph(tuple(stand_ins.values()), results[: len(writes)], changes)
    return Segment(graph, reads, writes, undo)
