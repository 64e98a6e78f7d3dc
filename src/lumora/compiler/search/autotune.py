"""The autotuner's entry point: the best choices for a graph, within a budget of seconds.

With no budget it times nothing, and answers from the tuning records and the cost model. Otherwise
it shares the budget between the regions (`region_tuner.py`) and the whole (`program_search.py`).
"""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from lumora.compiler.backend import Limits
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.fusion_search import FusionCandidate, FusionSpace
from lumora.compiler.search.greedy import prefer_transferred
from lumora.compiler.search.program_search import ProgramSearch
from lumora.compiler.search.progress import ProgressBar
from lumora.compiler.search.region_tuner import RegionTuner
from lumora.compiler.search.roofline import roofline_seconds
from lumora.records.store import Winner, program_key

# Regions go first, which corrects the cost model before it prices other programs. They also go
# last, with whatever time the search of the whole program leaves.
FIRST_SHARE, PROGRAM_SHARE = 0.4, 0.35
CANDIDATES_PER_SECOND = 20  # Of a search. With time to spare, new regions get longer descents.
FIRST_ROUND_TRIALS = 4  # About as many as a region's first round has.
MIN_GAP = 0.05  # Of a region's time. The roofline is an estimate, so no region is ruled out.
MIN_BUDGET_FOR_LIMITS = 8  # Measuring the device's limits takes a second or so, the first time.


class TuningResult(NamedTuple):
    best: FusionCandidate
    searched_seconds: float  # In this run and in earlier ones.
    timings: dict[RegionTuner, list[float | None]]  # Of each candidate, or None if it failed.


def autotune(
    pipeline: Pipeline,
    budget: float,
    memory_limit: float,
    progress: ProgressBar,
    limits: Callable[[], Limits],
    is_extra: bool = False,
) -> TuningResult:
    """`budget` counts the seconds of earlier searches too, unless it `is_extra`."""
    began = time.monotonic()
    key = program_key(pipeline.graph, pipeline.sizes, memory_limit)
    with closing(SearchContext(pipeline, progress)) as context:
        records, space = context.records, FusionSpace(context, memory_limit)
        if known := records.winner(key):
            best = space(known.schedule)
        else:
            best = prefer_transferred(space({}), map(space, records.guesses(key)), context.model)

        spent = known.spent if known else 0.0
        if is_extra:
            budget += spent
        elif not known:  # Other programs may have searched some of these regions.
            spent = sum(min(tuner.spent, share) for tuner, share in best.shares(budget).items())

        if (seconds := budget - spent) > 0:
            progress.start_search(seconds)
            start, program = time.monotonic(), ProgramSearch(space, best, context)
            has_a_choice = len(best.runs) > 1 and seconds >= MIN_BUDGET_FOR_LIMITS
            device_limits = limits() if has_a_choice else None
            try:
                # Pricing and building one other program can take as long as choosing the first did.
                if best.options and PROGRAM_SHARE * seconds >= start - began:
                    search_regions(best, start + FIRST_SHARE * seconds, device_limits)
                    deadline = min(time.monotonic() + PROGRAM_SHARE * seconds, start + seconds)
                    space.max_candidates += round(CANDIDATES_PER_SECOND * seconds)
                    program.search(deadline, seed=round(spent))
                search_regions(program.best, start + seconds, device_limits)
                if _warn_of_failures(program.best):
                    spent = budget
            except KeyboardInterrupt:
                spent = min(spent + time.monotonic() - start, budget)
                raise
            finally:
                best = program.best
                records.keep(key, Winner(best.taken, best.seconds, spent=spent))
        timings = {tuner: list(records.tried(tuner.key).values()) for tuner in best.runs}
        return TuningResult(best, spent, timings)


def search_regions(candidate: FusionCandidate, deadline: float, limits: Limits | None) -> None:
    """Each round goes to the region with the most left to gain for the search that it has had.

    What is left to gain is the gap to the roofline, or without `limits` the region's whole time.
    """
    runs = candidate.runs
    floors = {
        x: roofline_seconds(x.region, x.space.sizes, x.space.is_cold, limits) if limits else 0
        for x in runs
    }

    def priority(tuner: RegionTuner) -> float:
        gap = max(tuner.seconds - floors[tuner], MIN_GAP * tuner.seconds)
        # Seconds would count against a region all that its first, slow candidates took.
        return gap * runs[tuner] / (tuner.trials + FIRST_ROUND_TRIALS)

    while open_tuners := [x for x in runs if not (x.failure or x.is_exhausted)]:
        # However short the search, it measures something.
        if time.monotonic() >= deadline and any(x.winner or x.failure for x in runs):
            return
        tuner = max(open_tuners, key=priority)
        speedup_before = tuner.speedup
        tuner.search_one_round(deadline)
        saved = tuner.seconds * runs[tuner] * (tuner.speedup / speedup_before - 1)
        tuner.context.progress.speedup *= 1 + saved / candidate.seconds


def _warn_of_failures(candidate: FusionCandidate) -> bool:
    """Gives whether the search counts. One that failed and measured nothing is run again later."""
    failures = Counter(tuner.failure for tuner in candidate.runs if tuner.failure)
    for failure, count in failures.items():
        message = f"lumora: {count} of {len(candidate.runs)} kernels run unchecked: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return not failures or any(tuner.winner and not tuner.failure for tuner in candidate.runs)
