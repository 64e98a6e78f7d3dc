"""The search for one region: candidates are built side by side, and timed alone."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import inf
from statistics import median
from typing import Any, NamedTuple

from lumora.compiler.backend import Backend
from lumora.compiler.choices import Schedule
from lumora.compiler.fusion.regions import FusionGroup
from lumora.compiler.ir.expr import Region
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.planning.memory import Phase, make_plan
from lumora.compiler.planning.tasks import Storage, Task
from lumora.compiler.search.bench import Trial
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.sandbox import BenchError, Sandbox
from lumora.compiler.search.space import Candidate, Space
from lumora.compiler.search.tree import Tree, descend, prefer_guess
from lumora.errors import LumoraError
from lumora.graph.index import Var
from lumora.records.store import Records, Winner
from lumora.storage import digest

MARGIN = 0.98  # A challenger must be this much faster, and again in a longer rematch.
DUEL_SECONDS = 0.04
PATIENCE = 5.0  # Seconds, beyond many times its expected time, until a candidate counts as hung.
REFIT_SECONDS = 2.0


@dataclass
class Session:
    """What the searches of one program's regions share."""

    backend: Backend
    records: Records
    sandbox: Sandbox
    sizes: dict[Var, int]
    other_sizes: dict[Var, int]
    cold: bool
    on_progress: Callable[[], None]
    model: CostModel = field(init=False)
    fitted_at: float = -inf

    def __post_init__(self) -> None:
        self.model = CostModel(self.backend.prior)

    def learn(self) -> None:
        """Refit the cost model to the stored timings, unless that was done a moment ago."""
        if time.monotonic() > self.fitted_at + REFIT_SECONDS:
            self.model = CostModel(self.backend.prior).fit(self.records.timings())
            self.fitted_at = time.monotonic()


class Printed(NamedTuple):
    kernel: Kernel
    source: str


def print_phases(candidate: Candidate, backend: Backend) -> list[Printed]:
    kernels = [backend.lower(program) for _, program in candidate.phases]
    return [Printed(kernel, backend.print(kernel)) for kernel in kernels]


