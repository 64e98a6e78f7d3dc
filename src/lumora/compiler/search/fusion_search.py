"""The outer search's space: which of the policy's tunable fusion decisions to flip.

A way to fuse the graph costs what its regions cost, each at the best that its own tuner has found.
"""

from collections import Counter
from dataclasses import dataclass
from math import inf

from lumora.compiler.choices import Choices, Chooser, FusionChoices, Schedule
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.planning.arena import place_in_arena
from lumora.compiler.planning.lifetimes import find_lifetimes
from lumora.compiler.planning.steps import count_runs
from lumora.compiler.search.candidates import Candidate
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.region_tuner import RegionTuner
from lumora.errors import LumoraError

# A descent on the cost model is most of a region's compile time. It is skipped for the cheapest
# regions, up to this share of the program's time, and for any that take less than a Python call.
NEGLIGIBLE_SHARE = 0.04
NEGLIGIBLE_SECONDS = 2e-5


@dataclass(frozen=True, eq=False)
class FusionCandidate(Candidate):
    fusion: FusionChoices
    runs: Counter[RegionTuner]  # How often one call runs each region.

    @property
    def seconds(self) -> float:
        return sum(tuner.seconds * runs for tuner, runs in self.runs.items())

    @property
    def choices(self) -> Choices:
        return Choices(self.fusion, {x.region.key: x.best.decisions.schedule for x in self.runs})

    def shares(self, budget: float) -> dict[RegionTuner, float]:
        """The budget, divided as the time of a call is."""
        total = self.seconds
        return {tuner: budget * tuner.seconds * runs / total for tuner, runs in self.runs.items()}


class FusionSpace:
    """Its decisions are the names of tunable decisions, and True flips one."""

    def __init__(self, context: SearchContext, memory_limit: float) -> None:
        self.context, self.memory_limit = context, memory_limit
        self._tuners: dict[str, RegionTuner] = {}
        self._known: dict[frozenset[str], FusionCandidate] = {}

    def __call__(self, schedule: Schedule) -> FusionCandidate:
        flipped = frozenset(name for name in schedule if schedule[name])
        if flipped not in self._known:
            self._known[flipped] = self._new_candidate(flipped)
        return self._known[flipped]

    def _new_candidate(self, flipped: frozenset[str]) -> FusionCandidate:
        pipeline = self.context.pipeline
        fusion = fit_in_memory(pipeline, FusionChoices(flipped), self.memory_limit)
        fused, decisions = pipeline.fuse(fusion), Chooser(dict.fromkeys(fusion.flipped, True))
        for name in fused.tunable:
            decisions(name, [False, True])
        for key in fused.regions.keys() - self._tuners.keys():
            self._tuners[key] = RegionTuner(fused.regions[key], self.context)
        runs = Counter({self._tuners[key]: times for key, times in count_runs(fused.steps).items()})

        costs = {tuner: tuner.seconds * times for tuner, times in runs.items()}
        negligible, cheaper = NEGLIGIBLE_SHARE * sum(costs.values()), 0.0
        for tuner in sorted(costs, key=costs.__getitem__):
            cheaper += costs[tuner]
            tuner.choose_start(
                is_negligible=cheaper <= negligible or costs[tuner] <= NEGLIGIBLE_SECONDS
            )
            self.context.progress.tick()
        features = Counter[str](waves=1)
        for tuner, times in runs.items():
            features.update({name: amount * times for name, amount in tuner.best.features.items()})
        return FusionCandidate(decisions, features, fusion, runs)


def fit_in_memory(pipeline: Pipeline, fusion: FusionChoices, limit: float) -> FusionChoices:
    """Changes the choices that save the most, one by one, until the arena is within `limit`."""

    def arena_bytes(choices: FusionChoices) -> int:
        steps = pipeline.fuse(choices).steps
        return place_in_arena(find_lifetimes(steps, pipeline.policy.delays_reuse)).nbytes

    while limit < inf and (needed := arena_bytes(fusion)) > limit:
        names = sorted(set(pipeline.fuse(fusion).tunable))
        neighbours = [fusion._replace(flipped=fusion.flipped ^ {name}) for name in names]
        fusion = min(
            fusion._replace(save_memory=not fusion.save_memory),
            *neighbours,
            fusion,
            key=arena_bytes,
        )
        if arena_bytes(fusion) == needed:
            raise LumoraError(f"memory is {limit:,} bytes, but this needs {needed:,}: raise it")
    return fusion
