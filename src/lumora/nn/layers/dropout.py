"""Dropout, whose mask is a function of a key, and so need not be stored."""

from dataclasses import dataclass
from typing import Any

import lumora as lm
from lumora.graph import primitives
from lumora.nn.layers.base import Layer, Params


def dropout(key: Any, x: Any, rate: float) -> lm.Tensor:
    """Zero each element with probability `rate`, and scale the others to keep the mean."""
    x = lm.asarray(x)
    if isinstance(rate, int | float):
        check_rate(rate)
        if rate == 0:
            return x
    message = "dropout: training needs key=, from lm.random.key or the Trainer"
    primitives.check(key is not None, message, lm.LumoraError)
    keep = 1 - rate
    # At a rate of 1 this divides by 1, since a division by 0 would put NaN in the gradient.
    divisor = lm.where(keep == 0, 1, keep) if isinstance(keep, lm.Tensor) else keep or 1
    return lm.where(lm.random.bernoulli(key, keep, x.shape), x, 0) / divisor


def check_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise lm.LumoraError(f"dropout: the rate must be from 0 to 1, not {rate}")


def subkey(key: Any, index: int) -> Any:
    """A sublayer's own key. None stays None, so only a sublayer that needs a key raises."""
    return None if key is None else lm.random.fold_in(key, index)


@dataclass(frozen=True)
class Dropout(Layer):
    """`dropout` while training, and nothing otherwise."""

    rate: float = 0.5

    def __post_init__(self) -> None:
        check_rate(self.rate)

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        return lm.asarray(x)

    def train(
        self, params: Params, x: Any, *, key: Any = None, statistics: Any = None
    ) -> tuple[lm.Tensor, Any]:
        return dropout(key, x, self.rate), statistics
