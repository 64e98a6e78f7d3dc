"""Attributing an imported model's nodes to that model's operators, and not to the importer.

Errors and reports show each node's `line`, which would otherwise be a line of Lumora's own.
"""

from typing import Any

from lumora.graph import Node, trees, walk


class SourceLines:
    """Labels the nodes of one trace. Call `attribute` after tracing each operator."""

    def __init__(self) -> None:
        self._seen: set[Node] = set()

    def attribute(self, results: Any, line: str) -> None:
        """Give `line` to every node under the tensors in `results` that no earlier call reached."""
        roots = [x.node for x in trees.flatten(results)[0] if hasattr(x, "node")]
        for node in walk(roots, stop=self._seen.__contains__):
            if node not in self._seen:
                self._seen.add(node)
                # A line is not part of a node's identity, so changing it changes no program.
                object.__setattr__(node, "line", line)
