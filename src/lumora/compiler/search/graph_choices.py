"""The cost model's choice of fusion boundaries, layouts and fused producers, with no timing.

A choice changes only the kernels around it. So those are rebuilt and priced on their own, and
remembered by their structure: repeated layers cost once.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from lumora.compiler.choices import FusionChoices, Schedule
from lumora.compiler.compilation import Compilation
from lumora.compiler.fusion.layouts import ROW_MAJOR, layout_decision
from lumora.compiler.fusion.producers import build_chain, fused_chains
from lumora.compiler.fusion.regions import FusionGroup, Innermost
from lumora.compiler.ir.region import Region
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.planning.steps import count_runs
from lumora.graph.node import Node

MIN_GAIN = 0.04  # Of the kernels that a change touches. Less is within the model's error.
MIN_BOUNDARY_GAIN = 0.1  # The model errs more between kernels that have little in common.
MIN_BOUNDARY_STAKE, MAX_BOUNDARIES = 0.08, 4  # These bound compile time. A search tries the rest.
MIN_SHARE = 0.007  # Of the program's time. A smaller gain is not worth its compile time.

# A region's seconds: with its default schedule, or if it is to be careful after a short descent.
Price = Callable[[Region, bool], float]


def open_decisions(fused: Compilation) -> dict[str, list[Any]]:
    """Each decision that the policy leaves to the cost model, with its options."""
    found: dict[str, list[Any]] = {}
    for node, options in fused.layout_options.items():
        found[layout_decision(node)] = [*{*found.get(layout_decision(node), ()), *options}]
    found = {name: [ROW_MAJOR, *sorted(options, reverse=True)] for name, options in found.items()}
    return found | {edge.name: [False, True] for edges in fused.edges.values() for edge in edges}


def uniform_layouts(decisions: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """All arrays row-major, and all with their channels last. Halfway is slower than either."""
    layouts = {name: options for name, options in decisions.items() if ROW_MAJOR in options}
    return [
        {name: next((x for x in xs if x.endswith(kind)), ROW_MAJOR) for name, xs in layouts.items()}
        for kind in (ROW_MAJOR, "last")
    ]


def stakes(fused: Compilation, for_speed_alone: bool = False) -> dict[str, float]:
    """The fusion boundaries that matter, each with the share of the work that is at stake."""
    found = defaultdict[str, float](float)
    for name, preferred in fused.tunable:
        found[name] += preferred.stake
    kept = {name for name, x in fused.tunable if x.needs_timing and for_speed_alone}
    return {name: x for name, x in found.items() if x >= MIN_SHARE and name not in kept}


def choose_boundaries(pipeline: Pipeline, price: Price) -> frozenset[str]:
    """The boundaries to flip. Each means fusing the whole graph again, so only a few are tried."""
    regions: dict[str, Region] = {}

    def runs(flipped: frozenset[str]) -> Counter[str]:
        fused = pipeline.fuse(FusionChoices(flipped))
        regions.update(fused.regions)
        return Counter(count_runs(fused.steps))

    def total(counts: Counter[str], is_careful: bool) -> float:
        return sum(price(regions[key], is_careful) * n for key, n in counts.items())

    best, at_stake = frozenset[str](), stakes(pipeline.fuse(FusionChoices()), for_speed_alone=True)
    names = [name for name, stake in at_stake.items() if stake >= MIN_BOUNDARY_STAKE]
    for name in sorted(names, key=at_stake.__getitem__, reverse=True)[:MAX_BOUNDARIES]:
        old, new = runs(best), runs(best | {name})
        if _gains(partial(total, old - new), partial(total, new - old), MIN_BOUNDARY_GAIN):
            best |= {name}
    return best


def choose_for_graph(fused: Compilation, price: Price) -> Schedule:
    """Starts from the best layout for all arrays alike, and then changes one decision at a time."""
    decisions, pricer = open_decisions(fused), _Pricer(fused, price)
    starts = uniform_layouts(decisions)
    best: dict[str, Any] = min(starts, key=lambda start: pricer.total(pricer.kernels(start)))
    # Fusion goes first, because an array that is never stored needs no layout.
    for name in sorted(decisions, key=lambda name: name in starts[0]):
        for option in decisions[name]:
            other = best | {name: option}
            old, new = (dict.fromkeys(pricer.kernels(answers)) for answers in (best, other))
            removed, added = [x for x in old if x not in new], [x for x in new if x not in old]
            stake, least = pricer.total(removed), MIN_SHARE * pricer.total(old)
            if stake > 2 * least:
                prices = partial(pricer.total, removed), partial(pricer.total, added)
                best = other if _gains(*prices, max(MIN_GAIN, least / stake)) else best
    return best


def _gains(old: Callable[[bool], float], new: Callable[[bool], float], least: float) -> bool:
    """A poor default schedule can make any change look good, so a gain is priced again."""
    return all(new(is_careful) < (1 - least) * old(is_careful) for is_careful in (False, True))


# A kernel's result, the producers that are fused into it, and the layouts of their arrays.
Kernel = tuple[Node, tuple[Node, ...], tuple[Innermost | None, ...]]


class _Pricer:
    def __init__(self, fused: Compilation, price: Price) -> None:
        self.fused, self.price = fused, price
        self.groups = {x: y for flow in fused.unfused.values() for x, y in flow.groups.items()}
        self.edges = [(edge, edge.name) for edges in fused.edges.values() for edge in edges]
        self.names = {node: layout_decision(node) for node in fused.layout_options}
        touched = {*self.names, *(node for edge, _ in self.edges for node in edge)}
        self.roots = [x for x, group in self.groups.items() if not touched.isdisjoint(group.nodes)]
        self._known: dict[Any, Region] = {}

    def kernels(self, answers: Schedule) -> Iterator[Kernel]:
        chosen = [edge for edge, name in self.edges if answers.get(name)]
        chains = fused_chains(chosen)
        absorbed = {node for members in chains.values() for node in members}
        options = self.fused.layout_options
        layouts = {x: options[x].get(answers.get(name, "")) for x, name in self.names.items()}
        for root in (root for root in self.roots if root not in absorbed):
            members = tuple(chains.get(root, ()))
            yield root, members, tuple(map(layouts.get, self._arrays(root, members)))

    def _arrays(self, root: Node, members: tuple[Node, ...]) -> list[Node]:
        return [x for node in (root, *members) for x in self.groups[node].nodes if x not in members]

    def total(self, kernels: Iterable[Kernel], is_careful: bool = False) -> float:
        return sum(self.price(self._region(*kernel), is_careful) for kernel in kernels)

    def _region(
        self, root: Node, members: tuple[Node, ...], layouts: tuple[Innermost | None, ...]
    ) -> Region:
        key = tuple(self.groups[node].region.key for node in (root, *members)), layouts
        if key not in self._known:
            pairs = zip(self._arrays(root, members), layouts, strict=True)
            own: Mapping[Node, Innermost] = {node: layout for node, layout in pairs if layout}
            parts: list[FusionGroup] = [self.groups[node] for node in (root, *members)]
            panels = self.fused.policy.weight_layouts(parts)
            self._known[key] = build_chain(self.groups, root, members, {**own, **panels}).region
        return self._known[key]
