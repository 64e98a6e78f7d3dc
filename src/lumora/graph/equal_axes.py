"""For importers: finds which dynamic axes of a function's inputs must have equal sizes.

The function is traced once, with a data-dependent size for each such axis. Tracing assumes that two
of them are equal wherever an operation needs it, and records that as a condition.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lumora.errors import LumoraError
from lumora.graph import primitives
from lumora.graph.data_sizes import DataSize
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, Var, concrete, free
from lumora.graph.recording import Recording
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import record

_BOUND = 1 << 20  # An upper bound for each size, above that of any likely axis.
_FIRST_NUMBER = 1 << 30  # Above those of the sizes that the function itself reads.
_TRIALS = (12, 20, 32)  # Values at which to test a condition.


def equal_sizes(
    function: Callable[[dict[str, Tensor]], Any],
    shapes: Mapping[str, Sequence[Hashable]],
    dtypes: Mapping[str, DType],
) -> list[set[Hashable]]:
    """Groups of labels that must be equal. In `shapes`, each axis is an integer or a label."""
    labels = dict.fromkeys(n for shape in shapes.values() for n in shape if not isinstance(n, int))
    if len(shapes) < 2 or len(labels) < 2:
        return []
    sizes = {label: DataSize(_FIRST_NUMBER + i, _BOUND) for i, label in enumerate(labels)}
    given = {}
    for name, shape in shapes.items():
        symbolic = tuple(n if isinstance(n, int) else sizes[n].index for n in shape)
        given[name] = Tensor(primitives.placeholder(dtypes[name], symbolic))
    inputs = [x.node for x in given.values()]
    recorded = Recording(inputs=frozenset(inputs))
    with suppress(LumoraError):  # What was found until then still holds.
        record(lambda: function(given), inputs, recorded)
    groups: dict[Var, set[Hashable]] = {size: {label} for label, size in sizes.items()}
    for margin in recorded.conditions:
        pair = [*free(margin)]
        is_equation = -margin in recorded.conditions and len(pair) == 2
        if is_equation and groups.keys() >= {*pair} and _is_zero_only_if_equal(margin, *pair):
            joined = groups[pair[0]] | groups[pair[1]]
            groups |= {sizes[label]: joined for label in joined}
    return [group for group in groups.values() if len(group) > 1]


def _is_zero_only_if_equal(margin: Index, a: Var, b: Var) -> bool:
    trials = ({a: m, b: n} for m in _TRIALS for n in _TRIALS)
    return all((concrete((margin,), x)[0] == 0) == (x[a] == x[b]) for x in trials)
