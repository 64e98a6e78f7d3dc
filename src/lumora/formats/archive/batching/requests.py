"""What the proof asks about a node, the answers that it gets, and the loop that gets them."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias

from lumora.formats.archive.batching.layouts import Layout
from lumora.graph.index import Index
from lumora.graph.node import Node


class RowsMeetError(Exception):
    """Why a row's result may depend on more than that row."""

    def __init__(self, reason: str, culprit: Node | None = None) -> None:
        super().__init__(f"{reason} ({culprit.line})" if culprit else reason)


def crossing(node: Node) -> RowsMeetError:
    name = "scan" if node.op == "result" else node.op
    return RowsMeetError(f"{'an' if name[0] in 'aeiou' else 'a'} {name} runs across them", node)


class Row(NamedTuple):
    """Row `r` of a tensor is `node + r * step`, where `node` belongs to the program for one row.

    Only an index has a step, and only a gather or a scatter may use it, to find its own row. With
    `spans_blocks`, it is `arange` along an axis that has several blocks of rows: `node` is then
    the position that the same element has in a batch of one row.
    """

    node: Node
    step: Index = 0
    spans_blocks: bool = False


class Body:
    """A scan's body. If the scan runs `over_rows`, each iteration has one row, in that layout."""

    def __init__(self, scan: Node, outer: "Body | None", over_rows: Layout | None) -> None:
        self.scan, self.outer, self.over_rows = scan, outer, over_rows
        self.positions = {x: i for i, x in enumerate(scan.attr.body.inputs)}
        # For each input of the body for one row, which input it stands for, and in what layout.
        self.origins: dict[Node, tuple[int, Layout | None]] = {}

    def operand(self, position: int, layout: Layout | None) -> "Request":
        """What the scan is given for an input of its body."""
        loop = self.scan.attr
        if loop.carries <= position < loop.carries + loop.sequences:
            layout = self.over_rows or (layout and layout._replace(axis=layout.axis + 1))
        return Request(self.scan.inputs[position], layout, self.outer)


class Request(NamedTuple):
    """A node to rewrite. Without a layout, it must be the same whatever the batch holds."""

    node: Node
    layout: Layout | None
    body: Body | None

    def read(self, operand: Node, layout: Layout | None) -> "Request":
        return Request(operand, layout, self.body)


# A rule yields the operands that it needs and is sent their rows, so that no Python stack grows
# with the depth of a model.
Rule: TypeAlias = Generator[Request, Row, Row]
Answers: TypeAlias = dict[Request, Row | RowsMeetError]


def solve(root: Request, rewrite: Callable[[Request, Node], Rule], done: Answers) -> Row:
    """`rewrite` gives the rule for a request, and is told which node made the request."""
    stack = [(root, rewrite(root, root.node))]
    answer: Any = None
    while stack:
        request, rule = stack[-1]
        try:
            has_failed = isinstance(answer, RowsMeetError)
            needed = rule.throw(answer) if has_failed else rule.send(answer)
        except (StopIteration, RowsMeetError) as end:
            answer = end.value if isinstance(end, StopIteration) else end.with_traceback(None)
            done[request] = answer
            stack.pop()
            continue
        if (answer := done.get(needed)) is None:
            stack.append((needed, rewrite(needed, request.node)))
    if isinstance(answer, RowsMeetError):
        raise answer
    assert isinstance(answer, Row)
    return answer
