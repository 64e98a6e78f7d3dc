"""How often a stage really runs, where blocks are skipped for their positions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.tiles import BlockLoop, Stage, Step
from lumora.graph import index as ix
from lumora.graph.index import Var

_SAMPLES = 12  # Along each coordinate.
_LEAST_SHARE = 0.02


def shares_run(
    steps: Sequence[Step], counts: Mapping[Var, int], sizes: Mapping[Var, int], share: float = 1.0
) -> Iterator[tuple[int, float]]:
    """For each stage, by its `id`. `counts` are those of the tiles and blocks around `steps`."""
    for step in steps:
        if isinstance(step, Stage):
            yield id(step), share
        elif isinstance(step, BlockLoop):
            count = ix.evaluate(step.count, lambda var: sizes.get(var, 0))
            yield from shares_run(step.body, {**counts, step.block: count}, sizes, share)
        else:
            varying = [var for var in counts if var in step.condition.free]
            points = (
                np.linspace(0, max(counts[v] - 1, 0), min(max(counts[v], 1), _SAMPLES))
                for v in varying
            )
            grid = dict(zip(varying, np.ix_(*(x.astype(int) for x in points)), strict=True))
            met = max(float(np.mean(_holds(step.condition, {**sizes, **grid}))), _LEAST_SHARE)
            yield from shares_run(step.body, counts, sizes, share * met)


def _holds(condition: Expr, values: Mapping[Var, Any]) -> Any:
    """What depends on data counts as true."""
    if condition.op == "select":
        return np.where(*(_holds(x, values) for x in condition.args))
    if condition.op == "bitand":
        return _holds(condition.args[0], values) & _holds(condition.args[1], values)
    if condition.op == "holds" and not condition.parts:
        return ix.evaluate(condition.attr, lambda var: values.get(var, 0), np.minimum) >= 0
    return condition.op != "const" or bool(condition.value)