class Tuner:
    def __init__(self, region: Region, session: Session) -> None:
        self.region, self.session = region, session
        # What the graph gives no size is a loop's turn.
        sizes = {var: session.sizes.get(var, 0) for var in region.sizes}
        other_sizes = {var: session.other_sizes.get(var, 0) for var in region.sizes}
        cold = session.cold and any(buffer.scope != "data" for buffer in region.buffers)
        # The width of a panel stays out of the key, so that other processors find the record.
        buffers = [(b.dtype, b.shape, b.scope, b.panel and b.panel[0]) for b in region.buffers]
        self.key = digest(str(region), buffers, [(v.key, n) for v, n in sizes.items()], cold)
        self.problem = region, sizes, other_sizes, cold
        self.space = Space(region, sizes, session.backend, cold)
        self.winner = session.records.winner(self.key)
        self.trouble = ""  # Why nothing could be measured.
        self.trials: dict[Candidate, Trial | None] = {}
        self.best = self._recall(self.winner.schedule if self.winner else {})
        self._starts = [self.best] * bool(self.winner)

    def _recall(self, schedule: Schedule) -> Candidate:
        """Decisions at their defaults are left out, so that they follow changes to the others."""
        full = self.space(schedule)
        return self.space({k: x for k, x in full.taken.items() if x != full.options[k][0]})

    def pick(self, matters: bool) -> None:
        """What won elsewhere, and the cost model's choice, but nothing that is known to fail."""
        if self._starts:
            return
        model, records = self.session.model, self.session.records
        own = descend(self.space, model, matters)
        guesses = [self._recall(schedule) for schedule in records.guesses(self.key)]
        picks = {c.key: c for c in [prefer_guess(own, guesses, model), own, *guesses]}
        tried = records.tried(self.key)
        sound = [c for key, c in picks.items() if tried.get(key, 0) is not None]
        self.best, *_ = self._starts = sound or [self._plain()]

    def _plain(self) -> Candidate:
        return self.space({"form": "as written"})

    @property
    def seconds(self) -> float:
        """Measured, or else predicted."""
        if self.winner:
            return self.winner.seconds
        return self.session.model.predict(self.best.features)

    @property
    def spent(self) -> float:
        return self.winner.spent if self.winner else 0.0

    def search(self, seconds: float) -> None:
        """Go on for about that long. A measurement that has begun is finished."""
        start, spent = time.monotonic(), self.spent
        try:
            if not self.trouble:
                self._search(start + seconds)
        except BenchError as error:
            self.trouble = str(error)
        finally:
            if self.winner:
                self.winner = self.winner._replace(spent=spent + time.monotonic() - start)
                self.session.records.keep(self.key, self.winner)

    def _search(self, end: float) -> None:
        session = self.session
        if not self.winner:
            self._find_first()
        for start in self._starts:
            if time.monotonic() < end and start.key not in session.records.tried(self.key):
                self.challenge(start)
        tree = Tree(self.space, self.best, self.seconds, session.records.tried(self.key))
        while time.monotonic() < end:
            session.learn()
            batch = range(min(session.backend.threads, 8))
            if not (branches := [found for _ in batch if (found := tree.propose(session.model))]):
                return
            self.build(branch.choice for branch in branches)
            for branch in branches:
                tree.tell(branch, self.challenge(branch.choice))
                if time.monotonic() >= end:
                    return

    def _find_first(self) -> None:
        """The first candidate that passes the check is the one to beat."""
        for candidate in {c.key: c for c in [*self._starts, self._plain()]}.values():
            self.build([candidate])
            accuracy = self.check(candidate)
            samples = accuracy and self.measure([candidate], 2 * DUEL_SECONDS)
            self.best = candidate
            if samples:
                self.winner = Winner(candidate.taken, median(samples[0]), *accuracy)
            self._record(candidate, self.seconds if samples else inf)
            if samples:
                return
        raise BenchError("no candidate passed the check against the interpreter")

    def challenge(self, candidate: Candidate) -> float:
        """Time `candidate` in turns with the best, which it may replace. Gives its seconds."""
        pair = [self.best, candidate]
        self.build(pair)
        ratios = [1.0] if self.trials[self.best] == self.trials[candidate] else []
        for duel in () if ratios else (DUEL_SECONDS, 3 * DUEL_SECONDS):
            if (samples := self.measure(pair, duel)) is None:
                return self._record(candidate, inf)
            ratios += [new / old for old, new in zip(*samples, strict=True)]
            if median(ratios) > MARGIN:
                break
        seconds = self.seconds * median(ratios)
        if median(ratios) <= MARGIN and sum(r < 1 for r in ratios) >= 0.7 * len(ratios):
            if (accuracy := self.check(candidate)) is None:
                return self._record(candidate, inf)
            self.best = candidate
            self.winner = Winner(candidate.taken, seconds, *accuracy)._replace(spent=self.spent)
            self.session.records.keep(self.key, self.winner)
        return self._record(candidate, seconds)

    def _record(self, candidate: Candidate, seconds: float) -> float:
        measured = seconds if seconds < inf else None
        self.session.records.add(self.key, candidate.key, candidate.features, measured)
        return seconds

    def check(self, candidate: Candidate) -> Any:
        """The `Accuracy` of a candidate that has been built, or None if it fails."""
        trial = self.trials[candidate]
        return trial and self._ask(candidate, "check", trial)

    def measure(self, candidates: list[Candidate], seconds: float) -> list[list[float]] | None:
        """Samples for each of them, or None if one fails."""
        trials = [self.trials[candidate] for candidate in candidates]
        return self._ask(candidates[-1], "time", trials, seconds) if all(trials) else None

    def _ask(self, candidate: Candidate, method: str, *args: object) -> Any:
        expected = max(self.seconds, self.session.model.predict(candidate.features))
        answer = self.session.sandbox.ask(self.problem, PATIENCE + 100 * expected, method, *args)
        self.session.on_progress()
        return answer

    def build(self, candidates: Iterable[Candidate]) -> None:
        backend = self.session.backend
        with ThreadPoolExecutor(backend.threads) as pool:
            new = [c for c in dict.fromkeys(candidates) if c not in self.trials]
            builds = {c: pool.submit(self._trial, c, print_phases(c, backend)) for c in new}
        self.trials |= {candidate: build.result() for candidate, build in builds.items()}

    def _trial(self, candidate: Candidate, printed: list[Printed]) -> Trial | None:
        try:
            binaries = self.session.backend.build([source for _, source in printed])
        except LumoraError:  # If the toolchain itself is at fault, the final build says so.
            return None
        storage = [Storage(b.nbytes, slot) for slot, b in enumerate(self.region.buffers, 1)]
        phases = [Phase(i, *part) for i, part in enumerate(candidate.phases)]
        task = Task(FusionGroup(self.region, [], [], {}), storage)
        plan = make_plan([task], {self.region.key: phases}, self.region.sizes)
        scratch_bytes = max(kernel.scratch_bytes for kernel, _ in printed)
        return Trial(plan, binaries, scratch_bytes, sum(p.program.truncation for p in phases))
