"""The inner search: the fastest correct schedule for one region.

It works in rounds. A batch of candidates is built at once, and each is timed briefly. Only one that
seems faster then races the best so far, and only one that wins is checked against float64.
"""

import time
from functools import partial
from math import ceil, inf
from statistics import median
from typing import Any

from lumora.compiler.algebra.extract import AS_WRITTEN
from lumora.compiler.ir.region import Region
from lumora.compiler.search.benchmark import Accuracy, Benchmark, Trial
from lumora.compiler.search.candidates import KernelCandidate, ScheduleSpace
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.greedy import descend, prefer_transferred
from lumora.compiler.search.likeness import adapt, family_of, most_alike
from lumora.compiler.search.race import Samples, race
from lumora.compiler.search.sandbox import MeasurementError
from lumora.compiler.search.tree_search import Branch, TreeSearch
from lumora.compiler.search.trials import TrialBuilder
from lumora.records.store import Winner, region_key
from lumora.storage import digest

WINNING_RATIO = 0.98  # A smaller gain may be luck in where the code and the data lie.
SCREENING_SECONDS, RACE_SECONDS = 0.006, 0.04  # For a first look, and for each round of a race.
# A candidate counts as hung after these seconds plus this many times its expected time.
TIMEOUT_SECONDS, TIMEOUT_FACTOR = 5.0, 100
# A larger batch is cheaper to build, but more of it is proposed before any timing is known.
BATCH_PER_THREAD, MAX_BATCH = 3, 24
MAX_GUESSES = 2  # From like regions, in each round.
LAST_RESORT = {"form": AS_WRITTEN}  # No rewrite, and every default.


