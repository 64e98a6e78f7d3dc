"""The outer search's space: the fusions and the layouts of a whole graph.

A way to fuse the graph costs what its regions cost, each at the best that its own tuner has found.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import inf

from lumora.compiler.choices import Choices, Chooser, FusionChoices, Schedule
from lumora.compiler.fusion.layouts import ROW_MAJOR
from lumora.compiler.ir.region import Region
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.planning.arena import place_in_arena
from lumora.compiler.planning.lifetimes import find_lifetimes
from lumora.compiler.planning.steps import count_runs
from lumora.compiler.search.candidates import Candidate
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.graph_choices import (
    choose_boundaries,
    choose_for_graph,
    open_decisions,
    stakes,
    uniform_layouts,
)
from lumora.compiler.search.greedy import best_start, descend
from lumora.compiler.search.region_tuner import RegionTuner
from lumora.errors import LumoraError

# Pricing candidates is most of the compile time. So a program's regions share this many, by their
# shares of its time, and one that takes less than a Python call gets none.
MAX_CANDIDATES, NEGLIGIBLE_SECONDS = 300, 2e-5
FEW_REGIONS = 12  # With no more, each option for the graph is also priced with other vector axes.


@dataclass(frozen=True, eq=False)
class FusionCandidate(Candidate):
    fusion: FusionChoices
    runs: Counter[RegionTuner]  # How often one call runs each region.

    @property
    def seconds(self) -> float:
        return sum(tuner.seconds * runs for tuner, runs in self.runs.items())

    @property
    def choices(self) -> Choices:
        return Choices(self.fusion, {x.region.key: x.best.taken for x in self.runs})

    def shares(self, budget: float) -> dict[RegionTuner, float]:
        """The budget, divided as the time of a call is."""
        total = self.seconds
        return {tuner: budget * tuner.seconds * runs / total for tuner, runs in self.runs.items()}


class FusionSpace:
    """True flips a tunable fusion. The defaults of the other decisions are the cost model's."""

    def __init__(self, context: SearchContext, memory_limit: float) -> None:
        self.context, self.memory_limit = context, memory_limit
        self._tuners: dict[str, RegionTuner] = {}
        self.max_candidates = MAX_CANDIDATES
        self._prices: dict[tuple[str, bool], float] = {}
        self._known: dict[FusionChoices, FusionCandidate] = {}

    def __call__(self, schedule: Schedule) -> FusionCandidate:
        fusion = fusion_choices(schedule)
        decisions = open_decisions(self.context.pipeline.fuse(fusion))
        if decisions.keys() - schedule.keys() or not schedule:
            # Another algorithm brings new arrays, which are best laid out as their neighbours are.
            like_others = max(
                uniform_layouts(decisions), key=lambda x: len(x.items() & schedule.items())
            )
            fusion = fusion_choices({**like_others, **self._preferred, **schedule})
        if fusion not in self._known:
            self._known[fusion] = self._new_candidate(fusion)
        return self._known[fusion]

    @cached_property
    def _preferred(self) -> Schedule:
        pipeline, flipped = self.context.pipeline, frozenset[str]()
        if pipeline.policy.tuning.compares_kernels:
            flipped = choose_boundaries(pipeline, self._price)
        others = choose_for_graph(pipeline.fuse(FusionChoices(flipped)), self._price)
        return {**dict.fromkeys(flipped, True), **others}

    def _price(self, region: Region, is_careful: bool) -> float:
        if (region.key, is_careful) not in self._prices:
            self.context.progress.tick()
            model, space = self.context.model, self._tuner(region).space
            regions = self.context.pipeline.fuse(FusionChoices()).regions
            if is_careful:
                candidate = descend(
                    space, model, self.max_candidates // max(len(regions), FEW_REGIONS)
                )
            else:
                candidate = best_start(space, model) if len(regions) <= FEW_REGIONS else space({})
            self._prices[region.key, is_careful] = model.predict(candidate.features)
        return self._prices[region.key, is_careful]

    def _tuner(self, region: Region) -> RegionTuner:
        if region.key not in self._tuners:
            self._tuners[region.key] = RegionTuner(region, self.context)
        return self._tuners[region.key]

    def _new_candidate(self, wanted: FusionChoices) -> FusionCandidate:
        pipeline = self.context.pipeline
        fusion = fit_in_memory(pipeline, wanted, self.memory_limit)
        fused, layouts = pipeline.fuse(fusion), dict(fusion.layouts)
        flips = [*stakes(fused), *(name for name, _ in fused.tunable if name in fusion.flipped)]
        flips += fused.switches
        options = {name: [False, True] for name in flips} | open_decisions(fused)
        options |= {name: [*own] for name, own in fused.algorithms.options.items()}
        answers = {name: layouts.get(name, own[0]) for name, own in options.items()}
        answers |= fused.algorithms.taken
        decisions = Chooser(answers | dict.fromkeys(fusion.flipped, True))
        for name, own in options.items():
            decisions(name, own)
        counts = count_runs(fused.steps)
        runs = Counter({self._tuner(fused.regions[key]): times for key, times in counts.items()})

        costs = {tuner: tuner.seconds * times for tuner, times in runs.items()}
        total = sum(costs.values())
        # The kernels with the most stages take the longest to build, so they get a head start.
        for tuner in sorted(costs, key=lambda x: -len(x.best.taken)):
            share = costs[tuner] / total if costs[tuner] > NEGLIGIBLE_SECONDS else 0
            tuner.choose_start(int(self.max_candidates * share))
            pipeline.build_ahead(tuner.best.tiled)
            self.context.progress.tick()
        features = Counter[str](waves=1)
        for tuner, times in runs.items():
            features.update({name: amount * times for name, amount in tuner.best.features.items()})
        return FusionCandidate(decisions, features, fusion, runs)


def fusion_choices(answers: Schedule) -> FusionChoices:
    flipped = frozenset(name for name, x in answers.items() if x is True)
    named = {(name, x) for name, x in answers.items() if isinstance(x, str) and x != ROW_MAJOR}
    layouts = frozenset(pair for pair in named if pair[0].startswith("layout "))
    return FusionChoices(flipped, layouts=layouts, algorithms=frozenset(named - layouts))


def fit_in_memory(pipeline: Pipeline, fusion: FusionChoices, limit: float) -> FusionChoices:
    """Changes the choices that save the most, one by one, until the arena is within `limit`."""

    def arena_bytes(choices: FusionChoices) -> int:
        steps = pipeline.fuse(choices).steps
        return place_in_arena(find_lifetimes(steps, pipeline.policy.delays_reuse)).nbytes

    while limit < inf and (needed := arena_bytes(fusion)) > limit:
        # Nesting one product in another would trade too much time for its memory.
        names = sorted({name for name, x in pipeline.fuse(fusion).tunable if not x.name})
        neighbours = [fusion._replace(flipped=fusion.flipped ^ {name}) for name in names]
        fusion = min(
            fusion._replace(save_memory=not fusion.save_memory),
            *neighbours,
            fusion,
            key=arena_bytes,
        )
        if arena_bytes(fusion) == needed:
            raise LumoraError(
                f"memory is {limit:,} bytes, but this needs {needed:,}: raise that option"
            )
    return fusion
