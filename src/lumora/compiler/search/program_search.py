"""The outer search: the decisions that cross kernels, such as fusion and layouts.

A candidate is timed as a whole program. Its kernels' separate times would miss what it changes:
what stays in a cache from one kernel to the next, and how long workers wait between them.
"""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import zip_longest

from lumora.compiler.choices import Schedule
from lumora.compiler.executable import loop_lengths
from lumora.compiler.laws.apply import AS_WRITTEN
from lumora.compiler.search.benchmark import Trial
from lumora.compiler.search.candidates import SearchSpace
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.fusion_search import FusionCandidate
from lumora.compiler.search.graph_choices import uniform_layouts
from lumora.compiler.search.program_benchmark import ProgramBenchmark, ProgramTrial, slots_of
from lumora.compiler.search.race import Samples, Verdict, race
from lumora.compiler.search.region_tuner import TIMEOUT_FACTOR, RegionTuner
from lumora.compiler.search.sandbox import SETUP_SECONDS, MeasurementError
from lumora.compiler.search.tree_search import MAX_PREDICTED_RATIO, Branch, TreeSearch
from lumora.graph import index as ix
from lumora.storage import digest

SHORTLIST = 2  # Pricing a candidate means fusing the graph again, and scheduling its new regions.
WINNING_RATIO = 0.99  # A smaller gain may be luck in where the code and the data lie.
RACE_SECONDS = 0.1  # For each round.
# A candidate's new regions are tuned in steps, while it could still win. For each step: its share
# of their tuning time, and the share of their time that tuning may yet take off.
TUNING_STEPS = ((0.1, 0.45), (0.25, 0.2), (0.65, 0.08))
TUNING_SHARE = 0.3  # Of the time that is left, the most that one candidate's new regions get.
RACE_CALLS = 8  # A race calls each of two programs at least four times.
PATIENCE = 0.4  # After this share of its time with no gain, it leaves the rest to the regions.
MAX_SKIPPED = 12  # After so many proposals in a row that are not worth timing, the search ends.


class _OutOfTimeError(Exception):
    pass


def _other_algorithms(candidate: FusionCandidate) -> list[Schedule]:
    """Each algorithm that a law offers in place of the one taken, the likeliest of each law first.

    Only these can take a kernel past its roofline, and the tree would seldom come to them.
    """
    others = [
        [{name: x} for x in options if x != candidate.taken[name]]
        for name, options in candidate.options.items()
        if AS_WRITTEN in options
    ]
    return [x for same_rank in zip_longest(*others) for x in same_rank if x]


