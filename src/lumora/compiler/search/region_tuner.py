"""The inner search: the fastest correct schedule for one region.

Candidates are built in parallel. Each is then timed alternately with the best so far, and has to
pass a check against float64 before it can win.
"""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from math import inf
from statistics import median
from typing import Any

from lumora.compiler.choices import Schedule
from lumora.compiler.executable import Executable
from lumora.compiler.ir.region import Region
from lumora.compiler.planning.steps import KernelCall, Storage
from lumora.compiler.search.benchmark import Accuracy, Trial
from lumora.compiler.search.candidates import KernelCandidate, ScheduleSpace
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.greedy import descend, prefer_transferred
from lumora.compiler.search.sandbox import MeasurementError
from lumora.compiler.search.tree_search import TreeSearch
from lumora.errors import LumoraError
from lumora.records.store import Winner
from lumora.storage import digest

# Timings are noisy. To win, a challenger needs this median ratio, and this share of the samples.
WINNING_RATIO, WINNING_SHARE = 0.98, 0.7
ROUND_SECONDS = (0.04, 0.12)  # Most challengers lose the short round, and never get the long one.
FIRST_TIMING_SECONDS = 0.08
# A candidate counts as hung after these seconds plus this many times its expected time.
TIMEOUT_SECONDS, TIMEOUT_FACTOR = 5.0, 100
MAX_BATCH = 8  # Candidates that are proposed before any of them is timed.
AS_WRITTEN = {"form": "as written"}  # The last resort: no rewrite, and every default.


