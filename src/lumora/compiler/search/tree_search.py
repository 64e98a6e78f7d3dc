"""Monte Carlo tree search. A node is a whole candidate, and a child is one move away from it.

A move changes one decision or several, since a vector axis, a register tile and tile sizes may pay
only together. The cost model picks among a few sampled moves. Measurements decide which branches
get more children, which kinds of move are made, and which changes are tried again elsewhere.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf, log, sqrt
from typing import Any, Generic

from lumora.compiler.choices import Kind
from lumora.compiler.search.candidates import C, SearchSpace
from lumora.compiler.search.cost_model import CostModel

# These four are in units of relative time.
EXPLORATION = 0.06  # About the noise of a timing.
CURIOSITY = 0.15  # How much better than predicted a decision that was never changed might be.
DISTANCE_PENALTY = 0.05  # For each doubling of a size, until that change has been priced.
JITTER = 0.04  # It varies the order of changes that seem about as good.
SHORTLIST = 4  # Pricing a candidate means tiling it, so a proposal samples only so many moves.
MAX_JOINT_CHANGES = 3
MAX_PREDICTED_RATIO = 2  # The cost model is rarely off by more than this.
MOVES = ("single", "restructure", "joint", "alike")

Change = tuple[str, Any]  # A decision's name, and its new option.


@dataclass(eq=False)
class Branch(Generic[C]):
    candidate: C
    parent: Branch[C] | None = None
    move: str = ""
    changes: list[Change] = field(default_factory=list)  # From its parent.
    seconds: float = inf
    best: float = inf  # The least seconds at or under it.
    visits: int = 1
    children: list[Branch[C]] = field(default_factory=list)
    is_exhausted: bool = False  # Every single change to it has been tried.


class TreeSearch(Generic[C]):
    """Call `propose`, measure its candidate, and `report` the time. `tried` keys are skipped.

    Several proposals may be open at once.
    """

    def __init__(
        self,
        space: SearchSpace[C],
        root: C,
        seconds: float,
        tried: Iterable[str],
        seed: int = 0,
        shortlist: int = SHORTLIST,
    ) -> None:
        self.space, self.root = space, Branch(root, seconds=seconds, best=seconds)
        self.tried, self.shortlist = {*tried, root.key}, shortlist
        self.random = random.Random(seed)
        self.times_changed, self.moves_made, self.moves_won = (Counter[str]() for _ in range(3))
        self.times_pivoted = Counter[Change]()
        # For each change, the logarithm of the ratio of times that it gave last.
        self.predicted: dict[Change, float] = {}
        self.measured: dict[Change, float] = {}

    def propose(self, model: CostModel) -> Branch[C] | None:
        """The next candidate to measure, or None once there is no other."""
        return self._expand(self.root, model)

    def adopt(self, candidate: C) -> Branch[C]:
        """Adds a candidate from elsewhere, such as another kernel's winner. Report it as usual."""
        self.tried.add(candidate.key)
        self.root.children.append(Branch(candidate, self.root, "adopted"))
        return self.root.children[-1]

    def report(self, branch: Branch[C], seconds: float) -> None:
        """A candidate that failed took infinitely long."""
        branch.seconds = branch.best = seconds
        self.moves_won[branch.move] += seconds < self.root.best
        if branch.parent and branch.changes and seconds < inf:
            effect = log(seconds / branch.parent.seconds) / len(branch.changes)
            self.measured |= dict.fromkeys(branch.changes, effect)
        while branch.parent:
            branch = branch.parent
            branch.visits += 1
            branch.best = min(branch.best, seconds)

    def _expand(self, branch: Branch[C], model: CostModel) -> Branch[C] | None:
        """Adds a child here or further down, wherever the upper confidence bound is highest."""

        def bound(x: Branch[C]) -> float:
            # Siblings count as visits, so a subtree is preferred only once it has beaten its root.
            # A new structure is excused from that, since it has had no refinement yet.
            is_new_structure = x is not branch and x.move in ("restructure", "adopted")
            visits = (1 if x is branch else x.visits) + len(branch.children) * (
                not is_new_structure
            )
            seconds = x.seconds if x is branch else x.best
            return self.root.best / seconds + EXPLORATION * sqrt(log(branch.visits + 1) / visits)

        places = [branch, *(x for x in branch.children if x.best < inf)]
        for place in sorted(places, key=bound, reverse=True):
            if found := (self._add_child if place is branch else self._expand)(place, model):
                return found
        return None

    def _add_child(self, branch: Branch[C], model: CostModel) -> Branch[C] | None:
        if branch.is_exhausted:
            return None
        parent = branch.candidate

        def success_rate(move: str) -> float:  # Thompson sampling.
            won = self.moves_won[move]
            return self.random.betavariate(1 + won, 1 + self.moves_made[move] - won)

        def changes_to(child: C) -> list[Change]:
            return [(name, x) for name, x in child.asked.items() if parent.taken.get(name) != x]

        def rank(child: C) -> float:
            changes = changes_to(child)
            ratio = log(model.predict(child.features) / model.predict(parent.features))
            if len(changes) == 1:
                self.predicted[changes[0]] = ratio
            # Where a change has been timed, that counts as much as the prediction.
            errors = (
                self.measured[x] - self.predicted.get(x, 0) for x in self.measured.keys() & changes
            )
            return ratio + sum(errors) / 2 - max(map(self._curiosity, changes), default=0)

        for move in sorted(MOVES, key=success_rate, reverse=True):
            self.moves_made[move] += 1
            untried = (x for x in self._moves(move, parent, model) if x.key not in self.tried)
            if shortlist := list(islice(untried, self.shortlist)):
                child = min(shortlist, key=rank)
                branch.children.append(Branch(child, branch, move, changes_to(child)))
                self.tried.add(child.key)
                self.times_changed.update(name for name, _ in changes_to(child))
                return branch.children[-1]
        branch.is_exhausted = True
        return None

    def _curiosity(self, change: Change) -> float:
        return CURIOSITY / (1 + self.times_changed[change[0]])

    def _promising_changes(self, candidate: C) -> list[Change]:
        """In order, by what each did elsewhere in the tree. This prices nothing."""

        def rank(change: Change) -> float:
            name, option = change
            is_size = candidate.decisions.kinds[name] is Kind.SIZE
            doublings = abs(log(option / candidate.taken[name], 2)) if is_size else 0
            guess = self.predicted.get(change, DISTANCE_PENALTY * doublings)
            noise = self.random.gauss(0, JITTER)
            return self.measured.get(change, guess) - self._curiosity(change) + noise

        return sorted(candidate.changes(), key=rank)

    def _moves(self, move: str, parent: C, model: CostModel) -> Iterator[C]:
        """Candidates that one kind of move leads to. Each is priced only when it is asked for."""
        changes = self._promising_changes(parent)
        if move == "single":
            yield from (self.space({**parent.asked, name: x}) for name, x in changes)
        elif move == "joint":
            for _ in range(self.shortlist):
                best_options: dict[str, Any] = {}
                for name, option in self._promising_changes(parent):
                    best_options.setdefault(name, option)
                count = self.random.randint(2, MAX_JOINT_CHANGES)
                yield self.space({**parent.asked, **dict(islice(best_options.items(), count))})
        elif move == "alike":  # Such as one layout for every value, or one axis for every stage.
            groups = (
                {x: option for x, xs in parent.options.items() if xs == parent.options[name]}
                for name, option in changes
            )
            distinct = {frozenset(group.items()): group for group in groups if len(group) > 1}
            for group in islice(distinct.values(), self.shortlist):
                yield self.space({**parent.asked, **group})
        elif changes:
            child = self._restructure(parent, changes, model)
            if model.predict(child.features) < MAX_PREDICTED_RATIO * model.predict(parent.features):
                yield child

    def _restructure(self, parent: C, changes: list[Change], model: CostModel) -> C:
        """Makes one far-reaching change, then fits the other decisions to it on the cost model."""

        def cost(candidate: C) -> float:
            return model.predict(candidate.features)

        kinds = parent.decisions.kinds
        structural = {x for x in kinds if kinds[x] in (Kind.STRUCTURE, Kind.VECTOR_AXIS)}
        # What a change did alone says little here, so each gets a turn, structural ones first.
        pivots = [x for x in changes if kinds[x[0]] is not Kind.SIZE] or changes
        pivot, option = min(pivots, key=lambda x: (self.times_pivoted[x], x[0] not in structural))
        self.times_pivoted[pivot, option] += 1
        structure = {name: x for name, x in parent.asked.items() if name in structural}
        best = min((self.space({**x, pivot: option}) for x in (parent.asked, structure)), key=cost)
        repairs = [x for x in self._promising_changes(best) if x[0] not in {pivot, *structural}]
        for name, x in repairs[: 2 * self.shortlist]:
            best = min(best, self.space({**best.asked, name: x}), key=cost)
        return best
