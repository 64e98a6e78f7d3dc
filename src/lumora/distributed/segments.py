"""Splitting a rank's computation into segments: one ordinary graph between each two exchanges.

Segments are numbered by the levels of `schedule.py`, which count down: a higher level runs earlier.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import lumora as lm
from lumora.graph import Graph, Node, primitives, rebuild, scatters_into, walk

COMMIT = -1  # The level of the updates that wait until no rank has met a bad index.
AtLevels = Sequence[tuple[Node, int]]


class UndoRecord(NamedTuple):
    """What a scatter overwrote in `state`: the `old` elements at `indices`."""

    state: Node
    old: Node
    indices: tuple[Node, ...]


class ComputeStep(NamedTuple):
    """One segment. Its graph's inputs stand for `reads`, and its outputs for `writes`."""

    graph: Graph
    reads: list[Node]
    writes: list[Node]
    undo: list[UndoRecord]  # Their nodes are among `writes`.


def split_into_segments(
    deadlines: AtLevels, updates: Mapping[Node, Node], loop_reads: AtLevels, defer: bool
) -> dict[int, ComputeStep]:
    """The segment of each level that has work. Each value is computed as late as its deadline.

    A value that the compiler would materialise is computed once, and passed to later segments.
    The others are rematerialised, as they would be within one program. A state is not overwritten
    before the `loop_reads` of it. With `defer`, it is overwritten before the level `COMMIT` only
    by scatters, which can be rolled back.
    """
    final = COMMIT if defer else 0
    deadlines_and_updates = [*deadlines, *((new, final) for new in updates.values())]
    roots = tuple(node for node, _ in deadlines_and_updates)
    order = walk(roots)
    levels = _latest_levels(order, deadlines_and_updates)
    first = max(levels.values(), default=final)
    stored = lm.stored_nodes(Graph((), roots)) if first > final else set(roots)
    materialised = {x: levels[x] for x in stored if x.inputs and x.op != "scan"}
    last_read = _last_reads(order, [*deadlines_and_updates, *loop_reads], materialised)

    # A state is written by the segment that computes its new value, if no later one reads the old.
    # That keeps the update of a KV cache in place.
    written = defaultdict[int, dict[Node, Node]](dict)
    undo = defaultdict[int, list[UndoRecord]](list)
    for state, new in updates.items():
        level = levels[new]
        is_early = new in materialised and final < level <= last_read.get(state, level)
        if is_early and defer:
            scatters = scatters_into(state, new)
            is_early = bool(scatters) and all(levels[x] == level for x in scatters)
            if is_early:
                undo[level] += [_undo_record(state, x) for x in scatters]
        written[level if is_early else final][state] = new

    outputs = defaultdict[int, dict[Node, None]](dict)
    for node, level in deadlines:
        if node.op != "input":
            outputs[materialised.get(node, level)][node] = None
    segments = {}
    for level in range(final, first + 1):  # Backward, as each adds to the outputs of earlier ones.
        earlier = {x for x in materialised if levels[x] > level}
        if outputs[level] or written[level]:
            segments[level] = _segment(list(outputs[level]), written[level], undo[level], earlier)
            outputs_needed = [x for x in segments[level].reads if x in earlier]
            for x in outputs_needed:
                outputs[levels[x]][x] = None
    return segments


def _latest_levels(order: list[Node], deadlines: AtLevels) -> dict[Node, int]:
    """The last level at which each node can be computed. A scan's results come all at once."""
    levels = dict.fromkeys(order, COMMIT)
    for node, level in deadlines:
        levels[node] = max(levels[node], level)
    for node in reversed(order):
        for x in node.inputs:
            levels[x] = max(levels[x], levels[node])
    return levels | {x: levels[x.inputs[0]] for x in order if x.op == "result"}


def _last_reads(
    order: list[Node], reads: AtLevels, materialised: Mapping[Node, int]
) -> dict[Node, int]:
    """The last level that reads each node, directly or through rematerialised values."""
    last: dict[Node, int] = {}
    for node, level in reads:
        last[node] = min(last.get(node, level), level)
    for node in reversed(order):
        level = materialised.get(node, last[node])
        for x in node.inputs:
            last[x] = min(last.get(x, level), level)
    return last


def _undo_record(state: Node, scatter: Node) -> UndoRecord:
    base, _, *indices = scatter.inputs
    return UndoRecord(state, primitives.gather(base, indices), tuple(indices))


def _segment(
    outputs: list[Node], updates: Mapping[Node, Node], undo: list[UndoRecord], earlier: set[Node]
) -> ComputeStep:
    # Outputs are computed in order. The old elements come first, so that scatters stay in place.
    saved = (node for record in undo for node in (record.old, *record.indices))
    writes = list(dict.fromkeys([*saved, *outputs]))
    roots = [*writes, *updates.values()]
    reads = [x for x in walk(roots, stop=earlier.__contains__) if x.op == "input" or x in earlier]
    placeholders = {x: primitives.placeholder(x.dtype, x.shape) for x in reads}
    results = rebuild(roots, placeholders)
    new_updates = tuple(zip(updates, results[len(writes) :], strict=True))
    graph = Graph(tuple(placeholders.values()), results[: len(writes)], new_updates)
    return ComputeStep(graph, reads, writes, undo)
