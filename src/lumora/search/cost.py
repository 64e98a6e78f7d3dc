"""The cost model: seconds as a weighted sum of features, refitted to the stored timings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

# Nanoseconds for one of each, on a typical core, before anything has been measured.
PRIOR = {
    "issue": 0.33,  # A cycle of the busiest execution port, or of waiting for an accumulator.
    "gather": 0.35,  # A lane loaded or stored on its own.
    "branches": 0.1,
    "spills": 0.4,
    "ends": 0.33,  # A cycle of starting and finishing a register tile.
    "near": 0.0007,  # A byte from the second-level cache,
    "far": 0.025,  # from the shared cache,
    "cold": 0.025,  # or from main memory.
    "one stream": 0.03,  # A cold byte, divided by the streams that are read side by side.
    "restarts": 80.0,  # The start of a cold stream, before the hardware fetches ahead.
    "runs": 3.0,  # A jump to a new place in memory.
    "strided": 1.0,  # A step of a sum that lands far from the one before.
    "tiles": 40.0,
    "waves": 300.0,
}
_TRUST_IN_PRIOR = 0.3


@dataclass(frozen=True)
class CostModel:
    weights: Mapping[str, float] = field(default_factory=lambda: PRIOR)

    def predict(self, features: Mapping[str, float]) -> float:
        return 1e-9 * sum(self.weights[name] * amount for name, amount in features.items())

    @classmethod
    def fit(cls, timings: Sequence[tuple[str, Mapping[str, float], float]]) -> "CostModel":
        """From (region, features, seconds). What counts most is the order within each region.

        It fits the logarithms of the weights, so they stay positive and near the prior.
        """
        if not timings:
            return cls()
        prior = np.array(list(PRIOR.values()))
        amounts = (
            np.array([[f.get(name, 0) for name in PRIOR] for _, f, _ in timings]) * prior * 1e-9
        )
        measured = np.log([seconds for _, _, seconds in timings])
        _, regions = np.unique([region for region, _, _ in timings], return_inverse=True)
        members = np.eye(regions.max() + 1)[regions]
        logs = np.zeros(len(PRIOR))
        for _ in range(8):
            terms = amounts * np.exp(logs)
            predicted = terms.sum(axis=1)
            rows = np.column_stack([terms / predicted[:, None], measured - np.log(predicted)])
            rows -= 0.8 * members @ (members.T @ rows / members.sum(axis=0)[:, None])
            rows /= np.sqrt(1 + 4 * np.abs(rows[:, -1:]))  # A disturbed timing must not dominate.
            slopes, misses = rows[:, :-1], rows[:, -1]
            curvature = slopes.T @ slopes + _TRUST_IN_PRIOR**2 * np.eye(len(PRIOR))
            logs += np.linalg.solve(curvature, slopes.T @ misses - _TRUST_IN_PRIOR**2 * logs).clip(
                -1, 1
            )
        return cls(dict(zip(PRIOR, (prior * np.exp(logs)).tolist(), strict=True)))
