"""The search for one region: candidates are built side by side, and timed alone."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import inf
from statistics import median
from typing import Any, NamedTuple

from lumora import _store
from lumora.graph.index import Var
from lumora.kernel.loops import Kernel
from lumora.kernel.lowering import lower
from lumora.plan.backend import Backend
from lumora.plan.plan import Phase, make_plan
from lumora.plan.tasks import Storage, Task
from lumora.rewrite.expr import Region
from lumora.rewrite.regions import Built
from lumora.search.bench import Trial
from lumora.search.cost import CostModel
from lumora.search.records import Records, Winner
from lumora.search.sandbox import Sandbox
from lumora.search.space import Candidate, Space
from lumora.search.tree import Tree, descend

MARGIN = 0.98  # A challenger must be this much faster, and again in a longer rematch.
DUEL_SECONDS = 0.04


@dataclass
class Session:
    """What the searches of one program's regions share."""

    backend: Backend
    records: Records
    sandbox: Sandbox
    model: CostModel
    sizes: dict[Var, int]
    other_sizes: dict[Var, int]
    cold: bool
    on_progress: Callable[[], None]


class Printed(NamedTuple):
    kernel: Kernel
    source: str


def print_phases(candidate: Candidate, backend: Backend) -> list[Printed]:
    kernels = [lower(program) for _, program in candidate.phases]
    return [Printed(kernel, backend.print(kernel)) for kernel in kernels]


class Tuner:
    def __init__(self, region: Region, session: Session) -> None:
        self.region, self.session = region, session
        sizes, other = (
            {var: s[var] for var in region.sizes} for s in (session.sizes, session.other_sizes)
        )
        cold = session.cold and any(buffer.scope != "data" for buffer in region.buffers)
        self.key = _store.digest(region.key, [*sizes.values()], cold)
        self.problem = region, sizes, other, cold
        self.space = Space(region, sizes, session.backend.target, cold)
        self.winner = session.records.winner(self.key)
        self.best = (
            self.space(self.winner.schedule) if self.winner else descend(self.space, session.model)
        )
        if self.winner:  # Decisions at their defaults are left out, so that they follow the others.
            asked = {k: x for k, x in self.best.taken.items() if x != self.best.options[k][0]}
            self.best = self.space(asked)
        self._tree: Tree[Candidate] | None = None
        self._trials: dict[Candidate, Trial] = {}

    @property
    def seconds(self) -> float:
        """Measured, or else predicted."""
        return (
            self.winner.seconds if self.winner else self.session.model.predict(self.best.features)
        )

    def search(self, seconds: float, trials: float = inf) -> None:
        """Go on for about that long, or for that many candidates."""
        start, spent = time.monotonic(), self.winner.spent if self.winner else 0
        records, batch = self.session.records, self.session.backend.target.workers
        if self._tree is None:
            if not self.winner and not self._find_first():
                return
            self._tree = Tree(self.space, self.best, self.seconds, records.tried(self.key))
        while self.winner:
            self.winner = self.winner._replace(spent=spent + time.monotonic() - start)
            records.keep(self.key, self.winner)
            if self.winner.spent - spent >= seconds:
                return
            proposals = (
                self._tree.propose(self.session.model) for _ in range(int(min(batch, trials, 8)))
            )
            if not (branches := [branch for branch in proposals if branch]):
                return
            self._build([self.best, *(branch.choice for branch in branches)])
            for branch in branches:
                self._tree.tell(branch, self.challenge(branch.choice))
            trials -= len(branches)

    def _find_first(self) -> bool:
        """The first candidate that passes the check; then let other machines' winners challenge it."""
        records = self.session.records
        for candidate in dict.fromkeys([self.best, self.space({"form": "as written"})]):
            self._build([candidate])
            if (accuracy := self._ask(candidate, "check", self._trials[candidate])) and (
                samples := self._ask(candidate, "time", [self._trials[candidate]], 2 * DUEL_SECONDS)
            ):
                self.best, self.winner = (
                    candidate,
                    Winner(candidate.taken, median(samples[0]), *accuracy),
                )
                records.add(self.key, candidate.key, candidate.features, self.seconds)
                for guess in map(self.space, records.guesses(self.key)):
                    if guess.key != self.best.key:
                        self.challenge(guess)
                return True
            records.add(self.key, candidate.key, candidate.features, None)
            self.best = candidate
        return False

    def challenge(self, candidate: Candidate) -> float:
        """Time `candidate` in turns with the best, which it may replace. Gives its seconds."""
        self._build([self.best, candidate])
        assert self.winner is not None
        pair = [self._trials[self.best], self._trials[candidate]]
        ratios: list[float] = []
        for duel in (DUEL_SECONDS, 3 * DUEL_SECONDS) if pair[0] != pair[1] else ():
            samples = self._ask(candidate, "time", pair, duel) or [[1], [inf]]
            ratios += [new / old for old, new in zip(*samples, strict=True)]
            if median(ratios) > MARGIN:
                break
        ratio = median(ratios or [1])
        seconds = self.seconds * ratio
        if ratio <= MARGIN and sum(r < 1 for r in ratios) >= 0.7 * len(ratios):
            if accuracy := self._ask(candidate, "check", pair[1]):
                self.best = candidate
                self.winner = Winner(candidate.taken, seconds, *accuracy, spent=self.winner.spent)
                self.session.records.keep(self.key, self.winner)
            else:
                seconds = inf
        self.session.records.add(
            self.key, candidate.key, candidate.features, seconds if seconds < inf else None
        )
        return seconds

    def _ask(self, candidate: Candidate, method: str, *args: object) -> Any:
        expected = max(self.seconds, self.session.model.predict(candidate.features))
        answer = self.session.sandbox.ask(self.problem, 5 + 100 * expected, method, *args)
        self.session.on_progress()
        return answer

    def _build(self, candidates: Sequence[Candidate]) -> None:
        backend = self.session.backend
        new = {c: print_phases(c, backend) for c in candidates if c not in self._trials}
        with ThreadPoolExecutor(backend.target.workers) as pool:
            builds = {
                c: pool.map(backend.build, [p.source for p in printed])
                for c, printed in new.items()
            }
        storage = [Storage(b.nbytes, slot) for slot, b in enumerate(self.region.buffers, 1)]
        for candidate, printed in new.items():
            phases = [Phase(i, region) for i, (region, _) in enumerate(candidate.phases)]
            task = Task(Built(self.region, [], []), storage)
            plan = make_plan([task], {self.region.key: phases}, self.region.sizes)
            scratch_bytes = max(p.kernel.scratch_bytes for p in printed)
            self._trials[candidate] = Trial(plan, tuple(builds[candidate]), scratch_bytes)
