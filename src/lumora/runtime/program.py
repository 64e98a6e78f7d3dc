"""A graph made runnable."""

from dataclasses import dataclass
from typing import Any

from lumora.graph.interpreter import interpret


@dataclass(frozen=True)
class Options:
    device: str
    search: float | None
    threads: int | None


class Program:
    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def run(self, arrays: Any, sizes: Any) -> Any:
        graph = self.graph
        roots = graph.outputs + tuple(new for _, new in graph.updates)
        given = dict(zip(graph.inputs, arrays, strict=True))
        values = [x.copy() for x in interpret(roots, given, sizes)]
        for (state, _), new in zip(graph.updates, values[len(graph.outputs) :], strict=True):
            state.attr.array[...] = new
        return values[: len(graph.outputs)]


def build_program(graph: Any, sizes: Any, options: Options) -> Program:
    return Program(graph)
