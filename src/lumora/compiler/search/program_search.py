"""The outer search: the decisions that cross kernels."""

import time

from lumora.compiler.search.fusion_search import FusionCandidate, FusionSpace
from lumora.compiler.search.tree_search import TreeSearch

MAX_ALTERNATIVES = 3  # Each has new regions to tune, so a budget covers only a few.
MAX_PREDICTED_RATIO = 2  # The cost model is rarely off by more than this.
MIN_GAIN = 0.05  # Of the regions that differ. They are timed apart, so less could be noise.


def search_fusions(space: FusionSpace, best: FusionCandidate, deadline: float) -> FusionCandidate:
    """The same tree search as for schedules. To measure a candidate is to tune its new regions."""
    tree = TreeSearch(space, best, best.seconds, ())
    for remaining in range(MAX_ALTERNATIVES, 0, -1):
        model = space.context.model
        if time.monotonic() > deadline or (branch := tree.propose(model)) is None:
            break
        other = branch.candidate
        if model.predict(other.features) > MAX_PREDICTED_RATIO * model.predict(best.features):
            continue
        differing = [x for x in {**other.runs, **best.runs} if other.runs[x] != best.runs[x]]
        # New regions get as long as those that they would replace have had, if time allows.
        fair_seconds = sum(tuner.spent for tuner in differing if tuner not in other.runs)
        available = (deadline - time.monotonic()) / min(remaining, len(best.options))
        for tuner in differing:
            if not tuner.winner or (tuner not in best.runs and tuner.spent < fair_seconds):
                tuner.search(min(fair_seconds, available) / len(differing))
        if all(tuner.winner for tuner in differing):  # A prediction is no match for a timing.
            tree.report(branch, other.seconds)
            at_stake = sum(tuner.seconds * best.runs[tuner] for tuner in differing)
            if best.seconds - other.seconds > MIN_GAIN * at_stake:
                best = other
    return best
