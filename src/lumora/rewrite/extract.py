"""A few equal forms of a region, drawn from its e-graph for the search to choose among."""

from collections.abc import Collection
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lumora.rewrite import expr as ex
from lumora.rewrite.expr import Expr, Region
from lumora.rewrite.online import finished
from lumora.rewrite.saturate import NAMES, EGraph, ENode, saturate

_OPS = {name: op for op, name in NAMES.items()} | {"Select": "select", "Online": "sum"}
_WORK = {"exp2": 12, "log2": 16, "sin": 20, "div": 4, "sqrt": 4, "const": 0}


class Form(NamedTuple):
    region: Region
    rules: tuple[str, ...] = ()  # Those that shaped it.


class _Best(NamedTuple):
    passes: int  # The depth of reductions that wait for one another.
    work: float
    expr: Expr
    enode: ENode


def forms(region: Region, without: Collection[str] = ()) -> dict[str, Form]:
    """The fewest passes, the least work, and the region as written, where these differ."""
    found: dict[Expr, tuple[str, Form]] = {}
    if (egraph := saturate(region.values[0], without)) is not None:
        for name, passes_first in (("fewest passes", True), ("least work", False)):
            value, rules = _extract(egraph, passes_first)
            if value is not region.values[0]:
                found.setdefault(value, (name, Form(region.with_values([value]), rules)))
    return {**dict(found.values()), "as written": Form(region)}


def _extract(egraph: EGraph, passes_first: bool) -> tuple[Expr, tuple[str, ...]]:
    best: dict[Any, _Best] = {}

    def rank(choice: _Best) -> tuple[float, float]:
        return choice.passes * passes_first, choice.work

    changed = True
    while changed:
        changed = False
        for eclass, enodes in egraph.classes.items():
            for enode in enodes:
                if all(c in best for c in enode.children) and (
                    passes_first or enode.name != "Online"
                ):
                    choice = _price(egraph, eclass, enode, [best[c] for c in enode.children])
                    if eclass not in best or rank(choice) < rank(best[eclass]):
                        best[eclass], changed = choice, True

    # Built afresh, each class becomes one expression wherever it is used.
    built: dict[Any, Expr] = {}
    rules: set[str] = set()

    def build(eclass: Any) -> Expr:
        if eclass not in built:
            enode = best[eclass].enode
            x = _expr(egraph, enode, tuple(map(build, enode.children)))
            built[eclass] = finished(x) if enode.name == "Online" else x
            rules.update(egraph.why.get(eclass, ()))
        return built[eclass]

    return build(egraph.root), tuple(sorted(rules))


def _price(egraph: EGraph, eclass: Any, enode: ENode, children: list[_Best]) -> _Best:
    x = _expr(egraph, enode, tuple(child.expr for child in children))
    reduces = x.op in ex.REDUCTIONS
    points = prod(axis.high + 1 for axis in ex.axes_of(x).union(x.attr if reduces else ()))
    work = points * _WORK.get(x.op, 1) + 1 + sum(child.work for child in children)
    passes = max((child.passes for child in children), default=0) + reduces
    as_written = egraph.originals.get(eclass) is x  # Wins ties.
    return _Best(passes, work * (1 if as_written else 1 + 1e-9), x, enode)


def _expr(egraph: EGraph, enode: ENode, args: tuple[Expr, ...]) -> Expr:
    name, values, _ = enode
    if name == "Const":
        return ex.const(values[0], np.dtype(f"f{values[1]}"))
    if name in ("Leaf", "Other1", "Other2", "Fold"):
        template = egraph.exprs[values[0]]
        return ex.with_args(template, args) if args else template
    dtype = args[-1].dtype
    if name in ("Run", "Prev"):
        limits = np.finfo(dtype)
        floor = ex.const(limits.min if values[1] == "lowest" else limits.smallest_subnormal, dtype)
        return ex.make(name.lower(), (*args, floor), dtype)
    return ex.make(_OPS[name], args, dtype, egraph.groups[values[0]] if values else None)
