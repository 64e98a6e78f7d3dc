"""Heuristics for when to speculate, which learn from acceptance rates and step times.

Nothing here can change a token. It decides only how many drafted tokens a step checks.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median_low

from lumora.models.engine.sizes import MAX_BATCH

# Prior acceptance rates. Each key is a bucket's lower bound: on the match length for prompt lookup,
# and on the token's probability for a draft model.
LOOKUP_PRIORS = {1: 0.1, 2: 0.2, 3: 0.3, 4: 0.45, 6: 0.65, 10: 0.8, 16: 0.9}
MODEL_PRIORS = {0.0: 0.25, 0.3: 0.5, 0.6: 0.7, 0.9: 0.9}
MODEL_PRIOR = {0.0: 0.7}  # Before the draft model has run, and so has given no probability.
_PRIOR_WEIGHT = 4  # In observations.
_DECAY = 0.95  # Of older observations, since an answer may turn from quoting to prose.
MIN_CHANCE = 0.12  # A token less likely to be accepted is not worth even the cheapest row.

_ROW_COST = 0.1  # The assumed cost of an extra row, relative to a one-row step, until measured.
_MIN_SPEEDUP = 1.15  # A check also slows the next steps, by evicting their CPU caches.
_SAMPLES = 5  # A median of these ignores a step or two that were disturbed.
_BASELINE_INTERVAL = 64  # The most checks in a row before a plain step is timed again.
_REMEASURE_STEPS = 1024  # Steps until all is measured afresh, in case the machine was busy.
# Two steps cost about the same if their sequence lengths are within this ratio, or both short.
_SIMILAR_LENGTH_RATIO, _SHORT_LENGTH = 1.25, 256

# A draft model that gives no speedup is retried with exponential backoff, in tokens.
FIRST_RETRY, LAST_RETRY = 32, 1024
# The program for checking is compiled only once the lookup has guessed this many tokens in a row,
# which open-ended chat seldom gives.
_COPYING_STREAK = 16
_MIN_COMPILE_SECONDS = 0.25  # Compiling it is assumed to take at least this long.


class Acceptance:
    """How often drafted tokens have been right, by the strength of the evidence for them."""

    def __init__(self, priors: Mapping[float, float] | Mapping[int, float]) -> None:
        self._bounds, self._priors = list(priors), list(priors.values())
        self._right, self._total = [0.0] * len(priors), [0.0] * len(priors)

    def rate(self, evidence: float) -> float:
        i = bisect_right(self._bounds, evidence) - 1
        return (self._right[i] + _PRIOR_WEIGHT * self._priors[i]) / (self._total[i] + _PRIOR_WEIGHT)

    def record(self, evidence: float, is_right: bool) -> None:
        i = bisect_right(self._bounds, evidence) - 1
        self._right[i] = _DECAY * self._right[i] + is_right
        self._total[i] = _DECAY * self._total[i] + 1


class StepCosts:
    """What drafted rows add to a step for `width` sequences, as a share of a plain step's time."""

    _added: defaultdict[int, deque[float]]  # The latest measurements, by the count of rows.
    _row_costs: deque[float]

    def __init__(self, width: int) -> None:
        self._width, self._plain = width, deque[float](maxlen=3)
        self._length = self._checks_in_a_row = 0
        self._forget()

    @property
    def plain_seconds(self) -> float:
        return median_low(self._plain)

    def has_baseline(self, length: int) -> bool:
        """Whether plain steps have been timed lately, and with about as many positions."""
        is_recent = self._checks_in_a_row < _BASELINE_INTERVAL
        return len(self._plain) > 1 and is_recent and self._is_near(length)

    def record_plain(self, seconds: float, length: int) -> None:
        if not self._is_near(length):
            self._plain.clear()
        self._plain.append(seconds)
        self._length, self._checks_in_a_row = length, 0
        self._count_step()

    def record_check(self, seconds: float, rows: int) -> None:
        added = max(seconds / self.plain_seconds - 1, 0)
        self._added[rows].append(added)
        self._row_costs.append(added / rows)
        self.row_cost = median_low(self._row_costs)
        self._checks_in_a_row += 1
        self._count_step()

    def added(self, rows: int) -> float:
        """The relative cost of `rows`. A lone measurement may only lower the linear estimate."""
        measured, expected = self._added[rows], self.row_cost * rows
        return median_low(measured) if len(measured) > 1 else min([expected, *measured])

    def choose(self, chances: Sequence[Sequence[float]]) -> list[int]:
        """How much of each sequence's draft to check, for the most tokens in a second.

        A token's chance is the probability that it and all drafted before it are accepted.
        """
        candidates = sorted(((x, i) for i, row in enumerate(chances) for x in row), reverse=True)
        best, best_speedup, tokens = 0, _MIN_SPEEDUP, float(self._width)
        for rows, (chance, _) in enumerate(candidates[: MAX_BATCH - self._width], 1):
            tokens += chance
            if (speedup := tokens / self._width / (1 + self.added(rows))) > best_speedup:
                best, best_speedup = rows, speedup
        counts = [0] * self._width
        for _, i in candidates[:best]:
            counts[i] += 1
        return counts

    def price(self, draft_seconds: float) -> float:
        """What it costs to draft a token in that time and to check it, in tokens."""
        return (draft_seconds / self.plain_seconds + self.row_cost) * self._width

    def _is_near(self, length: int) -> bool:
        low, high = sorted((max(length, _SHORT_LENGTH), max(self._length, _SHORT_LENGTH)))
        return high <= low * _SIMILAR_LENGTH_RATIO

    def _count_step(self) -> None:
        self._age += 1
        if self._age == _REMEASURE_STEPS:
            self._forget()

    def _forget(self) -> None:
        self._age, self.row_cost = 0, _ROW_COST / (1 + _ROW_COST * (self._width - 1))
        self._row_costs = deque([self.row_cost] * 2, _SAMPLES)
        self._added = defaultdict(lambda: deque(maxlen=_SAMPLES))


class CompileBudget:
    """Rent or buy: a program is compiled once doing without it has cost as much as compiling."""

    def __init__(self, compile_seconds: float) -> None:
        self._unpaid = max(compile_seconds, _MIN_COMPILE_SECONDS)

    def is_repaid(self, streak: int, tokens_left: int, seconds_per_token: float) -> bool:
        """Counts a step that follows `streak` right guesses. A run is expected to double."""
        if streak > 1:
            self._unpaid -= seconds_per_token
        expected = min(streak, tokens_left) * seconds_per_token
        return min(streak, tokens_left) >= _COPYING_STREAK and expected >= self._unpaid
