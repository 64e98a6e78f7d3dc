"""Extraction: picks a few equivalent forms of a region from its e-graph, for the search to try."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from lumora.compiler.algebra import heuristics, moments, online
from lumora.compiler.algebra.guards import HOISTED, needs_guard, out_of_range
from lumora.compiler.algebra.saturate import HOISTS, EClass, EGraph, ENode, rule_names, saturate
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.region import RangeGuard, Region
from lumora.graph import dtypes
from lumora.graph import index as ix

AS_WRITTEN = "as written"


@dataclass(frozen=True)
class AlgebraicForm:
    """One way to compute a region's values."""

    region: Region
    find_rules: Callable[[], tuple[str, ...]] = tuple

    @cached_property
    def rules(self) -> tuple[str, ...]:
        """The rules that lead to this form. Finding them saturates again, so it is done lazily."""
        return self.find_rules()


class _ExprCost(NamedTuple):
    passes: int  # The longest chain of reductions in which each waits for the one before.
    is_guarded: bool  # Its kernel must test for overflow, and contain the region as written too.
    work: int  # The number of operations, weighted by `OP_COSTS`.


class _PricedENode(NamedTuple):
    enode: ENode
    expr: Expr
    cost: _ExprCost
    changes: int  # How many of its subexpressions differ from those written. Fewer wins a tie.


def equivalent_forms(region: Region, without: Collection[str] = ()) -> dict[str, AlgebraicForm]:
    """The e-graph's forms, the region as written, and that with its variances in one pass.

    The rules named in `without` are not used.
    """
    forms = _extracted_forms(region, without) | {AS_WRITTEN: AlgebraicForm(region)}
    if moments.RULE not in without and (one_pass := moments.in_one_pass(region)):
        forms["one pass"] = AlgebraicForm(one_pass, lambda: (moments.RULE,))
    return forms


def _extracted_forms(region: Region, without: Collection[str]) -> dict[str, AlgebraicForm]:
    """The form with the fewest passes, and that with the least work. Equal ones are given once."""
    # The e-graph has one root, so several values are joined in pairs by the pseudo-op `both`.
    root = reduce(lambda *pair: ex.make("both", pair, dtypes.float32), region.values)
    egraph = saturate(root, without)
    if egraph is None:
        return {}
    found, seen = {}, {root}
    for name, minimise_passes in (("fewest passes", True), ("least work", False)):
        best = _cheapest(egraph, minimise_passes)
        value, as_written = _build(egraph, best)
        if value not in seen and (rewritten := _guarded_region(region, value, as_written)):
            seen.add(value)
            cost = best[egraph.root].cost
            find_rules = partial(_needed_rules, root, egraph.fired, minimise_passes, cost)
            found[name] = AlgebraicForm(rewritten, find_rules)
    return found


def _cheapest(egraph: EGraph, minimise_passes: bool) -> dict[EClass, _PricedENode]:
    """The cheapest member of each class, found by propagating costs up until none improves."""
    best: dict[EClass, _PricedENode] = {}
    # A guard tests a tile's results, so it cannot see a sum that varies inside another reduction.
    reduced = {axis for axes in egraph.axes.values() for axis in axes}

    def rank(x: _PricedENode) -> tuple[int, ...]:
        # `is_guarded` ranks above `work`, so the default form takes a guard only to save a pass.
        return (*x.cost, x.changes) if minimise_passes else (x.cost.work, x.changes)

    members = [(eclass, enode) for eclass, enodes in egraph.classes.items() for enode in enodes]
    if not minimise_passes:  # Online sums only save passes, at the price of more work.
        members = [(eclass, enode) for eclass, enode in members if enode.name != "Online"]
    parents = defaultdict(list)
    for eclass, enode in members:
        for child in enode.children:
            parents[child].append((eclass, enode))
    worklist = deque((eclass, enode) for eclass, enode in members if not enode.children)
    while worklist:
        eclass, enode = worklist.popleft()
        if all(child in best for child in enode.children):
            priced = _price(egraph, eclass, enode, [best[child] for child in enode.children])
            is_legal = priced.expr.free.isdisjoint(reduced) or not needs_guard(priced.expr)
            if is_legal and (eclass not in best or rank(priced) < rank(best[eclass])):
                best[eclass] = priced
                worklist.extend(parents[eclass])
    return best


