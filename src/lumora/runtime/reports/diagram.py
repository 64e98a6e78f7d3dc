"""The HTML report's diagrams: a graph as a list of rows that are joined by arcs.

Repeated operations, such as a model's layers, share a row, so a graph of any size is readable.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from lumora.graph.node import ARGUMENTS, VIEWS, Graph, Node
from lumora.runtime.reports.kernel_report import KernelReport

_MAX_ROWS = 80  # About two screens.


class DiagramRow(NamedTuple):
    label: str
    detail: str
    repeats: str  # How many nodes or runs share the row, if more than one.


class Diagram(NamedTuple):
    rows: list[DiagramRow]
    arcs: list[tuple[int, int]]  # From a row to one that reads it. Upwards means the next repeat.
    hidden_rows: int


def of_graph(graph: Graph) -> Diagram:
    """A row for each kind of operation on each source line, or just for each line if need be."""
    drawn = [x for x in graph.nodes(deep=True) if x.op not in (*VIEWS, "const", "arange", "weight")]

    def grouped(key: Callable[[Node], Hashable]) -> list[list[Node]]:
        groups = defaultdict(list)
        for node in drawn:
            groups[(node.op, _type(node)) if node.op in ARGUMENTS else key(node)].append(node)
        return list(groups.values())

    groups = grouped(lambda node: (node.line, node.op, node.shape))
    if len(groups) > _MAX_ROWS // 2:
        groups = grouped(lambda node: node.line)
    row_of = {node: i for i, group in enumerate(groups) for node in group}
    edges = [(_behind_views(x), node) for node in drawn for x in node.inputs]
    arcs = [(row_of[operand], row_of[node]) for operand, node in edges if operand in row_of]
    return _truncated([_row(group) for group in groups], arcs)


def of_kernels(kernels: Sequence[KernelReport]) -> Diagram:
    """A row for each distinct kernel."""
    row_of = {kernel.name: i for i, kernel in enumerate(kernels)}
    arcs = [(row_of[name], row_of[kernel.name]) for kernel in kernels for name in kernel.reads]
    rows = [DiagramRow(k.name, " ".join(k.lines), _repeats(k.runs, "runs")) for k in kernels]
    return _truncated(rows, arcs)


def _truncated(rows: list[DiagramRow], arcs: Iterable[tuple[int, int]]) -> Diagram:
    shown = sorted({(a, b) for a, b in arcs if a != b and max(a, b) < _MAX_ROWS})
    return Diagram(rows[:_MAX_ROWS], shown, max(len(rows) - _MAX_ROWS, 0))


def _row(group: list[Node]) -> DiagramRow:
    counts = Counter(x.attr[0] if x.op == "reduce" else x.op for x in group)
    ops = [op for op, _ in counts.most_common()]
    names = " ".join(ops if len(ops) <= 4 else [*ops[:4], "…"])
    repeats = _repeats(len(group), "nodes")
    if group[0].op in ARGUMENTS:
        return DiagramRow(names, _type(group[0]), repeats)
    return DiagramRow(group[0].line, f"{names} → {_type(group[-1])}", repeats)


def _repeats(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count > 1 else ""


def _behind_views(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def _type(node: Node) -> str:
    return f"{node.dtype.name}{list(node.shape)}"
