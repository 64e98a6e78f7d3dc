"""The autotuner's entry point: the best choices for a graph, within a budget of seconds.

With no budget it times nothing, and answers from the tuning records and the cost model. Otherwise
it shares the budget between the regions (`region_tuner.py`) and fusion (`fusion_search.py`).
"""

import time
import warnings
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.fusion_search import FusionCandidate, FusionSpace
from lumora.compiler.search.greedy import prefer_transferred
from lumora.compiler.search.program_search import search_fusions
from lumora.compiler.search.progress import ProgressBar
from lumora.compiler.search.region_tuner import RegionTuner
from lumora.records.store import Winner, program_key

MIN_REGION_SECONDS = 0.25  # Less would not build and time even one candidate.
SHARE_FOR_FUSION = 0.4  # Regions go first, so that other fusions meet tuned kernels.


class TuningResult(NamedTuple):
    best: FusionCandidate
    searched_seconds: float  # In this run and in earlier ones.
    timings: dict[RegionTuner, list[float | None]]  # Of each candidate, or None if it failed.


def autotune(
    pipeline: Pipeline,
    budget: float,
    memory_limit: float,
    progress: ProgressBar,
    is_extra: bool = False,
) -> TuningResult:
    """`budget` counts the seconds of earlier searches too, unless it `is_extra`."""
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

        if budget > spent:
            progress.start_search(budget - spent)
            start = time.monotonic()
            deadline = start + budget - spent
            try:
                if best.options:
                    search_regions(best, (budget - spent) * (1 - SHARE_FOR_FUSION))
                    best = search_fusions(space, best, deadline)
                search_regions(best, deadline - time.monotonic())
                if _warn_of_failures(best):
                    spent = budget
            except KeyboardInterrupt:
                spent = min(spent + time.monotonic() - start, budget)
                raise
            finally:
                records.keep(key, Winner(best.taken, best.seconds, spent=spent))
        timings = {tuner: list(records.tried(tuner.key).values()) for tuner in best.runs}
        return TuningResult(best, spent, timings)


def search_regions(candidate: FusionCandidate, seconds: float) -> None:
    """Time goes to the regions whose past search falls short of their share of a call."""
    deadline = time.monotonic() + seconds
    shares = candidate.shares(seconds + sum(tuner.spent for tuner in candidate.runs))
    owed = {tuner: share - tuner.spent for tuner, share in shares.items() if share > tuner.spent}
    # The largest comes last, and so takes whatever the others leave.
    for tuner in sorted(owed, key=owed.__getitem__):
        share = (deadline - time.monotonic()) * owed[tuner] / sum(owed.values())
        del owed[tuner]
        if share >= MIN_REGION_SECONDS or (not owed and not tuner.winner):
            tuner.search(share)


def _warn_of_failures(candidate: FusionCandidate) -> bool:
    """Gives whether the search counts. One that failed and measured nothing is run again later."""
    failures = Counter(tuner.failure for tuner in candidate.runs if tuner.failure)
    for failure, count in failures.items():
        message = f"lumora: {count} of {len(candidate.runs)} kernels run unchecked: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return not failures or any(tuner.winner and not tuner.failure for tuner in candidate.runs)