class ProgramSearch:
    """`best` is always the fastest so far, even if the search is interrupted."""

    def __init__(
        self, space: SearchSpace[FusionCandidate], start: FusionCandidate, context: SearchContext
    ) -> None:
        self.space, self.best, self.context = space, start, context
        self.speedup = 1.0  # What its own decisions have gained.
        pipeline, sizes = context.pipeline, context.timing_sizes
        lengths = ix.concrete(tuple(loop_lengths(pipeline.graph)), sizes)
        launch_sizes = [*(sizes[var] for var in pipeline.sizes), *lengths]
        self._problem = partial(ProgramBenchmark, context.device, launch_sizes)
        self._built: dict[tuple[str, ...], ProgramTrial | None] = {}

    def search(self, deadline: float, seed: int) -> None:
        patience, gained_at = PATIENCE * (deadline - time.monotonic()), time.monotonic()

        def space(schedule: Schedule) -> FusionCandidate:
            """One proposal prices several candidates, and each may take as long as a compile."""
            if time.monotonic() + RACE_CALLS * self.best.seconds >= deadline:
                raise _OutOfTimeError
            return self.space(schedule)

        # Times in the tree are relative to the start's.
        tree, skipped = TreeSearch(space, self.best, 1.0, (), seed, SHORTLIST), 0
        # Layouts go first, since they change what every algorithm costs.
        layouts = reversed(uniform_layouts(self.best.options))
        guesses = deque([*layouts, *_other_algorithms(self.best)])

        def next_branch() -> Branch[FusionCandidate] | None:
            while guesses:
                if (guess := space({**self.best.taken, **guesses.popleft()})).key not in tree.tried:
                    return tree.adopt(guess)
            return tree.propose(self.context.model)

        # If nothing can be measured, the search of the regions warns of the cause.
        with suppress(_OutOfTimeError, MeasurementError):
            while skipped < MAX_SKIPPED and (branch := next_branch()):
                other, best_so_far = branch.candidate, 1 / self.speedup
                added, removed = self._shares(other)
                is_visible = max(added, removed) > 1 - WINNING_RATIO
                is_plausible = added <= MAX_PREDICTED_RATIO * removed + 1 - WINNING_RATIO
                # Candidates with the same regions differ in what the cost model does not see.
                if (is_visible and is_plausible) or other.runs == self.best.runs:
                    ratio, skipped = self._challenge(other, removed, deadline), 0
                else:
                    ratio, skipped = max(1 + added - removed, 1), skipped + 1
                tree.report(branch, best_so_far * ratio)
                gained_at = time.monotonic() if self.best is other or guesses else gained_at
                if time.monotonic() > gained_at + patience:
                    return

    def _shares(self, other: FusionCandidate) -> tuple[float, float]:
        """The predicted times of the kernels that it adds and removes, as shares of a call."""

        def predicted(runs: dict[RegionTuner, int]) -> float:
            return sum(self.context.model.predict(x.best.features) * n for x, n in runs.items())

        old, new = self.best.runs, other.runs
        return predicted(new - old) / predicted(old), predicted(old - new) / predicted(old)

    def _challenge(self, other: FusionCandidate, removed: float, deadline: float) -> float:
        """Gives its time over that of the best so far, which it may replace.

        `removed` is the share of that time in the regions that `other` does not have.
        """
        new = [tuner for tuner in other.runs if tuner not in self.best.runs]
        # Its new regions are owed as much search as those that they would replace have had.
        owed = sum(tuner.spent for tuner in self.best.runs if tuner not in other.runs)
        owed = max(owed - sum(tuner.spent for tuner in new), 0)
        seconds = min(owed, TUNING_SHARE * (deadline - time.monotonic()))
        verdict = self._race(other)
        self.context.progress.trials += 1
        for share, gain in TUNING_STEPS if new else ():
            added = verdict.ratio - (1 - removed)
            is_close = verdict.ratio - gain * added <= WINNING_RATIO
            if not (verdict.has_won or (is_close and owed > 0 and time.monotonic() < deadline)):
                break
            before = [x.best for x in new]
            if not self._tune({x: other.runs[x] for x in new}, share * seconds):
                return max(verdict.ratio, 1)
            if [x.best for x in new] != before:
                verdict = self._race(other)
            if verdict.has_won:
                break
        if not verdict.has_won:
            return max(verdict.ratio, 1)
        self.best, self.speedup = other, self.speedup / verdict.ratio
        self.context.progress.speedup /= verdict.ratio
        return verdict.ratio

    def _tune(self, runs: Mapping[RegionTuner, int], seconds: float) -> bool:
        """Searches these regions, which also checks their numbers. False if one has no winner."""
        times = {tuner: tuner.seconds * count for tuner, count in runs.items()}
        for tuner, own in times.items():
            tuner.search(seconds * own / sum(times.values()))
        return all(tuner.winner for tuner in runs)

    def _race(self, other: FusionCandidate) -> Verdict:
        def sample() -> Samples | None:
            programs = [self._build(self.best), self._build(other)]
            best, challenger = programs
            if not (best and challenger):
                return None
            if best.trial.code == challenger.trial.code:  # Other decisions, but the same program.
                return [[1.0], [1.0]]
            timeout = SETUP_SECONDS + TIMEOUT_FACTOR * self.best.seconds
            return self.context.sandbox.ask(self._problem, timeout, "time", programs, RACE_SECONDS)

        return race(sample, WINNING_RATIO)

    def _build(self, candidate: FusionCandidate) -> ProgramTrial | None:
        key = (candidate.key, *(tuner.best.key for tuner in candidate.runs))
        if key not in self._built:
            pipeline, self._built[key] = self.context.pipeline, None
            work = pipeline.compile(candidate.choices)
            executable = work.executable
            if (binaries := self.context.try_to_build(executable.sources)) is None:
                return None
            trial = Trial(digest(executable), executable.plan, binaries, executable.scratch_bytes)
            slots = slots_of(executable, work.rewritten.graph, self.context.timing_sizes)
            self._built[key] = ProgramTrial(trial, slots)
        return self._built[key]
