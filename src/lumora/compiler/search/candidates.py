"""The points of a search space, and the space of one region's schedules."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from lumora.compiler.choices import Chooser, Schedule
from lumora.compiler.compilation import TiledRegion
from lumora.compiler.ir.region import Region
from lumora.compiler.pipeline import Pipeline
from lumora.graph.index import Sizes

# The cost model has to promise this much for another form than the one with the fewest passes,
# because it underrates what an extra pass costs.
OTHER_FORM_PENALTY = 1.1


@dataclass(frozen=True, eq=False)
class Candidate:
    """A full set of decisions, and the cost model's features for the program that they give."""

    decisions: Chooser
    features: Mapping[str, float]

    @property
    def taken(self) -> Schedule:
        return self.decisions.taken

    @property
    def options(self) -> Mapping[str, Sequence[Any]]:
        return self.decisions.options

    @cached_property
    def asked(self) -> Schedule:
        """The decisions that were not left to their defaults."""
        return {name: x for name, x in self.taken.items() if self.decisions.schedule.get(name) == x}

    @cached_property
    def key(self) -> str:
        return json.dumps(self.taken, sort_keys=True)

    def changes(self) -> list[tuple[str, Any]]:
        """Each way to change one decision."""
        return [(name, x) for name, xs in self.options.items() for x in xs if x != self.taken[name]]


C = TypeVar("C", bound=Candidate)
SearchSpace = Callable[[Schedule], C]  # It completes some decisions with the defaults of the rest.


@dataclass(frozen=True, eq=False)
class KernelCandidate(Candidate):
    tiled: TiledRegion


class ScheduleSpace:
    """If `is_cold`, weights and states are in no cache when the region runs."""

    def __init__(self, pipeline: Pipeline, region: Region, sizes: Sizes, is_cold: bool) -> None:
        self.pipeline, self.region, self.sizes, self.is_cold = pipeline, region, sizes, is_cold
        self._known: dict[frozenset[Any], KernelCandidate] = {}

    def __call__(self, schedule: Schedule) -> KernelCandidate:
        key = frozenset(schedule.items())
        if key not in self._known:
            tiled = self.pipeline.tile(self.region, schedule, self.is_cold)
            self._known[key] = KernelCandidate(tiled.decisions, self._features(tiled), tiled)
        return self._known[key]

    def _features(self, tiled: TiledRegion) -> dict[str, float]:
        total = Counter[str]()
        for program in tiled.programs:
            total.update(self.pipeline.backend.features(program, self.sizes, self.is_cold))
        first_form, *_ = self.pipeline.equivalent_forms(self.region).values()
        penalty = 1 if tiled.form is first_form else OTHER_FORM_PENALTY
        return {name: amount * penalty for name, amount in total.items()}
