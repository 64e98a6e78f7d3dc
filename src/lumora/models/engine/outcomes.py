"""What sequences get from a step's logits: the logits themselves, or tokens that a device drew."""

from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.device_sampling import GREEDY
from lumora.models.engine.sequence import Sequence
from lumora.models.engine.steps import Draw, StepPrograms

Outcome = list[int] | NDArray[np.float32]


def read_outcomes(
    steps: StepPrograms, rows: list[tuple[Sequence, int]], logits: lm.Tensor
) -> list[Outcome]:
    """`rows` has each row's sequence and position. Logits reach the host only if it samples."""
    tokens = [0] * len(rows)
    arrays: list[Any] = [None] * len(rows)
    if any(x._sampling for x, _ in rows):
        draws = [Draw(x._sampling.settings if x._sampling else GREEDY, i, x._mask) for x, i in rows]
        tokens = steps.draw(logits, draws)
    if not all(x._sampling for x, _ in rows):
        arrays = list(np.asarray(logits).reshape(len(rows), -1))
    each = zip(rows, tokens, arrays, strict=True)
    return [[token] if x._sampling else array for (x, _), token, array in each]


def is_finite(outcome: Outcome) -> bool:
    return outcome[-1] >= 0 if isinstance(outcome, list) else are_finite(outcome)


def are_finite(logits: Any) -> bool:
    """Whether the largest logit is finite, which it is not if any logit is NaN."""
    return isfinite(np.asarray(logits).max())
