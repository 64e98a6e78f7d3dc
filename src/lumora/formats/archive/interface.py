"""What a file says of each program: its inputs and outputs, and a graph for each bucket."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lumora.formats.archive import nesting
from lumora.formats.archive.validation import expect
from lumora.graph.dtypes import DType
from lumora.graph.index import Var
from lumora.graph.node import Graph
from lumora.runtime.signature import Dim


class Port(NamedTuple):
    """An input or an output.

    Each axis is a number, a dimension's name, or None if it is computed from other sizes.
    An input with `size` is an integer and not an array: the value of the dimension of that name.
    """

    dtype: DType
    shape: tuple[int | str | None, ...]
    size: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


class Variant(NamedTuple):
    """The graph for one bucket of each dimension. `sample` has the sizes to tune it at."""

    graph: Graph
    sample: dict[Var, int]


class ProgramInterface(NamedTuple):
    """How a program is called. `parameters` and `results` say how the flat ports nest."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    dims: dict[str, Dim]
    batch: str | None
    parameters: dict[str, Any]
    results: Any
    seed: str | None = None  # The input that gets a new random value unless the call gives one.


def output_ports(results: Any, variants: Sequence[Variant]) -> dict[str, Port]:
    """Each output in the nest `results`, with what all the graphs agree on about its shape."""
    dims = [{var.name: var.index for var in x.sample} for x in variants]
    ports = []
    for nodes in zip(*(x.graph.outputs for x in variants), strict=True):
        types = {(x.dtype, len(x.shape)) for x in nodes}
        expect(len(types) == 1, "an output's data type or rank changes with the size")
        shape: list[int | str | None] = []
        for sizes in zip(*(x.shape for x in nodes), strict=True):
            is_fixed = len(set(sizes)) == 1 and isinstance(sizes[0], int)
            names = (name for name in dims[0] if sizes == tuple(each[name] for each in dims))
            shape.append(sizes[0] if is_fixed else next(names, None))
        ports.append(Port(nodes[0].dtype, tuple(shape)))
    return dict(zip(nesting.port_names([results]), ports, strict=True))
