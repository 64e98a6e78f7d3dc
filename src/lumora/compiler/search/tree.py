"""Monte Carlo tree search. A node is a whole choice, and a child differs in one decision.

The cost model orders a node's children; measurements decide which branches get more of them.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf, log, sqrt
from typing import Any, Generic, TypeVar

from lumora.compiler.choices import Schedule
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.space import Choice

C = TypeVar("C", bound=Choice)
Space = Callable[[Schedule], C]
EXPLORATION = 0.06  # In units of relative speed, about the noise of a timing.
REPETITION = 0.04  # Against changing the same decision again and again.
WORTH_TUNING = 2e-6  # Seconds, besides those that any run takes.
NEAREST = 7  # Tile sizes that one step of a descent looks at.
SHORTLIST = 4  # Changes that are priced afresh at a node; the rest keep their price from another.
TRUST_IN_GUESS = 1.3  # A timing on other hardware outweighs a prediction up to this much better.


def descend(space: Space[C], model: CostModel, matters: bool = True) -> C:
    """The cost model's choice: change one decision at a time while that helps.

    A form, a split and the first vector axis change what suits the rest, so each gets a descent.
    """

    def cost(choice: C) -> float:
        return model.predict(choice.features)

    def sweep(best: C, fixed: Iterable[str]) -> C:
        for name in [name for name in best.options if name not in fixed]:
            options, now = best.options.get(name, ()), best.taken.get(name)
            if name.startswith(("tile", "merge tile")) and now:
                options = sorted(options, key=lambda size: abs(log(size / now)))[:NEAREST]
            for option in options:
                other = space({**best.asked, name: option})
                best = other if cost(other) < 0.995 * cost(best) else best
        return best

    default = space({})
    work = {name: x for name, x in default.features.items() if name != "waves"}
    if not matters or model.predict(work) < WORTH_TUNING:
        return default
    pivots = ["form", "split", *[name for name in default.options if name.endswith("vector")][:1]]
    others = sorted((space({name: x}) for name, x in default.changes() if name in pivots), key=cost)
    starts = [default, *(other for other in others[:2] if cost(other) < 1.2 * cost(default))]
    return sweep(min((sweep(start, pivots) for start in starts), key=cost), ())


def prefer_guess(own: C, guesses: Iterable[C], model: CostModel) -> C:
    """The first of other machines' winners that the model does not think much worse than `own`."""
    most = TRUST_IN_GUESS * model.predict(own.features)
    return next((guess for guess in guesses if model.predict(guess.features) <= most), own)


@dataclass(eq=False)
class Branch(Generic[C]):
    choice: C
    parent: Branch[C] | None = None
    decision: str = ""  # The one in which it differs from its parent.
    seconds: float = inf
    best: float = inf  # The least seconds at or under it.
    visits: int = 1
    children: list[Branch[C]] = field(default_factory=list)


class Tree(Generic[C]):
    def __init__(
        self, space: Space[C], root: C, seconds: float, tried: Iterable[str], seed: int = 0
    ) -> None:
        self.space, self.root = space, Branch(root, seconds=seconds, best=seconds)
        self.tried = {*tried, root.key}
        self.changed: Counter[str] = Counter()
        self.ratios: dict[tuple[str, Any], float] = {}  # What each change last promised.
        self.random = random.Random(seed)

    def propose(self, model: CostModel) -> Branch[C] | None:
        """The next choice to measure, or None once there is no other."""
        return self._grow(self.root, model)

    def _grow(self, branch: Branch[C], model: CostModel) -> Branch[C] | None:
        def bound(seconds: float, visits: int) -> float:
            return self.root.best / seconds + EXPLORATION * sqrt(log(branch.visits + 1) / visits)

        child, promise = self._next_child(branch, model)
        # A subtree has to beat its root before it is preferred: else its children are no news.
        siblings, alive = len(branch.children), [c for c in branch.children if c.best < inf]
        ways = [(bound(c.best, c.visits + siblings), c) for c in alive]
        if child:
            ways.append((bound(branch.seconds * max(promise, 1), 1 + siblings), child))
        for _, way in sorted(ways, key=lambda way: -way[0]):
            if way is child:
                branch.children.append(way)
                self.tried.add(way.choice.key)
                self.changed[way.decision] += 1
                return way
            if found := self._grow(way, model):
                return found
        return None

    def _next_child(self, branch: Branch[C], model: CostModel) -> tuple[Branch[C] | None, float]:
        """The best untried change, and its predicted time as a share of its parent's."""
        choice, changes = branch.choice, branch.choice.changes()
        doubt = {c: self.changed[c[0]] + self.random.gauss(0, 0.5) for c in changes}

        def rank(change: tuple[str, Any]) -> float:
            return self.ratios.get(change, -inf) + REPETITION * doubt[change]

        # To price a choice is to tile it, so only new changes and the most promising get that.
        ranked: list[tuple[float, float, Branch[C]]] = []
        most = SHORTLIST + sum(change not in self.ratios for change in changes)
        for name, option in sorted(changes, key=rank):
            other = self.space({**choice.asked, name: option})
            ratio = model.predict(other.features) / model.predict(choice.features)
            self.ratios[name, option] = ratio
            if other.key not in self.tried:
                ranked.append((rank((name, option)), ratio, Branch(other, branch, name)))
            if len(ranked) == most:
                break
        _, ratio, child = min(ranked, key=lambda item: item[0], default=(0, 0, None))
        return child, ratio

    def tell(self, branch: Branch[C], seconds: float) -> None:
        """Record a measurement. A failed choice took forever."""
        branch.seconds = branch.best = seconds
        while branch.parent:
            branch = branch.parent
            branch.visits += 1
            branch.best = min(branch.best, seconds)
