"""Regrouping towards a sum that the program has already.

    sum_j(p[i, j] * sum_e(g[i, e] * v[j, e]))  =  sum_e(g[i, e] * sum_j(p[i, j] * v[j, e]))

The two sides cost the same. But in the gradient of attention, the inner sum on the right is the
forward pass's result, and so two products of the whole square fall away.
"""

from itertools import permutations

from lumora.compiler.fusion.index_maps import output_axes
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.laws import notation
from lumora.compiler.laws.facts import GraphFacts, factors_of, is_float_sum, under_views
from lumora.compiler.laws.rewrite import Offer, Rewrite
from lumora.compiler.laws.site import Site
from lumora.graph import index as ix
from lumora.graph.index import Index, Var
from lumora.graph.node import Node


def is_candidate(node: Node, facts: GraphFacts) -> bool:
    return any(
        frozenset((outer, inner)) in facts.products
        for outer, total in permutations(factors_of(node), 2)
        for inner in factors_of(total)
    )


def offer(site: Site) -> Offer | None:
    loads, _ = notation.factorise(site.value)
    for total in (x for x in loads if x.op == "load" and is_float_sum(site.node_of(x))):
        written = site.expand(site.value, {total}.__contains__)
        factors, summed = notation.factorise(written)
        if len(factors) != 3 or any(x.op != "load" for x in factors):
            continue
        for *pair, later in permutations(factors):
            node = site.facts.products.get(frozenset(under_views(site.node_of(x)) for x in pair))
            own = [axis for axis in summed if axis not in later.free]
            if (
                node
                and node is not site.node_of(total)
                and (known := _match(site, node, pair, own))
            ):
                rest = [axis for axis in summed if axis not in own]
                draft = Rewrite(notation.reduction("sum", notation.product([later, known]), rest))
                largest = draft.require_finite_result(site.axes)
                draft.require_no_magnified_underflow([later], largest)
                return Offer(written, {"a sum that is known": draft})
    return None


def _match(site: Site, node: Node, pair: list[Expr], summed: list[Axis]) -> Expr | None:
    """The element of `node` that equals the product of `pair` summed over these axes, if any."""
    axes = [Axis(f"known {axis}", axis.extent) for axis in output_axes(node.shape)]
    load = site.load(node, tuple(axis.index for axis in axes))
    factors, own = notation.factorise(site.definition(load))
    if [x.op == "load" and x.attr.buffer for x in factors] != [x.attr.buffer for x in pair]:
        return None
    positions: dict[Var, Index] = {
        var: wanted
        for x, y in zip(factors, pair, strict=True)
        for position, wanted in zip(x.attr.at, y.attr.at, strict=True)
        for var in ix.free(position)
        if position == var.index
    }
    same_terms = [ex.substitute(x, positions) for x in factors] == pair
    same_axes = {(positions.get(a), a.extent) for a in own} == {(a.index, a.extent) for a in summed}
    known = ex.substitute(load, positions)
    is_bound = known.free.isdisjoint((*axes, *summed))
    return known if same_terms and same_axes and is_bound else None
