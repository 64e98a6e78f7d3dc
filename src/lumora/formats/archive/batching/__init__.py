"""The proof that rows can share a call. The service puts different callers' rows side by side.

`rows.py` rewrites each bucket's graph as a program for one row, which knows neither the row's
position nor the number of rows. `equivalence.py` then shows that all buckets have the same one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lumora.formats.archive.batching.equivalence import Terms
from lumora.formats.archive.batching.layouts import Layout
from lumora.formats.archive.batching.requests import RowsMeetError
from lumora.formats.archive.batching.rows import row_program
from lumora.graph.index import Var
from lumora.graph.node import Node
from lumora.runtime.garbage import with_less_garbage_collection

if TYPE_CHECKING:
    from lumora.formats.archive.function import Port, Variant

__all__ = ["RowsMeetError", "check_batch"]


@with_less_garbage_collection
def check_batch(
    name: str, inputs: Mapping[str, Port], outputs: Mapping[str, Port], variants: Sequence[Variant]
) -> None:
    """Raise `RowsMeetError` unless each row along the dimension `name` gets what it would alone."""
    _check_ports(name, inputs, outputs)
    arrays = [port for port in inputs.values() if not port.size]
    layouts = _layouts(name, arrays), _layouts(name, [*outputs.values()])
    # Requests share a call only if their other sizes are equal, and so in the same buckets.
    groups: dict[frozenset[Var], dict[Var, list[Node]]] = defaultdict(dict)
    for rows, (graph, sample) in _symbolic_first(name, variants):
        if graph.updates:
            raise RowsMeetError("the function changes a state")
        groups[frozenset(sample) - {rows}][rows] = row_program(graph, rows, *layouts)
    for programs in groups.values():
        _check_buckets_agree(programs)


def _check_ports(name: str, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> None:
    for label, port in inputs.items():
        if port.size == name or port.shape.count(name) > 1:
            raise RowsMeetError(f"the input {label!r} may have it only as one axis")
    for label, port in outputs.items():
        if port.shape.count(name) != 1:
            raise RowsMeetError(f"the output {label!r} must have it as exactly one axis")


def _layouts(name: str, ports: Sequence[Port]) -> list[Layout | None]:
    return [Layout(port.shape.index(name), 1) if name in port.shape else None for port in ports]


def _symbolic_first(name: str, variants: Sequence[Variant]) -> list[tuple[Var, Variant]]:
    """Each graph with its number of rows. Where that is a symbol, shapes locate a fault best."""
    pairs = [(var, variant) for variant in variants for var in variant.sample if var.name == name]
    return sorted(pairs, key=lambda pair: pair[0].low == pair[0].high)


def _check_buckets_agree(programs: Mapping[Var, Sequence[Node]]) -> None:
    """Each bucket is traced on its own, so Python code may have made each a different function."""
    terms = Terms()
    (first, expected), *others = programs.items()
    for rows, found in others:
        for one, other in zip(expected, found, strict=True):
            if line := terms.difference(one, other):
                raise RowsMeetError(
                    f"the function was traced differently for batches of {_sizes(rows)} and of "
                    f"{_sizes(first)}. If both mean the same, trace it once, with "
                    f"Dim({rows.name!r}, max, buckets=()) ({line})"
                )


def _sizes(bucket: Var) -> str:
    return str(bucket.low) if bucket.low == bucket.high else f"{bucket.low} to {bucket.high}"
