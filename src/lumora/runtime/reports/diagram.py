"""Graphs as lists of rows joined by arcs, with repeats folded so that any size is readable."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lumora.graph.node import ARGUMENTS, VIEWS, Graph, Node

if TYPE_CHECKING:
    from lumora.runtime.reports.report import KernelReport

MOST_ROWS = 80


class Row(NamedTuple):
    label: str
    detail: str
    weight: str  # How much is folded into it.


class Diagram(NamedTuple):
    rows: list[Row]
    arcs: list[tuple[int, int]]  # From a row to one that reads it. One that goes up is a repeat.
    hidden: int


def _diagram(rows: list[Row], arcs: Iterable[tuple[int, int]]) -> Diagram:
    shown = sorted({(a, b) for a, b in arcs if a != b and max(a, b) < MOST_ROWS})
    return Diagram(rows[:MOST_ROWS], shown, max(len(rows) - MOST_ROWS, 0))


def _type(node: Node) -> str:
    return f"{node.dtype.name}{list(node.shape)}"


def before(graph: Graph) -> Diagram:
    """A row for each kind of operation on each of the user's lines, or if need be for each line."""
    nodes = graph.nodes(deep=True)
    drawn = [x for x in nodes if x.op not in (*VIEWS, "const", "arange", "weight")]

    def grouped(kind: Callable[[Node], Hashable]) -> list[list[Node]]:
        groups = defaultdict(list)
        for node in drawn:
            groups[(node.op, _type(node)) if node.op in ARGUMENTS else kind(node)].append(node)
        return list(groups.values())

    groups = grouped(lambda node: (node.line, node.op, node.shape))
    if len(groups) > MOST_ROWS // 2:
        groups = grouped(lambda node: node.line)
    places = {node: i for i, group in enumerate(groups) for node in group}
    arcs = [(places[x], places[node]) for node in drawn for x in _operands(node) if x in places]
    return _diagram([_row(group) for group in groups], arcs)


def _operands(node: Node) -> Iterable[Node]:
    for x in node.inputs:
        while x.op in VIEWS:
            x = x.inputs[0]
        yield x


def _row(group: list[Node]) -> Row:
    counts = Counter(x.attr[0] if x.op == "reduce" else x.op for x in group)
    names = " ".join(name for name, _ in counts.most_common(4)) + " …" * (len(counts) > 4)
    weight = f"{len(group):,} nodes" if len(group) > 1 else ""
    if group[0].op in ARGUMENTS:
        return Row(names, _type(group[0]), weight)
    return Row(group[0].line, f"{names} → {_type(group[-1])}", weight)


def after(kernels: Sequence[KernelReport]) -> Diagram:
    """A row for each distinct kernel."""
    places = {kernel.name: i for i, kernel in enumerate(kernels)}
    arcs = [(places[name], places[kernel.name]) for kernel in kernels for name in kernel.reads]
    rows = [Row(k.name, " ".join(k.lines), f"{k.runs:,} runs" * (k.runs > 1)) for k in kernels]
    return _diagram(rows, arcs)
