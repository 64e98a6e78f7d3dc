"""The first choice for a region, before anything is timed: a greedy descent on the cost model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import inf
from typing import Any, Generic

from lumora.compiler.choices import Kind, Schedule
from lumora.compiler.search.candidates import C, SearchSpace
from lumora.compiler.search.cost_model import CostModel

MIN_WORK_SECONDS = 2e-6  # With less work than this, starting the kernel is most of its time.
MAX_MISSES = 2  # Options come nearest or likeliest first, and each costs a tiling.
MAX_COST_RATIO = 0.985  # A smaller predicted gain is no reason to leave a default.
MAX_STARTS, START_MARGIN = 2, 1.2  # Each start costs a sweep, so only promising ones get one.
TRUST_IN_TRANSFER = 1.3  # A timing on other hardware outweighs a prediction up to this much better.


def descend(space: SearchSpace[C], model: CostModel, max_candidates: float = inf) -> C:
    """Changes one decision at a time, and keeps each change that is predicted to help.

    The decisions that gain most come first, since it stops after pricing `max_candidates`.
    """
    descent, default = _Descent(space, model, max_candidates), space({})
    work = {name: amount for name, amount in default.features.items() if name != "waves"}
    if model.predict(work) < MIN_WORK_SECONDS:
        return default
    best, *others = descent.starts(default, (Kind.STRUCTURE, Kind.VECTOR_AXIS))[:MAX_STARTS]
    promising = [best, *(x for x in others if descent.cost(x) < START_MARGIN * descent.cost(best))]
    sized = [descent.sweep(start, {Kind.SIZE}) for start in promising]
    refined = descent.sweep(min(sized, key=descent.cost), {Kind.PLAIN, Kind.VECTOR_AXIS})
    return descent.sweep(refined, {Kind.SIZE, Kind.STRUCTURE})


def best_start(space: SearchSpace[C], model: CostModel) -> C:
    """The default, or the same with another vector axis."""
    return _Descent(space, model, inf).starts(space({}), (Kind.VECTOR_AXIS,))[0]


@dataclass
class _Descent(Generic[C]):
    space: SearchSpace[C]
    model: CostModel
    candidates_left: float

    def cost(self, candidate: C) -> float:
        return self.model.predict(candidate.features)

    def _next(self, schedule: Schedule) -> C | None:
        self.candidates_left -= 1
        return self.space(schedule) if self.candidates_left >= 0 else None

    def starts(self, default: C, kinds: Collection[Kind]) -> list[C]:
        """`default`, and each change that alters what suits the other decisions, the best first."""
        known = default.decisions.kinds
        # Later stages follow the first, so only its vector axis counts.
        later = [name for name in known if known[name] is Kind.VECTOR_AXIS][1:]
        changes = [(name, x) for name, x in default.changes() if known[name] in kinds]
        others = [self._next({name: x}) for name, x in changes if name not in later]
        return sorted([default, *filter(None, others)], key=self.cost)

    def sweep(self, best: C, kinds: Collection[Kind]) -> C:
        for name in [name for name, kind in best.decisions.kinds.items() if kind in kinds]:
            if name not in best.options:  # An earlier change has removed it.
                continue
            options, current = best.options[name], best.taken[name]
            if best.decisions.kinds[name] is not Kind.SIZE:
                best = self._follow(best, name, [x for x in options if x != current])
                continue
            best = self._follow(best, name, sorted(x for x in options if x > current))
            if best.taken.get(name) == current:
                best = self._follow(best, name, sorted(x for x in options if x < current)[::-1])
        return best

    def _follow(self, best: C, name: str, options: Iterable[Any]) -> C:
        """Tries them in order, until a few in a row have gained nothing."""
        misses = 0
        for option in options:
            other = self._next({**best.asked, name: option})
            if other and self.cost(other) < MAX_COST_RATIO * self.cost(best):
                best, misses = other, 0
            elif (misses := misses + 1) == MAX_MISSES:
                break
        return best


def prefer_transferred(own: C, winners: Iterable[C], model: CostModel) -> C:
    """The first of other machines' winners that the model does not think much worse than `own`."""
    limit = TRUST_IN_TRANSFER * model.predict(own.features)
    return next((x for x in winners if model.predict(x.features) <= limit), own)
