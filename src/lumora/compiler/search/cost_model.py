"""The cost model: seconds as a weighted sum of features, refitted to the stored timings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_TRUST_IN_PRIOR = 0.3


@dataclass(frozen=True)
class CostModel:
    weights: Mapping[str, float]  # Nanoseconds for one of each feature.

    def predict(self, features: Mapping[str, float]) -> float:
        return 1e-9 * sum(self.weights[name] * amount for name, amount in features.items())

    def fit(self, timings: Sequence[tuple[str, Mapping[str, float], float]]) -> "CostModel":
        """From (region, features, seconds). What counts most is the order within each region.

        It fits the logarithms of the weights, so they stay positive and near these.
        """
        if not timings:
            return self
        prior = np.array(list(self.weights.values()))
        counts = np.array([[f.get(name, 0) for name in self.weights] for _, f, _ in timings])
        measured = np.log([seconds for _, _, seconds in timings])
        _, regions = np.unique([region for region, _, _ in timings], return_inverse=True)
        members = np.eye(regions.max() + 1)[regions]
        logs = np.zeros(len(prior))
        for _ in range(8):
            terms = counts * prior * 1e-9 * np.exp(logs)
            predicted = terms.sum(axis=1)
            rows = np.column_stack([terms / predicted[:, None], measured - np.log(predicted)])
            rows -= 0.8 * members @ (members.T @ rows / members.sum(axis=0)[:, None])
            rows /= np.sqrt(1 + 4 * np.abs(rows[:, -1:]))  # A disturbed timing must not dominate.
            slopes, misses = rows[:, :-1], rows[:, -1]
            curvature = slopes.T @ slopes + _TRUST_IN_PRIOR**2 * np.eye(len(prior))
            change = np.linalg.solve(curvature, slopes.T @ misses - _TRUST_IN_PRIOR**2 * logs)
            logs += change.clip(-1, 1)
        return CostModel(dict(zip(self.weights, (prior * np.exp(logs)).tolist(), strict=True)))
