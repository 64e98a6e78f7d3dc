"""Pointing the nodes of an imported model at that model, and not at the code that translates it."""

from typing import Any

from lumora.graph import Node, trees, walk


class SourceLines:
    """Follows one trace, operator by operator."""

    def __init__(self) -> None:
        self._seen: set[Node] = set()

    def attribute(self, results: Any, line: str) -> None:
        """Give `line` to every node under the tensors in `results` that no earlier call reached."""
        roots = [x.node for x in trees.flatten(results)[0] if hasattr(x, "node")]
        for node in walk(roots, self._seen.__contains__):
            if node not in self._seen:
                self._seen.add(node)
                # A line is no part of a node's identity, so changing it changes no program.
                object.__setattr__(node, "line", line)
