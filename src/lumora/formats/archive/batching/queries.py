"""The proof's one question, "what is one row's part of this node?", and the loop that answers it.

The answer for a node needs those for its operands. That is a recursion as deep as the model, so
each rule is a generator: `row = yield query` stands for a recursive call, and `solve` keeps the
stack. An operand's refusal is raised at the `yield`, where the rule may catch it.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias

from lumora.formats.archive.batching.layouts import RowLayout
from lumora.graph.index import Index
from lumora.graph.node import Node


class DependentRowsError(Exception):
    """Why a row's result may depend on more than that row."""

    def __init__(self, reason: str, culprit: Node | None = None) -> None:
        super().__init__(f"{reason} ({culprit.line})" if culprit else reason)


class RowQuery(NamedTuple):
    """Asks for one row's part of `node`, given that its rows are arranged as in `layout`.

    Without a layout, it asks for the whole node, which must be the same whatever the batch holds.
    """

    node: Node
    layout: RowLayout | None
    body: "ScanBody | None"  # The innermost scan that the node is in.

    def operand(self, node: Node, layout: RowLayout | None) -> "RowQuery":
        return RowQuery(node, layout, self.body)


class RowValue(NamedTuple):
    """Row `r` of a tensor is `node + r * step`, where `node` belongs to the program for one row.

    Only an index has a step, and only a gather or a scatter may use it, to find its own row. With
    `spans_blocks`, it is `arange` along an axis that has several blocks of rows: `node` is then
    the position that the same element has in a batch of one row.
    """

    node: Node
    step: Index = 0
    spans_blocks: bool = False


class ScanBody:
    """A scan's body. If the scan runs `over_rows`, each iteration has one row, in that layout."""

    def __init__(self, scan: Node, outer: "ScanBody | None", over_rows: RowLayout | None) -> None:
        self.scan, self.outer, self.over_rows = scan, outer, over_rows
        self.positions = {x: i for i, x in enumerate(scan.attr.body.inputs)}
        # For each input of the body for one row: which original input it is, and in what layout.
        self.origins: dict[Node, tuple[int, RowLayout | None]] = {}

    def operand(self, position: int, layout: RowLayout | None) -> RowQuery:
        """The query for the scan's operand that supplies an input of its body."""
        loop = self.scan.attr
        if loop.carries <= position < loop.carries + loop.sequences:
            layout = self.over_rows or (layout and layout.shifted(1))
        return RowQuery(self.scan.inputs[position], layout, self.outer)


RowRule: TypeAlias = Generator[RowQuery, RowValue, RowValue]


def solve(
    root: RowQuery, rule_for: Callable[[RowQuery, Node], RowRule], answers: dict[RowQuery, Any]
) -> RowValue:
    """Answer a query. `rule_for` is also told which node asked, to blame it in a refusal.

    `answers` remembers each query's value or refusal.
    """
    stack = [(root, rule_for(root, root.node))]
    answer: Any = None
    while stack:
        query, rule = stack[-1]
        try:
            is_refusal = isinstance(answer, DependentRowsError)
            needed = rule.throw(answer) if is_refusal else rule.send(answer)
        except (StopIteration, DependentRowsError) as end:
            answer = end.value if isinstance(end, StopIteration) else end.with_traceback(None)
            answers[query] = answer
            stack.pop()
            continue
        if (answer := answers.get(needed)) is None:
            stack.append((needed, rule_for(needed, query.node)))
    if isinstance(answer, RowValue):
        return answer
    raise answer
