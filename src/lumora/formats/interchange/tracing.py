"""One graph for all sizes: other formats have no buckets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lumora.formats.archive import Exportable, Port
from lumora.formats.archive.buckets import Example
from lumora.formats.archive.writing import named_ports
from lumora.graph.index import Var
from lumora.graph.node import Graph
from lumora.runtime.compiled import CompiledFunction
from lumora.runtime.options import Options
from lumora.runtime.signature import Dim


class Traced(NamedTuple):
    graph: Graph
    sizes: list[Var]
    inputs: dict[str, Port]
    outputs: list[str]


def single_graph(program: Exportable) -> Traced:
    compiled = program.compiled
    whole = CompiledFunction(
        compiled._function, Options("reference"), _without_buckets(compiled._marks)
    )
    example = Example(whole, program.args, program.kwargs or {})
    ((graph, sample),) = example.variants()
    _, inputs, _, outputs = named_ports(example, program)
    return Traced(graph, list(sample), inputs, outputs)


def _without_buckets(marks: Any) -> Any:
    if isinstance(marks, Mapping):
        return {key: _without_buckets(x) for key, x in marks.items()}
    if isinstance(marks, tuple | list):
        return [*map(_without_buckets, marks)]
    return replace(marks, buckets=()) if isinstance(marks, Dim) else marks