class RegionTuner:
    def __init__(self, region: Region, context: SearchContext) -> None:
        self.region, self.context = region, context
        # A size that the graph does not give is a loop's counter.
        sizes = {var: context.timing_sizes.get(var, 0) for var in region.sizes}
        checking_sizes = {var: context.checking_sizes.get(var, 0) for var in region.sizes}
        is_cold = context.is_cold and any(buffer.scope != "data" for buffer in region.buffers)
        # The width of a panel stays out of the key, so that other processors find the record.
        buffers = [(b.dtype, b.shape, b.scope, b.panel and b.panel.axis) for b in region.buffers]
        exact = digest(str(region), buffers, [(v.key, n) for v, n in sizes.items()], is_cold)
        self.key = region_key(family_of(region), exact)
        self.problem = partial(Benchmark, context.device, region, sizes, checking_sizes, is_cold)
        self.space = ScheduleSpace(context.pipeline, region, sizes, is_cold)
        self.builder = TrialBuilder(self.space, context)
        self.winner = context.records.winner(self.key)
        self.failure = ""  # Why nothing could be measured.
        self.is_exhausted = False  # Whether there is no candidate left to try.
        self.speedup = 1.0  # What this run has gained.
        self.best = adapt(self.space, self.winner.schedule) if self.winner else self.space({})
        self._starts = [self.best] if self.winner else []
        self._tree: TreeSearch[KernelCandidate] | None = None
        self._trials_at_last_descent = 0
        self._seconds_for_excerpts = 0.0
        self._seconds_of_code: dict[str, float] = {}  # Different decisions may give the same code.

    @property
    def seconds(self) -> float:
        """The best candidate's time: measured, or else predicted."""
        return self.winner.seconds if self.winner else self._predict(self.best)

    @property
    def spent(self) -> float:
        """The seconds of search that the region has had, in this run and in earlier ones."""
        return self.winner.spent if self.winner else 0.0

    @property
    def trials(self) -> int:
        return len(self.context.records.tried(self.key))

    def _predict(self, candidate: KernelCandidate) -> float:
        return self.context.model.predict(candidate.features)

    def choose_start(self, max_candidates: int) -> None:
        """Picks a start without timing: a winner from elsewhere, the model's, or the default."""
        if self._starts:
            return
        model, records = self.context.model, self.context.records
        own = descend(self.space, model, max_candidates)
        # What won at other sizes is taken untimed only if the cost model prefers it too.
        family = records.family_winners(self.key) if max_candidates else []
        relatives = most_alike(own, self._predict(own), family)[:MAX_GUESSES]
        local = min([own, *(adapt(self.space, x) for x in relatives)], key=self._predict)
        others = [adapt(self.space, schedule) for schedule in records.guesses(self.key)]
        starts = {x.key: x for x in [prefer_transferred(local, others, model), own, *others]}
        failed = {key for key, seconds in records.tried(self.key).items() if seconds is None}
        usable = [start for start in starts.values() if start.key not in failed]
        self._starts = usable or [self.space(LAST_RESORT)]
        self.best = self._starts[0]

    def search(self, seconds: float) -> None:
        """Goes on for about that long, and at least until the best candidate has been checked."""
        deadline = time.monotonic() + seconds
        self.search_one_round(deadline)
        while time.monotonic() < deadline and not (self.failure or self.is_exhausted):
            self.search_one_round(deadline)

    def search_one_round(self, deadline: float) -> None:
        """The batch is cut to what fits before `deadline`. One that is built is also timed."""
        if self.failure:
            return
        context, start, spent_before = self.context, time.monotonic(), self.spent
        try:
            context.sandbox.prepare(self.problem)  # It makes its inputs while candidates build.
            if not self.winner:
                self._measure_first_winner()
            if (now := time.monotonic()) < deadline:
                trials = max(self.trials, 1)
                seconds_each = (spent_before + now - start) / trials or deadline - now
                size = min(BATCH_PER_THREAD * context.backend.threads, MAX_BATCH)
                self._try_batch(min(size, ceil((deadline - now) / seconds_each)))
        except MeasurementError as error:
            self.failure = str(error)
        finally:
            if self.winner:
                self.winner = self.winner._replace(spent=spent_before + time.monotonic() - start)
                context.records.keep(self.key, self.winner)

    def _measure_first_winner(self) -> None:
        """The first candidate that passes the check is the one to beat."""
        for candidate in {x.key: x for x in [*self._starts, self.space(LAST_RESORT)]}.values():
            accuracy = self.check(candidate)
            samples = accuracy and self.measure([candidate], RACE_SECONDS)
            self.best = candidate
            if accuracy and samples:
                self.winner = Winner(candidate.taken, median(samples[0]), *accuracy)
                self._record(candidate, self.seconds)
                return
            self._record(candidate, inf)
        raise MeasurementError("no candidate passed the check against the interpreter")

    def _try_batch(self, size: int) -> None:
        context, tried = self.context, self.context.records.tried(self.key)
        context.refit()
        tree = self._tree = self._tree or TreeSearch(
            self.space, self.best, self.seconds, tried, len(tried)
        )
        guesses = {x.key: x for x in self._guesses(len(tried)) if x.key not in tree.tried}
        branches: list[Branch[KernelCandidate]] = [*map(tree.adopt, [*guesses.values()][:size])]
        while len(branches) < size and (branch := tree.propose(context.model)):
            branches.append(branch)
        self.is_exhausted = not branches
        times = self.challenge([branch.candidate for branch in branches])
        for branch, seconds in zip(branches, times, strict=True):
            tree.report(branch, seconds)

    def _guesses(self, trials: int) -> list[KernelCandidate]:
        """What has been learned outside this region's tree, which may be more at each round."""
        records = self.context.records
        family = most_alike(self.best, self.seconds, records.family_winners(self.key))
        others = most_alike(self.best, self.seconds, records.other_winners(self.key))
        schedules = [*family[: MAX_GUESSES - 1], *others][:MAX_GUESSES]
        guesses = [*self._starts, *(adapt(self.space, schedule) for schedule in schedules)]
        # A descent prices many candidates, so it is repeated only when the timings have doubled.
        if trials > 2 * self._trials_at_last_descent:
            self._trials_at_last_descent = trials
            # A few noisy timings can mislead the corrected model, so the prior has its say too.
            models = self.context.model, CostModel(self.context.backend.prior)
            guesses += [descend(self.space, model) for model in models]
        return guesses

    def challenge(self, candidates: list[KernelCandidate]) -> list[float]:
        """Times the candidates against the best, which one may replace. Gives their seconds."""
        if not self.seconds <= self._seconds_for_excerpts < 2 * self.seconds:
            # Excerpts of a new length need new builds, so small gains leave it as it is.
            self._seconds_for_excerpts = self.seconds
        best, *trials = self.builder.excerpts([self.best, *candidates], self._seconds_for_excerpts)
        if best is None:
            raise MeasurementError("the best candidate so far no longer builds")
        self._seconds_of_code[best.code] = self.seconds
        times = {
            x: self._screen(x, trial, best) for x, trial in zip(candidates, trials, strict=True)
        }
        # The most promising races first, and if it wins the others seldom need to.
        for candidate, trial in sorted(
            zip(candidates, trials, strict=True), key=lambda x: times[x[0]]
        ):
            if trial and self._seconds_of_code[trial.code] <= WINNING_RATIO * self.seconds:
                times[candidate] = self._record(candidate, self._race(candidate))
                self._seconds_of_code[trial.code] = max(times[candidate], self.seconds)
        return [max(times[candidate], self.seconds) for candidate in candidates]

    def _screen(self, candidate: KernelCandidate, trial: Trial | None, best: Trial) -> float:
        self.context.progress.trials += 1
        if trial and trial.code not in self._seconds_of_code:
            samples = self._time(candidate, [best, trial], SCREENING_SECONDS)
            # Of so few samples, the quickest is the least likely to have been disturbed.
            ratio = min(samples[1]) / min(samples[0]) if samples else inf
            self._seconds_of_code[trial.code] = self.seconds * ratio
        return self._record(candidate, self._seconds_of_code[trial.code] if trial else inf)

    def _race(self, candidate: KernelCandidate) -> float:
        """The samples that made it look promising do not count, since they were chosen for that."""
        pair = [self.best, candidate]
        excerpts = self.builder.excerpts(pair, self._seconds_for_excerpts)
        verdict = race(lambda: self._time(candidate, excerpts, RACE_SECONDS), WINNING_RATIO)
        if verdict.has_won and any(trial and trial.share < 1 for trial in excerpts):
            verdict = race(lambda: self.measure(pair, RACE_SECONDS), WINNING_RATIO)
        seconds = self.seconds * verdict.ratio
        if verdict.has_won:
            if (accuracy := self.check(candidate)) is None:
                return inf
            self.best, self.speedup = candidate, self.speedup / verdict.ratio
            self.winner = Winner(candidate.taken, seconds, *accuracy, spent=self.spent)
            self.context.records.keep(self.key, self.winner)
        return seconds

    def _record(self, candidate: KernelCandidate, seconds: float) -> float:
        measured = seconds if seconds < inf else None
        self.context.records.add(self.key, candidate.key, candidate.features, measured)
        return seconds

    def check(self, candidate: KernelCandidate) -> Accuracy | None:
        """None if the candidate did not build, or is wrong."""
        (trial,) = self.builder.whole([candidate])
        return trial and self._in_sandbox(candidate, "check", trial)

    def measure(self, candidates: list[KernelCandidate], seconds: float) -> Samples | None:
        """Samples of each one's whole kernel, or None if one fails."""
        return self._time(candidates[-1], self.builder.whole(candidates), seconds)

    def _time(
        self, candidate: KernelCandidate, trials: list[Trial | None], seconds: float
    ) -> Samples | None:
        return self._in_sandbox(candidate, "time", trials, seconds) if all(trials) else None

    def _in_sandbox(self, candidate: KernelCandidate, method: str, *args: object) -> Any:
        timeout = TIMEOUT_SECONDS + TIMEOUT_FACTOR * max(self.seconds, self._predict(candidate))
        return self.context.sandbox.ask(self.problem, timeout, method, *args)
