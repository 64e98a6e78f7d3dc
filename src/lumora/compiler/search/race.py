"""Decides from noisy timings whether a challenger is really faster than the best so far."""

from collections.abc import Callable
from math import comb, inf
from statistics import median
from typing import NamedTuple

ROUNDS = 3  # Most challengers are decided in the first.
MAX_CHANCE = 0.01  # Of an equally fast challenger winning as many pairs of samples.
# A long kernel gets few samples. This many will do, if each shows a gain far beyond the noise.
CLEAR_SAMPLES, CLEAR_RATIO = 3, 0.75

Samples = list[list[float]]  # The seconds of the best so far and of the challenger, taken in turns.


class Verdict(NamedTuple):
    ratio: float  # The challenger's time over the other's. It is infinite if it failed.
    has_won: bool


def ratios_of(samples: Samples) -> list[float]:
    return [new / old for old, new in zip(*samples, strict=True)]


def race(sample: Callable[[], Samples | None], winning_ratio: float) -> Verdict:
    """Takes rounds of samples, until the challenger falls behind or a sign test shows it ahead."""
    ratios: list[float] = []
    for _ in range(ROUNDS):
        if (samples := sample()) is None:
            return Verdict(inf, False)
        ratios += ratios_of(samples)
        if median(ratios) > winning_ratio:
            break
        count, won = len(ratios), sum(ratio < 1 for ratio in ratios)
        chance = sum(comb(count, k) for k in range(won, count + 1)) / 2**count
        if chance <= MAX_CHANCE or (count >= CLEAR_SAMPLES and max(ratios) < CLEAR_RATIO):
            return Verdict(median(ratios), True)
    return Verdict(median(ratios), False)
