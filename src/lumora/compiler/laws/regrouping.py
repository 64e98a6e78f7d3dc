"""Law: sums of products may be regrouped.

    sum_k(sum_j(A[i, j] * B[j, k]) * v[k])  =  sum_j(A[i, j] * sum_k(B[j, k] * v[k]))

It finds the cheapest order of a chain of products, moves a mean or a pooling before a linear layer,
merges linear maps whose weights are constant, and takes a separable window one axis at a time.

A product is distributed over an addition only if a sum is being added, as a bias is. That sum has a
rounding error of the same order already. `(x - y) * (x - y)` may be exact, and stays as it is.
"""

from functools import partial, reduce

import numpy as np

from lumora.compiler.constants.analysis import SMALL_ELEMENTS
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.axes import replace_axes
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import loads
from lumora.compiler.laws import notation
from lumora.compiler.laws.contraction import contract
from lumora.compiler.laws.facts import GraphFacts, is_float_sum, size_of, under_views
from lumora.compiler.laws.rewrite import Offer, Rewrite, Table, operations
from lumora.compiler.laws.site import Site
from lumora.graph import index as ix
from lumora.graph.node import Node

MAX_TERMS, MAX_SUMMED_AXES = 6, 16  # Larger sums are regrouped from an inner one on.
# Sums that cancel are exact in one order and not in another, as differences of close values are.
# A result may be this much smaller than its largest term, and lose as many times its rounding.
MAX_CANCELLATION = 2.0**10
MIN_SAMPLES = 8  # A result with too short an axis for this many is checked whole.
SAMPLING_STEP = 31  # A prime, so that no pattern of padding hides every result.
RANK_ONE_ROUNDINGS = 4  # An outer product that was stored, and normalised, is off by about so many.

Term = tuple[list[Expr], list[Axis]]  # Factors, and the axes that they are summed over.


def is_candidate(node: Node, facts: GraphFacts) -> bool:
    if not is_float_sum(node):
        return False
    (terms,) = node.inputs
    has_many_factors = terms.op == "mul" and any(map(_is_outer_product, terms.inputs))
    has_taps = terms in facts.windowed and sum(terms.shape[i] != 1 for i in node.attr[1]) == 2
    return terms in facts.linear_in_sums or has_many_factors or has_taps


def _is_outer_product(node: Node) -> bool:
    node = under_views(node)
    return node.op == "mul" and all(size_of(under_views(x)) < size_of(node) for x in node.inputs)


def offer(site: Site) -> Offer | None:
    def is_wanted(load: Expr) -> bool:
        node = site.node_of(load)
        is_linear = node in site.facts.linear_in_sums and site.is_dissolvable(load)
        return is_linear or _is_outer_product(node)

    site.set_value(site.expand(site.value, is_wanted))
    terms = _terms(ex.replace_outermost(site.value, partial(_as_outer_product, site)))
    if not terms or any(len(summed) > MAX_SUMMED_AXES for _, summed in terms):
        return None
    draft = Rewrite()
    totals = [contract(draft, factors, summed, site.axes) for factors, summed in terms]
    draft.result = reduce(partial(ex.compute, "add"), totals)
    kernels = [*draft.computed_tables, Table(site.axes, draft.result)]
    if sum(operations(x.value, x.axes) for x in kernels) >= operations(site.value, site.axes):
        return None
    if any(len(factors) > 1 for factors, _ in terms):
        _add_checks(draft, site, terms, totals)
    return Offer(site.value, {"cheapest order": draft})


def _add_checks(draft: Rewrite, site: Site, terms: list[Term], totals: list[Expr]) -> None:
    tables, had_partial_sums = dict(draft.tables), len(ex.reductions([site.value])) > 1
    if had_partial_sums:
        largest = _largest_of_sample(draft, site)
    else:
        largest = draft.require_finite_result(site.axes)
    for (factors, _), total in zip(terms, totals, strict=True):
        first = total
        while inner := [x.attr.buffer for x in loads(first) if x.attr.buffer in tables]:
            first = tables[inner[0]].value
        early = {x.attr.buffer for x in loads(*ex.reductions([first]))}
        later = (x for x in factors if early.isdisjoint(y.attr.buffer for y in loads(x)))
        draft.require_no_magnified_underflow(later, largest)
    if not had_partial_sums:  # As written, nothing could cancel exactly either.
        return
    allowed = ex.compute("mul", largest, ex.const(MAX_CANCELLATION, largest.dtype))
    for factors, summed in map(notation.factorise, totals):
        term = notation.product(map(draft.largest, factors))
        draft.require_at_most(term, allowed)
        draft.require_at_most(term, float(np.finfo(term.dtype).max) / ex.volume(summed) / MAX_TERMS)


def _largest_of_sample(draft: Rewrite, site: Site) -> Expr:
    """A lower bound on the largest result. A large one is not stored and read again for this."""
    axis = max(site.axes, key=lambda axis: axis.high, default=None)
    if not (axis and isinstance(axis.extent, int) and axis.extent >= MIN_SAMPLES * SAMPLING_STEP):
        return draft.require_finite_result(site.axes)
    sampled = Axis("sample", axis.extent // SAMPLING_STEP)
    sample = ex.substitute(draft.result, {axis: SAMPLING_STEP * sampled.index})
    return draft.largest(draft.store(sample, replace_axes(site.axes, {axis: [sampled]})))


def _terms(value: Expr) -> list[Term] | None:
    """`value` as terms to be added, or None if they are too many."""
    done: list[Term] = []
    pending = [notation.factorise(value)]
    while pending:
        factors, summed = pending.pop()
        sums = [x for x in factors if x.op == "add" and ex.reductions([x])]
        if len(done) + len(pending) >= MAX_TERMS or len(sums) > 1:
            return None  # Two of them may be a square, which would cancel if it were expanded.
        if not sums:
            done.append((factors, summed))
            continue
        others = [x for x in factors if x is not sums[0]]
        for addend in sums[0].args:
            term = notation.reduction("sum", notation.product([*others, addend]), summed)
            pending.append(notation.factorise(term))
    return done


def _as_outer_product(site: Site, x: Expr) -> Expr | None:
    """Constant filters of rank one, such as Gaussians, as a column times a row."""
    if x.op != "load" or x.attr.buffer.scope != "weight" or len(x.attr.at) < 2:
        return None
    *leading, row, column = x.attr.at
    is_window = site.node.inputs[0] in site.facts.windowed
    is_window &= all(ix.free(i) and ix.free(i).isdisjoint(site.axes) for i in (row, column))
    if not is_window or size_of(site.node_of(x)) > SMALL_ELEMENTS:
        return None
    filters = site.node_of(x).attr.array.astype(np.float64)
    if not np.isfinite(filters).all():
        return None
    # The row and the column through each filter's largest element determine all the others.
    size = np.abs(filters)
    rows = np.take_along_axis(filters, size.max(-1).argmax(-1)[..., None, None], -2)
    through = np.abs(rows).argmax(-1)[..., None]
    pivots = np.take_along_axis(rows, through, -1)
    columns = np.take_along_axis(filters, through, -1) / np.where(pivots == 0, 1, pivots)
    if (np.abs(columns * rows - filters) > RANK_ONE_ROUNDINGS * np.finfo(x.dtype).eps * size).any():
        return None
    first = site.constant(columns[..., 0].astype(x.dtype), *leading, row)
    return ex.compute(
        "mul", first, site.constant(rows[..., 0, :].astype(x.dtype), *leading, column)
    )
