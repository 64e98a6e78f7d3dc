"""Applies the laws to a graph, one after another. Each takes time in proportion to the graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from lumora.compiler.constants import fold_constants
from lumora.compiler.constants.editing import edit
from lumora.compiler.ir.expr import Axes
from lumora.compiler.laws import bands, bilinear, masks, phases, regrouping, reuse, running_sums
from lumora.compiler.laws.facts import PLAIN_VIEWS, GraphFacts, is_float_sum
from lumora.compiler.laws.rewrite import Offer, Rewrite, operations
from lumora.compiler.laws.site import Site
from lumora.compiler.laws.writing import NESTED, STORED, TABLE, write
from lumora.graph import index as ix
from lumora.graph import primitives
from lumora.graph.node import Graph, Node, SourceLine, walk
from lumora.graph.rewriting import rebuild
from lumora.graph.state_rollback import raising_unless

AS_WRITTEN = "as written"


class Law(NamedTuple):
    name: str
    is_candidate: Callable[[Node, GraphFacts], bool]
    offer: Callable[[Site], Offer | None]


# Laws that lower the asymptotic cost go first. The later ones may improve on their results.
LAWS = (
    Law("running-sum", masks.is_candidate, running_sums.offer),
    Law("skip-zeros-and-repeats", masks.is_candidate, bands.offer),
    Law("skip-zeros-and-repeats", phases.is_candidate, phases.offer),
    Law("regroup", regrouping.is_candidate, regrouping.offer),
    Law("regroup", reuse.is_candidate, reuse.offer),
    Law("bilinear-scheme", bilinear.is_candidate, bilinear.offer),
)

# Takes the name of a decision, what is on offer, and the site's axes. Names one of the rewrites.
Choose = Callable[[str, Offer, Axes], str]


class AppliedLaw(NamedTuple):
    """One use of a law. A multiplication and an addition are two operations."""

    law: str
    algorithm: str
    line: str
    operations_before: int
    operations_after: int


class RewrittenGraph(NamedTuple):
    graph: Graph
    applied: tuple[AppliedLaw, ...] = ()
    tables: frozenset[Node] = frozenset()  # Their layouts are fixed.
    stored: frozenset[Node] = frozenset()  # Each ends a kernel, as the tables do.
    nested: frozenset[Node] = frozenset()  # Each is a part of its reader's kernel.


def apply_laws(graph: Graph, choose: Choose, allows_checks: bool) -> RewrittenGraph:
    """`graph` has had its constants folded. The bodies of its scans are left as they are."""
    facts, applied = GraphFacts(graph), list[AppliedLaw]()
    for law in LAWS:
        if (changed := _apply(law, facts, choose, allows_checks, applied)) is not facts.graph:
            facts = GraphFacts(changed)
    if not applied:
        return RewrittenGraph(graph)
    graph = facts.graph
    if graph.checks:
        with SourceLine(applied[0].line):
            passed = reduce(partial(primitives.elementwise, "bitand"), graph.checks)
            graph = replace(graph, checks=(raising_unless(passed),))
    marked: dict[tuple[str], set[Node]] = {TABLE: set(), STORED: set(), NESTED: set()}

    def unmark(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op != "call":
            return None
        marked[node.attr].add(inputs[0])
        return inputs[0]

    graph = edit(fold_constants(graph), unmark)
    tables, stored, nested = map(frozenset, marked.values())
    return RewrittenGraph(graph, (*applied,), tables, tables | stored, nested)


def _apply(
    law: Law, facts: GraphFacts, choose: Choose, allows_checks: bool, applied: list[AppliedLaw]
) -> Graph:
    """From the results back, so that a sum can absorb its operands before they are rewritten."""
    graph = facts.graph
    needed, replacements, checks = set(graph.results), dict[Node, Node](), list[Node]()
    known, kept = set(facts.nodes), set[Node]()
    for node in reversed(facts.nodes):
        if node not in needed:
            continue
        is_readable = all(size == 1 or ix.high(size) > 1 for size in node.shape)
        if not (is_readable and law.is_candidate(node, facts)):
            needed.update(node.inputs)
            _keep_operands(node, kept)
            continue
        site = Site(node, facts, kept)
        offer = law.offer(site) or Offer(site.value, {})
        rewrites = {name: x for name, x in offer.rewrites.items() if allows_checks or not x.checks}
        # Repeated layers share a decision. Tuning records hold its name.
        decision = f"{law.name} {list(node.shape)} {offer.written.digest[:8]}"
        chosen = choose(decision, offer._replace(rewrites=rewrites), site.axes) if rewrites else ""
        if chosen not in rewrites:
            needed.update(node.inputs)
            _keep_operands(node, kept)
            continue
        with SourceLine(node.line):
            replacements[node], own_checks = write(site, rewrites[chosen])
        checks += own_checks
        needed.update(walk([replacements[node], *own_checks], stop=known.__contains__))
        before = round(operations(offer.written, site.axes) * offer.share_run)
        applied.append(
            AppliedLaw(law.name, chosen, node.line, before, _after(rewrites[chosen], site))
        )
    if not replacements:
        return graph
    new: dict[Node, Node] = {}
    for node in facts.nodes:
        if node in replacements:
            (new[node],) = _rebuilt([replacements[node]], new)
        else:
            new[node] = node.with_inputs(new[x] for x in node.inputs)
    return replace(
        graph,
        outputs=tuple(new[x] for x in graph.outputs),
        updates=tuple((state, new[x]) for state, x in graph.updates),
        checks=tuple(dict.fromkeys(_rebuilt([*graph.checks, *checks], new))),
    )


def _keep_operands(node: Node, kept: set[Node]) -> None:
    """Adds what a sum that stays as written multiplies, which no other rewrite can then save."""
    pending = [*node.inputs] if is_float_sum(node) else []
    while pending:
        if (x := pending.pop()) not in kept:
            kept.add(x)
            pending += x.inputs if x.op in (*PLAIN_VIEWS, "mul", "div") else ()


def _rebuilt(roots: list[Node], new: dict[Node, Node]) -> tuple[Node, ...]:
    """Only the nodes that `roots` read are passed on, which keeps the total time linear."""
    return rebuild(roots, {x: new[x] for x in walk(roots, stop=new.__contains__) if x in new})


def _after(chosen: Rewrite, site: Site) -> int:
    total = sum(operations(value, axes) for axes, value in chosen.computed_tables)
    return total + operations(chosen.result, chosen.result_axes(site.axes))