class RegionTuner:
    def __init__(self, region: Region, context: SearchContext) -> None:
        self.region, self.context = region, context
        # A size that the graph does not give is a loop's counter.
        sizes = {var: context.timing_sizes.get(var, 0) for var in region.sizes}
        checking_sizes = {var: context.checking_sizes.get(var, 0) for var in region.sizes}
        is_cold = context.is_cold and any(buffer.scope != "data" for buffer in region.buffers)
        # The width of a panel stays out of the key, so that other processors find the record.
        buffers = [(b.dtype, b.shape, b.scope, b.panel and b.panel[0]) for b in region.buffers]
        self.key = digest(str(region), buffers, [(v.key, n) for v, n in sizes.items()], is_cold)
        self.problem = region, sizes, checking_sizes, is_cold
        self.space = ScheduleSpace(context.pipeline, region, sizes, is_cold)
        self.winner = context.records.winner(self.key)
        self.failure = ""  # Why nothing could be measured.
        self.trials: dict[KernelCandidate, Trial | None] = {}  # None if it does not build.
        self.best = self._from_record(self.winner.schedule if self.winner else {})
        self._starts = [self.best] if self.winner else []

    @property
    def seconds(self) -> float:
        """The best candidate's time: measured, or else predicted."""
        return (
            self.winner.seconds if self.winner else self.context.model.predict(self.best.features)
        )

    @property
    def spent(self) -> float:
        """The seconds of search that the region has had, in this run and in earlier ones."""
        return self.winner.spent if self.winner else 0.0

    def _from_record(self, schedule: Schedule) -> KernelCandidate:
        """Decisions at their defaults are left out, so that they follow changes to the others."""
        full = self.space(schedule)
        return self.space({name: x for name, x in full.taken.items() if x != full.options[name][0]})

    def choose_start(self, is_negligible: bool) -> None:
        """Picks a start without timing: another machine's winner, the model's, or the default."""
        if self._starts:
            return
        model, records = self.context.model, self.context.records
        own = descend(self.space, model, is_negligible)
        others = [self._from_record(schedule) for schedule in records.guesses(self.key)]
        starts = {x.key: x for x in [prefer_transferred(own, others, model), own, *others]}
        failed = {key for key, seconds in records.tried(self.key).items() if seconds is None}
        usable = [start for start in starts.values() if start.key not in failed]
        self._starts = usable or [self.space(AS_WRITTEN)]
        self.best = self._starts[0]

    def search(self, seconds: float) -> None:
        """Goes on for about that long. A measurement that has begun is finished."""
        start, spent_before = time.monotonic(), self.spent
        try:
            if not self.failure:
                self._search_until(start + seconds)
        except MeasurementError as error:
            self.failure = str(error)
        finally:
            if self.winner:
                self.winner = self.winner._replace(spent=spent_before + time.monotonic() - start)
                self.context.records.keep(self.key, self.winner)

    def _search_until(self, deadline: float) -> None:
        context = self.context
        if not self.winner:
            self._measure_first_winner()
        for start in self._starts:
            if time.monotonic() < deadline and start.key not in context.records.tried(self.key):
                self.challenge(start)
        tree = TreeSearch(self.space, self.best, self.seconds, context.records.tried(self.key))
        batch_size = min(context.backend.threads, MAX_BATCH)
        while time.monotonic() < deadline:
            context.refit()
            proposals = (tree.propose(context.model) for _ in range(batch_size))
            if not (branches := [branch for branch in proposals if branch]):
                return
            self.build(branch.candidate for branch in branches)
            for branch in branches:
                tree.report(branch, self.challenge(branch.candidate))
                if time.monotonic() >= deadline:
                    return

    def _measure_first_winner(self) -> None:
        """The first candidate that passes the check is the one to beat."""
        for candidate in {x.key: x for x in [*self._starts, self.space(AS_WRITTEN)]}.values():
            self.build([candidate])
            accuracy = self.check(candidate)
            samples = accuracy and self.measure([candidate], FIRST_TIMING_SECONDS)
            self.best = candidate
            if accuracy and samples:
                self.winner = Winner(candidate.taken, median(samples[0]), *accuracy)
                self._record(candidate, self.seconds)
                return
            self._record(candidate, inf)
        raise MeasurementError("no candidate passed the check against the interpreter")

    def challenge(self, candidate: KernelCandidate) -> float:
        """Times `candidate` against the best, which it may replace. Gives its seconds."""
        self.build([self.best, candidate])
        if self.trials[self.best] == self.trials[candidate]:  # Other decisions, but the same code.
            return self._record(candidate, self.seconds)
        ratios: list[float] = []
        for round_seconds in ROUND_SECONDS:
            if (samples := self.measure([self.best, candidate], round_seconds)) is None:
                return self._record(candidate, inf)
            ratios += [new / old for old, new in zip(*samples, strict=True)]
            if median(ratios) > WINNING_RATIO:
                break
        seconds, samples_won = self.seconds * median(ratios), sum(ratio < 1 for ratio in ratios)
        if median(ratios) <= WINNING_RATIO and samples_won >= WINNING_SHARE * len(ratios):
            if (accuracy := self.check(candidate)) is None:
                return self._record(candidate, inf)
            self.best = candidate
            self.winner = Winner(candidate.taken, seconds, *accuracy, spent=self.spent)
            self.context.records.keep(self.key, self.winner)
        return self._record(candidate, seconds)

    def _record(self, candidate: KernelCandidate, seconds: float) -> float:
        measured = seconds if seconds < inf else None
        self.context.records.add(self.key, candidate.key, candidate.features, measured)
        return seconds

    def check(self, candidate: KernelCandidate) -> Accuracy | None:
        """None if the candidate did not build, or is wrong."""
        trial = self.trials[candidate]
        return trial and self._in_sandbox(candidate, "check", trial)

    def measure(
        self, candidates: list[KernelCandidate], seconds: float
    ) -> list[list[float]] | None:
        """Samples for each of them, or None if one fails."""
        trials = [self.trials[candidate] for candidate in candidates]
        return self._in_sandbox(candidates[-1], "time", trials, seconds) if all(trials) else None

    def _in_sandbox(self, candidate: KernelCandidate, method: str, *args: object) -> Any:
        expected = max(self.seconds, self.context.model.predict(candidate.features))
        timeout = TIMEOUT_SECONDS + TIMEOUT_FACTOR * expected
        answer = self.context.sandbox.ask(self.problem, timeout, method, *args)
        return answer

    def build(self, candidates: Iterable[KernelCandidate]) -> None:
        """Compiles each as a program of this one region, whose buffers are its arguments."""
        region, pipeline = self.region, self.context.pipeline
        call = KernelCall(region, [Storage(x.nbytes, i) for i, x in enumerate(region.buffers, 1)])
        builds = {}
        with ThreadPoolExecutor(pipeline.backend.threads) as pool:
            for candidate in candidates:
                if candidate not in self.trials and candidate not in builds:
                    executable = pipeline.generate([call], candidate.tiled)
                    builds[candidate] = pool.submit(self._trial, candidate, executable)
        self.trials |= {candidate: build.result() for candidate, build in builds.items()}

    def _trial(self, candidate: KernelCandidate, executable: Executable) -> Trial | None:
        try:
            binaries = self.context.backend.build(executable.sources)
        except LumoraError:  # If the toolchain itself is at fault, the final build says so.
            return None
        truncation = sum(program.truncation for program in candidate.tiled.programs)
        return Trial(executable.plan, binaries, executable.scratch_bytes, truncation)
