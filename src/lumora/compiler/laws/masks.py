"""Finds the sums whose terms a mask of two positions makes zero, and on which diagonals it does.

A mask has many spellings: `tril`, a comparison, a stored matrix, an exponent of -inf. But each is a
condition on `i - j`, which is simply evaluated on every diagonal.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.assumptions import assume
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import loads
from lumora.compiler.laws import notation
from lumora.compiler.laws.facts import GraphFacts, is_float_sum, may_be_mask, under_views
from lumora.compiler.laws.rewrite import Rewrite
from lumora.compiler.laws.site import Site
from lumora.compiler.laws.writing import evaluate
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.index import Index, Var
from lumora.graph.node import ELEMENTWISE, Node

MAX_DIAGONALS = 1 << 24  # Each condition is evaluated on all of them.
SKIPPED_BLOCK = 128  # About how far a kernel that skips masked blocks computes beyond the mask.


def is_candidate(node: Node, facts: GraphFacts) -> bool:
    return is_float_sum(node) and node.inputs[0] in facts.masked


@dataclass
class MaskedSum:
    """`sum over j and others of term`, where the term is zero unless `first <= i - j <= last`.

    It has a value at each point of `axes`. If the site sums over `i` too, that is done afterwards.
    """

    term: Expr
    axes: tuple[Axis, ...]
    i: Axis
    j: Axis
    others: list[Axis]
    conditions: dict[Expr, Array]  # On each diagonal, from `-j.high` to `i.high`.
    first: int
    last: int

    @property
    def share_run(self) -> float:
        """Of the whole rectangle, as written."""
        rows, columns = self.i.high + 1, self.j.high + 1
        diagonals = np.arange(self.first - SKIPPED_BLOCK // 2, self.last + SKIPPED_BLOCK // 2 + 1)
        lengths = np.minimum(rows, columns + diagonals) - np.maximum(diagonals, 0)
        return float(lengths.clip(0).sum() / (rows * columns))

    def term_on(self, first: int, last: int) -> Expr:
        """The term, simplified for these diagonals."""
        term = self.term
        for condition, values in self.conditions.items():
            found = np.unique(values[first + self.j.high : last + self.j.high + 1])
            if len(found) == 1:
                term = assume(term, condition, ex.const(found[0], dtypes.bool_))
        return term

    def finish(self, draft: Rewrite, site: Site) -> Rewrite:
        if self.i not in site.axes:
            chunk, row = draft.chunked[self.i].axes
            exists = notation.is_within(chunk.index * row.extent + row.index, self.i.extent)
            rows = draft.result
            rows = rows if rows.op == "load" else draft.store(rows, draft.result_axes(self.axes))
            own = [axis for axis in (chunk, row) if axis.extent != 1]
            draft.result = notation.reduction("sum", notation.zero_unless(exists, rows), own)
            draft.chunked = {}
        return draft

    def partial_sum(self, i: Index, j: Index, along: Axis) -> Expr:
        """The sum as written, over the positions `j` that `along` runs through."""
        pair, at = {self.i, self.j}, {self.i: i, self.j: j}
        factors, _ = notation.factorise(self.term, into_sums=False)
        # Beyond the ends or the mask a factor may be infinite, so it is selected, not multiplied.
        inside = [notation.is_within(position, axis.extent) for axis, position in at.items()]
        inside += [ex.is_nonnegative(i - j - self.first), ex.is_nonnegative(self.last - i + j)]
        paired = place(notation.product(x for x in factors if x.free >= pair), at)
        others = [place(x, at) for x in factors if not x.free >= pair]
        term = notation.product([notation.zero_unless(ex.all_of(inside), paired), *others])
        return notation.reduction("sum", term, [a for a in (along, *self.others) if a.extent != 1])


def place(x: Expr, at: dict[Axis, Index]) -> Expr:
    """`x` at positions that may be out of bounds, where it is zero if it depends on one alone."""
    positions: dict[Var, Index] = {axis: at[axis] for axis in at if axis in x.free}
    moved = ex.substitute(notation.guarded(x), positions)
    if x.op == "load" or len(positions) != 1:
        return moved
    inside = (notation.is_within(at[axis], axis.extent) for axis in at if axis in x.free)
    return notation.zero_unless(ex.all_of(inside), moved)


def depends_on_distance(x: Expr, i: Axis, j: Axis) -> bool:
    """Whether it depends on the two positions only through `i - j`."""
    indices = {index for part in ex.walk([x]) for index in part.indices}
    shifted: dict[Var, Index] = {i: i.index + 1, j: j.index + 1}
    return all(ix.substitute(index, shifted) == index for index in indices)


def read_masked_sum(site: Site) -> MaskedSum | None:
    facts = site.facts

    def is_on_the_way(load: Expr) -> bool:
        node = site.node_of(load)
        return under_views(node).op in ELEMENTWISE and (
            node in facts.masked or node in facts.positional
        )

    value = site.expand(site.value, is_on_the_way)
    value = ex.replace_outermost(value, partial(_as_diagonals, site))
    if value.op != "sum":
        return None
    pairs = [ex.axes_of(x) for x in _conditions(value)]
    rows = [(i, j) for i in (*site.axes, *value.attr) for j in value.attr if {i, j} in pairs]
    if not rows or rows[0][0].high + rows[0][1].high > MAX_DIAGONALS:
        return None
    i, j = rows[0]

    def is_paired(load: Expr) -> bool:
        node = under_views(site.node_of(load))
        is_readable = node.op in ELEMENTWISE or is_float_sum(node)
        return is_readable and (load.free >= {i, j} or node in facts.positional)

    site.set_value(
        ex.replace_outermost(site.expand(value, is_paired), partial(_as_diagonals, site))
    )
    summed = site.value.attr if site.value.op == "sum" else ()
    is_intact = i in (*site.axes, *summed) and j in summed
    return _with_diagonals(site, i, j) if is_intact else None


def _conditions(value: Expr) -> list[Expr]:
    """The largest conditions on positions alone."""

    def is_condition(x: Expr) -> bool:
        return x.dtype == dtypes.bool_ and len(ex.axes_of(x)) == 2 and not loads(x)

    return [x for x in ex.walk([value], into=lambda x: not is_condition(x)) if is_condition(x)]


def _with_diagonals(site: Site, i: Axis, j: Axis) -> MaskedSum | None:
    term, diagonal = site.value.args[0], Axis("diagonal", i.high + j.high + 1)
    conditions, is_zero = {}, np.zeros(diagonal.high + 1, bool)
    for x in _conditions(term):
        if x.free != {i, j} or not depends_on_distance(x, i, j):
            continue
        values = evaluate(ex.substitute(x, {i: diagonal.index - j.high, j: 0}), [diagonal], {})
        assert values is not None
        conditions[x] = values
        for value in (False, True):
            if assume(term, x, ex.const(value, dtypes.bool_)).value == 0:
                is_zero |= values == value
    if is_zero.all() or not is_zero.any():
        return None
    first, last = (np.flatnonzero(~is_zero)[[0, -1]] - j.high).tolist()
    axes, others = (
        (*dict.fromkeys([*site.axes, i]),),
        [a for a in site.value.attr if a not in (i, j)],
    )
    return MaskedSum(term, axes, i, j, others, conditions, first, last)


def _as_diagonals(site: Site, x: Expr) -> Expr | None:
    """A stored matrix that is constant along each diagonal, as a function of `i - j`."""
    if x.op != "load" or not may_be_mask(site.node_of(x)):
        return None
    matrix, (*leading, i, j) = site.node_of(x).attr.array, x.attr.at
    if not np.array_equal(matrix[..., 1:, 1:], matrix[..., :-1, :-1]):
        return None
    table = np.concatenate([matrix[..., 0, :0:-1], matrix[..., 0]], axis=-1)
    columns = table.reshape(-1, table.shape[-1])
    # What a mask writes is zero, or -inf before an exponential. It is in one of the far corners.
    outside = min(columns[0, 0], columns[0, -1], key=lambda n: (n != -np.inf, n != 0))
    if not len(inside := np.flatnonzero((columns != outside).any(axis=0))):
        return None
    first, last, position = int(inside[0]), int(inside[-1]), i - j + matrix.shape[-1] - 1
    value = notation.guarded(site.constant(table, *leading, position))
    if (columns[:, first : last + 1] == columns[0, first]).all():
        value = ex.const(columns[0, first], x.dtype)
    is_inside = notation.is_within(position - first, last - first + 1)
    return ex.compute("select", is_inside, value, ex.const(outside, x.dtype))
