"""Choosing the next token from its logits."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checks import non_negative, seeded_generator, whole_number
from lumora.models.device_sampling import GREEDY, Words, pack_settings

# Below this temperature sampling is greedy in effect, and the scaled logits could overflow.
MIN_TEMPERATURE = 1e-6
_DRAW_BLOCK = 256  # Near the square root of a vocabulary's size, so both stages are short.
_Weights = NDArray[np.float32]  # In proportion to the tokens' probabilities.


class Sampler:
    """Applies the temperature, then each filter in the order of the arguments, and draws.

    A `temperature` of 0 takes the likeliest token. The filters are those of Transformers, and
    one that is not given keeps all tokens, as do a `top_k` of 0 and a `top_p` of 1.
    """

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        min_p: float = 0.0,
        typical_p: float = 1.0,
        epsilon_cutoff: float = 0.0,
        eta_cutoff: float = 0.0,
    ) -> None:
        self._temperature = non_negative("temperature", temperature)
        self.is_greedy = self._temperature < MIN_TEMPERATURE
        self._top_k = 0 if top_k is None else whole_number("top_k", top_k, 0)
        top_p = 1.0 if top_p is None else _fraction("top_p", top_p)
        self._filters: list[Callable[[_Weights], NDArray[np.intp]]] = []
        if top_p < 1:
            self._filters.append(partial(_nucleus, mass=top_p))
        if _fraction("min_p", min_p) > 0:
            self._filters.append(lambda weights: np.flatnonzero(weights >= min_p))
        self._top_p, self._min_p, device_filters = top_p, min_p, len(self._filters)
        if _fraction("typical_p", typical_p) < 1:
            self._filters.append(partial(_typical, mass=typical_p))
        if 0 < _fraction("epsilon_cutoff", epsilon_cutoff) < 1:
            self._filters.append(partial(_likelier_than, probability=epsilon_cutoff))
        if 0 < _fraction("eta_cutoff", eta_cutoff) < 1:
            self._filters.append(partial(_above_eta, epsilon=eta_cutoff))
        self._random = seeded_generator(seed)
        self._needs_host = len(self._filters) > device_filters

    def device_settings(self) -> Words | None:
        """For `device_sampling`, with a new random key. None if a filter needs the host."""
        if self.is_greedy:
            return GREEDY
        if self._needs_host:
            return None
        key = self._random.integers(-(2**31), 2**31, size=2).tolist()
        return pack_settings(key, self._temperature, self._top_k, self._top_p, self._min_p)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise not_finite_error(logits[best])
        if self.is_greedy:
            return best
        if 0 < self._top_k < len(logits):
            # Partitioning values is much faster than partitioning indices. Ties all stay.
            threshold = np.partition(logits, -self._top_k)[-self._top_k]
            kept = np.flatnonzero(logits >= threshold)
            return int(kept[self._choose(logits[kept] - logits[best])])
        return self._choose(logits - logits[best])

    def _choose(self, shifted: NDArray[np.float32]) -> int:
        """Filters and draws, from logits whose maximum is 0. Returns an index into them."""
        weights = np.exp(shifted * (1 / self._temperature))
        selections = []
        for keep in self._filters:
            kept = keep(weights)
            selections.append(kept)
            weights = weights[kept]
        index = self._draw(weights)
        for kept in reversed(selections):
            index = int(kept[index])
        return index

    def _draw(self, weights: NDArray[np.float32]) -> int:
        """An index, in proportion to its weight."""
        if len(weights) > _DRAW_BLOCK:
            # A running sum does not vectorise, so draw a block first, and then within it.
            starts = np.arange(0, len(weights), _DRAW_BLOCK)
            start = _DRAW_BLOCK * self._draw(np.add.reduceat(weights, starts))
            return start + self._draw(weights[start : start + _DRAW_BLOCK])
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(self._random.random() * totals[-1], side="right"))


def not_finite_error(logit: float) -> LumoraError:
    return LumoraError(f"the model gave a logit of {logit}: check its weight files")


def _fraction(name: str, value: float) -> float:
    if non_negative(name, value) > 1:
        raise LumoraError(f"{name} must be a share from 0 to 1, not {value!r}")
    return float(value)


def _nucleus(weights: NDArray[np.float32], mass: float) -> NDArray[np.intp]:
    """The fewest indices that hold `mass` of the total. The largest weight is 1."""
    wanted = mass * weights.sum()
    # A few tokens usually hold nearly everything: sort only those above a floor.
    for floor in (1e-2, 1e-3, 1e-4, 1e-6, 0):
        candidates = np.flatnonzero(weights > floor)
        if weights[candidates].sum() >= wanted:
            break
    order = candidates[np.argsort(-weights[candidates])]
    return order[: weights[order].cumsum(dtype=np.float64).searchsorted(wanted) + 1]


def _typical(weights: _Weights, mass: float) -> NDArray[np.intp]:
    """The indices whose surprise is nearest to the entropy, as many as hold `mass`."""
    possible = np.flatnonzero(weights)
    probabilities = weights[possible] / weights.sum(dtype=np.float64)
    distances = np.abs(-np.log(probabilities) - _entropy(weights))
    order = np.argsort(distances)
    last = min(int(probabilities[order].cumsum().searchsorted(mass)), len(order) - 1)
    return possible[distances <= distances[order[last]]]


def _likelier_than(weights: _Weights, probability: float) -> NDArray[np.intp]:
    """The likeliest index always stays."""
    return np.flatnonzero(weights >= min(probability * weights.sum(), weights.max()))


def _above_eta(weights: _Weights, epsilon: float) -> NDArray[np.intp]:
    """A cut-off that falls as the entropy rises."""
    return _likelier_than(weights, min(epsilon, math.sqrt(epsilon) * math.exp(-_entropy(weights))))


def _entropy(weights: _Weights) -> float:
    probabilities = weights[weights > 0] / weights.sum(dtype=np.float64)
    return float(-(probabilities * np.log(probabilities)).sum())
