"""Proving that the rows of a batch are independent, so that different callers can share a call.

The proof has two steps:

1. `row_program.py` rewrites each bucket's graph as a program for a single row, which knows neither
   that row's position nor the number of rows. Where that is impossible, the rows interact.
2. `equivalence.py` shows that all buckets have the same such program. Each bucket is traced
   separately, so Python code such as `if x.shape[0] == 1` could have made them differ.

Both steps err on the side of refusing. docs/export.md lists what they accept.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from lumora.formats.archive.batching.equivalence import ValueNumbering
from lumora.formats.archive.batching.layouts import RowLayout
from lumora.formats.archive.batching.queries import DependentRowsError
from lumora.formats.archive.batching.row_program import row_program
from lumora.formats.archive.interface import Port, ProgramInterface, Variant
from lumora.graph.index import Var
from lumora.graph.node import Node
from lumora.runtime.garbage import with_less_garbage_collection

__all__ = ["batch_refusal"]


@with_less_garbage_collection
def batch_refusal(interface: ProgramInterface, variants: Sequence[Variant]) -> str | None:
    """Why the rows along `interface.batch` cannot share a call. None if they can, or it is None."""
    try:
        if interface.batch is not None:
            _prove(interface.batch, interface, variants)
    except DependentRowsError as error:
        return f"rows cannot be batched along {interface.batch!r}: {error}"
    return None


def _prove(batch: str, interface: ProgramInterface, variants: Sequence[Variant]) -> None:
    if interface.seed:
        raise DependentRowsError("a row's random numbers depend on its place in the batch")
    for _, node in (size for x in variants for size in x.graph.data_sizes):
        raise DependentRowsError(f"a size depends on the data of all rows ({node.line})")
    for name, port in interface.inputs.items():
        if port.size == batch or port.shape.count(batch) > 1:
            raise DependentRowsError(f"the input {name!r} may have it only as one axis")
    for name, port in interface.outputs.items():
        if port.shape.count(batch) != 1:
            raise DependentRowsError(f"the output {name!r} must have it as exactly one axis")
    inputs = _layouts(batch, (port for port in interface.inputs.values() if not port.size))
    outputs = _layouts(batch, interface.outputs.values())

    # Buckets of several sizes come first: their symbolic shapes locate a fault best.
    buckets = [(var, x) for x in variants for var in x.sample if var.name == batch]
    buckets.sort(key=lambda pair: pair[0].low == pair[0].high)
    # Requests share a call only if their other sizes are equal, and so are in the same buckets.
    groups: dict[frozenset[Var], dict[Var, list[Node]]] = defaultdict(dict)
    for rows, (graph, sample) in buckets:
        if graph.updates:
            raise DependentRowsError("the function changes a state")
        groups[frozenset(sample) - {rows}][rows] = row_program(graph, rows, inputs, outputs)
    for programs in groups.values():
        _check_buckets_agree(programs)


def _layouts(batch: str, ports: Iterable[Port]) -> list[RowLayout | None]:
    return [RowLayout(x.shape.index(batch), 1) if batch in x.shape else None for x in ports]


def _check_buckets_agree(programs: Mapping[Var, Sequence[Node]]) -> None:
    numbering = ValueNumbering()
    (first, expected), *others = programs.items()
    for rows, found in others:
        for one, other in zip(expected, found, strict=True):
            if line := numbering.first_difference(one, other):
                raise DependentRowsError(
                    f"the function was traced differently for batches of {_sizes(rows)} and of "
                    f"{_sizes(first)}. If both mean the same, trace it once, with "
                    f"Dim({rows.name!r}, max, buckets=()) ({line})"
                )


def _sizes(bucket: Var) -> str:
    return str(bucket.low) if bucket.low == bucket.high else f"{bucket.low} to {bucket.high}"