def _price(egraph: EGraph, eclass: EClass, enode: ENode, args: list[_PricedENode]) -> _PricedENode:
    """The cost of `enode`, given the cheapest member of each of its children."""
    x = _to_expr(egraph, enode, tuple(arg.expr for arg in args))
    results = ex.volume(ex.axes_of(x))
    evaluations, passes = results, max((arg.cost.passes for arg in args), default=0)
    if x.op in ex.REDUCTIONS:
        evaluations, passes = ex.volume(ex.axes_of(x).union(x.attr)), passes + 1
    # Every node costs at least 1, so that no cycle in the e-graph is free.
    work = 1 + evaluations * heuristics.OP_COSTS.get(x.op, 1) + sum(arg.cost.work for arg in args)
    if needs_guard(x):
        work += results * heuristics.GUARD_COST
    is_guarded = needs_guard(x) or any(arg.cost.is_guarded for arg in args)
    changes = sum(arg.changes for arg in args) + (0 if egraph.originals.get(eclass) is x else 1)
    return _PricedENode(enode, x, _ExprCost(passes, is_guarded, work), changes)


def _build(egraph: EGraph, best: dict[EClass, _PricedENode]) -> tuple[Expr, dict[Expr, Expr]]:
    """The root's expression, and a map from its subexpressions to how they were written.

    A priced expression may hold a child that was later improved, so all are built again here.
    Each class then becomes the same expression wherever it is used.
    """
    as_written: dict[Expr, Expr] = {}

    @cache
    def build(eclass: EClass) -> Expr:
        enode = best[eclass].enode
        x = _to_expr(egraph, enode, tuple(map(build, enode.children)))
        if eclass in egraph.originals:
            as_written[x] = egraph.originals[eclass]
        return x

    return build(egraph.root), as_written


def _to_expr(egraph: EGraph, enode: ENode, args: tuple[Expr, ...]) -> Expr:
    """The expression for one constructor of rules.egg, applied to `args`."""
    name, literals, _ = enode
    if name == "Const":
        value, width = literals
        return ex.const(value, np.dtype(f"f{width}"))
    if name in ("Leaf", "Other1", "Other2", "Fold"):
        original = egraph.exprs[literals[0]]
        return ex.with_args(original, args) if args else original
    if name == "Not":
        return ex.negation(args[0])
    if name == "Any":
        return online.anywhere(args[0], egraph.axes[literals[0]])
    dtype = args[-1].dtype
    op = "sum" if name == "Online" else HOISTS.get(name, name.lower())
    if op in ex.RUNNING:
        limits = np.finfo(dtype)
        floor = limits.min if literals[1] == "lowest" else limits.smallest_subnormal
        return ex.make(op, (*args, ex.const(floor, dtype)), dtype)
    return ex.make(op, args, dtype, egraph.axes[literals[0]] if literals else None)


def _guarded_region(region: Region, root: Expr, as_written: dict[Expr, Expr]) -> Region | None:
    """`region` with the values under `root`, or None if they need a guard that no tile can test."""
    test = _expand(out_of_range(root, as_written))
    if not ex.axes_of(test) <= {*region.axes}:
        return None
    guard = None if test is ex.FALSE else RangeGuard(test, region.values)
    return replace(region, values=_split_values(_expand(root)), guard=guard)


def _split_values(x: Expr) -> tuple[Expr, ...]:
    return (*_split_values(x.args[0]), x.args[1]) if x.op == "both" else (x,)


def _expand(root: Expr) -> Expr:
    """`root` with its hoisted factors, and its online sums' last steps, as plain operations."""
    done: dict[Expr, Expr] = {}
    sums: dict[Expr, Expr] = {}  # The sum that each hoisted operation applies to.
    for x in ex.walk([root]):
        value = ex.make(HOISTED.get(x.op, x.op), tuple(done[a] for a in x.args), x.dtype, x.attr)
        if x.op in HOISTED:
            sums[x] = sums.get(x.args[0], x.args[0])
            # An empty sum is 0, even if what was hoisted out of it is not finite.
            has_terms = ex.is_nonnegative(ix.count(axis.extent for axis in sums[x].attr) - 1)
            value = ex.compute("select", has_terms, value, ex.const(0, x.dtype))
        done[x] = online.finalise(value) if online.is_online_sum(x) else value
    return done[root]


def _needed_rules(
    root: Expr, fired: set[str], minimise_passes: bool, cost: _ExprCost
) -> tuple[str, ...]:
    """A minimal set of rules that reaches a form of this cost, found by dropping each in turn."""
    dropped = set(rule_names()) - fired
    needed = []
    for name in sorted(fired.intersection(rule_names())):
        if name.startswith("commute"):  # Nearly every form needs these, so reports omit them.
            continue
        egraph = saturate(root, {*dropped, name})
        assert egraph is not None
        if _cheapest(egraph, minimise_passes)[egraph.root].cost == cost:
            dropped.add(name)
        else:
            needed.append(name)
    return tuple(needed)
