"""The cheapest order in which to sum a product of factors over some axes, as for an einsum.

Each step sums one axis, or a few, out of the factors that have it. That is a dynamic programme over
the sets of axes that are left, which keeps only its best states once there are many.
"""

from functools import lru_cache
from typing import NamedTuple

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.laws import notation
from lumora.compiler.laws.rewrite import Rewrite, Table, elements_read, multiply_adds
from lumora.graph import index as ix

BEAM_WIDTH = 10  # The order is exact for up to five axes.
TERMS_PER_ELEMENT = 8  # Between orders of equal arithmetic, it prefers to move less memory.


class _State(NamedTuple):
    cost: int
    factors: tuple[Expr, ...]
    tables: tuple[Table, ...] = ()


def contract(draft: Rewrite, factors: list[Expr], summed: Axes, kept: Axes) -> Expr:
    """The sum, whose partial sums become tables of `draft`."""
    best = _best_order(tuple(factors), tuple(summed), tuple(kept))
    for table in best.tables:
        draft.add(table)
    return notation.product(best.factors)


@lru_cache(maxsize=1 << 8)  # Repeated layers ask the same.
def _best_order(
    factors: tuple[Expr, ...], summed: tuple[Axis, ...], kept: tuple[Axis, ...]
) -> _State:
    unread = [axis for axis in summed if axis not in ex.axes_of(*factors)]
    if unread:  # Equal terms are counted.
        number = ex.integer(ix.count(axis.extent for axis in unread))
        factors += (ex.compute("cast", number, dtype=factors[0].dtype),)
    summed = tuple(axis for axis in summed if axis not in unread)
    # By the number of axes that are left, and then by those axes.
    levels: list[dict[tuple[Axis, ...], _State]] = [{} for _ in range(len(summed) + 1)]
    levels[-1][summed] = _State(0, factors)
    for level in reversed(levels[1:]):
        for left, state in sorted(level.items(), key=lambda x: x[1].cost)[:BEAM_WIDTH]:
            for axes in _next_axes(state.factors, left):
                rest = tuple(axis for axis in left if axis not in axes)
                new, known = _sum_over(state, axes, rest, kept), levels[len(rest)].get(rest)
                if known is None or new.cost < known.cost:
                    levels[len(rest)][rest] = new
    return levels[0][()]


def _next_axes(factors: tuple[Expr, ...], left: tuple[Axis, ...]) -> list[tuple[Axis, ...]]:
    """Each axis by itself, and with all others that only the same factors have."""
    owners = {axis: {i for i, x in enumerate(factors) if axis in x.free} for axis in left}
    groups = (tuple(other for other in left if owners[other] <= owners[axis]) for axis in left)
    return list(dict.fromkeys([*groups, *((axis,) for axis in left)]))


def _sum_over(
    state: _State, axes: tuple[Axis, ...], rest: tuple[Axis, ...], kept: tuple[Axis, ...]
) -> _State:
    inside = [x for x in state.factors if not x.free.isdisjoint(axes)]
    outside = tuple(x for x in state.factors if x.free.isdisjoint(axes))
    total = notation.reduction("sum", notation.product(inside), axes)
    # Overlapping windows share their partial sums, as the rows of a separable filter do.
    draft = Rewrite()
    load = draft.store_windows(total, (*kept, *rest), rest)
    (table,) = draft.tables.values()
    moved = ex.volume(table.axes) + sum(elements_read(table.value).values())
    cost = multiply_adds(table.value, table.axes) + TERMS_PER_ELEMENT * moved
    is_constant = table.buffer.scope == "weight"
    if not (rest or is_constant):
        return _State(state.cost + cost, (*outside, total), state.tables)
    factors = (*outside, load)
    return _State(state.cost + (0 if is_constant else cost), factors, (*state.tables, table))
