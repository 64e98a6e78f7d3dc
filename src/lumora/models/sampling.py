"""Choosing the next token from its logits."""

import math

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checks import non_negative, whole_number

# Below this temperature sampling is greedy in effect, and the scaled logits could overflow.
_COLDEST = 1e-6
_BLOCK = 256


class Sampler:
    """Applies the temperature, then top-k, then top-p, and draws.

    A `temperature` of 0 takes the likeliest token. A `top_k` of 0 and a `top_p` of 1 keep all.
    """

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        self._temperature = non_negative("temperature", temperature)
        self.is_greedy = self._temperature < _COLDEST
        self._top_k = 0 if top_k is None else whole_number("top_k", top_k, 0)
        self._top_p = 1.0 if top_p is None else non_negative("top_p", top_p)
        if self._top_p > 1:
            raise LumoraError(f"top_p must be a share from 0 to 1, not {top_p!r}")
        self._random = np.random.default_rng(
            seed if seed is None else whole_number("seed", seed, 0)
        )

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise LumoraError(f"the model gave a logit of {logits[best]}: check its weight files")
        if self.is_greedy:
            return best
        if 0 < self._top_k < len(logits):
            # Partitioning values is much faster than partitioning indices. Ties all stay.
            least = np.partition(logits, -self._top_k)[-self._top_k]
            kept = np.flatnonzero(logits >= least)
            return int(kept[self._choose(logits[kept] - logits[best])])
        return self._choose(logits - logits[best])

    def _choose(self, shifted: NDArray[np.float32]) -> int:
        weights = np.exp(shifted * (1 / self._temperature))
        if self._top_p == 1:
            return self._draw(weights)
        kept = _nucleus(weights, self._top_p)
        return int(kept[self._draw(weights[kept])])

    def _draw(self, weights: NDArray[np.float32]) -> int:
        """An index, in proportion to its weight."""
        if len(weights) > _BLOCK:
            # A running sum does not vectorise, so draw a block first, and then within it.
            starts = np.arange(0, len(weights), _BLOCK)
            start = _BLOCK * self._draw(np.add.reduceat(weights, starts))
            return start + self._draw(weights[start : start + _BLOCK])
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(self._random.random() * totals[-1], side="right"))


def _nucleus(weights: NDArray[np.float32], share: float) -> NDArray[np.intp]:
    """The fewest indices that hold `share` of the total. The largest weight is 1."""
    wanted = share * weights.sum()
    # A few tokens usually hold nearly everything: sort only those above a floor.
    for floor in (1e-2, 1e-3, 1e-4, 1e-6, 0):
        candidates = np.flatnonzero(weights > floor)
        if weights[candidates].sum() >= wanted:
            break
    order = candidates[np.argsort(-weights[candidates])]
    return order[: weights[order].cumsum(dtype=np.float64).searchsorted(wanted) + 1]
