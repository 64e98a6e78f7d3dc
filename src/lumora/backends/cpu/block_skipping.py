"""For the cost model: how often each stage really runs, where masked blocks are skipped."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.tiles import BlockLoop, Stage, Step, first_tile_value
from lumora.graph import index as ix

_SAMPLES = 12  # Along each coordinate: enough to see the shape of a mask.
_MIN_SHARE = 0.02  # Samples may miss a narrow band, so no stage counts as free.


def executed_shares(
    steps: Sequence[Step], counts: ix.Sizes, sizes: ix.Sizes, share: float = 1.0
) -> Iterator[float]:
    """One share for each stage, in order. `counts` are those of the enclosing tiles and blocks."""
    for step in steps:
        if isinstance(step, Stage):
            yield share
        elif isinstance(step, BlockLoop):
            inner = {**counts, step.block: first_tile_value(step.count, sizes)}
            yield from executed_shares(step.body, inner, sizes, share)
        else:
            varying = {var: max(n, 1) for var, n in counts.items() if var in step.condition.free}
            samples = (np.linspace(0, n - 1, min(n, _SAMPLES), dtype=int) for n in varying.values())
            grid = dict(zip(varying, np.ix_(*samples), strict=True))
            met = max(float(np.mean(_evaluate(step.condition, {**sizes, **grid}))), _MIN_SHARE)
            yield from executed_shares(step.body, counts, sizes, share * met)


def _evaluate(condition: Expr, values: Mapping[ix.Var, Any]) -> Any:
    """A condition on arrays of positions. One that depends on data counts as true."""
    if condition.op == "select":
        return np.where(*(_evaluate(x, values) for x in condition.args))
    if condition.op == "bitand":
        return _evaluate(condition.args[0], values) & _evaluate(condition.args[1], values)
    if condition.op == "holds" and not condition.parts:
        return ix.evaluate(condition.attr, lambda var: values.get(var, 0), np.minimum) >= 0
    return condition.op != "const" or bool(condition.value)
