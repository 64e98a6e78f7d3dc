"""Monte Carlo tree search. A node is a whole candidate, and a child differs in one decision.

The cost model orders a node's children, and measurements decide which branches get more of them.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf, log, sqrt
from typing import Any, Generic

from lumora.compiler.search.candidates import C, SearchSpace
from lumora.compiler.search.cost_model import CostModel

EXPLORATION = 0.06  # In units of relative speed. It is about the noise of a timing.
REPETITION_PENALTY = 0.04  # It keeps the search from changing one decision again and again.
SHORTLIST = 4  # Changes that are priced afresh at a node. The rest keep their price from another.


@dataclass(eq=False)
class Branch(Generic[C]):
    candidate: C
    parent: Branch[C] | None = None
    decision: str = ""  # The one in which it differs from its parent.
    seconds: float = inf
    best: float = inf  # The least seconds at or under it.
    visits: int = 1
    children: list[Branch[C]] = field(default_factory=list)


class TreeSearch(Generic[C]):
    """Call `propose`, measure its candidate, and `report` the time. `tried` keys are skipped."""

    def __init__(
        self, space: SearchSpace[C], root: C, seconds: float, tried: Iterable[str], seed: int = 0
    ) -> None:
        self.space, self.root = space, Branch(root, seconds=seconds, best=seconds)
        self.tried = {*tried, root.key}
        self.times_changed: Counter[str] = Counter()
        self.predicted_ratios: dict[tuple[str, Any], float] = {}  # The latest for each change.
        self.random = random.Random(seed)

    def propose(self, model: CostModel) -> Branch[C] | None:
        """The next candidate to measure, or None once there is no other."""
        return self._expand(self.root, model)

    def report(self, branch: Branch[C], seconds: float) -> None:
        """A candidate that failed took infinitely long."""
        branch.seconds = branch.best = seconds
        while branch.parent:
            branch = branch.parent
            branch.visits += 1
            branch.best = min(branch.best, seconds)

    def _expand(self, branch: Branch[C], model: CostModel) -> Branch[C] | None:
        """Adds a child here or further down, wherever the upper confidence bound is highest."""

        def bound(seconds: float, visits: int) -> float:
            return self.root.best / seconds + EXPLORATION * sqrt(log(branch.visits + 1) / visits)

        # Siblings count as visits, so a subtree is preferred only once it has beaten its root.
        siblings = len(branch.children)
        bounds = {x: bound(x.best, x.visits + siblings) for x in branch.children if x.best < inf}
        new_child, predicted_ratio = self._best_untried_child(branch, model)
        if new_child:
            bounds[new_child] = bound(branch.seconds * max(predicted_ratio, 1), 1 + siblings)
        for child in sorted(bounds, key=lambda x: -bounds[x]):
            if child is new_child:
                branch.children.append(child)
                self.tried.add(child.candidate.key)
                self.times_changed[child.decision] += 1
                return child
            if descendant := self._expand(child, model):
                return descendant
        return None

    def _best_untried_child(
        self, branch: Branch[C], model: CostModel
    ) -> tuple[Branch[C] | None, float]:
        """It comes with its predicted time, as a share of its parent's."""
        parent, changes, ratios = (
            branch.candidate,
            branch.candidate.changes(),
            self.predicted_ratios,
        )
        repetitions = {x: self.times_changed[x[0]] + self.random.gauss(0, 0.5) for x in changes}

        def rank(change: tuple[str, Any]) -> float:
            return ratios.get(change, -inf) + REPETITION_PENALTY * repetitions[change]

        # Pricing a candidate means tiling it, so only new changes and the most promising get that.
        max_priced = SHORTLIST + sum(change not in ratios for change in changes)
        untried: dict[tuple[str, Any], C] = {}
        for name, option in sorted(changes, key=rank):
            child = self.space({**parent.asked, name: option})
            ratios[name, option] = model.predict(child.features) / model.predict(parent.features)
            if child.key not in self.tried:
                untried[name, option] = child
            if len(untried) == max_priced:
                break
        if not untried:
            return None, inf
        name, option = min(untried, key=rank)
        return Branch(untried[name, option], branch, name), ratios[name, option]
