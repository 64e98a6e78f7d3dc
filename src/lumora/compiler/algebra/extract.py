"""A few equal forms of a region, drawn from its e-graph for the search to choose among."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from lumora.compiler.algebra.guards import HOISTED, needs_guard, out_of_range
from lumora.compiler.algebra.online import FALSE, anywhere, finished, negation
from lumora.compiler.algebra.saturate import HOISTS, NAMES, EGraph, ENode, rule_names, saturate
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr, RangeGuard, Region
from lumora.graph import dtypes
from lumora.graph import index as ix

_OPS = {name: op for op, name in NAMES.items()} | HOISTS | {"Select": "select", "Online": "sum"}
_WORK = {"exp2": 12, "log2": 16, "sin": 20, "div": 4, "sqrt": 4, "const": 0, "hoisted div": 4}
_GUARD_WORK = 8  # Operations that test one result of a rewritten sum.


@dataclass(frozen=True)
class Form:
    region: Region
    explain: Callable[[], tuple[str, ...]] = tuple

    @cached_property
    def rules(self) -> tuple[str, ...]:
        """The rules that shaped it. Finding them runs the rules again, so it waits until asked."""
        return self.explain()


class _Cost(NamedTuple):
    passes: int  # The depth of reductions that wait for one another.
    is_guarded: bool  # Its kernel must test its range, and hold the region as written too.
    work: int


class _Best(NamedTuple):
    cost: _Cost
    changes: int  # What was written wins ties.
    expr: Expr
    enode: ENode


def forms(region: Region, without: Collection[str] = ()) -> dict[str, Form]:
    """The fewest passes, the least work, and the region as written, where these differ."""
    root = reduce(lambda *pair: ex.make("both", pair, dtypes.float32), region.values)
    found: dict[Expr, tuple[str, Form]] = {}
    if (egraph := saturate(root, without)) is not None:
        for name, passes_first in (("fewest passes", True), ("least work", False)):
            best = _choose(egraph, passes_first)
            built = _build(egraph, best)
            value = built[egraph.root]
            as_written = {built[c]: x for c, x in egraph.originals.items() if c in built}
            if value is not root and (rewritten := _rewritten(region, value, as_written)):
                explain = partial(_needed, root, egraph.fired, passes_first, best[egraph.root].cost)
                found.setdefault(value, (name, Form(rewritten, explain)))
    return {**dict(found.values()), "as written": Form(region)}


def _rewritten(region: Region, root: Expr, as_written: dict[Expr, Expr]) -> Region | None:
    """`region` with the values under `root`, or None if they need a guard that no tile can test."""
    test = _finish(out_of_range(root, as_written))
    if not ex.axes_of(test) <= {*region.axes}:
        return None
    guard = None if test is FALSE else RangeGuard(test, region.values)
    return replace(region, values=tuple(_parted(_finish(root))), guard=guard)


def _parted(x: Expr) -> list[Expr]:
    return [*_parted(x.args[0]), x.args[1]] if x.op == "both" else [x]


def _needed(root: Expr, fired: set[str], passes_first: bool, cost: _Cost) -> tuple[str, ...]:
    """Rules that together reach a form of this cost, and of which none can be left out."""
    idle = {name for name in rule_names() if name not in fired}
    needed = []
    for name in sorted(fired.intersection(rule_names())):
        if name.startswith("commute"):
            continue
        egraph = saturate(root, {*idle, name})
        assert egraph is not None
        if _choose(egraph, passes_first)[egraph.root].cost == cost:
            idle.add(name)
        else:
            needed.append(name)
    return tuple(needed)


def _choose(egraph: EGraph, passes_first: bool) -> dict[Any, _Best]:
    """The cheapest member of each class. With `passes_first`, a guard must save a pass."""
    best: dict[Any, _Best] = {}
    # A guard tests a tile's results, so it cannot see a sum that varies inside another reduction.
    reduced = {axis for axes in egraph.groups.values() for axis in axes}

    def rank(choice: _Best) -> tuple[int, ...]:
        return (
            (*choice.cost, choice.changes) if passes_first else (choice.cost.work, choice.changes)
        )

    members = [(eclass, enode) for eclass, enodes in egraph.classes.items() for enode in enodes]
    # Online sums are there only to save passes.
    members = [member for member in members if passes_first or member[1].name != "Online"]
    parents = defaultdict(list)
    for eclass, enode in members:
        for child in enode.children:
            parents[child].append((eclass, enode))
    waiting = deque(member for member in members if not member[1].children)
    while waiting:
        eclass, enode = waiting.popleft()
        if all(child in best for child in enode.children):
            choice = _price(egraph, eclass, enode, [best[child] for child in enode.children])
            is_legal = choice.expr.free.isdisjoint(reduced) or not needs_guard(choice.expr)
            if is_legal and (eclass not in best or rank(choice) < rank(best[eclass])):
                best[eclass] = choice
                waiting.extend(parents[eclass])
    return best


def _price(egraph: EGraph, eclass: Any, enode: ENode, children: list[_Best]) -> _Best:
    x = _expr(egraph, enode, tuple(child.expr for child in children))
    reduces = x.op in ex.REDUCTIONS
    points = ex.volume(ex.axes_of(x).union(x.attr if reduces else ()))
    work = points * _WORK.get(x.op, 1) + 1 + sum(child.cost.work for child in children)
    work += ex.volume(ex.axes_of(x)) * _GUARD_WORK * needs_guard(x)
    passes = max((child.cost.passes for child in children), default=0) + reduces
    is_guarded = needs_guard(x) or any(child.cost.is_guarded for child in children)
    changes = (egraph.originals.get(eclass) is not x) + sum(child.changes for child in children)
    return _Best(_Cost(passes, is_guarded, work), changes, x, enode)


def _build(egraph: EGraph, best: dict[Any, _Best]) -> dict[Any, Expr]:
    """Built afresh, each class becomes one expression wherever it is used."""
    built: dict[Any, Expr] = {}

    def build(eclass: Any) -> Expr:
        if eclass not in built:
            enode = best[eclass].enode
            built[eclass] = _expr(egraph, enode, tuple(map(build, enode.children)))
        return built[eclass]

    build(egraph.root)
    return built


def _finish(root: Expr) -> Expr:
    """Spell out hoisted and online sums in plain operations."""
    done: dict[Expr, Expr] = {}
    sums: dict[Expr, Expr] = {}  # The sum that each hoisted operation applies to.
    for x in ex.walk([root]):
        args = tuple(done[arg] for arg in x.args)
        if x.op in HOISTED:
            total = sums[x] = sums.get(x.args[0], x.args[0])
            # An empty sum is 0, even if what was moved out of it is not finite.
            has_terms = ex.holds(ix.count(axis.extent for axis in total.attr) - 1)
            scaled = ex.make(HOISTED[x.op], args, x.dtype)
            done[x] = ex.compute("select", has_terms, scaled, ex.const(0, x.dtype))
        else:
            done[x] = ex.make(x.op, args, x.dtype, x.attr)
            done[x] = finished(done[x]) if x.op == "sum" and len(args) > 1 else done[x]
    return done[root]


def _expr(egraph: EGraph, enode: ENode, args: tuple[Expr, ...]) -> Expr:
    name, values, _ = enode
    if name == "Const":
        return ex.const(values[0], np.dtype(f"f{values[1]}"))
    if name in ("Leaf", "Other1", "Other2", "Fold"):
        template = egraph.exprs[values[0]]
        return ex.with_args(template, args) if args else template
    if name == "Not":
        return negation(args[0])
    if name == "Any":
        return anywhere(args[0], egraph.groups[values[0]])
    dtype = args[-1].dtype
    if name in ("Run", "Prev"):
        limits = np.finfo(dtype)
        floor = ex.const(limits.min if values[1] == "lowest" else limits.smallest_subnormal, dtype)
        return ex.make(name.lower(), (*args, floor), dtype)
    return ex.make(_OPS[name], args, dtype, egraph.groups[values[0]] if values else None)
