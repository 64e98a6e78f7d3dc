"""The cost model: a kernel's time as a weighted sum of its features, such as loads and FMAs.

Each device counts the features and gives prior weights. Stored timings then correct the weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

PRIOR_STRENGTH = 0.5  # How hard the logarithm of each weight is pulled towards its prior.
# This share of a region's mean error is ignored: the order within a region matters most.
IGNORED_REGION_BIAS = 0.8
OUTLIER_DAMPING = 4  # A disturbed timing must not dominate the fit.
GAUSS_NEWTON_STEPS = 8


@dataclass(frozen=True)
class CostModel:
    weights: Mapping[str, float]  # Nanoseconds for one of each feature.

    def predict(self, features: Mapping[str, float]) -> float:
        """In seconds."""
        return 1e-9 * sum(self.weights[name] * amount for name, amount in features.items())

    def fit(
        self,
        timings: Sequence[tuple[str, Mapping[str, float], float]],
        prior_strength: float = PRIOR_STRENGTH,
        ignored_region_bias: float = IGNORED_REGION_BIAS,
    ) -> "CostModel":
        """Least squares on the logarithm of the time, from (region, features, seconds).

        It fits a factor for each weight, as a logarithm too, so that the weights stay positive.
        """
        if not timings:
            return self
        regions, features, seconds = zip(*timings, strict=True)
        prior = np.array(list(self.weights.values()))
        counts = np.array([[x.get(name, 0) for name in self.weights] for x in features])
        _, region_numbers = np.unique(regions, return_inverse=True)
        one_hot = np.eye(region_numbers.max() + 1)[region_numbers]
        log_factors = np.zeros(len(prior))
        for _ in range(GAUSS_NEWTON_STEPS):
            terms = counts * prior * 1e-9 * np.exp(log_factors)
            predicted = terms.sum(axis=1)
            rows = np.column_stack([terms / predicted[:, None], np.log(seconds / predicted)])
            region_means = one_hot.T @ rows / one_hot.sum(axis=0)[:, None]
            rows -= ignored_region_bias * one_hot @ region_means
            rows /= np.sqrt(1 + OUTLIER_DAMPING * np.abs(rows[:, -1:]))
            jacobian, residuals = rows[:, :-1], rows[:, -1]
            hessian = jacobian.T @ jacobian + prior_strength**2 * np.eye(len(prior))
            gradient = jacobian.T @ residuals - prior_strength**2 * log_factors
            log_factors += np.linalg.solve(hessian, gradient).clip(-1, 1)
        fitted = (prior * np.exp(log_factors)).tolist()
        return CostModel(dict(zip(self.weights, fitted, strict=True)))
